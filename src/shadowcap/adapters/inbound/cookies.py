"""Checksums of the cookies that a response sets, by which their values are compared.

The redactor replaces a cookie's value with a wildcard, so without a checksum `role=user` would match
`role=admin`. A checksum would narrow a brute-force search for a PIN or a one-time code, so anything that
could be one is masked first.
"""

import re
from binascii import crc_hqx
from collections.abc import Collection, Iterator
from typing import Final, NamedTuple
from urllib.parse import unquote

from shadowcap._codec import placeholders
from shadowcap._redaction.encodings import decode_base64
from shadowcap._redaction.redactor import Redactor
from shadowcap._runtime.context import CallContext
from shadowcap.adapters.inbound.credentials import SESSION_COOKIE
from shadowcap.adapters.inbound.runs import HeaderMap, RecordedRequest, RequestOutcome, is_token, list_values

MASK: Final = "*"

_MIN_LONG_VALUE_LENGTH: Final = 20
_MIN_RANDOM_LENGTH: Final = 8
_MIN_BASE64_LENGTH: Final = 12
_MIN_PUNCTUATED_TOKEN_LENGTH: Final = 4
_CODE_LENGTHS: Final = range(5, 12)  # in a long value, a shorter term is a year or a quantity
_TERM: Final = re.compile(r"[A-Za-z0-9]+")
_CODE_NAME: Final = re.compile(r"(?i)pin|code|cvv")
_OCTAL_ESCAPE: Final = re.compile(r"\\([0-3][0-7]{2})")  # written by http.cookies
_BASE64: Final = re.compile(rf"[A-Za-z0-9+/_-]{{{_MIN_BASE64_LENGTH},}}=*")
_SIGNATURE: Final = re.compile(r"(?:(?<=[.:|])|(?<=\w--))(?=[a-z_+/-]*+[A-Z\d])[\w+/-]{20,}+=*$")
# Random letters seldom form syllables.
_SYLLABLES: Final = re.compile(
    r"(?:[bcfgps]?[lr]|[cpstw]h|[dt]r|s[cpt]r?|s[kmnw]|thr|sch|spl|wr|kn|tw|[b-df-hj-np-tv-z])?"
    r"(?:[aeiouy]{1,4}+(?:[^aeiouy]{1,2}|[clmnrsx][^aeiouy]{2}|[^aeiouy][cpst][hlr])(?=[aeiouy]))*+"
    r"[aeiouy]{1,4}(?:[lnrw]?[b-df-hk-npr-tvxz]|[cgprst]h|[cfpx]t|[nr]?st|[cs]k|mp|ff|ght|[nrt]ch|[dlnpr]th|w)?s?"
)
_CAMEL_CASE_PART: Final = re.compile(r"[A-Z]?[a-z]{3,}")

_SHORT_SECRET_NAME: Final = re.compile(r"(?i)(?:pin|code|key|pass|pwd|cvv)$")
_BOOLEAN: Final = re.compile(r"(?i)true|false|yes|no|on|off|[01]")
_LARGE_NUMBER: Final = re.compile(r"\d{17}")  # results from arithmetic on a numeric placeholder


class CookieChecksums:
    """Computes the cookie checksums of one response. `recorded` is the outcome being replayed, or empty."""

    def __init__(self, context: CallContext, request: RecordedRequest, recorded: RequestOutcome) -> None:
        self._context = context
        self._request = request
        self._is_replay = bool(recorded)
        self._recorded_checksums: list[str] = recorded.get("cookie_checksums", [])
        self._recorded_cookies = list(_parse_response_cookies(recorded.get("headers", {})))

    def compute_checksums(self, headers: HeaderMap) -> list[str]:
        """Return "CHECKSUM NAME" for each cookie in `headers` that is not a credential, sorted."""
        checksums = (self._compute_checksum(*cookie) for cookie in _parse_response_cookies(headers))
        return sorted(filter(None, checksums))

    def _compute_checksum(self, name: str, value: str) -> str | None:
        recorded = next((candidate for candidate in self._recorded_checksums if candidate[5:] == name), None)
        recorded_values = [
            candidate for cookie_name, candidate in self._recorded_cookies if cookie_name == name
        ]
        if self._is_replay and (_find_placeholders(value) or _LARGE_NUMBER.search(value)):
            if self._is_derived(name, value, recorded_values):
                self._report_uncompared(f"the cookie {name}, which is computed from a redacted value,")
                return recorded
            if value in recorded_values:  # the application returned a placeholder unchanged
                return recorded
        if self._is_credential(name, value):
            self._report_uncompared(f"the value of the cookie {name}")
            return None
        generated_values = self._context.run.generated_values
        # A hash or a ciphertext of random bytes differs in each replay.
        may_be_random = (
            recorded == _format_checksum(name, MASK) if self._is_replay else generated_values is not None
        )
        masked = mask_codes(value, self._context.engine.redactor, generated_values or (), may_be_random)
        # A value that is stored unredacted is compared in full.
        if masked.is_partial and value not in recorded_values:
            self._report_uncompared(f"what could be a code or a token in the cookie {name}")
        return _format_checksum(name, masked.text)

    def _is_credential(self, name: str, value: str) -> bool:
        if self._context.engine.redactor.is_secret_name(name) or _SHORT_SECRET_NAME.search(name):
            return not _BOOLEAN.fullmatch(value)
        return bool(SESSION_COOKIE.match(name)) and is_token(value)

    def _is_derived(self, name: str, value: str, recorded_values: list[str]) -> bool:
        """Return whether `value` was computed from placeholders, such as a visit counter or a history."""
        received = dict(_parse_request_cookies(self._request["headers"]))
        previous = received.get(name, "")
        if previous in (value, *recorded_values):  # only one of the two runs left the cookie unchanged
            return False
        if value.isdecimal():
            sources = received.values() if value not in received.values() else [previous]
            return any(source.isdecimal() and _find_placeholders(source) for source in sources)
        return value not in recorded_values and _find_placeholders(value) not in ([], [value])

    def _report_uncompared(self, subject: str) -> None:
        self._context.engine.report_uncompared(f"{subject} was not compared")


