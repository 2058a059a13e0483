"""The replay of a captured run changes no real file. Other sessions change files, and list them."""

import ctypes
import gzip
import importlib
import io
import logging
import logging.handlers
import os
import shutil
import sqlite3
import sys
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from contextvars import Context
from functools import partial
from pathlib import Path

import pytest

import shadowcap

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="imports are rebound on Linux only")


@shadowcap.entry
def handle_job():
    pass


@pytest.fixture
def replay_run(tmp_path, monkeypatch):
    """Return a function that opens the replay of a captured run, in a directory that holds real files."""
    with shadowcap.capture(tmp_path / "captures"):
        handle_job()
    journal = shadowcap.open_journal(tmp_path / "captures")
    (tmp_path / "work/empty").mkdir(parents=True)
    (tmp_path / "work/media").mkdir()
    (tmp_path / "work/media/real").write_text("content")
    monkeypatch.chdir(tmp_path / "work")

    @contextmanager
    def replay(**options):
        with shadowcap.replay(journal, run=next(iter(journal.runs())).id, **options) as session:
            handle_job()
            yield session

    return replay


def read_tree():
    statuses = {path: path.lstat() for path in Path().rglob("*")}
    return {
        path: (status.st_size, status.st_ctime_ns, status.st_mtime_ns) for path, status in statuses.items()
    }


@contextmanager
def open_descriptor(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_in_mode(mode):
    with open(file="media/real", mode=mode) as file:
        file.write("other content")


def remove_by_directory_descriptor():
    with open_descriptor("media") as descriptor:
        os.unlink("real", dir_fd=descriptor)


def change_mode_by_descriptor():
    with open_descriptor("media/real") as descriptor:
        os.chmod(descriptor, 0o600)


def write_through_temporary_link(link):
    with tempfile.TemporaryDirectory() as directory:
        link(os.path.abspath("media/real"), f"{directory}/link")
        Path(directory, "link").write_text("changed")


def replace_with_temporary_file():
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "new").write_text("changed")
        os.replace(f"{directory}/new", "media/real")


def remove_in_executor():
    with ThreadPoolExecutor(1) as executor:
        executor.submit(os.remove, "media/real").result()


def remove_in_thread_without_context():
    def remove():
        with suppress(shadowcap.LiveCallBlocked):
            os.remove("media/real")

    thread = threading.Thread(target=remove)
    Context().run(thread.start)
    thread.join()


def write_parquet():
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"id": [1]}), "media/new.parquet")


def write_database(path="media/new.db"):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("pragma journal_mode=wal; create table orders (id)")


CHANGES = {
    **{f"open {mode}": partial(write_in_mode, mode) for mode in ("w", "a", "r+")},
    "open x": lambda: open(b"media/new", "x").close(),
    "os.open": lambda: os.close(os.open("media/new", flags=os.O_CREAT)),
    "remove": lambda: os.remove("media/real"),
    "rename": lambda: os.rename(dst="media/new", src="media/real"),
    "mkdir": lambda: os.makedirs("media/a/b", exist_ok=True),
    "mkfifo": lambda: os.mkfifo("media/new"),
    "rmdir": lambda: os.rmdir("empty"),
    "link": lambda: os.link("media/real", "new"),
    "symlink": lambda: os.symlink("media/real", "new"),
    "truncate": lambda: os.truncate("media/real", 0),
    "chmod": lambda: os.chmod("media/real", 0o600),
    "chown": lambda: os.chown("media/real", os.getuid(), -1),
    "utime": lambda: os.utime("media/real", (0, 0)),
    "dir_fd": remove_by_directory_descriptor,
    "descriptor": change_mode_by_descriptor,
    "rmtree": lambda: shutil.rmtree("media", ignore_errors=True),
    "copy": lambda: shutil.copy("media/real", "new"),
    "touch": lambda: Path("media/real").touch(),
    "gzip": lambda: gzip.open("media/new.gz", "wb").close(),
    "temporary symlink": lambda: write_through_temporary_link(os.symlink),
    "temporary hard link": lambda: write_through_temporary_link(os.link),
    "atomic replace": replace_with_temporary_file,
    "executor": remove_in_executor,
    "thread": remove_in_thread_without_context,
}
NATIVE_CHANGES = {
    "FileIO": lambda: io.FileIO("media/real", "w").close(),
    "libc": lambda: ctypes.CDLL(None).unlink(b"media/real"),
    "pyarrow": write_parquet,
    "sqlite": write_database,
}


