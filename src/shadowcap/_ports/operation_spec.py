"""The `@operation` decorator, and the per-class tables of operations that are built from it."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import cache, partialmethod, singledispatchmethod
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Final, TypeVar
from weakref import WeakSet

from shadowcap._codec.field_paths import FieldPaths
from shadowcap._codec.secret_names import is_secret_name
from shadowcap._journal.format.events import READ_ONLY, SHARED, OperationInfo
from shadowcap._redaction.message_masking import mask_secrets
from shadowcap._runtime.branches import declared_secrets
from shadowcap._runtime.engine import Function
from shadowcap._runtime.operation import NO_LIVE_OBJECT, CallTarget, Operation

T = TypeVar("T")
SPEC_ATTRIBUTE = "__shadowcap_descriptor__"
_SETTER_PREFIXES = ("set_", "change_", "update_")
ORIGINAL_ATTRIBUTE = "__shadowcap_original__"


class OperationSpec:
    """The result of `operation()`: a decorator, or a value in `operations=`."""

    def __init__(
        self,
        name: str | None = None,
        ignore: Iterable[str] = (),
        secret: Iterable[str] = (),
        read_only: bool = False,
        reusable: bool = False,
        callbacks: bool = False,
        returns_handle: bool = False,
    ) -> None:
        self.name = name
        self.ignore = validate_field_paths("ignore", ignore)
        self.secret = validate_field_paths("secret", secret)
        declared_secrets.update(map(_get_root_name, self.secret))
        self.flags = (READ_ONLY if read_only else 0) | (SHARED if reusable else 0)
        self.callbacks = callbacks
        self.returns_handle = returns_handle

    def __call__(self, method: T) -> T:
        function = get_underlying_function(method)
        if hasattr(function, ORIGINAL_ATTRIBUTE):
            raise TypeError("put @operation below @port or @entry, next to the function")
        self.validate_secret_paths(function)
        setattr(function, SPEC_ATTRIBUTE, self)
        return method

    def validate_secret_paths(self, function: Any) -> None:
        """Raise TypeError if a secret path names no parameter, since that secret would be written."""
        import inspect

        parameters = inspect.signature(function).parameters if self.secret else {}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return
        for name in {_get_root_name(path) for path in self.secret} - {"return", "*", "**", *parameters}:
            raise TypeError(f"secret= names {name!r}, which is not a parameter of {function.__qualname__}")


def operation(
    *,
    name: str | None = None,
    ignore: Iterable[str] = (),
    secret: Iterable[str] = (),
    read_only: bool = False,
    reusable: bool = False,
    callbacks: bool = False,
    returns_handle: bool = False,
) -> OperationSpec:
    """Declare how a method or function is recorded and matched.

    Args:
        name: The operation name in the journal, which stays valid if the method is renamed.
        ignore: Parameters or field paths that matching ignores, such as "items[*].stamp".
        secret: Parameters or field paths that are redacted. "return" is the result.
        read_only: Whether the call may be reordered with other reads.
        reusable: Whether it is a shared call, which may be replayed any number of times.
        callbacks: Whether to accept that functions passed to it do not run on replay. Otherwise passing one
            fails the replay's `coverage`.
        returns_handle: Whether every object in the result that is not data becomes a handle.

    Returns:
        A decorator, which can also be a value in the `operations=` of `wrap()`, `port()` or `stand_in()`.

    Raises:
        TypeError: If `ignore` or `secret` is a single string. The decorator raises it if `secret` names no
            parameter, or if it is applied above `@port` or `@entry`.
        ValueError: If a field path is malformed.
    """
    return OperationSpec(name, ignore, secret, read_only, reusable, callbacks, returns_handle)


def validate_field_paths(setting: str, paths: Iterable[str]) -> tuple[str, ...]:
    if isinstance(paths, str):
        raise TypeError(f"{setting}= takes a list of names: write {setting}=[{paths!r}]")
    paths = tuple(paths)
    FieldPaths(paths)  # raises for a malformed path now, not at the first call
    return paths


def _get_root_name(path: str) -> str:
    return path.replace("[", ".").partition(".")[0]


DEFAULT_SPEC = OperationSpec()


def get_underlying_function(member: object) -> object:
    """Return the function that a class member runs."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member


