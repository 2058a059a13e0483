"""An order pipeline, and three changes to it. `python orders.py ID [approved]` starts or resumes a run."""

import sys

import attrs
from pydantic import BaseModel

import shadowcap
from shadowcap.definitions import JournalStore, Stage, Workflow


class Order(BaseModel):
    sku: str
    cents: int


@shadowcap.port(resource="bank")
class Bank:
    def hold(self, cents: int) -> str:
        print(f"holding {cents} cents")
        return "hold-1"

    def is_approved(self, hold: str) -> bool:
        return "approved" in sys.argv


def charge(stage, key="hold"):
    with stage.step(key) as step:
        if not step.done:
            step.result = Bank().hold(stage.config.cents)
    if not Bank().is_approved(step.result):
        stage.suspend()
    return step.result


def ship(stage):
    print(f"shipping, paid by {stage.output_of('charge')}")


charging = Stage("charge", config=Order, output=str, body=charge)
shipping = Stage("ship", depends_on=["charge"], body=ship)

deployed = Workflow("orders", [charging, shipping])
with_receipt = Workflow("orders", [charging, [shipping, Stage("send receipt")]])
with_fraud_check = Workflow("orders", [Stage("check fraud"), charging, shipping])
with_renamed_step = Workflow(
    "orders", [attrs.evolve(charging, body=lambda stage: charge(stage, "authorise")), shipping]
)

if __name__ == "__main__":
    with JournalStore("runs").run(deployed, sys.argv[1], {"charge": Order(sku="tea", cents=333)}) as run:
        for definition in deployed.stages.values():
            with run.stage(definition.id) as stage:
                if not stage.done:
                    stage.output = definition.body(stage)
