"""Matches the objects that calls are made on with the targets of recorded calls."""

from itertools import chain
from weakref import WeakKeyDictionary

from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._journal.format.events import CALL, KIND, OPERATION_INFO, TARGET, OperationInfo
from shadowcap._ports.arguments import pack_target
from shadowcap._ports.class_port import InstanceTarget
from shadowcap._ports.handles import Handle
from shadowcap._ports.operation_spec import ASYNC_METHODS, PortTarget
from shadowcap._replay.base import ReplayerBase
from shadowcap._replay.event_index import parse_operation_info
from shadowcap._runtime.operation import CallTarget, EndpointTarget, Operation


class CallTargetIndex:
    """Computes the TARGET field of live calls, and finds the operations that were recorded on a target."""

    def __init__(self, engine: ReplayerBase) -> None:
        self._engine = engine
        self._keys: WeakKeyDictionary[CallTarget, bytes] = WeakKeyDictionary()
        self._operation_infos: dict[tuple[str, bytes], dict[str, OperationInfo]] | None = None
        self._operations: dict[OperationInfo, Operation] = {}

    def get_expected_key(self, target: CallTarget, run: int) -> bytes | None:
        """Return the TARGET field of the recorded calls on `target`, or None if the matcher must decide."""
        if type(target) is EndpointTarget:
            return self._engine.matcher.endpoints.get_recorded_key(target, run)
        return self.get_key(target)

    def get_key(self, target: CallTarget, is_shared: bool = False) -> bytes:
        """Return the TARGET field for a live call on `target`."""
        if is_shared and isinstance(target, Handle) and target.pool_id:
            return target.own_key
        if target.owner is None or target.owner is self._engine or type(target) is EndpointTarget:
            return target.key
        key = self._keys.get(target)
        if key is None:
            if isinstance(target, InstanceTarget) and target.constructor_arguments is None:
                key = self._find_only_instance_key(target)
            else:
                key = pack_target(self._engine, target)
            self._keys[target] = key
        return key

    def find_recorded_operation(self, target: PortTarget, name: str) -> Operation | None:
        """Build the operation `name` from its recorded calls on `target`. Return None if there are none."""
        table = target.operations
        keys = target.key, self.get_key(target, is_shared=True)
        operation_infos = (
            self._get_operation_infos().get((table.port.resource, key), {}).get(name) for key in keys
        )
        operation_info = next(filter(None, operation_infos), None)
        if operation_info is not None and operation_info not in self._operations:
            spec = table.get_spec(name, None)
            self._operations[operation_info] = Operation(
                operation_info,
                operation_info.parameters,
                flags=table.get_flags(name) | spec.flags,
                ignore=spec.ignore,
                secret=spec.secret,
                callbacks=spec.callbacks,
                is_async=name in ASYNC_METHODS,
            )
        return operation_info and self._operations[operation_info]

    def _find_only_instance_key(self, target: InstanceTarget) -> bytes:
        """Return the key for a stand-in without constructor arguments: that of the only recorded instance."""
        resource = target.operations.port.resource
        with self._engine.scheduler.lock:
            instance_keys = [
                key
                for name, key in self._get_operation_infos()
                if name == resource and key and type(unpack_tree(key)) is dict
            ]
        return instance_keys[0] if len(instance_keys) == 1 else b""

    def _get_operation_infos(self) -> dict[tuple[str, bytes], dict[str, OperationInfo]]:
        if self._operation_infos is None:
            event_index = self._engine.event_index
            event_index.load_all()
            self._operation_infos = {}
            for event in chain(*event_index.by_name.values(), *event_index.shared_calls.values()):
                if event[KIND] == CALL:
                    operation_info = parse_operation_info(event[OPERATION_INFO])
                    operation_infos = self._operation_infos.setdefault(
                        (operation_info.resource, event_index.read_payload(event, TARGET)), {}
                    )
                    operation_infos[operation_info.operation] = operation_info
        return self._operation_infos
