"""Shadow runs on recorded traffic.

Each run is replayed twice in the baseline build and once in the candidate. A field that differs between the
two baseline replays is noise, and does not count against the candidate.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from glob import escape
from importlib.machinery import PathFinder
from typing import Any, Final, NamedTuple, Unpack

from shadowcap._codec import tags
from shadowcap._codec.comparison import Difference, find_differences, find_opaque_paths, get_comparison_key
from shadowcap._codec.field_paths import FieldPaths, join_path, remove_fields
from shadowcap._codec.formatting import format_tree
from shadowcap._codec.msgpack_io import TaggedNode, Tree, unpack_tree
from shadowcap._config import Profile
from shadowcap._journal.read.models import Run
from shadowcap._journal.read.storage import open_storage
from shadowcap._journal.reader import Journal, open_journal
from shadowcap._session.options import SessionOptions, validate_options
from shadowcap._tools.application.results import EntryOutcome, ObservedBuildCall, RunResult
from shadowcap._tools.application.worker_process import DEFAULT_TIMEOUT_SECONDS, Build, replay_in_subprocess
from shadowcap._tools.run_summary import get_request_description
from shadowcap._tools.verify import list_journal_damage, split_into_shards
from shadowcap.adapters.inbound import is_request
from shadowcap.adapters.inbound.runs import normalize_outcome
from shadowcap.shadow.config import ShadowError
from shadowcap.shadow.evidence import begin_evidence, finish_evidence, format_line
from shadowcap.shadow.frames import FrameDifference
from shadowcap.shadow.results import Noise, RunComparison, TrafficResult, TrafficVerdict, generalize_indexes

OUTCOME_SOURCE: Final = "outcome"
ORDER_SUFFIX: Final = " (order)"
_LIST_COLUMNS: Final = 60

# Noise at one of these paths makes the run UNDECIDED, since too little remains to compare.
_OUTCOME_ROOT_PATHS: Final = frozenset({"return", "raise"})
_RESPONSE_ROOT_PATHS: Final = _OUTCOME_ROOT_PATHS | {"return.status", "return.body", "return.body.sha256"}
MIN_FAILING_STATUS: Final = 400
_MAX_DIFFERENCES: Final = 20
_ERROR_COLUMNS: Final = 80
_ABSENT_VALUES: Final = ("absent", "None")

_MAX_REPLAY_ROUNDS: Final = 20
# The candidate also uses the first seed: two replays often agree on a small set's order by chance, so that
# order would not be detected as noise.
_HASH_SEEDS: Final = (1, 2)


class ComparedField(NamedTuple):
    """A field of an outcome or a call. `source` is `OUTCOME_SOURCE`, or the call's "resource.operation"."""

    source: str
    path: str


class RunReplays(NamedTuple):
    """The replays of one run, in which `excluded_fields` were excluded from call matching."""

    first: RunResult
    second: RunResult
    candidate: RunResult
    excluded_fields: frozenset[ComparedField]


class _FieldChange(NamedTuple):
    """A difference in the candidate. If `may_be_noise`, it is discarded when `field` is noisy."""

    field: ComparedField
    difference: Difference
    may_be_noise: bool


class _PendingComparison(NamedTuple):
    """A provisional result. `verdict` applies if all of `changes` turn out to be noise."""

    run: str
    name: str
    verdict: TrafficVerdict
    cause: str = ""
    message: str = ""
    changes: tuple[_FieldChange, ...] = ()


