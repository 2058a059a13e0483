"""Describes the `shadowcap._native` extension to cffi."""

import re
from pathlib import Path

from cffi import FFI

HEADERS = sorted(Path("native").glob("*.h"))
SOURCES = sorted(Path("native").glob("*.c"))

# Releasing the GIL around a 100 ns call costs a whole switch interval beside a busy thread.
KEEP_GIL_MACROS = """
#undef Py_BEGIN_ALLOW_THREADS
#undef Py_END_ALLOW_THREADS
#define Py_BEGIN_ALLOW_THREADS {
#define Py_END_ALLOW_THREADS }
"""

ffi = FFI()
for header in HEADERS:
    # Only the declarations between these two comments are visible from Python.
    for exported in re.findall(r"/\* begin cffi \*/(.*?)/\* end cffi \*/", header.read_text(), re.DOTALL):
        ffi.cdef(exported)

ffi.set_source(
    "shadowcap._native",
    KEEP_GIL_MACROS + "".join(f'#include "{header.name}"\n' for header in HEADERS),
    sources=[str(source) for source in SOURCES],
    depends=[str(header) for header in HEADERS],
    include_dirs=["native"],
    extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra"],
    define_macros=[("_CFFI_NO_LIMITED_API", None)],
    py_limited_api=False,
)