def _format_checksum(name: str, text: str) -> str:
    return f"{crc_hqx(text.encode(errors='replace'), 0xFFFF):04x} {name}"


def _find_placeholders(value: str) -> list[str]:
    return [
        placeholder.decode()
        for placeholder in placeholders.find_text_placeholders(value.encode(errors="replace"))
    ]


def _parse_cookie(text: str) -> tuple[str, str]:
    name, _, value = text.strip().partition("=")
    return name, value.strip('"')


def _parse_response_cookies(headers: HeaderMap) -> Iterator[tuple[str, str]]:
    return (_parse_cookie(cookie.partition(";")[0]) for cookie in list_values(headers.get("set-cookie", [])))


def _parse_request_cookies(headers: HeaderMap) -> Iterator[tuple[str, str]]:
    return map(_parse_cookie, ";".join(list_values(headers.get("cookie", []))).split(";"))


class MaskedValue(NamedTuple):
    """The text that a checksum covers. `is_partial` is true if part of the cookie's value was masked."""

    text: str
    is_partial: bool


def mask_codes(
    value: str, redactor: Redactor, generated_values: Collection[bytes], may_be_random: bool
) -> MaskedValue:
    """Replace each term that could be a code with `MASK`. If `may_be_random`, a token is masked entirely."""
    text = unquote(_OCTAL_ESCAPE.sub(lambda match: chr(int(match[1], 8)), value))
    text = _normalize_generated_values(text, generated_values)
    text, signature_count = _SIGNATURE.subn(MASK, text)  # a replay may sign with another key
    text = _BASE64.sub(_decode_base64_text, text)
    terms = _TERM.findall(text)
    codes = {term for term in terms if term.encode() in generated_values or not _is_word(term)}
    characters = "".join(term for term in terms if term in codes)
    if may_be_random and len(characters) >= _MIN_RANDOM_LENGTH:
        return MaskedValue(MASK, True)  # even its punctuation varies
    if len(characters) <= 3 and sum(map(str.isdigit, characters)) < 3:
        codes = set()
    elif len(text) >= _MIN_LONG_VALUE_LENGTH and not any(_is_code_name(term, redactor) for term in terms):
        codes = {term for term in codes if len(term) in _CODE_LENGTHS}
    masked = _TERM.sub(lambda match: MASK if match[0] in codes else match[0], text)
    return MaskedValue(masked, bool(codes or signature_count))


def _normalize_generated_values(text: str, generated_values: Collection[bytes]) -> str:
    """Replace the random tokens in `text` with zeros, so that only their lengths affect the masking.

    By chance, a token can split into words at its punctuation, look signed, or be base64 of printable text.
    Short values are left alone, since they also occur by chance within other text.
    """
    for generated in sorted(generated_values, key=len, reverse=True):
        min_length = _MIN_BASE64_LENGTH if generated.isalnum() else _MIN_PUNCTUATED_TOKEN_LENGTH
        if len(generated) >= min_length and generated.isascii():
            text = text.replace(generated.decode(), "0" * len(generated))
    return text


def _decode_base64_text(match: re.Match[str]) -> str:
    """Return the matched base64 decoded if it is printable ASCII, and unchanged otherwise."""
    decoded = decode_base64(match[0].encode())
    return decoded.decode() if decoded and decoded.isascii() and decoded.decode().isprintable() else match[0]


def _is_word(term: str) -> bool:
    """Return whether `term` looks like a word or a camelCase name, as opposed to random letters."""
    parts = [term] if term.isupper() or term.islower() else _CAMEL_CASE_PART.findall(term)
    is_letters = term.isalpha() and "".join(parts) == term
    return is_letters and all(_SYLLABLES.fullmatch(part.lower()) for part in parts)


def _is_code_name(term: str, redactor: Redactor) -> bool:
    return bool(_CODE_NAME.fullmatch(term)) or redactor.is_secret_name(term)
