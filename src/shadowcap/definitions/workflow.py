"""Workflow definitions, and the canonical snapshots whose digests identify their versions."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import attrs

from shadowcap._codec.secret_names import is_secret_name
from shadowcap._redaction.message_masking import mask_secrets
from shadowcap.definitions.stores.base import DefinitionError, StoreError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_ANNOTATION_KEYWORDS: Final = frozenset(
    {"title", "description", "examples", "$comment", "deprecated", "$defs"}
)
_SCHEMA_MAP_KEYWORDS: Final = frozenset({"properties", "patternProperties", "dependentSchemas"})
_LITERAL_KEYWORDS: Final = frozenset({"default", "const", "enum", "required", "dependentRequired"})
_LOCAL_REFERENCE_PREFIX: Final = "#/$defs/"


def compute_digest(value: object) -> str:
    # Normalized, because a database's JSON column may turn 1.0 into 1, which must not change the digest.
    normalized = json.loads(json.dumps(value), parse_float=_parse_number)
    return (
        "sha256-" + sha256(json.dumps(normalized, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    )


def _parse_number(text: str) -> float | int:
    return int(number) if (number := float(text)).is_integer() else number


def canonicalize_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Remove annotations from a JSON Schema, and number its definitions so that class names do not matter."""
    names: list[str] = []
    root = _canonicalize_node(schema, names)
    # Each definition may add to `names` while this loop runs.
    nested = {
        str(number): _canonicalize_node(schema["$defs"][name], names) for number, name in enumerate(names)
    }
    return dict(root, **{"$defs": nested} if nested else {})


def _canonicalize_node(node: Any, names: list[str], field: str = "") -> Any:
    if isinstance(node, list):
        return [_canonicalize_node(item, names) for item in node]
    if isinstance(node, str) and node.startswith(_LOCAL_REFERENCE_PREFIX):
        if (name := node.removeprefix(_LOCAL_REFERENCE_PREFIX)) not in names:
            names.append(name)
        return f"{_LOCAL_REFERENCE_PREFIX}{names.index(name)}"
    if not isinstance(node, dict):
        return node
    if node.get("uniqueItems") and isinstance(node.get("default"), list):  # older pydantic keeps hash order
        node = node | {"default": sorted(node["default"], key=repr)}
    return {
        key: _canonicalize_keyword(key, node[key], names, field)
        for key in sorted(node.keys() - _ANNOTATION_KEYWORDS)
    }


def _canonicalize_keyword(key: str, value: Any, names: list[str], field: str) -> Any:
    if key in _SCHEMA_MAP_KEYWORDS:
        return {name: _canonicalize_node(value[name], names, name) for name in sorted(value)}
    if key == "default":
        return _redact_default(field, value)
    if key in ("enum", "required"):
        return sorted(value, key=repr)
    return value if key in _LITERAL_KEYWORDS else _canonicalize_node(value, names)


