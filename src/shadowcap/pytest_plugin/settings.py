"""The settings from `[tool.shadowcap]` and from markers, and the journal paths that follow from them."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from _pytest.fixtures import FixtureDef  # public only from pytest 8.1

import shadowcap
from shadowcap._tools.journal_names import make_safe_filename

if TYPE_CHECKING:
    from _pytest.fixtures import SubRequest
    from _pytest.nodes import Node

PluginSettings = Mapping[str, Any]
PROJECT_SETTINGS_KEY = pytest.StashKey[PluginSettings]()

_DEFAULTS: PluginSettings = {
    # Only HTTP by default, so that a suite's own test database keeps working.
    "adapters": ["http"],
    "allow_local": True,
    "directory": "journals",
    "stable_text": False,
}
_SESSION_KEYS = ("adapters", "allow", "allow_local", "hosts", "secret_names")
_PROFILE_KEYS = ("ignore", "outcome", "stall_limit")


def _is_string_list(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(_is_nonempty_string, value))


def _is_nonempty_string(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _is_table(value: object, is_valid_item: Callable[[object], bool]) -> bool:
    return isinstance(value, dict) and all(
        _is_nonempty_string(key) and is_valid_item(item) for key, item in value.items()
    )


def _is_positive(value: object) -> bool:
    return (type(value) is int or type(value) is float) and 0 < value < float("inf")


def _is_directory_name(value: object) -> bool:
    return (
        isinstance(value, str) and value.isprintable() and "/" not in value and value not in ("", ".", "..")
    )


# For each key, a description of its valid values and a predicate for them.
_ValidationRules = dict[str, tuple[str, Callable[[object], bool]]]
_MARKER_RULES: _ValidationRules = {
    "adapters": ("a list of names", _is_string_list),
    "allow": ("a list of hosts and programs", _is_string_list),
    "allow_local": ("true or false", lambda value: type(value) is bool),
    "hosts": ("a table from host patterns to names", lambda value: _is_table(value, _is_nonempty_string)),
    "ignore": (
        "a list of field paths, or a table of such lists",
        lambda value: _is_string_list(value) or _is_table(value, _is_string_list),
    ),
    "outcome": ('"match" or "assert"', lambda value: value in ("match", "assert")),
    "secret_names": ("a list of names", _is_string_list),
    "stall_limit": ("a positive number of seconds", _is_positive),
}
_PROJECT_RULES: _ValidationRules = {
    **_MARKER_RULES,
    "directory": ("a directory name without a slash", _is_directory_name),
    "max_age_days": ("a positive number", _is_positive),
    "stable_text": ("true or false", lambda value: type(value) is bool),
}


def is_marked(item: pytest.Item) -> bool:
    """Return whether `item` has the `shadowcap` marker or requests the `shadowcap_session` fixture."""
    uses_fixture = "shadowcap_session" in getattr(item, "fixturenames", ())
    return uses_fixture or item.get_closest_marker("shadowcap") is not None


def read_project_settings(root: Path) -> PluginSettings:
    """Return the settings in the nearest pyproject.toml in or above `root`, merged with the defaults."""
    candidates = (directory / "pyproject.toml" for directory in (root, *root.parents))
    path = next(filter(Path.is_file, candidates), None)
    if path is None or b"shadowcap" not in (content := path.read_bytes()):
        return _DEFAULTS
    import tomllib

    try:
        table = tomllib.loads(content.decode("utf-8-sig")).get("tool", {}).get("shadowcap", {})
        if not isinstance(table, dict):
            raise ValueError(f"it must be a table, not {table!r}")
        return _merge_settings(_DEFAULTS, table, _PROJECT_RULES)
    except ValueError as error:
        raise pytest.UsageError(f"[tool.shadowcap] in {path}: {error}") from None


def get_node_settings(node: "Node") -> PluginSettings:
    """Return the project settings merged with the markers of `node` and its parents, outermost first."""
    settings = node.config.stash[PROJECT_SETTINGS_KEY]
    for marker in (mark for ancestor in node.listchain() for mark in ancestor.own_markers):
        if marker.name != "shadowcap":
            continue
        try:
            if marker.args:
                raise ValueError(f"it takes only keywords, not {marker.args[0]!r}")
            settings = _merge_settings(settings, marker.kwargs, _MARKER_RULES)
        except ValueError as error:
            raise pytest.fail.Exception(f"@pytest.mark.shadowcap: {error}", pytrace=False) from None
    return settings


def build_record_options(settings: PluginSettings) -> dict[str, Any]:
    return {key: settings[key] for key in _SESSION_KEYS if key in settings}


def build_replay_options(settings: PluginSettings) -> dict[str, Any]:
    profile = shadowcap.Profile(**{key: settings[key] for key in _PROFILE_KEYS if key in settings})
    return {**build_record_options(settings), "profile": profile}


def _merge_settings(outer: PluginSettings, inner: PluginSettings, rules: _ValidationRules) -> PluginSettings:
    if not inner:
        return outer
    merged = dict(outer)
    for key, value in inner.items():
        _validate_setting(key, value, rules)
        merged[key] = _merge_value(key, outer.get(key), value)
    shadowcap.replay("", **build_replay_options(merged))  # validates field paths and adapter names
    return merged


def _validate_setting(key: str, value: object, rules: _ValidationRules) -> None:
    if key in rules:
        expected, is_valid = rules[key]
        if not is_valid(value):
            raise ValueError(f"{key} must be {expected}, not {value!r}")
    elif key in _PROJECT_RULES:
        raise ValueError(f"{key} can be set only in [tool.shadowcap] of pyproject.toml")
    else:
        from difflib import get_close_matches

        suggestion = "".join(f" Did you mean {match}?" for match in get_close_matches(key, rules, 1))
        raise ValueError(f"unknown key {key!r}.{suggestion} The keys are {', '.join(sorted(rules))}.")


def _merge_value(key: str, outer: Any, inner: Any) -> Any:
    """Merge two values of setting `key`. Lists and tables accumulate; otherwise `inner` takes precedence."""
    if key == "ignore":
        outer, inner = outer or {}, inner if isinstance(inner, dict) else {"*": inner}
        return {pattern: [*outer.get(pattern, ()), *inner.get(pattern, ())] for pattern in outer | inner}
    if key == "hosts":  # the first matching pattern applies, so inner patterns come first
        return inner | (outer or {}) | inner
    return [*(outer or ()), *inner] if key in ("adapters", "allow", "secret_names") else inner


JOURNAL_SUFFIX = ".scap"
FIXTURES_DIRECTORY = "fixtures"
_JOURNAL_PATH_KEY = pytest.StashKey[Path]()
# pytest 7 has nodes for packages, but none for other directories.
_DIRECTORY_NODE_TYPES = pytest.Session, getattr(pytest, "Directory", pytest.Package)
_FILE_SYSTEM_NODE_TYPES = *_DIRECTORY_NODE_TYPES, pytest.File


def get_test_journal_path(item: pytest.Item) -> Path:
    if _JOURNAL_PATH_KEY not in item.stash:
        item.stash[_JOURNAL_PATH_KEY] = _get_journal_directory(item) / (
            make_safe_filename("::".join(_get_node_names(item))) + JOURNAL_SUFFIX
        )
    return item.stash[_JOURNAL_PATH_KEY]


def get_fixture_journal_paths(definition: FixtureDef[object], request: "SubRequest") -> tuple[Path, Path]:
    """Return the paths of a fixture's setup and teardown journals, regardless of which test requests it."""
    chain = request.node.listchain() if definition.scope == "package" else request._pyfuncitem.listchain()
    defining_node = next((node for node in reversed(chain) if node.nodeid == definition.baseid), chain[0])
    owner = max(defining_node, request.node, key=chain.index)
    qualified_name = "::".join([*_get_node_names(owner), definition.argname])
    directory = _get_journal_directory(owner)
    if isinstance(owner, pytest.Session):  # under pytest 7, also for the conftest.py of a subdirectory
        directory = owner.path / definition.baseid / directory.name
    stem = (
        directory
        / FIXTURES_DIRECTORY
        / make_safe_filename(qualified_name, _describe_variant(definition, request))
    )
    return Path(f"{stem}{JOURNAL_SUFFIX}"), Path(f"{stem}.teardown{JOURNAL_SUFFIX}")


