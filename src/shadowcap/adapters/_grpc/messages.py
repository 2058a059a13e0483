"""Converts gRPC messages, metadata and statuses to and from their recorded form."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import grpc
from grpc import _common
from grpc._cython import cygrpc

from shadowcap._codec.secret_names import is_secret_name
from shadowcap._errors import JournalError
from shadowcap._interrupts import reraise_interrupt
from shadowcap.adapters import Translation
from shadowcap.adapters._http.model import parse_json_container
from shadowcap.adapters._http.request_key import select_key_headers

# This metadata holds a google.rpc.Status, which is decoded so that its fields can be redacted.
_STATUS_DETAILS_KEY = "grpc-status-details"

_MAP_KEY = re.compile(rb"\n[\x03-\x50]([\w.-]+)\x12")

Converter = Callable[[Any], object] | None
RpcData = dict[str, Any]
Metadata = Iterable[tuple[str, str | bytes]]
StoredMetadata = Sequence[list[Any]]
"""[name, value] pairs. A value is a string, bytes, or the decoded fields of a google.rpc.Status."""
_BINARY_SUFFIX = "-bin"
_IGNORED_METADATA = frozenset({"grpc-trace-bin", "grpc-tags-bin", "grpc-internal-encoding-request"})


@cache
def _create_status_class() -> Any:
    """Define an equivalent of google.rpc.Status, whose own package may not be installed."""
    files, pools, factory = (
        import_module(f"google.protobuf.{name}")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    file = files.FileDescriptorProto(name="status.proto", syntax="proto3")
    fields = file.message_type.add(name="Status").field
    fields.add(name="code", number=1, type="TYPE_INT32")
    fields.add(name="message", number=2, type="TYPE_STRING")
    fields.add(name="details", number=3, type="TYPE_BYTES", label="LABEL_REPEATED")
    return factory.GetMessages([file], pools.DescriptorPool())["Status"]


def _decode_status_details(data: bytes) -> object:
    try:
        status = _create_status_class().FromString(data)
        details = map(import_module("google.protobuf.any_pb2").Any.FromString, status.details)
        return {
            "code": status.code,
            "message": status.message,
            "details": [*map(_expose_secret_key, details)],
        }
    except Exception as error:  # protobuf is not installed, or `data` is not a Status
        reraise_interrupt(error)
        return data


def _expose_secret_key(detail: Any) -> object:
    """Store a `detail` of unknown type under its first secret map key, if any, so that it is redacted."""
    with suppress(KeyError):
        pool = import_module("google.protobuf.descriptor_pool").Default()
        pool.FindMessageTypeByName(detail.TypeName())
        return detail
    name = next(filter(is_secret_name, _MAP_KEY.findall(detail.value)), None)
    return detail if name is None else {"type_url": detail.type_url, name.decode(): detail.value}


def _encode_status_details(stored: dict[str, Any]) -> bytes:
    any_class = import_module("google.protobuf.any_pb2").Any
    details = (
        any_class(type_url=detail["type_url"]) if type(detail) is dict else detail
        for detail in stored["details"]
    )
    status = _create_status_class()(
        **stored | {"details": [detail.SerializeToString() for detail in details]}
    )
    return bytes(status.SerializeToString())


def _unwrap_protobuf(message: Any) -> Any:
    """Return `message` if it is a protobuf message, the one inside a proto-plus wrapper, or None."""
    inner = vars(message).get("_pb") if hasattr(type(message), "pb") else message
    return inner if hasattr(type(inner), "ListFields") else None


def normalize_request(request: object, serializer: Converter) -> object:
    """Return `request` in the form in which it is matched: field by field if it is protobuf or JSON."""
    if (message := _unwrap_protobuf(request)) is not None:
        return message
    try:
        data = serializer(request) if serializer else request
    except Exception as error:  # gRPC reports this itself
        reraise_interrupt(error)
        return f"<{type(request).__name__}>"
    with suppress(ValueError, RecursionError):
        if type(data) is bytes and data.startswith((b"{", b"[")):
            return parse_json_container(data.decode()) or data
    return data


class ReceivedMessage(NamedTuple):
    """A response message as the application gets it (`value`) and as the journal holds it (`stored`)."""

    value: object
    stored: object


def deserialize_response(deserializer: Converter, data: bytes) -> ReceivedMessage | None:
    return pair_response(deserializer(data) if deserializer else data, data)


def pair_response(value: object, data: bytes | None) -> ReceivedMessage | None:
    """Pair `value`, which was deserialized from `data`, with the form in which it is stored."""
    message = _unwrap_protobuf(value)
    return None if value is None else ReceivedMessage(value, data if message is None else message)


class ResponseTranslation(Translation):
    """Translates the `ReceivedMessage` under a result's "response" key, and a failure's status details."""

    def __init__(self, deserializer: Converter) -> None:
        self._deserializer = deserializer

    def store(self, result: RpcData) -> RpcData:
        return result | {"response": result["response"].stored} if "response" in result else result

    def store_error(self, error: Exception) -> Exception:
        if not isinstance(error, RpcFailed) or "trailing_metadata" not in error.status:
            return error
        trailing = [
            [
                name,
                _decode_status_details(value)
                if name == _STATUS_DETAILS_KEY and type(value) is bytes
                else value,
            ]
            for name, value in error.status["trailing_metadata"]
        ]
        return RpcFailed(str(error), error.status | {"trailing_metadata": trailing})

    def restore(self, stored: object) -> RpcData:
        # A test may provide a bare response message.
        result: RpcData = stored if type(stored) is dict else {"response": stored}
        if "response" not in result:
            return result
        data = result["response"]
        if type(data) is not bytes:
            if (message := _unwrap_protobuf(data)) is None:
                raise JournalError(
                    f"the recorded {type(data).__name__} message does not match its current definition"
                )
            data = message.SerializeToString()
        return result | {"response": ReceivedMessage(_common.deserialize(data, self._deserializer), data)}


def select_key_metadata(metadata: Metadata, format_version: int) -> RpcData:
    """Return the metadata by which a request is matched. Tracing metadata is ignored, as in HTTP."""
    text: list[tuple[str, str]] = []
    binary: dict[str, list[object]] = {}
    for name, value in encode_metadata(pair for pair in metadata if pair[0] not in _IGNORED_METADATA):
        if type(value) is str:
            text.append((name, value))
        else:
            binary.setdefault(name, []).append(value)
    # The redactor recognizes a secret name only as a separate key.
    return select_key_headers(text, format_version) | ({"binary": binary} if binary else {})


def encode_metadata(metadata: Metadata | None) -> StoredMetadata:
    """Return [name, value] pairs. The "-bin" suffix is removed, so that "token-bin" is a secret name."""
    return [_encode_metadata_pair(_common.decode(name), value) for name, value in metadata or ()]


def _encode_metadata_pair(name: str, value: str | bytes) -> list[object]:
    if name.endswith(_BINARY_SUFFIX):
        return [name.removesuffix(_BINARY_SUFFIX), value.encode() if isinstance(value, str) else value]
    return [name, _common.decode(value)]


def decode_metadata(stored: StoredMetadata) -> Metadata:
    pairs = (
        (name, _encode_status_details(value) if type(value) is dict else value) for name, value in stored
    )
    return tuple(
        cygrpc._Metadatum(name + _BINARY_SUFFIX * (type(value) is bytes), value) for name, value in pairs
    )


class RpcStatus(NamedTuple):
    """The final status of a call. The field names are journal keys; empty fields are not recorded."""

    code: str = "OK"
    details: str = ""
    debug: str = ""
    initial_metadata: StoredMetadata = ()
    trailing_metadata: StoredMetadata = ()
    cancelled: bool = False  # by the application

    @classmethod
    def from_outcome(cls, data: RpcData) -> "RpcStatus":
        return cls(**{name: data[name] for name in cls._fields if name in data})

    @property
    def status_code(self) -> grpc.StatusCode:
        return grpc.StatusCode[self.code]

    def to_outcome(self, response: ReceivedMessage | None = None) -> RpcData:
        """Return this status as a call's result, or raise `RpcFailed` so that it is recorded as an error."""
        data = {name: value for name, value in self._asdict().items() if value}
        if self.code != "OK" and not self.cancelled:
            raise RpcFailed(f"{self.code}: {self.details}", data)
        return data if response is None else {"response": response} | data


class RpcFailed(Exception):
    """The recorded form of gRPC's errors, which hold locks and the live call. Journals store this name."""

    @property
    def status(self) -> RpcData:
        status: RpcData = self.args[1]
        return status

    def __str__(self) -> str:
        return str(self.args[0])
