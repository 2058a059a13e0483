"""Codecs for the standard library's types, and for lxml elements and SQLAlchemy rows, which mirror them.

A type's module is imported only when a value of that type is decoded.
"""

import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from types import MappingProxyType, SimpleNamespace
from typing import Any, Final, NoReturn

import msgpack

from shadowcap._codec import tags
from shadowcap._codec.introspection import get_class_name
from shadowcap._codec.substitutes import DecodeContext, ErrorFactory, create_substitute_class
from shadowcap._codec.tags import Tag
from shadowcap._errors import JournalError
from shadowcap._lazy import import_cached

SplitFunction = Callable[[Any], Sequence[Any]]
EncodingPlan = tuple[Tag, SplitFunction]
BuildFunction = Callable[..., object]  # takes a DecodeContext, then the parts

SQLITE_ROW: Final = "sqlite3/Row"
SQLALCHEMY_ROW: Final = "sqlalchemy.engine.row/Row"
SQLALCHEMY_MAPPING: Final = "sqlalchemy.engine.row/RowMapping"

_PATH_CLASS_NAMES: Final = ("PurePosixPath", "PureWindowsPath", "PosixPath", "WindowsPath")
_IP_CLASS_NAMES: Final = tuple(
    f"IPv{version}{kind}" for version in "46" for kind in ("Address", "Network", "Interface")
)
# A defaultdict calls its factory, so a journal may select only these side-effect-free ones.
_SAFE_DEFAULT_FACTORIES: Final = {
    get_class_name(cls): cls
    for cls in (bool, bytes, Counter, deque, dict, float, frozenset, int, list, OrderedDict, set, str, tuple)
}


def get_memoryview_plan(view: memoryview) -> EncodingPlan:
    if view.format == "B" and view.ndim == 1:
        return tags.MEMORYVIEW, lambda view: (view.readonly, view.tobytes())
    return tags.TYPED_VIEW, _split_typed_view


def _split_typed_view(view: Any) -> Sequence[object]:
    parts = (view.readonly, view.format, list(view.shape), view.tobytes())
    _build_typed_view(None, *parts)  # Raises for a format that could not be rebuilt.
    return parts


def _build_view(_: object, readonly: bool, raw: bytes) -> memoryview:
    return memoryview(raw if readonly else _build_bytearray(None, raw))


def _build_typed_view(_: object, readonly: bool, code: Any, shape: list[int], raw: bytes) -> object:
    view = _build_view(None, readonly, raw)
    return view.cast(code, shape) if raw else view.cast(code)


def _build_bytearray(_: object, raw: bytes) -> bytearray:
    return bytearray(memoryview(raw))  # Without memoryview, an int in a corrupt journal would be a size.


def _split_default_dict(value: "defaultdict[object, object]") -> Sequence[object]:
    factory = value.default_factory
    name = None if factory is None else get_class_name(factory if type(factory) is type else type(factory))
    return name, dict(dict.items(value))


def _build_default_dict(context: DecodeContext, factory: str | None, items: dict[object, object]) -> object:
    if factory is None or factory in _SAFE_DEFAULT_FACTORIES:
        return defaultdict(_SAFE_DEFAULT_FACTORIES[factory] if factory else None, dict.items(items))
    context.report_substitution("collections/defaultdict")
    return defaultdict(
        create_substitute_class(factory, _UnrecordedFactory)(context.create_error), dict.items(items)
    )


class _UnrecordedFactory:
    """A defaultdict factory that fails the replay when it is called."""

    def __init__(self, create_error: ErrorFactory | None) -> None:
        self._create_error = create_error or KeyError

    def __call__(self) -> NoReturn:
        raise self._create_error(
            "a missing key was read from a defaultdict whose factory was not recorded; "
            "use a built-in type such as int or list as the factory, or return a dict"
        )


