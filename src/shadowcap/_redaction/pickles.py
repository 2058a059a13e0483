"""Splits a pickle into opcodes and values, and labels each value with its secret name.

The pickle is parsed and never executed. The redactor can then replace a value without corrupting a length.
"""

import pickle
import pickletools
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from shadowcap._codec.field_paths import get_key_name
from shadowcap._codec.msgpack_io import pack_plain
from shadowcap._redaction.redactor import Redactor

_SHORT_TEXT = re.compile(rb"[\x8cC][\x03-\x50]([\w .-]{3,80})\x94")
_TO_ASCII = bytes(byte if 32 < byte < 127 else 32 for byte in range(256))
_MARK = pickletools.markobject
_NUMBER_TYPES = (pickletools.pyint, pickletools.pyfloat)
_TEXT_TYPES = (pickletools.pyunicode, pickletools.pybytes, pickletools.pybytearray)  # type: ignore[attr-defined]
_MUTATING_OPCODES = frozenset({"ADDITEMS", "APPEND", "APPENDS", "BUILD", "SETITEM", "SETITEMS"})
# The constructor arguments of these modules' classes are not secret, and a placeholder would be invalid.
_NON_SECRET_MODULES = ("copyreg", "datetime", "decimal", "django.db.models.base", "pytz", "zoneinfo")


def may_contain_secret_name(data: bytes, redactor: Redactor) -> bool:
    """Check `data` without parsing it. Below protocol 4 no MEMOIZE ends each string, so return True."""
    if data[1] < 4:
        return True
    # With each string rewritten as `name=x`, the prefilter rejects most pickles.
    if not redactor.may_contain_secret(pack_plain(data.replace(pickle.MEMOIZE, b"=x ").translate(_TO_ASCII))):
        return False
    return any(redactor.is_secret_name(text.decode()) for text in set(_SHORT_TEXT.findall(data)))


class _StackItem:
    """Represents an object on the unpickler's stack."""

    __slots__ = ("key", "module", "parts", "secret_name", "value")

    def __init__(self, value: object = None) -> None:
        self.value = value
        self.parts: list[_StackItem] = []
        self.module = ""  # of a class or function
        self.key: str | None = None  # its key in the enclosing dict
        self.secret_name: str | None = None  # an enclosing secret name, at any depth

    @property
    def text(self) -> str:
        return get_key_name(self.value) or ""

    def get_labelled_value(self) -> object:
        if self.secret_name is None:
            return self.value
        return {
            self.secret_name: self.value if self.key in (None, self.secret_name) else {self.key: self.value}
        }


class _PickleAnalyzer:
    """Simulates the unpickler's stack, to find the items that have a secret name."""

    def __init__(self, is_secret: Callable[[str], bool]) -> None:
        self._is_secret = is_secret
        self._memo: dict[int, _StackItem] = {}
        self._marks: list[int] = []
        self.stack: list[_StackItem] = []
        self.secret_items: list[tuple[str, _StackItem]] = []

    def apply_opcode(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name, stack = opcode.name, self.stack
        if name == "MARK":
            self._marks.append(len(stack))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(self._memo[argument])
        else:
            operands = self._pop_operands(opcode.stack_before)
            if opcode.stack_after:
                stack.append(self._create_item(name, argument, operands))

    def _pop_operands(self, operand_types: list[pickletools.StackObject]) -> list[_StackItem]:
        start = (
            self._marks.pop() - operand_types.index(_MARK)
            if _MARK in operand_types
            else len(self.stack) - len(operand_types)
        )
        operands, self.stack[start:] = self.stack[start:], []
        return operands

    def _create_item(self, name: str, argument: Any, operands: list[_StackItem]) -> _StackItem:
        item = operands.pop(0) if name in _MUTATING_OPCODES else _StackItem(argument)
        if name.endswith("GLOBAL"):
            item.module = argument.split()[0] if argument else operands[0].text
        elif name.startswith("SETITEM"):
            item.parts += operands[1::2]
            self._label_entries(
                {key.text: value for key, value in zip(operands[::2], operands[1::2], strict=True)}
            )
        elif name != "REDUCE" or not operands[0].module.startswith(_NON_SECRET_MODULES):
            item.parts += operands
        if name == "TUPLE2":  # a pair, as in a list of headers
            self._label_item(operands[0].text, operands[1])
        # protocol 2 writes bytes as a str and an encoding
        elif name == "REDUCE" and operands[0].module == "_codecs":
            item.parts = operands[1].parts[:1]
        return item

    def _label_entries(self, entries: dict[str, _StackItem]) -> None:
        for key, value in entries.items():
            value.key = key or None
            self._label_item(key, value)
        for label_key in entries.keys() & {"name", "key"} if "value" in entries else ():
            self._label_item(entries[label_key].text, entries["value"])

    def _label_item(self, name: str, value: _StackItem) -> None:
        if name and self._is_secret(name):
            self.secret_items.append((name, value))


def _propagate_secret_name(name: str, root: _StackItem) -> None:
    pending = [root]
    while pending:
        if (item := pending.pop()).secret_name is None:
            item.secret_name = name
            pending += item.parts


def split_pickle(data: bytes, name: str | None, is_secret: Callable[[str], bool]) -> list[object]:
    """Return chunks that alternate between opcodes and values. `name` is a secret name for all of `data`."""
    analyzer, steps = _PickleAnalyzer(is_secret), []
    for (opcode, argument, start), (_, _, end) in pairwise(pickletools.genops(data)):
        analyzer.apply_opcode(opcode, argument)
        kind = opcode.stack_after[0] if opcode.arg and opcode.stack_after else None
        if opcode.name != "FRAME":  # FRAME is optional, and its length would become wrong
            steps.append((data[start:end], kind, analyzer.stack[-1] if kind else None))
    if end != len(data) - 1:
        raise ValueError("data continues after the pickle's STOP opcode")
    for secret, root in [*analyzer.secret_items, *([(name, analyzer.stack[-1])] if name else [])]:
        _propagate_secret_name(secret, root)
    return list(_join_opcodes(steps))


def _join_opcodes(
    steps: list[tuple[bytes, pickletools.StackObject | None, _StackItem | None]],
) -> Iterator[object]:
    opcodes: list[bytes] = []
    for code, kind, item in steps:
        if item and (kind in _TEXT_TYPES or (kind in _NUMBER_TYPES and item.secret_name)):
            yield from (b"".join(opcodes), item.get_labelled_value())
            opcodes = []
        else:
            opcodes.append(code)
    yield b"".join(opcodes) + pickle.STOP


def join_pickle(chunks: list[Any]) -> bytes:
    protocol = chunks[0][1]
    return b"".join(
        _pickle_value(chunk, protocol) if index % 2 else chunk for index, chunk in enumerate(chunks)
    )


def _pickle_value(value: object, protocol: int) -> bytes:
    """Return the opcode for `value` alone, without PROTO, FRAME, the memo opcode and STOP."""
    while type(value) is dict:
        (value,) = value.values()
    code = pickle.dumps(value, max(protocol, 3))[2:-1]
    if type(value) in (str, bytes, bytearray):
        code = code[: -2 if protocol < 4 else -1]
    return code[9:] if code.startswith(pickle.FRAME) else code
