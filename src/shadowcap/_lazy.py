"""Lazy package attributes, imports and regular expressions."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, AnyStr, Generic

from shadowcap._foreign_guards import suspend_foreign_guards

if TYPE_CHECKING:
    import re


def create_lazy_getattr(package: str, module_names: Mapping[str, str]) -> Callable[[str], object]:
    """Return a `__getattr__` for `package`. `module_names` maps each attribute to its relative module."""

    def import_attribute(name: str) -> object:
        if name not in module_names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with suspend_foreign_guards():
            value = getattr(import_module(f"{package}.{module_names[name]}"), name)
        setattr(sys.modules[package], name, value)
        return value

    return import_attribute


_imported_modules: dict[str, Any] = {}


def import_cached(name: str) -> Any:
    """Return the module `name`, importing it on first use."""
    # Not sys.modules, which also lists a module that another thread is still importing.
    if name not in _imported_modules:
        _imported_modules[name] = import_module(name)
    return _imported_modules[name]


class LazyPattern(Generic[AnyStr]):
    """Compiles a pattern on the first call. It takes no lock, so it is fork-safe and signal-safe."""

    def __init__(self, source: AnyStr) -> None:
        self._source: AnyStr = source
        self._compiled: re.Pattern[AnyStr] | None = None

    def __call__(self) -> "re.Pattern[AnyStr]":
        if self._compiled is None:
            import re  # `import shadowcap` loads this module, and does not need `re`

            self._compiled = re.compile(self._source)
        return self._compiled