def get_operation_spec(member: object) -> OperationSpec:
    spec = getattr(get_underlying_function(member), SPEC_ATTRIBUTE, None)
    return spec if isinstance(spec, OperationSpec) else DEFAULT_SPEC


def build_operation(
    resource: str,
    name: str,
    function: Function | None,
    spec: OperationSpec,
    *,
    style: str = "call",
    flags: int = 0,
    is_handle: bool = False,
    is_async: bool = False,
) -> Operation:
    """Build the operation for `function`, which is already bound to its target."""
    import inspect

    parameters, defaults = _read_signature(function, spec) if style == "call" else (("value",), ())
    secret = spec.secret
    if style != "call" and is_secret_name(name):
        secret = (*secret, "value", "return")
    elif parameters and name.startswith(_SETTER_PREFIXES) and is_secret_name(name):
        secret = (*secret, parameters[-1].lstrip("*"))
    # A replay may never load a handle's class, so the parameter names are stored in the journal.
    operation_info = OperationInfo(
        resource, spec.name or name, style, parameters if is_handle else (), defaults
    )
    return Operation(
        operation_info,
        parameters,
        flags=flags | spec.flags,
        ignore=spec.ignore,
        secret=secret,
        callbacks=spec.callbacks,
        returns_handle=spec.returns_handle,
        is_async=is_async or inspect.iscoroutinefunction(function),
    )


def _read_signature(
    function: Any, spec: OperationSpec
) -> tuple[tuple[str, ...], tuple[tuple[str, object], ...]]:
    """Return the positional parameter names of `function`, and the defaults that are safe to store."""
    import inspect

    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # many C functions have none
        return (), ()
    names = tuple(
        "*" + parameter.name if parameter.kind is parameter.VAR_POSITIONAL else parameter.name
        for parameter in parameters
        if parameter.kind <= parameter.VAR_POSITIONAL
    )
    defaults = tuple(
        (parameter.name, parameter.default)
        for parameter in parameters
        if _is_public_scalar(parameter.name, parameter.default, spec)
    )
    return names, defaults


def _is_public_scalar(name: str, value: Any, spec: OperationSpec) -> bool:
    value_type = type(value)
    if value is None or value_type is bool:
        return True
    if is_secret_name(name) or name in spec.secret:
        return False
    return (
        value_type is float
        or (value_type is int and abs(value) < 2**63)
        or (value_type is str and mask_secrets(value) == value)
    )


MISSING: Final = object()
OWN_ITERATOR = "iterator"  # replaces `__iter__` or `__aiter__` if that only returns `self`

ASYNC_METHODS = {"__aenter__", "__aexit__", "__anext__", "__await__"}
_ASYNC_GENERATOR_METHODS = {"aclose", "asend", "athrow"}
NEXT_METHODS = {"__next__", "__anext__"}
CLOSE_METHODS = {"close", "aclose", "__exit__", "__aexit__"}
_ITERATION_METHODS = {"__iter__", "__aiter__", "__enter__"} | ASYNC_METHODS | NEXT_METHODS | CLOSE_METHODS
_QUERY_METHODS = {"__len__", "__bool__", "__contains__", "__getitem__", "__reversed__", "__fspath__"}
_QUERY_METHODS |= {"__int__", "__float__", "__index__", "__bytes__", "__lt__", "__le__", "__gt__", "__ge__"}
_QUERY_METHODS |= {
    "__complex__",
    "__round__",
    "__trunc__",
    "__floor__",
    "__ceil__",
    "__divmod__",
    "__rdivmod__",
}
_OPERATORS = {"add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"}
_OPERATORS |= {"lshift", "rshift", "and", "or", "xor"}
# Python calls these implicitly, as in a dict lookup or a log message.
IMPLICIT_METHODS = {"__eq__", "__ne__", "__hash__", "__str__", "__format__", "__repr__"}
PROTOCOL_METHODS = (
    (_ITERATION_METHODS - {"close", "aclose"})
    | _QUERY_METHODS
    | {"__call__", "__setitem__", "__delitem__", "__neg__", "__pos__", "__invert__", "__abs__"}
    | {f"__{side}{operator}__" for operator in _OPERATORS for side in ("", "r", "i")}
)
_PER_OBJECT_TYPES = (FunctionType, BuiltinFunctionType, MethodType, ModuleType, type)


