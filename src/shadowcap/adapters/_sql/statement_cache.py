"""Caches the analysis of each statement text, per session and database."""

import re
from collections.abc import Sequence
from typing import Any, Final

from shadowcap._lazy import LazyPattern
from shadowcap._runtime.engine import Engine
from shadowcap.adapters._sql.secret_columns import (
    StatementSecrets,
    TableColumns,
    create_secret_column_predicate,
)
from shadowcap.adapters._sql.statement_parser import BEGIN, READ, Dialect, ParsedStatement

UNKNOWN_COLUMNS: Final = ("secret",) * 2000  # treats every possible column as secret

_MAX_CACHED_STATEMENTS: Final = 4096
_MAX_CACHED_SQL_LENGTH: Final = 4 << 20
# Django builds such a list from a set, whose order depends on the hash seed.
_IN_LIST: Final = LazyPattern(r"(?<= IN \()'\w+'(?:,'\w+')+(?=\))")
# A pool resets a mode by setting PostgreSQL's default, so only a warm connection sends these.
_DEFAULT_TRANSACTION_MODES: Final = LazyPattern(
    r" (?:ISOLATION LEVEL READ COMMITTED|READ WRITE|NOT DEFERRABLE)\b"
)


def _sort_in_list(match: re.Match[str]) -> str:
    return ",".join(sorted(match[0].split(",")))


class StatementAnalysis:
    """The cached properties of a statement's text. `text` is the normalized SQL for the call's key."""

    __slots__ = ("is_read", "kind", "result_cache", "secrets", "statement", "tables", "text")

    def __init__(
        self, database: "DatabaseState", sql: str, statement: ParsedStatement, tables: TableColumns
    ) -> None:
        self.statement, self.tables = statement, tables
        self.kind = kind = statement.kind
        self.is_read = kind == READ
        self.secrets = secrets = StatementSecrets(
            sql, statement, database.dialect, database.is_secret, tables
        )
        self.text = _IN_LIST().sub(_sort_in_list, secrets.sql) if secrets.sql.count("',") else secrets.sql
        if kind == BEGIN and database.dialect.name == "postgresql":
            self.text = _DEFAULT_TRANSACTION_MODES().sub("", self.text)
        self.result_cache: Any = None  # the adapter caches the layout of the last result here

    def find_masked_table(self) -> str | None:
        """Return a table whose columns are unknown, if that turns this statement's values into wildcards."""
        has_values = (
            self.secrets.literals or self.secrets.parameters or self.text.lstrip()[:4].upper() == "COPY"
        )
        return next(
            (name for name, columns in self.tables.items() if has_values and columns is UNKNOWN_COLUMNS), None
        )


class DatabaseState:
    """One session's cache of statement analyses and table columns for one database."""

    def __init__(self, engine: Engine, resource: str, dialect: Dialect) -> None:
        self.resource = resource
        self.dialect = dialect
        self.is_secret = create_secret_column_predicate(engine.redactor)
        self.analyses: dict[str, StatementAnalysis] = {}
        self.tables: dict[str, Sequence[str]] = {}
        self._cached_sql_length = 0

    @classmethod
    def get_or_create(cls, engine: Engine, adapter: str, resource: str, dialect: Dialect) -> "DatabaseState":
        databases, key = engine.session_state[_create_database_registry], (adapter, resource, dialect)
        return databases.get(key) or databases.setdefault(key, cls(engine, resource, dialect))

    def cache_analysis(self, sql: str, analysis: StatementAnalysis) -> StatementAnalysis:
        """Cache and return `analysis`. DDL is not cached, and invalidates the cached table columns."""
        self._cached_sql_length += len(sql)
        if analysis.statement.is_ddl:
            self.tables = {}
            for text in [text for text, cached in list(self.analyses.items()) if cached.statement.tables]:
                self.analyses.pop(text, None)
        elif len(self.analyses) >= _MAX_CACHED_STATEMENTS or self._cached_sql_length > _MAX_CACHED_SQL_LENGTH:
            self.analyses.clear()
            self._cached_sql_length = 0
        elif all(table in self.tables for table in analysis.statement.tables):
            self.analyses[sql] = analysis
        return analysis


def _create_database_registry(_: Engine) -> dict[tuple[str, str, Dialect], DatabaseState]:
    """Return the session's `DatabaseState` for each adapter, resource and dialect."""
    return {}
