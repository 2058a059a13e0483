"""Hooks for a library that may be imported before a session, during it, or never."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

from shadowcap._foreign_guards import suspend_foreign_guards
from shadowcap._runtime.context import suppress_recording
from shadowcap._runtime.patching import Hook, HookHandle, skip_hook, skipped_hooks

HookFactory = Callable[[ModuleType], list[Hook]]
FallbackHookFactory = Callable[[ModuleType, Exception], list[Hook]]

# On PyPI, the import names of these belong to other projects.
_DISTRIBUTIONS = {"argon2": "argon2-cffi", "grpc": "grpcio", "jwt": "PyJWT"}


def create_import_hook(
    module: str, create_hooks: HookFactory, create_fallback_hooks: FallbackHookFactory | None = None
) -> Hook:
    """Return a hook that installs the hooks from `create_hooks(library)` once `module` is imported.

    If any of them cannot be created or installed, none is. Those from `create_fallback_hooks` are installed
    instead, or the hook is skipped. It never fails the import or the session.
    """
    return _ImportHook(module, create_hooks, create_fallback_hooks)


def get_distribution_name(package: str) -> str:
    return _DISTRIBUTIONS.get(package, package)


def get_version(module: ModuleType) -> str:
    """Return the version of the package that `module` belongs to, or "" if it declares none."""
    package = module.__name__.partition(".")[0]
    # Some packages compute `__version__` in a `__getattr__` that warns of its deprecation.
    if version := vars(sys.modules[package]).get("__version__"):
        return str(version)
    if package in sys.stdlib_module_names:
        return sys.version.split()[0]
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        return metadata.version(get_distribution_name(package))
    return ""


class _ImportHook(Hook):
    """Installs and removes the hooks of one library together."""

    def __init__(
        self, module: str, create_hooks: HookFactory, create_fallback_hooks: FallbackHookFactory | None
    ) -> None:
        super().__init__(module, self._activate_hooks, self._deactivate_hooks)
        self._create_hooks = create_hooks
        self._create_fallback_hooks = create_fallback_hooks
        self._library: ModuleType | None = None
        self._hooks: list[Hook] = []
        self._patch_handles: list[HookHandle] = []
        self._skip_reason = ""
        self._is_active = self._is_registered = False

    def _activate_hooks(self) -> None:
        if not self._is_registered:
            import wrapt  # which is slow to load, and which commands that only read a journal do not need

            self._is_registered = True
            wrapt.register_post_import_hook(self._handle_import, self.name)
        self._is_active = True
        self._acquire_hooks()

    def _deactivate_hooks(self) -> bool:
        self._is_active = False
        self._release_hooks()
        if self._skip_reason:
            skipped_hooks.pop(self.name, None)
        return True

    def _handle_import(self, library: ModuleType) -> None:
        self._library = library
        # The imports that an adapter makes are not part of a run.
        with suppress_recording(None), suspend_foreign_guards():
            try:
                self._hooks = self._create_hooks(library)
            except Exception as error:
                self._use_fallback_hooks(library, error)
            if self._is_active:
                self._acquire_hooks()

    def _acquire_hooks(self) -> None:
        if self._library is None:
            return
        try:
            for hook in self._hooks:
                self._patch_handles.append(hook.acquire())
        except Exception as error:
            self._release_hooks()
            self._use_fallback_hooks(self._library, error)
            self._acquire_hooks()
        if self._skip_reason:
            skip_hook(self.name, self._skip_reason)

    def _release_hooks(self) -> None:
        while self._patch_handles:
            self._patch_handles.pop().release()

    def _use_fallback_hooks(self, library: ModuleType, error: Exception) -> None:
        create_fallback_hooks, self._create_fallback_hooks = self._create_fallback_hooks, None
        self._hooks = []
        with suppress(Exception):  # the reason below names the first error
            self._hooks = create_fallback_hooks(library, error) if create_fallback_hooks else []
        if not self._hooks:
            self._skip_reason = f"{type(error).__name__.lstrip('_')}: {error}"
            with suppress(Exception):
                self._skip_reason += f" in version {get_version(library) or '(unknown)'}"