def _redact_default(name: str, value: object) -> object:
    """Mask secrets in a default value, which often comes from the environment and would be stored."""
    if value is not None and is_secret_name(name):
        return "***"
    if isinstance(value, dict):
        return {key: _redact_default(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_default("", item) for item in value]
    return mask_secrets(value) if isinstance(value, str) else value


class StageFingerprint(NamedTuple):
    """The comparable form of a stage's snapshot. `config` and `output` are schema digests."""

    position: int
    group: int
    depends_on: frozenset[str]
    config: str | None
    output: str | None


WorkflowFingerprint = dict[str, StageFingerprint]  # by stage id, in order of position


def replace_schemas_with_digests(snapshot: Mapping[str, Any]) -> dict[str, Any]:
    """Return the form that a journal stores. Redaction would alter the schema of a field named password."""
    stages = [
        stage
        | {
            payload_name: compute_digest(stage[payload_name])
            for payload_name in ("config", "output")
            if isinstance(stage[payload_name], dict)
        }
        for stage in snapshot["stages"]
    ]
    return {**snapshot, "stages": stages}


def parse_snapshot(snapshot: Mapping[str, Any], name: str) -> WorkflowFingerprint:
    """Return the comparable form of `snapshot`. Raise StoreError, citing `name`, if it is malformed."""
    try:
        stages = sorted(
            replace_schemas_with_digests(snapshot)["stages"], key=lambda stage: int(stage["position"])
        )
        fingerprints = {
            str(stage["id"]): StageFingerprint(
                int(stage["position"]),
                int(stage["group"]),
                frozenset(stage["depends_on"]),
                stage["config"],
                stage["output"],
            )
            for stage in stages
        }
    except (KeyError, TypeError, ValueError):
        fingerprints = {}
    if not fingerprints:
        raise StoreError(f"the stored snapshot of {name} is not one that Workflow.snapshot made")
    return fingerprints


def _normalize_stage_ids(ids: Iterable[str]) -> tuple[str, ...]:
    if isinstance(ids, str):
        raise DefinitionError(f"depends_on takes a list: write depends_on=[{ids!r}]")
    return tuple(sorted(set(ids)))


def validate_id(description: str, text: object) -> str:
    if not isinstance(text, str) or not text:
        raise DefinitionError(f"{description} must be a non-empty string, not {text!r}")
    return text


@attrs.frozen(slots=False, eq=False)
class Stage:
    """The definition of one stage of a workflow.

    Attributes:
        id: A non-empty id, unique within the workflow.
        config: The type of the stage's config: any type that pydantic validates, or None for no validation.
        output: The type of the stage's output, likewise.
        depends_on: The ids of the stages that it depends on, which must be in earlier groups.
        body: The function or coroutine function that runs the stage, given a `StageMarker`. It is only used
            to check step keys, and does not affect the workflow's version.
        description: Free text, which does not affect the workflow's version.

    Raises:
        DefinitionError: `id` is not a non-empty string, or `depends_on` is a string.
    """

    id: str
    config: Any = None
    output: Any = None
    depends_on: tuple[str, ...] = attrs.field(default=(), converter=_normalize_stage_ids)
    body: Callable[..., object] | None = None
    description: str = ""

    def __attrs_post_init__(self) -> None:
        validate_id("a stage's id", self.id)

    @cached_property
    def adapters(self) -> "dict[str, TypeAdapter[Any]]":
        """The pydantic adapters, keyed by "config" and "output", for those that have a type."""
        types = {"config": self.config, "output": self.output}
        return {
            payload_name: create_type_adapter(payload_type)
            for payload_name, payload_type in types.items()
            if payload_type is not None
        }

    def get_schema(self, payload_name: str) -> dict[str, Any] | None:
        """Return the canonical JSON Schema of one of the stage's types.

        Args:
            payload_name: "config" or "output".

        Returns:
            The schema, or None if the stage has no such type.

        Raises:
            DefinitionError: The type has no JSON Schema, or pydantic is not installed.
        """
        try:
            return (
                canonicalize_schema(self.adapters[payload_name].json_schema())
                if payload_name in self.adapters
                else None
            )
        except (TypeError, RuntimeError, NameError) as error:  # pydantic's errors derive from these
            reason = str(error).partition("\n")[0]
            raise DefinitionError(f"the types of stage {self.id} have no JSON Schema: {reason}") from error


def create_type_adapter(payload_type: Any) -> "TypeAdapter[Any]":
    try:
        from pydantic import TypeAdapter
    except ImportError:
        raise DefinitionError(
            "types need pydantic 2.11 or later: pip install 'shadowcap[definitions]'"
        ) from None
    return TypeAdapter(payload_type)


class Workflow:
    """The definition of a workflow. `workflow[stage_id]` returns a stage, or raises `DefinitionError`.

    Args:
        id: A non-empty id, which stays the same across versions.
        stages: The execution groups, in order. Each is a stage, or a list of stages that run in parallel.
        description: Free text, which does not affect the version.

    Attributes:
        groups: The stages of each execution group.
        stages: The stages by id, in order.
        positions: The 0-based (position, group) of each stage, by id.

    Raises:
        DefinitionError: `id` is invalid, `stages` or a group is empty, an item is not a `Stage`, a stage id
            is repeated, or a dependency is not in an earlier group.
    """

    def __init__(self, id: str, stages: Iterable[Stage | Sequence[Stage]], description: str = "") -> None:
        self.id = validate_id("a workflow's id", id)
        self.description = description
        self.groups = tuple(tuple(item) if isinstance(item, list | tuple) else (item,) for item in stages)
        self.stages: dict[str, Stage] = {}
        self.positions: dict[str, tuple[int, int]] = {}
        if not self.groups or not all(self.groups):
            raise DefinitionError(f"workflow {id} needs at least one stage, and one in each group")
        for number, group in enumerate(self.groups):
            for stage in group:
                self._add_stage(stage, number)

    def __repr__(self) -> str:
        return f"<Workflow {self.id}: {', '.join(self.stages)}>"

    def __getitem__(self, stage_id: str) -> Stage:
        if stage_id not in self.stages:
            raise DefinitionError(
                f"workflow {self.id} has no stage {stage_id!r}; it has {', '.join(self.stages)}"
            )
        return self.stages[stage_id]

    @property
    def snapshot(self) -> dict[str, Any]:
        """The id, position, group, dependencies and schemas of each stage, as JSON data."""
        return {"workflow_id": self.id, "stages": list(map(self._build_stage_snapshot, self.stages.values()))}

    @cached_property
    def version(self) -> str:
        """The digest of `snapshot`: "sha256-" followed by 64 hexadecimal digits."""
        return compute_digest(self.snapshot)

    def _add_stage(self, stage: object, group: int) -> None:
        if not isinstance(stage, Stage):
            raise DefinitionError(f"workflow {self.id} takes stages and lists of stages, not {stage!r}")
        if stage.id in self.stages:
            raise DefinitionError(f"workflow {self.id} has two stages with the id {stage.id!r}")
        for dependency in stage.depends_on:
            if dependency not in self.positions or self.positions[dependency][1] == group:
                raise DefinitionError(
                    f"stage {stage.id} depends on {dependency!r}, which is in no earlier group"
                )
        self.positions[stage.id] = len(self.stages), group
        self.stages[stage.id] = stage

    def _build_stage_snapshot(self, stage: Stage) -> dict[str, Any]:
        position, group = self.positions[stage.id]
        return {
            "id": stage.id,
            "position": position,
            "group": group,
            "depends_on": list(stage.depends_on),
            "config": stage.get_schema("config"),
            "output": stage.get_schema("output"),
        }