def compare_traffic(
    captures: str | os.PathLike[str],
    baseline: Build | str,
    candidate: Build | str,
    *,
    ignore: Iterable[str] = (),
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    evidence: str | os.PathLike[str] | None = None,
    **options: Unpack[SessionOptions],
) -> TrafficResult:
    """Replay recorded runs in two builds of an application, and compare their calls and outcomes.

    Each run is replayed twice in `baseline`, to detect noise, and once in `candidate`, all in subprocesses.

    Args:
        captures: A journal or a capture directory.
        baseline: The deployed build, as a `Build` or as "module:app" in the current directory.
        candidate: The new build, in either form.
        ignore: Paths of fields to exclude from the comparison, in call arguments or under "return".
        timeout: The time limit for one run, in seconds.
        evidence: The path of the evidence file to write, or None to write none.
        **options: Session options, such as `secret_names` and `allow`, as for `shadowcap.replay`.

    Returns:
        The verdict of each run, and the noise that was found.

    Raises:
        ShadowError: `timeout` is out of range, a build's directory does not contain its module, or `evidence`
            cannot be written.
        JournalError: `captures` cannot be read.
        TypeError: An option is unknown.
    """
    if not 0 < timeout < 1e6:
        raise ShadowError(f"timeout must be between 0 and 1,000,000 seconds, not {timeout!r}")
    if evidence is not None:
        begin_evidence(evidence, "traffic")
    source, builds = os.fspath(captures), (_resolve_build(baseline), _resolve_build(candidate))
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    replayer = _BuildReplayer(source, builds, ignored, timeout=timeout, **validate_options(options))
    if (directory := open_storage(source)).is_directory() and not directory.list_journals():
        result = TrafficResult(source, *builds, (), (), ())
    else:
        journal = open_journal(source)
        result = TrafficResult(
            source, *builds, *_classify_runs(journal, replayer, ignored), tuple(list_journal_damage(journal))
        )
    if evidence is not None:
        lines = (format_line("run", **run.to_dict()) for run in result.runs)
        finish_evidence(evidence, "traffic", lines, result.summary())
    return result


def _classify_runs(
    journal: Journal, replayer: "_BuildReplayer", ignored: list[str]
) -> tuple[tuple[RunComparison, ...], tuple[Noise, ...]]:
    sessions = [list(session_journal.runs()) for session_journal in journal.parts()]
    runs = [run for session in sessions for run in session]
    requests, successes = (
        {run.id for run in filter(predicate, runs)} for predicate in (is_request, _has_succeeded)
    )
    classifier = RunClassifier(ignored, requests, successes)
    for batch in split_into_shards([[run.id for run in session] for session in sessions], 1):
        for replays in replayer.replay_runs(batch):
            classifier.add_replays(replays)
    return classifier.build_results(run.id for run in runs)


def _has_succeeded(run: Run) -> bool:
    request = get_request_description(run)
    return not run.failed and (request is None or (request.status or 0) < MIN_FAILING_STATUS)


def _resolve_build(build: Build | str) -> Build:
    """Return `build` with an absolute directory, after checking that the directory contains its module."""
    build = Build(build) if isinstance(build, str) else build
    if not os.path.isdir(build.directory):
        raise ShadowError(f"{build.directory} is not a directory")
    directory, package = os.path.realpath(build.directory), re.split("[.:]", build.app)[0]
    # Python would fall back to an installed copy, which may be the other build.
    if (
        build.python is None
        and directory != os.getcwd()
        and PathFinder.find_spec(package, [directory]) is None
    ):
        raise ShadowError(
            f"there is no module {package} in {build.directory}; pass the directory that contains it"
        )
    return build._replace(directory=directory)


class _BuildReplayer:
    """Replays runs in both builds. `settings` are keyword arguments of `replay_in_subprocess`."""

    def __init__(self, source: str, builds: tuple[Build, Build], ignored: list[str], **settings: Any) -> None:
        self._source = source
        self._baseline, self._candidate = builds
        self._ignored = ignored
        self._settings = settings

    def replay_runs(
        self,
        run_ids: Sequence[str],
        excluded_fields: frozenset[ComparedField] = frozenset(),
        round_number: int = 1,
    ) -> Iterator[RunReplays]:
        """Yield the replays of each of `run_ids`.

        A noisy argument fails a replay at that call, so the runs of that entry point are replayed again in
        the next round, with the argument added to `excluded_fields`.
        """
        with ThreadPoolExecutor(2) as executor:
            first, second = executor.map(
                partial(self._replay_build, self._baseline, run_ids, excluded_fields), _HASH_SEEDS
            )
        noise = _group_noise_by_name(first, second) if round_number < _MAX_REPLAY_ROUNDS else {}
        groups: dict[frozenset[ComparedField], list[str]] = defaultdict(list)
        for result in first:
            groups[excluded_fields.union(noise.get(result.name, ()))].append(result.run)
        if stable_ids := set(groups.pop(excluded_fields, ())):
            # Replay all runs, so that each has the same predecessors as in the baseline.
            candidate = self._replay_build(self._candidate, run_ids, excluded_fields, _HASH_SEEDS[0])
            results_by_run = zip(first, second, candidate, strict=True)
            yield from (
                RunReplays(*results, excluded_fields)
                for results in results_by_run
                if results[0].run in stable_ids
            )
        for fields, noisy_ids in groups.items():
            yield from self.replay_runs(noisy_ids, fields, round_number + 1)

    def _replay_build(
        self, build: Build, run_ids: Sequence[str], excluded_fields: frozenset[ComparedField], hash_seed: int
    ) -> list[RunResult]:
        rules = defaultdict(list, {"*": list(self._ignored)})
        for operation, path in excluded_fields:
            rules[escape(operation)].append(path.removesuffix(ORDER_SUFFIX))
        profile = Profile(ignore=rules, outcome="assert")
        return list(
            replay_in_subprocess(
                build,
                self._source,
                run_ids,
                profile=profile,
                observe=True,
                hash_seed=hash_seed,
                **self._settings,
            )
        )


