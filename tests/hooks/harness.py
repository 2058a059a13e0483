"""Runs a workload module with a counting wrapper beneath and above every patched function.

    python -m tests.hooks.harness WORKLOAD     # prints a report as JSON

A module in `workloads/` has functions named `exercise_*`, sync or async, which use a library as an
application does. Each runs with no session, under `record`, and in a captured run, and must return equal
values. The module may have:

- `start_services()`, a context manager. What it yields is the argument of each function.
- `EXCEPTIONS`, a dict from a hook's name, or a shell pattern, to `(rule, reason)`. The rule `"arguments"`
  lets the hook wrap a callback or stream among the arguments; the call counts must still be equal.
  `"unreached"` is for a function that no recording calls.
"""

import asyncio
import contextlib
import functools
import importlib
import inspect
import json
import pathlib
import sys
import tempfile
from collections import Counter, defaultdict

import shadowcap
from shadowcap._instrumentation import import_hook, native_patch
from shadowcap._runtime import patching

calls = {"above": defaultdict(Counter), "beneath": defaultdict(Counter)}
hook_names = set()
watched_modules = set()


def count_calls(function, layer, name):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        identities = tuple(map(id, args)), tuple(sorted((key, id(value)) for key, value in kwargs.items()))
        calls[layer][name][identities] += 1
        return function(*args, **kwargs)

    return wrapper


def wrap_attribute(owner, attribute, layer, name):
    """Return whether the attribute is a function, which can be counted."""
    entry = inspect.getattr_static(owner, attribute)
    if isinstance(entry, classmethod | staticmethod):
        setattr(owner, attribute, type(entry)(count_calls(entry.__func__, layer, name)))
    elif inspect.isroutine(entry) and callable(entry):
        setattr(owner, attribute, count_calls(entry, layer, name))
    else:
        return False
    return True


def instrument_hooks():
    set_attribute, replace_code = patching.AttributePatch._set_attribute, native_patch.CodePatch._replace_code
    activate = import_hook._ImportHook._activate_hooks
    instrumented = set()

    def set_attribute_between_wrappers(hook):
        is_new = hook not in instrumented
        instrumented.add(hook)
        is_counted = is_new and wrap_attribute(hook.owner, hook.attribute, "beneath", hook.name)
        set_attribute(hook)
        if is_counted and wrap_attribute(hook.owner, hook.attribute, "above", hook.name):
            hook_names.add(hook.name)

    def replace_code_between_wrappers(hook):
        if hook not in instrumented:
            instrumented.add(hook)
            hook_names.add(hook.name)
            handler, beneath = hook.handler, count_calls(hook._original, "beneath", hook.name)
            above = count_calls(functools.partial(handler, beneath), "above", hook.name)
            hook.handler = lambda _, /, *args, **kwargs: above(*args, **kwargs)
        replace_code(hook)

    def activate_and_record(hook):
        watched_modules.add(hook.name)
        activate(hook)

    patching.AttributePatch._set_attribute = set_attribute_between_wrappers
    native_patch.CodePatch._replace_code = replace_code_between_wrappers
    import_hook._ImportHook._activate_hooks = activate_and_record


def call_function(function, arguments):
    result = function(*arguments)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def find_violations(context):
    for name in sorted(calls["above"].keys() | calls["beneath"].keys()):
        above, beneath = calls["above"][name], calls["beneath"][name]
        if above.total() != beneath.total():
            yield name, "count", f"{context}: called {above.total()} times; original {beneath.total()} times"
        elif above != beneath:
            yield name, "arguments", f"{context}: {(above - beneath).total()} calls had other arguments"


def run_workload(module, directory):
    functions = {name: value for name, value in vars(module).items() if name.startswith("exercise_")}
    violations, reached = [], set()
    with getattr(module, "start_services", contextlib.nullcontext)() as services:
        arguments = () if services is None else (services,)
        expected = {name: call_function(function, arguments) for name, function in functions.items()}
        for mode in shadowcap.record, shadowcap.capture:
            with mode(directory / mode.__name__):
                for name, function in functions.items():
                    context = f"{name} under {mode.__name__}"
                    for layer in calls.values():
                        layer.clear()
                    results = []
                    shadowcap.entry(name)(lambda: results.append(call_function(function, arguments)))()  # noqa: B023
                    violations += find_violations(context)
                    reached |= {name for name, counts in calls["above"].items() if counts}
                    if results != [expected[name]]:
                        violations.append(
                            (name, "result", f"{context}: {results[0]!r} != {expected[name]!r}")
                        )
    return {"violations": violations, "reached": sorted(reached)}


def list_hooks(directory):
    """Import every module that has a hook, and name the functions that are then patched."""
    from django import setup
    from django.conf import settings

    settings.configure(INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"])
    setup()
    importlib.import_module("pymysql").install_as_MySQLdb()
    imported = set()
    with shadowcap.record(directory / "run.scap"):
        while pending := watched_modules - imported:
            for name in sorted(pending):
                imported.add(name)
                with contextlib.suppress(ImportError):
                    importlib.import_module(name)
        return {"hooks": sorted(hook_names), "skipped": dict(patching.skipped_hooks)}


def main(workload=None):
    instrument_hooks()
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(sys.stderr):
        if workload is None:
            report = list_hooks(pathlib.Path(name))
        else:
            module = importlib.import_module(f"tests.hooks.workloads.{workload}")
            report = run_workload(module, pathlib.Path(name))
            report["exceptions"] = getattr(module, "EXCEPTIONS", {})
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
