"""Runs a test's scenario under a replay, in a process of its own."""

import asyncio
import inspect
import json
import runpy
import sys

import shadowcap


def call_scenario(scenario, *args):
    outcome = scenario(*args)
    return asyncio.run(outcome) if inspect.iscoroutine(outcome) else outcome


if __name__ == "__main__":
    source, name, journal, arguments = sys.argv[1:]
    scenario = runpy.run_path(source, run_name="scenario")[name]
    session, result, error = shadowcap.replay(journal), None, None
    try:
        with session:
            result = call_scenario(scenario, *json.loads(arguments))
    except shadowcap.ReplayError as raised:
        error = f"{type(raised).__name__}: {raised}"
    report = {"result": repr(result), "error": error, "fidelity": session.fidelity.to_dict()}
    print(json.dumps(report))
