"""Redacts secrets from database error messages and notices.

A server quotes values, rows and statements in its messages, where a secret has no field name or is truncated.
The application receives the original error, and may raise it or quote it in the outcome of its run.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Final

from shadowcap._codec import tags
from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import SCALAR_TYPES, TaggedNode, pack_tree, unpack_tree
from shadowcap._lazy import LazyPattern
from shadowcap._redaction.redactor import Redactor
from shadowcap._runtime.context import CallContext
from shadowcap.adapters._sql.operations import CallFields
from shadowcap.adapters._sql.secret_columns import create_secret_column_predicate

# These messages do not name the column of each cell.
_QUOTED_ROW: Final = LazyPattern(r'(?s)(?:Failing row contains |COPY [^\n]+?, line \d+: )(\(.*\)|".*")')
_QUOTED_CELLS: Final = LazyPattern(
    r"(?s)[Kk]ey \((?P<key>[^\n]*?)\)=\((?P<cells>.*?)\)(?=\.(?:\n|$)| (?:already|is|conflicts) )"
    r'|, line \d+, column (?P<column>[^\n]+?): "(?P<cell>.*)"'
)
_STATEMENT_EXCERPT: Final = LazyPattern(
    r"(?:LINE \d+: |near '|Duplicate entry ')"
    r"((?<=: ).*|(?<=near ')(?s:.+)(?=' at line)|(?<=entry ').*\.\.\.(?=' for key))"
)

_NOTICE_TEXT_FIELDS: Final = frozenset("MDHWq")  # message, detail, hint, context and internal query
_MAX_TRACKED_STATEMENTS: Final = 1000  # psycopg reports a failed batch row several rows later
_DATABASE_MODULE: Final = LazyPattern(r"(?:sqlalchemy|django\.db|psycopg2?|asyncpg|pymysql|sqlite3)[./]")
# Outside such a message a short secret is not redacted, since it may also be an ordinary word.
_SERVER_MESSAGE: Final = LazyPattern(
    r"\[parameters: |DETAIL:  |CONTEXT:  |LINE \d+: |invalid input |Duplicate entry '|Incorrect \w+ value: "
)


def redact_server_message(
    text: str, arguments: CallFields, redactor: Redactor, convert_opaque_values: Callable[[object], object]
) -> str:
    """Return `text` without secrets. `arguments` are those of the call that the message is about.

    A span that is redacted entirely is registered as a secret, so it is also redacted from wrapping errors.
    """
    is_secret = create_secret_column_predicate(redactor)

    def redact_group(match: re.Match[str], group: int | str = 1) -> str:
        placeholder = unpack_tree(redactor.redact_received(encode({"secret": match[group]})[0]))["secret"]
        message, (start, end) = match.string, match.span(group)
        return f"{message[match.start() : start]}{placeholder}{message[end : match.end()]}"

    def redact_secret_cells(match: re.Match[str]) -> str:
        names, group = (match["key"], "cells") if match["key"] else (match["column"], "cell")
        count = sum(map(is_secret, re.findall(r"\w+", names)))
        return redact_group(match, group) if count > match[group].count("shadowcap-") else match[0]

    if any(pattern().search(text) for pattern in (_QUOTED_ROW, _QUOTED_CELLS, _STATEMENT_EXCERPT)):
        # Register the application's secrets first, so that none is classified as a server secret.
        sent, is_opaque = encode(arguments)
        sent = encode(convert_opaque_values(arguments))[0] if is_opaque else sent
        text = _QUOTED_ROW().sub(
            redact_group,
            _STATEMENT_EXCERPT().sub(redact_group, text) if redactor.redact_sent(sent) != sent else text,
        )
    return _QUOTED_CELLS().sub(redact_secret_cells, _redact_bound_secrets(text, arguments, redactor))


def redact_notices(notices: list[dict[str, bytes]], arguments: CallFields, redactor: Redactor) -> None:
    """Redact the fields of PostgreSQL `notices` in place. `arguments` are those of the call that got them."""
    secrets = _get_bound_secrets(arguments)  # once, since a batch can get a notice for each of its rows
    for notice in notices:
        for code in notice.keys() & _NOTICE_TEXT_FIELDS:
            text = notice[code].decode(errors="surrogateescape")
            quoted = {"secrets": [secret for secret in secrets if secret in text]}
            redacted = redact_server_message(text, quoted, redactor, lambda value: value)
            notice[code] = redacted.encode(errors="surrogateescape")


def _get_bound_secrets(arguments: CallFields) -> set[str]:
    values = [
        *arguments.get("secrets", ()),
        *iter_marked_values([arguments.get("values"), arguments.get("data")]),
    ]
    return {
        value.decode(errors="replace") if type(value) is bytes else str(value) for value in values if value
    }


def _redact_bound_secrets(text: str, arguments: CallFields, redactor: Redactor) -> str:
    for value in sorted(_get_bound_secrets(arguments), key=len, reverse=True):
        if value in text:
            placeholder = unpack_tree(redactor.redact_sent(encode({"secret": value})[0]))["secret"]
            text = re.sub(rf"(?<![\w-]){re.escape(value)}(?![\w-])", placeholder.replace("\\", r"\\"), text)
    return text


def iter_marked_values(value: Any) -> Iterable[object]:
    if type(value) is dict and type(value.get("secret", ())) in SCALAR_TYPES:
        yield value["secret"]
    elif type(value) in (dict, list):
        for item in value.values() if type(value) is dict else value:
            yield from iter_marked_values(item)


class ErrorSecretTracker:
    """Tracks a run's latest statements that had secrets, and redacts those secrets from the run's outcome."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._statements: deque[CallFields] = deque(maxlen=_MAX_TRACKED_STATEMENTS)

    @classmethod
    def track_statement(cls, context: CallContext, arguments: CallFields) -> None:
        run = context.run
        if run.number:
            tracker = run.redact_outcome
            if not isinstance(tracker, cls):
                tracker = run.redact_outcome = cls(context.engine.redactor)
            tracker._statements.append(arguments)

    def __call__(self, outcome: bytes) -> bytes:
        redacted = pack_tree(self._redact_value(unpack_tree(outcome), None))
        return outcome if redacted == outcome else redacted

    def _collect_secrets(self) -> list[object]:
        return [
            secret
            for statement in list(self._statements)
            for secret in (*statement.get("secrets", ()), *iter_marked_values(statement.get("values")))
            if type(secret) is not bool
        ]

    def _redact_value(self, value: object, secrets: list[object] | None, is_bound: bool = False) -> object:
        """Redact `value` recursively. `secrets` is None except inside a database exception."""
        if type(value) is TaggedNode:
            if (
                secrets is None
                and value.tag is tags.EXCEPTION
                and _DATABASE_MODULE().match(str(value.parts[0]))
            ):
                secrets = self._collect_secrets()
            contents: Any = self._redact_value(value.contents, secrets, is_bound)
            return value.with_contents(contents)
        if type(value) is list:
            return [self._redact_value(item, secrets, is_bound) for item in value]
        if type(value) is dict:
            return {
                key: self._redact_value(item, secrets, is_bound or key == "params")
                for key, item in value.items()
            }
        if is_bound and secrets and value and value in secrets:
            return unpack_tree(self._redactor.redact_sent(pack_tree({"secret": value})))["secret"]
        if type(value) is str and (secrets or _SERVER_MESSAGE().search(value)):
            candidates = secrets or self._collect_secrets()
            texts = [item for item in candidates if type(item) is str]
            for text in texts:  # normalize the quotes that repr() chose, to match those of a placeholder
                value = value.replace(repr(text), f"'{text}'")
            arguments = {"secrets": candidates + [repr(f'"{text}')[2:-1] for text in texts]}
            return redact_server_message(value, arguments, self._redactor, lambda same: same)
        return value