def format_record_command(item: pytest.Item) -> str:
    test_id = "::".join([format_path(item.config, item.path), *_get_node_names(item)])
    return f"pytest --shadowcap=record {shlex.quote(test_id)}"


def format_path(config: pytest.Config, path: str | Path) -> str:
    """Return `path` relative to the directory in which pytest was invoked."""
    directory, name = os.path.split(path)
    return _get_relative_prefix(directory, config.invocation_params.dir) + name


@cache
def _get_relative_prefix(directory: str, start: Path) -> str:
    return os.path.join(os.path.relpath(directory, start), "").removeprefix(f".{os.sep}")


def _get_journal_directory(node: "Node") -> Path:
    directory_name: str = node.config.stash[PROJECT_SETTINGS_KEY]["directory"]
    if isinstance(node, _DIRECTORY_NODE_TYPES):
        return (node.path.parent if node.path.name == "__init__.py" else node.path) / directory_name
    return _get_module_journal_directory(node.path, directory_name)


@cache
def _get_module_journal_directory(path: Path, directory_name: str) -> Path:
    return path.parent / directory_name / make_safe_filename(path.stem)


def _get_node_names(node: "Node") -> list[str]:
    # The node id is not used, since it varies with the root directory and with xdist groups.
    return [
        ancestor.name for ancestor in node.listchain() if not isinstance(ancestor, _FILE_SYSTEM_NODE_TYPES)
    ]


def _describe_variant(definition: FixtureDef[object], request: "SubRequest") -> str:
    """Return what distinguishes fixture instances of one name: the override depth and the parameters."""
    override_chain = list(request._arg2fixturedefs.get(definition.argname, ()))
    depth = override_chain.index(definition) if definition in override_chain else 0
    parts = [f"override {depth}"] if depth else []
    call_spec = getattr(request._pyfuncitem, "callspec", None)
    if call_spec is None:
        return ",".join(parts)
    for name in sorted(_collect_dependencies(definition, request) & call_spec.params.keys()):
        # A memory address differs between runs, so it is replaced with the parameter's index.
        parts.append(
            re.sub(" at 0x[0-9a-f]+", f" {call_spec.indices[name]}", f"{name}={call_spec.params[name]!r}")
        )
    return ",".join(parts)


def _collect_dependencies(definition: FixtureDef[object], request: "SubRequest") -> set[str]:
    """Return the names of `definition` and of the fixtures that it depends on, transitively."""
    names = [definition.argname, *definition.argnames]
    for name in names:
        if name != definition.argname and name in request._fixture_defs:
            names += set(request._fixture_defs[name].argnames) - set(names)
    return set(names)
