"""The parts of a call other than its arguments: the operation, and the target that it is called on."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Final, NamedTuple

from shadowcap._codec.encoder import encode
from shadowcap._codec.field_paths import FieldPaths
from shadowcap._codec.secret_names import is_secret_name
from shadowcap._journal.format.events import OperationInfo

NO_LIVE_OBJECT: Final = object()
# Like header methods, these take a name as their first argument, and get or set the value under it.
_ITEM_ACCESS_METHODS: Final = frozenset({"__getitem__", "__setitem__", "setdefault"})
_SECRET_CONSUMER_WORDS: Final = frozenset(
    {"by", "for", "from", "with", "check", "decode", "validate", "verify"}
)


class Operation:
    """One method or attribute of one resource, with everything that can be computed before a call.

    Attributes:
        packed_info: The packed `OperationInfo` that identifies the operation in events.
        style: "call" for a method; "get", "set" or "delete" for an attribute access.
        keys_as_passed: False if the call's key omits argument content, as for `readinto` and `__exit__`.
        takes_item_name: Whether the first argument names the value that the call gets or sets.
        secret: The declared secret paths. The result is matched as `{"return": value}`.
        handle_secret_paths: The same paths, as they apply to reads through a handle that the call returns.
        returns_secret: Whether the name implies a secret result: `get_token`, but not `get_user_by_token`.
        has_no_declared_secret: Whether the prefilter alone can decide that a call contains no secret.
            The engines take their fast paths only if it is True.
    """

    __slots__ = (
        "allows_callbacks",
        "defaults",
        "flags",
        "handle_secret_paths",
        "has_no_declared_secret",
        "has_secret_result",
        "ignore",
        "is_async",
        "keys_as_passed",
        "name",
        "packed_info",
        "positional_names",
        "resource",
        "returns_handle",
        "returns_secret",
        "secret",
        "style",
        "takes_item_name",
        "varargs_name",
    )

    may_return_coroutine = True  # even if `is_async` is False
    is_optional = False  # True for a shared call that returns None on replay if it was not recorded

    def __init__(
        self,
        operation_info: OperationInfo,
        parameters: tuple[str, ...] = (),
        *,
        flags: int = 0,
        ignore: Iterable[str] = (),
        secret: Iterable[str] = (),
        callbacks: bool = False,
        returns_handle: bool = False,
        is_async: bool = False,
    ) -> None:
        self.packed_info = operation_info.pack()
        self.resource = operation_info.resource
        self.name = operation_info.operation
        self.style = operation_info.style
        self.defaults = dict(operation_info.defaults)
        self.positional_names = tuple(name for name in parameters if not name.startswith("*"))
        self.varargs_name = next((name[1:] for name in parameters if name.startswith("*")), "args")
        self.keys_as_passed = not self.name.endswith(("into", "into1", "exit__"))
        self.takes_item_name = self.name in _ITEM_ACCESS_METHODS or "header" in self.name.lower()
        self.flags = flags
        self.ignore = tuple(ignore)
        self.allows_callbacks = callbacks
        self.returns_handle = returns_handle
        self.is_async = is_async
        secret = tuple(secret)
        self.secret = FieldPaths(secret) if secret else None
        self.has_secret_result = any(path.startswith(("return", "**")) for path in secret)
        self.handle_secret_paths = tuple(
            path.replace("return[*]", "return", 1)
            for path in secret
            if path == "return" or path.startswith(("return[*]", "**"))
        )
        self.returns_secret = is_secret_name(self.name) and _SECRET_CONSUMER_WORDS.isdisjoint(
            self.name.lower().split("_")
        )
        self.has_no_declared_secret = not (secret or self.returns_secret)

    def __str__(self) -> str:
        return f"{self.resource}.{self.name}"

    def format_ignore_hint(self, paths: str) -> str:
        """Return the code that a user writes to ignore the argument `paths`."""
        return f"@operation(ignore={paths})"

    def format_outcome_ignore_hint(self, paths: str) -> str:
        """Return the code that a user writes to ignore `paths` in an entry point's outcome."""
        return f"@entry(ignore={paths})"

    def normalize_outcome(self, outcome: object) -> Any:
        """Return the form in which an entry point's outcomes are compared."""
        return outcome

    def bind_arguments(self, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, Any]:
        """Return the passed arguments by parameter name. Defaults are not added."""
        names = self.positional_names
        if len(args) == 1 and names:
            arguments = {names[0]: args[0]}
        elif not args:
            return kwargs
        else:
            arguments = dict(zip(names, args))  # noqa: B905 - the keyword costs a tenth of a call
            if len(args) > len(names):
                arguments[self.varargs_name] = list(args[len(names) :])
        if kwargs:
            for name, value in kwargs.items():
                arguments["**" + name if name in arguments else name] = value
        return arguments


