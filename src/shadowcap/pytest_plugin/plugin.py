"""Registers the option, marker and fixture. Every pytest run imports this, so its imports must be fast."""

from typing import TYPE_CHECKING

import pluggy
import pytest

from shadowcap.pytest_plugin.report import REPORT_DATA_KEY, ReportData, SummaryReporter
from shadowcap.pytest_plugin.settings import PROJECT_SETTINGS_KEY, is_marked, read_project_settings

if TYPE_CHECKING:
    from shadowcap import Recording, Replay
    from shadowcap.pytest_plugin.runner import RunnerPlugin

_RUNNER_PLUGIN_NAME = "shadowcap-runner"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("shadowcap").addoption(
        "--shadowcap",
        choices=["replay", "record", "once", "off"],
        default="replay",
        help="What marked tests do: replay their journals (the default), record them again, "
        "record only those that are missing (once), or run live (off).",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "shadowcap(**settings): replay this test's calls from its journal.")
    config.stash[PROJECT_SETTINGS_KEY] = read_project_settings(config.rootpath)
    config.stash[REPORT_DATA_KEY] = ReportData()
    config.pluginmanager.register(SummaryReporter(config), "shadowcap-summary")


def pytest_collection_finish(session: pytest.Session) -> None:
    """Import and register `RunnerPlugin` if a marked test was collected."""
    config = session.config
    is_enabled = config.getoption("shadowcap") != "off" and not config.getoption("setupplan", False)
    if is_enabled and any(map(is_marked, session.items)):
        if not hasattr(pluggy, "Result"):  # added together with the hook wrappers that the runner uses
            raise pytest.UsageError(f"shadowcap needs pluggy 1.3 or later, not {pluggy.__version__}")
        from shadowcap.pytest_plugin.runner import RunnerPlugin

        if not config.pluginmanager.has_plugin(_RUNNER_PLUGIN_NAME):
            config.pluginmanager.register(RunnerPlugin(session), _RUNNER_PLUGIN_NAME)


@pytest.fixture
def shadowcap_session(request: pytest.FixtureRequest) -> "Recording | Replay | None":
    """Return the shadowcap session of the test. Requesting this fixture also marks the test.

    Use the session to call `Replay.provide` or `Replay.skip`. A test without the marker fails if it
    requests the fixture through `request.getfixturevalue()`.

    Returns:
        The started `Recording` or `Replay`, or None under `--shadowcap=off`.
    """
    if request.config.getoption("shadowcap") == "off":
        return None
    runner: RunnerPlugin | None = request.config.pluginmanager.get_plugin(_RUNNER_PLUGIN_NAME)
    if runner is None or runner.item_session is None:
        pytest.fail(
            "shadowcap_session was requested dynamically by an unmarked test: add @pytest.mark.shadowcap",
            pytrace=False,
        )
    return runner.item_session.ensure_started().session
