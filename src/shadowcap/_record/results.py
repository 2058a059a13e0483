"""Encodes results and registers handles. A non-data object is a handle, a plain object or opaque."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache, partial
from itertools import count
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Final
from weakref import WeakValueDictionary
from zlib import crc32

from shadowcap._codec import placeholders
from shadowcap._codec.codecs.plain_objects import ResultObjects, is_plain_class
from shadowcap._codec.codecs.stdlib import EncodingPlan
from shadowcap._codec.encoder import encode, try_pack_data
from shadowcap._codec.mutation import replace_objects
from shadowcap._codec.secret_names import is_secret_name
from shadowcap._codec.sizes import OVERSIZED
from shadowcap._codec.substitutes import Reference
from shadowcap._journal.format.events import SHARED
from shadowcap._ports.handles import ROOT_REFERENCE, SELF_REFERENCE, Handle, pack_reference
from shadowcap._ports.operation_spec import NEXT_METHODS, PortTarget, get_protocols
from shadowcap._ports.proxy import get_live_object
from shadowcap._record.connection_search import ConnectionSearch, Reachability, is_declared_service
from shadowcap._runtime.context import CallContext
from shadowcap._runtime.engine import Function
from shadowcap._runtime.operation import NO_LIVE_OBJECT, CallTarget, Operation, SerializedValue

_MAX_TRACKED_CALLS: Final = 4096  # a capture may see a new credential for each connection


class PoolIdAllocator:
    """Assigns pool ids to the handles that shared calls return. Handles of one pool are interchangeable."""

    def __init__(self) -> None:
        self._indexes: dict[tuple[int, int], int] = {}  # by the checksums without and with placeholders
        self._credential_counts: dict[int, int] = {}

    def get_pool_id(self, operation: Operation, arguments: bytes, position: int) -> int:
        """Return a non-zero checksum of the call and of the handle's `position` in its result.

        Placeholder numbers differ between processes, so a credential counts by its index among the
        credentials that the same call has been made with.
        """
        checksum = crc32(
            operation.packed_info + placeholders.PLACEHOLDER_PATTERN().sub(b"", arguments), position
        )
        key = checksum, crc32(operation.packed_info + arguments, position)
        if key[0] != key[1] and key not in self._indexes and len(self._indexes) < _MAX_TRACKED_CALLS:
            self._indexes[key] = self._credential_counts.get(checksum, 0)
            self._credential_counts[checksum] = self._indexes[key] + 1
        return (checksum ^ self._indexes[key] if key in self._indexes else key[1]) or 1


_CONTAINER_MODULES = ("builtins", "collections")
_LIVE_PROTOCOLS = NEXT_METHODS | {"__enter__", "__aenter__", "__await__"}
# Their code can reach a service through globals, which no search of references follows.
_CODE_TYPES = (FunctionType, BuiltinFunctionType, MethodType, ModuleType, partial)


class _ResultClassifier:
    """Decides which objects in one call's result are connected to the service."""

    def __init__(
        self, handles: "HandleRegistry", operation: Operation, target: CallTarget, function: Function
    ) -> None:
        self._handles = handles
        self._operation = operation
        self._target = target
        self._function = function

    @cached_property
    def _search(self) -> ConnectionSearch:
        target = self._target
        clients = [target.live_object, (target.root or target).live_object]
        if type(self._function) is MethodType:  # an instance of a port class
            clients.append(self._function.__self__)
        clients = [client for client in clients if client is not NO_LIVE_OBJECT]
        return ConnectionSearch(clients, self._handles.has_live_object)

    def is_inside_plain_object(self, value: object) -> bool:
        return "_search" in vars(self) and self._search.is_known_unconnected(value)

    def is_connected(self, value: object) -> bool:
        value_type, live_object = type(value), self._target.live_object
        is_constructed = issubclass(type(live_object), type) and live_object in value_type.__mro__
        if value_type is type(live_object) or is_constructed or issubclass(value_type, _CODE_TYPES):
            return True
        reachability = self._search.find_reachability(value)
        if reachability is Reachability.CONNECTION or self._operation.style != "get":
            return reachability is Reachability.CONNECTION
        if self._operation.name == "description" and hasattr(type(live_object), "fetchall"):
            return True  # A DB-API cursor's columns have driver-specific types, and belong to it.
        # Changing `session.headers` or `client.options` changes the client, so that must be recorded.
        is_plain = reachability is Reachability.PYTHON_STATE and is_plain_class(value_type)
        return issubclass(value_type, Mapping) or (is_plain and self._search.is_client_attribute(value))

    def is_client_container(self, value: object) -> bool:
        """Return whether `value` is a mutable container of the client, which a copy could not replace."""
        return not issubclass(type(value), tuple | frozenset) and self._search.is_client_attribute(value)