def _build_dict_view(_: object, kind: str, content: Any) -> object:
    if kind == "keys":
        return dict.fromkeys(list.copy(content)).keys()
    if kind == "values":
        return dict(enumerate(list.copy(content))).values()
    return dict.items(content) if kind == "items" else MappingProxyType(dict.copy(content))


def _pair_columns(names: Iterable[str], cells: Iterable[object]) -> list[dict[str, object]]:
    """Return one map for each column: names may repeat, and redaction needs each beside its value."""
    return [{name: cell} for name, cell in zip(names, cells, strict=True)]


def _split_array(value: Any) -> Sequence[object]:
    return value.typecode, _swap_if_big_endian(value[:]).tobytes()


def _swap_if_big_endian(value: Any) -> Any:
    if sys.byteorder == "big":
        value.byteswap()
    return value


def _build_array(_: object, typecode: str, raw: bytes) -> object:
    value = import_cached("array").array(typecode)
    value.frombytes(raw)
    return _swap_if_big_endian(value)


def _split_decimal(value: object) -> Sequence[object]:
    return (str(value).replace("e", "E"),)  # The decimal context determines the exponent's case.


def _get_allowed_class(name: str, allowed: tuple[str, ...], module_name: str) -> Any:
    if name not in allowed:
        raise ValueError(name)
    return getattr(import_cached(module_name), name)


def _split_with_class_name(value: object) -> Sequence[object]:
    return type(value).__name__, str(value)


# By class name, so that recognising a type does not import its module.
PLANS: Final[dict[str, EncodingPlan]] = {
    "builtins/tuple": (tags.TUPLE, lambda value: value),
    "builtins/set": (tags.SET, list),
    "builtins/frozenset": (tags.FROZENSET, list),
    "builtins/bytearray": (tags.BYTEARRAY, lambda value: (bytes(value),)),
    "builtins/complex": (tags.COMPLEX, lambda value: (value.real, value.imag)),
    "builtins/range": (tags.RANGE, lambda value: (value.start, value.stop, value.step)),
    "builtins/slice": (tags.SLICE, lambda value: (value.start, value.stop, value.step)),
    "builtins/ellipsis": (tags.ELLIPSIS, lambda _: ()),
    "builtins/NotImplementedType": (tags.NOT_IMPLEMENTED, lambda _: ()),
    "collections/deque": (tags.DEQUE, lambda value: (value.maxlen, list(value))),
    "collections/OrderedDict": (tags.ORDERED_DICT, lambda value: (dict(value),)),
    "collections/defaultdict": (tags.DEFAULT_DICT, _split_default_dict),
    "builtins/dict_keys": (tags.DICT_VIEW, lambda view: ("keys", list(view))),
    "builtins/dict_items": (tags.DICT_VIEW, lambda view: ("items", dict(view))),
    "builtins/mappingproxy": (tags.DICT_VIEW, lambda view: ("proxy", dict(view))),
    "builtins/dict_values": (tags.DICT_VIEW, lambda view: ("values", list(view))),
    SQLITE_ROW: (tags.CUSTOM, lambda row: (SQLITE_ROW, _pair_columns(row.keys(), row))),
    SQLALCHEMY_ROW: (tags.CUSTOM, lambda row: (SQLALCHEMY_ROW, _pair_columns(row._fields, row))),
    SQLALCHEMY_MAPPING: (tags.CUSTOM, lambda row: (SQLALCHEMY_MAPPING, _pair_columns(row, row.values()))),
    "types/SimpleNamespace": (tags.NAMESPACE, lambda value: (vars(value),)),
    "array/array": (tags.ARRAY, _split_array),
    "decimal/Decimal": (tags.DECIMAL, _split_decimal),
    "fractions/Fraction": (tags.FRACTION, lambda value: value.as_integer_ratio()),
    **dict.fromkeys(["uuid/UUID", "asyncpg.pgproto.pgproto/UUID"], (tags.UUID, lambda value: (str(value),))),
    "msgpack.ext/Timestamp": (tags.TIMESTAMP, lambda value: (value.seconds, value.nanoseconds)),
    **{f"ipaddress/{name}": (tags.IP, _split_with_class_name) for name in _IP_CLASS_NAMES},
    **{
        f"{module_name}/{name}": (tags.PATH, _split_with_class_name)
        for module_name in ("pathlib", "pathlib._local")
        for name in _PATH_CLASS_NAMES
    },
}

