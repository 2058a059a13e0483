"""Redacts a named value and preserves its structure: an auth scheme, cookie names, or a URL's user."""

from collections.abc import Callable
from typing import Final, Protocol

from shadowcap._codec import placeholders
from shadowcap._codec.secret_names import normalize_name
from shadowcap._lazy import LazyPattern
from shadowcap._redaction.encodings import decode_base64, decode_percent, encode_base64

DecodeFunction = Callable[[bytes], bytes]

TOKEN_SCHEMES: Final = rb"(?i:bearer|basic|token|bot|api-?key|key|dpop|jwt|negotiate|ntlm|ssws|splunk)"
PARAMETERIZED_SCHEMES: Final = rb"(?i:digest|oauth|hawk|signature|sharedkey|aws4-hmac-sha256|aws)"

_SCHEME: Final = LazyPattern(rb"(?s)((?:%b|%b) +)(\S.*)" % (TOKEN_SCHEMES, PARAMETERIZED_SCHEMES))
_COMMON_SCHEME: Final = LazyPattern(rb"((?:[Bb]earer|Basic) +)(\S+)")
_COOKIE: Final = LazyPattern(
    rb"""(?s)(?!\s*[\w+/-]{20,}==?["\s]*\Z)(\s*[\w!#$%&*+.^|~:\[\]-]+=\s*+"?)(.*[^"\s]|)("?\s*)"""
)
_COOKIE_ATTRIBUTE: Final = LazyPattern(
    rb"(?i)\s*(?:(?:path|domain|max-age|samesite|priority|version)=[^,]*|expires=(?:\w+,)?[^,]*"
    rb"|secure|httponly|partitioned|)\s*"
)
_COOKIE_SEPARATOR: Final = LazyPattern(rb"(;|,(?= ?[\w.-]+=))")
# A cookie is not secret if its name ends in one of these words and its value is alphabetic.
_PREFERENCE_COOKIE: Final = LazyPattern(
    rb"\s*(?:[^=]*(?:[_.-]|[a-z](?=[A-Z])))?"
    rb"""(?i:country|currency|lang|language|locale|region|theme|timezone|tz)=\s*"?[A-Za-z_/-]{1,32}"""
)
_CONTENT_BYTE: Final = LazyPattern(rb"[A-Za-z0-9\x80-\xff]")
_MIN_TOKEN_USER_LENGTH: Final = 20  # With a dummy password, a user name this long is the credential.


class SecretReplacer(Protocol):
    """Decides what replaces each secret that the functions of this module find."""

    def replace_secret(self, text: bytes, variant: bytes) -> bytes:
        """Return the replacement for the secret `text`, which occurred in the encoded form `variant`."""

    def must_match(self, text: bytes) -> bool:
        """Return whether the application received `text`, earlier or in the current payload."""

    def register_secret(self, text: bytes) -> None:
        """Register a secret without replacing it."""


def redact_named_value(
    value: bytes, name: str, replacer: SecretReplacer, decode: DecodeFunction = bytes
) -> bytes:
    """Redact the `value` of the secret name `name`. `decode` reverses the escaping of `value`."""
    normalized_name = normalize_name(name)
    if normalized_name.endswith(("cookie", "cookies")) and _is_cookie_list(value):
        return _redact_cookies(value, replacer, decode)
    match = (_SCHEME if normalized_name.endswith(("authorization", "auth")) else _COMMON_SCHEME)().fullmatch(
        value
    )
    if match is None:
        return redact_entire_value(value, replacer, decode)
    scheme, credentials = match.groups()
    if scheme.lower().strip() == b"basic":
        return scheme + _redact_basic_credentials(credentials, replacer, decode)
    return scheme + redact_entire_value(credentials, replacer, decode)


def redact_entire_value(value: bytes, replacer: SecretReplacer, decode: DecodeFunction = bytes) -> bytes:
    """Redact all of `value` except the placeholders that it already contains."""
    chunks = placeholders.PLACEHOLDER_PATTERN().split(value)
    if len(chunks) == 1:
        return replacer.replace_secret(decode(value), value) if value else value
    chunks[::2] = [
        replacer.replace_secret(decode(chunk), chunk) if _CONTENT_BYTE().search(chunk) else chunk
        for chunk in chunks[::2]
    ]
    return b"".join(chunks)


def is_token_user(user: bytes, password: bytes) -> bool:
    return len(user) >= _MIN_TOKEN_USER_LENGTH and _is_dummy_password(password)


def _is_dummy_password(password: bytes) -> bool:
    return len(password) <= 1 or password in (b"x-oauth-basic", b"api_token")


def parse_basic_auth_user(authorization: str) -> str | None:
    """Return the user of a Basic `authorization` header, or None if the user name may be an API key."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() != "basic":
        return None
    user, _, password = (decode_base64(credentials.strip().encode(errors="replace")) or b"").partition(b":")
    may_be_key = (
        len(user) >= _MIN_TOKEN_USER_LENGTH and b"@" not in user and len(password) < _MIN_TOKEN_USER_LENGTH
    )
    return None if may_be_key or _is_dummy_password(password) else user.decode(errors="backslashreplace")


def _redact_basic_credentials(credentials: bytes, replacer: SecretReplacer, decode: DecodeFunction) -> bytes:
    user, colon, password = (decode_base64(decode(credentials)) or b"").partition(b":")
    if not colon:
        return redact_entire_value(credentials, replacer, decode)
    is_user_secret = not password or is_token_user(user, password)
    secret = user if is_user_secret else password
    if not replacer.must_match(secret):
        replacer.register_secret(secret)
        return redact_entire_value(credentials, replacer, decode)
    # On replay the application decodes this, or builds it from a placeholder, so it must remain base64.
    redacted = redact_entire_value(secret, replacer)
    return encode_base64(redacted + colon + password if is_user_secret else user + colon + redacted)


def _is_cookie_list(value: bytes) -> bool:
    """Distinguish `name=value` pairs from a single base64 value, which has `=` only at its end."""
    return b"=" in value.rstrip(b"=") or b";" in value


def _redact_cookies(value: bytes, replacer: SecretReplacer, decode: DecodeFunction) -> bytes:
    chunks = _COOKIE_SEPARATOR().split(value)
    for index in range(0, len(chunks), 2):
        if index and _COOKIE_ATTRIBUTE().fullmatch(chunks[index]):
            continue
        match = _COOKIE().fullmatch(chunks[index])
        name, content, suffix = match.groups() if match else (b"", chunks[index], b"")
        if not _PREFERENCE_COOKIE().fullmatch(name + content):
            chunks[index] = name + redact_entire_value(content, replacer, decode) + suffix
    return b"".join(chunks)


def redact_user_info(user: bytes, password: bytes | None, replacer: SecretReplacer) -> bytes:
    if is_token_user(user, password or b""):
        user = redact_entire_value(user, replacer, decode_percent)
    elif password:
        password = redact_entire_value(password, replacer, decode_percent)
    return user if password is None else user + b":" + password


def redact_netloc(netloc: bytes, replacer: SecretReplacer) -> bytes:
    user_info, at_sign, host = netloc.rpartition(b"@")
    user, colon, password = user_info.partition(b":")
    return redact_user_info(user, password if colon else None, replacer) + at_sign + host
