"""Hooks on the sources of randomness.

Pseudorandom numbers and UUIDs are recorded, unless the run seeds the generator itself. A large shuffle or
sample is recorded as one read of indexes. Values from `os.urandom` are never recorded: they are registered
with the redactors as secrets.
"""

import _random
import posix
import random
import weakref
from _thread import _local
from binascii import b2a_base64
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from operator import length_hint
from random import Random
from struct import pack, unpack
from sys import _getframe
from types import FrameType
from typing import Any, TypeVar

from shadowcap._instrumentation.caller_filter import (
    find_application_caller,
    get_caller_name,
    get_module_name,
    seen_infrastructure_modules,
)
from shadowcap._instrumentation.native_patch import Arguments, patch_builtin, patch_code
from shadowcap._runtime.context import (
    CallContext,
    SuppressedContext,
    UnsampledContext,
    active_engines,
    current_context,
    get_context,
    suppress_recording,
)
from shadowcap._runtime.patching import Hook

T = TypeVar("T")

_SHARED_GENERATOR = vars(random)["_inst"]

# The seeding branch's id, by the generator's id, because a subclass may override equality.
# The weak reference's callback removes the entry.
_seeded_generators: dict[int, tuple[int, weakref.ref[object]]] = {}


_MIN_BATCHED_DRAWS = 32
_SEQUENCE_TYPES = (list, tuple, str, range)

# A shorter value would also match unrelated text.
_MIN_SECRET_LENGTH = 8
_MIN_SECRET_NUMBER = 10**11
_MAX_ENCODED_BYTES = 1024
_MAX_PASSWORD_LENGTH = 128
_MIN_ALPHABET_SIZE = 10
_MAX_TRACKED_VALUE_LENGTH = 128
_MAX_TRACKED_VALUES = 160  # a read of os.urandom has up to five encodings
_RANGE_ITERATOR = type(iter(range(0)))
_URLSAFE_TRANSLATION = bytes.maketrans(b"+/", b"-_")

_password_state = _local()

is_generating_secret = ContextVar("shadowcap.is_generating_secret", default=False)
"""True inside a function whose whole result is a secret, so that its random inputs are not registered."""


@cache
def create_hooks() -> list[Hook]:
    patch_generator = partial(
        patch_builtin, _random.Random, ignored=seen_infrastructure_modules, inside_ports=False
    )
    system_sources = [name for name in ("urandom", "getrandom") if hasattr(posix, name)]
    return [
        patch_generator("random", after=_intercept_random),
        patch_generator("getrandbits", after=_intercept_getrandbits),
        patch_builtin(_random.Random, "seed", after=_intercept_seed),
        *(
            patch_builtin(posix, name, after=_intercept_urandom, ignored=seen_infrastructure_modules)
            for name in system_sources
        ),
        patch_code(Random.shuffle, _intercept_shuffle),
        patch_code(Random.sample, _intercept_sampling),
        patch_code(Random.choices, _intercept_sampling),
    ]


def _intercept_random(generator: object, _: Arguments, live_value: float) -> object:
    return (
        live_value if _is_reproducible(generator) else _read_random_value("random", _getframe(1), live_value)
    )


def _intercept_getrandbits(generator: object, arguments: Arguments, live_value: int) -> object:
    if _is_reproducible(generator):
        return live_value
    return _read_random_value(f"getrandbits({arguments[0].__index__()})", _getframe(1), live_value)


def _intercept_urandom(_: object, __: Arguments, live_value: bytes) -> bytes:
    frame = _getframe(1)
    if get_module_name(frame) != "uuid":
        _register_generated_secret(live_value, frame)
    elif frame.f_code.co_name == "uuid4":
        # It is recorded as text, so that retroactive redaction finds a UUID that is later used as a secret.
        text = str(frame.f_globals["UUID"](bytes=live_value, version=4))
        replayed = _read_random_value("uuid4", frame, text)
        return live_value if replayed is text else bytes.fromhex(replayed.replace("-", ""))
    return live_value


def _read_random_value(source: str, frame: FrameType, live_value: T) -> T:
    reader = find_application_caller(frame)
    if reader is None:
        return live_value
    context, caller = reader
    value: T = context.engine.read_source(context, source, caller, lambda: live_value)
    return value


def _intercept_shuffle(shuffle: Callable[..., None], /, *args: Any, **kwargs: object) -> None:
    is_plain = len(args) == 2 and not kwargs and type(args[1]) is list
    reader = _find_batch_reader(args[0], len(args[1])) if is_plain else None
    if reader is None:
        return shuffle(*args, **kwargs)
    generator, items = args
    live_indexes = list(range(len(items)))
    with suppress_recording(None):
        shuffle(generator, live_indexes)
    items[:] = [
        items[index] for index in _read_indexes(*reader, generator, f"shuffle({len(items)})", live_indexes)
    ]


def _intercept_sampling(sample: Callable[..., list[Any]], /, *args: Any, **kwargs: object) -> list[object]:
    count = _get_unweighted_count(sample.__name__, args, kwargs)
    reader = (
        _find_batch_reader(args[0], count) if count and type(args[1]) in _SEQUENCE_TYPES and args[1] else None
    )
    if reader is None:
        return sample(*args, **kwargs)
    generator, items = args[:2]
    with suppress_recording(None):
        live_indexes = sample(generator, range(len(items)), k=count)
    return [
        items[index]
        for index in _read_indexes(
            *reader, generator, f"{sample.__name__}({len(items)}, {count})", live_indexes
        )
    ]


def _get_unweighted_count(function: str, args: Arguments, kwargs: dict[str, object]) -> int:
    """Return how many items a call picks, or 0 if it has weights, which must still apply on replay."""
    if function == "sample" and len(args) == 3 and not kwargs:
        count = args[2]
    else:
        count = kwargs.get("k") if len(args) == 2 and len(kwargs) == 1 else 0
    return count if type(count) is int else 0


