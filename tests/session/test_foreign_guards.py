"""The guards and mocks of a test neither break a session nor hide a missing call."""

import contextlib

import pytest

import shadowcap
from shadowcap._replay.mismatch_report import MismatchReport
from shadowcap._replay.results import ResultBuilder
from tests.support.fakes import create_store

PROGRAM = """
    import asyncio, contextlib, os, sys, warnings
    from unittest import mock
    import httpx, shadowcap
    from tests.support.random_server import HOSTS, serve_random_bytes

    guard_name, position = sys.argv[1:]

    @contextlib.contextmanager
    def guard():
        if guard_name == "blockbuster":
            from blockbuster import blockbuster_ctx
            with blockbuster_ctx():
                yield
        elif guard_name == "pyfakefs":
            from pyfakefs.fake_filesystem_unittest import Patcher
            with Patcher():
                yield
        else:
            with (
                mock.patch("builtins.open", side_effect=RuntimeError("open")),
                mock.patch("os.getcwd", side_effect=RuntimeError("getcwd")),
                warnings.catch_warnings(action="error"),
            ):
                yield

    async def run_guarded(create_session, job):
        with contextlib.ExitStack() as stack:
            for create in (guard, create_session)[:: 1 if position == "outside" else -1]:
                stack.enter_context(create())
            return await job()

    async def fetch():
        return await asyncio.gather(*(get(index) for index in range(2)))

    async def get(index):
        return len((await client.get(f"{url}/{index}", headers={"Connection": "close"})).content)

    async def swallow_miss():
        with contextlib.suppress(Exception):
            await client.post(f"{url}/charge")
        return await fetch()

    with serve_random_bytes(600_000) as url:
        client = httpx.AsyncClient()
        asyncio.run(get(0))  # httpx imports its transport lazily
        live = asyncio.run(run_guarded(lambda: shadowcap.record("run.scap", hosts=HOSTS), fetch))
    assert asyncio.run(run_guarded(lambda: shadowcap.replay("run.scap"), fetch)) == live == [600_000] * 2
    try:
        asyncio.run(run_guarded(lambda: shadowcap.replay("run.scap"), swallow_miss))
    except shadowcap.MissingCall as error:
        assert error.__cause__ is None and "called at" in str(error), repr(error.__cause__)
        print("missed")

    @shadowcap.entry("job")
    async def run_job():
        return send()

    send = shadowcap.wrap(lambda: 1, name="send")
    asyncio.run(run_guarded(lambda: shadowcap.capture("capture"), run_job))
    print([run.complete for run in shadowcap.open_journal("capture").runs()])
"""


@pytest.mark.parametrize("position", ["outside", "inside"])
@pytest.mark.parametrize("guard_name", ["blockbuster", "pyfakefs", "mocks"])
def test_sessions_in_a_coroutine_work_under_a_guard(run_python, guard_name, position):
    assert run_python(PROGRAM, guard_name, position).stdout == "missed\n[True]\n"


def raise_error(*args):
    raise RuntimeError("injected")


def test_a_miss_is_stored_even_if_its_message_cannot_be_built(path, monkeypatch):
    monkeypatch.setattr(MismatchReport, "format_message", raise_error)
    with shadowcap.record(path):
        pass
    with (
        pytest.raises(shadowcap.MissingCall, match=r"store\.put"),
        shadowcap.replay(path),
        contextlib.suppress(Exception),
    ):
        create_store().put("a")


@pytest.mark.parametrize("is_fast_path", [True, False])
def test_a_swallowed_internal_error_fails_the_replay(path, monkeypatch, is_fast_path):
    db = create_store()
    call = db.poll if is_fast_path else db.ping
    with shadowcap.record(path):
        call()
    monkeypatch.setattr(ResultBuilder, "decode_result", raise_error)
    with (
        pytest.raises(shadowcap.ReplayError, match="interrupted by RuntimeError"),
        shadowcap.replay(path) as replay,
        contextlib.suppress(Exception),
    ):
        call()
    assert not replay.fidelity.passed
