"""Creates the call target that identifies an endpoint in a session. Every adapter uses it."""

import re
from collections.abc import Mapping
from typing import Final

from shadowcap._codec.encoder import encode
from shadowcap._journal.format.events import ENDPOINT, SHARED
from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._record.calls import CallRecorder
from shadowcap._record.event_writer import PACKED_NONE, pack_operation_info
from shadowcap._runtime.branches import ActiveRun, Branch
from shadowcap._runtime.context import CallContext
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.operation import ENDPOINT_MASK, EndpointId, EndpointTarget

# A capture copies each `endpoint` event into every segment, and may see any number of addresses.
_MAX_CAPTURED_ENDPOINTS: Final = 1024
# User info without a password is often a token, so `user` matches only before a colon.
_URL_PATTERN: Final = re.compile(
    r"(?P<scheme>[\w+.-]+://)?(?:(?:(?P<user>[\w.%-]*):)?[^\s?;=]*@)?(?P<location>[^\s?;=@]*)(?:\?[^@]*)?"
)


class _SessionEndpoints:
    """The endpoints that one session has seen."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._first_endpoints: dict[str, EndpointId] = {}  # by resource
        self._declared: set[tuple[str, EndpointId]] = set()
        self._mask_numbers: dict[str, int] = {}

    def create_id(self, address: str, role: str) -> EndpointId:
        """Drop a URL's password and query. Mask all of an `address` that is neither a URL nor a path."""
        if address.startswith(("/", "@")):
            address = address.partition("?")[0]
        elif url := _URL_PATTERN.fullmatch(address):
            address, role = (url["scheme"] or "") + url["location"], role or url["user"] or ""
        else:
            address = self._append_mask_number(address, ENDPOINT_MASK)
        return EndpointId(self._mask_secrets(address), self._mask_secrets(role))

    def _mask_secrets(self, text: str) -> str:
        masked = self._engine.redactor.mask_secrets(text)
        return text if masked == text else self._append_mask_number(text, masked)

    def _append_mask_number(self, text: str, masked: str) -> str:
        """Append a number to `masked`, so that values that differ only in a secret stay distinct."""
        return f"{masked}#{self._mask_numbers.setdefault(text, len(self._mask_numbers) + 1)}"

    def declare_endpoint(self, resource: str, endpoint: EndpointId) -> None:
        """Write a shared event for each endpoint of a resource that has several.

        A run that is replayed alone then knows the endpoints of the other runs.
        """
        if isinstance(self._engine, CallRecorder):
            first = self._first_endpoints.setdefault(resource, endpoint)
            for declared in (first, endpoint) if endpoint != first else ():
                self._write_event(self._engine, resource, declared)

    def _write_event(self, engine: CallRecorder, resource: str, endpoint: EndpointId) -> None:
        if (resource, endpoint) in self._declared:
            return
        if engine.is_capturing and len(self._declared) >= _MAX_CAPTURED_ENDPOINTS:
            return
        self._declared.add((resource, endpoint))
        # Use a copy of the root branch, so that the root run's event count does not change.
        branch = Branch(ActiveRun(0), is_transient=True)
        branch.id = engine.root_branch.id
        context = CallContext(engine, branch).build_event_context()
        with engine.event_writer.catch_errors(context):
            operation_info = pack_operation_info(resource, "endpoint")
            arguments = encode({"address": endpoint.address, "role": endpoint.role})[0]
            engine.event_writer.write_event(
                ENDPOINT, context, operation_info, b"", get_monotonic_ns(), SHARED, arguments, PACKED_NONE
            )


def create_endpoint_target(
    engine: Engine,
    resource: str,
    address: str,
    role: str = "",
    settings: Mapping[str, object] | None = None,
    *,
    is_exclusive: bool = True,
) -> EndpointTarget:
    """Return the target for calls to `address` as `role`. The caller caches it for the session."""
    endpoints = engine.session_state[_SessionEndpoints]
    endpoint = endpoints.create_id(address, role)
    endpoints.declare_endpoint(resource, endpoint)
    target = EndpointTarget(resource, endpoint, settings or {}, is_exclusive)
    if engine.is_replaying:
        target.owner = endpoints  # a foreign owner makes the engine look up the bound key
    return target
