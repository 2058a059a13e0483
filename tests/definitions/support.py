import json

from pydantic import BaseModel

from shadowcap.definitions import RunStatus, Stage, StageRecord, StoredRun, Workflow


class Order(BaseModel):
    sku: str
    quantity: int = 1


class Receipt(BaseModel):
    cents: int


class OrderWithRegion(Order):
    region: str


class ReceiptWithCurrency(Receipt):
    currency: str


def build_workflow(layout, **stages):
    """Build a workflow from text such as "a b+c d", where b and c run in parallel."""
    groups = [[Stage(name, **stages.get(name, {})) for name in group.split("+")] for group in layout.split()]
    return Workflow("orders", groups)


def create_stage_record(stage_id, status="COMPLETED", **payloads):
    return StageRecord(stage_id, RunStatus(status), **{k: json.dumps(v) for k, v in payloads.items()})


def get_finding_codes(run):
    return sorted(f"{finding.code} {finding.stage_id or ''}".strip() for finding in run.findings)


class MemoryStore:
    """An in-memory RunStore and StepLedger, as an application would implement them."""

    def __init__(self):
        self.runs, self.snapshots, self.step_rows = [], {}, []

    def add(self, workflow, records, status="RUNNING", **fields):
        self.snapshots[workflow.id, workflow.version] = workflow.snapshot
        run_id = f"run-{len(self.runs) + 1}"
        self.runs.append(
            StoredRun(run_id, workflow.id, workflow.version, RunStatus(status), records, **fields)
        )
        return self

    def runs_with_ids(self, run_ids):
        return [run for run in self.runs if run.id in run_ids]

    def runs_with_statuses(self, statuses):
        return [run for run in self.runs if run.status in statuses]

    def snapshot(self, workflow_id, version):
        return self.snapshots.get((workflow_id, version))

    def has_runs(self):
        return bool(self.runs)

    def steps(self, run_ids):
        return [row for row in self.step_rows if row[0] in run_ids]
