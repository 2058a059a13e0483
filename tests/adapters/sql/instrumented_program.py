"""Queries every SQL driver beside Sentry and OpenTelemetry, and prints the rows and the spans as JSON.

    python -m tests.adapters.sql.instrumented_program MODE ORDER JOURNAL ADDRESSES

ORDER says whether the instrumentation is installed "before" or "after" the session starts.
"""

import asyncio
import json
import sqlite3
import sys
from contextlib import closing, nullcontext
from importlib import import_module
from types import SimpleNamespace

import asyncpg
import django
import psycopg
import psycopg2
import sentry_sdk
import sqlalchemy
from django.conf import settings
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from psycopg2.extras import RealDictCursor
from sentry_sdk.integrations.asyncpg import AsyncPGIntegration
from sentry_sdk.integrations.django import DjangoIntegration
from sentry_sdk.integrations.sqlalchemy import SqlalchemyIntegration

import shadowcap
from tests.adapters.sql.driver_pymysql import connect_pymysql

INSTRUMENTORS = {
    "asyncpg": "AsyncPGInstrumentor",
    "psycopg": "PsycopgInstrumentor",
    "psycopg2": "Psycopg2Instrumentor",
    "pymysql": "PyMySQLInstrumentor",
    "sqlalchemy": "SQLAlchemyInstrumentor",
    "sqlite3": "SQLite3Instrumentor",
}

exporter = InMemorySpanExporter()
breadcrumbs = []


def install_instrumentation():
    sentry_sdk.init(
        release="1",
        server_name="test",
        default_integrations=False,
        integrations=[AsyncPGIntegration(), DjangoIntegration(), SqlalchemyIntegration()],
        before_breadcrumb=lambda crumb, _: breadcrumbs.append(crumb["message"]),
    )
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    for module, name in INSTRUMENTORS.items():
        instrumentor = getattr(import_module(f"opentelemetry.instrumentation.{module}"), name)
        instrumentor().instrument(tracer_provider=provider, skip_dep_check=True)


def query_dbapi(connection, placeholder="%s", **cursor_options):
    with closing(connection):
        cursor = connection.cursor(**cursor_options)
        cursor.execute("CREATE TEMPORARY TABLE items (id integer)")
        cursor.executemany(f"INSERT INTO items (id) VALUES ({placeholder})", [(1,), (2,)])
        rows = []
        for number in range(3):
            cursor.execute(f"SELECT id FROM items WHERE id > {placeholder}", [number])
            rows.append(cursor.fetchall())
        connection.commit()
    return rows


async def query_asyncpg(url):
    connection = await asyncpg.connect(url)
    await connection.executemany("SELECT $1::int", [(1,), (2,)])
    async with connection.transaction():
        rows = [tuple(row) async for row in connection.cursor("SELECT generate_series(1, 3)")]
    rows.append(await connection.fetchval("SELECT $1::int", 4))
    await connection.close()
    return rows


def query_sqlalchemy(url):
    engine = sqlalchemy.create_engine(url)
    with engine.begin() as connection:
        value = connection.scalar(sqlalchemy.text("SELECT 5"))
    engine.dispose()
    return value


def query_django():
    from django.db import connection, transaction

    with closing(connection), transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SELECT %s", [6])
        return cursor.fetchall()


def query_all(postgres, mysql, sqlite_path):
    return {
        "psycopg": query_dbapi(psycopg.connect(postgres.url)),
        "psycopg2": query_dbapi(psycopg2.connect(postgres.url)),
        "psycopg2 factory": query_dbapi(psycopg2.connect(postgres.url, cursor_factory=RealDictCursor)),
        "pymysql": query_dbapi(connect_pymysql(mysql)),
        "sqlite3": query_dbapi(sqlite3.connect(sqlite_path), "?"),
        "asyncpg": asyncio.run(query_asyncpg(postgres.url)),
        "sqlalchemy": [
            query_sqlalchemy(url)
            for url in (postgres.url.replace(":", "+psycopg2:", 1), f"sqlite:///{sqlite_path}")
        ],
        "django": query_django(),
    }


def main(mode, order, journal, addresses):
    postgres, mysql, sqlite_path = json.loads(addresses, object_hook=lambda fields: SimpleNamespace(**fields))
    login = {name.upper(): getattr(postgres, name) for name in ("host", "port", "user", "password")}
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "shop", **login}}
    )
    django.setup()
    if order == "before":
        install_instrumentation()
    with nullcontext() if mode == "live" else getattr(shadowcap, mode)(journal):
        if order == "after":
            install_instrumentation()
        rows = query_all(postgres, mysql, sqlite_path)
    spans = [[span.instrumentation_scope.name, span.name] for span in exporter.get_finished_spans()]
    print(json.dumps({"rows": rows, "spans": spans, "breadcrumbs": breadcrumbs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
