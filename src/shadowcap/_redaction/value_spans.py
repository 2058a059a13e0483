"""Finds the start and end of a secret value in text, after its name or by an adjacent field."""

import re
from typing import Final, NamedTuple

from shadowcap._codec.secret_names import SecretNames, get_value_key, is_metadata_name, normalize_name
from shadowcap._lazy import LazyPattern, import_cached
from shadowcap._redaction.encodings import decode_backslashes, decode_percent
from shadowcap._redaction.secret_registry import MIN_SEARCHABLE_LENGTH
from shadowcap._redaction.structured_values import PARAMETERIZED_SCHEMES, TOKEN_SCHEMES, DecodeFunction

LOOKBEHIND_BYTES: Final = 160
_LONG_LOOKBEHIND_BYTES: Final = 4096
_MAX_ELEMENT_BYTES: Final = 16384
_MAX_JSON_DEPTH: Final = 32
_AMPERSANDS: Final = (b"&amp;", b"&#38;", b"\\u0026")

_REVERSED_KEY: Final = LazyPattern(rb"""(?:["']\\*)?\s*[:>]["']?\\*([\w-]+)""")
_OPENING_TAG_START: Final = LazyPattern(rb"<(?:[\w.-]+:)?\Z")
_CLOSING_TAG_START: Final = LazyPattern(rb"<\\?/(?:[\w.-]+:)?\Z")
_ELEMENT_TEXT: Final = LazyPattern(
    rb"(?s)>\s*+(?:<!\[CDATA\[((?:(?!<!\[CDATA\[).)*?)\]\]>|([^<]*[^<\s]))\s*+<\\?/"
)
_WHITESPACE: Final = LazyPattern(rb">?[ \t]*")
_JSON_WHITESPACE: Final = LazyPattern(rb">?\s*")
# A truncated string extends to the end of the text.
_QUOTED_STRING: Final = LazyPattern(
    rb"""(?s)[bu]?(?:"((?:[^"\\]|\\.)*+)(?:"|\\?\Z)|'((?:[^'\\]|\\.|'')*+)(?:'|\\?\Z)"""
    rb"""|\\(["'])((?:\\\\\\.|\\[^"']|[^\\"])*?)\\\3)"""
)
_JSON_NUMBER: Final = LazyPattern(rb"-?[0-9][0-9.eE+-]*(?![^\s,}\]\\])")
_JSON_PUNCTUATION: Final = LazyPattern(rb"(?:[\s,:]|\\[nrt]|true|false|null|True|False|None)*")
_EMBEDDED_OBJECT: Final = LazyPattern(
    rb"""\{(?:[\s,:{}\[\]]|\\[nrt]|\\"(?:\\\\\\.|\\[^"']|[^\\"])*+\\"|-?[0-9][0-9.]*+|true|false|null)++"""
)
_KEY_END: Final = LazyPattern(rb"\s*:")

_QUERY_VALUE: Final = LazyPattern(rb"""(?:[^\s&#"'<>\\]|\\(?!["'nr]|u0026))+""")
_CONNECTION_STRING_VALUE: Final = LazyPattern(
    rb"""\{(?:[^}]|\}\}){1,512}\}|[^;\r\n"'\s]+(?: [^;\r\n"'=]+(?=;))?"""
)
_UNQUOTED_VALUE: Final = LazyPattern(rb"""(?:(?![&;,|][\w.%\[\]-]+=|\\["'nr]|</|["'](?!\w))[^\s\0])+""")
_REST_OF_LINE: Final = LazyPattern(rb"""(?:(?!\\[rn"']|["'](?:\Z|[\s)\]}]))[^\r\n])+""")
_CREDENTIALS: Final = LazyPattern(rb"%b +[\w.~+/=%%:|-]+" % TOKEN_SCHEMES)
_PARAMETERIZED_CREDENTIALS: Final = LazyPattern(
    rb"""%b +(?:="[^"\r\n]*"|[^\r\n"'\\])+""" % PARAMETERIZED_SCHEMES
)
_COOKIES: Final = LazyPattern(rb"""[^\s=;"']+=(?:"[^"\r\n]*")?(?:="[^"\r\n]*"|[^\r\n"'\\])*""")
_ENTRY_END: Final = LazyPattern(rb"[ \t]*(?:[\r\n,}#]|\\[rn]|\Z)")
_ENTRY_START: Final = LazyPattern(rb"(?:\A|[\r\n{,]|\\n)[ \t>-]*\Z")
_HEADER_NAME: Final = LazyPattern(r"[Xx]-.*|(?:[A-Z]\w*-)+[A-Z]\w*|Authorization|Cookie")
_PROSE_WORD: Final = LazyPattern(rb"[A-Za-z][a-z]{0,11}[.!?:]?|YES|NO")

