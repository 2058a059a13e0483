"""Reports connections, sends and DNS lookups that no port records.

The guards on the built-in socket also cover ssl, asyncio and gevent. Event loop transports, and uvloop
methods that bypass the built-in socket, have separate guards.
"""

import _socket
from asyncio import BaseTransport
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from sys import _getframe
from types import FrameType, ModuleType
from typing import Any
from weakref import WeakSet

from shadowcap._instrumentation import socket_address
from shadowcap._instrumentation.caller_filter import get_module_name
from shadowcap._instrumentation.import_hook import create_import_hook
from shadowcap._instrumentation.native_patch import Arguments, guard_builtin, patch_builtin
from shadowcap._instrumentation.process_guard import SHELL, report_process
from shadowcap._interrupts import reraise_interrupt
from shadowcap._runtime.branches import get_current_task
from shadowcap._runtime.context import SuppressedContext, current_context
from shadowcap._runtime.patching import Hook, patch

SocketReporter = Callable[[Any, Arguments], None]

_SOCKET_WRAPPER_MODULES = (
    "socket",
    "ssl",
    "gevent._socket3",
    "gevent._socketcommon",
    "gevent.socket",
    "gevent.ssl",
)
_PARAMETER_ORDER = ("host", "hostname", "sockaddr", "port", "flags", "data", "list_of_data", "addr")
_TOOL_PACKAGES = frozenset(
    "_pydev_bundle _pydevd_bundle debugpy pydevd execnet pytest_rerunfailures xdist".split()  # noqa: SIM905
)
# gevent resolves names on threads that have no context, so its resolver is guarded instead.
_MODULES_GUARDED_AT_CALLER = ("gevent.threadpool", "multiprocessing.forkserver")


_port_transports: WeakSet[BaseTransport] = WeakSet()


def create_hooks() -> list[Hook]:
    socket = _socket.socket
    return [
        *(_create_socket_guard(socket, name, _report_connect) for name in ("connect", "connect_ex")),
        *(_create_socket_guard(socket, name, _report_socket_send) for name in ("send", "sendall")),
        _create_socket_guard(socket, "sendto", _report_sendto),
        _create_socket_guard(socket, "sendmsg", _report_sendmsg),
        patch_builtin(socket, "_accept", after=_intercept_accept),
        *(
            _create_socket_guard(_socket, name, report, _ADDRESS_EXTRACTORS.get(name))
            for name, report in _LOOKUP_REPORTERS.items()
        ),
        create_import_hook("socket", lambda library: [patch(library.socket, "sendfile", _wrap_sendfile)]),
        create_import_hook(
            "ssl", lambda library: [_create_socket_guard(library._ssl._SSLSocket, "write", _report_tls_write)]
        ),
        create_import_hook("gevent.resolver.thread", _create_resolver_hooks),
        *_create_event_loop_hooks(),
    ]


def _create_socket_guard(
    owner: ModuleType | type,
    name: str,
    report: SocketReporter,
    get_addresses: Callable[[Any], list[str]] | None = None,
) -> Hook:
    def check_call(self: object, args: Arguments, kwargs: dict[str, object]) -> object:
        context = current_context.get()
        if type(context) is SuppressedContext and not (context.owner and context.owner.is_closed):
            return NotImplemented  # the fast path: nearly every send is inside a port
        arguments = _order_arguments(args, kwargs)
        if (
            arguments
            and not socket_address.is_recording_suppressed()
            and not _is_exempt_caller(_getframe(1), name)
        ):
            report(self, arguments)
        return NotImplemented

    return guard_builtin(
        owner, name, check_call, get_addresses and partial(_register_lookup_result, get_addresses)
    )


def _order_arguments(args: Arguments, kwargs: dict[str, object]) -> Arguments:
    """Append the keyword arguments in the order of the guarded functions' parameters."""
    return (*args, *(kwargs[name] for name in _PARAMETER_ORDER if name in kwargs)) if kwargs else args


def is_checked_in_python(frame: FrameType) -> bool:
    """Whether a send that C code makes beneath `frame` is TLS's own traffic, or on a tool's channel."""
    return get_module_name(frame) in _SOCKET_WRAPPER_MODULES or _is_exempt_caller(frame, "write")


def _is_exempt_caller(frame: FrameType, function: str) -> bool:
    while frame.f_back is not None and get_module_name(frame) in _SOCKET_WRAPPER_MODULES:
        frame = frame.f_back
    module = get_module_name(frame)
    if module == "asyncio.selector_events" and function.startswith("send"):
        # A transport is guarded at its write(). What the loop sends later is the same data.
        return not frame.f_code.co_name.startswith("sock_")
    return module in _MODULES_GUARDED_AT_CALLER or module.partition(".")[0] in _TOOL_PACKAGES


