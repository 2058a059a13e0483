"""Finds the literals, parameters and outputs of a statement that belong to secret columns.

Their values are marked as `{"secret": value}`, which the redactor replaces with a placeholder.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, pairwise, zip_longest
from typing import Final

from shadowcap._lazy import LazyPattern
from shadowcap._redaction.redactor import Redactor
from shadowcap.adapters._sql.statement_parser import (
    Dialect,
    ParsedStatement,
    SqlToken,
    SyntaxNode,
    TokenGroup,
    group_tokens,
)

SyntaxNodes = Sequence[SyntaxNode]
_VALUE_TOKEN_KINDS = ("string", "number", "parameter")

NamePredicate = Callable[[str], bool]
TableColumns = Mapping[str, Sequence[str]]

# What ORMs add to a column's name to make a label or a parameter: password_1, password__0, password_m2.
_ORM_SUFFIX: Final = LazyPattern(r"(?:_+m?\d+|(?<=\D)\d+)+$")
_IDENTIFIER: Final = LazyPattern(r"[\w .$-]+")
_FORMAT_PARAMETER: Final = LazyPattern(r"%(?:%|(?:\(([^)]*)\))?[sbt])")
_PLAIN_PARAMETER: Final = LazyPattern(r"\s*(?:\?\d*|\$\d+|%(?:\(\w+\))?s)(?:::\w+)?[),]?(?:\s|$)")


@cache
def _parse_keywords(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMA = _parse_keywords(",")
_SELECT_LIST_TERMINATORS = _parse_keywords(
    "; FROM WHERE INTO GROUP ORDER LIMIT UNION EXCEPT INTERSECT ON RETURNING FOR"
)
_EXPRESSION_SEPARATORS = _SELECT_LIST_TERMINATORS | _parse_keywords(
    ", AND OR SELECT SET UPDATE JOIN USING HAVING OFFSET FETCH WHEN THEN ELSE VALUES ESCAPE"
)
_COMPARISONS = _parse_keywords("= == <> != := <=> ~ LIKE ILIKE GLOB REGEXP IN IS")
_NON_REVEALING_FUNCTIONS = _parse_keywords("COUNT LENGTH CHAR_LENGTH OCTET_LENGTH EXISTS TYPEOF")
_ROW_KEYWORDS = _parse_keywords("VALUES VALUE UNNEST")
_CREDENTIAL_KEYWORDS = _parse_keywords("PASSWORD IDENTIFIED")


def split_nodes(nodes: SyntaxNodes, separators: frozenset[str] = _COMMA) -> list[list[SyntaxNode]]:
    parts: list[list[SyntaxNode]] = [[]]
    for node in nodes:
        if node.word in separators:
            parts.append([])
        else:
            parts[-1].append(node)
    return parts


def _find_keyword(nodes: SyntaxNodes, words: frozenset[str], start: int = 0) -> int:
    """Return the index of the first node from `start` that is in `words`, or `len(nodes)`."""
    return next((index for index in range(start, len(nodes)) if nodes[index].word in words), len(nodes))


def get_output_expressions(nodes: SyntaxNodes) -> list[list[SyntaxNode]]:
    """Return the expressions after RETURNING, or else after the first SELECT."""
    index = _find_keyword(nodes, _parse_keywords("RETURNING"))
    index = index if index < len(nodes) else _find_keyword(nodes, _parse_keywords("SELECT"))
    return (
        split_nodes(nodes[index + 1 : _find_keyword(nodes, _SELECT_LIST_TERMINATORS, index + 1)])
        if index < len(nodes)
        else []
    )


class SecretColumnVisitor:
    """One pass over a statement. `tables` lists the columns for an INSERT that does not name them."""

    def __init__(self, is_secret: Callable[[str], bool], tables: Mapping[str, Sequence[str]]) -> None:
        self._is_secret = is_secret
        self._tables = {
            name.rpartition(".")[2].strip('"`[]').lower(): [
                index for index, column in enumerate(names) if is_secret(column)
            ]
            for name, names in tables.items()
        }
        self.secret_tokens: set[SqlToken] = set()
        self.aliases: set[str] = set()  # the statement's aliases for secret columns

    def visit_nodes(self, nodes: SyntaxNodes, is_secret: bool = False) -> None:
        is_secret = is_secret and not any(node.word == "FROM" for node in nodes)
        self._visit_inserts(nodes)
        for part in split_nodes(nodes, _EXPRESSION_SEPARATORS):
            index = _find_keyword(part, _COMPARISONS)
            if index == len(part):
                self._visit_term(part, is_secret)
            else:
                self._visit_comparison(part[:index], part[index + 1 :])
        for *expression, alias in filter(None, get_output_expressions(nodes)):
            is_alias = expression and expression[-1].kind != "symbol" and alias.kind in ("word", "name")
            if is_alias and self.may_expose_secret(expression):
                self.aliases.add(alias.name.lower())

    def find_secret_outputs(self, nodes: SyntaxNodes) -> list[bool]:
        """Return a flag per output column. In a UNION, a column is secret if it is in any of the queries."""
        if _find_keyword(nodes, _parse_keywords("RETURNING")) < len(nodes):
            return list(map(self.may_expose_secret, get_output_expressions(nodes)))
        queries = [
            self.find_secret_outputs(query[0])
            if query and type(query[0]) is TokenGroup
            else list(map(self.may_expose_secret, get_output_expressions(query)))
            for query in split_nodes([node for node in nodes if node.word != "ALL"], _parse_keywords("UNION"))
        ]
        return list(map(any, zip_longest(*queries)))

    def may_expose_secret(self, nodes: SyntaxNodes) -> bool:
        """Return whether the value of the expression `nodes` may contain a secret column's value."""
        if any(node.word == "SELECT" for node in nodes):
            return any(map(self.may_expose_secret, get_output_expressions(nodes)))
        parts = split_nodes(nodes, _EXPRESSION_SEPARATORS)
        return any(
            self._references_secret_column(part)
            for part in parts
            if _find_keyword(part, _COMPARISONS) == len(part)
        )

    def _references_secret_column(self, nodes: SyntaxNodes) -> bool:
        for index, node in enumerate(nodes):
            previous_word = nodes[index - 1].word if index else ""
            next_node = nodes[index + 1] if index + 1 < len(nodes) else None
            if isinstance(node, TokenGroup):
                if previous_word not in _NON_REVEALING_FUNCTIONS and self.may_expose_secret(node):
                    return True
            elif node.kind in ("word", "name") or (node.kind == "string" and previous_word in ("->", "->>")):
                is_column = previous_word != "::" and not (
                    next_node is not None and (next_node.word == "." or type(next_node) is TokenGroup)
                )
                if is_column and (self._is_secret(node.name) or node.name.lower() in self.aliases):
                    return True
        return False

    def _visit_term(self, nodes: SyntaxNodes, is_secret: bool) -> None:
        is_aliased = len(nodes) > 2 and nodes[-2].word == "AS" and nodes[-1].kind in ("word", "name")
        self._mark_values(nodes, is_secret or (is_aliased and self._is_secret(nodes[-1].name)))
        # PASSWORD 'x' and IDENTIFIED BY 'x', but not the size in a column's definition.
        credential_nodes = nodes[_find_keyword(nodes, _CREDENTIAL_KEYWORDS) + 1 :]
        self.secret_tokens.update(
            node
            for node in credential_nodes
            if isinstance(node, SqlToken) and node.kind in ("string", "parameter")
        )
        # (VALUES ...) AS name (columns)
        if len(nodes) > 2 and type(nodes[0]) is TokenGroup and type(nodes[-1]) is TokenGroup:
            self._mark_rows(nodes[:1], self._find_secret_indexes(nodes[-1]))

    def _visit_comparison(self, left: SyntaxNodes, right: SyntaxNodes) -> None:
        first = left[0] if len(left) == 1 else None
        columns = first if isinstance(first, TokenGroup) and len(split_nodes(first)) > 1 else None
        self._mark_values(left, self.may_expose_secret(right))
        self._mark_values(right, columns is None and self.may_expose_secret(left))
        if columns is not None:
            secret_indexes = self._find_secret_indexes(columns)
            for group in (node for node in right if type(node) is TokenGroup):
                is_list = all(type(node) is TokenGroup or node.word in (",", "VALUES") for node in group)
                for row in (node for node in group if type(node) is TokenGroup) if is_list else [group]:
                    self._mark_cells(split_nodes(row), secret_indexes)

    def _visit_inserts(self, nodes: SyntaxNodes) -> None:
        for statement in split_nodes(nodes, _parse_keywords(";")):
            self._register_created_table(statement)
            start = _find_keyword(statement, _parse_keywords("INSERT INTO"))
            end = _find_keyword(statement, _parse_keywords("VALUES VALUE SELECT SET"), start)
            if end == len(statement) or statement[end].word == "SET":
                continue
            column_list = next((node for node in statement[start:end] if type(node) is TokenGroup), None)
            if column_list is not None:
                secret_indexes = self._find_secret_indexes(column_list)
            else:
                secret_indexes = self._tables.get(
                    statement[_find_keyword(statement[:end], _parse_keywords("AS")) - 1].name.lower(), []
                )
            if secret_indexes:
                self._mark_rows(
                    statement[end : _find_keyword(statement, _parse_keywords("CONFLICT DUPLICATE"), end)],
                    secret_indexes,
                )

    def _register_created_table(self, nodes: SyntaxNodes) -> None:
        """Register the columns of a CREATE TABLE, since the same script may insert into the table."""
        groups = ((index, node) for index, node in enumerate(nodes) if type(node) is TokenGroup)
        group_index, definitions = next(groups, (0, TokenGroup()))
        if (
            group_index
            and nodes[0].word == "CREATE"
            and _find_keyword(nodes[:group_index], _parse_keywords("TABLE")) < group_index
        ):
            columns = enumerate(split_nodes(definitions))
            self._tables[nodes[group_index - 1].name.lower()] = [
                index for index, column in columns if self.may_expose_secret(column[:1])
            ]

    def _find_secret_indexes(self, names: TokenGroup) -> list[int]:
        return [index for index, name in enumerate(split_nodes(names)) if self.may_expose_secret(name)]

    def _mark_rows(self, nodes: SyntaxNodes, secret_indexes: list[int]) -> None:
        for row in _iter_rows(nodes):
            self._mark_cells(row, secret_indexes)

    def _mark_cells(self, row: list[list[SyntaxNode]], secret_indexes: list[int]) -> None:
        for index in secret_indexes:
            if index < len(row):
                self._mark_values(row[index], True)

    def _mark_values(self, nodes: SyntaxNodes, is_secret: bool) -> None:
        previous_word = ""
        for node in nodes:
            if isinstance(node, TokenGroup):
                self.visit_nodes(node, is_secret)
            elif node.kind in _VALUE_TOKEN_KINDS and is_secret and previous_word not in ("->", "->>"):
                self.secret_tokens.add(node)
            previous_word = node.word


