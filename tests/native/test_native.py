import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import shadowcap

ROOT = Path(__file__).parents[2]
SCRIPT = Path(__file__).with_name("properties.py")
SCRIPT_GLOBALS = runpy.run_path(str(SCRIPT))
COMPILER = os.environ.get("CC", "cc")


@pytest.mark.parametrize("seed", SCRIPT_GLOBALS["SEEDS"])
@pytest.mark.parametrize("check", SCRIPT_GLOBALS["PROPERTIES"])
def test_property(check, seed):
    check(seed)


@pytest.fixture
def sanitizer_runtime():
    runtime = subprocess.check_output([COMPILER, "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{COMPILER} has no AddressSanitizer")
    return runtime


def build_with_sanitizers(directory):
    package = shutil.copytree(
        Path(shadowcap.__file__).parent, directory / "shadowcap", ignore=shutil.ignore_patterns("*.so")
    )
    binding, library = directory / "binding.c", package / "_native.so"
    emit = f"import runpy; runpy.run_path('native/build.py')['ffi'].emit_c_code({str(binding)!r})"
    subprocess.run([sys.executable, "-c", emit], cwd=ROOT, check=True, capture_output=True)
    options = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g", "-shared", "-fPIC"]
    includes = ["-D_CFFI_NO_LIMITED_API", f"-I{ROOT / 'native'}", f"-I{sysconfig.get_path('include')}"]
    subprocess.run(
        [COMPILER, *options, *includes, binding, *ROOT.glob("native/*.c"), "-o", library], check=True
    )
    return library


def test_the_properties_hold_under_asan_and_ubsan(tmp_path, sanitizer_runtime):
    library = build_with_sanitizers(tmp_path)
    environment = os.environ | {
        "LD_PRELOAD": sanitizer_runtime,
        "ASAN_OPTIONS": "detect_leaks=0",  # the interpreter does not free everything at exit
        "PYTHONMALLOC": "malloc",
        "PYTHONPATH": str(tmp_path),
    }
    process = subprocess.run([sys.executable, SCRIPT], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stdout.strip()) == (0, str(library)), process.stderr