def _group_noise_by_name(first: list[RunResult], second: list[RunResult]) -> dict[str, set[ComparedField]]:
    noise: dict[str, set[ComparedField]] = defaultdict(set)
    for first_result, second_result in zip(first, second, strict=True):
        if "failed" in (first_result.verdict, second_result.verdict):
            noise[first_result.name].update(find_call_noise(first_result, second_result))
    return noise


class RunClassifier:
    """Assigns a verdict to each run.

    Noise in one run applies to all runs of that entry point, since two replays may agree by chance.
    """

    def __init__(self, ignore: Sequence[str], request_ids: set[str], succeeded_ids: set[str]) -> None:
        self._ignored = ignore
        self._request_ids = request_ids
        self._succeeded_ids = succeeded_ids
        self._pending: dict[str, _PendingComparison] = {}
        self._noise: dict[str, set[ComparedField]] = defaultdict(set)
        self._noisy_run_counts: Counter[tuple[str, str, str]] = Counter()

    def add_replays(self, replays: RunReplays) -> None:
        self._pending[replays.first.run] = self._compare_replays(*replays)

    def build_results(self, run_ids: Iterable[str]) -> tuple[tuple[RunComparison, ...], tuple[Noise, ...]]:
        noise = (Noise(*key, runs) for key, runs in self._noisy_run_counts.most_common())
        return tuple(self._resolve_comparison(self._pending[run]) for run in run_ids), tuple(noise)

    def _compare_replays(
        self,
        first: RunResult,
        second: RunResult,
        candidate: RunResult,
        excluded_fields: frozenset[ComparedField],
    ) -> _PendingComparison:
        run, name = first.run, first.name
        for result in first, second:
            if result.verdict != "passed" or result.outcome is None:
                cause_prefix = "the baseline does not replay it: " * (result.verdict == "failed")
                return _PendingComparison(run, name, "UNDECIDED", cause_prefix + result.cause, result.message)
        assert first.outcome is not None
        if run in self._succeeded_ids and (failure := self._describe_failure(run, first.outcome)):
            # Two builds that both lack a file or a setting fail identically, which proves nothing.
            return _PendingComparison(
                run, name, "UNDECIDED", f"it succeeded when recorded, and the baseline {failure}"
            )
        if candidate.verdict != "passed" or candidate.outcome is None:
            verdict: TrafficVerdict = "DIVERGED" if candidate.verdict == "failed" else "UNDECIDED"
            return _PendingComparison(run, name, verdict, candidate.cause, candidate.message)
        old, repeated, new = (
            self._decode_outcome(run, result.outcome) for result in (first, second, candidate)
        )
        ignore = _compile_ignore_rules(*self._ignored, *first.outcome.ignore, *candidate.outcome.ignore)
        varying_paths = {change.path for change in diff_values(old, repeated, ignore)}
        undecided_reason = self._get_undecided_reason(run, old, varying_paths, ignore)
        self._add_noise(
            name,
            {
                *find_call_noise(first, second),
                *(ComparedField(OUTCOME_SOURCE, path) for path in varying_paths if not undecided_reason),
            },
        )
        field_changes = [
            _FieldChange(field, difference, not _is_absent(difference))
            for field, difference in diff_excluded_arguments(first, candidate, excluded_fields)
        ]
        field_changes += _diff_outcomes(
            old, repeated, new, varying_paths if undecided_reason else set(), ignore
        )
        return _PendingComparison(
            run,
            name,
            "UNDECIDED" if undecided_reason else "MATCH",
            undecided_reason,
            "",
            tuple(field_changes),
        )

    def _decode_outcome(self, run: str, outcome: EntryOutcome | None) -> Tree:
        assert outcome is not None
        value = unpack_tree(outcome.packed)
        key = "raise" if outcome.raised else "return"
        return {key: normalize_outcome(value) if run in self._request_ids else value}

    def _describe_failure(self, run: str, outcome: EntryOutcome) -> str:
        match unpack_tree(outcome.packed):
            case error if outcome.raised:
                return f"raises {format_tree(error, _ERROR_COLUMNS)}"
            case {"status": int(status)} if run in self._request_ids and status >= MIN_FAILING_STATUS:
                return f"responds with status {status}"
        return ""

    def _get_undecided_reason(
        self, run: str, outcome: Tree, varying_paths: set[str], ignore: FieldPaths
    ) -> str:
        for path, description in find_opaque_paths(outcome, ignore):
            return f"{path} is {description}, which is not data; ignore it, or use register_codec"
        for path in sorted(
            varying_paths & (_RESPONSE_ROOT_PATHS if run in self._request_ids else _OUTCOME_ROOT_PATHS)
        ):
            return f"all of {path} varies by itself in the baseline; ignore it to compare the rest"
        return ""

    def _add_noise(self, name: str, fields: set[ComparedField]) -> None:
        self._noise[name] |= fields
        self._noisy_run_counts.update({(name, source, generalize_indexes(path)) for source, path in fields})

    def _resolve_comparison(self, pending: _PendingComparison) -> RunComparison:
        noise = self._noise[pending.name]
        significant = [
            change for change in pending.changes if not (change.may_be_noise and change.field in noise)
        ]
        if not significant:
            return RunComparison(*pending[:5], ())
        frame_differences = (
            FrameDifference(" ".join(field), *difference[1:]) for field, difference, _ in significant
        )
        cause = f"{generalize_indexes(' '.join(significant[0].field))} differs"
        return RunComparison(
            pending.run, pending.name, "DIVERGED", cause, "", tuple(frame_differences)[:_MAX_DIFFERENCES]
        )


