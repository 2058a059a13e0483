"""Removes from an event the payloads that a policy does not allow to be stored or exported."""

from collections.abc import Container
from math import inf
from typing import Final

from shadowcap._codec.encoder import encode
from shadowcap._codec.sizes import OVERSIZED
from shadowcap._journal.format import events
from shadowcap._journal.format.events import (
    ARGUMENTS,
    EVENT_CONTEXT,
    FLAGS,
    KIND,
    OPERATION_INFO,
    RESULT,
    TARGET,
    Event,
    OperationInfo,
    PayloadIndex,
)
from shadowcap._journal.format.record_decoder import unpack_event_context, unpack_operation_info

# The fields that contain application data.
VALUE_FIELDS_BY_KIND: Final[dict[int, tuple[PayloadIndex, ...]]] = {
    events.CALL: (TARGET, ARGUMENTS, RESULT),
    events.INPUT_STREAM: (TARGET, ARGUMENTS, RESULT),
    events.ENTRY: (ARGUMENTS,),
    events.RUN_START: (ARGUMENTS,),
    events.RUN_END: (RESULT,),
    events.BODY: (RESULT,),
    events.ENTROPY: (RESULT,),
    events.ENDPOINT: (ARGUMENTS,),
}
_FLAGS_BY_FIELD: Final = {  # the (redacted, opaque) flags
    TARGET: (0, 0),
    ARGUMENTS: (events.ARGUMENTS_REDACTED, events.ARGUMENTS_OPAQUE),
    RESULT: (events.RESULT_REDACTED, events.RESULT_OPAQUE),
}
OMITTED_PAYLOAD: Final = encode(object())[0]


def filter_payloads(event: Event, allowed_classes: Container[str], max_size: float = inf) -> str | None:
    """Replace, in place, each payload that is outside `allowed_classes` or larger than `max_size` bytes.

    Returns a description of what was removed, or None if nothing was.
    """
    omitted_description = None
    for index in VALUE_FIELDS_BY_KIND.get(event[KIND], ()):
        redacted, opaque = (event[FLAGS] & flag for flag in _FLAGS_BY_FIELD[index])
        classes = ["redacted"] * bool(redacted) + ["opaque"] * bool(opaque) or ["plain"]
        forbidden = [
            f"{payload_class} payloads" for payload_class in classes if payload_class not in allowed_classes
        ]
        if event[index] and (forbidden or len(event[index]) > max_size or event[index] == OVERSIZED):
            omitted_description = (
                forbidden[0] if forbidden else f"payloads above max_payload_size, {max_size} bytes"
            )
            omit_payload(event, index)
    return omitted_description


def omit_payload(event: Event, index: PayloadIndex) -> None:
    event[index] = OMITTED_PAYLOAD
    event[FLAGS] = (
        event[FLAGS] & ~(events.ARGUMENTS_MUTATED if index == RESULT else 0) | _FLAGS_BY_FIELD[index][1]
    )


def mask_event_header(event: Event) -> None:
    """Mask the request path and the spawn argument hashes, which can reveal short plain values."""
    event_context = unpack_event_context(event[EVENT_CONTEXT])
    operation_info = unpack_operation_info(event[OPERATION_INFO])
    if event_context.argument_hashes:
        event[EVENT_CONTEXT] = event_context._replace(argument_hashes=()).pack()
    if operation_info.resource == "inbound":
        event[OPERATION_INFO] = OperationInfo(
            operation_info.resource, f"{operation_info.operation.partition(' ')[0]} /***"
        ).pack()
