"""How live endpoints bind to recorded ones, through the public `Endpoint` of a third-party adapter."""

import itertools
import threading

import pytest
import zstandard

import shadowcap
from shadowcap.adapters import Endpoint
from tests.support.commands import run_shadowcap

PRIMARY, REPLICA = "primary.internal:7000", "replica.internal:7000"
RECORDED = PRIMARY, REPLICA
IN_CI = "localhost:41001", "localhost:41002"
both_environments = pytest.mark.parametrize("addresses", [RECORDED, IN_CI], ids=["same", "other"])


class Client:
    """A key-value client. Only the key "name" has a different value on each server."""

    def __init__(self, address, role=""):
        self.address = address
        self.endpoint = Endpoint("redis", "kv", address, role=role)

    def get(self, key):
        value = self.address if key == "name" else key
        return self.endpoint.line().call("get", {"key": key}, lambda: value, read_only=True)

    def put(self, key):
        return self.endpoint.line().call("put", {"key": key}, lambda: True)


def record_program(path, program, addresses=RECORDED):
    with shadowcap.record(path, overwrite=True):
        return program(*map(Client, addresses))


def replay_program(path, program, addresses, **options):
    with shadowcap.replay(path, **options):
        return program(*map(Client, addresses))


def place_order(primary, replica):
    return replica.get("stock"), primary.put("order")


@both_environments
def test_an_unchanged_program_replays_exactly(path, addresses):
    expected = record_program(path, place_order)
    with shadowcap.replay(path) as replay:
        assert place_order(*map(Client, addresses)) == expected
    assert replay.fidelity.matching.status == "exact"


@both_environments
def test_a_write_to_the_replica_is_a_miss_that_names_both_endpoints(path, addresses):
    record_program(path, place_order)
    with pytest.raises(shadowcap.MissingCall, match=f"server +recorded {PRIMARY} +now {addresses[1]}"):
        replay_program(path, lambda _, replica: place_order(replica, replica), addresses)


def test_endpoints_that_are_exchanged_throughout_are_a_miss(path):
    record_program(path, place_order)
    with pytest.raises(shadowcap.MissingCall, match=f"recorded {REPLICA} +now {PRIMARY}"):
        replay_program(path, place_order, (REPLICA, PRIMARY))


@pytest.mark.parametrize("addresses", [(PRIMARY, IN_CI[0]), (IN_CI[0], PRIMARY), IN_CI])
def test_two_live_endpoints_cannot_share_a_recorded_one(path, addresses):
    def write_twice(first, second):
        first.put("a"), first.put("b"), second.put("c")

    record_program(path, write_twice, (PRIMARY, PRIMARY))
    with pytest.raises(shadowcap.MissingCall, match="another endpoint"):
        replay_program(path, write_twice, addresses)


def test_a_recorded_role_binds_to_itself_at_any_address(path):
    with shadowcap.record(path):
        place_order(Client(PRIMARY, "writer"), Client(PRIMARY, "reader"))
    with shadowcap.replay(path):
        place_order(Client(IN_CI[0], "ci_writer"), Client(IN_CI[0], "ci_reader"))
    with pytest.raises(shadowcap.MissingCall, match="recorded reader@.* now writer@"), shadowcap.replay(path):
        place_order(Client(IN_CI[0], "reader"), Client(IN_CI[0], "writer"))


def test_ignoring_the_server_qualifies_the_matching(path):
    record_program(path, place_order)
    with shadowcap.replay(path, profile=shadowcap.Profile(ignore=["server"])) as replay:
        place_order(Client(REPLICA), Client(REPLICA))
    assert replay.fidelity.matching.status == "qualified"


@both_environments
@pytest.mark.parametrize("keys", [("a", "b"), ("a", "a")], ids=["distinct", "equal"])
def test_endpoints_may_be_first_used_in_another_order(path, addresses, keys):
    def read_then_write(first, second, order=(0, 1)):
        for index in order:
            (first, second)[index].get(keys[index])
        first.put("x"), second.put("y")

    record_program(path, read_then_write)
    replay_program(path, lambda *clients: read_then_write(*clients, order=(1, 0)), addresses)


def test_equal_reads_get_the_result_of_their_own_endpoint(path):
    record_program(path, lambda first, second: (first.get("name"), second.get("name")))
    names = replay_program(path, lambda first, second: (second.get("name"), first.get("name")), RECORDED)
    assert names == (REPLICA, PRIMARY)


