"""Imports candidate workflows under a replay, so that their modules make no live calls."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any, Final

from shadowcap._errors import ReplayError
from shadowcap._journal.reader import Journal, open_journal
from shadowcap._redaction.message_masking import mask_secrets
from shadowcap._runtime.context import suppress_recording
from shadowcap._session.record import record
from shadowcap._tools.application.loader import Application
from shadowcap._tools.application.results import summarize_cause
from shadowcap.definitions.stores.base import DefinitionError

_REPLAY_HINT: Final = "; live calls are blocked, so replay it with --start-up CAPTURE, or --allow its target"


@contextmanager
def load_candidates(names: Sequence[str], start_up: str | None, allow: Sequence[str]) -> Iterator[list[Any]]:
    """Yield the objects that the "module:name" strings in `names` refer to, flattening lists.

    Only the imports are replayed. The body of the `with` block is live, so that it can read a store.
    """
    journal = _create_empty_journal() if start_up is None else open_journal(start_up)
    last_run_ids = [run.id for run in journal.runs()][-1:]
    with ExitStack() as stack:
        for module in dict.fromkeys(name.partition(":")[0] for name in names):
            application = Application(module, ".", journal, next(iter(last_run_ids), None), allow=allow)
            with _translate_import_errors(module):
                application.start()
            stack.callback(application.close)
        with suppress_recording(None):
            objects = map(import_object, names)
            yield [
                candidate
                for value in objects
                for candidate in (value if isinstance(value, list | tuple) else [value])
            ]


def import_object(name: str) -> Any:
    with _translate_import_errors(name):
        return resolve_name(name)


@contextmanager
def _translate_import_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # importing runs arbitrary application code
        hint = _REPLAY_HINT * isinstance(error, ReplayError)
        raise DefinitionError(mask_secrets(f"cannot load {name}: {summarize_cause(error)}{hint}")) from None


def _create_empty_journal() -> Journal:
    with TemporaryDirectory() as directory:
        with suppress_recording(None), record(f"{directory}/nothing.scap"):
            pass
        return open_journal(f"{directory}/nothing.scap")
