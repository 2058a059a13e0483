"""Labels Redis values with their secret names, which are in a key or another argument, for the redactor."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import pairwise
from typing import Any

from shadowcap._codec.placeholders import find_text_placeholders
from shadowcap._redaction.containers import create_decoded_set, decode_value
from shadowcap._redaction.redactor import Redactor
from shadowcap.adapters._redis.commands import get_text, parse_command_names

_MIN_ID_LENGTH = 16
_MAX_KEY_LENGTH = 2048
_DIGEST_PREFIX = "sha256-"
_ID_PATTERN = re.compile(rf"(?=.*[0-9A-Z])[\w.=+/~-]{{{_MIN_ID_LENGTH},}}", re.ASCII)
_LONG_KEY_PART = re.compile(rf":[\w.=+/~-]{{{_MIN_ID_LENGTH}}}")
_SESSION_NAME = re.compile(r"(?i)(?:sess(?:ion)?s?(?:[_-]?(?:id|key))?|(?<![a-z])sid)\Z")
_DJANGO_SESSION_KEY = re.compile(r"django\.contrib\.sessions\.cache(?:d_db)?([\w-]{16,})")


def find_secret_name(key: object, is_secret: Callable[[str], bool]) -> str | None:
    """Return the secret name in a key such as "user:7:api_key" or "api_key:7"."""
    prefix, _, last = (key if type(key) is str else get_text(key)).rpartition(":")
    if not last.isdigit() and is_secret(last):
        return last
    previous = prefix.rpartition(":")[2]
    return previous if is_secret(previous) else None


def _find_secret_ids(key: object, redactor: Redactor) -> list[str]:
    if not (type(key) is str or type(key) is bytes) or not _MIN_ID_LENGTH < len(key) < _MAX_KEY_LENGTH:
        return []
    if not _LONG_KEY_PART.search(text := get_text(key)):
        return []
    parts = text.split(":")
    return [match[1] for part in parts if (match := _DJANGO_SESSION_KEY.fullmatch(part))] + [
        part
        for name, part in pairwise(parts)
        if _ID_PATTERN.fullmatch(part) and (_SESSION_NAME.search(name) or redactor.is_secret_name(name))
    ]


def hash_secret_ids(key: Any, redactor: Redactor) -> object:
    """Replace the id in "session:<id>" or "token:<id>" by its digest.

    Unlike a wildcard, a digest distinguishes sessions, and needs no state from an earlier run.
    """
    for secret_id in _find_secret_ids(key, redactor):
        # A registered secret gets its placeholder instead, since a replay has only the placeholder.
        if (
            not secret_id.startswith(_DIGEST_PREFIX)
            and not find_text_placeholders(secret_id.encode())
            and redactor.mask_secrets(secret_id) == secret_id
        ):
            digest = _DIGEST_PREFIX + sha256(secret_id.encode()).hexdigest()[:32]
            key = (
                key.replace(secret_id, digest)
                if type(key) is str
                else key.replace(secret_id.encode(), digest.encode())
            )
    return key


_PASSWORD = "password"
_PASSWORD_SETTINGS = frozenset(
    {
        "requirepass",
        "masterauth",
        "auth-pass",
        "sentinel-pass",
        "tls-key-file-pass",
        "tls-client-key-file-pass",
    }
)
# The positions of the values among the arguments of a command that starts with its key.
_VALUE_SLICES = {
    name: value_slice
    for command_names, value_slice in [
        ("APPEND GETSET LPOS PUBLISH SET SETNX SPUBLISH ZRANK ZREVRANK ZSCORE", slice(1, 2)),
        ("JSON.MERGE JSON.SET LREM LSET PSETEX RESTORE SETEX SETRANGE SMOVE ZINCRBY", slice(2, 3)),
        ("LPUSH LPUSHX RPUSH RPUSHX SADD SISMEMBER SMISMEMBER SREM ZMSCORE ZREM", slice(1, None)),
        ("LINSERT", slice(2, None)),
        ("ZADD", slice(-1, 1, -2)),
    ]
    for name in parse_command_names(command_names)
}
_PAIR_COMMANDS = parse_command_names(
    "CONFIG+SET HMSET HSET HSETEX HSETNX MSET MSETNX SENTINEL+CONFIG SENTINEL+SET XADD"
)
_SCRIPT_COMMANDS = parse_command_names("EVAL EVALSHA EVALSHA_RO EVAL_RO FCALL FCALL_RO")
_LOGIN_COMMANDS = parse_command_names("ACL+SETUSER AUTH HELLO MIGRATE")
# These return one value for each of the names that end their arguments.
_PER_KEY_REPLY_COMMANDS = parse_command_names("HGETDEL HGETEX HMGET MGET")
_PAIR_REPLY_COMMANDS = parse_command_names(
    "CONFIG+GET HGETALL HRANDFIELD HSCAN XRANGE XREAD XREADGROUP XREVRANGE"
)
_ANY_KEY_REPLY_COMMANDS = parse_command_names(
    "BLMPOP BLPOP BRPOP BZPOPMAX BZPOPMIN LMPOP SDIFF SINTER SUNION"
)
_PASSWORD_REPLY_COMMANDS = parse_command_names("ACL+GENPASS ACL+LIST")
_NON_VALUE_REPLY_COMMANDS = parse_command_names("ECHO HKEYS TYPE XADD")
_KEY_REPLY_COMMANDS = parse_command_names("KEYS RANDOMKEY SCAN")
_INSPECTED_COMMANDS = (
    _PAIR_COMMANDS
    | _SCRIPT_COMMANDS
    | _LOGIN_COMMANDS
    | _PER_KEY_REPLY_COMMANDS
    | _ANY_KEY_REPLY_COMMANDS
    | _PASSWORD_REPLY_COMMANDS
)
_INSPECTED_COMMANDS |= _KEY_REPLY_COMMANDS | parse_command_names("CONFIG+GET HGET MSETEX")
_QUOTED_COMMAND = re.compile(r"(?s)(?<=\().*(?=\) of pipeline)")


def find_command_secrets(
    name: str, values: list[object], redactor: Redactor, is_raw: bool
) -> "CommandSecrets | None":
    """Return None in the common case, where neither the arguments nor the reply need labels."""
    key_secret_name = find_secret_name(values[0], redactor.is_secret_name) if values else None
    if key_secret_name is None and name not in _INSPECTED_COMMANDS and not is_raw:
        return None
    return CommandSecrets(name, values, key_secret_name, redactor, is_raw)


class CommandSecrets:
    """The secret values of one command. `values` holds its arguments, with the secret ones labelled."""

    def __init__(
        self, name: str, values: list[Any], key_secret_name: str | None, redactor: Redactor, is_raw: bool
    ) -> None:
        self._name, self._sent_values, self._key_secret_name = name, values, key_secret_name
        self._redactor, self._is_raw = redactor, is_raw
        if name in _SCRIPT_COMMANDS:
            self._key_secret_name = self._find_first_secret_name(values[2 : self._get_keys_end()])
        self._secret_names_by_index = {
            index: secret for index, secret in self._iter_secret_arguments() if secret
        }
        self.values = list(values)
        for index, secret in self._secret_names_by_index.items():
            self.values[index] = decode_value(secret, values[index], redactor)

    def _find_secret_name(self, key: object) -> str | None:
        is_setting = get_text(key).lower() in _PASSWORD_SETTINGS
        return _PASSWORD if is_setting else find_secret_name(key, self._redactor.is_secret_name)

    def _find_first_secret_name(self, keys: list[object]) -> str | None:
        return next(filter(None, map(self._find_secret_name, keys)), None)

    def _get_keys_end(self) -> int:
        with suppress(ValueError, IndexError, OverflowError):
            return 2 + max(int(self._sent_values[1]), 0)
        return 2

    def _iter_secret_arguments(self) -> Iterator[tuple[int, str | None]]:
        name, values, key_secret_name = self._name, self._sent_values, self._key_secret_name
        indexes = range(len(values))
        if name in _PAIR_COMMANDS:
            default_name = None if name.startswith("MSET") else key_secret_name
            yield from (
                (index, self._find_secret_name(values[index - 1]) or default_name) for index in indexes[:0:-2]
            )
        elif name == "MSETEX":
            yield from ((index, self._find_secret_name(values[index - 1])) for index in indexes[2::2])
        elif name in _LOGIN_COMMANDS:
            yield from ((index, _PASSWORD) for index in indexes if self._is_password(index))
        elif name in _SCRIPT_COMMANDS:
            yield from (
                (index, key_secret_name)
                for index in indexes[self._get_keys_end() :]
                if get_text(values[index])
            )
        elif name in _VALUE_SLICES:
            yield from ((index, key_secret_name) for index in indexes[_VALUE_SLICES[name]])

    def _is_password(self, index: int) -> bool:
        if self._name == "AUTH":
            return index == len(self._sent_values) - 1
        if self._name == "ACL SETUSER":
            return get_text(self._sent_values[index]).startswith((">", "<", "#", "!"))
        keywords = {1: "AUTH", 2: "AUTH2"} if self._name == "MIGRATE" else {2: "AUTH"}
        return any(
            index >= distance and get_text(self._sent_values[index - distance]).upper() == word
            for distance, word in keywords.items()
        )

    def label_reply(self, reply: Any) -> object:
        name, values = self._name, self._sent_values
        if name in _PER_KEY_REPLY_COMMANDS and type(reply) is list:
            default_name, keys = (
                None if name == "MGET" else self._key_secret_name,
                values[len(values) - len(reply) :],
            )
            secret_names = [self._find_secret_name(key) or default_name for key in keys]
            if not any(secret_names):
                return reply
            return [
                decode_value(secret_name, item, self._redactor)
                for secret_name, item in zip(secret_names, reply, strict=True)
            ]
        if name in _KEY_REPLY_COMMANDS:
            return self._hash_reply_keys(reply)
        if name in _NON_VALUE_REPLY_COMMANDS:
            return reply
        if name in _PASSWORD_REPLY_COMMANDS:
            return self._label_values(reply, _PASSWORD)
        if name == "HSCAN":  # the first item is the cursor
            return type(reply)([reply[0], self._label_values(reply[1], self._key_secret_name)])
        return self._label_values(
            reply,
            self._find_first_secret_name(values)
            if name in _ANY_KEY_REPLY_COMMANDS | {"HGET"}
            else self._key_secret_name,
        )

    def _hash_reply_keys(self, reply: Any) -> object:
        is_nested = type(reply) in (list, tuple)
        return (
            type(reply)(map(self._hash_reply_keys, reply))
            if is_nested
            else hash_secret_ids(reply, self._redactor)
        )

    def _label_values(self, reply: Any, name: str | None) -> object:
        cls = type(reply)
        if cls is dict:
            return {
                key: self._label_values(item, self._find_secret_name(key) or name)
                for key, item in reply.items()
            }
        if cls is list and self._is_raw and self._name in _PAIR_REPLY_COMMANDS:
            field_pairs = zip([None, *reply], reply, strict=False)
            return [
                self._label_values(item, self._find_secret_name(field) or name) for field, item in field_pairs
            ]
        if cls in (list, tuple, set):
            items = [self._label_values(item, name) for item in reply]
            return create_decoded_set(items) if cls is set and name else cls(items)
        is_key = self._name in _ANY_KEY_REPLY_COMMANDS and get_text(reply) in map(get_text, self._sent_values)
        return (
            decode_value(name, reply, self._redactor)
            if name and cls in (str, bytes) and not is_key
            else reply
        )

    def mask_error(self, error: Exception) -> Exception:
        """Return a copy of `error` without the secret arguments, which the server and redis-py both quote."""
        secrets = [
            get_text(self._sent_values[index]) or str(self._sent_values[index])
            for index in self._secret_names_by_index
        ]
        if not secrets or not error.args or type(text := error.args[0]) is not str:
            return error
        text = _QUOTED_COMMAND.sub("***", text)
        for secret in secrets:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        masked = copy.copy(error)
        masked.args = text, *error.args[1:]
        return masked