def test_every_change_of_endpoint_in_a_short_program_is_detected(path):
    """With new addresses, exactly the programs that are equal up to renaming and reordered reads pass."""
    steps = [("get", "k"), ("get", "k"), ("put", "k"), ("get", "k"), ("put", "j")]

    def run_steps(targets):
        return lambda *clients: [
            getattr(clients[target], name)(key) for target, (name, key) in zip(targets, steps, strict=True)
        ]

    def normalize(targets):
        return sorted(targets[:2]), list(targets[2:])

    for recorded in (0, 1, 0, 1, 1), (0, 1, 1, 1, 0), (0, 0, 1, 0, 0):
        record_program(path, run_steps(recorded))
        equivalent = normalize(recorded), normalize([1 - target for target in recorded])
        for targets in itertools.product((0, 1), repeat=len(steps)):
            try:
                replay_program(path, run_steps(targets), IN_CI)
            except shadowcap.ReplayError:
                assert normalize(targets) not in equivalent, (recorded, targets)
            else:
                assert normalize(targets) in equivalent, (recorded, targets)


@both_environments
@pytest.mark.parametrize("first_call", ["get", "put"])
def test_racing_workers_may_take_each_others_endpoint(path, addresses, first_call):
    def run_workers(*clients, order=(0, 1)):
        jobs = list(order)

        def run_job():
            index = jobs.pop(0)
            has_job.release()
            getattr(clients[index], first_call)("counter")
            clients[index].put(f"job {index}")

        has_job, threads = threading.Semaphore(0), [threading.Thread(target=run_job) for _ in clients]
        for thread in threads:
            thread.start()
            has_job.acquire()
        for thread in threads:
            thread.join()

    record_program(path, run_workers)
    replay_program(path, lambda *clients: run_workers(*clients, order=(1, 0)), addresses)


@both_environments
def test_a_shared_scope_distinguishes_its_endpoints(path, addresses):
    def load_names(first, second):
        with shadowcap.scope("cache", shared=True):
            return first.get("name"), second.get("name"), first.get("name"), first.put("seen")

    expected = record_program(path, load_names)
    assert replay_program(path, load_names, addresses) == expected
    with pytest.raises(shadowcap.MissingCall, match="another endpoint"):
        replay_program(
            path, lambda first, second: load_names(first, second) + load_names(second, first), addresses
        )


CLIENTS = {}


@shadowcap.entry
def read_stock():
    return CLIENTS["replica"].get("stock")


@shadowcap.entry
def write_order():
    return CLIENTS["primary"].put("order")


@pytest.mark.parametrize("source", ["record", "capture", "extract"])
def test_a_run_replayed_alone_knows_the_addresses_of_other_runs(tmp_path, source):
    journal = tmp_path / "journal"
    CLIENTS.update(primary=Client(PRIMARY), replica=Client(REPLICA))
    with (shadowcap.record if source == "record" else shadowcap.capture)(journal):
        read_stock(), write_order()
    _, run = shadowcap.open_journal(journal).runs()
    if source == "extract":
        from shadowcap._journal.write.journal_builder import extract_run

        extract_run(shadowcap.open_journal(journal), run.id, journal := tmp_path / "run.scap")
    for address in PRIMARY, IN_CI[0]:
        CLIENTS["primary"] = Client(address)
        with shadowcap.replay(journal, run=run.id):
            write_order()
    CLIENTS["primary"] = Client(REPLICA)
    with pytest.raises(shadowcap.MissingCall, match=f"now {REPLICA}"), shadowcap.replay(journal, run=run.id):
        write_order()


def test_one_runs_bindings_do_not_affect_another(path):
    CLIENTS.update(primary=Client(PRIMARY), replica=Client(REPLICA))
    with shadowcap.record(path):
        read_stock(), write_order()
    CLIENTS.update(primary=Client(IN_CI[0]), replica=Client(IN_CI[0]))
    with shadowcap.replay(path) as replay:
        read_stock(), write_order()
    assert replay.fidelity.passed