def get_class_member(cls: type, name: str) -> Any:
    """Return a class attribute or MISSING, without invoking descriptors or the metaclass."""
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return MISSING


@cache
def get_protocols(cls: type) -> tuple[str, ...]:
    """Return the names of the special methods that `cls` has in addition to those of `object`."""
    found = {
        name
        for name in PROTOCOL_METHODS | IMPLICIT_METHODS
        if (member := get_class_member(cls, name)) is not MISSING
        and member is not None
        and member is not vars(object).get(name)
    }
    for iter_name, next_name in (("__iter__", "__next__"), ("__aiter__", "__anext__")):
        if {iter_name, next_name} <= found and not isinstance(get_class_member(cls, iter_name), FunctionType):
            found = found - {iter_name} | {OWN_ITERATOR}
    return tuple(sorted(found))


def get_bound_method(cls: type, name: str) -> Function | None:
    """Return a bound form of the method `name`, for inspecting its signature, or None if there is none."""
    member = get_class_member(cls, name)
    if isinstance(member, staticmethod | classmethod | BuiltinFunctionType):
        return getattr(cls, name)  # type: ignore[no-any-return]
    if isinstance(member, partialmethod | singledispatchmethod):
        member = getattr(cls, name)
    if callable(member) and hasattr(type(member), "__get__") and not hasattr(type(member), "__set__"):
        return MethodType(member, cls)
    return None


_ports: "WeakSet[Port]" = WeakSet()


def get_declared_ports() -> dict[str, list[str]]:
    """Return the resources of the ports that exist in this process, each with its public operations."""
    found: dict[str, set[str]] = {}
    for port in list(_ports):
        names = found.setdefault(port.resource, set())
        names.update(getattr(port.specs.get(name), "name", None) or name for name in port.operation_names)
        for table in list(port._tables.values()):
            if table.is_handle or issubclass(table.cls, _PER_OBJECT_TYPES):
                continue
            operations = (table.get_method(name) for name in dir(table.cls) if not name.startswith("_"))
            names.update(operation.name for operation in operations if operation is not None)
    return {resource: sorted(names) for resource, names in sorted(found.items())}


class Port:
    """A resource, with the operation specs that apply to its methods and to those of its handles."""

    def __init__(
        self, resource: str, specs: Mapping[str, OperationSpec], get_proxy: Callable[["PortTarget"], object]
    ) -> None:
        self.resource = mask_secrets(resource)  # it may be a DSN
        self.specs = specs
        self.get_proxy = get_proxy
        self._tables: dict[object, OperationTable] = {}
        self.operation_names = set(specs)  # the operations that are known before any call
        _ports.add(self)

    def get_operations(
        self,
        cls: type,
        live_object: object = NO_LIVE_OBJECT,
        *,
        creator_flags: int | None = None,
        secret: tuple[str, ...] = (),
    ) -> "OperationTable":
        """Return the operation table for an object of class `cls`.

        Args:
            cls: The class of the port's or the handle's object.
            live_object: The object. A function, a module or a class gets a table of its own.
            creator_flags: The flags of the call that returned the handle, or None for the port itself.
            secret: The paths that are secret in every read through the handle.
        """
        creator_flags = creator_flags and creator_flags & (READ_ONLY | SHARED)
        is_per_object = issubclass(cls, _PER_OBJECT_TYPES) or (
            creator_flags is None and callable(live_object)
        )
        if is_per_object and live_object is not NO_LIVE_OBJECT:
            return OperationTable(self, cls, get_protocols(cls), creator_flags, live_object, secret)
        key = (cls, creator_flags, secret)
        return self._tables.get(key) or self._tables.setdefault(
            key, OperationTable(self, cls, get_protocols(cls), creator_flags, secret=secret)
        )


