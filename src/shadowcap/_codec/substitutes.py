"""Objects that replace a value in a payload: references, opaque markers, and substitutes.

A substitute replaces an instance whose class is not loaded, and encodes to the recorded bytes again.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from shadowcap._codec.introspection import SUBSTITUTE_ATTRIBUTE, find_class, format_class_name
from shadowcap._codec.tags import Tag


class Reference:
    """Identifies a live object, such as a handle. Its `fields` are scalars and contain no secret."""

    __slots__ = ("fields", "kind")

    def __init__(self, kind: str, fields: tuple[Any, ...] = ()) -> None:
        self.kind = kind
        self.fields = fields

    def __eq__(self, other: object) -> bool:
        return type(other) is Reference and (self.kind, self.fields) == (other.kind, other.fields)

    def __hash__(self) -> int:
        return hash((self.kind, self.fields))

    def __repr__(self) -> str:
        return f"Reference({self.kind!r}, {self.fields!r})"


class Opaque:
    """A value that could not be recorded. It equals only itself."""

    __slots__ = ("description",)

    def __init__(self, description: str) -> None:
        self.description = description

    def __repr__(self) -> str:
        return f"Opaque({self.description!r})"


ErrorFactory = Callable[[str], BaseException]
"""Stores a replay failure with the given description, and returns the exception to raise."""


class Substitute:
    """Exposes the recorded fields as attributes."""

    __slots__ = ("__dict__", "__shadowcap_fail__", "__shadowcap_recorded__")
    __shadowcap_recorded__: tuple[Tag, tuple[object, ...]]
    __shadowcap_fail__: ErrorFactory

    def __getattr__(self, name: str) -> Any:
        # Libraries probe arbitrary objects for private names, so only a public name fails the replay.
        if not name.startswith("_") and (create_error := getattr(self, "__shadowcap_fail__", None)):
            raise create_error(f"{type(self).__name__}.{name}")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


@lru_cache(maxsize=1024)
def create_substitute_class(name: str, base: type) -> Any:
    module_name, _, qualname = name.rpartition("/")
    namespace = {"__module__": module_name, "__qualname__": qualname, SUBSTITUTE_ATTRIBUTE: name}
    return type(qualname.rpartition(".")[2], (base,), namespace)


class DecodeContext:
    """The decoding state of one payload: its classes, its plain objects, and the substitutions made."""

    __slots__ = ("classes", "create_error", "has_stubs", "objects", "substituted_names")

    def __init__(
        self, substituted_names: list[str] | None = None, create_error: ErrorFactory | None = None
    ) -> None:
        self.create_error = create_error
        self.objects: dict[int | None, object] = {}
        self.classes: dict[str, type | None] = {}
        self.substituted_names = substituted_names
        self.has_stubs = False

    def find_class(self, name: str, is_expected_class: Callable[[type], bool]) -> Any:
        """Return the loaded class `name` if it satisfies `is_expected_class`, and otherwise None."""
        if name not in self.classes:
            module_name, _, qualname = name.partition("/")
            self.classes[name] = find_class(module_name, qualname)
        cls = self.classes[name]
        return cls if cls is not None and is_expected_class(cls) else None

    def report_substitution(self, name: str) -> None:
        if self.substituted_names is not None and format_class_name(name) not in self.substituted_names:
            self.substituted_names.append(format_class_name(name))

    def guard_attributes(self, substitute: Substitute, cause: str) -> None:
        """Fail the replay if the program uses an attribute that `substitute` lacks."""
        if (create_error := self.create_error) is not None:
            substitute.__shadowcap_fail__ = lambda attribute: create_error(
                f"{attribute} is unavailable: {cause}"
            )

    def create_substitute_class(self, name: str, base: type) -> Any:
        self.report_substitution(name)
        return create_substitute_class(name, base)

    def create_substitute(self, name: str, fields: dict[str, object], tag: Tag, *parts: object) -> Any:
        """Return a substitute that encodes as `tag` and `parts`.

        `fields` becomes its `__dict__`, so if `fields` is one of `parts`, mutations are encoded too.
        """
        instance = self.create_substitute_class(name, Substitute)()
        instance.__dict__ = fields
        instance.__shadowcap_recorded__ = (tag, parts)
        return instance
