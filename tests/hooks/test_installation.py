"""A hook that cannot be installed fails neither an import nor a session, and hooks outlast other wrappers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from types import ModuleType
from unittest import mock

import pytest
import wrapt

import shadowcap
from shadowcap._instrumentation.native_patch import patch_code
from shadowcap._runtime.patching import patch

get_length = shadowcap.wrap(len, resource="lengths", name="get_length")

BROKEN_LIBRARIES = """
    import importlib, logging, pathlib, sys, warnings, shadowcap
    from shadowcap._instrumentation import import_hook

    warnings.simplefilter("error")
    logging.basicConfig(format="%(name)s %(levelname)s %(message)r")
    watched, register = set(), import_hook._ImportHook._activate_hooks
    import_hook._ImportHook._activate_hooks = lambda hook: (watched.add(hook.name), register(hook))
    imported = set()
    with getattr(shadowcap, sys.argv[1])("journal"):
        while pending := sorted(watched - imported):
            for name in pending:
                imported.add(name)
                if name.partition(".")[0] in sys.stdlib_module_names or name in sys.modules:
                    continue
                directory = pathlib.Path("empty", *name.split("."))
                directory.mkdir(parents=True, exist_ok=True)
                for package in directory, *directory.parents[:-2]:
                    (package / "__init__.py").write_text(f"__version__ = {sys.argv[2]!r}")
                sys.path.insert(0, "empty")
                importlib.invalidate_caches()
                print(importlib.import_module(name).__name__)
"""


@pytest.mark.parametrize("version", ["0.1", "3.3", "99.0", "not a version"])
@pytest.mark.parametrize("mode", ["capture", "record"])
def test_a_library_that_lacks_every_hooked_name_is_imported_with_one_warning(run_python, mode, version):
    process = run_python(BROKEN_LIBRARIES, mode, version)
    imported_packages = {name.partition(".")[0] for name in process.stdout.split()}
    warnings = process.stderr.splitlines()
    assert {"anyio", "django", "psycopg", "redis", "uvloop"} <= imported_packages
    assert all(line.startswith("shadowcap WARNING") for line in warnings)
    for package in "anyio", "django", "redis", "uvloop":
        (warning,) = [line for line in warnings if package in line]
        assert version.split()[0] in warning
    assert len(warnings) <= len(imported_packages)


WITHOUT_WAIT = """
    import asyncio, sys, shadowcap

    if sys.argv[1] == "absent":
        del asyncio.tasks._wait
    options = {"overwrite": True} if sys.argv[2] == "record" else {}
    with getattr(shadowcap, sys.argv[2])("run.scap", **options) as session:
        shadowcap.entry("job")(lambda: None)()
    print([receipt.name for receipt in session.receipts if receipt.state == "skipped"])
    if sys.argv[2] == "replay":
        print(session.fidelity.coverage.status, session.fidelity.isolation.status)
"""


def test_a_skipped_hook_is_logged_recorded_in_the_journal_and_never_exact(run_python):
    recording = run_python(WITHOUT_WAIT, "absent", "record")
    assert recording.stdout == "['asyncio.tasks._wait']\n"
    assert recording.stderr.count("the hook on asyncio.tasks._wait could not be installed") == 1
    assert run_python(WITHOUT_WAIT, "present", "replay").stdout == "[]\nqualified exact\n"
    run_python(WITHOUT_WAIT, "present", "record")
    assert run_python(WITHOUT_WAIT, "present", "replay").stdout == "[]\nexact exact\n"
    assert run_python(WITHOUT_WAIT, "absent", "replay").stdout.endswith("exact qualified\n")


def create_library():
    library = ModuleType("library")
    source = "class Base:\n def get(self): return 'base'\nclass Client(Base): pass\ndef get(): return 'base'"
    exec(source, vars(library))
    return library


def add_suffix(suffix):
    return lambda original: wraps(original)(lambda *args: f"{original(*args)} {suffix}")


def test_a_hook_that_a_mock_removed_is_installed_again():
    library = create_library()
    hook = patch(library, "get", add_suffix("hooked"))
    with mock.patch.object(library, "get", lambda: "mocked"):
        receipt = hook.acquire()
        assert library.get() == "mocked hooked"
    receipt.release()
    assert (library.get(), receipt.state) == ("base", "removed")
    hook.acquire()
    assert library.get() == "base hooked"


def test_a_hook_beneath_a_later_wrapper_is_not_installed_twice():
    library = create_library()
    hook = patch(library, "get", add_suffix("hooked"))
    receipt = hook.acquire()
    library.get = add_suffix("wrapped")(library.get)
    receipt.release()
    hook.acquire()
    assert (library.get(), receipt.state) == ("base hooked wrapped", "inert")


def test_a_hook_on_a_subclass_calls_a_later_wrapper_of_the_base_class():
    library = create_library()
    patch(library.Client, "get", add_suffix("hooked")).acquire()
    library.Base.get = add_suffix("wrapped")(library.Base.get)
    assert library.Client().get() == "base wrapped hooked"


def wrap_without_metadata(original):
    return lambda: f"{original()} wrapped"


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (add_suffix("wrapped"), "base hooked wrapped"),
        (wrapt.function_wrapper(lambda wrapped, *_: f"{wrapped()} wrapped"), "base hooked wrapped"),
        (wrap_without_metadata, "base wrapped hooked"),
    ],
)
def test_a_function_can_be_patched_through_another_librarys_wrapper(wrap, expected):
    function = wrap(create_library().get)
    receipt = patch_code(function, lambda original: f"{original()} hooked").acquire()
    assert function() == expected
    receipt.release()
    assert function() == "base wrapped"


def test_a_thread_whose_run_was_assigned_belongs_to_its_run_and_keeps_the_attribute(tmp_path):
    @shadowcap.entry("job")
    def run_job():
        thread = threading.Thread()
        thread.run = assigned = lambda: get_length("tea")
        thread.start()
        thread.join()
        return thread.run is assigned

    with shadowcap.capture(tmp_path):
        assert run_job()
    (run,) = shadowcap.open_journal(tmp_path).runs()
    assert [call.result for call in run.calls()] == [3]


def test_a_thread_that_fails_to_start_is_left_unchanged(path):
    thread = threading.Thread()
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError, autospec=True):
        with shadowcap.record(path), pytest.raises(RuntimeError):
            thread.start()
    assert "run" not in vars(thread)


def test_an_earlier_wrapper_of_submit_sees_the_callers_function(path):
    submit, seen = ThreadPoolExecutor.submit, []

    def submit_and_record(executor, function, *args):
        seen.append(function)
        return submit(executor, function, *args)

    def count_letters(text):
        return get_length(text)

    with mock.patch.object(ThreadPoolExecutor, "submit", submit_and_record):
        with shadowcap.record(path), ThreadPoolExecutor() as executor:
            assert executor.submit(count_letters, "tea").result() == 3
    assert seen == [count_letters]
    assert [call.branch for call in shadowcap.open_journal(path).calls()] == ["main/count_letters#0"]
