"""The plugin's terminal summary: journal counts, fidelity, and stale and orphaned journals."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from shadowcap._tools.journal_names import make_safe_filename
from shadowcap.pytest_plugin.settings import (
    FIXTURES_DIRECTORY,
    JOURNAL_SUFFIX,
    PROJECT_SETTINGS_KEY,
    format_path,
    get_test_journal_path,
    is_marked,
)

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

    from shadowcap import Fidelity


_SELECTION_OPTIONS = ("keyword", "markexpr", "deselect", "lf", "stepwise", "ignore", "ignore_glob")

_MAX_LISTED_JOURNALS = 10
_COUNTED_CATEGORIES = ("replayed", "recorded", "missing", "not saved")
_CATEGORY_HEADINGS = {
    "stale": "Stale journals, to record again:",
    "changed": "Fixtures whose recorded results changed. If tests depend on those, "
    "record them all in one run, without xdist:",
}


class ReportData:
    """The report of one process, as plain data that an xdist worker can send.

    `categories` maps a category, such as "stale", to a detail message for each journal path.
    """

    def __init__(self) -> None:
        self.categories: defaultdict[str, dict[str, str]] = defaultdict(dict)

    def add_entry(self, category: str, journal: str | Path, detail: str = "") -> None:
        self.categories[category][str(journal)] = detail

    def add_fidelity(self, journal: str | Path, fidelity: "Fidelity") -> None:
        self.add_entry("replayed", journal)
        for dimension in fidelity:
            if dimension.status != "exact":
                self.add_entry(
                    f"{dimension.name} {dimension.status}", journal, "".join(dimension.reasons[:1])
                )

    def merge_categories(self, categories: Mapping[str, Mapping[str, str]]) -> None:
        for category, journals in categories.items():
            self.categories[category].update(journals)


REPORT_DATA_KEY = pytest.StashKey[ReportData]()


class SummaryReporter:
    """Merges the `ReportData` of all processes, and prints the summary at the end of the run."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._report_data = config.stash[REPORT_DATA_KEY]
        self._directory_name = config.stash[PROJECT_SETTINGS_KEY]["directory"]
        self._journal_directories: set[Path] = set()
        self._visited_directories: set[Path] = set()

    def pytest_collect_file(self, file_path: Path) -> None:
        """Find journal directories among the parents of `file_path`. pytest 7 has no directory hook."""
        for parent in file_path.parents:
            if parent in self._visited_directories or not parent.is_relative_to(self._config.rootpath):
                break
            self._visited_directories.add(parent)
            if (parent / self._directory_name).is_dir():
                self._journal_directories.add(parent / self._directory_name)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._report_data.add_entry("partial", "collection failed")
        elif report.skipped:
            # The module may contain marked tests, and they did not pass.
            self._report_data.add_entry("marked", report.nodeid)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        if items:
            self._report_data.add_entry("partial", "tests were deselected")

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        config = self._config
        was_stopped = session.shouldstop or session.shouldfail or exitstatus == pytest.ExitCode.INTERRUPTED
        if was_stopped or _has_test_selection(config):
            self._report_data.add_entry("partial", "not every test ran")
        elif config.getoption("shadowcap") != "off" and any(map(is_marked, getattr(session, "items", ()))):
            _add_orphan_candidates(session, self._journal_directories, self._report_data)
        if hasattr(config, "workeroutput"):
            config.workeroutput["shadowcap"] = dict(self._report_data.categories)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        crash_categories = {"partial": {"a worker crashed": ""}}
        self._report_data.merge_categories(
            getattr(node, "workeroutput", {}).get("shadowcap", crash_categories)
        )

    def pytest_terminal_summary(self, terminalreporter: "TerminalReporter") -> None:
        lines = list(self._format_summary())
        if lines:
            terminalreporter.write_sep("=", "shadowcap")
        for line in lines:
            terminalreporter.write_line(line)

    def _format_summary(self) -> Iterator[str]:
        categories = self._report_data.categories
        if counts := [
            f"{len(categories[category])} {category}"
            for category in _COUNTED_CATEGORIES
            if categories[category]
        ]:
            yield f"journals: {', '.join(counts)}"
        if categories["replayed"]:
            yield from self._format_fidelity()
        for category, heading in _CATEGORY_HEADINGS.items():
            yield from self._format_listing(heading, categories[category])
        yield from self._format_listing(
            "Orphaned journals, which no test uses:", dict.fromkeys(_find_orphans(self._report_data), "")
        )

    def _format_fidelity(self) -> Iterator[str]:
        categories = self._report_data.categories
        inexact = sorted(name for name in categories if name.endswith((" qualified", " failed", " unknown")))
        exact = set(categories["replayed"]).difference(*(categories[name] for name in inexact))
        yield f"fidelity: {len(exact)} of {len(categories['replayed'])} exact in every dimension"
        for name in inexact:
            journals = categories[name]
            yield f"  {name} in {len(journals)}: {journals[min(journals)]}".removesuffix(": ")
            if self._config.getoption("verbose") > 0:
                yield from (f"  {row}" for row in self._format_rows(journals))

    def _format_listing(self, heading: str, journals: Mapping[str, str]) -> Iterator[str]:
        rows = self._format_rows(journals)
        if self._config.getoption("verbose") < 1 and len(rows) > _MAX_LISTED_JOURNALS:
            rows[_MAX_LISTED_JOURNALS:] = [f"  and {len(rows) - _MAX_LISTED_JOURNALS} more, which -v shows"]
        yield from [heading, *rows] if rows else ()

    def _format_rows(self, journals: Mapping[str, str]) -> list[str]:
        return [
            f"  {format_path(self._config, path)}  {journals[path]}".rstrip() for path in sorted(journals)
        ]


