"""Propagates the caller's context to aiosqlite's worker thread, so calls stay in the caller's branch."""

from contextvars import copy_context
from functools import partial, wraps
from types import ModuleType
from typing import TYPE_CHECKING

from shadowcap._runtime.context import CallContext, get_context
from shadowcap._runtime.patching import Hook, patch
from shadowcap.adapters._sql.operations import Method

if TYPE_CHECKING:
    from aiosqlite import Connection


def _bind_context(function: Method) -> Method:
    context = get_context()

    def run_in_context(*args: object, **kwargs: object) -> object:
        if context is not None:
            CallContext(context.engine, context.branch, context.scope_stack, is_continuation=True).install()
        return function(*args, **kwargs)

    return partial(copy_context().run, run_in_context)


def _wrap_execute(original: Method) -> Method:
    @wraps(original)
    async def execute(self: "Connection", function: Method, *args: object, **kwargs: object) -> object:
        return await original(self, _bind_context(function), *args, **kwargs)

    return execute


def _wrap_connect(original: Method) -> Method:
    @wraps(original)
    async def connect(self: "Connection") -> object:
        connector, self._connector = self._connector, _bind_context(self._connector)
        try:
            return await original(self)
        finally:
            self._connector = connector

    return connect


def create_hooks(core: ModuleType) -> list[Hook]:
    return [
        patch(core.Connection, "_execute", _wrap_execute),
        patch(core.Connection, "_connect", _wrap_connect),
    ]
