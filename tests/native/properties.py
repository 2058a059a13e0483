"""Seeded properties of the C code. They run under pytest, and again as a script under the sanitizers."""

import io
import mmap
import random

import msgpack

from shadowcap._journal import ring
from shadowcap._native import ffi, lib

SESSION = 99


def unpack_all(packed):
    return list(msgpack.Unpacker(io.BytesIO(packed)))


def create_prefilter():
    prefilter = ffi.gc(lib.sc_prefilter_new(b"password,token", 14, 0), lib.sc_prefilter_free)
    assert lib.sc_prefilter_add(prefilter, b"a-known-secret-value", 20)
    return prefilter


def generate_value(generator, depth=0):
    kind = generator.randrange(7 if depth < 4 else 5)
    if kind == 5:
        return [generate_value(generator, depth + 1) for _ in range(generator.randrange(4))]
    if kind == 6:
        return {
            generator.choice(["id", "password", "x" * 40]): generate_value(generator, depth + 1)
            for _ in range(2)
        }
    text = generator.choice(
        ["plain", "a-known-secret-value", "https://u:p@h/?token=1"]
    ) * generator.randrange(3)
    return [None, generator.getrandbits(64), generator.random(), text, text.encode()][kind]


def check_ring_is_a_queue(seed):
    """Compare the ring with a list, at each msgpack size boundary, with wrapping and forced records."""
    generator = random.Random(seed)
    capacity = generator.choice([4096, 4099, 70_001, 600_000])
    memory = bytearray(ring.RING_HEADER_BYTES + capacity)  # on the heap, where the sanitizer guards its ends
    queue, expected_records = ring.Ring(memory, SESSION, ring.get_address), []

    def consume_records():
        stop = generator.randint(queue.released_position, queue.position + 500)
        packed, end, summary = ring.read_records(memory, SESSION, queue.released_position, stop)
        records = unpack_all(packed)
        assert summary == ring.summarize_records(records)
        assert [[*record[:5], *record[7:]] for record in records] == expected_records[: len(records)]
        del expected_records[: len(records)]
        queue.release(end)

    for _ in range(600):
        kind, run, flags = (
            generator.randrange(1, 64),
            generator.getrandbits(generator.randrange(64)),
            generator.getrandbits(17),
        )
        sizes = [0, 1, 7, 8, 255, 256, 512, 513] + [32_768, 65_535, 65_536] * (generator.random() < 0.1)
        event_context, operation_info, target, arguments, result = (
            generator.randbytes(generator.choice(sizes)) for _ in range(5)
        )
        status = queue.put_event(
            kind,
            run,
            event_context,
            operation_info,
            target,
            ring.get_monotonic_ns(),
            flags,
            arguments,
            result,
        )
        if status == ring.FULL and generator.random() < 0.3:
            packed = msgpack.packb(
                [kind, run, event_context, operation_info, target, 0, 0, flags, arguments, result]
            )
            status = queue.put_record(packed, kind, run, flags, True)
            assert status == ring.ACCEPTED
        if status == ring.ACCEPTED:
            expected_records.append(
                [kind, run, event_context, operation_info, target, flags, arguments, result]
            )
        if generator.random() < 0.3:
            consume_records()
    while expected_records:
        consume_records()
    assert queue.released_position == queue.position > 0


def check_damaged_image_yields_a_prefix(seed):
    generator = random.Random(seed)
    memory = bytearray(ring.RING_HEADER_BYTES + 4096)
    queue = ring.Ring(memory, SESSION, ring.get_address)
    while not queue.put_event(
        1, 1, b"", b"", b"", ring.get_monotonic_ns(), 0, generator.randbytes(generator.randrange(60)), b""
    ):
        pass
    all_records, _, _ = ring.read_records(memory, SESSION, 0, 2**64 - 1)
    for _ in range(300):
        image = bytearray(memory)
        offset = ring.RING_HEADER_BYTES + generator.randrange(queue.position)
        image[offset] ^= generator.randrange(1, 256)
        packed, end, _ = ring.read_records(image, SESSION, 0, 2**64 - 1)
        assert all_records.startswith(packed)
        assert end <= offset - ring.RING_HEADER_BYTES
        assert ring.read_records(image, SESSION, generator.getrandbits(64), 2**64 - 1)[0] == b""


def check_push_agrees_with_the_prefilter(seed):
    generator, prefilter = random.Random(seed), create_prefilter()
    queue = ring.Ring(mmap.mmap(-1, 1 << 22), SESSION, ring.get_address)
    for _ in range(1000):
        packed = bytearray(msgpack.packb(generate_value(generator)))
        for _ in range(generator.randrange(3)):
            packed[generator.randrange(len(packed))] = generator.randrange(256)
        data = bytes(packed[: generator.choice([None, generator.randrange(len(packed))])])
        exact = ffi.new("char[]", list(map(int.to_bytes, data)))  # with no spare byte after it to overread
        scan_flags = lib.sc_scan_payload(prefilter, exact, len(data))
        lib.sc_get_shape(exact, len(data))
        assert lib.sc_find_secret_delimiter(prefilter, exact, len(data), 0) <= len(data)
        assert lib.sc_find_needle(prefilter, exact, len(data), 0).end <= len(data)
        scan_flags &= lib.SC_SCAN_SECRET if data.startswith((b"\xc4", b"\xc5")) else ~0  # bare bytes
        assert ring.push_call(queue, prefilter, 0, b"", b"", b"", 0, 0, b"\xc0", data) == bool(scan_flags)


def check_detached_ring_accesses_no_memory(seed):
    memory = mmap.mmap(-1, 8192)
    queue = ring.Ring(memory, SESSION, ring.get_address)
    for _ in range(seed + 10):
        queue.put_record(b"x" * 1000, 1, 0, 0, True)
    queue.detach()
    memory.close()
    assert ring.push_call(queue, create_prefilter(), 0, b"", b"", b"", 0, 0, b"", b"") == ring.CLOSED
    assert queue.put_record(b"x", 1, 0, 0, True) == ring.CLOSED
    queue.wait(60_000)
    queue.detach()


PROPERTIES = [
    check_ring_is_a_queue,
    check_damaged_image_yields_a_prefix,
    check_push_agrees_with_the_prefilter,
    check_detached_ring_accesses_no_memory,
]
SEEDS = range(8)

if __name__ == "__main__":
    import shadowcap._native

    for check in PROPERTIES:
        for seed in SEEDS:
            check(seed)
    print(shadowcap._native.__file__)
