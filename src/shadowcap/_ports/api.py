"""The public functions that create ports: `wrap()`, `port()` and `stand_in()`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial, update_wrapper
from types import FunctionType, ModuleType
from typing import Any, TypeVar, cast, overload

from shadowcap._ports.class_port import PORT_CLASS_ATTRIBUTE, PortClassConfig, has_own_port, make_port_class
from shadowcap._ports.dispatch import MissingImplementation, create_dispatcher
from shadowcap._ports.operation_spec import (
    ORIGINAL_ATTRIBUTE,
    OperationSpec,
    OperationTable,
    Port,
    PortTarget,
    get_class_member,
    validate_field_paths,
)
from shadowcap._ports.proxy import PortProxy, get_live_object, get_proxy
from shadowcap._runtime.engine import Function
from shadowcap._runtime.operation import NO_LIVE_OBJECT

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
OperationSpecs = Mapping[str, OperationSpec] | None


def wrap(
    target: T,
    resource: str | Callable[[T], str] | None = None,
    *,
    name: str | None = None,
    operations: OperationSpecs = None,
) -> T:
    """Return `target` as a port, whose calls are recorded and replayed.

    With no session open, the port passes every call through to `target`.

    Args:
        target: An object, a module, a class or a function. A port is returned unchanged.
        resource: The name of the service behind the port, or a function that returns it for `target`.
            The default is `name`, or else the name of `target` or of its class.
        name: The operation name for calls of `target` itself. The default is `target.__name__`.
        operations: Results of `operation()` by method name, for a class that you cannot decorate.
            They also apply to the port's handles.

    Returns:
        A proxy with the interface of `target`, or a function if `target` is one.

    Raises:
        TypeError: If `resource` is not a non-empty string, if `target` is a lambda or a partial and `name`
            is missing, or if a value in `operations` was not created by `operation()`.
    """
    if _is_port(target):
        return target
    table = _create_operation_table(
        type(target), target, resource(target) if callable(resource) else resource, name, operations
    )
    if type(target) is FunctionType:
        return cast(T, _create_function_port(table, target, is_live=True))
    return cast(T, PortTarget(table, target).get_proxy())


def unwrap(port: T) -> T:
    """Return the live object behind a port or a handle.

    Args:
        port: Any object.

    Returns:
        The wrapped object or function. If there is none, as for a replayed handle, `port` itself.
    """
    return cast(T, get_live_object(port))


@overload
def port(target: T, /) -> T: ...


@overload
def port(
    *,
    resource: str | Callable[[Any], str] | None = None,
    name: str | None = None,
    operations: OperationSpecs = None,
    ignore: Iterable[str] = (),
    secret: Iterable[str] = (),
) -> Callable[[T], T]: ...


def port(
    target: Any = NO_LIVE_OBJECT,
    /,
    *,
    resource: str | Callable[[Any], str] | None = None,
    name: str | None = None,
    operations: OperationSpecs = None,
    ignore: Iterable[str] = (),
    secret: Iterable[str] = (),
) -> Any:
    """Make a function, or every instance of a class, a port. Use it as `@port` or `@port(...)`.

    A class is modified in place. Its public methods, properties and protocol methods are recorded, also in
    subclasses. Its instances are distinguished by their constructor arguments.

    Args:
        target: The class or function, if the decorator is used without parentheses.
        resource: The name of the service. The default is the name of the class or function. For a class,
            a function that returns the name for an instance replaces the constructor arguments as its key.
        name: For a function, the operation name. The default is the function's name.
        operations: Results of `operation()` by method name.
        ignore: Parameters or field paths, of the constructor or the function, that matching ignores.
        secret: Parameters or field paths, of the constructor or the function, that are redacted.

    Returns:
        The class or the wrapped function, or a decorator if `target` is omitted.

    Raises:
        TypeError: If `target` is not callable, if `resource` or `operations` is invalid, if `ignore` or
            `secret` is a single string, or if `secret` names no parameter of the function.
        ValueError: If a field path is malformed.
    """
    ignore, secret = validate_field_paths("ignore", ignore), validate_field_paths("secret", secret)

    def decorate(target: Any) -> Any:
        if isinstance(target, type):
            if not has_own_port(target):
                resolved_resource = (
                    resource if callable(resource) else _validate_resource_name(resource, target.__name__)
                )
                make_port_class(
                    PortClassConfig(target, resolved_resource, _validate_specs(operations), ignore, secret)
                )
            return target
        if not callable(target):
            raise TypeError(f"@port takes a class or a function, not {target!r}: write @port(resource=...)")
        specs = dict(operations or {})
        if ignore or secret:
            spec = specs[name or target.__name__] = OperationSpec(None, ignore, secret)
            spec.validate_secret_paths(target)
        return wrap(target, resource, name=name, operations=specs)

    return decorate if target is NO_LIVE_OBJECT else decorate(target)


@overload
def stand_in(  # type: ignore[overload-overlap]
    like: type[T],
    resource: str | None = None,
    *,
    operations: OperationSpecs = None,
    arguments: Mapping[str, object] | None = None,
) -> T: ...


@overload
def stand_in(
    like: F, resource: str | None = None, *, name: str | None = None, operations: OperationSpecs = None
) -> F: ...


def stand_in(
    like: Any,
    resource: str | None = None,
    *,
    name: str | None = None,
    operations: OperationSpecs = None,
    arguments: Mapping[str, object] | None = None,
) -> Any:
    """Return a port that has no live object, and so can only be replayed.

    Calling it outside a replay raises `LiveCallBlocked`.

    Args:
        like: The class or function that was recorded. It supplies the signatures.
        resource: The recorded resource name. The default is the same as for `wrap()` or `port()`.
        name: For a function, the recorded operation name. The default is the function's name.
        operations: Results of `operation()` by method name. A `@port` class keeps its own instead.
        arguments: For a `@port` class, the constructor arguments that select one recorded instance.
            They can be omitted if only one instance was recorded.

    Returns:
        A stand-in for an instance of the class `like`, or for the function `like`.

    Raises:
        TypeError: If `like` is neither a class nor a function, if `operations` is invalid, or if
            `resource` is missing for a `@port` class that computes its resource name per instance.
    """
    like = get_live_object(like)
    if not isinstance(like, type):
        if not callable(like):
            raise TypeError(f"stand_in takes a class or a function, not an instance of {type(like).__name__}")
        return _create_function_port(
            _create_operation_table(type(like), like, resource, name, operations), like, is_live=False
        )
    config = get_class_member(like, PORT_CLASS_ATTRIBUTE)
    if not isinstance(config, PortClassConfig):
        return PortTarget(
            _create_operation_table(like, NO_LIVE_OBJECT, resource, name, operations)
        ).get_proxy()
    if not isinstance(config.resource, str):
        return config.create_target(_validate_resource_name(resource, None), None).get_proxy()
    call_target = config.create_target(
        resource or config.resource, {**config.constructor.defaults, **(arguments or {})}
    )
    if arguments is None:
        # Without a key, it matches the only recorded instance.
        call_target.constructor_arguments, call_target.owner = None, config
    return call_target.get_proxy()


def _is_port(target: object) -> bool:
    target_type = type(target)
    if target_type is FunctionType:
        # functools.wraps copies ORIGINAL_ATTRIBUTE to third-party wrappers, so its presence is not enough.
        namespace = vars(target)
        return ORIGINAL_ATTRIBUTE in namespace and namespace[ORIGINAL_ATTRIBUTE] is namespace.get(
            "__wrapped__"
        )
    return issubclass(target_type, PortProxy) or isinstance(
        get_class_member(target_type, PORT_CLASS_ATTRIBUTE), PortClassConfig
    )


def _create_operation_table(
    cls: type, target: object, resource: str | None, name: str | None, specs: OperationSpecs
) -> OperationTable:
    is_named = issubclass(cls, ModuleType) or callable(target)
    own_name = getattr(target, "__name__", None) if is_named else None
    if name is None and (own_name == "<lambda>" or issubclass(cls, partial)):
        raise TypeError("a lambda or a partial has no stable name: pass name=")
    resource = _validate_resource_name(resource, name or own_name or cls.__name__)
    table = Port(resource, _validate_specs(specs), get_proxy).get_operations(cls, target)
    table.call_name = name or own_name
    table.port.operation_names.update(filter(None, [table.call_name]))
    return table


def _create_function_port(table: OperationTable, function: Any, *, is_live: bool) -> Function:
    """Wrap `function` in a Python function, which binds as a method and passes `inspect` checks."""
    call_target = PortTarget(table)
    operation = table.build_method("__call__", function)
    wrapper = create_dispatcher(
        operation, call_target, function if is_live else MissingImplementation(operation, call_target)
    )
    setattr(update_wrapper(wrapper, function), ORIGINAL_ATTRIBUTE, function)
    return wrapper


def _validate_resource_name(resource: object, default: str | None) -> str:
    resource = default if resource is None else resource
    if not isinstance(resource, str) or not resource:
        raise TypeError(f"resource= must be a non-empty string, not {resource!r}")
    return resource


def _validate_specs(specs: OperationSpecs) -> Mapping[str, OperationSpec]:
    for name, spec in (specs or {}).items():
        if not isinstance(spec, OperationSpec):
            raise TypeError(f"operations[{name!r}] must be created with shadowcap.operation(...)")
    return dict(specs or {})
