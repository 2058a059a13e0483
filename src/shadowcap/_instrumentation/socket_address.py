"""Names and reports the peer of a socket, and distinguishes client sockets from accepted ones."""

import _socket
import os
from typing import Any, TypeVar

from shadowcap._foreign_guards import real_os
from shadowcap._interrupts import reraise_interrupt
from shadowcap._native import lib
from shadowcap._runtime.context import (
    active_engines,
    current_context,
    get_context,
    is_suppressed,
    report_unrecorded_io,
)

K = TypeVar("K")
V = TypeVar("V")

_MAX_CACHE_ENTRIES = 4096
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")

_host_names: dict[str, tuple[str, ...]] = {}  # by the address that they resolved to
_accepted_connections: dict[tuple[int, object], bool] = {}  # by local port and peer
_listener_descriptors: dict[int, int] = {}  # by port, as of the last scan


def is_recording_suppressed() -> bool:
    """Whether the caller is inside a port or a bypass."""
    return is_suppressed(current_context.get())


def report_connection(address: object, server_hostname: str | None = None) -> None:
    if isinstance(address, str | bytes | os.PathLike):
        report_unrecorded_io("connection", os.fsdecode(address).replace("\0", "@"))
    elif isinstance(address, tuple) and len(address) >= 2:
        host = _decode_text(address[0])
        resolved_names = _host_names.get(host, ())
        names = (
            (server_hostname, host, *_LOOPBACK_HOSTS, *resolved_names)
            if host in _LOOPBACK_HOSTS
            else (server_hostname, *resolved_names, host)
        )
        report_unrecorded_io(
            "connection",
            choose_target([_format_target(name, address[1]) for name in names if name is not None]),
        )


def report_send(sock: Any, server_hostname: str | None = None) -> None:
    """Report a send on `sock` as a connection to its peer, unless this process accepted it."""
    try:
        peer = sock.getpeername()
        is_client = not was_accepted(sock.getsockname()[1], peer[:2]) if type(peer) is tuple else bool(peer)
    except OSError as error:  # not connected, so the send will fail by itself
        reraise_interrupt(error)
        return
    if is_client:
        report_connection(peer, server_hostname)


def report_lookup(host: object, port: object = None) -> None:
    if isinstance(host, str | bytes) and not _is_local(name := _decode_text(host)) and not _is_numeric(name):
        report_unrecorded_io("lookup", _format_target(name, port))


def report_reverse_lookup(host: object) -> None:
    if isinstance(host, str | bytes) and not _is_local(name := _decode_text(host)):
        report_unrecorded_io("lookup", name)


def register_addresses(host: object, addresses: list[str]) -> None:
    """Record that `host` resolves to `addresses`, so that allowing the name also allows them."""
    name = _decode_text(host) if isinstance(host, str | bytes) else ""
    for address in addresses if name and not _is_numeric(name) else ():
        others = [other for other in _host_names.get(address, ()) if other != name]
        _cache_value(_host_names, address, (name, *others[:7]))


def register_accepted_connection(port: int, peer: tuple[object, ...]) -> None:
    _cache_value(_accepted_connections, (port, peer[:2]), True)


def is_own_server(host: str, port: int) -> bool:
    """Return whether this process listens on `host` and `port`."""
    return _is_local(host) and _is_listening(port)


def was_accepted(port: int, peer: object) -> bool:
    is_accepted = _accepted_connections.get((port, peer))
    if is_accepted is None:
        is_accepted = _is_listening(port)
        _cache_value(_accepted_connections, (port, peer), is_accepted)
    return is_accepted


def _is_listening(port: int) -> bool:
    if lib.sc_get_listening_port(_listener_descriptors.get(port, -1)) != port:
        try:
            _listener_descriptors.update(
                (lib.sc_get_listening_port(fd), fd) for fd in map(int, real_os.listdir("/dev/fd"))
            )
        except OSError as error:  # out of descriptors, or a sandbox without /dev/fd
            reraise_interrupt(error)
    return bool(lib.sc_get_listening_port(_listener_descriptors.get(port, -1)) == port)


def _cache_value(cache: dict[K, V], key: K, value: V) -> None:
    if len(cache) >= _MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value


def choose_target(targets: list[str]) -> str:
    """Return the first of several names for one target that the session allows, or else the first."""
    context = get_context()
    engines = [context.engine] if context else tuple(active_engines)
    return next(
        (target for target in targets if all(engine.is_allow_listed(target) for engine in engines)),
        targets[0],
    )


def _format_target(host: str, port: object) -> str:
    host = f"[{host}]" if ":" in host else host
    return f"{host}:{_decode_text(port)}" if port else host


def _decode_text(value: object) -> str:
    return value.decode("ascii", "replace") if isinstance(value, bytes) else str(value)


def _is_local(host: str) -> bool:
    """Return whether `host` names this machine. Servers and mail headers look up its host name."""
    return host.lower() in ("", "0.0.0.0", "::", *_LOOPBACK_HOSTS, _socket.gethostname().lower())


def _is_numeric(host: str) -> bool:
    try:
        _socket.inet_pton(_socket.AF_INET6 if ":" in host else _socket.AF_INET, host.partition("%")[0])
    except (OSError, ValueError) as error:
        reraise_interrupt(error)
        return False
    return True