def _report_connect(sock: _socket.socket, arguments: Arguments) -> None:
    try:
        socket_address.report_connection(arguments[0])
    except BaseException:
        sock.close()  # callers close it only after an OSError
        raise


def _report_socket_send(sock: _socket.socket, _: Arguments) -> None:
    socket_address.report_send(sock)


def _report_sendto(_: object, arguments: Arguments) -> None:
    if len(arguments) > 1:
        socket_address.report_connection(arguments[-1])


def _report_sendmsg(sock: _socket.socket, arguments: Arguments) -> None:
    if len(arguments) == 4 and arguments[3] is not None:
        socket_address.report_connection(arguments[3])
    else:
        socket_address.report_send(sock)


def _report_tls_write(tls: Any, _: Arguments) -> None:
    # Without a socket it writes to a memory buffer, and the send of that buffer is guarded.
    if hasattr(tls.owner, "getpeername"):
        socket_address.report_send(tls.owner, tls.server_hostname)


def _wrap_sendfile(original: Callable[..., int]) -> Callable[..., int]:
    @wraps(original)
    def sendfile(self: object, /, *args: object, **kwargs: object) -> int:
        if not socket_address.is_recording_suppressed():
            socket_address.report_send(self)
        return original(self, *args, **kwargs)

    return sendfile


def _intercept_accept(
    listener: _socket.socket, _: Arguments, result: tuple[int, object]
) -> tuple[int, object]:
    if type(result[1]) is tuple:
        try:
            socket_address.register_accepted_connection(listener.getsockname()[1], result[1])
        except OSError as error:  # another thread has closed it
            reraise_interrupt(error)
    return result


def _report_lookup(_: object, arguments: Arguments) -> None:
    socket_address.report_lookup(*arguments[:2])


def _report_gethostbyaddr(_: object, arguments: Arguments) -> None:
    socket_address.report_reverse_lookup(arguments[0])


def _report_getnameinfo(_: object, arguments: Arguments) -> None:
    match arguments:
        case ((host, *_), int(flags)) if not flags & _socket.NI_NUMERICHOST:
            socket_address.report_reverse_lookup(host)


def _register_lookup_result(
    get_addresses: Callable[[Any], list[str]], _: object, arguments: Arguments, result: object
) -> object:
    socket_address.register_addresses(arguments[0], get_addresses(result))
    return result


_LOOKUP_REPORTERS: dict[str, SocketReporter] = {
    "getaddrinfo": _report_lookup,
    "gethostbyname": _report_lookup,
    "gethostbyname_ex": _report_lookup,
    "gethostbyaddr": _report_gethostbyaddr,
    "getnameinfo": _report_getnameinfo,
}
_ADDRESS_EXTRACTORS: dict[str, Callable[[Any], list[str]]] = {
    "getaddrinfo": lambda result: [entry[4][0] for entry in result],
    "gethostbyname": lambda result: [result],
    "gethostbyname_ex": lambda result: result[2],
}


def _create_resolver_hooks(library: ModuleType) -> list[Hook]:
    return [
        patch(library.Resolver, name, partial(_wrap_with_report, report))
        for name, report in _LOOKUP_REPORTERS.items()
    ]


def _wrap_with_report(report: SocketReporter, original: Callable[..., object]) -> Callable[..., object]:
    """Wrap a method so that it first calls `report(self, arguments)`."""

    @wraps(original)
    def report_and_call(self: object, /, *args: object, **kwargs: object) -> object:
        if args or kwargs:
            report(self, _order_arguments(args, kwargs) or tuple(kwargs.values()))
        return original(self, *args, **kwargs)

    return report_and_call


def _create_event_loop_hooks() -> list[Hook]:
    return [
        create_import_hook("asyncio", _create_asyncio_hooks),
        create_import_hook("uvloop", _create_uvloop_hooks),
        create_import_hook("anyio._backends._asyncio", _create_anyio_hooks),
    ]


def _create_asyncio_hooks(asyncio: ModuleType) -> list[Hook]:
    transports = asyncio.selector_events._SelectorSocketTransport, asyncio.sslproto._SSLProtocolTransport
    writers = [
        *((cls, _report_transport_write) for cls in transports),
        (asyncio.StreamWriter, _report_stream_write),
    ]
    return [
        *(
            patch(cls, name, partial(_wrap_with_report, report))
            for cls, report in writers
            for name in ("write", "writelines")
        ),
        patch(
            asyncio.selector_events._SelectorDatagramTransport,
            "sendto",
            partial(_wrap_with_report, _report_datagram_send),
        ),
    ]