def _iter_rows(nodes: SyntaxNodes) -> Iterator[list[list[SyntaxNode]]]:
    """Yield each row of VALUES, the arrays of UNNEST, and the outputs of SELECT, at any depth."""
    is_in_rows = False
    for index, node in enumerate(nodes):
        if isinstance(node, TokenGroup):
            yield from [split_nodes(node)] if is_in_rows else _iter_rows(node)
        elif node.word == "SELECT":
            is_in_rows = False
            yield split_nodes(nodes[index + 1 : _find_keyword(nodes, _SELECT_LIST_TERMINATORS, index)])
        elif node.word not in (",", "ROW"):
            is_in_rows = node.word in _ROW_KEYWORDS


def create_secret_column_predicate(redactor: Redactor) -> NamePredicate:
    def is_secret(name: str) -> bool:
        return redactor.is_secret_name(name) or (
            name[-1:].isdigit() and redactor.is_secret_name(_ORM_SUFFIX().sub("", name[-128:]))
        )

    return is_secret


class StatementSecrets:
    """The secrets of one statement. `sql` is its text with `?` in place of each of the secret `literals`."""

    __slots__ = (
        "_aliases",
        "_indexes_by_names",
        "_is_secret",
        "_secret_outputs",
        "has_secret_name",
        "literals",
        "parameters",
        "sql",
    )

    def __init__(
        self,
        sql: str,
        statement: ParsedStatement,
        dialect: Dialect,
        is_secret: NamePredicate,
        tables: TableColumns,
    ) -> None:
        self.sql = sql
        self.literals: list[str] = []
        self.parameters: frozenset[int | str] = frozenset()  # by position and by name
        self._is_secret = is_secret
        self._secret_outputs: list[bool] = []
        self._aliases: set[str] = set()
        self._indexes_by_names: dict[tuple[str, ...], list[int]] = {}
        words = chain(statement.words, *tables.values())
        self.has_secret_name = any(is_secret(word) or word.upper() == "IDENTIFIED" for word in words)
        if self.has_secret_name:
            self._find_secrets(dialect, SecretColumnVisitor(is_secret, tables))

    def _find_secrets(self, dialect: Dialect, visitor: SecretColumnVisitor) -> None:
        tokens = list(dialect.iter_tokens(self.sql))
        nodes = group_tokens(tokens)
        visitor.visit_nodes(nodes)
        if len(nodes) > 1 and nodes[0].word == "COPY" and type(nodes[1]) is TokenGroup:
            nodes = nodes[1]
        self._secret_outputs, self._aliases = visitor.find_secret_outputs(nodes), visitor.aliases
        parameters = (
            _iter_format_parameters(self.sql, visitor.secret_tokens)
            if dialect.uses_format_parameters
            else _iter_numbered_parameters(tokens, visitor.secret_tokens)
        )
        self.parameters = frozenset(
            key
            for position, name, is_marked in parameters
            if is_marked or self._is_secret(name)
            for key in (position, name)
        )
        self._replace_literals(tokens, visitor.secret_tokens)

    def _replace_literals(self, tokens: list[SqlToken], secret_tokens: set[SqlToken]) -> None:
        chunks, offset = [], 0
        for index, (previous, token) in enumerate(pairwise(tokens)):
            if token in secret_tokens and token.kind != "parameter":
                self.literals.append(_get_literal_value(token))
                chunks += [self.sql[offset : token.start], "?"]
                offset = token.end
            elif token.word == "=" and self._needs_separator_comment(
                previous, tokens[index + 2 : index + 3], secret_tokens
            ):
                chunks += [self.sql[offset : token.start], "/**/"]
                offset = token.start
        self.sql = "".join([*chunks, self.sql[offset:]])

    def _needs_separator_comment(
        self, previous: SqlToken, following: list[SqlToken], secret_tokens: set[SqlToken]
    ) -> bool:
        """Return whether to insert a comment before `=`, so that the redactor keeps the text after it.

        The redactor treats whatever follows `token =` as a secret, but a column reference must stay in the
        key.
        """
        is_secret = previous.kind in ("word", "name") and self._is_secret(previous.name)
        return is_secret and not _is_plain_value(self.sql, following, secret_tokens)

    def mark_parameters(self, values: object) -> object:
        """Return a copy of `values`, a list or a dict of parameters, with the secret ones marked."""
        secret = self.parameters
        if type(values) is dict:
            return {key: _mark_secret(value) if key in secret else value for key, value in values.items()}
        if type(values) is list:
            return [_mark_secret(value) if index in secret else value for index, value in enumerate(values)]
        return values

    def get_secret_indexes(self, names: tuple[str, ...]) -> list[int]:
        """Return the indexes of the secret columns among the result columns `names`."""
        if names not in self._indexes_by_names:
            outputs = self._secret_outputs if len(self._secret_outputs) == len(names) else None
            self._indexes_by_names[names] = [
                index
                for index, name in enumerate(names)
                if (outputs and outputs[index])
                or name.lower() in self._aliases
                or (self._is_secret(name) and _IDENTIFIER().fullmatch(name))  # excludes count(token)
            ]
        return self._indexes_by_names[names]


