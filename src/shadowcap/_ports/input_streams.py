"""Proxies for iterator and file arguments. They observe the service's reads, and never read ahead."""

import os
import sys
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any, Generic, Protocol

from shadowcap._codec.introspection import get_native_base
from shadowcap._ports.operation_spec import MISSING, PROTOCOL_METHODS, get_class_member
from shadowcap._runtime.branches import StateT
from shadowcap._runtime.context import CallContext, current_context, override_context
from shadowcap._runtime.engine import Function, Keywords, Positionals

# Replay repeats these methods on the new run's stream, and calls no other method that a journal names.
STREAM_METHODS = frozenset(
    [
        "__iter__",
        "__aiter__",
        "__next__",
        "__anext__",
        "read",
        "read1",
        "readall",
        "readline",
        "readlines",
        "readinto",
        "readinto1",
        "getvalue",
        "getbuffer",
        "send",
        "write",
        "writelines",
        "seek",
        "truncate",
        "fileno",
        "close",
        "aclose",
    ]
)
CONTENT_METHODS = STREAM_METHODS - {"__iter__", "__aiter__", "seek", "truncate", "fileno", "close", "aclose"}
_SIDE_EFFECT_FREE_METHODS = frozenset(["tell", "seekable", "readable", "writable", "flush", "isatty"])
_FORWARDED_METHODS = ("__len__", "__bool__", "__exit__", "__aexit__", "__str__", "__format__", "__dir__")
_OBSERVED_METHODS = {"__iter__", "__aiter__", "__next__", "__anext__", "__enter__", "__aenter__"}
_UNOBSERVED_METHODS = {*PROTOCOL_METHODS, "__reduce_ex__"} - _OBSERVED_METHODS - set(_FORWARDED_METHODS)


class InputStreamObserver(Protocol):
    """Receives each call that the service makes on a stream proxy, and invokes `method`."""

    def call_method(self, name: str, method: Function, args: Positionals, kwargs: Keywords) -> object: ...

    def call_method_async(
        self, name: str, method: Function, args: Positionals, kwargs: Keywords
    ) -> Awaitable[object]: ...

    def report_unobserved(self, name: str) -> None:
        """Report that the service accessed the method `name`, whose effect replay cannot repeat."""


@cache
def is_stream(cls: type) -> bool:
    """Return whether instances of `cls` are files or iterators that can be replaced by a proxy."""
    methods = {name for name in dir(cls) if name in STREAM_METHODS}
    if "__call__" in dir(cls):  # such as a mock, which has every method
        return False
    # Extension code accepts only the real object: an mmap as a buffer, or one of Arrow's files and readers.
    package = get_native_base(cls).__module__.partition(".")[0]
    if package == "mmap" or (
        package not in sys.stdlib_module_names and methods & {"close", "send"} == {"close"}
    ):
        return False
    is_file = bool(methods & {"read", "write"}) and bool(methods & {"close", "seek"})
    # A temporary file's methods come through __getattr__.
    return is_file or bool(methods & {"__next__", "__anext__"}) or cls.__name__ == "_TemporaryFileWrapper"


def describe_stream_call(name: str, args: Positionals, kwargs: Keywords) -> list[object]:
    """Return the journal's form of a stream call: the method name, its arguments and its keywords."""
    if name.startswith("readinto"):
        return [name, [memoryview(args[0]).nbytes], {}]
    return [name, [bytes(item) if type(item) is memoryview else item for item in args], kwargs]


def get_stream_call_content(name: str, args: Positionals, result: Any) -> object:
    """Return the content that the stream call `name` gave to the service."""
    if name.startswith("readinto"):
        return result and bytes(memoryview(args[0]).cast("B")[:result])
    if name in ("__iter__", "__aiter__"):
        return None
    if name == "fileno":  # the descriptor is arbitrary; services use it to get the size
        return os.fstat(result).st_size
    return bytes(result) if type(result) is memoryview else result


class InputStream(Generic[StateT]):
    """A stream argument. Its methods are application code, and run in a child branch of the caller."""

    def __init__(self, context: CallContext[StateT], stream: Any, key: bytes) -> None:
        self.caller_context = context
        self.stream = stream
        self.key = key
        self.context = context.spawn_branch("stream", (), is_threaded=context.branch.is_threaded)

    @contextmanager
    def enter_branch(self) -> Iterator[None]:
        """Run the `with` block in the stream's branch, on whichever thread the service uses."""
        with override_context(None):
            self.context.branch.executor_id = None
            CallContext(self.context.engine, self.context.branch, self.context.scope_stack).install()
            try:
                yield
            finally:
                if (
                    isinstance(context := current_context.get(), CallContext)
                    and self.context.engine.is_own_context(context)
                    and context.branch is self.context.branch
                ):
                    self.context = context  # keep any scope that the stream has opened