def diff_values(old: Tree, new: Tree, ignore: FieldPaths | None = None) -> list[Difference]:
    """Return the differences between two trees. A reordered list's path ends in `ORDER_SUFFIX`."""
    value_differences: list[Difference] = []
    old = remove_fields(old, ignore)
    new = _align_order(old, remove_fields(new, ignore), "", value_differences)
    value_differences += find_differences(old, new)
    # Compare in both directions, since a wildcard in the first tree matches anything in the second.
    seen_paths = {change.path for change in value_differences}
    return value_differences + [
        Difference(path, old_value, new_value)
        for path, new_value, old_value in find_differences(new, old)
        if path not in seen_paths
    ]


def _align_order(old: Tree, new: Tree, path: str, reordered: list[Difference]) -> Any:
    """Return `new` with each permuted list in the order of `old`, and add those lists to `reordered`."""
    if type(old) is type(new) is dict:
        return {
            key: _align_order(old.get(key), item, join_path(path, str(key)), reordered)
            for key, item in new.items()
        }
    if type(old) is type(new) is TaggedNode and old.tag is new.tag and old.tag.shape == tags.WRAPPER:
        parts = zip(old.contents, new.contents, strict=True)
        return new.with_contents([_align_order(*pair, path, reordered) for pair in parts])
    if type(old) is type(new) is TaggedNode and old.tag is new.tag is tags.TUPLE:
        return new.with_contents(_align_order(old.parts, new.parts, path, reordered))
    if not (type(old) is type(new) is list and len(old) == len(new)):
        return new
    old_keys, new_keys = list(map(get_comparison_key, old)), list(map(get_comparison_key, new))
    if old_keys != new_keys and Counter(old_keys) == Counter(new_keys):
        reordered.append(
            Difference(path + ORDER_SUFFIX, format_tree(old, _LIST_COLUMNS), format_tree(new, _LIST_COLUMNS))
        )
        return old
    return [
        _align_order(old[index], item, join_path(path, index), reordered) for index, item in enumerate(new)
    ]


