import random
import struct

import pytest

from shadowcap.adapters._sql.postgres.result_set import decode_cell, encode_cell

TEXT, INT4, UUID, UNKNOWN = 25, 23, 2950, 99999


def encode_member(cell):
    return struct.pack("!i", -1) if cell is None else struct.pack("!i", len(cell)) + cell


def encode_array(oid, *cells):
    return struct.pack("!5i", 1, 0, oid, len(cells), 1) + b"".join(map(encode_member, cells))


def test_any_binary_cell_round_trips():
    generator = random.Random(5)
    chunks = [
        encode_member(None),
        encode_member(b""),
        encode_member(b"ab"),
        b"\0\0\0\1",
        b"\0\0\0\2",
        b"\0\0\0\x17",
        b"\xff",
    ]
    for _ in range(5000):
        cell = b"".join(generator.choices(chunks, k=generator.randrange(8)))
        oid = generator.choice([TEXT, INT4, UUID, UNKNOWN])
        assert encode_cell(decode_cell(cell, oid, True), oid, True) == cell


def test_a_member_of_a_binary_array_can_change_its_length():
    value = decode_cell(encode_array(TEXT, b"short", None), UNKNOWN, True)
    value[2][0] = b"a good deal longer"
    assert encode_cell(value, UNKNOWN, True) == encode_array(TEXT, b"a good deal longer", None)


@pytest.mark.parametrize(
    ("cell", "secrets", "again"),
    [
        (rb'{a,NULL,"b,\"\\"}', [b"a", b'b,"\\'], rb'{"a",NULL,"b,\"\\"}'),
        (b'(a,,"b""c")', [b"a", b'b"c'], rb'("a",,"b\"c")'),
    ],
)
def test_each_member_of_a_secret_array_or_row_is_marked_separately(cell, secrets, again):
    value = decode_cell(cell, UNKNOWN, False, lambda item: {"secret": item})
    assert [chunk["secret"] for chunk in value if type(chunk) is dict] == secrets
    assert encode_cell(value, UNKNOWN, False) == again