def _find_batch_reader(generator: object, draw_count: int) -> tuple[CallContext, str] | None:
    return (
        find_application_caller(_getframe())
        if draw_count >= _MIN_BATCHED_DRAWS and type(generator) is Random
        else None
    )


def _read_indexes(
    context: CallContext, caller: str, generator: Random, source: str, live_indexes: list[int]
) -> Sequence[int]:
    if _is_reproducible(generator):
        return live_indexes
    struct_format = f"<{len(live_indexes)}q"
    return unpack(
        struct_format,
        context.engine.read_source(context, source, caller, lambda: pack(struct_format, *live_indexes)),
    )


def _intercept_seed(generator: object, arguments: Arguments, result: None) -> None:
    key = id(generator)
    _seeded_generators.pop(key, None)
    is_explicit = isinstance(generator, Random) and arguments and type(arguments[0]) is int
    reader = find_application_caller(_getframe(1)) if is_explicit else None
    if reader and (generator is not _SHARED_GENERATOR or reader[0].engine.keeps_seeds):
        _seeded_generators[key] = (
            reader[0].branch.id,
            weakref.ref(generator, lambda _: _seeded_generators.pop(key, None)),
        )


def _is_reproducible(generator: object) -> bool:
    """Return whether only the branch that seeded `generator` has used it, so that it needs no recording."""
    entry = _seeded_generators.get(id(generator))
    if entry is None:
        return False
    context = get_context()
    if context is not None and (context.branch.id == entry[0] or context.engine.keeps_seeds):
        return True
    _seeded_generators.pop(id(generator), None)
    return False


def _register_generated_secret(raw: bytes, frame: FrameType) -> None:
    """Register the encodings of `raw` as secrets. `frame` is the caller of `os.urandom`."""
    if is_generating_secret.get():
        return
    context = current_context.get()
    if (
        not active_engines
        or (type(context) is UnsampledContext and context.declined_rules)
        or get_caller_name(frame) is None
    ):
        return
    encodings = _get_encodings(raw, frame)
    if isinstance(context, CallContext):
        new_values = [encoded for encoded in encodings if len(encoded) <= _MAX_TRACKED_VALUE_LENGTH]
        tracked_values = [*(context.run.generated_values or ()), *new_values]
        context.run.generated_values = tracked_values[-_MAX_TRACKED_VALUES:]
    encodings = [encoded for encoded in encodings if len(encoded) >= _MIN_SECRET_LENGTH]
    for engine in tuple(active_engines):
        # A port does not run on replay, so what it generates reaches the application as a result does.
        is_in_port = isinstance(context, SuppressedContext) and context.owner is engine
        for encoded in encodings:
            engine.redactor.register_secret(encoded, received=is_in_port)


def _get_encodings(raw: bytes, frame: FrameType) -> list[bytes]:
    """Return the encodings of `raw` that the calling functions may produce."""
    frames = _get_library_frames(frame)
    if "token_hex" in frames:
        return [raw.hex().encode()]
    if "token_urlsafe" in frames:
        return [_encode_base64(raw).translate(_URLSAFE_TRANSLATION)]
    if "getrandbits" in frames:
        return _get_number_encodings(
            int.from_bytes(raw) >> (-frames["getrandbits"].f_locals["k"] % 8), frames
        )
    if "random" in frames:
        return []
    if len(raw) > _MAX_ENCODED_BYTES:
        return [raw]
    return [
        raw,
        raw.hex().encode(),
        raw.hex().upper().encode(),
        _encode_base64(raw),
        _encode_base64(raw).translate(_URLSAFE_TRANSLATION),
    ]


def _encode_base64(raw: bytes) -> bytes:
    return b2a_base64(raw).rstrip(b"=\n")


def _get_library_frames(frame: FrameType | None) -> dict[str, FrameType]:
    frames = {}
    while frame is not None and get_module_name(frame) in ("random", "secrets"):
        frames[frame.f_code.co_name] = frame
        frame = frame.f_back
    return frames


def _get_number_encodings(number: int, frames: dict[str, FrameType]) -> list[bytes]:
    if "choice" in frames:
        return _track_password_character(number, frames["choice"])
    if "randrange" in frames:
        bounds = frames["randrange"].f_locals
        if bounds["stop"] is not None:
            number = bounds["istart"] + bounds["istep"] * number
    elif "randint" in frames:  # from Python 3.14 it does not call randrange
        number += frames["randint"].f_locals["a"]
    if not _MIN_SECRET_NUMBER <= number < 256**_MAX_ENCODED_BYTES:
        return []
    return [b"%d" % number, b"%x" % number]


def _track_password_character(index: int, choice_frame: FrameType) -> list[bytes]:
    """Track `"".join(secrets.choice(alphabet) for ...)`, and return the password at its last character."""
    alphabet, caller_frame = choice_frame.f_locals["seq"], choice_frame.f_back
    if type(alphabet) is not str or len(alphabet) < _MIN_ALPHABET_SIZE or index >= len(alphabet):
        return []
    if caller_frame is None or caller_frame.f_code.co_varnames[:1] != (".0",):
        return []
    iterator = caller_frame.f_locals.get(".0")  # of the comprehension; it identifies the password
    if type(iterator) is not _RANGE_ITERATOR:
        return []
    prefix = _password_state.text if getattr(_password_state, "iterator", None) is iterator else ""
    _password_state.iterator = iterator
    _password_state.text = (prefix + alphabet[index])[:_MAX_PASSWORD_LENGTH]
    return [] if length_hint(iterator) else [_password_state.text.encode(errors="surrogatepass")]
