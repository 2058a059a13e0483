import os
import stat
import sys

import pytest
import zstandard

from shadowcap._cli import main
from shadowcap._errors import JournalError
from shadowcap._journal.format.events import ARGUMENTS_REDACTED, RESULT_REDACTED, SHARED
from shadowcap._journal.reader import open_journal
from shadowcap._journal.segments import StorageLimits, exporter, prepare_export
from tests.adapters.aws import moto_server
from tests.journal.segments.support import (
    add_complete_run,
    begin_run,
    end_run,
    list_complete_runs,
    list_segment_files,
    read_completeness,
    rotate_segment,
    wait_until,
    wait_until_written,
)
from tests.journal.support import add_event


@pytest.fixture(scope="module")
def s3():
    s3fs = pytest.importorskip("s3fs")
    with moto_server() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", server.url)
        yield s3fs.S3FileSystem(skip_instance_cache=True)


@pytest.fixture(autouse=True)
def short_retry_delay(monkeypatch):
    monkeypatch.setattr(exporter, "INITIAL_RETRY_SECONDS", 0.01)
    monkeypatch.setattr("shadowcap._journal.segments.segment_store.CLOSE_TIMEOUT_SECONDS", 60)


@pytest.fixture
def run_command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shadowcap", *map(str, arguments)])
        with pytest.raises(SystemExit) as finished:
            main()
        return finished.value.code, *capsys.readouterr()

    return run


def decompress_directory(directory):
    streams = (
        zstandard.ZstdDecompressor().stream_reader(path.read_bytes(), read_across_frames=True)
        for path in directory.iterdir()
    )
    return b"".join(stream.read() for stream in streams)


def test_export_retries_a_missing_bucket_and_commands_read_the_exported_segments(
    start_store, directory, s3, run_command, tmp_path
):
    url, large = "s3://captures/shop", os.urandom(300_000)
    store = start_store(export_to=url, delete_exported=True, keep_failed=True)
    add_complete_run(store, 1, large), add_complete_run(store, 2, provisional=True), begin_run(store, 3)
    rotate_segment(store)
    end_run(store, 3)
    wait_until(lambda: store.get_statistics().exporter.failures >= 2)
    export_statistics = store.get_statistics().exporter
    assert (
        export_statistics.exported,
        export_statistics.pending,
        export_statistics.last_success,
        len(list_segment_files(directory)),
    ) == (
        0,
        1,
        None,
        2,
    )
    assert url in export_statistics.last_error
    s3.mkdir("captures")
    wait_until(lambda: store.get_statistics().exporter.exported)
    store.close()
    export_statistics = store.get_statistics().exporter
    assert (
        export_statistics.exported,
        export_statistics.pending,
        export_statistics.last_error,
        list(directory.iterdir()),
    ) == (2, 0, None, [])
    assert (read_completeness(url), next(open_journal(url).calls()).result) == ({1: True, 3: True}, large)
    assert read_completeness(f"s3://{s3.find('captures')[0]}") == {1: True, 3: False}
    assert run_command("check", url)[:2] == (0, f"{url}: sealed, complete; 1 call, 2 runs\n")
    assert run_command("dump", url, "--run", f"{store.session}-3")[1].count("run 3 main") == 2
    assert run_command("scan", url)[0] == 0
    assert run_command("recover", url, "-o", tmp_path / "copy")[0] == 0
    assert read_completeness(tmp_path / "copy") == {1: True, 3: True}
    assert run_command("check", f"{url}/none.scap") == (2, "", f"shadowcap: {url}/none.scap does not exist\n")


def test_an_upload_of_the_wrong_size_is_not_confirmed(start_store, directory, tmp_path, monkeypatch):
    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.put_file", lambda *_: None)
    store = start_store(export_to=str(tmp_path / "out"), delete_exported=True)
    add_complete_run(store, 1)
    store.close()
    assert "has 0 of the" in store.get_statistics().exporter.last_error
    assert list_complete_runs(directory) == [1]


def test_a_later_process_exports_what_an_earlier_one_could_not_and_only_once(
    start_store, directory, tmp_path
):
    target = tmp_path / "out"
    target.write_text("in the way")
    first = start_store(export_to=str(target))
    add_complete_run(first, 1)
    first.close()
    target.unlink()
    for exported in (2, 1):
        later = start_store(export_to=f"file://{target}")
        later.close()
        assert later.get_statistics().exporter.exported == exported
    assert list_complete_runs(target) == list_complete_runs(directory) == [1]
    assert {stat.S_IMODE(path.stat().st_mode) for path in target.iterdir()} == {0o600}


def test_a_budget_full_of_unexported_segments_pauses_the_capture_until_export(
    start_store, directory, tmp_path
):
    target = tmp_path / "out"
    target.write_text("in the way")
    store, run = start_store(export_to=str(target), disk_budget=150_000, buffer_size=1 << 15), 0
    while not store.get_statistics().dropped:
        add_complete_run(store, run := run + 1, os.urandom(3000))
        store.flush()
        store._maintenance._enforce_retention()  # on a busy machine its own thread may be late
    assert "disk budget" in store.get_statistics().last_error
    assert sum(path.stat().st_size for path in list_segment_files(directory)) < 200_000
    target.unlink()
    wait_until_written(store)
    add_complete_run(store, run + 1)
    store.close()
    assert list_complete_runs(target) == [*range(1, run), run + 1]


@pytest.mark.parametrize(
    ("allowed", "omitted", "expected_complete"),
    [("plain", b"was redacted", [1]), ("redacted", b"is plain", [])],
)
def test_payloads_of_forbidden_classes_are_not_exported(
    start_store, directory, tmp_path, allowed, omitted, expected_complete
):
    target = tmp_path / "out"
    store = start_store(export_to=str(target), export_payloads=frozenset({allowed, "opaque"}))
    add_complete_run(store, 1, "is plain" * 10_000)
    for run, values, flags in [
        (2, (1, "was redacted" * 10_000), RESULT_REDACTED),
        (3, ("was redacted", 1), ARGUMENTS_REDACTED),
    ]:
        begin_run(store, run), add_event(store, *values, run=run, flags=flags), end_run(store, run, 2)
    rotate_segment(store)
    add_event(store, "is plain", "was redacted", flags=SHARED | RESULT_REDACTED)
    rotate_segment(store)
    add_complete_run(store, 4)
    store.close()
    assert (list_complete_runs(target), list(read_completeness(target)), list_complete_runs(directory)) == (
        expected_complete,
        [1, 2, 3, 4],
        [1, 2, 3, 4],
    )
    assert omitted in decompress_directory(directory)
    assert omitted not in decompress_directory(target)
    assert "does not export" in open_journal(target).run(f"{store.session}-2").problems[0]


def test_a_missing_library_or_protocol_is_named_without_the_urls_password(monkeypatch):
    url = "nonesuch://user:hunter2@host/captures?signature=hunter2"
    for open_url in (open_journal, lambda url: prepare_export(StorageLimits(export_to=url))):
        with pytest.raises(JournalError, match="^cannot reach nonesuch://host/captures: .*nonesuch$"):
            open_url(url)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(JournalError, match=r"s3://b/c needs fsspec: pip install 'shadowcap\[fsspec\]'"):
        prepare_export(StorageLimits(export_to="s3://b/c"))
