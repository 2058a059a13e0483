"""The tags of types that msgpack cannot represent. docs/values.md lists the parts of each."""

from typing import Final

import msgpack

# Shapes: how comparison and redaction treat the parts that follow a tag's metadata.
ATOM: Final = 0  # no such parts: the metadata is the entire value
SEQUENCE: Final = 1  # indexed items
UNORDERED: Final = 2  # items without a position
WRAPPER: Final = 3  # each part has the value's own field path, so the keys of a map are the value's fields

BY_CODE: Final[dict[int, "Tag"]] = {}


class Tag:
    """Marks an array as a typed value. Its first `metadata_count` parts are never searched for secrets.

    `part_count` is None if the number of parts varies.
    """

    __slots__ = ("marker", "metadata_count", "name", "part_count", "shape")

    def __init__(
        self, code: int, name: str, shape: int, part_count: int | None = None, metadata_count: int = 0
    ) -> None:
        self.name = name
        self.shape = shape
        self.part_count = part_count
        self.metadata_count = (part_count or 0) if shape == ATOM else metadata_count
        self.marker = msgpack.ExtType(code, b"")
        BY_CODE[code] = self

    def __repr__(self) -> str:
        return f"<{self.name}>"


TUPLE: Final = Tag(1, "tuple", SEQUENCE)
SET: Final = Tag(2, "set", UNORDERED)
FROZENSET: Final = Tag(3, "frozenset", UNORDERED)
BIG_INT: Final = Tag(4, "int", ATOM, 1)
BYTEARRAY: Final = Tag(5, "bytearray", WRAPPER, 1)
MEMORYVIEW: Final = Tag(6, "memoryview", WRAPPER, 2, metadata_count=1)
TYPED_VIEW: Final = Tag(7, "typedview", ATOM, 4)
COMPLEX: Final = Tag(8, "complex", ATOM, 2)
RANGE: Final = Tag(9, "range", ATOM, 3)
SLICE: Final = Tag(10, "slice", SEQUENCE, 3)
ELLIPSIS: Final = Tag(11, "Ellipsis", ATOM, 0)
NOT_IMPLEMENTED: Final = Tag(12, "NotImplemented", ATOM, 0)
DEQUE: Final = Tag(13, "deque", WRAPPER, 2, metadata_count=1)
ORDERED_DICT: Final = Tag(14, "OrderedDict", WRAPPER, 1)
DEFAULT_DICT: Final = Tag(15, "defaultdict", WRAPPER, 2, metadata_count=1)
NAMESPACE: Final = Tag(16, "namespace", WRAPPER, 1)
ARRAY: Final = Tag(17, "array", ATOM, 2)
DICT_VIEW: Final = Tag(18, "dictview", WRAPPER, 2, metadata_count=1)

DATETIME: Final = Tag(20, "datetime", ATOM, 3)
DATE: Final = Tag(21, "date", ATOM, 1)
TIME: Final = Tag(22, "time", ATOM, 3)
TIMEDELTA: Final = Tag(23, "timedelta", ATOM, 3)
TIMEZONE: Final = Tag(24, "timezone", ATOM, 2)
ZONE: Final = Tag(25, "ZoneInfo", ATOM, 1)
OTHER_ZONE: Final = Tag(26, "tzinfo", ATOM, 3)
TIMESTAMP: Final = Tag(27, "Timestamp", ATOM, 2)
VARIABLE_ZONE: Final = Tag(28, "variablezone", ATOM, 4)

DECIMAL: Final = Tag(30, "Decimal", ATOM, 1)
FRACTION: Final = Tag(31, "Fraction", ATOM, 2)
UUID: Final = Tag(32, "UUID", WRAPPER, 1)
PATH: Final = Tag(33, "path", WRAPPER, 2, metadata_count=1)
IP: Final = Tag(34, "ip", ATOM, 2)

CLASS: Final = Tag(40, "class", ATOM, 1)
ENUM: Final = Tag(41, "enum", WRAPPER, 3, metadata_count=2)
NAMEDTUPLE: Final = Tag(42, "namedtuple", WRAPPER, 2, metadata_count=1)
STRUCT: Final = Tag(43, "struct", WRAPPER, 3, metadata_count=1)
SUBCLASS: Final = Tag(44, "subclass", WRAPPER, 3, metadata_count=1)
DATACLASS: Final = Tag(45, "dataclass", WRAPPER, 2, metadata_count=1)
ATTRS: Final = Tag(46, "attrs", WRAPPER, 2, metadata_count=1)
EXCEPTION: Final = Tag(47, "exception", WRAPPER, 3, metadata_count=2)
CUSTOM: Final = Tag(48, "custom", WRAPPER, 2, metadata_count=1)
OBJECT: Final = Tag(49, "object", WRAPPER, 4, metadata_count=3)

MODEL: Final = Tag(50, "pydantic", WRAPPER, 5, metadata_count=1)
SECRET: Final = Tag(51, "secret", WRAPPER, 2, metadata_count=1)
MESSAGE: Final = Tag(52, "protobuf", WRAPPER, 3, metadata_count=1)
NDARRAY: Final = Tag(53, "ndarray", ATOM, 3)
ITEM_ARRAY: Final = Tag(54, "itemarray", WRAPPER, 3, metadata_count=2)
URL: Final = Tag(55, "url", WRAPPER, 3, metadata_count=2)
HELPER: Final = Tag(56, "helper", ATOM, 2)

REFERENCE: Final = Tag(60, "reference", ATOM, 2)
OPAQUE: Final = Tag(61, "opaque", ATOM, 1)
STUB: Final = Tag(62, "stub", ATOM, 1)
