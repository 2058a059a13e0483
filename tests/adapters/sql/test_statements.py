"""Statement classification, and the detection of secret columns in SQL text."""

import random

import pytest

from shadowcap._redaction.redactor import Redactor
from shadowcap.adapters._sql.secret_columns import StatementSecrets, create_secret_column_predicate
from shadowcap.adapters._sql.statement_parser import MYSQL, POSTGRES, POSTGRES_FORMAT, SQLITE, ParsedStatement

IS_SECRET = create_secret_column_predicate(Redactor(["ssn"]))


def find_secrets(sql, dialect=SQLITE):
    return StatementSecrets(
        sql, ParsedStatement(sql, dialect), dialect, IS_SECRET, {"users": ["id", "password"]}
    )


@pytest.mark.parametrize(
    ("sql", "kind"),
    [
        ("SELECT count(*), lower(name) FROM t WHERE id IN (1, 2)", "read"),
        ("/* update */ (SELECT 'insert into', CAST(a AS numeric(5, 2)), b::varchar(3));", "read"),
        ("WITH recent(id) AS (SELECT id FROM t) SELECT updated_at FROM recent", "read"),
        ("SELECT * FROM t FOR UPDATE", "write"),
        ("SELECT * FROM t FOR KEY SHARE", "write"),
        ("WITH gone AS (DELETE FROM t RETURNING id) SELECT * FROM gone", "write"),
        ("SELECT nextval('ids')", "write"),
        ("SELECT billing.charge(7)", "write"),
        ("SELECT * INTO copy FROM t", "write"),
        ("SELECT 1; DROP TABLE t", "write"),
        ("COMMIT;", "commit"),
        ("rollback work", "rollback"),
        ("ROLLBACK TO SAVEPOINT a", "write"),
        ("COMMIT AND CHAIN", "write"),
        ("START TRANSACTION READ ONLY", "begin"),
    ],
)
def test_only_a_plain_select_is_a_read(sql, kind):
    assert ParsedStatement(sql, POSTGRES).kind == kind


@pytest.mark.parametrize(
    ("dialect", "sql", "positions"),
    [
        (SQLITE, "INSERT INTO t (a, password) VALUES (?, ?), (?, hash(?, ?))", {1, 3, 4}),
        (SQLITE, 'INSERT OR REPLACE INTO main."users" VALUES (?, ?)', {1}),
        (SQLITE, "UPDATE t SET ssn = ?2, a = ?1 WHERE ?3 = t.api_key AND b = ?4", {1, 2}),
        (SQLITE, "UPDATE t SET (a, token) = (?, ?) WHERE (id, token) IN ((?, ?), (?, ?))", {1, 3, 5}),
        (SQLITE, "UPDATE t SET password = CASE WHEN id = ? THEN ? ELSE ? END WHERE id IN (?)", {1, 2}),
        (SQLITE, "SELECT * FROM secrets WHERE secrets.id = ? AND length(password) = ? LIMIT ?", set()),
        (SQLITE, "SELECT 1 WHERE token = (SELECT t FROM u WHERE id = ? LIMIT ?)", set()),
        (SQLITE, "SELECT :a, :password_1, :next_page_token", {1}),
        (POSTGRES, "INSERT INTO t (a, password) SELECT * FROM UNNEST(($1)::int[], ($2)::text[])", {1}),
        (POSTGRES, "INSERT INTO t (token, a) SELECT x, y FROM (VALUES ($1, $2)) AS v(x, y)", {0}),
        (POSTGRES, "INSERT INTO t (a) VALUES ($1) ON CONFLICT (a) DO UPDATE SET password = $2", {1}),
        (POSTGRES, "UPDATE t SET a = 1 FROM (VALUES ($1, $2)) AS v(id, password)", {1}),
        (POSTGRES, "SELECT 1 WHERE data ->> 'api_key' = $1 AND data ->> 'name' = $2", {0}),
        (POSTGRES_FORMAT, "SELECT '%s days', 5 %% 2 WHERE UPPER(token::text) LIKE UPPER(%s)", {1}),
        (POSTGRES_FORMAT, "ALTER ROLE ann PASSWORD %s", {0}),
        (MYSQL, "INSERT INTO `t` SET `a` = %s, `password` = %s", {1}),
        (MYSQL, "CREATE USER %s IDENTIFIED BY %s", {1}),
    ],
)
def test_parameters_are_secret_by_their_column(dialect, sql, positions):
    assert {key for key in find_secrets(sql, dialect).parameters if type(key) is int} == positions


@pytest.mark.parametrize(
    ("dialect", "sql", "text", "literals"),
    [
        (SQLITE, "UPDATE t SET a = 'x', token = 'it''s'", "UPDATE t SET a = 'x', token = ?", ["it's"]),
        (SQLITE, "INSERT INTO users VALUES (1, 4711)", "INSERT INTO users VALUES (1, ?)", ["4711"]),
        (POSTGRES, "SELECT 1 WHERE token IN ($a$x'$a$, E'y')", "SELECT 1 WHERE token IN (?, ?)", ["x'", "y"]),
        (
            MYSQL,
            'UPDATE t SET password = "a" WHERE b = "c"',
            'UPDATE t SET password = ? WHERE b = "c"',
            ["a"],
        ),
        (SQLITE, "SELECT 1 WHERE a.token = b.token", "SELECT 1 WHERE a.token /**/= b.token", []),
    ],
)
def test_secret_literals_are_replaced_in_the_text(dialect, sql, text, literals):
    secrets = find_secrets(sql, dialect)
    assert (secrets.sql, secrets.literals) == (text, literals)


@pytest.mark.parametrize(
    ("sql", "names", "cells"),
    [
        ("SELECT * FROM t", ("id", "users_password", "password_1", "has_password"), [1, 2]),
        ("SELECT id, t.password AS p, lower(token) FROM t", ("id", "p", "lower"), [1, 2]),
        ("SELECT count(token), token IS NULL FROM t", ("count(token)", "token IS NULL"), []),
        ('SELECT * FROM (SELECT id, "password" AS "col2" FROM t) s', ("id", "col2"), [1]),
        ("SELECT * FROM (SELECT id, u.password p FROM users u) t", ("id", "p"), [1]),
        ("WITH a AS (SELECT token AS b FROM t) SELECT b, b || 'x' c FROM a", ("b", "c"), [0, 1]),
        ("SELECT id, note FROM t UNION ALL SELECT id, token FROM u", ("id", "note"), [1]),
        ("(SELECT id, note FROM t) UNION (SELECT id, token FROM u) ORDER BY 1", ("id", "note"), [1]),
        ("DELETE FROM t RETURNING id, api_key k", ("id", "k"), [1]),
    ],
)
def test_outputs_are_secret_by_name_and_by_source_column(sql, names, cells):
    assert find_secrets(sql).get_secret_indexes(names) == cells


def test_random_sql_never_raises():
    words = (
        "INSERT INTO users VALUES ( ) ( ) , = IN password token ? $1 %s 'a' \"b\" AS SELECT CASE END ; . 1"
    )
    words = [*words.split(), "CREATE", "TABLE", "COPY", "SET", "RETURNING", "'", "/*", "->", "$$", "?²"]
    generator = random.Random(1)
    for dialect in (SQLITE, POSTGRES, POSTGRES_FORMAT, MYSQL):
        for _ in range(1000):
            secrets = find_secrets(" ".join(generator.choices(words, k=generator.randrange(14))), dialect)
            assert secrets.get_secret_indexes(("password",)) == [0]
    assert find_secrets("SELECT 1 WHERE token = " + "(" * 5000 + "'a'" + ")" * 5000).literals == ["a"]
