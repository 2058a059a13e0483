import asyncio
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import zstandard
from pydantic import BaseModel, Field, ValidationError

import shadowcap
from shadowcap._journal import files
from shadowcap._journal.write.rewrite import recover_journal
from shadowcap.definitions import DefinitionError, JournalStore, StoreError, shadow_runs, shadow_versions
from tests.definitions.support import Order, OrderWithRegion, Receipt, build_workflow, get_finding_codes


class Bank:
    calls = 0

    def send_request(self, request):
        Bank.calls += 1
        return f"answer to {request}"


bank = shadowcap.wrap(Bank(), resource="bank")


def build_payment_workflow(*keys, step_request="hold", before="rate"):
    def body(stage):
        rate = bank.send_request(before)
        for key in keys:
            with stage.step(key.format(sku=stage.config.sku, rate=rate, id=uuid.uuid4())) as step:
                if not step.done:
                    step.result = bank.send_request(step_request)
        stage.suspend()

    return build_workflow("pay ship", pay={"config": Order, "body": body})


@pytest.fixture
def store(tmp_path):
    return JournalStore(tmp_path / "runs")


def execute_run(store, workflow, run_id="one"):
    with store.run(workflow, run_id) as run, run.stage("pay", {"sku": "tea"}) as stage:
        workflow["pay"].body(stage)


def check_only_run(store, candidate):
    (run,) = shadow_versions(store, candidate, step_ledger=store).runs
    return run


APPLICATION = """
    import os, sys
    from shadowcap.definitions import JournalStore
    from tests.definitions.support import Order, Receipt, build_workflow

    workflow = build_workflow("a b", a={"config": Order, "output": Receipt})
    with JournalStore("runs").run(workflow, "../order 1", {"a": Order(sku="tea")}) as run:
        with run.stage("a") as stage:
            if not stage.done:
                print("a", stage.config.sku)
                stage.output = Receipt(cents=5)
        with run.stage("b") as stage:
            with stage.step("once") as step:
                if not step.done:
                    print("once")
                    step.result = [stage.output_of("a").cents]
            if sys.argv[1] == "kill":
                os.kill(os.getpid(), 9)
            if sys.argv[1] == "suspend":
                run.suspend()
            print(step.result, run.resumed)
"""


def test_a_run_is_killed_then_suspended_then_finished_each_in_another_process(run_python, store):
    def build_with_step(key):
        def body(stage):
            with stage.step(key):
                pass

        return build_workflow("a b", a={"config": Order, "output": Receipt}, b={"body": body})

    candidate = build_workflow("a", a={"config": OrderWithRegion, "output": Receipt})
    for exit_mode, frame_writer, status in ("kill", "a tea\nonce\n", "RUNNING"), ("suspend", "", "SUSPENDED"):
        assert run_python(APPLICATION, exit_mode, check=False, PYTHONUNBUFFERED="1").stdout == frame_writer
        run = check_only_run(store, candidate)
        assert (run.run_id, run.status, run.cursor, run.undecided) == ("../order 1", status, 1, ())
        assert run.recorded_steps == {"b": ["once"]}
        assert get_finding_codes(run) == ["CONFIG_REJECTED a", "STAGE_REMOVED b", "STEP_LEDGER_ORPHANED b"]
        assert shadow_runs(store, candidate, ["../order 1"], store).runs == (run,)
        assert check_only_run(store, build_with_step("once")).compatible
        assert get_finding_codes(check_only_run(store, build_with_step("twice"))) == ["STEP_KEY_CHANGED b"]
        if exit_mode == "kill":
            (killed,) = store.directory.glob("*/1.scap")
            recovered = killed.with_name("1.recovered.scap")
            recover_journal(shadowcap.open_journal(killed), str(recovered))
            assert check_only_run(store, candidate) == run
            for ring in {*killed.parent.iterdir()} - {killed, recovered}:
                ring.unlink()
            assert "truncated" in check_only_run(store, candidate).undecided[0]
            recovered.replace(killed)
            assert check_only_run(store, candidate) == run
            assert get_finding_codes(check_only_run(store, build_with_step("twice"))) == [
                "STEP_KEY_CHANGED b"
            ]
    assert run_python(APPLICATION, "finish").stdout == "[5] True\n"
    report = shadow_versions(store, candidate)
    assert report.compatible and not report.runs


