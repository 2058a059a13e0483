"""Turns a class into a port in place, so that every instance of it is recorded."""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property, partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any

from shadowcap._codec.encoder import encode
from shadowcap._codec.substitutes import Reference
from shadowcap._ports.dispatch import create_dispatcher
from shadowcap._ports.handles import Handle
from shadowcap._ports.managed_attributes import ManagedAttribute, find_managed_attributes
from shadowcap._ports.operation_spec import (
    DEFAULT_SPEC,
    ORIGINAL_ATTRIBUTE,
    PROTOCOL_METHODS,
    OperationSpec,
    OperationTable,
    Port,
    PortTarget,
    build_operation,
    get_class_member,
    get_operation_spec,
)
from shadowcap._ports.proxy import PortProxy, get_proxy
from shadowcap._runtime.branches import get_stored_field
from shadowcap._runtime.context import (
    CallContext,
    SuppressedContext,
    active_engines,
    current_context,
    fallback_dispatcher,
    get_call_context,
    suppress_recording,
)
from shadowcap._runtime.engine import Function, Keywords, Positionals
from shadowcap._runtime.operation import Operation

PORT_CLASS_ATTRIBUTE = "__shadowcap_live__"  # also tells the codec that instances are never data

# By instance id, outside the instances: they may be frozen or slotted, and must pickle and compare unchanged.
_instance_targets: dict[int, "InstanceTarget"] = {}
_get_current_context = current_context.get


class InstanceTarget(PortTarget):
    """The target for one instance of a port class. The instance is its own proxy, and is not kept alive."""

    __slots__ = ("callback_parameters", "finalizer_ref", "ignore", "is_constructing", "secret")
    callback_parameters: tuple[str, ...]  # the constructor parameters that were passed a callback
    is_constructing: bool
    ignore: tuple[str, ...]
    secret: tuple[str, ...]
    finalizer_ref: object

    def wrap_result(self, result: object) -> object:
        return result


class PortClassConfig:
    """The arguments of `@port` for one class, and the factory of its instances' targets."""

    def __init__(
        self,
        cls: type,
        resource: str | Callable[[Any], str],
        specs: Mapping[str, OperationSpec],
        ignore: Iterable[str],
        secret: Iterable[str],
    ) -> None:
        self.cls = cls
        self.resource = resource
        self.specs = specs
        self.is_inherited = False
        self.ignore = tuple(f"self.{path}" for path in ignore)
        self.secret = tuple(secret)
        self.get_operations = cache(self._build_operations)
        self.constructor = build_operation("", "__init__", MethodType(cls.__init__, cls), DEFAULT_SPEC)  # type: ignore[misc]

    def _build_operations(self, resource: str) -> OperationTable:
        specs = {**_get_overridden_specs(self.cls), **self.specs}
        return Port(resource, specs, get_proxy).get_operations(self.cls)

    def create_target(self, resource: str, constructor_arguments: dict[str, object] | None) -> InstanceTarget:
        target = InstanceTarget(self.get_operations(resource))
        target.ignore, target.secret = self.ignore, self.secret
        target.is_constructing = False
        target.callback_parameters = self.find_callbacks(constructor_arguments or {})
        if constructor_arguments:
            # Packed immediately: the arguments may be mutated later, or keep the instance alive.
            target.constructor_arguments = encode(constructor_arguments, _get_constructor_reference)[0]
            target.owner = self
        return target

    def find_callbacks(self, arguments: dict[str, object]) -> tuple[str, ...]:
        """Return the names of the constructor `arguments` that contain an application function."""
        return tuple(
            name
            for name, value in arguments.items()
            if f"self.{name}" not in self.ignore and _contains_callback(value)
        )

    def register_instance(
        self, instance: object, constructor_arguments: dict[str, object] | None
    ) -> InstanceTarget:
        if isinstance(self.resource, str):
            target = self.create_target(self.resource, constructor_arguments)
        else:
            target = self.create_target(self._resolve_resource(instance, self.resource), None)
        key = id(instance)
        if type(instance).__weakrefoffset__:
            target.finalizer_ref = weakref.ref(instance, partial(_instance_targets.pop, key))
        _instance_targets[key] = target
        return target

    def _resolve_resource(self, instance: object, get_resource: Callable[[Any], str]) -> str:
        """Call `get_resource` unrecorded. It may read properties, so `instance` gets a temporary target."""
        _instance_targets[id(instance)] = self.create_target(self.cls.__name__, None)
        try:
            with suppress_recording(None):
                return get_resource(instance)
        finally:
            del _instance_targets[id(instance)]

    def register_copy(self, instance: object) -> InstanceTarget:
        """Register an instance that was created without a constructor call, as by `copy` or `pickle`."""
        fields = getattr(type(instance), "__match_args__", ())
        with suppress_recording(None):  # A recorded read of a managed attribute would need the registration.
            constructor_arguments = {name: get_stored_field(instance, name) for name in fields}
        return self.register_instance(instance, constructor_arguments)