# Not a secret despite its position: a bind parameter, a template field, a constant or a mask.
_NON_VALUE: Final = LazyPattern(
    rb"\?[0-9]*|%[sbt]|%\(\w+\)[sbt]?|\$[0-9]{1,3}|\$\{\w+\}|\*+|\.\.\.|[\[({<]|\{\{|<[A-Za-z_.]+>"
    rb"|\{\{.*\}\}|\{(?:[a-z_.]*|[A-Z_]*|[0-9])\}"
    rb"|(?:\?|%s|\$[0-9]+)::.*|(?i:none|null|nil|true|false)"
)
_OBJECT_REPR: Final = LazyPattern(rb"<[\w.]+ [^<>\r\n]{0,200}>")
_NAMED_PARAMETER: Final = LazyPattern(rb"[:@$][A-Za-z_]\w*|\w+\(.*")
_SQL_STATEMENT: Final = LazyPattern(
    rb"(?is)(?>.*?\bselect\b).*?\bfrom\b|(?>.*?\bupdate\b).*?\bset\b"
    rb"|.*?\b(?:delete\s+from|(?-i:WHERE))\b|where\b"
)
_SQL_POSITION: Final = LazyPattern(
    rb"""(?i)(?:\b(?:where|set|and|or|on|when|not|having)\s|[,(])[\s\w."`]*\Z"""
)


class ValueSpan(NamedTuple):
    """The offsets of a value in a text, and the function that reverses its escaping."""

    start: int
    end: int
    decode: DecodeFunction = bytes


class NameOccurrence(NamedTuple):
    """A name in a text, with its offset and that of the delimiter that follows it."""

    name: str
    start: int
    delimiter: int
    is_quoted: bool
    is_spaced: bool


def get_preceding_separator(text: bytes, start: int) -> bytes:
    """Return the byte before `start`, or `&` for the escaped forms that XML and JSON encoders write."""
    return b"&" if text.endswith(_AMPERSANDS, 0, start) else text[max(start - 1, 0) : start]


def find_value_spans(text: bytes, occurrence: NameOccurrence) -> list[ValueSpan]:
    """Return the span of the value that follows `occurrence`, or those of a container's leaves."""
    delimiter = text[occurrence.delimiter : occurrence.delimiter + 1]
    if delimiter == b">":
        return _find_element_spans(text, occurrence)
    whitespace = (_JSON_WHITESPACE if occurrence.is_quoted else _WHITESPACE)().match(
        text, occurrence.delimiter + 1
    )
    start = whitespace.end() if whitespace else occurrence.delimiter + 1
    if delimiter == b"=" and _is_sql(text, occurrence) and not text.startswith(b"'", start):
        return []
    if not occurrence.is_quoted and _is_closing_quote(text, occurrence, start):
        return []
    if quoted := match_quoted_string(text, start):
        if leaves := _find_embedded_json_leaves(text, quoted[0]):
            return leaves
        return [] if is_non_value(text, *quoted[0][:2]) else [quoted[0]]
    if occurrence.is_quoted and delimiter == b":":
        return [leaf for leaf in _find_json_leaves(text, start) if not _is_metadata_value(text, leaf)]
    end = (
        _find_assigned_value_end(text, occurrence, start)
        if delimiter == b"="
        else _find_colon_value_end(text, occurrence, start)
    )
    if end <= start or is_non_value(text, start, end):
        return []
    return [ValueSpan(start, end, decode_percent if delimiter == b"=" else bytes)]


