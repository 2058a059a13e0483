"""An asyncpg protocol that decodes recorded messages into `Record` objects, without a server or a loop."""

import json
from collections.abc import Coroutine, Generator, Mapping
from operator import attrgetter
from typing import Any

from asyncpg.connect_utils import _ConnectionParameters
from asyncpg.protocol.protocol import NO_TIMEOUT, BaseProtocol, PreparedStatementState, Protocol, Record

from shadowcap._errors import JournalError
from shadowcap._runtime.context import active_engines
from shadowcap.adapters._sql.operations import Method
from shadowcap.adapters._sql.postgres import wire
from shadowcap.adapters._sql.postgres.result_set import (
    ResultSet,
    encode_result_description,
    encode_result_rows,
)

ServerAddress = str | tuple[str, int]
"""The path of a Unix socket, or a host and a port."""

_READY_MESSAGE = wire.encode_ready_for_query(b"I")
_MAX_CACHED_STATES = 1024
_is_replaying = attrgetter("is_replaying")


class _ManualFuture:
    """The part of `asyncio.Future` that the protocol uses. It is completed synchronously."""

    def __init__(self) -> None:
        self._value: object = None
        self._error: BaseException | None = None
        self._is_done = False

    def __await__(self) -> Generator[None, None, object]:
        yield
        if self._error is not None:
            raise self._error
        if not self._is_done:
            raise JournalError("the recorded PostgreSQL result is truncated: asyncpg expected more messages")
        return self._value

    def set_result(self, value: object) -> None:
        self._value, self._is_done = value, True

    def set_exception(self, error: BaseException) -> None:
        self._error, self._is_done = error, True

    def done(self) -> bool:
        return self._is_done

    def cancelled(self) -> bool:
        return False

    def add_done_callback(self, _: Method) -> None:
        pass


class NullTransport:
    """Serves as both the transport and the event loop of `AsyncpgReplayProtocol`."""

    create_future = _ManualFuture

    def _do_nothing(self, *_: object) -> None:
        pass

    write = writelines = abort = close = get_extra_info = pause_reading = resume_reading = _do_nothing


class AsyncpgReplayProtocol(Protocol):  # type: ignore[misc]
    """A real protocol object that has completed a handshake with the recorded server `settings`."""

    def __init__(
        self,
        address: ServerAddress,
        params: _ConnectionParameters,
        record_class: type,
        settings: Mapping[str, str],
    ) -> None:
        super().__init__(address, _ManualFuture(), params, record_class, NullTransport())
        self.connection_made(NullTransport())
        self.data_received(
            wire.encode_startup_response({"client_encoding": "UTF8", "server_version": "0", **settings})
        )
        self.statement_states: dict[tuple[str, type, bool], PreparedStatementState] = {}

    def is_connected(self) -> bool:
        return bool(BaseProtocol.is_connected(self)) and any(map(_is_replaying, active_engines))

    def decode_records(
        self, result_set: ResultSet, template_state: PreparedStatementState, codec_protocol: Protocol
    ) -> list[Record]:
        """Decode `result_set` with the options of `template_state` and the codecs of `codec_protocol`."""
        if not result_set["rows"]:
            return []
        key = result_set["columns"], template_state.record_class, template_state.ignore_custom_codec
        if (state := self.statement_states.get(key)) is None:
            if len(self.statement_states) >= _MAX_CACHED_STATES:
                self.statement_states.clear()
            state = self.statement_states[key] = self._create_statement_state(
                result_set, template_state, codec_protocol
            )
        request = BaseProtocol.bind_execute(self, state, (), "", 0, False, NO_TIMEOUT)
        messages = encode_result_rows(result_set) + _READY_MESSAGE
        records: list[Record] = self._run_with_response(request, messages)
        return records

    def _create_statement_state(
        self, result_set: ResultSet, template_state: PreparedStatementState, codec_protocol: Protocol
    ) -> PreparedStatementState:
        state = PreparedStatementState(
            "", "", codec_protocol, template_state.record_class, template_state.ignore_custom_codec
        )
        request = BaseProtocol.prepare(
            self, "", "", NO_TIMEOUT, state=state, record_class=template_state.record_class
        )
        self._run_with_response(request, encode_result_description(result_set["columns"]))
        if state._init_types():
            types = json.loads(result_set.get("types", "[]"))
            for type_row in types:
                type_row["kind"] = type_row["kind"].encode()
                type_row["elemdelim"] = (type_row["elemdelim"] or ",").encode()
            codec_protocol.get_settings().register_data_types(types)
        state._init_codecs()
        return state

    def _run_with_response(self, request: Coroutine[object, None, object], messages: bytes) -> Any:
        """Start the coroutine `request`, deliver `messages` as its response, and return its result."""
        try:
            request.send(None)
            self.data_received(messages)
            request.send(None)
        except StopIteration as finished:
            return finished.value
