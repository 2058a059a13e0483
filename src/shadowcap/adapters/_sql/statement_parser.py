"""Tokenizes SQL in each dialect, and classifies a statement from its text alone."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Final, NamedTuple

from shadowcap._lazy import LazyPattern

_STANDARD_STRING = r"'[^']*+(?:''[^']*+)*+'"
_ESCAPED_STRING = r"'(?:[^'\\]++|''|\\.)*+'"
_POSTGRES_STRING = (
    rf"(?<!\w)[eE]{_ESCAPED_STRING}|{_STANDARD_STRING}|(?<![\w$])\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$"
)
_DOUBLE_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_COMMENT = r"--[^\n]*|/\*(?!!).*?\*/"
_FORMAT_PARAMETER = r"%(?:\([^)]*\))?[sbt]"


class SqlToken(NamedTuple):
    """One token, with its offset in the statement."""

    kind: str  # "word", "name" (a quoted one), "string", "number", "parameter" or "symbol"
    text: str
    start: int
    word: str  # the uppercase text of a word or a symbol; empty for other kinds

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def name(self) -> str:
        return self.text if self.kind == "word" else self.text[1:-1]


class TokenGroup(list["SqlToken | TokenGroup"]):
    """The tokens between brackets, or between CASE and END."""

    kind = "group"
    word = name = ""


SyntaxNode = SqlToken | TokenGroup


class Dialect:
    """The patterns for a database's strings, quoted names, parameters and comments."""

    def __init__(self, name: str, string: str, quoted: str, parameter: str, comment: str = _COMMENT) -> None:
        self.name = name
        # Such a driver substitutes parameters without parsing the SQL.
        self.uses_format_parameters = parameter == _FORMAT_PARAMETER
        self._non_code_source = f"(?P<comment>{comment})|(?P<string>{string})|(?P<name>{quoted})"
        self._parameter = parameter

    @cached_property
    def _token_pattern(self) -> re.Pattern[str]:
        return re.compile(
            rf"{self._non_code_source}|(?P<parameter>{self._parameter})|(?P<number>0x\w+|\d+(?:\.\d+)?)|(?P<word>\w[\w$]*)"
            r"|(?P<symbol>::|->>?|%%|<=>|[<>!=:]=|<>|\S)",
            re.DOTALL,
        )

    @cached_property
    def _non_code_pattern(self) -> re.Pattern[str]:
        return re.compile(self._non_code_source, re.DOTALL)

    def strip_strings_and_comments(self, sql: str) -> str:
        """Return the text without its comments and strings."""
        return self._non_code_pattern.sub(lambda match: match["name"] or " ", sql)

    def iter_tokens(self, sql: str) -> Iterator[SqlToken]:
        for match in self._token_pattern.finditer(sql):
            kind, text = match.lastgroup or "", match[0]
            if kind != "comment":
                yield SqlToken(kind, text, match.start(), text.upper() if kind in ("word", "symbol") else "")


_MAX_NESTING_DEPTH = 100


def group_tokens(tokens: list[SqlToken]) -> TokenGroup:
    """Nest `tokens` into groups. Brackets deeper than `_MAX_NESTING_DEPTH` are dropped."""
    stack, skipped = [TokenGroup()], 0
    for token in tokens:
        if token.word in ("(", "[", "CASE"):
            if len(stack) > _MAX_NESTING_DEPTH:
                skipped += 1
            else:
                stack[-1].append(group := TokenGroup())
                stack.append(group)
        elif token.word not in (")", "]", "END") or len(stack) == 1:
            stack[-1].append(token)
        elif skipped:
            skipped -= 1
        else:
            stack.pop()
    return stack[0]


POSTGRES = Dialect("postgresql", _POSTGRES_STRING, _DOUBLE_QUOTED, r"\$\d+")
POSTGRES_FORMAT = Dialect("postgresql", _POSTGRES_STRING, _DOUBLE_QUOTED, _FORMAT_PARAMETER)
MYSQL = Dialect(
    "mysql",
    rf'{_ESCAPED_STRING}|"(?:[^"\\]++|""|\\.)*+"',
    "`[^`]*`",
    _FORMAT_PARAMETER,
    r"(?:--\s|#)[^\n]*|/\*(?!M?!).*?\*/",
)
SQLITE = Dialect("sqlite", _STANDARD_STRING, rf"{_DOUBLE_QUOTED}|`[^`]*`|\[[^\]]*\]", r"\?\d*|[:@$]\w+")


READ, WRITE, BEGIN, COMMIT, ROLLBACK = "read", "write", "begin", "commit", "rollback"