BUILDERS: Final[dict[Tag, BuildFunction]] = {
    tags.TUPLE: lambda _, *items: items,
    tags.SET: lambda _, *items: set(items),
    tags.FROZENSET: lambda _, *items: frozenset(items),
    tags.BIG_INT: lambda _, digits: int(digits, 16),
    tags.BYTEARRAY: _build_bytearray,
    tags.MEMORYVIEW: _build_view,
    tags.TYPED_VIEW: _build_typed_view,
    tags.COMPLEX: lambda _, real, imaginary: complex(real, imaginary),
    tags.RANGE: lambda _, start, stop, step: range(start, stop, step),
    tags.SLICE: lambda _, start, stop, step: slice(start, stop, step),
    tags.ELLIPSIS: lambda _: ...,
    tags.NOT_IMPLEMENTED: lambda _: NotImplemented,
    tags.DEQUE: lambda _, maxlen, items: deque(list.copy(items), maxlen),
    tags.ORDERED_DICT: lambda _, items: OrderedDict(dict.items(items)),
    tags.DEFAULT_DICT: _build_default_dict,
    tags.NAMESPACE: lambda _, fields: SimpleNamespace(**fields),
    tags.DICT_VIEW: _build_dict_view,
    tags.ARRAY: _build_array,
    tags.DECIMAL: lambda _, text: import_cached("decimal").Decimal(str.strip(text)),
    tags.FRACTION: lambda _, numerator, denominator: import_cached("fractions").Fraction(
        numerator, denominator + 0
    ),
    tags.UUID: lambda _, text: import_cached("uuid").UUID(text),
    tags.TIMESTAMP: lambda _, seconds, nanoseconds: msgpack.Timestamp(seconds, nanoseconds),
    tags.IP: lambda _, name, text: _get_allowed_class(name, _IP_CLASS_NAMES, "ipaddress")(text),
    tags.PATH: lambda _, name, text: _get_allowed_class(name, _PATH_CLASS_NAMES, "pathlib")(text),
}


# Regular expressions, their matches, and XML elements.
PATTERN_CLASS_NAME: Final = "re/Pattern"
MATCH_CLASS_NAME: Final = "re/Match"
ELEMENT_CLASS_NAME: Final = "xml.etree.ElementTree/Element"
LXML_ELEMENT_CLASS_NAME: Final = "lxml.etree/_Element"
ELEMENT_CLASS_NAMES: Final = (ELEMENT_CLASS_NAME, LXML_ELEMENT_CLASS_NAME)

_MIN_ELEMENT_BYTES: Final = 4  # as in `<a/>`


def _require_type(value: object, *classes: type) -> Any:
    """Return `value`, or raise TypeError: a journal may hold any object here, whose methods must not run."""
    if type(value) not in classes:
        raise TypeError(f"expected {classes[0].__name__}, not {type(value).__name__}")
    return value


def _build_pattern(state: list[object]) -> object:
    source, flags = _require_type(state, list)
    return re.compile(_require_type(source, str, bytes), _require_type(flags, int))


def _list_offsets(match: re.Match[Any]) -> list[int]:
    return [match.pos, match.endpos, *chain(*match.regs)]


