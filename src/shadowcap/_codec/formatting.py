"""Formats payloads and trees as one line of Python-like text."""

from collections.abc import Iterable, Iterator
from typing import Final

from shadowcap._codec import tags
from shadowcap._codec.codecs.exceptions import MESSAGE_FIELD
from shadowcap._codec.msgpack_io import TaggedNode, Tree, unpack_tree

_CLASS_NAME_TAGS: Final = (
    *(tags.NAMEDTUPLE, tags.STRUCT, tags.SUBCLASS, tags.DATACLASS, tags.ATTRS, tags.EXCEPTION),
    *(tags.CUSTOM, tags.MODEL, tags.SECRET, tags.MESSAGE, tags.URL, tags.PATH, tags.IP, tags.OBJECT),
)
_FIELD_TAGS: Final = (
    *(tags.NAMEDTUPLE, tags.DATACLASS, tags.ATTRS, tags.EXCEPTION),
    *(tags.MODEL, tags.MESSAGE, tags.NAMESPACE, tags.OBJECT),
)


def format_packed(data: bytes, limit: int = 120) -> str:
    """Format the payload `data` in at most `limit` characters, with control characters escaped."""
    return format_tree(unpack_tree(data), limit)


def format_tree(value: Tree, limit: int) -> str:
    text = ""
    for chunk in _format_value(value, limit):
        text += escape_unprintable(chunk)
        if len(text) > limit:
            return (text[: max(limit - 3, 0)] + "...")[:limit]
    return text


def escape_unprintable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _format_value(value: Tree, limit: int) -> Iterator[str]:
    if type(value) is dict:
        entries = (_format_entry(_format_value(key, limit), ": ", item, limit) for key, item in value.items())
        yield from _format_delimited("{", entries, "}")
    elif type(value) is list:
        yield from _format_delimited("[", _format_items(value, limit), "]")
    elif type(value) is TaggedNode:
        yield from _format_node(value, limit)
    else:
        yield repr(value[:limit] if type(value) is str or type(value) is bytes else value)


def _format_items(values: Iterable[Tree], limit: int) -> Iterator[Iterator[str]]:
    return (_format_value(value, limit) for value in values)


def _format_entry(key: Iterable[str], separator: str, value: Tree, limit: int) -> Iterator[str]:
    yield from key
    yield separator
    yield from _format_value(value, limit)


def _format_delimited(opening: str, items: Iterable[Iterator[str]], closing: str) -> Iterator[str]:
    yield opening
    for index, item in enumerate(items):
        if index:
            yield ", "
        yield from item
    yield closing


def _format_node(node: TaggedNode, limit: int) -> Iterable[str]:
    tag, parts = node.tag, node.parts
    if tag is tags.TUPLE:
        return _format_delimited("(", _format_items(parts, limit), ",)" if len(parts) == 1 else ")")
    if tag is tags.SET and parts:
        return _format_delimited("{", _format_items(parts, limit), "}")
    if tag is tags.REFERENCE and type(parts[1]) is list:
        return [f"<{' '.join(map(str, [parts[0], *parts[1][:2]]))}>"]
    if tag in (tags.OPAQUE, tags.STUB, tags.CLASS):
        return [f"<{tag.name} {str(parts[0]) if tag is tags.OPAQUE else _get_short_name(parts[0])}>"]
    if tag is tags.ENUM and parts[1]:
        return [f"{_get_short_name(parts[0])}.{parts[1]!s}"]
    if tag is tags.BIG_INT or tag.part_count == 0:
        return [_format_big_int(parts[0]) if parts else tag.name]
    name = _get_short_name(parts[0]) if tag in _CLASS_NAME_TAGS else tag.name
    return _format_delimited(f"{name}(", _format_arguments(node, limit), ")")


def _format_arguments(node: TaggedNode, limit: int) -> Iterator[Iterator[str]]:
    tag, contents = node.tag, node.contents
    if tag in _FIELD_TAGS and type(contents[0]) is dict:
        fields = dict(contents[0])
        if tag is tags.EXCEPTION and type(args := fields.get("args")) is list:
            del fields["args"]
            yield from _format_items(args, limit)
        yield from (
            _format_entry([str(name)], "=", item, limit)
            for name, item in fields.items()
            if name != MESSAGE_FIELD
        )
    elif tag.shape == tags.WRAPPER:
        yield from _format_items([contents[0], *filter(None, contents[1:])], limit)
    elif tag in (tags.DATETIME, tags.TIME, tags.TIMEZONE):
        yield from _format_items([node.parts[0], *filter(None, node.parts[1:])], limit)
    else:
        yield from _format_items(node.parts[tag is tags.IP :], limit)


def _get_short_name(name: object) -> str:
    return str(name).rpartition("/")[2].rpartition(".")[2]


def _format_big_int(digits: Tree) -> str:
    try:
        return str(int(digits, 16) if isinstance(digits, str | bytes) else digits)
    except ValueError:
        return str(digits)  # It exceeds Python's limit on decimal digits.