def find_call_noise(first: RunResult, second: RunResult) -> Iterator[ComparedField]:
    """Yield the argument fields that differ between two replays in one build.

    Within one build, a branch makes its calls in the same order in each replay.
    """
    second_groups = _group_calls(second.calls, by_branch=True)
    for key, calls in _group_calls(first.calls, by_branch=True).items():
        for old, new in zip(calls, second_groups.get(key, ()), strict=False):
            if old != new:
                paths = (change.path for change in diff_values(unpack_tree(old), unpack_tree(new)))
                yield from (
                    ComparedField(key[0], path)
                    for path in paths
                    if _is_field_path(path.removesuffix(ORDER_SUFFIX))
                )


def diff_excluded_arguments(
    baseline: RunResult, candidate: RunResult, excluded_fields: frozenset[ComparedField]
) -> Iterator[tuple[ComparedField, Difference]]:
    """Yield the differences in the `excluded_fields` of calls. The replays have matched all other fields."""
    candidate_groups = _group_calls((call for call in candidate.calls if not call.shared), by_branch=False)
    for key, calls in _group_calls(
        (call for call in baseline.calls if not call.shared), by_branch=False
    ).items():
        if paths := [path.removesuffix(ORDER_SUFFIX) for source, path in excluded_fields if source == key[0]]:
            rule = FieldPaths(paths)
            for old, new in zip(
                *(_sort_calls(side, rule) for side in (calls, candidate_groups.get(key, []))), strict=False
            ):
                matched_paths = {change.path for change in diff_values(old, new, rule)}
                yield from (
                    (ComparedField(key[0], change.path), change)
                    for change in diff_values(old, new)
                    if change.path not in matched_paths
                )


def _group_calls(
    calls: Iterable[ObservedBuildCall], by_branch: bool
) -> dict[tuple[str, str, str], list[bytes]]:
    groups = defaultdict(list)
    for call in calls:
        groups[f"{call.resource}.{call.operation}", call.scope, call.branch * by_branch].append(
            call.arguments
        )
    return groups


def _sort_calls(calls: list[bytes], rule: FieldPaths) -> list[Tree]:
    """Sort `calls` by their matched arguments, to pair them even if branches interleave differently."""
    return sorted(map(unpack_tree, calls), key=lambda arguments: hash(get_comparison_key(arguments, rule)))


@lru_cache(4096)
def _is_field_path(path: str) -> bool:
    try:
        return bool(FieldPaths([path]))
    except ValueError:
        return False


@lru_cache(256)
def _compile_ignore_rules(*paths: str) -> FieldPaths:
    """Compile the ignored `paths`. As in a replay, a path under "return" also applies to an exception."""
    return FieldPaths([*paths, *("raise" + path[6:] for path in paths if path.startswith("return."))])


def _diff_outcomes(
    old: Tree, repeated: Tree, new: Tree, undecided_paths: set[str], ignore: FieldPaths
) -> Iterator[_FieldChange]:
    outcome_differences = [
        change for change in diff_values(old, new, ignore) if change.path not in undecided_paths
    ]
    absent_in_baseline = (
        {change.path for change in diff_values(old, repeated, ignore) if _is_absent(change)}
        if outcome_differences
        else ()
    )
    for change in outcome_differences:
        yield _FieldChange(
            ComparedField(OUTCOME_SOURCE, change.path),
            change,
            change.path in absent_in_baseline or not _is_absent(change),
        )


def _is_absent(difference: Difference) -> bool:
    """Return whether either side lacks the field. A noisy field may have any value, but must be present."""
    return difference.recorded in _ABSENT_VALUES or difference.now in _ABSENT_VALUES
