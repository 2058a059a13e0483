"""Decides from a field, header or parameter name whether its value is a secret."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Final

from shadowcap._lazy import LazyPattern

# A name is secret if it ends in one of these, ignoring case and punctuation.
_SECRET_SUFFIXES: Final = (
    *("password", "passwords", "passwd", "passphrase", "passcode", "passwordhash", "passwordconfirmation"),
    *("password1", "password2", "passwordconfirm", "passwordagain", "passwordrepeat"),
    *("securestring", "jsessionid", "phpsessid", "sessiondata", "authuserhash"),
    *("secret", "secrets", "secretstring", "secretbinary", "credential", "credentials"),
    *(
        "token",
        "jwt",
        "authorization",
        "authentication",
        "cookie",
        "cookies",
        "codeverifier",
        "clientassertion",
    ),
    *("apikey", "apikeys", "secretkey", "secretkeybase", "accesskey", "accesskeyid", "privatekey"),
    *("signingkey", "encryptionkey", "masterkey", "accountkey", "subscriptionkey", "authkey", "licensekey"),
    *("amzsignature", "googsignature", "appkey", "applicationkey", "functionskey"),
    *("encryptioncustomerkey", "ssecustomerkey"),
)
# These are short enough to end other words, so they count only as whole words.
_SECRET_LAST_WORDS: Final = ("auth", "otp", "totp", "csrf", "xsrf")
_SECRET_QUALIFIED_WORDS: Final = ("pwd",)  # MYSQL_PWD, but not PWD
_PASS_QUALIFIERS: Final = (
    "db",
    "database",
    "smtp",
    "mail",
    "email",
    "user",
    "admin",
    "root",
    "redis",
    "proxy",
)
# These are secret only in a header name, which contains hyphens. In a field name they are ordinary data.
_HEADER_SUFFIXES: Final = (
    *("sessionid", "sessionkey", "signature", "hmac", "hmacsha256", "hmacsha512"),
    *(f"signature{kind}" for kind in ("256", "sha1", "sha256", "sha512", "ed25519", "v1", "v2", "v3")),
)
# The value of one of these keys may be the secret name of the sibling entry "value".
_LABEL_KEYS: Final = ("name", "key", "type")
_SECRET_TYPES: Final = ("password", "securestring")
# Secret only inside text, and only after one of these bytes: ODBC strings and signed URLs.
_TEXT_ONLY_NAMES: Final = {"pwd": b";", "sig": b"?&", "signature": b"?&"}
# JSON Schema keywords, which describe a password field and contain no password.
_SCHEMA_WORDS: Final = frozenset({"type", "description", "title", "format", "minLength", "maxLength"})

# A name such as has_password describes a secret and does not contain it.
_PREDICATE_PREFIXES: Final = frozenset(
    {"has", "is", "needs", "use", "uses", "require", "requires", "allow", "num", "max", "min", "n"}
)
# Tokens that identify a position, a request or a lexical unit, and grant no access.
_NON_SECRET_TOKEN_KINDS: Final = frozenset(
    {
        *("page", "paging", "pagination", "next", "prev", "previous", "continuation", "continue", "cursor"),
        *("sync", "resume", "start", "starting", "end", "forward", "backward", "delta", "change", "sequence"),
        *("idempotency", "idempotence", "cancel", "cancellation", "first", "last", "per"),
        *("bos", "eos", "pad", "unk", "sep", "cls", "mask", "stop"),
        *("nextpage", "clientrequest"),
    }
)

# A credential's expiry or type, which the application parses.
_METADATA_SUFFIXES: Final = (
    *("expiration", "expirationtime", "expiry", "expires", "expiresat", "expiresin", "expireson"),
    *("issuedat", "leaseduration", "tokentype"),
)

NETLOC: Final = "netloc"  # The field of a parsed URL that holds its user info, without a scheme.
GRANT_TYPE: Final = "grant_type"  # A sibling "code" is an OAuth authorization code.
LOGPROB: Final = "logprob"  # A sibling "token" is a language model's token.

_MAX_NAME_LENGTH: Final = 128
_WORD_PATTERN: Final = LazyPattern(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\x00-\x7f]+")


@lru_cache(maxsize=4096)
def _split_words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() if word.isascii() else word for word in _WORD_PATTERN().findall(name))


def normalize_name(name: str) -> str:
    """Return the end of `name` in lower case, without punctuation."""
    return _normalize_cached(name[-_MAX_NAME_LENGTH:])


@lru_cache(maxsize=4096)
def _normalize_cached(name: str) -> str:
    return "".join(_split_words(name))


def is_metadata_name(name: str) -> bool:
    """Return whether `name` denotes metadata, which is not secret even inside a secret container."""
    return normalize_name(name).endswith(_METADATA_SUFFIXES) or name in _SCHEMA_WORDS


def is_secret_name(name: str | bytes) -> bool:
    """Return whether the default rules treat a value with this name as a secret."""
    text = name.decode("utf-8", "replace") if isinstance(name, bytes) else name
    return len(text) <= _MAX_NAME_LENGTH and _is_default_secret_name(text)


@lru_cache(maxsize=4096)
def _is_default_secret_name(name: str) -> bool:
    container, bracket, last = name.rpartition("[")
    if bracket and last.endswith("]") and _is_default_secret_name(container):  # credentials[id], in a form
        return not is_metadata_name(last[:-1])
    words = _split_words(name)
    if len(words) > 1 and words[-1] == "value":
        words = words[:-1]
    if not words or (len(words) > 1 and words[0] in _PREDICATE_PREFIXES):
        return False
    normalized = "".join(words)
    if normalized.endswith("token"):
        stem = normalized.removesuffix("token")
        return not _is_non_secret_token(stem, words[:-1] if words[-1] == "token" else ())
    if words[-1] in _SECRET_QUALIFIED_WORDS:
        return len(words) > 1
    if words[-1] == "pass":
        return len(words) > 1 and words[-2] in _PASS_QUALIFIERS
    is_header = "-" in name and normalized.endswith(_HEADER_SUFFIXES)
    return is_header or normalized.endswith(_SECRET_SUFFIXES) or words[-1] in _SECRET_LAST_WORDS


def _is_non_secret_token(stem: str, words: tuple[str, ...]) -> bool:
    return stem in _NON_SECRET_TOKEN_KINDS or (bool(words) and words[-1] in _NON_SECRET_TOKEN_KINDS)


class SecretNames:
    """The default secret names plus the user's `extra` names, which match the last words of a name."""

    def __init__(self, extra: Iterable[str] = ()) -> None:
        self._extra = {normalize_name(name) for name in ([extra] if isinstance(extra, str) else extra)}
        self.has_extra = bool(self._extra)
        if "" in self._extra:
            raise ValueError("a secret name needs at least one letter or digit")

    def __contains__(self, name: str) -> bool:
        if len(name) > _MAX_NAME_LENGTH:
            return False
        if (is_secret := _is_default_secret_name(name)) or not self._extra:
            return is_secret
        words = _split_words(name)
        return any("".join(words[start:]) in self._extra for start in range(len(words)))

    def is_secret_label(self, label: str, name: str) -> bool:
        """Return whether the entry `label: name`, such as "Name": "password", marks its sibling as secret."""
        label_kind = normalize_name(label)
        if label_kind == "type":
            return name.lower() in _SECRET_TYPES
        return label_kind.endswith(("name", "key")) and " " not in name and name in self

    def is_secret_in_text(self, name: str, separator: bytes) -> bool:
        """Return whether `name` is secret inside text, where the byte `separator` precedes it."""
        return name in self or (bool(separator) and separator in _TEXT_ONLY_NAMES.get(name.lower(), b""))

    def list_prefilter_suffixes(self) -> tuple[str, ...]:
        """Return the suffixes that the prefilter searches for. Every secret name must end in one of them."""
        return _list_prefilter_suffixes(frozenset(self._extra))


@lru_cache(16)
def _list_prefilter_suffixes(extra: frozenset[str]) -> tuple[str, ...]:
    pass_names = [f"{qualifier}pass" for qualifier in _PASS_QUALIFIERS]
    suffixes = [
        *_SECRET_SUFFIXES,
        *_HEADER_SUFFIXES,
        *_SECRET_LAST_WORDS,
        *_SECRET_QUALIFIED_WORDS,
        *pass_names,
        *extra,
    ]
    # The prefixes "?", "=" and "!" select match rules in native/secret_prefilter.c.
    context_keys = [*(f"?{label}" for label in _LABEL_KEYS), "=code"]
    context_keys += [f"!{key}" for key in (NETLOC, GRANT_TYPE, LOGPROB)]
    return (
        *suffixes,
        *(f"{suffix}value" for suffix in suffixes),
        *_TEXT_ONLY_NAMES,
        NETLOC,
        GRANT_TYPE,
        *context_keys,
    )


def get_value_key(label: str) -> str:
    """Return the key of a label's value: "value" for "Name", "parametervalue" for "ParameterKey"."""
    return normalize_name(label).removesuffix("name").removesuffix("key").removesuffix("type") + "value"
