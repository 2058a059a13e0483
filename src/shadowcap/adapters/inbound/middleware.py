"""The base class of the ASGI and WSGI middleware, and introspection of wrapped applications."""

from functools import partial
from inspect import iscoroutinefunction, isroutine
from typing import Any, Self

_WRAPPED_APP_ATTRIBUTES = ("app", "wsgi_app", "asgi_app", "application", "func", "__wrapped__")
_MAX_WRAPPER_DEPTH = 64


class BaseMiddleware:
    """A transparent proxy of `app`. Every attribute except `app` is read, set and deleted on `app`."""

    __slots__ = ("__weakref__", "app")
    app: Any

    def __init__(self, app: Any) -> None:
        self.app = app

    def __getattr__(self, name: str) -> Any:
        if name == "app":
            raise AttributeError(name)
        return getattr(self.app, name)

    def __setattr__(self, name: str, value: object) -> None:
        if _is_own_attribute(self, name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.app, name, value)

    def __delattr__(self, name: str) -> None:
        if _is_own_attribute(self, name):
            object.__delattr__(self, name)
        else:
            delattr(self.app, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class of `app`, for `isinstance`, unless that would change how a server calls this object."""
        is_plain_callable = isroutine(self.app) or isinstance(self.app, type | partial)
        return type(self) if is_plain_callable else self.app.__class__

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        attributes: dict[str, Any] = vars(self.app)
        return attributes

    @property
    def __wrapped__(self) -> object:
        return self.app

    def __dir__(self) -> list[str]:
        return sorted({"app", *dir(self.app)})

    def __reduce__(self) -> tuple[type[Self], tuple[object]]:
        return type(self), (self.app,)


def _is_own_attribute(middleware: BaseMiddleware, name: str) -> bool:
    """Return whether attribute `name` is stored on `middleware` instead of on the application.

    A user's subclass has a `__dict__`, which stores the attributes that the application does not have.
    """
    if name == "app":
        return True
    return type(middleware).__dictoffset__ != 0 and not hasattr(getattr(middleware, "app", None), name)


def is_asgi(app: object) -> bool:
    """Return whether `app` is an ASGI application, as opposed to a WSGI one.

    Args:
        app: An ASGI or WSGI application, with or without `ShadowcapMiddleware`.

    Returns:
        True if `app` or its `__call__` method is a coroutine function.

    Raises:
        TypeError: `app` is not callable.
    """
    if not callable(app):
        raise TypeError(f"app must be a callable ASGI or WSGI application, not {type(app).__name__}")
    return iscoroutinefunction(app) or iscoroutinefunction(type(app).__call__)


def has_middleware(app: object) -> bool:
    """Return whether `app`, or an application that it wraps, has a `ShadowcapMiddleware`.

    If so, a replay adds none, and starts its run at the same layer as the recording did.
    """
    for _ in range(_MAX_WRAPPER_DEPTH):
        attributes = getattr(app, "__dict__", {})
        added_classes = (getattr(entry, "cls", None) for entry in attributes.get("user_middleware", ()))
        if isinstance(app, BaseMiddleware) or any(
            isinstance(cls, type) and issubclass(cls, BaseMiddleware) for cls in added_classes
        ):
            return True
        app = next(
            (attributes[name] for name in _WRAPPED_APP_ATTRIBUTES if callable(attributes.get(name))), None
        )
        if app is None:
            break
    return False
