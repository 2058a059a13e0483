import random
from datetime import datetime

import fsspec
import pytest
from pydantic import BaseModel, field_validator

from shadowcap.definitions import (
    DefinitionError,
    FsspecBlobStore,
    IncompatibleDefinitions,
    StoreError,
    Workflow,
    assert_shadow_compatible,
    shadow_runs,
    shadow_versions,
)
from tests.definitions.support import (
    MemoryStore,
    Order,
    OrderWithRegion,
    Receipt,
    ReceiptWithCurrency,
    build_workflow,
    create_stage_record,
    get_finding_codes,
)

GROUP, ORDER = "EXECUTION_GROUP_CHANGED", "STAGE_ORDER_CHANGED"
INSERTED, DRIFT = "STAGE_INSERTED_BEFORE_CURSOR", "SNAPSHOT_DRIFT"


def check_run(pinned, records, candidate, **options):
    return shadow_runs(MemoryStore().add(pinned, records), [candidate], ["run-1"], **options).runs[0]


@pytest.mark.parametrize(
    ("pinned", "started", "candidate", "expected"),
    [
        ("a b c", "ab", "a b c", []),
        ("a b c", "ab", "a b c x", []),
        ("a b c", "ab", "a b x c", []),
        ("a b c d", "ab", "a b x+c y d", []),
        ("a b", "", "x a b", []),
        ("a b c", "ab", "a b+x c", [f"{INSERTED} x"]),
        ("a b", "a", "a+x b", [f"{INSERTED} x"]),
        ("a b c", "ab", "a x b c", [f"{GROUP} b", f"{INSERTED} x", f"{ORDER} b"]),
        ("a b c", "ab", "a c", ["STAGE_REMOVED b"]),
        ("a b c", "ab", "a x c", [f"{INSERTED} x", "STAGE_REMOVED b"]),
        ("a b c", "ab", "a+b c", [f"{GROUP} b"]),
        ("a+b c", "ab", "b+a c", [f"{ORDER} a", f"{ORDER} b"]),
        ("a+b c", "a", "b+a c", [f"{ORDER} a"]),
        ("a b c", "ab", "a b", [f"{DRIFT} c"]),
        ("a b c", "ab", "a b+c", [f"{INSERTED} c"]),
        ("a c+b", "ab", "a+c b", [f"{INSERTED} c"]),
        ("a b c", "a", "a c b", [f"{DRIFT} b", f"{DRIFT} c"]),
        ("a b+c", "a", "a b x c", [f"{DRIFT} c"]),
    ],
)
def test_stages_that_move(pinned, started, candidate, expected):
    assert (
        get_finding_codes(
            check_run(
                build_workflow(pinned), list(map(create_stage_record, started)), build_workflow(candidate)
            )
        )
        == expected
    )


def test_a_pending_record_does_not_move_the_cursor_but_is_a_record():
    records = [
        create_stage_record("a", "FAILED"),
        create_stage_record("a", "RUNNING"),
        create_stage_record("b", "PENDING"),
    ]
    run = check_run(build_workflow("a b"), records, build_workflow("a b+x"))
    assert (run.cursor, run.compatible) == (0, True)
    assert get_finding_codes(check_run(build_workflow("a b"), records, build_workflow("x"))) == [
        f"{INSERTED} x",
        "STAGE_REMOVED a",
        "STAGE_REMOVED b",
    ]


def test_a_missing_workflow():
    run = check_run(
        build_workflow("a"), [create_stage_record("a")], Workflow("refunds", build_workflow("a").groups)
    )
    assert get_finding_codes(run) == ["WORKFLOW_MISSING"]


def test_dependencies_drift_unless_they_come_with_a_new_stage():
    pinned, records = build_workflow("a b c", c={"depends_on": ["b"]}), [create_stage_record("a")]
    through = build_workflow("a b x c", x={"depends_on": ["a", "b"]}, c={"depends_on": ["x"]})
    assert get_finding_codes(check_run(pinned, records, through)) == []
    for dependencies in [], ["a", "b"], ["x"]:
        assert get_finding_codes(
            check_run(pinned, records, build_workflow("a b x c", c={"depends_on": dependencies}))
        ) == [f"{DRIFT} c"]


TYPED = build_workflow("a b", a={"config": Order, "output": Receipt})
STRICTER = build_workflow("a b", a={"config": OrderWithRegion, "output": ReceiptWithCurrency})


