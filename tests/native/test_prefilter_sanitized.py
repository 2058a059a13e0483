"""The secret prefilter stays inside its buffers on any input."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "native"


def test_the_prefilter_is_clean_under_the_sanitizers(tmp_path):
    program = tmp_path / "prefilter_stress"
    flags = ["-std=gnu11", "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = [HERE / "prefilter_stress.c", NATIVE / "secret_prefilter.c"]
    subprocess.run(["cc", *flags, f"-I{NATIVE}", *sources, "-o", program], check=True)
    # Leak detection needs ptrace, which containers often refuse.
    result = subprocess.run([program], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert (result.returncode, result.stderr) == (0, "")