@pytest.mark.parametrize(
    "change",
    [
        *(pytest.param(change, id=name) for name, change in CHANGES.items()),
        *(pytest.param(change, id=name, marks=ON_LINUX) for name, change in NATIVE_CHANGES.items()),
    ],
)
def test_a_change_is_blocked_even_if_the_error_is_swallowed(replay_run, change):
    expected_tree = read_tree()
    with (
        pytest.raises(shadowcap.LiveCallBlocked, match=r"^file "),
        replay_run(adapters=[]),
        suppress(Exception),
    ):
        change()
    assert read_tree() == expected_tree
    change()
    assert read_tree() != expected_tree


@ON_LINUX
def test_a_file_that_was_opened_earlier_cannot_be_written(replay_run):
    with open("media/real", "ab", buffering=0) as file:
        with pytest.raises(shadowcap.LiveCallBlocked, match="file media/real"), replay_run():
            with shadowcap.bypass():
                file.write(b" live")
            file.write(b" blocked")
    assert Path("media/real").read_text() == "content live"


def copy_range(descriptor):
    with open_descriptor(__file__) as source:
        os.copy_file_range(source, descriptor, 1)


DESCRIPTOR_CHANGES = {
    "pwritev": lambda descriptor: os.pwritev(descriptor, [b"x"], 0),
    "posix_fallocate": lambda descriptor: os.posix_fallocate(descriptor, 0, 100),
    "copy_file_range": copy_range,
    "renameat2": lambda _: ctypes.CDLL(None).renameat2(-100, b"media/real", -100, b"media/new", 0),
}


@ON_LINUX
@pytest.mark.parametrize("change", DESCRIPTOR_CHANGES.values(), ids=DESCRIPTOR_CHANGES)
def test_a_less_common_system_call_is_blocked(replay_run, change):
    if change is copy_range and not hasattr(os, "copy_file_range"):
        pytest.skip("this Python was built without copy_file_range")
    with open("media/real", "r+b") as file:
        with pytest.raises(shadowcap.LiveCallBlocked, match="file media/real"), replay_run():
            change(file.fileno())
    assert Path("media/real").read_text() == "content"


def test_a_change_is_blocked_when_the_working_directory_is_gone(replay_run, tmp_path):
    os.chdir("empty")
    os.rmdir("../empty")
    with pytest.raises(shadowcap.LiveCallBlocked, match="media/real"), replay_run():
        os.remove("../media/real")
    assert (tmp_path / "work/media/real").exists()


@ON_LINUX
def test_a_c_library_may_use_its_temporary_file_only(replay_run, library_paths):
    client = ctypes.CDLL(library_paths["full RELRO"])
    with replay_run():
        assert client.use_temporary_file() == 0
    with pytest.raises(shadowcap.LiveCallBlocked, match="file media/real"), replay_run():
        client.overwrite_file(b"media/real")
    assert Path("media/real").read_text() == "content"


@ON_LINUX
def test_a_thread_of_a_c_library_is_blocked_in_a_run_and_listed_otherwise(
    replay_run, empty_journal, library_paths
):
    overwrite = ctypes.CDLL(library_paths["full RELRO"]).overwrite_from_thread
    with pytest.raises(shadowcap.LiveCallBlocked, match="file media/real"), replay_run():
        overwrite(b"media/real")
    assert Path("media/real").read_text() == "content"
    with shadowcap.replay(empty_journal) as replay:
        assert overwrite(b"media/real") == 0
    assert "file media/real" in replay.fidelity.coverage.reasons[0]


def test_a_temporary_directory_from_before_the_replay_is_real(replay_run, tmp_path):
    with shadowcap.record(tmp_path / "outer.scap"):
        directory = tempfile.mkdtemp(dir=".")
    with pytest.raises(shadowcap.LiveCallBlocked), replay_run(allow_local=True):
        os.rmdir(directory)
    assert os.path.isdir(directory)