@pytest.mark.parametrize(
    ("status", "config", "expected"),
    [
        ("COMPLETED", {"sku": "tea"}, ["CONFIG_REJECTED a", "OUTPUT_REJECTED a"]),
        ("COMPLETED", {"sku": "tea", "region": "eu"}, ["OUTPUT_REJECTED a", f"{DRIFT} a"]),
        ("RUNNING", {"sku": "tea"}, ["CONFIG_REJECTED a", f"{DRIFT} a"]),
    ],
)
def test_payloads_are_validated_and_a_schema_change_that_rejects_none_is_drift(status, config, expected):
    records = [create_stage_record("a", status, config=config, output={"cents": 5})]
    assert get_finding_codes(check_run(TYPED, records, STRICTER)) == expected
    assert check_run(TYPED, records, TYPED).compatible


def test_the_config_of_a_stage_that_has_not_begun_is_validated():
    store = MemoryStore().add(TYPED, [], "PENDING", config={"a": '{"sku": "tea"}'})
    assert "config of stage a fails the new type: region: Field required" in str(
        shadow_versions(store, STRICTER)
    )


def test_stored_json_is_validated_as_json():
    class Strict(BaseModel, strict=True):
        at: datetime

    workflow = build_workflow("a", a={"output": Strict})
    assert check_run(
        workflow, [create_stage_record("a", output={"at": "2024-01-01T00:00:00Z"})], workflow
    ).compatible
    broken = create_stage_record("a")._replace(output="{not json")
    assert get_finding_codes(check_run(workflow, [broken], workflow)) == ["OUTPUT_REJECTED a"]


@pytest.mark.parametrize("error", [ValueError, KeyError])
def test_a_new_validator_applies_under_an_equal_version_and_its_message_is_hidden(error):
    class RejectingOrder(Order):
        @field_validator("sku")
        @classmethod
        def refuse(cls, value):
            raise error(value)

    pinned, candidate = (
        build_workflow("a", a={"config": Order}),
        build_workflow("a", a={"config": RejectingOrder}),
    )
    run = check_run(pinned, [create_stage_record("a", config={"sku": "hunter2"})], candidate)
    assert pinned.version == candidate.version
    assert get_finding_codes(run) == ["CONFIG_REJECTED a"] and "hunter2" not in repr(run)


def test_a_ledger_fills_the_steps_and_finds_orphans():
    store = MemoryStore().add(build_workflow("a b c"), [create_stage_record("a"), create_stage_record("b")])
    store.step_rows = [("run-1", "a", "one"), ("run-1", "b", "two"), ("run-1", "b", "three")]
    (run,) = shadow_runs(store, build_workflow("a c"), ["run-1"], store).runs
    assert run.recorded_steps == {"a": ["one"], "b": ["two", "three"]}
    assert get_finding_codes(run) == ["STAGE_REMOVED b", "STEP_LEDGER_ORPHANED b"]
    assert shadow_runs(store, build_workflow("a b c"), ["run-1"], store).compatible


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_blobs_are_validated_and_an_expired_one_is_skipped(tmp_path, protocol):
    url = f"{protocol}://{tmp_path}/blobs"
    with fsspec.open(f"{url}/out[1].json", "wb") as file:
        file.write(b'\xef\xbb\xbf{"cents": 5}')
    blobs, candidate = (
        FsspecBlobStore(url),
        build_workflow("a b", a={"config": Order, "output": ReceiptWithCurrency}),
    )

    def check_with_blob(reference, workflow, **options):
        return check_run(
            TYPED, [create_stage_record("a")._replace(output_blob=reference)], workflow, **options
        )

    assert get_finding_codes(check_with_blob("out[1].json", candidate, blob_store=blobs)) == [
        "OUTPUT_REJECTED a"
    ]
    assert not check_with_blob(f"{url}/out[1].json", TYPED, blob_store=blobs).skipped
    expired = check_with_blob("gone.json", TYPED, blob_store=blobs)
    assert expired.compatible and "aged out" in expired.skipped[0]
    assert "no blob store" in check_with_blob("out[1].json", TYPED).skipped[0]
    for outside in "../other.json", f"{tmp_path}/other.json":
        with pytest.raises(StoreError, match="outside the blob store"):
            check_with_blob(outside, TYPED, blob_store=blobs)
    with pytest.raises(StoreError, match="does not exist"):
        FsspecBlobStore(f"{url}-misspelt")


