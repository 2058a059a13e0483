"""Journal file names for tests. The pytest plugin imports this at start-up, so it must stay lightweight."""

import re
from hashlib import sha256
from pathlib import Path
from typing import Final

from shadowcap._errors import JournalError

_MAX_NAME_LENGTH: Final = 80


def make_safe_filename(text: str, digest_salt: str = "") -> str:
    """Return a file name that is unique to `text`, even on a case-insensitive file system.

    `digest_salt` makes names distinct without appearing in them.
    """
    if not digest_salt and len(text) <= _MAX_NAME_LENGTH and re.fullmatch("[a-z0-9_]+", text):
        return text
    readable = re.sub("[^A-Za-z0-9_]+", "-", text)[:_MAX_NAME_LENGTH].strip("-") or "_"
    digest = sha256(f"{text}\0{digest_salt}".encode(errors="surrogatepass")).hexdigest()
    return f"{readable}-{digest[:10]}"


def get_journal_path_for_cassette(path: str) -> str:
    """Map cassettes/MODULE/CLASS.TEST[ID].yaml, as pytest-recording and cassetter name it, to a journal."""
    cassette = Path(path)
    if cassette.parent.parent.name != "cassettes":
        raise JournalError(f"{path} is not in cassettes/MODULE/, so --pytest cannot determine its test")
    names, bracket, parameters = cassette.stem.partition("[")
    test = names.replace(".", "::") + bracket + parameters
    return str(
        cassette.parents[2]
        / "journals"
        / make_safe_filename(cassette.parent.name)
        / f"{make_safe_filename(test)}.scap"
    )
