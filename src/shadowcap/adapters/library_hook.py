"""Installs an adapter's hooks when its library is imported, or guards a version that it cannot hook."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial, wraps
from types import ModuleType
from typing import Any, NamedTuple

from shadowcap._cpython import TPFLAGS_IMMUTABLETYPE
from shadowcap._errors import LiveCallBlocked, ShadowcapError
from shadowcap._instrumentation.import_hook import create_import_hook, get_distribution_name, get_version
from shadowcap._runtime.context import active_engines, get_call_context, report_unrecorded_io
from shadowcap._runtime.patching import Hook, log_warning_once, patch

__tracebackhide__ = True  # pytest shows the application's frames, not these


class Unsupported(Exception):
    """Raised by a `make_hooks` function to report that the installed library version cannot be hooked.

    Args:
        reason: Why the version cannot be hooked. It is included in the error message.
        remedy: What the user should do. The default advice is to install a supported version.

    Attributes:
        remedy: The `remedy` argument.
    """

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason)
        self.remedy = remedy


class _UntestedVersion(Unsupported):
    """The library's version is outside the adapter's supported range."""


def hook_library(
    adapter: str,
    module: str,
    make_hooks: Callable[[Any], list[Hook]],
    *,
    doors: Iterable[str],
    versions: tuple[str, str] | None = None,
    version_of: Callable[[Any], str] = get_version,
) -> Hook:
    """Create a hook that installs an adapter's hooks as soon as its library is imported.

    If the version is outside `versions`, or a hook cannot be created or installed, the functions in `doors`
    are guarded instead. Calling one then raises `ShadowcapError` under `record` and `LiveCallBlocked` under
    `replay`, and marks the run as incomplete under `capture`.

    Args:
        adapter: The adapter's name, as given in `adapters=[...]`.
        module: The name of the module to wait for.
        make_hooks: Takes the imported module and returns its hooks. It may raise `Unsupported`.
        doors: The public functions and methods whose call shows that the library is in use, as dotted names
            relative to `module`, such as "connect" or "Cursor.execute". Missing ones are skipped.
        versions: The supported range as (inclusive minimum, exclusive maximum). None accepts every version.
        version_of: Takes the imported module and returns its version.

    Returns:
        One hook that manages all the hooks of the library.
    """

    def create_library_hooks(library: ModuleType) -> list[Hook]:
        if versions and not _is_version_in_range(version_of(library), *versions):
            raise _UntestedVersion("this version has not been tested")
        return make_hooks(library)

    def create_guard_hooks(library: ModuleType, error: Exception) -> list[Hook]:
        version = get_version(library)
        with suppress(Exception):
            version = version_of(library).partition(" ")[0]
        unsupported_library = _UnsupportedLibrary(adapter, module.partition(".")[0], version, versions, error)
        # `Unsupported` may concern a rarely used feature, so it is logged only when that is used.
        if type(error) is not Unsupported:
            unsupported_library.log_warning()
        return [
            patch(owner, name, partial(_wrap_with_guard, unsupported_library))
            for owner, name in _find_guarded_functions(library, doors)
        ]

    return create_import_hook(module, create_library_hooks, create_guard_hooks)


def _is_version_in_range(version: str, minimum: str, limit: str) -> bool:
    return _parse_version(minimum) <= _parse_version(version) < _parse_version(limit)


def _parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _find_guarded_functions(library: ModuleType, dotted_names: Iterable[str]) -> Iterator[tuple[object, str]]:
    """Yield (owner, attribute name) for each of `dotted_names` that exists and can be patched."""
    for dotted_name in dotted_names:
        *path, name = dotted_name.split(".")
        owner: object = library
        for part in path:
            owner = getattr(owner, part, None)
        if hasattr(owner, name) and owner and not getattr(owner, "__flags__", 0) & TPFLAGS_IMMUTABLETYPE:
            yield owner, name


class _UnsupportedLibrary(NamedTuple):
    """A library that `adapter` could not hook because of `cause`."""

    adapter: str
    package: str
    version: str
    versions: tuple[str, str] | None
    cause: Exception

    @property
    def library(self) -> str:
        return f"{self.package} {self.version or '(version unknown)'}"

    def __str__(self) -> str:
        return (
            f"the {self.adapter} adapter cannot hook {self._format_reason()}\n"
            f"  To leave it unrecorded, leave {self.adapter!r} out of adapters=[...]."
        )

    def _format_reason(self) -> str:
        reason = str(self.cause) if isinstance(self.cause, Unsupported) else repr(self.cause)
        requirement = get_distribution_name(self.package)
        requirement += f">={self.versions[0]},<{self.versions[1]}" if self.versions else ""
        remedy = (
            f"Install a supported {requirement}, upgrade shadowcap, or use shadowcap.wrap(...) on the client."
        )
        return f"{self.library}: {reason}\n  {getattr(self.cause, 'remedy', None) or remedy}"

    def log_warning(self) -> None:
        consequence = "Until then, a captured run that uses it is incomplete."
        log_warning_once(self.package, f"shadowcap cannot hook {self._format_reason()}\n  {consequence}")

    def report_use(self) -> None:
        """Handle a call to a guarded function.

        The unrecorded I/O is reported first, so that the run fails even if the application catches the error.
        """
        context = get_call_context()
        if context is not None and self.adapter not in context.engine.adapters:
            return
        try:
            report_unrecorded_io("unsupported client", self.library)
        except LiveCallBlocked as error:
            error.add_note(f"  Because {self}")
            raise
        if context is None or context.engine.is_allow_listed(self.library):
            return
        if not context.engine.is_capturing:
            raise ShadowcapError(str(self))
        self.log_warning()
        if context.run.number and context.branch.next_index(self.library) == 0:
            context.engine.report_loss(context, f"shadowcap cannot hook {self.library}")


def _wrap_with_guard(
    unsupported_library: _UnsupportedLibrary, original: Callable[..., object]
) -> Callable[..., object]:
    @wraps(original)
    def call_guarded(*args: object, **kwargs: object) -> object:
        if active_engines:
            unsupported_library.report_use()
        return original(*args, **kwargs)

    return call_guarded