class HandleRegistry:
    """A session's handles, by the identity of their live objects, which they keep alive."""

    _wraps_connected_objects = True

    def __init__(self) -> None:
        self._by_object_id: WeakValueDictionary[int, Handle] = WeakValueDictionary()
        self._numbers = count(1)
        self._pool_ids = PoolIdAllocator()

    def pack_result(
        self,
        context: CallContext,
        operation: Operation,
        target: CallTarget,
        function: Function,
        flags: int,
        arguments: bytes,
        result: Any,
    ) -> tuple[bytes, bool, Any]:
        """Return the packed `result`, whether it is opaque, and the value for the caller."""
        value_type = type(result)
        if value_type is SerializedValue:
            return result.packed, False, result
        # A builder that returns itself may be a dataclass, but must not be encoded as data.
        is_live = result is target.live_object or (
            value_type is type(target.live_object) and value_type.__module__ not in _CONTAINER_MODULES
        )
        if not is_live and (data := try_pack_data(result)) is not None:
            return data, False, result
        proxies: dict[int, object] = {}
        references: dict[int, Reference] = {}

        objects, classifier = ResultObjects(), _ResultClassifier(self, operation, target, function)

        def get_reference(value: object) -> Reference | EncodingPlan | None:
            if type(value) is object:  # a sentinel has only its identity
                return None
            if id(value) in references:
                return references[id(value)]
            if not classifier.is_inside_plain_object(value):
                found = self._find_existing(value, target, function)
                if found is None and not isinstance(target, PortTarget):
                    return None
                live_object = get_live_object(value)
                if found is None and self._requires_handle(type(live_object), operation):
                    found = create_handle(live_object)
                elif found is None and classifier.is_connected(value):
                    if not self._wraps_connected_objects:
                        return None
                    found = create_handle(live_object)
                if found is not None:
                    references[id(value)], proxies[id(value)] = found
                    return found[0]
            return objects.create_reference(value) if is_plain_class(type(value)) else None

        def create_handle(live_object: object) -> tuple[Reference, object]:
            pool_id = (
                self._pool_ids.get_pool_id(operation, arguments, len(references)) if flags & SHARED else 0
            )
            return self._create_handle(live_object, context, operation, target, flags, pool_id)

        packed, opaque = (
            encode(object(), lambda _: get_reference(result)) if is_live else encode(result, get_reference)
        )
        if objects.values and opaque and packed != OVERSIZED:
            # The error on replay then names the object's own type, and none of its state is stored.
            packed, opaque = encode(result, lambda value: references.get(id(value)))
        if opaque or not proxies:
            return packed, opaque, target.wrap_result(result)
        if id(result) not in proxies and classifier.is_client_container(result):
            if not self._wraps_connected_objects:
                return *encode(result), result
            reference, proxy = self._find_existing(result, target, function) or create_handle(result)
            return pack_reference(reference), False, proxy
        return packed, False, replace_objects(result, proxies)

    def has_live_object(self, value: object) -> bool:
        handle = self._by_object_id.get(id(value))
        return handle is not None and handle.live_object is value

    def pack_error(self, error: BaseException) -> tuple[bytes, bool]:
        """Pack `error`. An attribute that is a handle's live object is first replaced by its proxy."""
        attributes = vars(error)
        for name, value in list(attributes.items()):
            if (handle := self._by_object_id.get(id(value))) is not None and handle.live_object is value:
                attributes[name] = handle.get_proxy()
        return encode(error, self._get_handle_reference)

    def _get_handle_reference(self, value: object) -> Reference | None:
        handle = self._by_object_id.get(id(get_live_object(value)))
        return None if handle is None else handle.build_definition(is_new=False)

    def _find_existing(
        self, value: object, target: CallTarget, function: Function
    ) -> tuple[Reference, object] | None:
        """Return the reference and the proxy of `value`, if it is the target, its root or a known handle."""
        live_object = get_live_object(value)
        if live_object is target.live_object:
            return SELF_REFERENCE, target.get_proxy()
        if target.proxy_ref is None and value is getattr(function, "__self__", None):
            return SELF_REFERENCE, value  # an instance of a port class is its own proxy
        if target.root is not None and live_object is target.root.live_object:
            return ROOT_REFERENCE, target.root.get_proxy()
        handle = self._by_object_id.get(id(live_object))
        if handle is not None and handle.live_object is live_object:
            return handle.build_definition(is_new=False), handle.get_proxy()
        return None

    def _create_handle(
        self,
        live_object: object,
        context: CallContext,
        operation: Operation,
        target: CallTarget,
        flags: int,
        pool_id: int,
    ) -> tuple[Reference, object]:
        assert isinstance(target, PortTarget)
        value_type: type = type(live_object)
        # An attribute such as `cookies` contains secrets, but one such as `auth` may be a sub-client.
        is_service = operation.style != "call" and "__getitem__" not in get_protocols(value_type)
        secret = () if is_service and is_secret_name(operation.name) else operation.handle_secret_paths
        operations = target.operations.port.get_operations(
            value_type, live_object, creator_flags=flags, secret=secret
        )
        handle = Handle(
            context.engine,
            target,
            next(self._numbers),
            operations,
            live_object,
            0 if operations.is_stream else pool_id,
        )
        handle.creation_site = context.run.number, context.event_context
        self._by_object_id[id(live_object)] = handle
        return handle.build_definition(is_new=True), handle.get_proxy()

    def _requires_handle(self, value_type: type, operation: Operation) -> bool:
        """Return whether `value_type` or `operation` requires a handle, regardless of the referents."""
        return (
            operation.returns_handle
            or not _LIVE_PROTOCOLS.isdisjoint(get_protocols(value_type))
            or is_declared_service(value_type)
        )


class CaptureHandleRegistry(HandleRegistry):
    """Creates only the handles that are required or match `Policy.handles`, to limit risk in production."""

    _wraps_connected_objects = False

    def __init__(self, patterns: Iterable[str]) -> None:
        super().__init__()
        self._patterns = patterns
        self._is_listed = lru_cache(1024)(self._matches_patterns)

    def _requires_handle(self, value_type: type, operation: Operation) -> bool:
        is_method = operation.style == "get" and "__call__" in get_protocols(value_type)
        return is_method or super()._requires_handle(value_type, operation) or self._is_listed(value_type)

    def _matches_patterns(self, value_type: type) -> bool:
        names = [f"{base.__module__}.{base.__qualname__}" for base in value_type.__mro__[:-1]]
        return any(fnmatchcase(name, pattern) for name in names for pattern in self._patterns)
