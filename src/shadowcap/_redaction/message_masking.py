"""Masks secrets in shadowcap's own messages, outside any session. The redactor is imported on first use."""

import os
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from shadowcap._redaction.redactor import Redactor

# The last snapshot of the environment, and a redactor that has registered its secrets.
_cached_redactor: Final[list[tuple[object, "Redactor | None"]]] = [(None, None)]


def mask_secrets(text: str) -> str:
    """Return `text` with named secrets, URL passwords and the environment's secrets replaced by `***`."""
    # Reading os.environ through its public interface would cost far more than the search.
    environment = getattr(os.environ, "_data", os.environ)
    cached_environment, redactor = _cached_redactor[0]
    if redactor is None or cached_environment != environment:
        from shadowcap._redaction.redactor import Redactor

        _, redactor = _cached_redactor[0] = dict(environment), Redactor()
    return redactor.mask_secrets(text)
