"""A capture in format 1 stays readable for good, by this library and by one written from docs/format.md.

The process in `version-1/` ran `start_up()`, and then `order(0)` to `order(5)` with `keep_failed` and a
sample rate of 0, until `order(5)` killed it. Its first segment has expired. Never write it again.
"""

import re
from collections import defaultdict
from pathlib import Path

import pytest

import shadowcap
from shadowcap._journal.write.journal_builder import extract_run
from tests.journal.test_format import read_frames, read_payload, read_ring

CAPTURE = Path(__file__).with_name("version-1")
CALL, RUN_START, RUN_END, SHARED, CHECKPOINT = 1, 3, 4, 32, 512


class Stock:
    def settings(self):
        return {"currency": "EUR"}

    def reserve(self, item):
        return "reserved " * (1000 if item == 1 else 1)

    def confirm(self, item):
        if item % 2:
            raise LookupError(item)


stock = shadowcap.wrap(Stock(), resource="stock")


def start_up():
    with shadowcap.scope("start-up", shared=True):
        return stock.settings()


@shadowcap.entry
def order(item):
    stock.reserve(item)
    stock.confirm(item)


def test_the_capture_opens():
    journal = shadowcap.open_journal(CAPTURE)
    assert (journal.status, journal.is_capture) == ("unsealed", True)
    assert [(run.arguments["item"], run.failed, run.complete) for run in journal.runs()] == [
        (1, True, True),
        (3, True, True),
        (4, False, True),
        (5, False, False),
    ]


@pytest.mark.parametrize("position", [0, 1])
def test_a_run_replays_with_the_checkpointed_start_up_calls(position):
    run = list(shadowcap.open_journal(CAPTURE).runs())[position]
    with shadowcap.replay(CAPTURE, run=run.id) as replay:
        assert start_up() == {"currency": "EUR"}
        with pytest.raises(LookupError):
            order(**run.arguments)
    assert replay.fidelity.passed


def test_a_reader_written_from_the_manual_reads_the_capture():
    kinds, segments_by_run, checkpoints, results = defaultdict(list), defaultdict(set), [], {}
    for path in sorted(CAPTURE.glob("*.scap")):
        session, number, ranges = re.match(r"(\w+)-(\d+)(?:\.runs-([^.]+))?", path.name).groups()
        frames = list(read_frames(path.read_bytes(), expected_version=1))
        segment = frames[0]["records"][0][1]["segment"]
        assert segment["number"] == int(number)
        found = [item for frame in frames if not frame["holds"] & CHECKPOINT for item in frame["records"]]
        copies = [item for frame in frames if frame["holds"] & CHECKPOINT for item in frame["records"]]
        checkpoints.append(
            [(event[1], event[7] & SHARED, read_payload(event[9], frames)) for event in copies]
        )
        if ranges is None:
            ring = (CAPTURE / f"shadowcap-{session}.ring").read_bytes()
            reached = max(segment["position"], *(frame["end"] for frame in frames))
            found += read_ring(ring, int(session, 16), reached)
        for event in (item for item in found if item[0] < 64):
            kinds[event[1]].append(event[0])
            segments_by_run[event[1]].add(int(number))
            results.setdefault(event[1], []).append(read_payload(event[9], frames))
    complete = [RUN_START, CALL, CALL, RUN_END]
    assert kinds == {2: complete, 4: complete, 5: complete, 6: [RUN_START, CALL]}
    assert (results[2][1], len(segments_by_run[4])) == ("reserved " * 1000, 2)
    assert checkpoints == [[(0, SHARED, {"currency": "EUR"})]] * 3


def test_an_extracted_run_keeps_its_format_version(path):
    journal = shadowcap.open_journal(CAPTURE)
    extract_run(journal, next(journal.runs()).id, path)
    assert (journal.version, shadowcap.open_journal(path).version) == (1, 1)
    assert list(read_frames(path.read_bytes(), expected_version=1))