def _create_anyio_hooks(backend: ModuleType) -> list[Hook]:
    return [
        patch(
            backend.SocketStream,
            "send",
            partial(_wrap_async_with_report, lambda self, *_, **__: _report_stream_write(self, ())),
        )
    ]


def _report_transport_write(transport: BaseTransport, _: Arguments) -> None:
    if isinstance(current_context.get(), SuppressedContext):
        # Also after the port's session: the loop's callbacks keep the context that opened a connection.
        if get_current_task() is None or socket_address.is_recording_suppressed():
            _port_transports.add(transport)
            return
    elif transport in _port_transports and get_current_task() is None:
        return
    # The TLS layer only forwards data that was already reported.
    if get_module_name(_getframe(2)) != "asyncio.sslproto":
        _report_transport_send(transport)


def _report_stream_write(stream: Any, _: Arguments) -> None:
    """uvloop's transports cannot be patched, so the streams around them are."""
    if (
        type(stream._transport).__module__.startswith("uvloop")
        and not socket_address.is_recording_suppressed()
    ):
        _report_transport_send(stream._transport)


def _report_datagram_send(transport: BaseTransport, arguments: Arguments) -> None:
    if len(arguments) > 1 and arguments[1] is not None:
        socket_address.report_connection(arguments[1])
    elif not socket_address.is_recording_suppressed():
        _report_transport_send(transport)


def _report_transport_send(transport: BaseTransport) -> None:
    sock = None if transport.is_closing() else transport.get_extra_info("socket")
    if sock is not None:
        socket_address.report_send(
            sock, getattr(transport.get_extra_info("ssl_object"), "server_hostname", None)
        )


def _create_uvloop_hooks(uvloop: ModuleType) -> list[Hook]:
    reports: dict[str, Callable[..., None]] = {
        "create_unix_connection": _report_unix_connection,
        "create_datagram_endpoint": _report_datagram_endpoint,
        "getnameinfo": _report_loop_getnameinfo,
        "subprocess_exec": _report_subprocess_exec,
        "subprocess_shell": _report_subprocess_shell,
    }
    return [
        patch(uvloop.Loop, "create_connection", _wrap_create_connection),
        patch(uvloop.Loop, "getaddrinfo", _wrap_getaddrinfo),
        *(
            patch(uvloop.Loop, name, partial(_wrap_async_with_report, report))
            for name, report in reports.items()
        ),
    ]


def _wrap_async_with_report(
    report: Callable[..., None], original: Callable[..., Awaitable[object]]
) -> Callable[..., object]:
    @wraps(original)
    async def report_and_await(*args: object, **kwargs: object) -> object:
        report(*args, **kwargs)
        return await original(*args, **kwargs)

    return report_and_await


def _get_host_and_port(
    host: object = None, port: object = None, *_: object, **__: object
) -> tuple[object, object]:
    return host, port


def _wrap_create_connection(
    original: Callable[..., Awaitable[tuple[BaseTransport, object]]],
) -> Callable[..., object]:
    @wraps(original)
    async def create_connection(*args: object, **kwargs: object) -> object:
        host, port = _get_host_and_port(*args[2:], **kwargs)
        if host is not None:
            socket_address.report_connection((host, port))
        transport, _ = result = await original(*args, **kwargs)
        if host is not None and not transport.is_closing():
            socket_address.register_addresses(host, list(transport.get_extra_info("peername") or ())[:1])
        return result

    return create_connection


def _wrap_getaddrinfo(original: Callable[..., Awaitable[Any]]) -> Callable[..., object]:
    @wraps(original)
    async def getaddrinfo(*args: object, **kwargs: object) -> object:
        host, port = _get_host_and_port(*args[1:], **kwargs)
        socket_address.report_lookup(host, port)
        result = await original(*args, **kwargs)
        socket_address.register_addresses(host, [entry[4][0] for entry in result])
        return result

    return getaddrinfo


def _report_unix_connection(
    loop: object, protocol_factory: object, path: object = None, *_: object, **__: object
) -> None:
    socket_address.report_connection(path)


def _report_datagram_endpoint(
    loop: object,
    protocol_factory: object,
    local_addr: object = None,
    remote_addr: object = None,
    *_: object,
    **__: object,
) -> None:
    socket_address.report_connection(remote_addr)


def _report_loop_getnameinfo(loop: object, sockaddr: object, flags: int = 0) -> None:
    _report_getnameinfo(loop, (sockaddr, flags))


def _report_subprocess_exec(
    loop: object, protocol_factory: object, program: object, *_: object, **options: object
) -> None:
    report_process(options.get("executable") or program)


def _report_subprocess_shell(*_: object, **options: object) -> None:
    report_process(options.get("executable") or SHELL)
