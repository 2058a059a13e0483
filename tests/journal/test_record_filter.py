import random
from contextlib import suppress

import pytest

from shadowcap._journal import ring
from shadowcap._journal.format import frames
from shadowcap._journal.format.events import FLAGS, KIND, RUN
from shadowcap._journal.format.frames import build_run_ranges, contains_run
from tests.journal.support import pack


def generate_records(rng):
    def generate_number():
        return rng.getrandbits(rng.choice([3, 8, 16, 32, 63]))

    def generate_payload():
        return rng.choice(
            [bytes(rng.choice([0, 9, 300, 70_000])), [bytes(32), generate_number(), generate_number(), 0]]
        )

    def record():
        if rng.random() < 0.2:
            return [frames.CHUNK, bytes(32), generate_number(), rng.randbytes(20)]
        header_fields = rng.randrange(1, 64), generate_number(), b"origin", b"site", generate_payload()
        return [
            *header_fields,
            generate_number(),
            generate_number(),
            generate_number(),
            generate_payload(),
            generate_payload(),
        ]

    return [record() for _ in range(rng.randrange(20))]


@pytest.mark.parametrize("seed", range(20))
def test_native_filtering_matches_filtering_decoded_records(seed):
    rng = random.Random(seed)
    records, kinds = generate_records(rng), rng.getrandbits(64) & rng.getrandbits(64)
    events = [record for record in records if record[KIND] != frames.CHUNK]
    packed, runs = b"".join(map(pack, records)), {event[RUN] for event in events[::3]}

    def is_expected(record):
        is_event = record[KIND] != frames.CHUNK
        return kinds >> record[KIND] % 64 & 1 or (is_event and (record[FLAGS] & 32 or record[RUN] in runs))

    assert ring.filter_records(packed, kinds, 32, runs) == b"".join(map(pack, filter(is_expected, records)))
    assert ring.collect_run_numbers(packed) == {event[RUN] for event in events}
    assert ring.find_event_indexes(packed, 32, 5) == [
        index for index, event in enumerate(events, 5) if event[FLAGS] & 32
    ]


def test_filtering_corrupt_records_raises_or_returns_them_unchanged():
    rng, rejected_count = random.Random(0), 0
    for _ in range(2000):
        packed = bytearray(b"".join(map(pack, generate_records(rng)))[: rng.randrange(1, 400)] or b"\x91")
        packed[rng.randrange(len(packed))] = rng.randrange(256)
        rejected_count += 1
        with suppress(ValueError):
            assert ring.filter_records(bytes(packed), 2**64 - 1, 0, None) == packed
            rejected_count -= 1
    assert 1000 < rejected_count < 2000


@pytest.mark.parametrize("seed", range(10))
def test_run_ranges_cover_every_run_and_are_exact_below_max_count(seed):
    runs = set(random.Random(seed).sample(range(60), 30))
    exact, merged = build_run_ranges(runs, 60), build_run_ranges(runs, 3)
    assert {run for run in range(60) if contains_run(exact, run)} == runs - {0}
    assert len(merged) == 3
    assert all(contains_run(merged, run) for run in runs - {0})
