import asyncio
import io
import random
import sqlite3
import time
import uuid
from datetime import UTC, datetime, timedelta

import httpx
import pytest

import shadowcap
from tests.journal.support import write_killed_journal
from tests.tools.support import HOSTS, read_stable_dump


@pytest.fixture
def record_and_dump(path):
    def record(function, *args):
        with shadowcap.record(path, overwrite=True, hosts=HOSTS):
            result = function(*args)
            if asyncio.iscoroutine(result):
                asyncio.run(result)
        return read_stable_dump(path)

    return record


def make_port_returning(result):
    return shadowcap.wrap(lambda **_: result, resource="service", name="send_request")


class Cursor:
    def __init__(self, rows):
        self._rows = iter(rows)

    def fetch(self):
        return next(self._rows)


class Service:
    def __init__(self, delays):
        self.delays = delays

    async def login(self, user):
        await asyncio.sleep(self.delays[user])
        return {"token": uuid.uuid4().hex}

    async def query(self, token, request_id):
        return Cursor([request_id and "z", "a"])

    async def work(self, job):
        await asyncio.sleep(self.delays[job])
        return job * 2


def test_calls_and_handles_are_nested_under_their_run(record_and_dump):
    connect = shadowcap.wrap(sqlite3.connect, resource="db")

    @shadowcap.entry("roll")
    def roll(sides):
        with shadowcap.scope("dice"):
            return connect(":memory:").execute("select 1,\n2").fetchone()

    assert record_and_dump(roll, 6).splitlines() == [
        "run roll",
        "  sides = 6",
        "  db.connect  in roll/dice",
        "    args = [':memory:']",
        "    -> <Connection 1>",
        "  db <Connection 1>.execute  in roll/dice",
        "    args = [(",
        "      'select 1,\\n'",
        "      '2'",
        "    )]",
        "    -> <Cursor 1>",
        "  db <Cursor 1>.fetchone  in roll/dice",
        "    -> (1, 2)",
        "  -> (1, 2)",
    ]


def test_task_completion_order_does_not_affect_the_dump(record_and_dump):
    async def workload(delays):
        service = shadowcap.wrap(Service(delays), resource="service")

        async def query_as_user(user):
            cursor = await service.query((await service.login(user))["token"], uuid.uuid4())
            return cursor.fetch(), cursor.fetch()

        await asyncio.gather(*map(query_as_user, range(3)))

    text = record_and_dump(workload, [0.001, 0.01, 0.02])
    assert text == record_and_dump(workload, [0.02, 0.001, 0.01])
    assert text.count("<secret 3>") == 2
    assert text.index("-> 'z'") < text.index("-> 'a'")


def test_job_assignment_to_workers_does_not_affect_the_dump(record_and_dump):
    async def workload(delays):
        service, jobs = shadowcap.wrap(Service(delays), resource="service"), list(range(4))

        async def worker(number):
            while jobs:
                await service.work(jobs.pop())

        await asyncio.gather(worker(1), worker(2))

    text = record_and_dump(workload, [0, 0, 0, 0.03])
    assert text == record_and_dump(workload, [0, 0, 0.03, 0])
    assert text.count("service.work") == 4


def test_concurrent_runs_are_sorted_and_have_no_ids(record_and_dump):
    async def workload(delays):
        service = shadowcap.wrap(Service(delays), resource="service")

        @shadowcap.entry("job")
        async def job(number):
            return await service.work(number)

        async def run_delayed_job(number):
            await asyncio.sleep(delays[number])
            await job(number)

        await asyncio.gather(run_delayed_job(0), run_delayed_job(1))

    text = record_and_dump(workload, [0.001, 0.02])
    assert text == record_and_dump(workload, [0.02, 0.001])
    assert text.count("run job") == 2