def _build_match(state: list[object]) -> object:
    """A match has no constructor, so repeat the search and require the recorded offsets."""
    pattern, text, offsets = _require_type(state, list)
    offsets = [_require_type(offset, int) for offset in _require_type(offsets, list)]
    arguments = _require_type(pattern, re.Pattern), _require_type(text, str, bytes), *offsets[:2]
    for match in _find_matches(*arguments):
        if match is not None and _list_offsets(match) == offsets:
            return match
    raise JournalError(
        "a recorded re.Match cannot be reproduced from its string, for example because a secret was removed "
        "from that string; return its groups instead"
    )


def _find_matches(pattern: re.Pattern[Any], *arguments: Any) -> Iterator[re.Match[Any] | None]:
    yield pattern.match(*arguments)
    yield pattern.fullmatch(*arguments)
    yield from pattern.finditer(*arguments)


def estimate_element_size(element: Any, limit: int) -> int:
    """Return a lower bound of the packed size, and stop counting above `limit`."""
    size = 0
    for node in element.iter():
        size += _MIN_ELEMENT_BYTES + (len(node.text) if type(node.text) is str else 0)
        if size > limit:
            break
    return size


def overwrite_element(target: Any, source: Any) -> None:
    target.clear()
    target.tag, target.text, target.tail = source.tag, source.text, source.tail
    target.attrib.update(source.attrib)
    target.extend(list(source))


def _split_element(root: Any) -> tuple[str, list[object]]:
    """List the nodes in document order. Each text is keyed by its tag, which redaction reads."""
    nodes: list[object] = []
    for node in root.iter():
        _require_type(node, type(root))
        nodes.append([{_require_type(node.tag, str): node.text}, dict(node.attrib), node.tail, len(node)])
    return ELEMENT_CLASS_NAME, nodes


def _build_element(nodes: list[object]) -> object:
    create_element, subtrees = import_cached("xml.etree.ElementTree").Element, list[Any]()
    for node in reversed(_require_type(nodes, list)):
        content, attributes, tail, child_count = _require_type(node, list)
        [(tag, text)] = dict.items(content)
        element = create_element(tag, dict.copy(attributes))
        element.text, element.tail = text, tail
        element.extend([subtrees.pop() for _ in range(_require_type(child_count, int))])
        subtrees.append(element)
    [root] = subtrees
    return root


def _get_lxml_element_plan(element: Any) -> EncodingPlan | None:
    """Return a plan only for a root element, since any other gives access to the rest of its document."""
    return (tags.CUSTOM, _split_lxml_element) if element.getroottree().getroot() is element else None


def _split_lxml_element(root: Any) -> tuple[str, str]:
    return LXML_ELEMENT_CLASS_NAME, import_cached("lxml.etree").tostring(
        root.getroottree(), encoding="unicode"
    )


def _build_lxml_element(text: str) -> object:
    etree = import_cached("lxml.etree")
    parser = etree.XMLParser(resolve_entities=False, no_network=True, strip_cdata=False)
    return etree.fromstring(_require_type(text, str), parser)


PARSER_PLANS: Final[dict[str, EncodingPlan | Callable[[Any], EncodingPlan | None]]] = {
    PATTERN_CLASS_NAME: (tags.CUSTOM, lambda pattern: (PATTERN_CLASS_NAME, [pattern.pattern, pattern.flags])),
    MATCH_CLASS_NAME: (
        tags.CUSTOM,
        lambda match: (
            MATCH_CLASS_NAME,
            [match.re, _require_type(match.string, str, bytes), _list_offsets(match)],
        ),
    ),
    ELEMENT_CLASS_NAME: (tags.CUSTOM, _split_element),
    LXML_ELEMENT_CLASS_NAME: _get_lxml_element_plan,
}
PARSER_DECODERS: Final[dict[str, Callable[[Any], object]]] = {
    PATTERN_CLASS_NAME: _build_pattern,
    MATCH_CLASS_NAME: _build_match,
    ELEMENT_CLASS_NAME: _build_element,
    LXML_ELEMENT_CLASS_NAME: _build_lxml_element,
}