def is_non_value(text: bytes, start: int, end: int) -> bool:
    """Return whether the span matches `_NON_VALUE`, with any closing braces that were trimmed from it."""
    ends = [end + count for count in range(3) if text.startswith(b"}" * count, end)]
    return any(_NON_VALUE().fullmatch(text, start, candidate_end) for candidate_end in ends) or bool(
        _OBJECT_REPR().match(text, start)
    )


def _get_preceding_text(text: bytes, occurrence: NameOccurrence, size: int = LOOKBEHIND_BYTES) -> bytes:
    return text[max(occurrence.start - size, 0) : occurrence.start]


def _find_element_spans(text: bytes, occurrence: NameOccurrence) -> list[ValueSpan]:
    """Return the span of an XML element's text, or the spans of all its descendants' texts."""
    if not _OPENING_TAG_START().search(_get_preceding_text(text, occurrence)):
        return []
    closing = text.find(
        occurrence.name.encode() + b">", occurrence.delimiter, occurrence.delimiter + _MAX_ELEMENT_BYTES
    )
    if direct_text := _ELEMENT_TEXT().match(text, occurrence.delimiter):
        matches = [direct_text]
    elif closing > 0 and _CLOSING_TAG_START().search(text, closing - 32, closing):
        matches = list(_ELEMENT_TEXT().finditer(text, occurrence.delimiter, closing))
    else:
        return []
    leaves = [ValueSpan(*match.span(match.lastindex or 0)) for match in matches]
    return [
        leaf
        for leaf in leaves
        if not is_non_value(text, leaf.start, leaf.end) and not _is_metadata_value(text, leaf)
    ]


def _is_sql(text: bytes, occurrence: NameOccurrence) -> bool:
    """In SQL only a string literal is a secret; anything else is a column, a parameter or an expression."""
    return bool(
        _SQL_POSITION().search(_get_preceding_text(text, occurrence))
        and _SQL_STATEMENT().match(_get_preceding_text(text, occurrence, _LONG_LOOKBEHIND_BYTES))
    )


def _is_closing_quote(text: bytes, occurrence: NameOccurrence, start: int) -> bool:
    """Return whether a quote after `name=` ends the enclosing string, as in "/?token=" or ["token:"]."""
    quote, following = text[start : start + 1], text[start + 1 : start + 2]
    if quote not in (b'"', b"'") or following not in b",:;)]}> \r\n":
        return False
    outside, opening, _ = _get_preceding_text(text, occurrence, _LONG_LOOKBEHIND_BYTES).rpartition(quote)
    return bool(opening) and outside[-1:] in b" \t\n:=,([{bf"


def match_quoted_string(text: bytes, start: int) -> tuple[ValueSpan, int] | None:
    """Return the span of the content of the quoted string at `start`, and the offset after the string."""
    match = _QUOTED_STRING().match(text, start)
    if match is None:
        return None
    decode = (lambda raw: decode_backslashes(decode_backslashes(raw))) if match[3] else decode_backslashes
    return ValueSpan(*match.span(match.lastindex or 0), decode), match.end()


def _find_embedded_json_leaves(text: bytes, string: ValueSpan) -> list[ValueSpan]:
    """Return the leaves of a JSON object inside `string`, as secret stores return it. It must stay valid."""
    content = text[string.start : string.end]
    if not _EMBEDDED_OBJECT().fullmatch(content) or sum(map(content.count, b"{[")) >= _MAX_JSON_DEPTH:
        return []
    try:
        import_cached("json").loads(decode_backslashes(content))
    except ValueError:
        return []
    return [leaf for leaf in _find_json_leaves(text, string.start) if not _is_metadata_value(text, leaf)]