def _is_plain_value(sql: str, following: list[SqlToken], secret_tokens: set[SqlToken]) -> bool:
    """Return whether the text after `=` is safe to leave to the redactor, as a parameter is."""
    if not following:
        return True
    token = following[0]
    if token.kind == "name":  # SQLite treats it as a string unless it is a column name
        return sql[token.end : token.end + 1] != "."
    if token in secret_tokens and token.kind != "parameter":
        return _PLAIN_PARAMETER().match("?" + sql[token.end : token.end + 64]) is not None
    return token.word == "NULL" or _PLAIN_PARAMETER().match(sql, token.start) is not None


def _get_literal_value(token: SqlToken) -> str:
    if token.kind == "number":
        return token.text
    if token.text[0] == "$":
        return token.text.split("$", 2)[2].rsplit("$", 2)[0]
    return token.text.lstrip("eE")[1:-1].replace("''", "'")


def _iter_format_parameters(sql: str, secret_tokens: set[SqlToken]) -> Iterable[tuple[int, str, bool]]:
    """Yield `(position, name, is_secret)` for each `%s`. The driver also replaces those in strings."""
    spans = sorted((token.start, token.end) for token in secret_tokens)
    matches = (match for match in _FORMAT_PARAMETER().finditer(sql) if match[0] != "%%")
    for position, match in enumerate(matches):
        index = bisect_left(spans, (match.start() + 1,))
        yield position, match[1] or "", index > 0 and match.start() < spans[index - 1][1]


