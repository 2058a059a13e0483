"""The package as a user meets it: its names, its types, its demo, and each way to install it."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_importing_loads_no_command_and_starts_no_thread(run_python):
    process = run_python("""
        import _thread, sys, shadowcap
        shadowcap.wrap([], resource="list").append(1)
        print(_thread._count(), {"click", "rich", "asyncio", "zstandard"} & set(sys.modules))
    """)
    assert process.stdout == "0 set()\n"


def test_a_type_checker_sees_a_port_as_its_object(tmp_path):
    (tmp_path / "use.py").write_text("""
from typing import assert_type
import shadowcap

class Client:
    @shadowcap.operation(read_only=True)
    def get(self, key: int) -> str: return ""

@shadowcap.port(resource="billing")
class Billing:
    async def charge(self, cents: int) -> bool: return True

@shadowcap.entry("job")
def job(number: int) -> float: return 1.0

assert_type(shadowcap.wrap(Client(), resource="client"), Client)
assert_type(shadowcap.unwrap(shadowcap.stand_in(Client, resource="client")).get(1), str)
assert_type(Billing(), Billing)
assert_type(job(1), float)
with shadowcap.replay("run.scap") as replay:
    shadowcap.wrap(Client()).get("one")  # type: ignore[arg-type]
assert_type(replay.fidelity.passed, bool)
""")
    command = sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "use.py"
    assert "no issues" in run_command(*command, cwd=tmp_path)


def test_the_demo_passes_one_build_and_catches_the_other():
    output = run_command(sys.executable, ROOT / "examples/shop/demo.py")
    recorded, replayed = re.findall(r"^Order\(.*", output, re.MULTILINE)
    assert recorded == replayed
    assert re.findall("fidelity: (.*)", output) == ["passed", "FAILED"]
    assert "items[1].quantity   recorded 2   now 3" in output


def test_the_readmes_first_example_runs(run_python):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert run_python(example).stdout.startswith("fidelity: passed")


USE = """
import shadowcap, pathlib
assert (pathlib.Path(shadowcap.__file__).parent / "py.typed").exists()
with shadowcap.record("run.scap"): shadowcap.wrap(len)("abc")
with shadowcap.replay("run.scap"): print(shadowcap.__file__, shadowcap.stand_in(len)("abc"))
"""


@pytest.mark.parametrize("install_method", ["wheel", "sdist", "git"])
def test_it_installs_and_works_outside_the_checkout(tmp_path, install_method):
    source, target = tmp_path / "source", tmp_path / "target"
    for name in "src", "native":
        shutil.copytree(
            ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "__py*", "*.egg-info")
        )
    for name in "pyproject.toml", "setup.py", "MANIFEST.in", "README.md":
        shutil.copy(ROOT / name, source)
    if install_method == "git":
        if shutil.which("git") is None:
            pytest.skip("needs git")
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        for arguments in ["init"], ["add", "."], [*identity, "commit", "-m", "Add all"]:
            run_command("git", *arguments, cwd=source)
        package = f"git+file://{source}"
    else:
        run_command(sys.executable, "-m", "build", "--no-isolation", f"--{install_method}", cwd=source)
        (package,) = (source / "dist").iterdir()
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", target
    run_command(*pip, package)
    shutil.rmtree(source)
    # Without the site module, the checkout's own installation is out of sight.
    environment = {"PYTHONPATH": f"{target}:{sysconfig.get_path('platlib')}"}
    output = run_command(sys.executable, "-S", "-c", USE, cwd=tmp_path, env=environment)
    assert output == f"{target}/shadowcap/__init__.py 3\n"
    assert "len" in run_command(
        sys.executable, "-S", target / "bin/shadowcap", "dump", "run.scap", cwd=tmp_path, env=environment
    )
