import json
import re
import socket
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel, Field, create_model

from shadowcap.definitions import DefinitionError, Stage, Workflow
from tests.definitions.support import Order, build_workflow


def get_version_with(**fields):
    return build_workflow("a", a={"config": create_model("Config", **fields)}).version


def test_a_snapshot_holds_the_structure_and_the_schemas():
    workflow = build_workflow("a b+c", c={"depends_on": ["a"], "output": int})
    assert workflow.snapshot["stages"][2] == {
        "id": "c",
        "position": 2,
        "group": 1,
        "depends_on": ["a"],
        "config": None,
        "output": {"type": "integer"},
    }
    assert re.fullmatch("sha256-[0-9a-f]{64}", workflow.version)


def test_bodies_descriptions_and_class_names_are_no_part_of_a_version():
    class Purchase(BaseModel):
        """Some words."""

        quantity: int = Field(1, description="How many", examples=[2])
        sku: str

    def version(model, **extras):
        basket = create_model(f"{model.__name__}s", lines=list[model])
        return Workflow("w", [Stage("a", basket, **extras)], extras.get("description", "")).version

    assert version(Order) == version(Purchase, body=print, description="other")


def test_whatever_a_run_depends_on_changes_the_version():
    versions = [
        *(build_workflow(layout).version for layout in ["a b", "b a", "a+b", "a c"]),
        build_workflow("a b", b={"depends_on": ["a"]}).version,
        build_workflow("a b", b={"output": int}).version,
        build_workflow("a b", b={"config": int}).version,
        *(
            get_version_with(**{name: kind})
            for name in ["title", "description", "default"]
            for kind in [int, str]
        ),
        *(get_version_with(x=(dict, {"title": title})) for title in "ab"),
        *(get_version_with(x=Enum("E", values)) for values in ["a b", "a b c"]),
        *(get_version_with(x=Literal[text]) for text in ["a", "#/$defs/a"]),
    ]
    assert len(set(versions)) == len(versions)


def test_a_version_is_the_same_in_every_process(run_python):
    source = """
        from pydantic import BaseModel
        from shadowcap.definitions import Stage, Workflow
        class Config(BaseModel):
            tags: frozenset[str] = frozenset("abcdefgh")
        print(Workflow("w", [[Stage("a"), Stage("b")], Stage("c", Config, depends_on={"a", "b"})]).version)
    """
    assert run_python(source, PYTHONHASHSEED="1").stdout == run_python(source, PYTHONHASHSEED="2").stdout


def test_a_secret_default_is_not_in_the_snapshot():
    model = create_model("Config", api_key=(str, "hunter2"), dsn=(str, "postgresql://u:hunter2@db/x"))
    assert "hunter2" not in json.dumps(build_workflow("a", a={"config": model}).snapshot)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: build_workflow(""), "at least one stage"),
        (lambda: Workflow("w", [Stage("a"), []]), "one in each group"),
        (lambda: build_workflow("a a"), "two stages with the id"),
        (lambda: build_workflow("a+b", b={"depends_on": ["a"]}), "in no earlier group"),
        (lambda: build_workflow("a b", a={"depends_on": ["b"]}), "in no earlier group"),
        (lambda: Stage("a", depends_on="b"), "takes a list"),
        (lambda: Stage(""), "non-empty"),
        (lambda: Workflow("w", ["a"]), "takes stages"),
        (lambda: build_workflow("a", a={"config": socket.socket}).version, "stage a have no JSON Schema"),
    ],
)
def test_an_invalid_definition_is_rejected(create, message):
    with pytest.raises(DefinitionError, match=message):
        create()