def _is_metadata_value(text: bytes, leaf: ValueSpan) -> bool:
    key = _REVERSED_KEY().match(text[max(leaf.start - LOOKBEHIND_BYTES, 0) : leaf.start][::-1])
    return key is not None and is_metadata_name(key[1][::-1].decode())


def _find_json_leaves(text: bytes, position: int) -> list[ValueSpan]:
    """Return the span of the number at `position`, or of all strings and numbers in the container there."""
    leaves, depth = [], 0
    while depth < _MAX_JSON_DEPTH:
        if quoted := match_quoted_string(text, position):
            leaf, position = quoted
            if not _KEY_END().match(text, position):
                leaves.append(leaf)
        elif number := _JSON_NUMBER().match(text, position):
            leaves.append(ValueSpan(*number.span()))
            position = number.end()
        elif text.startswith((b"{", b"[", b"(", b"}", b"]", b")"), position):
            depth += 1 if text[position] in b"{[(" else -1
            position += 1
        else:
            return leaves
        if depth <= 0:
            return leaves
        punctuation = _JSON_PUNCTUATION().match(text, position)
        position = punctuation.end() if punctuation else position
    return leaves


def _find_assigned_value_end(text: bytes, occurrence: NameOccurrence, start: int) -> int:
    """Return the end of the unquoted value of `name=value`, or `start` if there is none."""
    if text.startswith((b"=", b"&", b";"), start) or (
        start > occurrence.delimiter + 1 and not occurrence.is_spaced
    ):
        return start  # A comparison, or an empty value.
    if credentials := _CREDENTIALS().match(text, start):
        return credentials.end()
    separator = get_preceding_separator(text, occurrence.start)
    if separator in (b"?", b"&", b";"):
        match = (_CONNECTION_STRING_VALUE if separator == b";" else _QUERY_VALUE)().match(text, start)
        return match.end() if match else start
    end = _find_unquoted_end(text, start)
    is_parameter = occurrence.is_spaced and _NAMED_PARAMETER().fullmatch(text, start, end)
    return start if is_parameter else end


def _find_colon_value_end(text: bytes, occurrence: NameOccurrence, start: int) -> int:
    """Return the end of the unquoted value of `name: value`, or `start` for prose or `token:42`."""
    normalized_name = normalize_name(occurrence.name)
    if (
        match := _CREDENTIALS().match(text, start)
        if normalized_name.endswith(("authorization", "auth"))
        else None
    ):
        return match.end()
    if (
        match := _PARAMETERIZED_CREDENTIALS().match(text, start)
        if normalized_name.endswith("authorization")
        else None
    ):
        return match.end()
    starts_entry = _ENTRY_START().search(_get_preceding_text(text, occurrence))
    if start == occurrence.delimiter + 1 and not (starts_entry and _HEADER_NAME().fullmatch(occurrence.name)):
        return start
    if match := _COOKIES().match(text, start) if normalized_name.endswith("cookie") else None:
        return match.end()
    if (
        match := _REST_OF_LINE().match(text, start)
        if starts_entry and normalized_name.endswith("authorization")
        else None
    ):
        return match.end()
    if text.startswith(b"Bearer ", start) and (match := _CREDENTIALS().match(text, start)):
        return match.end()
    end = _find_unquoted_end(text, start)
    is_entry = starts_entry and _ENTRY_END().match(text, end)
    return start if _PROSE_WORD().fullmatch(text, start, end) and not is_entry else end


def _find_unquoted_end(text: bytes, start: int) -> int:
    match = _UNQUOTED_VALUE().match(text, start)
    return start + len(match[0].rstrip(b",;)]}")) if match else start