def test_what_changes_no_real_file_is_exact(replay_run):
    expected_tree = read_tree()
    with replay_run() as replay:
        os.makedirs("media", exist_ok=True)
        Path("media").mkdir(parents=True, exist_ok=True)
        assert Path("media/real").read_text() == "content"
        Path(os.devnull).write_text("dropped")
        uuid.uuid1()  # libuuid keeps its clock in a file
        with tempfile.TemporaryFile() as unnamed, tempfile.NamedTemporaryFile(buffering=0) as named:
            unnamed.truncate(10)
            named.write(b"")
            write_database(named.name)
        with tempfile.TemporaryDirectory() as directory:
            shutil.copytree("media", f"{directory}/copy")
            os.rename(f"{directory}/copy", f"{directory}/moved")
            assert Path(directory, "moved/real").read_text() == "content"
    assert (replay.fidelity.isolation.status, replay.fidelity.coverage.status) == ("exact", "exact")
    assert read_tree() == expected_tree


def test_a_temporary_file_is_exempt_beneath_another_wrapper(replay_run, monkeypatch):
    original = os.open
    monkeypatch.setattr(os, "open", lambda *args, **kwargs: original(*args, **kwargs))
    with replay_run() as replay, tempfile.NamedTemporaryFile() as file:
        file.write(b"content")
    assert replay.fidelity.isolation.status == "exact"


def test_log_handlers_write_and_rotate(replay_run):
    logger = logging.Logger("rotating")
    with replay_run():
        handler = logging.handlers.RotatingFileHandler("app.log", maxBytes=8, backupCount=1)
        handler.rotator = lambda source, destination: shutil.move(source, destination)
        logger.addHandler(handler)
        for message in "first", "second", "third":
            logger.error(message)
        handler.close()
    assert (Path("app.log.1").read_text(), Path("app.log").read_text()) == ("second\n", "third\n")


def test_bytecode_is_cached(replay_run, monkeypatch):
    Path("imported_in_replay.py").write_text("")
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", None)
    with replay_run():
        module = importlib.import_module("imported_in_replay")
    assert os.path.exists(module.__spec__.cached)


def test_an_allowed_path_or_a_bypass_is_changed(replay_run):
    with replay_run(allow=["media/*.txt", os.path.realpath("absolute")]) as replay:
        Path("media/a.txt").write_text("a")
        Path("absolute").write_text("b")
        with shadowcap.bypass():
            os.remove("media/real")
    assert (os.listdir("media"), Path("absolute").read_text()) == (["a.txt"], "b")
    assert replay.fidelity.isolation.status == "qualified"


def test_an_allowed_sqlite_database_is_live(replay_run):
    with replay_run(allow=["new.db"]):
        write_database("media/new.db")
    assert os.path.getsize("media/new.db") > 0


def test_a_recording_and_its_replay_change_files_and_list_them(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with shadowcap.record(path):
        Path("recorded.txt").write_text("a")
    with shadowcap.replay(path) as replay:
        Path("replayed.txt").write_text("b")
    assert Path("recorded.txt").read_text() + Path("replayed.txt").read_text() == "ab"
    assert (replay.fidelity.coverage.status, replay.fidelity.isolation.status) == ("qualified", "exact")
    assert sorted(reason.split()[1] for reason in replay.fidelity.coverage.reasons) == [
        "recorded.txt",
        "replayed.txt",
    ]


def test_a_run_of_a_recording_changes_files(path, tmp_path):
    with shadowcap.record(path):
        handle_job()
    with shadowcap.replay(path, run=next(iter(shadowcap.open_journal(path).runs())).id) as replay:
        handle_job()
        (tmp_path / "report.txt").write_text("content")
    assert (tmp_path / "report.txt").read_text() == "content"
    assert replay.fidelity.coverage.status == "qualified"


def test_a_bad_argument_gets_the_error_of_the_function(path):
    with shadowcap.record(path):
        for error, arguments in (TypeError, [None]), (ValueError, ["a\0"]), (FileNotFoundError, [""]):
            with pytest.raises(error):
                os.remove(*arguments)
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.remove("name", dir_fd=9999)
