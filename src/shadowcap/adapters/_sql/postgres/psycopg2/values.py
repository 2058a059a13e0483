"""Codecs for psycopg2's value classes, and the conversion of adapted parameters."""

import json
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

from psycopg2 import extensions

from shadowcap._codec.registry import register_codec
from shadowcap._interrupts import reraise_interrupt
from shadowcap._runtime.patching import Hook, patch
from shadowcap.adapters._sql.operations import Method

if TYPE_CHECKING:
    from psycopg2.extras import Range


def create_extras_hooks(extras: ModuleType) -> list[Hook]:
    register_codec(extras.Inet, lambda value: value.addr, extras.Inet)
    register = partial(_register_ranges, extras.Range)

    def wrap_create_ranges(original: Method) -> Method:
        """Register codecs again after `register_range` has created a class for a custom range type."""

        def create_ranges(*args: object, **kwargs: object) -> None:
            original(*args, **kwargs)
            register()

        return create_ranges

    return [
        Hook("psycopg2 ranges", register, lambda: True),
        patch(extras.RangeCaster, "_create_ranges", wrap_create_ranges),
    ]


def _register_ranges(base: "type[Range]") -> None:
    for cls in base.__subclasses__():
        register_codec(
            cls, lambda value: [value.lower, value.upper, value._bounds], partial(_decode_range, cls)
        )
        _register_ranges(cls)


def _decode_range(cls: "type[Range]", parts: list[object]) -> object:
    return cls(empty=True) if parts[2] is None else cls(*parts)


def adapt_parameter(value: object, connection: extensions.connection) -> object:
    """Return `value` as psycopg2 would send it. JSON stays structured, so that secret keys are found."""
    try:
        adapter = extensions.adapt(value)
        if hasattr(adapter, "dumps"):
            return {"json": json.loads(adapter.dumps(adapter.adapted))}
        if hasattr(adapter, "prepare"):
            adapter.prepare(connection)
        return {"quoted": adapter.getquoted()}
    except Exception as error:  # the statement will fail too, so only the class is in the key
        reraise_interrupt(error)
        return {"unadaptable": type(value).__qualname__}