def test_each_exit_path_of_a_run_sets_its_status(store):
    workflow = build_workflow("a", a={"output": Receipt})
    store.enqueue(workflow, "PENDING")
    store.enqueue(workflow, "CANCELLED")
    store.cancel("CANCELLED")
    with pytest.raises(SystemExit), store.run(workflow, "SUSPENDED"):
        raise SystemExit
    with pytest.raises(ValidationError), store.run(workflow, "FAILED") as run, run.stage("a") as stage:
        stage.output = "no receipt"
    with store.run(workflow, "RUNNING"):
        names = ["PENDING", "CANCELLED", "SUSPENDED", "FAILED", "RUNNING"]
        assert [run.status for run in shadow_runs(store, workflow, names).runs] == names
        with pytest.raises(StoreError, match="running elsewhere"), store.run(workflow, "RUNNING"):
            pass
    with pytest.raises(StoreError, match="is COMPLETED"), store.run(workflow, "RUNNING"):
        pass
    with pytest.raises(StoreError, match="no run 'other'"):
        shadow_runs(store, workflow, ["other"])


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [
        (build_payment_workflow("hold {sku}", "{rate} {id}"), []),
        (build_payment_workflow("hold {sku}", "{rate} {id}", step_request="reserve"), []),
        (build_payment_workflow("hold {sku}", "{rate} {id}", "later"), []),
        (build_payment_workflow("reserve {sku}", "{rate} {id}"), ["STEP_KEY_CHANGED pay"]),
        (build_payment_workflow("hold {sku}", "{id}", step_request="reserve"), ["STEP_KEY_CHANGED pay"]),
        (build_payment_workflow("hold {sku}"), ["STEP_KEY_CHANGED pay"]),
    ],
)
def test_a_replay_finds_a_step_key_that_changed_inside_a_body(store, candidate, expected):
    pinned = build_payment_workflow("hold {sku}", "{rate} {id}")
    execute_run(store, pinned)
    calls, run = Bank.calls, check_only_run(store, candidate)
    assert (get_finding_codes(run), run.undecided) == (expected, ())
    assert candidate.version == pinned.version and Bank.calls == calls


def test_the_keys_of_every_attempt_count(store):
    execute_run(store, build_payment_workflow("first"))
    execute_run(store, build_payment_workflow("first", "second"))
    assert check_only_run(store, build_payment_workflow("first", "second")).compatible
    (finding,) = check_only_run(store, build_payment_workflow("1st", "second")).findings
    assert "recorded step 'first', and asks for '1st'" in finding.message


def test_unreachable_keys_are_undecided(store):
    execute_run(store, build_payment_workflow("hold"))
    run = check_only_run(store, build_payment_workflow("hold", before="another rate"))
    assert not run.compatible and "stopped before step 'hold', by MissingCall" in run.undecided[0]
    assert (
        "has no body" in check_only_run(store, build_workflow("pay ship", pay={"config": Order})).skipped[0]
    )


def test_a_check_changes_no_file_and_is_undecided(store, tmp_path):
    def pay(stage):
        (tmp_path / "ledger").write_text("charged")
        with stage.step("hold") as step:
            step.result = 1
        stage.suspend()

    workflow = build_workflow("pay", pay={"config": Order, "body": pay})
    execute_run(store, workflow)
    (tmp_path / "ledger").write_text("settled")
    assert "LiveCallBlocked" in check_only_run(store, workflow).undecided[0]
    assert (tmp_path / "ledger").read_text() == "settled"


def test_a_completed_stage_may_change_its_keys(store):
    with store.run(build_payment_workflow(), "one") as run:
        with run.stage("pay", {"sku": "tea"}) as stage, stage.step("old"):
            pass
        run.suspend()
    assert check_only_run(store, build_payment_workflow("new")).compatible


