"""Validates stored configs and outputs against a candidate's types. Messages never quote stored values."""

from collections.abc import Iterator
from typing import Final

from shadowcap._codec.placeholders import PLACEHOLDER_PATTERN
from shadowcap.definitions.reports import Finding, FindingCode, RunReport
from shadowcap.definitions.stores.base import BlobStore, RunStatus, StoredRun
from shadowcap.definitions.workflow import Stage, Workflow

_FINDING_CODES: Final = {"config": FindingCode.CONFIG_REJECTED, "output": FindingCode.OUTPUT_REJECTED}
_BLOB_BATCH_SIZE: Final = 64
_MAX_REPORTED_ERRORS: Final = 3
_PYDANTIC_MASK: Final = "**********"
# Suffixes of pydantic error types whose messages never quote the input value.
_SAFE_ERROR_TYPES: Final = (
    *("_type", "missing", "extra_forbidden", "enum", "literal_error", "_than", "_than_equal", "_too_short"),
    *("_too_long", "pattern_mismatch", "int_parsing", "float_parsing", "bool_parsing", "int_from_float"),
)


def has_redacted_secret(text: str) -> bool:
    """Return whether a secret in `text` was masked or replaced by a placeholder before it was stored."""
    return _PYDANTIC_MASK in text or PLACEHOLDER_PATTERN().search(text.encode(errors="replace")) is not None


class PayloadValidator:
    """Adds findings to run reports. Blobs are read in batches, so call `flush_blobs()` at the end."""

    def __init__(self, blob_store: BlobStore | None) -> None:
        self._blob_store = blob_store
        self._pending_blobs: list[tuple[str, RunReport, Stage]] = []

    def check_run(self, run: StoredRun, workflow: Workflow, report: RunReport) -> None:
        stages, configs = workflow.stages, run.config
        for stage_id, status, _, _, config, output, blob in run.stages:
            if (stage := stages.get(stage_id)) is None:
                continue
            if config is not None:
                _validate_payload(report, stage, "config", config)
            if status != RunStatus.COMPLETED or stage.output is None:
                continue
            if blob is not None:
                self._queue_blob(blob, report, stage)
            elif output is not None:
                _validate_payload(report, stage, "output", output)
            else:
                report.skipped += (f"the store does not hold the output of stage {stage_id}",)
        if configs:
            configured_ids = {record.stage_id for record in run.stages if record.config is not None}
            for stage_id in filter(stages.__contains__, configs):
                if stage_id not in configured_ids:
                    _validate_payload(report, stages[stage_id], "config", configs[stage_id])

    def flush_blobs(self) -> None:
        pending_blobs, self._pending_blobs = self._pending_blobs, []
        if self._blob_store is None or not pending_blobs:
            return
        blobs = self._blob_store.read([reference for reference, _, _ in pending_blobs])
        for (_, report, stage), blob in zip(pending_blobs, blobs, strict=True):
            if blob is None:
                report.skipped += (f"the output of stage {stage.id} has aged out of the blob store",)
            else:
                _validate_payload(report, stage, "output", blob.removeprefix(b"\xef\xbb\xbf"))

    def _queue_blob(self, reference: str, report: RunReport, stage: Stage) -> None:
        if self._blob_store is None:
            report.skipped += (f"the output of stage {stage.id} is a blob, and no blob store was given",)
            return
        self._pending_blobs.append((reference, report, stage))
        if len(self._pending_blobs) >= _BLOB_BATCH_SIZE:
            self.flush_blobs()


def _validate_payload(report: RunReport, stage: Stage, payload_name: str, text: str | bytes) -> None:
    adapter = stage.adapters.get(payload_name)
    try:
        if adapter is not None:
            adapter.validator.validate_json(text)
        return
    except Exception as error:  # an application validator may raise anything, as it would on resumption
        reasons = list(dict.fromkeys(_iter_error_reasons(error)))
    if not reasons:
        report.skipped += (
            f"a secret in the {payload_name} of stage {stage.id} is not stored, so it is not validated",
        )
        return
    details = "; ".join(reasons[:_MAX_REPORTED_ERRORS]) + "; ..." * (len(reasons) > _MAX_REPORTED_ERRORS)
    finding = Finding(
        _FINDING_CODES[payload_name],
        stage.id,
        f"the {payload_name} of stage {stage.id} fails the new type: {details}",
    )
    if finding not in report.findings:
        report.findings += (finding,)


def _iter_error_reasons(error: Exception) -> Iterator[str]:
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        yield f"a validator raised {type(error).__name__}"
        return
    for detail in error.errors(include_url=False, include_context=False):
        if not _is_placeholder_error(detail["type"], detail["input"]):
            # Indexes are omitted, so that the same error in many runs is reported as one line.
            path = "".join("[*]" if isinstance(step, int) else f".{step}" for step in detail["loc"])
            reason = detail["msg"] if detail["type"].endswith(_SAFE_ERROR_TYPES) else detail["type"]
            yield f"{path.removeprefix('.')}: {reason}" if path else reason


def _is_placeholder_error(error_type: str, value: object) -> bool:
    """Return whether a placeholder caused the error. It has its secret's type, not its length or pattern."""
    is_content_error = not error_type.endswith(("_type", "extra_forbidden"))
    return is_content_error and isinstance(value, str | int) and has_redacted_secret(str(value))
