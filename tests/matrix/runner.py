"""Runs every scenario in one process, and prints a JSON report for each.

python -m tests.matrix.runner MODE ORDER SERVICES_JSON

ORDER says whether the instrumentation starts "before" or "after" the session, or is "absent".
"""

import contextlib
import json
import sys
import traceback
from urllib.parse import urlsplit

import django
from django.conf import settings

import shadowcap
from tests.matrix.instrumentation import Telemetry


def run_scenario(name, item, session=None):
    report = {}
    try:
        with session or contextlib.nullcontext(), telemetry.collect() as reported:
            report["result"] = repr(entry_points[name](item))
        report["telemetry"] = reported
    except Exception as error:
        report["error"] = f"{type(error).__name__}\n{traceback.format_exc(limit=-8)}"
    return report


def replay_scenario(name, source):
    if source == "record":
        path, run_id = f"{name}.scap", None
    else:
        path, run_id = (
            "captures",
            next(run.id for run in shadowcap.open_journal("captures").runs() if run.name == name),
        )
    report = run_scenario(name, "tea", shadowcap.replay(path, run=run_id))
    # The entry point's own argument stays as recorded, so only the client's call can show the change.
    changes.append("pot")
    report["changed"] = run_scenario(name, "tea", shadowcap.replay(path, run=run_id))
    changes.clear()
    return report


def configure_django(url):
    database = {"NAME": url.path[1:], "USER": url.username, "PASSWORD": url.password, "PORT": url.port}
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "HOST": url.hostname, **database}},
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
    )


def make_entry_point(name, scenario):
    return shadowcap.entry(name)(lambda item: scenario(services, "".join([item, *changes])))


mode, order, services = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
telemetry, changes = Telemetry(), []
configure_django(urlsplit(services["postgres"]))
if order == "before":
    telemetry.start()
if mode == "capture":
    shadowcap.capture("captures").start()
elif mode != "live":
    # An open session keeps the hooks installed, so they lie beneath instrumentation that starts after it.
    outer_session = shadowcap.record("start-up.scap", overwrite=True).start()

from tests.matrix import scenarios  # noqa: E402

django.setup()
if order == "after":
    telemetry.start()
if mode not in ("live", "capture"):
    outer_session.discard()
entry_points = {name: make_entry_point(name, scenario) for name, scenario in scenarios.SCENARIOS.items()}

if mode.startswith("replay-"):
    reports = {name: replay_scenario(name, mode.removeprefix("replay-")) for name in entry_points}
else:
    reports = {
        name: run_scenario(name, "tea", shadowcap.record(f"{name}.scap") if mode == "record" else None)
        for name in entry_points
    }
print(json.dumps(reports))