# Context rules: values that are secret because of an adjacent field in a pair, a record or a query string.
_MAX_RECORD_BYTES: Final = 8192
_MAX_QUERY_BYTES: Final = 4096
_MAX_RECORD_STARTS: Final = 8
_MAX_RECORD_ENTRIES: Final = 32
_DISPLAY_TAGS: Final = (b"<a ", b"<button ", b"<label ")  # these contain display text, not values

_STRING: Final = rb"""(?:"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')"""
_LIST_ITEM_START: Final = LazyPattern(rb"(?:\[|[\])]\s*,)\s*\Z")
_PAIR: Final = LazyPattern(rb"""(?:\[\s*b?["']|\(b?')([^\s"'\\]{1,128})["']\s*,\s*(b?%b)\s*[\])]""" % _STRING)
_LABEL_VALUE: Final = LazyPattern(rb"""\s*["']?([\w./:-]{1,128})["'<\s;]""")

# The members of a JSON object, the attributes of a tag and the children of an element: a key, then a value.
_MEMBER: Final = LazyPattern(
    rb"""[{,]\s*["'](?P<key>[^"'\\]*)["']\s*(?P<sign>:)\s*(?:%b|[\w.+-]+|\[[^\[\]]*\]|\{[^{}]*\}|["'].*)\s*"""
    % _STRING
)
_ATTRIBUTE: Final = LazyPattern(
    rb"""(?:<[\w.:-]+)?\s+(?P<key>[\w.:-]+)(?:\s*(?P<sign>=)\s*(?:"[^"]*"|'[^']*'))?"""
)
_CHILD: Final = LazyPattern(
    rb"""(?s)\s*<(?:[\w.-]+:)?(?P<key>[\w.-]+)(?:\s[^<>]*?)?"""
    rb"""(?:/>|(?P<sign>>)(?:<!\[CDATA\[.*?\]\]>|[^<]*+)</[\w.:-]+>)"""
)
_CONTENT: Final = LazyPattern(rb">\s*+([^<]*[^<\s])\s*+</")
_MULTIPART_HEADER: Final = LazyPattern(rb"(?i)content-disposition:[^\r\n]*\Z")
_MULTIPART_BODY: Final = LazyPattern(rb"(?s)[^\r\n]*+\r?\n(?:[^\r\n]++\r?\n){0,16}+\r?\n(.*?)(?:\r?\n--|\Z)")
_QUERY: Final = LazyPattern(rb"""[^\s"'<>?#]*""")
_OAUTH_PARAMETER: Final = LazyPattern(rb"(?:\A|[&;]|\\u0026)(grant_type|state|session_state)=")


class SecretMatch(NamedTuple):
    """The span of a secret value, and the name that makes it secret."""

    start: int
    end: int
    name: str
    decode: DecodeFunction
    is_adjacent: bool  # The value directly follows the candidate offset, so scanning resumes at `end`.


def find_paired_values(text: bytes, bracket: int, names: SecretNames) -> list[SecretMatch]:
    """Match a (name, value) pair that is a list item. Any other two strings may be a list of field names."""
    pair = _PAIR().match(text, bracket)
    if pair is None or not _LIST_ITEM_START().search(text, max(bracket - LOOKBEHIND_BYTES, 0), bracket):
        return []
    name, value = pair[1].decode(errors="replace"), match_quoted_string(text, pair.start(2))
    return _create_matches(text, [value[0]], name) if value and name in names else []


