"""Converts cassettes and HAR files to journals by passing their interactions through a recording session."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Final

from shadowcap._session.record import record
from shadowcap._tools.importers.model import Cassette, Interaction, prefix_errors
from shadowcap._tools.importers.normalize import find_missing_fields, normalize_interaction
from shadowcap._tools.importers.readers import read_cassette
from shadowcap.adapters._http import create_interceptor

_URL_PATTERN: Final = re.compile("(?i)https?://[^/?#]")
_METHOD_PATTERN: Final = re.compile("[A-Za-z_-]{1,40}")


def import_file(
    path: str, output: str, *, only: Sequence[str] = (), ignore: Sequence[str] = (), **options: Any
) -> Cassette:
    """Import the file at `path` into the journal `output`, and return the imported interactions.

    `only` holds URL globs to select, `ignore` field paths to exclude from matching, and `options` are passed
    to `record()`.
    """
    cassette = read_cassette(path)
    with prefix_errors(path):
        cassette = _filter_by_url(cassette, only)
        exchanges = list(map(_prepare_interaction, cassette.interactions))
    recording = record(output, **options)
    recording.source = cassette.source
    recording.missing_fields = (*find_missing_fields(cassette.source, cassette.interactions), *ignore)
    with recording:
        try:
            for interaction, content in exchanges:
                _record_interaction(interaction, content)
        except BaseException:
            recording.discard()
            raise
    return cassette


def _filter_by_url(cassette: Cassette, only: Sequence[str]) -> Cassette:
    if not only:
        return cassette
    selected = [
        interaction
        for interaction in cassette.interactions
        if any(map(partial(fnmatchcase, interaction.url), only))
    ]
    if not selected:
        raise ValueError("no request's URL matches --only")
    skipped = ["other request"] * (len(cassette.interactions) - len(selected))
    return Cassette(cassette.source, selected, cassette.skipped + skipped)


def _prepare_interaction(interaction: Interaction) -> tuple[Interaction, bytes]:
    with prefix_errors(interaction.location):
        if not _URL_PATTERN.match(interaction.url):
            raise ValueError("its URL does not start with http:// or https:// and a host")
        if not _METHOD_PATTERN.fullmatch(interaction.method):
            raise ValueError(f'"{interaction.method[:20]}" is not an HTTP method')
        return normalize_interaction(interaction)


def _record_interaction(interaction: Interaction, content: bytes) -> None:
    interceptor = create_interceptor("httpx", interaction.url)
    assert interceptor is not None
    body = interceptor.send_request(interaction.request, lambda: interaction.head).body
    chunks = iter([content, b""])
    while body.read(chunks.__next__):
        pass
