"""Loads YAML as plain data. No tag can import a module or call a function."""

import re
from typing import Any, Final

import yaml
from yaml.composer import Composer

_TAG_PREFIX: Final = "tag:yaml.org,2002:"
_MAX_NODE_COUNT: Final = 20_000_000
# cassetter writes YAML 1.2, in which 12:30 and 2020-01-01 are strings. vcrpy quotes strings that match these.
_SCALAR_RESOLVERS: Final = {
    "null": (r"~|null|Null|NULL|", ["~", "n", "N", ""]),
    "bool": (r"true|True|TRUE|false|False|FALSE", list("tTfF")),
    "int": (r"-?(?:0|[1-9][0-9]*)", list("-0123456789")),
    "float": (r"-?[0-9]+\.[0-9]*(?:[eE][-+][0-9]+)?", list("-0123456789")),
}


class _CassetteYamlLoader(Composer, yaml.CSafeLoader):
    """A safe loader that composes nodes in Python, where deep nesting raises instead of crashing."""

    def __init__(self, stream: bytes) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        Composer.__init__(self)
        self._node_sizes: dict[int, int] = {}
        self._node_count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count an alias as its expanded size, since a few aliases can expand to billions of nodes."""
        count_before = self._node_count
        node = super().compose_node(parent, index)
        self._node_count = count_before + self._node_sizes.setdefault(
            id(node), self._node_count - count_before + 1
        )
        if self._node_count > _MAX_NODE_COUNT:
            raise ValueError(f"it expands to more than {_MAX_NODE_COUNT:,} values")
        return node


def _construct_file_content(loader: _CassetteYamlLoader, node: yaml.MappingNode) -> object:
    return next(iter(loader.construct_mapping(node, deep=True).get("state") or ()), b"")


def _construct_iterator_items(loader: _CassetteYamlLoader, node: yaml.MappingNode) -> object:
    return next(iter(loader.construct_mapping(node, deep=True).get("args") or ()), [])


_CassetteYamlLoader.yaml_implicit_resolvers = {}
for _name, (_pattern, _first) in _SCALAR_RESOLVERS.items():
    _CassetteYamlLoader.add_implicit_resolver(_TAG_PREFIX + _name, re.compile(f"(?:{_pattern})\\Z"), _first)

# vcrpy serializes these types with Python-specific tags.
_PYTHON_TYPES: Final[dict[str, Any]] = {
    "str": _CassetteYamlLoader.construct_yaml_str,
    "unicode": _CassetteYamlLoader.construct_yaml_str,
    "tuple": _CassetteYamlLoader.construct_yaml_seq,
    "object/new:_io.BytesIO": _construct_file_content,
    "object/apply:builtins.iter": _construct_iterator_items,
}
for _name, _construct in _PYTHON_TYPES.items():
    _CassetteYamlLoader.add_constructor(f"{_TAG_PREFIX}python/{_name}", _construct)


def load_yaml(data: bytes) -> object:
    """Parse `data`. Raises ValueError without PyYAML's source excerpt, which may contain a secret."""
    try:
        return yaml.load(data, _CassetteYamlLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}not YAML that can be read safely ({error.problem})") from error
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise ValueError("not YAML text") from error