def test_clock_and_random_values_are_masked(record_and_dump):
    def workload():
        time.sleep(random.random() / 1000)
        key = uuid.uuid4()
        until = datetime.now(UTC) + timedelta(hours=1)
        make_port_returning(None)(
            a=f"order/{key}", b=key.hex, c=time.time(), d=until.isoformat(), e=random.random()
        )

    text = record_and_dump(workload)
    assert text == record_and_dump(workload)
    for expected in ("'order/<uuid 1>'", "'<uuid 1>.hex'", "<time>", "'<now+1h>+00:00'", "<random 1>"):
        assert expected in text


@pytest.mark.parametrize(
    ("value", "other_value"),
    [
        (1, 1.0),
        ("1", 1),
        ([1, 2], [2, 1]),
        ([1], (1,)),
        ("a\n", "a\r\n"),
        ("x" * 5000 + "a", "x" * 5000 + "b"),
        (bytes(5000) + b"a", bytes(5000) + b"b"),
        (str(uuid.UUID(int=1)), str(uuid.UUID(int=2))),
        (2**80, 2**80 + 1),
        (ValueError("a"), KeyError("a")),
        (datetime(2020, 1, 1, microsecond=5), datetime(2020, 1, 1, microsecond=6)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_change_in_an_argument_or_result_changes_the_dump(record_and_dump, value, other_value):
    assert record_and_dump(lambda: make_port_returning(value)()) != record_and_dump(
        lambda: make_port_returning(other_value)()
    )
    assert record_and_dump(lambda: make_port_returning(0)(a=value)) != record_and_dump(
        lambda: make_port_returning(0)(a=other_value)
    )


def test_call_order_affects_the_dump_but_dict_and_set_order_do_not(record_and_dump):
    def workload(*values):
        for value in values:
            make_port_returning(0)(a=value)

    assert record_and_dump(workload, 1, 2) != record_and_dump(workload, 2, 1)
    assert record_and_dump(workload, {"a": 1, "b": {0, 8}}) == record_and_dump(
        workload, {"b": {8, 0}, "a": 1}
    )


def test_read_sizes_of_a_stream_argument_do_not_affect_the_dump(record_and_dump):
    def workload(size):
        upload = shadowcap.wrap(lambda file: len(file.read(size) + file.read()), resource="s", name="put")
        upload(io.BytesIO(b"hello world"))

    assert "fed b'hello world'" in record_and_dump(workload, 2) == record_and_dump(workload, 7)


def test_volatile_parts_of_an_http_exchange_are_omitted(record_and_dump, http_server):
    def workload(text="squeezed"):
        with httpx.Client(base_url=http_server.url) as client:
            client.get("/zipped", params={"text": text})
            client.get("/events")
            client.get("/image")

    text = record_and_dump(workload)
    assert text == record_and_dump(workload) != record_and_dump(workload, "pressed")
    assert text.splitlines()[:8] == [
        "api.GET",
        "  headers = {}",
        "  query = {'text': 'squeezed'}",
        "  url = 'http://api/zipped'",
        "  -> 200 'OK'",
        "  content-encoding: 'gzip'",
        "  content-type: 'application/json'",
        "  body {'text': 'squeezed'}",
    ]
    assert "    'data: 8\\n'" in text.splitlines()


def test_content_length_of_a_head_response_is_kept(record_and_dump, http_server):
    assert "  content-length: '256'" in record_and_dump(httpx.head, f"{http_server.url}/image").splitlines()


def test_control_characters_are_escaped(record_and_dump):
    text = "\x1b[2J\0secret\x011\0\u202e\nforged"

    def workload():
        with shadowcap.scope(text):
            shadowcap.wrap(lambda **_: {text: text}, resource=text, name=text)(**{text: text})

    output = record_and_dump(workload)
    assert all(line.isprintable() and not line.startswith("forged") for line in output.split("\n"))
    assert "<secret" not in output


def test_incomplete_journal_lists_its_problems_and_exits_0(run_cli, path):
    status, output, errors = run_cli("dump", "--stable", write_killed_journal(path))
    assert (status, errors, output) == (0, "", read_stable_dump(path) + "\n")
    assert "incomplete: the journal has no seal" in output
    assert "  never ended" in output
    assert run_cli("dump", "--stable", "--errors", path)[0] == 2
