"""The names that each public module exports, and their docstrings."""

import inspect
import re
from enum import Enum
from importlib import import_module
from typing import NoReturn, Protocol

import pytest

PUBLIC_NAMES = {
    "shadowcap": """
        AmbiguousCall Call Capture Dimension Fidelity IncompleteCapture Journal JournalError LiveCallBlocked
        MissingCall OutOfOrder OutcomeChanged Policy Profile Recording Replay ReplayAborted ReplayError Rule
        Run ShadowcapError Status UnusedCalls Verification attempt bypass capture entry open_journal operation
        port record register_codec replay scope stand_in unwrap verify wrap
    """,
    "shadowcap.adapters": "Endpoint Hook Line Translation Unsupported hook_library patch",
    "shadowcap.adapters.asgi": "ShadowcapMiddleware",
    "shadowcap.adapters.wsgi": "ShadowcapMiddleware",
    "shadowcap.adapters.inbound": """
        Description Response Server describe is_asgi is_request lifespan send_request send_request_async
    """,
    "shadowcap.definitions": """
        BlobStore DefinitionError DefinitionReport Finding FindingCode FsspecBlobStore IncompatibleDefinitions
        JournalStore RunMarker RunReport RunStatus RunStore RunsTable SQLStore SnapshotsTable Stage
        StageMarker StageRecord StagesTable StepLedger StepMarker StepsTable StoreError StoredRun
        VersionReport Workflow assert_shadow_compatible shadow_runs shadow_versions
    """,
    "shadowcap.shadow": """
        QUIT BenchmarkGate Build EventRecord FrameComparison FrameDifference FrameRecord LabSession LaneResult
        RolloutScorecard RolloutVerdict ShadowError ShadowRunConfig ShadowRunResult ShadowVerdict Tick
        TrafficResult compare compare_traffic frame_checksum run_lane
    """,
    "shadowcap.testing": "RecordedRun Reply",
}
# Users receive instances of these classes, and never call their constructors.
RETURNED_CLASSES = {
    "Call",
    "Capture",
    "LabSession",
    "Line",
    "Recording",
    "Replay",
    "Run",
    "RunMarker",
    "StageMarker",
    "StepMarker",
}


@pytest.mark.parametrize("module_name", PUBLIC_NAMES)
def test_module_exports_the_expected_names(module_name):
    module = import_module(module_name)
    assert module.__all__ == PUBLIC_NAMES[module_name].split()
    assert [name for name in module.__all__ if name != "QUIT" and not callable(getattr(module, name))] == []


def iter_public_callables(module):
    """Yield each exported function and class, and the classes' public methods."""
    for name in module.__all__:
        exported = getattr(module, name)
        if inspect.isfunction(exported) or inspect.isclass(exported):
            yield name, exported
        if inspect.isclass(exported):
            for method_name, method in inspect.getmembers(exported, callable):
                is_ours = (getattr(method, "__module__", None) or "").startswith("shadowcap")
                if is_ours and not method_name.startswith("_"):
                    yield f"{name}.{method_name}", method


def find_undocumented_parts(target):
    docstring = inspect.getdoc(target)
    if not docstring or docstring.startswith(f"{target.__name__}("):  # as dataclass and NamedTuple generate
        return ["docstring"]
    if inspect.isclass(target) and (
        target.__name__ in RETURNED_CLASSES or issubclass(target, Enum) or Protocol in target.__bases__
    ):
        return []
    try:
        signature = inspect.signature(target)
    except ValueError:  # a class with a built-in constructor
        return []
    if inspect.isclass(target):
        docstring += inspect.getdoc(target.__init__) or ""
    missing = [
        name
        for name in signature.parameters
        if name not in ("self", "cls") and not re.search(rf"\b{name}\b", docstring)
    ]
    has_result = inspect.isroutine(target) and signature.return_annotation not in (None, "None", NoReturn)
    return missing + ["result"] * (has_result and not re.search(r"\b([Rr]eturn|[Yy]ield)s?\b", docstring))


@pytest.mark.parametrize("module_name", PUBLIC_NAMES)
def test_docstrings_cover_every_parameter_and_result(module_name):
    callables = dict(iter_public_callables(import_module(module_name)))
    assert callables
    assert {
        name: parts for name, target in callables.items() if (parts := find_undocumented_parts(target))
    } == {}
