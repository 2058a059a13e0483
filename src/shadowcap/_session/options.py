"""The options that every session takes, and the options and versions that a journal stores."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, TypedDict, cast

from shadowcap._redaction.redactor import Redactor
from shadowcap._runtime.engine import EngineSettings
from shadowcap.adapters.registry import ADAPTERS, resolve_adapter_names

RECORDED_SETTINGS = ("adapters", "hosts", "secret_names")


class SessionOptions(TypedDict, total=False):
    """The keyword options of `record()`, `replay()` and `capture()`."""

    adapters: Iterable[str] | None
    """The client libraries, or groups such as "sql", to hook. A replay takes them from its journal."""
    hosts: Mapping[str, str] | None
    """Resource names by host pattern, as {"127.0.0.1:*": "api"}."""
    allow: Iterable[str]
    """Hosts and programs that stay live."""
    allow_local: bool
    """Let subprocesses, and loopback sockets that no adapter records, stay live."""
    secret_names: Iterable[str]
    """Additional field names whose values are redacted."""
    find_secrets: Callable[[str], Iterable[str]] | None
    """Returns the additional secrets in a string."""
    app_version: str | None
    """The application's version, which the `artifacts` dimension compares."""


class ValidatedOptions(TypedDict, total=False):
    """`SessionOptions` after validation: no value is None or a one-shot iterator."""

    adapters: list[str]
    hosts: dict[str, str]
    allow: tuple[str, ...]
    allow_local: bool
    secret_names: tuple[str, ...]
    find_secrets: Callable[[str], Iterable[str]]
    app_version: str


def collect_versions(app_version: str | None) -> dict[str, str]:
    """Return the versions of Python, the application, and each package imported under its own name."""
    versions = {
        name: version
        for name, version in _find_installed_versions(tuple(sys.path)).items()
        if name in sys.modules
    }
    versions["python"] = sys.version.split()[0]
    if app_version is not None:
        versions["application"] = str(app_version)
    return versions


def build_journal_metadata(options: ValidatedOptions, inner_calls: Iterable[str]) -> dict[str, str]:
    return collect_versions(options.get("app_version")) | serialize_settings(options, inner_calls)


def serialize_settings(options: ValidatedOptions, inner_calls: Iterable[str] = ()) -> dict[str, str]:
    """Return, as JSON, the options that a replay must share with its recording."""
    settings: dict[str, object] = {name: options.get(name) for name in RECORDED_SETTINGS if name in options}
    settings |= {"inner_calls": list(inner_calls)} if inner_calls else {}
    return {name: json.dumps(value) for name, value in settings.items()}


@cache
def _find_installed_versions(directories: tuple[str, ...]) -> dict[str, str]:
    # Directory names give the same result as importlib.metadata, at a hundredth of its cost.
    entries = (
        entry
        for directory in reversed(directories)
        if os.path.isdir(directory)
        for entry in _list_directory(directory)
    )
    parts = (
        entry.removesuffix(".dist-info").partition("-") for entry in entries if entry.endswith(".dist-info")
    )
    return {name.lower(): version for name, _, version in parts}


def _list_directory(directory: str) -> list[str]:
    return os.listdir(directory) if os.access(directory, os.R_OK) else []


def validate_options(options: SessionOptions) -> ValidatedOptions:
    """Validate `options`, and return those that are not None, with iterables copied into tuples."""
    validated: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if unknown := options.keys() - SessionOptions.__annotations__.keys():
        raise TypeError(
            f"there is no setting {min(unknown)}=; there are {', '.join(SessionOptions.__annotations__)}"
        )
    for name in validated.keys() & {"adapters", "allow", "secret_names"}:
        validated[name] = _validate_strings(name, validated[name])
    if "adapters" in validated:
        validated["adapters"] = resolve_adapter_names(validated["adapters"])
    hosts = validated.get("hosts", {})
    if not isinstance(hosts, Mapping) or not all(
        type(name) is str and name for name in (*hosts, *hosts.values())
    ):
        raise TypeError(
            f'hosts= maps host patterns to resource names, as {{"127.0.0.1:*": "api"}}, not {hosts!r}'
        )
    return cast(ValidatedOptions, validated | ({"hosts": dict(hosts)} if hosts else {}))


def build_engine_settings(options: ValidatedOptions) -> EngineSettings:
    return EngineSettings(
        Redactor(options.get("secret_names", ()), options.get("find_secrets")),
        options.get("allow", ()),
        bool(options.get("allow_local")),
        dict(options.get("hosts", {})),
        frozenset(options.get("adapters", ADAPTERS)),
    )


def _validate_strings(setting: str, values: Iterable[str]) -> tuple[str, ...]:
    if isinstance(values, str):
        raise TypeError(f"{setting}= takes a list: write {setting}=[{values!r}]")
    values = tuple(values)
    if not all(isinstance(value, str) for value in values):
        raise TypeError(f"{setting}= takes a list of strings, not {values!r}")
    return values