def find_labelled_values(text: bytes, label: NameOccurrence, names: SecretNames) -> list[SecretMatch]:
    """Match the value of a record whose `label` is a secret name, as in {"name": "token", "value": "x"}."""
    label_value = _LABEL_VALUE().match(text, label.delimiter + 1)
    if label_value is None or not names.is_secret_label(label.name, name := label_value[1].decode()):
        return []
    delimiter = text[label.delimiter : label.delimiter + 1]
    if delimiter == b"=" and _MULTIPART_HEADER().search(
        text, max(label.start - LOOKBEHIND_BYTES, 0), label.start
    ):
        part = _MULTIPART_BODY().match(text, label_value.end() - 1) if label.name.lower() == "name" else None
        return _create_matches(text, [ValueSpan(*part.span(1))], name) if part else []
    entries = _parse_record(text, label, delimiter)
    value_keys = ("value", get_value_key(label.name), "content" if delimiter == b"=" else "value")
    for entry in entries:
        if entry["sign"] and normalize_name(key := entry["key"].decode(errors="replace")) in value_keys:
            values = find_value_spans(
                text, NameOccurrence(key, entry.start("key"), entry.start("sign"), delimiter == b":", False)
            )
            # A number in a record with more entries is a metric, not a secret.
            is_number = delimiter == b":" and values and text[values[0].start - 1] not in b"\"'"
            return [] if is_number and len(entries) > 2 else _create_matches(text, values, name)
    content = _CONTENT().match(text, entries[-1].end()) if delimiter == b"=" and entries else None
    is_entry = (
        content and label.name.lower() != "type" and not text.startswith(_DISPLAY_TAGS, entries[0].start())
    )
    return _create_matches(text, [ValueSpan(*content.span(1))], name) if content and is_entry else []


def _parse_record(text: bytes, label: NameOccurrence, delimiter: bytes) -> list[re.Match[bytes]]:
    """Return the entries of the record that contains `label`, trying each possible start of the record."""
    entry, opening, max_attempts = {
        b":": (_MEMBER, b"{", _MAX_RECORD_STARTS),
        b"=": (_ATTRIBUTE, b"<", 1),
        b">": (_CHILD, b"<", 4 * _MAX_RECORD_STARTS),
    }[delimiter]
    start, limit, longest = label.start, max(label.start - _MAX_RECORD_BYTES, 0), []
    for _ in range(max_attempts):
        if (start := text.rfind(opening, limit, start)) < 0:
            break
        entries = _match_entries(entry(), text, start)
        if any(match.start("sign") == label.delimiter for match in entries):
            if delimiter != b">":
                return entries
            longest = entries
    if delimiter == b":":  # The record starts too far back, or is deeply nested.
        return _match_entries(entry(), text, max(text.rfind(b",", limit, label.start), 0))
    # In a flat sequence of name, value, name, value, each value belongs to the preceding name.
    return sorted(longest, key=lambda match: match.end() <= label.start)


def _match_entries(entry: re.Pattern[bytes], text: bytes, position: int) -> list[re.Match[bytes]]:
    entries: list[re.Match[bytes]] = []
    while len(entries) < _MAX_RECORD_ENTRIES and (match := entry.match(text, position)):
        entries.append(match)
        position = match.end()
    return entries


def find_oauth_code(text: bytes, occurrence: NameOccurrence) -> list[SecretMatch]:
    """Match `code=` in a query with a grant type, or with a state if the code is too long to be a word."""
    if (
        text[occurrence.delimiter] != ord("=")
        or get_preceding_separator(text, occurrence.start) not in b"?&#\"'"
    ):
        return []
    before = _QUERY().match(text[max(occurrence.start - _MAX_QUERY_BYTES, 0) : occurrence.start][::-1])
    after = _QUERY().match(text, occurrence.start, occurrence.start + _MAX_QUERY_BYTES)
    oauth_parameters = _OAUTH_PARAMETER().findall(before[0][::-1] + after[0]) if before and after else []
    min_length = 1 if b"grant_type" in oauth_parameters else MIN_SEARCHABLE_LENGTH
    values = find_value_spans(text, occurrence) if oauth_parameters else []
    return _create_matches(text, [value for value in values if value.end - value.start >= min_length], "code")


def _create_matches(text: bytes, values: list[ValueSpan], name: str) -> list[SecretMatch]:
    return [
        SecretMatch(start, end, name, decode, False)
        for start, end, decode in values
        if not is_non_value(text, start, end)
    ]
