"""Classifies commands, and normalizes their names and arguments for comparison."""

from collections.abc import Sequence
from functools import lru_cache

from shadowcap.adapters.channel import CallArguments


def parse_command_names(text: str) -> frozenset[str]:
    """Split `text` at whitespace. `+` joins a command and its subcommand."""
    return frozenset(name.replace("+", " ") for name in text.split())


_CONTAINER_COMMANDS = parse_command_names(
    """ACL CLIENT CLUSTER COMMAND CONFIG FUNCTION LATENCY MEMORY MODULE OBJECT PUBSUB SCRIPT SENTINEL
    SLOWLOG XGROUP XINFO"""
)
SHARED_COMMANDS = parse_command_names(
    "AUTH HELLO PING CLIENT+SETINFO CLIENT+SETNAME SCRIPT+EXISTS SCRIPT+LOAD"
)
READ_ONLY_COMMANDS = parse_command_names(
    """BITCOUNT BITFIELD_RO BITPOS DBSIZE DUMP ECHO EVALSHA_RO EVAL_RO EXISTS EXPIRETIME FCALL_RO GEODIST
    GEOHASH GEOPOS GEORADIUSBYMEMBER_RO GEORADIUS_RO GEOSEARCH GET GETBIT GETRANGE HEXISTS HEXPIRETIME
    HGET HGETALL HKEYS HLEN HMGET HPEXPIRETIME HPTTL HRANDFIELD HSCAN HSTRLEN HTTL HVALS INFO KEYS LCS
    LINDEX LLEN LPOS LRANGE MGET PEXPIRETIME PFCOUNT PTTL RANDOMKEY SCAN SCARD SDIFF SINTER SINTERCARD
    SISMEMBER SMEMBERS SMISMEMBER SORT_RO SRANDMEMBER SSCAN STRLEN SUBSTR SUNION TIME TTL TYPE XLEN
    XPENDING XRANGE XREAD XREVRANGE ZCARD ZCOUNT ZDIFF ZINTER ZINTERCARD ZLEXCOUNT ZMSCORE ZRANDMEMBER
    ZRANGE ZRANGEBYLEX ZRANGEBYSCORE ZRANK ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE ZREVRANK ZSCAN ZSCORE
    ZUNION CONFIG+GET MEMORY+USAGE OBJECT+ENCODING PUBSUB+CHANNELS PUBSUB+NUMSUB XINFO+CONSUMERS
    XINFO+GROUPS XINFO+STREAM BF.EXISTS FT.AGGREGATE FT.SEARCH JSON.GET JSON.MGET JSON.TYPE TS.GET TS.MGET
    TS.MRANGE TS.RANGE"""
)
# Commands whose first argument is not a single key.
_KEYLESS_COMMANDS = _CONTAINER_COMMANDS | parse_command_names(
    """AUTH BITOP BLMPOP BLPOP BRPOP BZMPOP BZPOPMAX BZPOPMIN ECHO EVAL EVALSHA EVALSHA_RO EVAL_RO FCALL
    FCALL_RO FLUSHALL FLUSHDB HELLO INFO KEYS LMPOP MGET MIGRATE MSETEX PING PSUBSCRIBE PUNSUBSCRIBE SCAN
    SELECT SINTERCARD SSUBSCRIBE SUBSCRIBE SUNSUBSCRIBE SWAPDB UNSUBSCRIBE WAIT XREAD XREADGROUP ZDIFF
    ZINTER ZINTERCARD ZMPOP ZUNION"""
)
# Programs pass these commands a set or a dict, so the order of the arguments is insignificant.
_KEY_SET_COMMANDS = parse_command_names("DEL EXISTS SINTER SUNION TOUCH UNLINK WATCH")
_MEMBER_SET_COMMANDS = parse_command_names("HDEL PFADD SADD SREM ZREM")
_KEY_MAP_COMMANDS = parse_command_names("MSET MSETNX")
_FIELD_MAP_COMMANDS = parse_command_names("HMSET HSET HSETNX")
_UNORDERED_COMMANDS = _KEY_SET_COMMANDS | _MEMBER_SET_COMMANDS | _KEY_MAP_COMMANDS | _FIELD_MAP_COMMANDS
_PLAIN_TYPES = frozenset({str, bytes, int, float})


def get_text(value: object) -> str:
    """Return a str or bytes `value` as a str, and "" for any other type."""
    return value.decode("utf-8", "replace") if type(value) is bytes else value if type(value) is str else ""


def parse_command(command: Sequence[object]) -> tuple[str, list[object]]:
    """Return the upper-case name of `command`, including any subcommand, and a copy of its arguments."""
    values = [value if type(value) in _PLAIN_TYPES else _normalize_argument(value) for value in command]
    name, extra_words = _split_name(get_text(values[0]))
    values[:1] = extra_words
    if name in _CONTAINER_COMMANDS and values:
        name = f"{name} {get_text(values.pop(0)).upper()}"
    return name, values


@lru_cache(1024)
def _split_name(text: str) -> tuple[str, list[str]]:
    first, *extra_words = text.split() or [""]
    return first.upper(), extra_words


def _normalize_argument(value: object) -> object:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return str.__str__(value)
    # redis-py rejects any other type but numbers, so only the type's name is recorded.
    return repr(value) if isinstance(value, int | float) else f"<{type(value).__name__}>"


def starts_with_key(name: str) -> bool:
    """Return whether the command's arguments are recorded as one key followed by an ordered list."""
    return name not in _UNORDERED_COMMANDS and name not in _KEYLESS_COMMANDS and " " not in name


def build_arguments(name: str, values: list[object]) -> CallArguments:
    if not values:
        return {}
    if not starts_with_key(name):
        return (name in _UNORDERED_COMMANDS and _build_unordered_arguments(name, values)) or {"args": values}
    return {"key": values[0], "args": values[1:]} if len(values) > 1 else {"key": values[0]}


def _build_unordered_arguments(name: str, values: list[object]) -> CallArguments | None:
    if name in _KEY_SET_COMMANDS:
        return {"keys": to_unordered(values)}
    if name in _MEMBER_SET_COMMANDS:
        return {"key": values[0], "members": to_unordered(values[1:])}
    pairs = values if name in _KEY_MAP_COMMANDS else values[1:]
    entries = dict(zip(map(_get_entry_key, pairs[::2]), pairs[1::2], strict=False))
    if 2 * len(entries) != len(pairs):  # a name is repeated, or has no value
        return None
    return {"values": entries} if name in _KEY_MAP_COMMANDS else {"key": values[0], "fields": entries}


def to_unordered(values: list[object]) -> set[object] | list[object]:
    """Return a set if that is lossless, because placeholders do not sort in the order of their secrets."""
    is_set = _PLAIN_TYPES.issuperset(map(type, values)) and len(set(values)) == len(values)
    return set(values) if is_set else sorted(values, key=repr)


def _get_entry_key(value: object) -> object:
    return value if type(value) in (str, bytes) else repr(value)