class _StreamProxy:
    """The base class of the proxies that the service gets instead of stream arguments."""

    # The names are prefixed, since they shadow the stream's attributes.
    __slots__ = ("__weakref__", "_shadowcap_observer", "_shadowcap_stream")
    __shadowcap_live__ = True
    _shadowcap_stream: Any
    _shadowcap_observer: InputStreamObserver

    def __getattr__(self, name: str) -> object:
        member = getattr(self._shadowcap_stream, name)
        if name in STREAM_METHODS and callable(member):
            return _wrap_stream_method(self._shadowcap_observer, name, member)
        if callable(member) and name not in _SIDE_EFFECT_FREE_METHODS and not name.startswith("_"):
            self._shadowcap_observer.report_unobserved(name)
        return member

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._shadowcap_stream, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._shadowcap_stream, name)

    def __repr__(self) -> str:
        return repr(self._shadowcap_stream)

    def __eq__(self, other: object) -> Any:
        return self._shadowcap_stream == unwrap_stream(other)

    def __hash__(self) -> int:
        return hash(self._shadowcap_stream)


def create_stream_proxy(stream: object, observer: InputStreamObserver) -> object:
    """Return a proxy of `stream` that reports the service's calls to `observer`."""
    proxy: object = object.__new__(_create_stream_proxy_class(type(stream)))  # type: ignore[arg-type]
    object.__setattr__(proxy, "_shadowcap_stream", stream)
    object.__setattr__(proxy, "_shadowcap_observer", observer)
    return proxy


def unwrap_stream(value: Any) -> Any:
    """Return the stream behind a stream proxy. Return any other `value` unchanged."""
    return value._shadowcap_stream if issubclass(type(value), _StreamProxy) else value


def is_async_stream_method(name: str, method: object) -> bool:
    import inspect

    return name in ("__anext__", "aclose") or inspect.iscoroutinefunction(method)


def _wrap_stream_method(observer: InputStreamObserver, name: str, method: Function) -> Function:
    async def call_method_async(*args: object, **kwargs: object) -> object:
        return await observer.call_method_async(name, method, args, kwargs)

    def call_method(*args: Any, **kwargs: object) -> object:
        if name == "writelines":  # an iterator of lines can be consumed only once
            args = (list(args[0]),)
        return observer.call_method(name, method, args, kwargs)

    return call_method_async if is_async_stream_method(name, method) else call_method


def _enter_stream(proxy: _StreamProxy) -> object:
    entered = proxy._shadowcap_stream.__enter__()
    return _wrap_enter_result(proxy, entered)


async def _enter_stream_async(proxy: _StreamProxy) -> object:
    return _wrap_enter_result(proxy, await proxy._shadowcap_stream.__aenter__())


def _wrap_enter_result(proxy: _StreamProxy, entered: object) -> object:
    if entered is proxy._shadowcap_stream:
        return proxy
    if entered is not None:
        proxy._shadowcap_observer.report_unobserved("__enter__")
    return entered


def _create_iterator(name: str, proxy: _StreamProxy) -> object:
    """Run the stream's own `__iter__` or `__aiter__`, which may rewind it or return another iterator."""
    stream, observer = proxy._shadowcap_stream, proxy._shadowcap_observer
    is_iterator = hasattr(type(stream), name.replace("iter", "next"))
    if is_iterator and not isinstance(get_class_member(type(stream), name), FunctionType):
        iterator = getattr(stream, name)()  # A built-in iterator only returns itself.
    else:
        iterator = observer.call_method(name, getattr(stream, name), (), {})
    return proxy if iterator is stream else create_stream_proxy(iterator, observer)


def _get_next(proxy: _StreamProxy) -> object:
    return proxy._shadowcap_observer.call_method("__next__", proxy._shadowcap_stream.__next__, (), {})


def _get_next_async(proxy: _StreamProxy) -> Awaitable[object]:
    return proxy._shadowcap_observer.call_method_async("__anext__", proxy._shadowcap_stream.__anext__, (), {})


def _create_forwarder(name: str) -> Function:
    def call(proxy: _StreamProxy, /, *args: object, **kwargs: object) -> object:
        if name in _UNOBSERVED_METHODS:
            proxy._shadowcap_observer.report_unobserved(name)
        return getattr(proxy._shadowcap_stream, name)(*args, **kwargs)

    return call


@cache
def _create_stream_proxy_class(cls: type) -> type:
    members: dict[str, object] = {
        "__next__": _get_next,
        "__anext__": _get_next_async,
        "__iter__": lambda self: _create_iterator("__iter__", self),
        "__aiter__": lambda self: _create_iterator("__aiter__", self),
        "__enter__": _enter_stream,
        "__aenter__": _enter_stream_async,
        **{name: _create_forwarder(name) for name in (*_FORWARDED_METHODS, *_UNOBSERVED_METHODS)},
    }
    present = {name: member for name, member in members.items() if get_class_member(cls, name) is not MISSING}
    return type(
        cls.__name__, (_StreamProxy,), {**present, "__slots__": (), "__class__": property(lambda self: cls)}
    )