def test_an_unreadable_blob_is_an_error_and_not_expired(tmp_path):
    (tmp_path / "directory").mkdir()
    with pytest.raises(StoreError, match="IsADirectoryError"):
        FsspecBlobStore(tmp_path).read(["directory"])


def test_in_flight_runs_are_counted_and_reported_by_version():
    old, newer, store = build_workflow("a b"), build_workflow("a c"), MemoryStore()
    for status in ["RUNNING"] * 4 + ["SUSPENDED", "COMPLETED"]:
        store.add(old, [create_stage_record("a"), create_stage_record("b")], status)
    report = shadow_versions(store.add(newer, [], "PENDING"), [newer])
    assert {item.version: (item.counts, item.compatible) for item in report.versions} == {
        old.version: ({"RUNNING": 4, "SUSPENDED": 1}, False),
        newer.version: ({"PENDING": 1}, True),
    }
    with pytest.raises(IncompatibleDefinitions) as raised:
        assert_shadow_compatible(report)
    runs = "(runs run-1, run-2, run-3 and 2 more)"
    assert str(raised.value).splitlines() == [
        "incompatible: 5 of 6 runs affected",
        f"orders {old.version}: 4 RUNNING, 1 SUSPENDED",
        f"  STAGE_REMOVED: stage b was removed, but the run has a record of it {runs}",
        f"  {INSERTED}: new stage c is in group 1, and would never run {runs}",
    ]
    assert [run.run_id for run in shadow_versions(store, newer, statuses=["completed"]).runs] == ["run-6"]
    assert not report.accepting("STAGE_REMOVED").compatible
    assert_shadow_compatible(report.accepting("STAGE_REMOVED", INSERTED))


def test_a_compatible_run_executes_every_stage_once_and_both_checks_agree():
    generator, compatible = random.Random(7), 0

    def layout():
        names = sorted(
            generator.sample("abcd", generator.randint(2, 4)), key=lambda n: ord(n) + generator.gauss()
        )
        return build_workflow("".join(name + generator.choice("  +") for name in names)[:-1])

    for _ in range(500):
        pinned, candidate = layout(), layout()
        reached = generator.randint(0, len(pinned.groups))
        completed_ids = [stage.id for group in pinned.groups[:reached] for stage in group]
        store = MemoryStore().add(pinned, list(map(create_stage_record, completed_ids)))
        report = shadow_versions(store, candidate)
        assert report == shadow_runs(store, candidate, ["run-1"])
        if report.accepting(DRIFT).compatible:
            compatible += 1
            assert completed_ids + [stage.id for group in candidate.groups[reached:] for stage in group] == [
                *candidate.stages
            ]
            assert pinned.stages.keys() <= candidate.stages.keys() or not report.compatible
    assert compatible > 20


def test_missing_data_is_never_compatible():
    store = MemoryStore()
    assert not shadow_versions(store, TYPED).compatible
    assert shadow_versions(store, TYPED, allow_empty=True).compatible
    assert shadow_versions(store.add(build_workflow("z"), [], "COMPLETED"), TYPED).compatible

    store.add(build_workflow("a"), [create_stage_record("a")]).snapshots.clear()
    with pytest.raises(IncompatibleDefinitions, match="undecided: the snapshot .* is not stored"):
        assert_shadow_compatible(shadow_versions(store, build_workflow("a b")))
    with pytest.raises(StoreError, match="no run 'run-9'"):
        shadow_runs(store, TYPED, ["run-1", "run-9"])
    store.snapshots["orders", build_workflow("a").version] = {"stages": []}
    with pytest.raises(StoreError, match="not one that Workflow.snapshot made"):
        shadow_versions(store, TYPED)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda store: shadow_runs(store, TYPED, []), "no run id"),
        (lambda store: shadow_runs(store, TYPED, "run-1"), "takes a list"),
        (lambda store: shadow_versions(store, [TYPED, STRICTER]), "two candidates"),
        (lambda store: shadow_versions(store, TYPED, statuses=[]), "is empty"),
        (lambda store: shadow_versions(store, TYPED, statuses=["RUNING"]), "no status 'RUNING'"),
        (lambda store: shadow_versions(store, TYPED).accepting("DRIFT"), "no finding 'DRIFT'"),
    ],
)
def test_invalid_arguments_are_rejected(check, message):
    with pytest.raises(DefinitionError, match=message):
        check(MemoryStore().add(TYPED, []))
