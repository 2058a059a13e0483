"""CPython implementation details: type flags, and the state of the GIL."""

import sys
from typing import Final

# Bits of `type.__flags__`, named as the Py_TPFLAGS_ constants.
TPFLAGS_DISALLOW_INSTANTIATION: Final = 1 << 7
TPFLAGS_IMMUTABLETYPE: Final = 1 << 8
TPFLAGS_HEAPTYPE: Final = 1 << 9
TPFLAGS_BASETYPE: Final = 1 << 10

# The ring buffer, the secret prefilter and the engines' state have no lock other than the GIL.
GIL_REQUIRED_MESSAGE: Final = (
    "shadowcap requires the GIL, but it is disabled; run Python without PYTHON_GIL=0 and -X gil=0"
)


def is_gil_disabled() -> bool:
    """Importing `shadowcap._native` enables the GIL on a free-threaded build, unless it is forced off."""
    return sys.version_info >= (3, 13) and not sys._is_gil_enabled()  # type: ignore[attr-defined,unused-ignore]