def _iter_numbered_parameters(
    tokens: list[SqlToken], secret_tokens: set[SqlToken]
) -> Iterable[tuple[int, str, bool]]:
    positions: dict[str, int] = {}
    count = 0
    for token in (token for token in tokens if token.kind == "parameter"):
        name = token.text[1:]
        position = int(name) - 1 if name.isdecimal() else positions.setdefault(name, count) if name else count
        count = max(count, position + 1)
        yield position, name, token in secret_tokens


def _mark_secret(value: object) -> object:
    if type(value) is float:  # its placeholder is an int
        return {"secret": value, "float": True}
    return None if value is None else {"secret": value}


def mark_secret_cells(rows: Iterable[Sequence[object]], secret_indexes: Sequence[int]) -> list[list[object]]:
    """Copy `rows` for the journal, marking the cells at `secret_indexes`."""
    copies = list(map(list, rows))
    for index in secret_indexes:
        for row in copies:
            if index < len(row):
                row[index] = _mark_secret(row[index])
    return copies


def unmark_secret_cells(rows: list[list[object]], secret_indexes: Iterable[int]) -> list[list[object]]:
    """Undo `mark_secret_cells` in place, which leaves a placeholder for each secret."""
    for index in secret_indexes:
        for row in rows:
            if index < len(row) and type(cell := row[index]) is dict:
                row[index] = float(cell["secret"]) if cell.get("float") else cell["secret"]
    return rows
