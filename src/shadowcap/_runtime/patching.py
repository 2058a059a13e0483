"""Reference-counted hooks on global objects, which all open sessions share."""

import sys
from _thread import RLock
from collections.abc import Callable
from functools import wraps
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

_lock = RLock()
_UNSET = object()
_warned_packages: set[str] = set()

skipped_hooks: dict[str, str] = {}
"""The reason why each hook is not installed, by hook name. Omits libraries that a guard blocks instead."""


class Hook:
    """A reversible change to a global object, installed while at least one session uses it.

    Create one with `patch()` or `hook_library()`.

    Args:
        name: The name in `session.receipts` and in warnings.
        install: Applies the change.
        remove: Reverts the change and returns True. It returns False if another library has patched on top.
            The hook then stays installed but inert, and the next session reuses it.

    Attributes:
        name: As passed.
        installed: Whether the change is applied.
    """

    def __init__(self, name: str, install: Callable[[], None], remove: Callable[[], bool]) -> None:
        self.name = name
        self._install = install
        self._remove = remove
        self._reference_count = 0
        self.installed = False

    def acquire(self) -> "HookHandle":
        """Add a reference, install the hook if necessary, and return the handle that releases it."""
        with _lock:
            if not self.installed or self.is_displaced():
                self._install()
                self.installed = True
            self._reference_count += 1
        return HookHandle(self)

    def is_displaced(self) -> bool:
        """Return whether another library has removed the hook since it was installed."""
        return False

    def release(self) -> str:
        """Drop a reference, remove the hook if it was the last, and return the new `HookHandle.state`."""
        with _lock:
            self._reference_count -= 1
            if self._reference_count:
                return "shared"
            self.installed = not self._remove()
            return "inert" if self.installed else "removed"


class HookHandle:
    """One session's reference to a hook, as listed in `session.receipts`.

    Attributes:
        state: "installed" while the session is open. Afterwards "removed", "shared" (another open session
            still uses the hook) or "inert" (another library patched on top, so the hook stays but does
            nothing). It is "skipped" if the hook could not be installed.
    """

    __slots__ = ("hook", "state")

    def __init__(self, hook: Hook, state: str = "installed") -> None:
        self.hook = hook
        self.state = state

    @property
    def name(self) -> str:
        """The hook's name, such as "threading.Thread.start"."""
        return self.hook.name

    @property
    def removed(self) -> bool:
        """Whether the session has released the hook, and it is no longer installed."""
        return self.state == "removed" or (self.state != "installed" and not self.hook.installed)

    def release(self) -> None:
        """Release the hook, unless that has been done."""
        if self.state == "installed":
            self.state = self.hook.release()

    def __repr__(self) -> str:
        return f"<HookHandle {self.name}: {self.state}>"


class HookGroup(Hook):
    """Several hooks under one reference count, so that acquiring them a second time takes constant time."""

    def __init__(self, hooks: list[Hook]) -> None:
        super().__init__("all hooks", self._acquire_all, self._release_all)
        self._hooks = hooks
        self.handles: list[HookHandle] = []

    def _acquire_all(self) -> None:
        self.handles = [_acquire_or_skip(hook) for hook in self._hooks]

    def _release_all(self) -> bool:
        for handle in reversed(self.handles):
            handle.release()
        return True


def _acquire_or_skip(hook: Hook) -> HookHandle:
    skipped_hooks.pop(hook.name, None)
    try:
        return hook.acquire()
    except Exception as error:
        skip_hook(hook.name, f"{error!r} on Python {sys.version.split()[0]}")
        return HookHandle(hook, "skipped")


def skip_hook(name: str, reason: str) -> None:
    """Continue without the hook `name`. Journals record `reason`, so that their replays are not exact."""
    skipped_hooks[name] = reason
    log_warning_once(name, f"the hook on {name} could not be installed, and is skipped: {reason}")


def log_warning_once(library: str, message: str) -> None:
    """Log `message`, unless a warning has been logged for the top-level package of `library`."""
    package = library.partition(".")[0]
    if package not in _warned_packages:
        import logging

        _warned_packages.add(package)
        logging.getLogger("shadowcap").warning("%s", message)


class AttributePatch(Hook):
    """Sets `attribute` of a class or module to `replace(original)`."""

    def __init__(self, owner: Any, attribute: str, replace: Callable[[Any], object]) -> None:
        prefix = f"{owner.__module__}.{owner.__qualname__}" if isinstance(owner, type) else owner.__name__
        super().__init__(f"{prefix}.{attribute}", self._set_attribute, self._restore_attribute)
        self.owner = owner
        self.attribute = attribute
        self.replace = replace
        self._previous: object = _UNSET  # the entry in the owner's own namespace
        self._original: object = _UNSET
        self._replacement: object = _UNSET

    def is_displaced(self) -> bool:
        """Detect that a patch beneath this one has restored its original, which also removes this one."""
        entry = vars(self.owner).get(self.attribute, _UNSET)
        return entry is not self._replacement and (
            entry is _UNSET or entry is self._previous or _is_library_code(entry, self.owner)
        )

    def _set_attribute(self) -> None:
        self._previous = vars(self.owner).get(self.attribute, _UNSET)
        original = getattr(self.owner, self.attribute)
        if self._original is _UNSET or original != self._original:
            self._replacement = self.replace(self._bind_late(original) if self._is_inherited() else original)
            self._original = original
        setattr(self.owner, self.attribute, self._replacement)

    def _is_inherited(self) -> bool:
        """Return whether the attribute is a plain method of a base class."""
        if self._previous is not _UNSET or not isinstance(self.owner, type):
            return False
        entries = (vars(base).get(self.attribute) for base in self.owner.__mro__)
        return type(next((entry for entry in entries if entry is not None), None)) is FunctionType

    def _bind_late(self, method: Callable[..., object]) -> Callable[..., object]:
        """Return a wrapper that resolves `method` on each call, since its base class may be patched later."""
        owner, attribute = self.owner, self.attribute

        @wraps(method)
        def call_inherited(instance: object, /, *args: object, **kwargs: object) -> object:
            return getattr(super(owner, instance), attribute)(*args, **kwargs)

        return call_inherited

    def _restore_attribute(self) -> bool:
        if vars(self.owner).get(self.attribute) is not self._replacement:
            return self.is_displaced()
        if self._previous is _UNSET:
            delattr(self.owner, self.attribute)
        else:
            setattr(self.owner, self.attribute, self._previous)
        return True


def _is_library_code(entry: Any, owner: Any) -> bool:
    """Return whether `entry` is defined in the module of `owner`, and so is not another library's wrapper."""
    if type(entry) in (classmethod, staticmethod):
        entry = entry.__func__
    if type(entry) is not FunctionType:
        return type(entry) in (BuiltinFunctionType, MethodDescriptorType)
    owner_module = owner.__module__ if isinstance(owner, type) else owner.__name__
    # `wraps` copies `__module__`, so only the globals tell where a function was defined.
    # A package that exports a class, such as httpcore, may set its `__module__` to the package's name.
    entry_module = f"{entry.__globals__.get('__name__')}."
    return entry_module.startswith(f"{owner_module}.") and not hasattr(entry, "__wrapped__")


def patch(owner: Any, attribute: str, replace: Callable[[Any], object]) -> Hook:
    """Create a hook that replaces an attribute while a session is open.

    Args:
        owner: The class or module to patch.
        attribute: The name of the attribute.
        replace: Takes the original value and returns its replacement.

    Returns:
        The hook, which is not installed yet.
    """
    return AttributePatch(owner, attribute, replace)
