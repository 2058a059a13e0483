"""`shadowcap definitions`: checks changed workflow definitions against stored runs."""

import os
import re
from typing import Any

import click

from shadowcap._cli.output import ExitCode, escape_for_stdout


def _validate_candidates(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    if not all(re.fullmatch(r"[\w.]+:[\w.]+", name) for name in names):
        raise click.BadParameter("write MODULE:NAME, as in shop.pipelines:orders.")
    return names


@click.command()
@click.argument("store")
@click.option(
    "--candidate",
    "candidates",
    metavar="MODULE:NAME",
    multiple=True,
    required=True,
    callback=_validate_candidates,
    help="A Workflow, or a list of them, as it is to be deployed; repeatable.",
)
@click.option("--run", "run_ids", metavar="ID", multiple=True, help="Check only this run; repeatable.")
@click.option(
    "--status", "statuses", metavar="STATUS", multiple=True, help="Check runs with this status; repeatable."
)
@click.option("--steps", is_flag=True, help="Read the SQL store's steps table too.")
@click.option("--blobs", metavar="URL", help="The path or fsspec URL of the blob store.")
@click.option("--start-up", metavar="CAPTURE", help="Replay import-time calls from this capture.")
@click.option(
    "--allow", metavar="TARGET", multiple=True, help="A host or program that stays live; repeatable."
)
@click.option("--accept", "accepted", metavar="CODE", multiple=True, help="Accept this finding; repeatable.")
@click.option("--allow-empty", is_flag=True, help="Accept a store that has no runs.")
@click.option(
    "--jsonl", "evidence", metavar="FILE", help="Write the evidence to FILE, for `shadowcap scorecard`."
)
def definitions(
    candidates: tuple[str, ...],
    start_up: str | None,
    allow: tuple[str, ...],
    accepted: tuple[str, ...],
    evidence: str | None,
    **settings: Any,
) -> ExitCode:
    """Check that every run in flight can resume under changed workflows.

    STORE is a directory of journals, an SQLAlchemy URL, or MODULE:NAME for a store of your own. Exits 0 if
    they are compatible, 1 on a finding, 2 if the store cannot be read, and 3 if it cannot be decided.
    """
    from shadowcap.definitions.candidate_loader import load_candidates
    from shadowcap.shadow.evidence import begin_evidence, finish_evidence

    if evidence is not None:
        begin_evidence(evidence, "definitions")
    with load_candidates(candidates, start_up, allow) as workflows:
        report = _check_store(workflows, **settings).accepting(*accepted)
    print(*map(escape_for_stdout, str(report).split("\n")), sep="\n")
    if evidence is not None:
        finish_evidence(evidence, "definitions", (), report.summary())
    if any(run.findings for run in report.runs):
        return ExitCode.FINDING
    return ExitCode.OK if report.compatible else ExitCode.UNDECIDED


def _check_store(
    workflows: list[Any],
    store: str,
    run_ids: tuple[str, ...],
    statuses: tuple[str, ...],
    steps: bool,
    blobs: str | None,
    allow_empty: bool,
) -> Any:
    from shadowcap.definitions import FsspecBlobStore, JournalStore, shadow_runs, shadow_versions
    from shadowcap.definitions.stores.base import IN_FLIGHT_STATUSES

    if run_ids and statuses:
        raise click.UsageError("--run and --status cannot be used together.")
    run_store = _open_store(store)
    if not hasattr(run_store, "runs_with_statuses") or (steps and not hasattr(run_store, "steps")):
        raise click.UsageError(f"{store} is not a store{' with a step ledger' * steps}.")
    store_options: dict[str, Any] = {
        "step_ledger": run_store if steps or isinstance(run_store, JournalStore) else None,
        "blob_store": None if blobs is None else FsspecBlobStore(blobs),
    }
    if run_ids:
        return shadow_runs(run_store, workflows, run_ids, **store_options)
    return shadow_versions(
        run_store,
        workflows,
        statuses=statuses or IN_FLIGHT_STATUSES,
        allow_empty=allow_empty,
        **store_options,
    )


def _open_store(name: str) -> Any:
    from shadowcap import definitions
    from shadowcap.definitions.candidate_loader import import_object

    if "://" in name:
        return definitions.SQLStore(name)
    return import_object(name) if ":" in name and not os.path.exists(name) else definitions.JournalStore(name)