def test_parallel_stages_in_tasks_and_threads_replay_alone(store):
    def workflow(key):
        def sync_body(stage):
            with stage.step(f"{key} {bank.send_request(stage.id)}"):
                stage.suspend()

        async def async_body(stage):
            await asyncio.sleep(0.001)
            sync_body(stage)

        return build_workflow("a+b+c", a={"body": async_body}, b={"body": async_body}, c={"body": sync_body})

    async def run_in_task(run, name):
        with run.stage(name) as stage:
            await pinned[name].body(stage)

    def run_in_thread(run):
        with run.stage("c") as stage:
            pinned["c"].body(stage)

    async def main(pool):
        with store.run(pinned, "one") as run:
            job = asyncio.get_running_loop().run_in_executor(pool, run_in_thread, run)
            ends = await asyncio.gather(
                run_in_task(run, "a"), run_in_task(run, "b"), job, return_exceptions=True
            )
            raise BaseExceptionGroup("stages", ends)

    pinned = workflow("old")
    with ThreadPoolExecutor(1) as pool:
        asyncio.run(main(pool))

    async def from_async_code():
        return check_only_run(store, pinned)

    assert asyncio.run(from_async_code()).compatible
    assert get_finding_codes(check_only_run(store, workflow("new"))) == [
        f"STEP_KEY_CHANGED {name}" for name in "abc"
    ]


def test_secrets_are_not_stored_not_reported_as_findings_and_not_loaded_as_placeholders(store):
    class Login(BaseModel):
        password: str = Field(pattern="^hunter")

    def body(stage):
        with stage.step("api_key") as step:
            step.result = "hunter3"
        with stage.step("sync password=hunter4"):
            stage.suspend()

    workflow = build_workflow("pay ship", pay={"config": Login, "body": body})
    with store.run(workflow, "one", {"pay": {"password": "hunter2"}}) as run, run.stage("pay") as stage:
        body(stage)
    (journal,) = store.directory.glob("*/*.scap")
    stored = zstandard.ZstdDecompressor().stream_reader(journal.read_bytes(), read_across_frames=True).read()
    stored += journal.with_name("index").read_bytes()
    assert b"api_key" in stored and b"hunter" not in stored
    run_report = check_only_run(store, build_workflow("pay ship more", pay={"config": Login, "body": body}))
    assert run_report.compatible and "a secret in the config" in run_report.skipped[0]
    with pytest.raises(DefinitionError, match="held a secret"):
        with store.run(workflow, "one") as run, run.stage("pay") as stage:
            print(stage.config)


def test_the_index_is_only_a_cache(store, monkeypatch):
    execute_run(store, build_payment_workflow("first"))
    (index,) = store.directory.glob("*/index")
    stale_index = index.read_bytes()
    execute_run(store, build_payment_workflow("first", "second"))
    with monkeypatch.context() as patch:
        patch.setattr("shadowcap.definitions.stores.run_history.open_journal", None)
        expected = check_only_run(store, build_workflow("ship"))
        copy = shutil.copytree(store.directory, store.directory.with_name("copy"), copy_function=shutil.copy)
        assert check_only_run(JournalStore(copy), build_workflow("ship")) == expected
    assert expected.recorded_steps == {"pay": ["first", "second"]}
    for content in stale_index, stale_index[:-3], b"":
        index.write_bytes(content)
        assert check_only_run(store, build_workflow("ship")) == expected


def test_a_damaged_store_is_never_compatible(store, tmp_path):
    workflow = build_payment_workflow("hold")
    with pytest.raises(StoreError, match="No such file"):
        shadow_versions(store, workflow)
    execute_run(store, workflow)
    execute_run(store, workflow)
    first, last = sorted(store.directory.glob("*/*.scap"))
    shutil.copytree(store.directory, tmp_path / "original")

    def is_compatible_with(path, content):
        path.unlink() if content is None else path.write_bytes(content)
        try:
            return shadow_versions(store, build_workflow("pay ship", pay={"config": Order})).compatible
        except StoreError:
            return False
        finally:
            shutil.copytree(tmp_path / "original", store.directory, dirs_exist_ok=True)

    original = first.read_bytes()
    assert is_compatible_with(first, original)
    for content in None, b"", original[: len(original) // 2], original[:900] + b"damage" + original[906:]:
        assert not is_compatible_with(first, content)
    assert not is_compatible_with(last, None)
    for size in range(0, last.stat().st_size // 2, 97):
        assert not is_compatible_with(last, last.read_bytes()[:size])


def test_an_empty_journal_is_valid_while_locked_and_resumable_afterwards(store):
    execute_run(store, build_payment_workflow("hold"))
    (first,) = store.directory.glob("*/1.scap")
    with files.create_locked_file(str(first.with_name("2.scap"))):
        assert check_only_run(store, build_payment_workflow("hold")).compatible
    assert "truncated" in check_only_run(store, build_payment_workflow("hold")).undecided[0]
    execute_run(store, build_payment_workflow("hold"))
    assert check_only_run(store, build_payment_workflow("hold")).compatible
