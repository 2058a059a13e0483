"""Redacts named secrets inside text: URLs, DSNs, forms, JSON, XML, headers and messages."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, NamedTuple

from shadowcap._codec.secret_names import SecretNames
from shadowcap._lazy import LazyPattern, import_cached
from shadowcap._redaction.encodings import decode_backslashes, decode_percent
from shadowcap._redaction.prefilter import SecretPrefilter
from shadowcap._redaction.structured_values import (
    DecodeFunction,
    SecretReplacer,
    redact_named_value,
    redact_user_info,
)
from shadowcap._redaction.value_spans import (
    LOOKBEHIND_BYTES,
    NameOccurrence,
    SecretMatch,
    find_labelled_values,
    find_oauth_code,
    find_paired_values,
    find_value_spans,
    get_preceding_separator,
)


class _EscapeSyntax(NamedTuple):
    """The pattern of one escape sequence, and the function that decodes it."""

    pattern: LazyPattern[bytes]
    unescape: Callable[[bytes], bytes]


def _unescape_entity(escape: bytes) -> bytes:
    text: str = import_cached("html").unescape(escape.decode())
    return text.encode()


_BACKSLASH_ESCAPES: Final = _EscapeSyntax(
    LazyPattern(rb"""\\(?:["'\\/nrt]|u00[0-7][0-9a-fA-F])"""),
    lambda escape: b"'" if escape == b"\\'" else decode_backslashes(escape),
)
_ENTITY_ESCAPES: Final = _EscapeSyntax(
    LazyPattern(rb"&(?:quot|apos|amp|lt|gt|#0?[3-9][0-9]|#x[2-7][0-9a-fA-F]);"), _unescape_entity
)


class _UnescapedText:
    """A text with one level of escapes decoded, and an offset map. Each escape decodes to one byte."""

    def __init__(self, text: bytes, escapes: _EscapeSyntax) -> None:
        self._pattern = escapes.pattern()
        matches = list(self._pattern.finditer(text))
        self._unescape = escapes.unescape
        self._escaped_offsets = [match.start() for match in matches]
        self._unescaped_offsets: list[int] = []
        self._removed_sizes = [0]  # cumulative bytes removed, before each escape and at the end
        for match in matches:
            self._unescaped_offsets.append(match.start() - self._removed_sizes[-1])
            self._removed_sizes.append(self._removed_sizes[-1] + len(match[0]) - 1)
        self.text = self.decode_value(bytes, text)

    def decode_value(self, decode: DecodeFunction, raw: bytes) -> bytes:
        replacements = {escape: self._unescape(escape) for escape in set(self._pattern.findall(raw))}
        return decode(self._pattern.sub(lambda match: replacements[match[0]], raw))

    def to_unescaped_offset(self, position: int) -> int:
        return position - self._removed_sizes[bisect_left(self._escaped_offsets, position)]

    def to_escaped_offset(self, position: int) -> int:
        return position + self._removed_sizes[bisect_left(self._unescaped_offsets, position)]


_NOISE_WINDOW_BYTES: Final = 32
_MAX_TAG_BYTES: Final = 512

