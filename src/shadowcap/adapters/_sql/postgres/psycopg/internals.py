"""Locates psycopg's private classes through its public ones, since releases move them between modules."""

import sys
from types import ModuleType

import psycopg
from psycopg.pq.abc import PGconn

from shadowcap.adapters.library_hook import Unsupported

PsycopgConnection = psycopg.Connection[object] | psycopg.AsyncConnection[object]
PsycopgCursor = psycopg.Cursor[object] | psycopg.AsyncCursor[object]
PsycopgPipeline = psycopg.Pipeline | psycopg.AsyncPipeline
ServerSideCursor = psycopg.ServerCursor[object] | psycopg.AsyncServerCursor[object]


def find_defining_class(cls: type, method_name: str) -> type:
    """Return the base of `cls` that defines `method_name` for both the sync and the async class."""
    return next(base for base in reversed(cls.__mro__) if method_name in vars(base))


def find_importing_modules(generator_name: str) -> list[ModuleType]:
    """Return psycopg's modules that import `generator_name` from `psycopg.generators`."""
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("psycopg.") and name != "psycopg.generators" and generator_name in vars(module)
    ]
    if not modules:
        raise Unsupported(f"no module imports psycopg.generators.{generator_name}")
    return modules


def get_encoding(pgconn: PGconn) -> str:
    return psycopg.ConnectionInfo(pgconn).encoding


BaseConnection = find_defining_class(psycopg.Connection, "_exec_command")
BaseCursor = find_defining_class(psycopg.Cursor, "_maybe_prepare_gen")
BasePipeline = find_defining_class(psycopg.Pipeline, "_communicate_gen")
ServerCursorMixin = find_defining_class(psycopg.ServerCursor, "_describe_gen")