@pytest.mark.parametrize(
    ("address", "role"),
    [
        ("kv://ann:planted@host:1/0", ""),
        ("kv://ann:pla@nt/ed?planted@host:1", ""),
        ("planted@host:1", ""),
        ("kv://:planted@host:1", ""),
        ("host:1?auth=planted", ""),
        ("host:1?user=a@b&auth=planted", ""),
        ("/run/kv.sock?auth=planted", ""),
        ("host=kv password=planted", ""),
        ("Server=kv;Password=pl@planted", ""),
        ("host:1", "planted-in-the-environment"),
    ],
)
def test_no_secret_reaches_the_journal_through_an_endpoint(path, monkeypatch, address, role):
    monkeypatch.setenv("KV_TOKEN", "planted-in-the-environment")
    with shadowcap.record(path):
        Client(address, role).put("a")
    content = zstandard.ZstdDecompressor().stream_reader(path.read_bytes(), read_across_frames=True).read()
    assert b"@endpoint" in content and b"planted" not in content
    with shadowcap.replay(path):
        Client(address, role).put("a")


def test_roles_that_are_secrets_stay_distinct(path, monkeypatch):
    (
        monkeypatch.setenv("WRITE_TOKEN", "token-of-the-writer"),
        monkeypatch.setenv("READ_TOKEN", "token-of-the-reader"),
    )
    writer, reader = Client(PRIMARY, "token-of-the-writer"), Client(PRIMARY, "token-of-the-reader")
    with shadowcap.record(path):
        writer.get("a"), reader.get("b"), writer.put("c")
    with shadowcap.replay(path):
        reader.get("b"), writer.get("a"), writer.put("c")
    with pytest.raises(shadowcap.MissingCall, match="another endpoint"), shadowcap.replay(path):
        writer.get("a"), reader.get("b"), reader.put("c")


def test_stable_text_and_diff_show_a_moved_call_and_no_address(tmp_path):
    old, same, moved = (tmp_path / f"{name}.scap" for name in ("old", "same", "moved"))
    record_program(old, place_order)
    record_program(same, place_order, IN_CI)
    record_program(moved, lambda _, replica: place_order(replica, replica), IN_CI)
    old_text, same_text, moved_text = (
        run_shadowcap("dump", "--stable", journal_path).out for journal_path in (old, same, moved)
    )
    assert old_text == same_text and "server = <endpoint 2>" in old_text and "7000" not in old_text
    assert "kv.put" in moved_text and "server" not in moved_text
    assert run_shadowcap("diff", old, same).status == 0
    difference = run_shadowcap("diff", old, moved)
    assert difference.status == 1 and "server" in difference.out


def test_diff_pairs_endpoints_by_address_and_then_by_their_calls(tmp_path):
    old, reordered, exchanged = (tmp_path / f"{name}.scap" for name in ("old", "reordered", "exchanged"))
    record_program(old, lambda first, second: (first.get("a"), second.get("b")))
    record_program(reordered, lambda first, second: (second.get("b"), first.get("a")), IN_CI)
    record_program(exchanged, lambda first, second: (second.get("a"), first.get("b")))
    assert run_shadowcap("diff", old, reordered).status == 0
    assert run_shadowcap("diff", old, exchanged).status == 1


def test_a_run_with_a_cold_cache_loads_it_from_the_endpoint_that_it_uses(path):
    shards, names = list(map(Client, RECORDED)), {}

    @shadowcap.entry
    def write_to_shard(index):
        if index not in names:
            with shadowcap.scope("cache", shared=True):
                names[index] = shards[index].get("name")
        return shards[index].put(names[index])

    with shadowcap.record(path):
        for index in 0, 1, 1, 0:
            write_to_shard(index)
    shards[:] = map(Client, IN_CI)
    for run in shadowcap.open_journal(path).runs():
        names.clear()
        with shadowcap.replay(path, run=run.id):
            assert write_to_shard(**run.arguments)


@both_environments
def test_racing_threads_get_the_results_of_their_own_endpoints(path, addresses):
    def read_names(*clients, first_index=0):
        names, has_read = {}, threading.Event()

        def read_name(index):
            if index != first_index:
                has_read.wait(0.2)  # a replay blocks the other call until this one is made
            names[index] = clients[index].get("name")
            has_read.set()

        threads = [threading.Thread(target=read_name, args=(index,)) for index in range(2)]
        for method in threading.Thread.start, threading.Thread.join:
            for thread in threads:
                method(thread)
        return names

    expected = record_program(path, read_names)
    assert replay_program(path, lambda *clients: read_names(*clients, first_index=1), addresses) == expected