def _contains_callback(value: Any, depth: int = 3) -> bool:
    value_type = type(value)
    if value_type in (list, tuple, dict):
        items = value.values() if value_type is dict else value
        return depth > 0 and any(_contains_callback(item, depth - 1) for item in items)
    if value_type is MethodType or value_type is partial:
        return _contains_callback(value.__func__ if value_type is MethodType else value.func)
    # A function that is a port is service code, not a callback.
    if value_type is not FunctionType or ORIGINAL_ATTRIBUTE in vars(value):
        return False
    return str(value.__module__).partition(".")[0] not in sys.stdlib_module_names


def _get_constructor_reference(value: object) -> Reference:
    target = get_port_target(value)
    if target is None:  # such as a logger, which does not identify the instance
        return Reference("object", ())
    if isinstance(target, Handle):
        return Reference("object", ()) if target.owner.is_closed else target.reference
    return Reference("port", (target.operations.port.resource,))


def _get_overridden_specs(cls: type) -> dict[str, OperationSpec]:
    """Return the base class specs, and so the secrets, of the overrides in `cls` that declare none."""
    return {
        name: spec
        for base in reversed(cls.__mro__[1:])
        if PORT_CLASS_ATTRIBUTE in vars(base)
        for name, member in vars(base).items()
        if (spec := get_operation_spec(member)) is not DEFAULT_SPEC
        and get_operation_spec(get_class_member(cls, name)) is DEFAULT_SPEC
    }


def _register_copy(instance: object) -> InstanceTarget:
    config: PortClassConfig = get_class_member(type(instance), PORT_CLASS_ATTRIBUTE)
    return config.register_copy(instance)


def has_own_port(cls: type) -> bool:
    return PORT_CLASS_ATTRIBUTE in vars(cls) and not vars(cls)[PORT_CLASS_ATTRIBUTE].is_inherited


def get_instance_target(instance: object) -> InstanceTarget | None:
    config = get_class_member(type(instance), PORT_CLASS_ATTRIBUTE)
    if not isinstance(config, PortClassConfig):
        return None
    return _instance_targets.get(id(instance)) or config.register_copy(instance)


def get_port_target(value: Any) -> PortTarget | None:
    """Return the target behind a proxy or an instance of a port class, or None for any other `value`."""
    # Not isinstance(), which would read the `__class__` of an application object.
    return value._shadowcap_ if issubclass(type(value), PortProxy) else get_instance_target(value)