def _has_test_selection(config: pytest.Config) -> bool:
    return any(config.getoption(name, None) for name in _SELECTION_OPTIONS) or any(
        "::" in arg for arg in config.args
    )


def _add_orphan_candidates(session: pytest.Session, directories: set[Path], report_data: ReportData) -> None:
    """Add the journals that no collected test owns, and all fixture journals, whose use is known later."""
    owned = {get_test_journal_path(item) for item in session.items if is_marked(item)}
    modules = {item.path for item in session.items}
    for journal in owned:
        report_data.add_entry("marked", journal)
    for directory in directories:
        uncollected = _find_uncollected_modules(directory, modules)
        for subdirectory in directory.iterdir():
            if subdirectory.name == FIXTURES_DIRECTORY:
                if _is_fully_collected(session, directory.parent):
                    _add_entries("fixture", set(_list_journals(subdirectory)), report_data)
            elif subdirectory.name not in uncollected:
                _add_entries("unowned", set(_list_journals(subdirectory)) - owned, report_data)
                _add_entries("fixture", set(_list_journals(subdirectory / FIXTURES_DIRECTORY)), report_data)


def _find_orphans(report_data: ReportData) -> list[str]:
    """Return the journals that no test uses, or an empty list if only some of the tests ran."""
    categories = report_data.categories
    if categories["partial"] or not categories["marked"]:
        return []
    # A test that failed or was skipped may not have set up all its fixtures.
    all_passed = categories["marked"].keys() <= categories["passed"].keys()
    unused = categories["fixture"].keys() - categories["used"].keys() if all_passed else ()
    return sorted(journal for journal in (*categories["unowned"], *unused) if Path(journal).exists())


def _find_uncollected_modules(directory: Path, collected: set[Path]) -> set[str]:
    """Return the journal subdirectory names of the modules that exist but were not `collected`."""
    return {make_safe_filename(path.stem) for path in directory.parent.glob("*.py") if path not in collected}


def _is_fully_collected(session: pytest.Session, directory: Path) -> bool:
    config = session.config
    if config.args_source is pytest.Config.ArgsSource.TESTPATHS:
        return True
    return any(directory.is_relative_to(config.invocation_params.dir / arg) for arg in config.args)


def _list_journals(directory: Path) -> Iterator[Path]:
    return directory.glob(f"*{JOURNAL_SUFFIX}")


def _add_entries(category: str, journals: set[Path], report_data: ReportData) -> None:
    for journal in journals:
        report_data.add_entry(category, journal)