_USER_INFO_NAME: Final = "//"  # the pseudo-name of a URL's user info
_USER_INFO: Final = LazyPattern(
    rb""":\\?/\\?/(?P<info>(?:[^\s"<>:/?#\[\\]{0,512})"""
    rb"""(?::(?![0-9]+[/?#])(?:[^\s"@]{0,3072}(?:@[^\s"<>@/?#,;']*(?=@))*))?)@"""
)
# Matched against the text before a delimiter, reversed.
_REVERSED_NAME: Final = LazyPattern(
    rb"""(?P<gap>\s*+(?=["'])|[ \t]*)(?P<quote>\]?["'`]\\*)?(?P<name>[\w.%\[\]\x80-\xff-]+)"""
)
_TAG_WITH_ATTRIBUTES: Final = LazyPattern(rb"""<([\w.:-]+)\s[^<>]{0,512}["']>""")
_DELIMITER_ESCAPES: Final = {
    ord("%"): (LazyPattern(rb"(?s)%([0-9a-fA-F]{2})|."), decode_percent),
    ord("\\"): (LazyPattern(rb"(?s)\\u00([0-7][0-9a-fA-F])|."), decode_backslashes),
}
_ESCAPED_RUN: Final = LazyPattern(rb"""(?:(?!\\")[^\s&"<>]){1,8192}""")
_UNAMBIGUOUS_NAME: Final = LazyPattern(
    rb"""(?:[A-Za-z][a-z_]{6}|[A-Z_]{7}|token["']|https?|redis|mysql|amqp)["']?[:=>%]"""
)
# Matches after the key "token" if that is a language model's token.
_LOGPROB_TOKEN: Final = LazyPattern(rb""":\s*"(?:[^"\\]|\\.){0,200}"\s*,\s*"logprob\"""")
_FORM_SUBSCRIPTS: Final = LazyPattern(rb"(?:(?:\[|%5[Bb])[\w.-]{0,64}(?:\]|%5[Dd])){1,8}=")
# Near a delimiter or a bracket, these indicate a document that is embedded in another.
_ESCAPED_QUOTE: Final = LazyPattern(rb"""\\(?:["']|u002[26])|&(?:amp;)?(?:quot|apos|gt|#0?3[49]|#x2[27]);""")
_ESCAPE_WINDOW_BYTES: Final = 14
_MAX_ESCAPE_DEPTH: Final = 4


def redact_text(
    text: bytes, prefilter: SecretPrefilter, names: SecretNames, replacer: SecretReplacer
) -> bytes:
    """Replace each value in `text` that has a secret name. Return `text` itself if there is none."""
    if (candidate := prefilter.find_next_candidate(text, 0)) == len(text):
        return text
    scanner, values = _TextScanner(text, names, _MAX_ESCAPE_DEPTH), []
    while candidate < len(text):
        matches = [] if _is_binary_noise(text, candidate) else scanner.find_values_at(candidate)
        values += matches
        candidate = prefilter.find_next_candidate(
            text, max([candidate + 1, *(value.end for value in matches if value.is_adjacent)])
        )
    chunks, position = [], 0
    for start, end, name, decode, _ in sorted(values, key=lambda value: (value.start, -value.end)):
        if end > position:  # otherwise the previous match contains it
            chunks += [
                text[position:start],
                _redact_match(text[max(start, position) : end], name, replacer, decode),
            ]
            position = end
    return b"".join([*chunks, text[position:]]) if chunks else text


def _redact_match(value: bytes, name: str, replacer: SecretReplacer, decode: DecodeFunction) -> bytes:
    if name != _USER_INFO_NAME:
        return redact_named_value(value, name, replacer, decode)
    user, colon, password = value.partition(b":")
    return redact_user_info(user, password if colon else None, replacer)