_WORD: Final = LazyPattern(r"[^\W\d][\w$]*")
_FIRST_WORD: Final = LazyPattern(r"[\s(]*(\w*)")
_TRANSACTION_END: Final = LazyPattern(r"(?i)\s*(commit|end|rollback|abort)(?:\s+(?:work|transaction))?[\s;]*")
_SIDE_EFFECT: Final = LazyPattern(r"(?i)\b(?:insert|update|delete|merge|into|share|next\s+value)\b|:=|;\s*\S")
_FUNCTION_CALL: Final = LazyPattern(r"(?i)(\bas\s+|::\s*|\bwith\s+(?:recursive\s+)?)?(?<!\w)(\w+)[\"`]?\s*\(")
_DDL: Final = LazyPattern(r"(?i)(?:^|;)\s*(?:create|alter|drop)\b")
_SET_TRANSACTION: Final = LazyPattern(r"(?i)\s*set\s+transaction\b")
# MySQL's functions and variables that report on the previous statement.
_READS_PREVIOUS_STATUS: Final = LazyPattern(
    r"(?i)\b(?:row_count|found_rows)\s*\(|@@\S*(?:warning|error)_count"
)
_TABLE_NAME: Final = r"((?:[\w$.]|\"[^\"]*\"|`[^`]*`|\[[^\]]*\])++)"
_IMPLICIT_COLUMNS: Final = LazyPattern(
    rf"(?i)\binto\s+{_TABLE_NAME}\s*(?:as\s+\w+\s+)?(?:values?|select)\b|^\s*copy\s+{_TABLE_NAME}\s*(?:from|to)\b"
)
_OBJECT_NAME: Final = LazyPattern(
    r"(?is)\s*(?P<verb>savepoint|release|rollback|declare|fetch|move|close|prepare|execute|deallocate)\b"
    r"(?:\s+(?:work|transaction|to|savepoint|prepare|next|prior|first|last|absolute|relative|all|forward"
    r"|backward|from|in|[-+]?\d+)\b)*\s+[\"`]?(?P<name>[\w$-]+)"
    r"|.*?\b(?P<current>current)\s+of\s+\"?(?P<cursor>[\w$-]+)"
)
_NAMING_VERBS: Final = frozenset(
    {
        "savepoint",
        "release",
        "rollback",
        "declare",
        "fetch",
        "move",
        "close",
        "prepare",
        "execute",
        "deallocate",
    }
)

# Any other function may write, take a lock or advance a sequence. The set includes the keywords that can
# precede "(", because `_FUNCTION_CALL` matches them too.
_PURE_FUNCTIONS: Final = frozenset(
    """
    all and any array as between by case cast distinct else except exists filter from group having in
    intersect join lateral like materialized not on or over row select some then union using values when
    where abs array_agg array_length avg bool_and bool_or ceil char_length coalesce concat count date
    date_format date_part date_trunc datetime dense_rank extract floor generate_series greatest group_concat
    ifnull instr json_agg json_build_object json_extract json_type jsonb_agg jsonb_build_object lag lead
    least left length lower lpad ltrim max min mod now nullif position power rank repeat replace right round
    row_number rtrim strftime string_agg substr substring sum to_char to_json to_jsonb trim unnest upper
    version
    """.split()  # noqa: SIM905
)


class ParsedStatement:
    """The properties of a statement that follow from its text.

    `tables` lists the tables that it inserts into or copies without a column list.
    """

    __slots__ = ("forbids_prior_query", "generated_name", "is_ddl", "kind", "tables", "words")

    def __init__(self, sql: str, dialect: Dialect) -> None:
        code = dialect.strip_strings_and_comments(sql)
        first_word = _FIRST_WORD().findall(code[:4096].lower())[0]
        self.words = frozenset(_WORD().findall(sql if "->" in code else code))
        self.kind = _classify_statement(first_word, code)
        self.is_ddl = self.kind == WRITE and _DDL().search(code) is not None
        table_matches = _IMPLICIT_COLUMNS().findall(code) if self.kind == WRITE else ()
        self.tables = list(dict.fromkeys(map("".join, table_matches)))
        # A column lookup before this statement would make it fail or change its result.
        self.forbids_prior_query = (first_word == "set" and _SET_TRANSACTION().match(code) is not None) or (
            bool(self.tables) and _READS_PREVIOUS_STATUS().search(code) is not None
        )
        self.generated_name = (
            _find_generated_name(sql) if first_word in _NAMING_VERBS or {"of", "OF"} & self.words else None
        )

    def has_word(self, lowercase_word: str) -> bool:
        return lowercase_word in map(str.lower, self.words)


def _classify_statement(first_word: str, code: str) -> str:
    if first_word in ("select", "with", "values", "table", "show"):
        is_pure = all(
            is_name or name.lower() in _PURE_FUNCTIONS for is_name, name in _FUNCTION_CALL().findall(code)
        )
        return READ if is_pure and not _SIDE_EFFECT().search(code) else WRITE
    if end := _TRANSACTION_END().fullmatch(code):
        return COMMIT if end[1].lower() in ("commit", "end") else ROLLBACK
    return BEGIN if first_word in ("begin", "start") else WRITE


def _find_generated_name(sql: str) -> tuple[str, str, int] | None:
    """Return the verb, name and offset of a savepoint, cursor or statement whose name contains a digit."""
    match = _OBJECT_NAME().match(sql)
    if match is None:
        return None
    group = "name" if match["verb"] else "cursor"
    name = match[group]
    return ((match["verb"] or "fetch").lower(), name, match.start(group)) if re.search(r"\d", name) else None