class OperationTable:
    """The operations of one class, or of one function or module (the `subject`), behind one port."""

    def __init__(
        self,
        port: Port,
        cls: type,
        protocols: tuple[str, ...],
        creator_flags: int | None,
        subject: Any = NO_LIVE_OBJECT,
        secret: tuple[str, ...] = (),
    ) -> None:
        self.port = port
        self.get_proxy = port.get_proxy
        self.cls = cls
        self.protocols = protocols
        self.is_handle = creator_flags is not None
        self.is_stream = self.is_handle and not NEXT_METHODS.isdisjoint(protocols)
        self.subject = subject
        self.call_name: str | None = None
        self.methods: dict[str, Operation | None] = {}
        self._attributes: dict[tuple[str, str], Operation] = {}
        self._creator_flags = creator_flags or 0
        self._secret = secret

    def get_method(self, name: str) -> Operation | None:
        """Return the operation for a method, or None if `name` is not one."""
        if name not in self.methods:
            function = self._find_function(name)
            self.methods[name] = None if function is None else self.build_method(name, function)
        return self.methods[name]

    def get_attribute(self, style: str, name: str) -> Operation:
        if (style, name) not in self._attributes:
            self._attributes[style, name] = build_operation(
                self.port.resource,
                name,
                None,
                self.get_spec(name, get_class_member(self.cls, name)),
                style=style,
                flags=READ_ONLY if style == "get" else 0,
            )
        return self._attributes[style, name]

    def build_method(self, name: str, function: Function | None) -> Operation:
        is_async_generator = self.cls.__name__ == "async_generator"
        operation = build_operation(
            self.port.resource,
            (self.call_name or name) if name == "__call__" else name,
            function,
            self.get_spec(name, function),
            flags=self.get_flags(name),
            is_handle=self.is_handle,
            is_async=name in ASYNC_METHODS or (is_async_generator and name in _ASYNC_GENERATOR_METHODS),
        )
        if name.startswith(("get", "pop")) and "__getitem__" in self.protocols and hasattr(self.cls, "items"):
            operation.takes_item_name = True
        if self.is_stream and name in CLOSE_METHODS:
            operation.has_no_declared_secret = False  # only the general path detects a stream's end
        return operation

    def get_spec(self, name: str, member: object) -> OperationSpec:
        public_name = (self.call_name or name) if name == "__call__" else name
        spec = copy(self.port.specs.get(public_name) or get_operation_spec(member))
        if name not in ("__len__", "__hash__"):  # Python needs these results as integers
            spec.secret += self._secret
        # Other settings override each other, but secret paths accumulate over all definitions.
        for definition in (member, *(vars(base).get(name) for base in self.cls.__mro__)):
            spec.secret = tuple(dict.fromkeys(spec.secret + get_operation_spec(definition).secret))
        return spec

    def get_flags(self, name: str) -> int:
        if name in IMPLICIT_METHODS:
            return READ_ONLY | SHARED
        if name in _QUERY_METHODS:
            return READ_ONLY
        # Iterating over a call's result inherits the flags of that call.
        return self._creator_flags if name in _ITERATION_METHODS else 0

    def _find_function(self, name: str) -> Function | None:
        subject = self.subject
        if name == "__call__" and subject is not NO_LIVE_OBJECT:
            return subject  # type: ignore[no-any-return]
        if name == "__call__" and issubclass(self.cls, _PER_OBJECT_TYPES):
            return None  # each function has a signature of its own
        if (
            subject is not NO_LIVE_OBJECT
            and issubclass(self.cls, ModuleType | type)
            and name not in PROTOCOL_METHODS
        ):
            member = vars(subject).get(name)
            if isinstance(member, type) and issubclass(member, BaseException):
                return None  # `except` takes only the class itself
            return getattr(subject, name) if callable(member) or isinstance(member, classmethod) else None
        return get_bound_method(self.cls, name)


class PortTarget(CallTarget):
    """The target of a port, an instance of a port class or a handle. An adapter's target is not one."""

    __slots__ = ("operations",)
    operations: OperationTable

    def __init__(self, operations: OperationTable, live_object: object = NO_LIVE_OBJECT) -> None:
        super().__init__()
        self.operations = operations
        self.live_object = live_object

    def get_proxy(self) -> Any:
        return self.operations.get_proxy(self)
