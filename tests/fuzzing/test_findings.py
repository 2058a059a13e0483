from contextlib import suppress

import msgpack
import pytest

import shadowcap
from shadowcap._journal.format.events import CALL, EventContext, OperationInfo
from shadowcap._tools.call_view import iter_calls
from shadowcap._tools.exporters import format_har
from tests.fuzzing.targets import TARGETS, create_seeds, fuzz_records
from tests.support.fakes import create_store


def pack_call(event_context=None, operation_info=None, arguments=b"\x80", result=b"\x01", kind=CALL, flags=0):
    header_fields = (
        event_context or EventContext().pack(),
        operation_info or OperationInfo("store", "poll").pack(),
    )
    return msgpack.packb([kind, 0, *header_fields, b"", 0, 0, flags, arguments, result])


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_the_seed_inputs_raise_only_shadowcap_errors(tmp_path, target):
    inputs = create_seeds(target, tmp_path)
    for data in inputs:
        target(data, tmp_path)
    assert len(inputs) >= 3


@pytest.mark.parametrize("field", ["event_context", "operation_info"])
@pytest.mark.parametrize("header_field", [b"\x91\xa2\x95\x95", b"\x90\x00", b"\x99\xa0", b"\x01"])
@pytest.mark.parametrize("artifacts", [{}, {"inner_calls": '["billing"]'}])
def test_a_malformed_event_header_fails_a_replay_even_if_the_program_suppresses_the_error(
    tmp_path, field, header_field, artifacts
):
    fuzz_records(pack_call(**{field: header_field}), tmp_path, artifacts)
    with pytest.raises(shadowcap.JournalError, match="malformed"), shadowcap.replay(tmp_path / "fuzzed.scap"):
        with suppress(Exception):
            create_store().poll()


@pytest.mark.parametrize(("query", "headers"), [({}, [["a", "b", "c"]]), ({}, [1]), ("text", [])])
def test_a_malformed_exchange_is_rejected_by_the_har_export(tmp_path, query, headers):
    header_field = {"status": 200, "reason": "OK", "version": "HTTP/1.1", "headers": headers, "body": 1}
    fuzz_records(
        pack_call(arguments=msgpack.packb({"url": "", "query": query}), result=msgpack.packb(header_field)),
        tmp_path,
    )
    with pytest.raises(shadowcap.JournalError, match="malformed exchange"):
        list(format_har(iter_calls(shadowcap.open_journal(tmp_path / "fuzzed.scap"), None)))