def make_port_class(config: PortClassConfig) -> None:
    """Replace the public members and the constructor of `config.cls` with recording wrappers."""
    cls = config.cls
    static_target = config.create_target(
        config.resource if isinstance(config.resource, str) else cls.__name__, None
    )
    names = {name for base in cls.__mro__[:-1] for name in vars(base)}
    if config.is_inherited:
        names = {name for name in names if PORT_CLASS_ATTRIBUTE not in vars(_find_defining_class(cls, name))}
    members = {
        name: _unwrap_member(get_class_member(cls, name))
        for name in names
        if name in PROTOCOL_METHODS or name[0] != "_"
    }
    for name, member in members.items():
        if isinstance(member, cached_property):
            setattr(cls, name, _wrap_property(name, _convert_cached_property(name, member)))
        elif isinstance(member, property):
            setattr(cls, name, _wrap_property(name, member))
        elif isinstance(member, staticmethod):
            operation = static_target.operations.get_method(name)
            assert operation is not None
            function = create_dispatcher(operation, static_target, member.__func__)
            setattr(cls, name, staticmethod(_copy_metadata(function, member.__func__)))
        elif isinstance(member, classmethod):
            setattr(cls, name, classmethod(_wrap_class_method(static_target, name, member.__func__)))
        elif name != "__await__" and (operation := static_target.operations.get_method(name)) is not None:
            setattr(cls, name, _copy_metadata(_wrap_method(name, member, operation.is_async), member))
    for name, is_assigned in find_managed_attributes(cls).items():
        setattr(
            cls, name, ManagedAttribute(name, get_class_member(cls, name), is_assigned, _access_attribute)
        )
    if "__init__" in names:
        cls.__init__ = _wrap_constructor(  # type: ignore[misc]
            config.constructor, _unwrap_member(get_class_member(cls, "__init__"))
        )
    setattr(cls, PORT_CLASS_ATTRIBUTE, config)
    _patch_subclasses(cls)


def _access_attribute(instance: object, style: str, name: str, action: Function, *value: object) -> object:
    target = _instance_targets.get(id(instance)) or _register_copy(instance)
    context = None if target.is_constructing else get_call_context()
    if context is None or context.engine.format_version == 1:  # Format 1 has no calls for attributes.
        return action(instance, *value)
    operation = target.operations.get_attribute(style, name)
    return context.engine.call(context, operation, target, MethodType(action, instance), value, {})


def _find_defining_class(cls: type, name: str) -> type:
    return next(base for base in cls.__mro__ if name in vars(base))


def _patch_subclasses(cls: type) -> None:
    """Make all subclasses of `cls` ports. Otherwise their own methods would run live on replay."""
    own_hook = vars(cls).get("__init_subclass__")

    def __init_subclass__(subclass: type, /, **options: object) -> None:
        # `defining_class` may not be `cls`: a decorator that adds slots recreates the class.
        defining_class: Any = next(
            base for base in subclass.__mro__[1:] if vars(base).get("__init_subclass__") is hook
        )
        inherited_hook = super(defining_class, subclass).__init_subclass__
        (own_hook.__get__(None, subclass) if own_hook else inherited_hook)(**options)
        _inherit_port(subclass)

    hook: Any = classmethod(__init_subclass__)
    cls.__init_subclass__ = hook  # type: ignore[method-assign]
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        _inherit_port(subclass)


def _inherit_port(subclass: type) -> None:
    if PORT_CLASS_ATTRIBUTE in vars(subclass):
        return
    base: PortClassConfig = get_class_member(subclass, PORT_CLASS_ATTRIBUTE)
    config = PortClassConfig(subclass, base.resource, base.specs, (), base.secret)
    config.is_inherited, config.ignore = True, base.ignore
    if PORT_CLASS_ATTRIBUTE in vars(defining_class := _find_defining_class(subclass, "__init__")):
        config.constructor = vars(defining_class)[PORT_CLASS_ATTRIBUTE].constructor
    make_port_class(config)


def _unwrap_member(member: object) -> Any:
    """Remove the wrapper of a base class's `@port`, so that the subclass's configuration applies."""
    return vars(member).get(ORIGINAL_ATTRIBUTE, member) if type(member) is FunctionType else member


def _copy_metadata(wrapper: Function, function: Any) -> Function:
    for name in dir(type(function)):
        if name[0] != "_":  # such as an lru_cache's cache_clear
            setattr(wrapper, name, getattr(function, name, None))
    setattr(update_wrapper(wrapper, function), ORIGINAL_ATTRIBUTE, function)
    return wrapper


