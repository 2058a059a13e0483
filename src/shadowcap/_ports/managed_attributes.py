"""Records access to the public attributes that a port class's methods modify.

Methods do not run on replay, so the application's reads and writes of these attributes are recorded as
calls, like those of a property.
"""

import dis
import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache
from inspect import unwrap
from itertools import pairwise
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any, Final

from shadowcap._codec.msgpack_io import SCALAR_TYPES
from shadowcap._codec.registry import get_encoding_plan
from shadowcap._ports.operation_spec import IMPLICIT_METHODS, MISSING, get_class_member
from shadowcap._runtime.context import SuppressedContext, active_captures, active_engines, current_context
from shadowcap._runtime.engine import Function

AttributeAccessor = Function
"""Called with an instance, an access style, an attribute name, the live accessor, and the value to set."""

_CONSTRUCTOR_NAMES: Final = frozenset({"__init__", "__post_init__", "__attrs_post_init__", "__setstate__"})
_MUTATOR_METHODS: Final = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft"}
    | {"remove", "setdefault", "sort", "update"}
)
_ASSIGNMENT_OPCODES: Final = frozenset({"STORE_ATTR", "DELETE_ATTR"})
_STORE_OPCODES: Final = _ASSIGNMENT_OPCODES | {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_LOAD_OPCODES: Final = frozenset({"LOAD_ATTR", "LOAD_METHOD"})


def find_managed_attributes(cls: type) -> dict[str, bool]:
    """Return the public attributes that a method of `cls` other than its constructor changes.

    Each maps to True if a method assigns it, and to False if methods only mutate its value.
    """
    changes: set[tuple[str, bool]] = set()
    for base in cls.__mro__[:-1]:
        for name, member in vars(base).items():
            for function in _list_functions(member) if name not in _CONSTRUCTOR_NAMES else ():
                if (code := function.__code__).co_argcount:
                    changes |= _find_changes(code, code.co_varnames[0])
    return {
        name: is_assigned
        for name, is_assigned in sorted(changes)
        if name[0] != "_" and _is_plain_attribute(get_class_member(cls, name))
    }


def _list_functions(member: Any) -> Iterator[FunctionType]:
    if isinstance(member, property):
        candidates = [member.fget, member.fset, member.fdel]
    elif not isinstance(member, staticmethod | classmethod):
        candidates = [member.func if isinstance(member, cached_property) else member]
    else:
        candidates = []
    for candidate in candidates:
        if type(candidate) is FunctionType and type(function := unwrap(candidate)) is FunctionType:
            yield function


def _is_plain_attribute(member: object) -> bool:
    return type(member) is MemberDescriptorType or not hasattr(type(member), "__get__")


@lru_cache(maxsize=4096)
def _find_changes(code: CodeType, self_name: str) -> frozenset[tuple[str, bool]]:
    """Find `self.name` at the start of each expression that is assigned to, deleted or mutated."""
    instructions = [
        item for item in dis.get_instructions(code) if item.opname not in ("COPY", "EXTENDED_ARG")
    ]
    accesses = [
        instruction
        for previous, instruction in pairwise(instructions)
        if _get_loaded_variable(previous) == self_name
        and instruction.opname in _LOAD_OPCODES | _ASSIGNMENT_OPCODES
    ]
    stores = [
        item
        for item in instructions
        if item.opname in _STORE_OPCODES or (item.opname in _LOAD_OPCODES and item.argval in _MUTATOR_METHODS)
    ]
    changes = {
        (access.argval, store.opname in _ASSIGNMENT_OPCODES and store.argval == access.argval)
        for access in accesses
        for store in stores
        if _get_start_position(access) == _get_start_position(store)
    }
    # In a chain that is split over lines, a method's position is that of its own line.
    changes |= {
        (access.argval, False)
        for access, following in pairwise(instructions)
        if following.opname in _LOAD_OPCODES and following.argval in _MUTATOR_METHODS and access in accesses
    }
    nested = (_find_changes(item, self_name) for item in code.co_consts if type(item) is CodeType)
    return frozenset(changes).union(*nested)


def _get_loaded_variable(instruction: dis.Instruction) -> object:
    if "LOAD_FAST" not in instruction.opname and instruction.opname != "LOAD_DEREF":
        return None
    # From Python 3.13 one instruction may name two variables.
    return instruction.argval[-1] if type(instruction.argval) is tuple else instruction.argval


def _get_start_position(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


class ManagedAttribute:
    """A descriptor that keeps the value in `__dict__` or its slot, and dispatches the application's access.

    `member` is the class attribute that it replaces: a default value, a slot descriptor, or MISSING.
    """

    def __init__(self, name: str, member: Any, is_assigned: bool, access: AttributeAccessor) -> None:
        self._is_assigned = is_assigned
        self._name = name
        self._member = member
        self._record_access = access
        self._is_slot = type(member) is MemberDescriptorType

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None:
            return self._get_default(f"type object {getattr(owner, '__name__', '')!r}")
        if not _is_application_access() or not self._is_recorded(self._peek_value(instance)):
            return self._read_value(instance)
        return self._record_access(instance, "get", self._name, self._read_value)

    def __set__(self, instance: object, value: object) -> None:
        # Also on replay, store the object itself and not a stream proxy or a copy.
        self._write_value(instance, value)
        if _is_application_access() and self._is_recorded(value):
            self._record_access(instance, "set", self._name, lambda *_: None, value)

    def __delete__(self, instance: object) -> None:
        if not _is_application_access():
            return self._delete_value(instance)
        self._record_access(instance, "delete", self._name, self._delete_value)

    def _is_recorded(self, value: object) -> bool:
        """Return whether an access to `value` is recorded.

        A value that is not data is recorded only if a method assigns the attribute: `self.table.insert(row)`
        looks like a mutation, but a client is not the instance's own state. A capture never records such a
        value, so that it does not become a handle in production.
        """
        is_data = (
            type(value) in SCALAR_TYPES or type(value) in (list, dict) or get_encoding_plan(value) is not None
        )
        return is_data or (self._is_assigned and len(active_captures) != len(active_engines))

    def _peek_value(self, instance: object) -> object:
        try:
            return self._read_value(instance)
        except AttributeError:
            return None

    def _get_default(self, description: str) -> object:
        if self._member is MISSING:
            raise AttributeError(f"{description} has no attribute {self._name!r}")
        return self._member

    def _read_value(self, instance: object) -> object:
        if self._is_slot:
            return self._member.__get__(instance)
        try:
            return instance.__dict__[self._name]
        except KeyError:
            pass
        return self._get_default(f"{type(instance).__name__!r} object")

    def _write_value(self, instance: object, value: object) -> None:
        if self._is_slot:
            self._member.__set__(instance, value)
        else:
            instance.__dict__[self._name] = value

    def _delete_value(self, instance: object) -> None:
        if self._is_slot:
            self._member.__delete__(instance)
        elif instance.__dict__.pop(self._name, MISSING) is MISSING:
            raise AttributeError(f"{type(instance).__name__!r} object has no attribute {self._name!r}")


def _is_application_access() -> bool:
    """Return False inside a port, and in a method that Python calls implicitly, such as `__repr__`."""
    if not active_engines or type(current_context.get()) is SuppressedContext:
        return False
    return sys._getframe(2).f_code.co_name not in IMPLICIT_METHODS