class SerializedValue:
    """A packed payload that an adapter passes as a call's only argument, or returns as its result.

    `pack` is called immediately or, if `is_deferred`, after the live call.
    """

    __slots__ = ("pack", "packed")

    def __init__(self, pack: Callable[[], bytes], is_deferred: bool) -> None:
        self.pack = pack
        self.packed: Any = self if is_deferred else pack()

    @classmethod
    def from_bytes(cls, packed: bytes) -> "SerializedValue":
        instance = object.__new__(cls)
        instance.packed = packed
        return instance


class CallTarget:
    """The object that a call is made on: a port, an instance of a port class, a handle or an endpoint.

    Attributes:
        live_object: The wrapped object, or NO_LIVE_OBJECT for a stand-in or a replayed handle.
        key: The target field of its events, in the session whose engine is `owner`.
        owner: None if `key` is valid in every session. Any other engine computes its own key.
        constructor_arguments: The packed constructor arguments of an instance of a port class.
        root: The port that a handle came from.
        is_reading: Whether it is a stream that has been started and has not ended.
        proxy_ref: A weak reference to its proxy.
    """

    __slots__ = (
        "__weakref__",
        "constructor_arguments",
        "is_reading",
        "key",
        "live_object",
        "owner",
        "proxy_ref",
        "root",
    )

    def __init__(self) -> None:
        self.live_object: Any = NO_LIVE_OBJECT
        self.key = b""
        self.owner: object = None
        self.constructor_arguments: bytes | None = None
        self.root: CallTarget | None = None
        self.is_reading = False
        self.proxy_ref: Callable[[], Any] | None = None

    def get_proxy(self) -> Any:
        """Return the object that the application holds instead of `live_object`."""
        return self.live_object

    def wrap_result(self, result: object) -> Any:
        """Return `result`, or the proxy if `result` is `live_object`."""
        return self.get_proxy() if result is self.live_object else result


def match_resource(resource: str, patterns: Iterable[str]) -> bool:
    """Return whether `resource` matches one of the `inner_calls` or `substitute` glob `patterns`.

    A name also matches itself if it contains glob characters, as "queue[eu]" does.
    """
    return any(resource == pattern or fnmatchcase(resource, pattern) for pattern in patterns)


# The key in a call's target field that holds its endpoint. See docs/endpoints.md.
ENDPOINT_KEY: Final = "@endpoint"  # not an identifier, so no port's constructor parameter has this name
SERVER_FIELD: Final = "server"  # the endpoint's field path in `ignore` rules, `diff` and `dump --stable`
ENDPOINT_MASK: Final = "***"


class EndpointId(NamedTuple):
    """An address and a role, with secrets masked. `role` is empty for a client that names none."""

    address: str
    role: str = ""

    def __str__(self) -> str:
        return f"{self.role}@{self.address}" if self.role else self.address or "(no address)"


class EndpointTarget(CallTarget):
    """One endpoint of one resource, with the client's `settings`, in one session.

    An endpoint with `is_exclusive=False` need not bind one-to-one if its address is not in the journal.
    """

    __slots__ = ("endpoint", "is_exclusive", "resource", "settings_key")

    def __init__(
        self, resource: str, endpoint: EndpointId, settings: Mapping[str, object], is_exclusive: bool
    ) -> None:
        super().__init__()
        self.resource = resource
        self.endpoint = endpoint
        self.is_exclusive = is_exclusive
        self.settings_key = encode(dict(settings))[0] if settings else b""
        self.key = encode({**settings, ENDPOINT_KEY: list(endpoint)})[0]


def split_endpoint(target_field: object) -> tuple[EndpointId | None, Any]:
    """Split a decoded target field into its endpoint and the remaining settings. Either may be None."""
    match target_field:
        case {"@endpoint": [str(address), str(role)], **settings}:
            return EndpointId(address, role), settings or None
    return None, target_field