def _wrap_constructor(constructor: Operation, original_init: Function) -> Function:
    def __init__(self: object, /, *args: object, **kwargs: object) -> None:
        config: PortClassConfig = get_class_member(type(self), PORT_CLASS_ATTRIBUTE)
        if config.constructor is not constructor:  # a subclass's constructor has called this one
            return original_init(self, *args, **kwargs)  # type: ignore[no-any-return]
        constructor_arguments = {
            **config.constructor.defaults,
            **config.constructor.bind_arguments(args, kwargs),
        }
        if isinstance(config.resource, str):
            # Register first, since the constructor may call the instance's methods.
            target = config.register_instance(self, constructor_arguments)
        else:
            target = _instance_targets[id(self)] = config.create_target(config.cls.__name__, None)
        target.is_constructing = True
        try:
            original_init(self, *args, **kwargs)
        finally:
            target.is_constructing = False
            if not isinstance(config.resource, str):
                del _instance_targets[id(self)]
        if not isinstance(config.resource, str):
            config.register_instance(self, None).callback_parameters = config.find_callbacks(
                constructor_arguments
            )

    return _copy_metadata(__init__, original_init)


def _wrap_method(name: str, member: Any, is_async: bool) -> Function:
    """Return the wrapper for `member`, which is a function or a descriptor that binds like one."""
    bind = member.__get__

    def call_descriptor(self: object, /, *args: object, **kwargs: object) -> object:
        return bind(self, type(self))(*args, **kwargs)

    function: Function = member if type(member) is FunctionType else call_descriptor

    def dispatch_call(
        self: object, context: CallContext | SuppressedContext | None, args: Positionals, kwargs: Keywords
    ) -> Any:
        target = _instance_targets.get(id(self)) or _register_copy(self)
        operation = target.operations.get_method(name)
        assert operation is not None
        engine = fallback_dispatcher if context is None else context.engine
        call = engine.call_async if is_async else engine.call
        return call(context, operation, target, MethodType(function, self), args, kwargs)

    def call(*args: object, **kwargs: object) -> object:
        context = _get_current_context()
        if context is None and not active_engines:
            return function(args[0], args[1]) if len(args) == 2 and not kwargs else function(*args, **kwargs)
        return dispatch_call(args[0], context, args[1:], kwargs)

    async def call_async(self: object, /, *args: object, **kwargs: object) -> object:
        context = _get_current_context()
        if context is None and not active_engines:
            return await function(self, *args, **kwargs)
        return await dispatch_call(self, context, args, kwargs)

    return call_async if is_async else call


def _wrap_class_method(static_target: PortTarget, name: str, function: Function) -> Function:
    operation = static_target.operations.get_method(name)
    assert operation is not None

    def call(cls: type, /, *args: object, **kwargs: object) -> Any:
        return create_dispatcher(operation, static_target, MethodType(function, cls))(*args, **kwargs)

    async def call_async(cls: type, /, *args: object, **kwargs: object) -> object:
        return await call(cls, *args, **kwargs)

    return _copy_metadata(call_async if operation.is_async else call, function)


def _wrap_property(name: str, member: property) -> property:
    def wrap_accessor(style: str, function: Function | None) -> Function | None:
        def call_accessor(self: object, *value: object) -> object:
            assert function is not None
            if _get_current_context() is None and not active_engines:
                return function(self, *value)
            target = _instance_targets.get(id(self)) or _register_copy(self)
            operation = target.operations.get_attribute(style, name)
            return create_dispatcher(operation, target, MethodType(function, self))(*value)

        return function and _copy_metadata(call_accessor, function)

    return property(
        wrap_accessor("get", member.fget),
        wrap_accessor("set", member.fset),
        wrap_accessor("delete", member.fdel),
        member.__doc__,
    )


def _convert_cached_property(name: str, member: "cached_property[object]") -> property:
    """Return a property that records every read, since port code, which replay skips, may fill the cache."""

    def get_value(self: object) -> object:
        return member.__get__(self, type(self))

    def set_value(self: object, value: object) -> None:
        vars(self)[name] = value

    def delete_value(self: object) -> None:
        if name not in vars(self):
            raise AttributeError(name)
        del vars(self)[name]

    return property(update_wrapper(get_value, member.func), set_value, delete_value)
