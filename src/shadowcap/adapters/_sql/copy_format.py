"""Parses COPY data in the text, CSV and binary formats, to mark the cells of secret columns."""

import re
from collections.abc import Sequence
from struct import unpack_from
from typing import Any

from shadowcap.adapters._sql.secret_columns import get_output_expressions, split_nodes
from shadowcap.adapters._sql.statement_cache import DatabaseState, StatementAnalysis
from shadowcap.adapters._sql.statement_parser import POSTGRES, TokenGroup, group_tokens

_BINARY_SIGNATURE = b"PGCOPY\n\xff\r\n\0"
_OPTION_PATTERN = r"(?i)\b{}\s+(?:as\s+)?(e?)'((?:[^']|'')*)'"


class CopyCodec:
    """Converts the data blocks of one COPY statement to their journal form, and back.

    Without a secret column, the journal form is the block itself. Otherwise it is a list that alternates
    plain chunks and marked secret cells. A block may end in the middle of a row, which is buffered until the
    next.
    """

    def __init__(self, database: DatabaseState, analysis: StatementAnalysis) -> None:
        sql = analysis.text
        names = _parse_column_names(sql) or analysis.tables.get("".join(analysis.statement.tables), ())
        self.secret_indexes = analysis.secrets.get_secret_indexes(tuple(names))
        options = sql[re.search(r"(?is).*\b(?:stdin|stdout)\b|", sql).end() :]  # type: ignore[union-attr]
        words = database.dialect.strip_strings_and_comments(options).lower()
        is_csv = "csv" in words
        self._is_binary = "binary" in words
        self._has_header = re.search(r"header(?!\s+(?:false|off|0))", words) is not None
        self._null = _parse_option(options, "null", b"" if is_csv else b"\\N")
        self._quote = _parse_option(options, "quote", b'"') if is_csv else b""
        delimiter, quote = (
            re.escape(_parse_option(options, "delimiter", b"," if is_csv else b"\t")),
            re.escape(self._quote),
        )
        plain = b"[^%b\r\n%b]++" % (delimiter, quote or rb"\\")
        special = b"%b[^%b]*+%b" % (quote, quote, quote) if is_csv else rb"\\."
        self._cell_pattern = re.compile(
            b"((?:%b|%b)*+)(?:(%b)|\r?\n)" % (plain, special, delimiter), re.DOTALL
        )
        self._incomplete_row = b""

    def encode_block(self, block: bytes, is_last: bool = False) -> object:
        if not self.secret_indexes:
            return block
        data = self._incomplete_row + block
        spans, end = (
            self._find_binary_spans(data)
            if self._is_binary
            else self._find_text_spans(data + b"\n" * is_last)
        )
        chunks: list[object] = []
        offset = 0
        for start, stop in spans:
            # Omit a binary cell's length prefix, since its placeholder has a different length.
            chunks += [data[offset : start - 4 * self._is_binary], {"secret": data[start:stop]}]
            offset = stop
        self._incomplete_row = data[end:]
        return [
            *chunks,
            data[offset:end],
            *([{"secret": self._incomplete_row}] if is_last and self._incomplete_row else []),
        ]

    def decode_block(self, recorded: Any) -> bytes:
        if type(recorded) is not list:
            return bytes(recorded or b"")
        return b"".join(
            self._encode_cell(chunk["secret"]) if type(chunk) is dict else chunk for chunk in recorded
        )

    def _encode_cell(self, content: bytes) -> bytes:
        return len(content).to_bytes(4) + content if self._is_binary else content

    def _find_text_spans(self, data: bytes) -> tuple[list[tuple[int, int]], int]:
        """Return the spans of the secret cells in `data`, and the end offset of the last complete row."""
        spans: list[tuple[int, int]] = []
        row: list[tuple[int, int]] = []
        end = offset = 0
        while match := self._cell_pattern.match(data, offset):
            row.append(match.span(1))
            offset = match.end()
            if match[2] is None:
                cells = (
                    []
                    if self._has_header
                    else [row[index] for index in self.secret_indexes if index < len(row)]
                )
                spans += [
                    self._strip_quotes(data, *cell)
                    for cell in cells
                    if data[slice(*cell)] not in (self._null, b"", b"\\.")
                ]
                self._has_header, row, end = False, [], offset
        return spans, end

    def _strip_quotes(self, data: bytes, start: int, stop: int) -> tuple[int, int]:
        is_quoted = data[start : start + 1] == self._quote == data[stop - 1 : stop]
        return start + is_quoted, stop - is_quoted

    def _find_binary_spans(self, data: bytes) -> tuple[list[tuple[int, int]], int]:
        """Like `_find_text_spans`, for the binary format."""
        spans: list[tuple[int, int]] = []
        if _BINARY_SIGNATURE.startswith(data[:11]) and len(data) < 19:
            return spans, 0
        end = 19 + int.from_bytes(data[15:19]) if data.startswith(_BINARY_SIGNATURE) else 0
        while end + 2 <= len(data):
            offset, row = end + 2, []
            for index in range(unpack_from("!h", data, end)[0]):
                size = unpack_from("!i", data, offset)[0] if offset + 4 <= len(data) else 0
                offset += 4 + max(size, 0)
                if size > 0 and index in self.secret_indexes:
                    row.append((offset - size, offset))
            if offset > len(data):
                break
            spans += row
            end = offset
        return spans, end


def _parse_column_names(sql: str) -> Sequence[str]:
    """Return the names in the column list, or else the last name in each output of the COPY's query."""
    column_list = next(
        (item for item in group_tokens(list(POSTGRES.iter_tokens(sql)))[:5] if type(item) is TokenGroup), None
    )
    if column_list is None or re.match(r"(?i)\s*copy\s+[^\s(]+\s+(?:from|to)\b", sql):
        return ()
    return [
        part[-1].name if part and part[-1].kind != "group" else ""
        for part in get_output_expressions(column_list) or split_nodes(column_list)
    ]


def _parse_option(options: str, name: str, default: bytes) -> bytes:
    match = re.search(_OPTION_PATTERN.format(name), options)
    if match is None:
        return default
    value = match[2].replace("''", "'").encode()
    return value.decode("unicode_escape").encode("latin-1") if match[1] else value