class _TextScanner:
    """Finds the secret values at candidate offsets, through up to `remaining_depth` levels of escapes."""

    def __init__(self, text: bytes, names: SecretNames, remaining_depth: int) -> None:
        self._text = text
        self._names = names
        self._remaining_depth = remaining_depth
        self._nested_scanners: dict[_EscapeSyntax, tuple[_UnescapedText, _TextScanner]] = {}

    def find_values_at(self, candidate: int) -> list[SecretMatch]:
        text = self._text
        if url := _USER_INFO().match(text, candidate):
            return [SecretMatch(*url.span("info"), _USER_INFO_NAME, bytes, True)]
        if field := _FORM_SUBSCRIPTS().match(text, candidate):
            return self._find_named_values(field.end() - 1)
        if text[candidate] in _DELIMITER_ESCAPES:
            return list(self._find_after_escaped_delimiter(candidate))
        if text[candidate] in b"[(":
            return find_paired_values(text, candidate, self._names) or self._find_escaped_values(candidate)
        if text.endswith(b'\\\\"', 0, candidate):  # nested more than once
            return self._find_escaped_values(candidate)
        return self._find_named_values(candidate) or self._find_escaped_values(candidate)

    def _find_named_values(self, delimiter: int) -> list[SecretMatch]:
        text = self._text
        occurrence = _find_preceding_name(text, delimiter) if text[delimiter] in b":=>" else None
        if occurrence is None or (occurrence.name == "token" and _LOGPROB_TOKEN().match(text, delimiter)):
            return []
        if self._names.is_secret_in_text(occurrence.name, get_preceding_separator(text, occurrence.start)):
            return [
                SecretMatch(start, end, occurrence.name, decode, True)
                for start, end, decode in find_value_spans(text, occurrence)
            ]
        if occurrence.name == "code":
            return find_oauth_code(text, occurrence)
        return find_labelled_values(text, occurrence, self._names)

    def _find_escaped_values(self, candidate: int) -> list[SecretMatch]:
        start, end = (
            (candidate, candidate + LOOKBEHIND_BYTES)
            if self._text[candidate] in b"[("
            else (candidate - _ESCAPE_WINDOW_BYTES, candidate + _ESCAPE_WINDOW_BYTES)
        )
        quote = _ESCAPED_QUOTE().search(self._text, max(start, 0), end)
        if quote is None or not self._remaining_depth:
            return []
        escapes = _ENTITY_ESCAPES if quote[0].startswith(b"&") else _BACKSLASH_ESCAPES
        if escapes not in self._nested_scanners:
            unescaped_text = _UnescapedText(self._text, escapes)
            self._nested_scanners[escapes] = (
                unescaped_text,
                _TextScanner(unescaped_text.text, self._names, self._remaining_depth - 1),
            )
        unescaped_text, nested_scanner = self._nested_scanners[escapes]
        return [
            SecretMatch(
                unescaped_text.to_escaped_offset(start),
                unescaped_text.to_escaped_offset(end),
                name,
                partial(unescaped_text.decode_value, decode),
                is_adjacent,
            )
            for start, end, name, decode, is_adjacent in nested_scanner.find_values_at(
                unescaped_text.to_unescaped_offset(candidate)
            )
        ]

    def _find_after_escaped_delimiter(self, candidate: int) -> Iterator[SecretMatch]:
        """Unescape the text around a delimiter such as `%3D` or `\\u003d`, and search the result."""
        text = self._text
        unit_pattern, unescape = _DELIMITER_ESCAPES[text[candidate]]
        space = b"+" if unescape is decode_percent else b" "
        run = _ESCAPED_RUN().match(text, candidate)
        units = list(
            unit_pattern().finditer(
                text, max(candidate - LOOKBEHIND_BYTES, 0), run.end() if run else candidate
            )
        )
        plain = b"".join(
            bytes.fromhex(match[1].decode()) if match[1] else match[0].replace(space, b" ") for match in units
        )
        offsets = [match.start() for match in units] + [units[-1].end()]
        for start, end, name, _, is_adjacent in _TextScanner(plain, self._names, 0)._find_named_values(
            offsets.index(candidate)
        ):
            yield SecretMatch(offsets[start], offsets[end], name, unescape, is_adjacent)


def _is_binary_noise(text: bytes, candidate: int) -> bool:
    """Return whether `candidate` is in binary data, where a name such as "jwt=" can occur by chance."""
    start = max(candidate - _NOISE_WINDOW_BYTES, 0)
    window = text[start : candidate + _NOISE_WINDOW_BYTES].decode("utf-8", "replace")
    return window.count("\ufffd") > _NOISE_WINDOW_BYTES // 4 and not _UNAMBIGUOUS_NAME().search(
        text, start, candidate + 3
    )


def _find_preceding_name(text: bytes, delimiter: int) -> NameOccurrence | None:
    tag = _TAG_WITH_ATTRIBUTES().match(text, text.rfind(b"<", max(delimiter - _MAX_TAG_BYTES, 0), delimiter))
    end = tag.end(1) if tag and tag.end() == delimiter + 1 else delimiter
    match = _REVERSED_NAME().match(text[max(end - LOOKBEHIND_BYTES, 0) : end][::-1])
    if match is None:
        return None
    start = end - match.end()
    name = decode_percent(match["name"][::-1]).decode("utf-8", "replace")
    if text[start - 1 : start + 1] in (b"\\n", b"\\r"):  # A line break inside a repr.
        start, name = start + 1, name[1:]
    if text.startswith(b"\\u0026", start - 1):
        start, name = start + 5, name[5:]
    return NameOccurrence(name, start, delimiter, bool(match["quote"]), bool(match["gap"]))
