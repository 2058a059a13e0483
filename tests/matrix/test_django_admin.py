"""A stock Django project with its admin, on PostgreSQL and gunicorn, beside Sentry."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.matrix.django_sentry import count_events, serve_sentry
from tests.support.databases import start_postgres

pytestmark = pytest.mark.timeout(600)

PASSWORD = "correct-horse-battery-41"
USERNAMES = ["ada", "bob", "cyd", "dan"]
REQUESTS_PER_USER = 10
SETTINGS = """
DATABASES["default"] = {{
    "ENGINE": "django.db.backends.postgresql",
    "HOST": "{0.host}", "PORT": {0.port}, "NAME": "{0.database}",
    "USER": "{0.user}", "PASSWORD": "{0.password}",
}}
"""
# Django prefers psycopg 3 where both drivers are installed.
HIDE_PSYCOPG_3 = 'raise ImportError("this project uses psycopg2")\n'
# The last user's hash is outdated, so that logging in also upgrades it.
CREATE_USERS = f"""
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.db import connection
assert connection.Database.__name__ == "psycopg2"
User.objects.all().delete()
hashes = [make_password({PASSWORD!r})] * {len(USERNAMES) - 1}
hashes.append(make_password({PASSWORD!r}, hasher="pbkdf2_sha1"))
for index, name in enumerate({USERNAMES!r}):
    User.objects.create(pk=index + 1, username=name, password=hashes[index], is_staff=True, is_superuser=True)
"""
VOLATILE = re.compile(
    r'(?<=name="csrfmiddlewaretoken" value=")\w{64}|(?<=csrftoken=)\w{32}|(?<=sessionid=)\w{32}'
    r"|\w{3}, \d\d \w{3} \d{4} \d\d:\d\d:\d\d GMT"
)


def run_python(project, *arguments, check=True, **environment):
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        command, cwd=project, env=os.environ | environment, capture_output=True, text=True
    )
    assert not check or process.returncode == 0, process.stdout + process.stderr
    return process


def create_project(project, database):
    run_python(project, "-m", "django", "startproject", "mysite", ".")
    with (project / "mysite/settings.py").open("a") as settings:
        settings.write(SETTINGS.format(database))
    (project / "psycopg.py").write_text(HIDE_PSYCOPG_3)
    shutil.copy(Path(__file__).with_name("django_production.py"), project / "production.py")
    run_python(project, "manage.py", "migrate")


def browse_admin(port, username):
    """Log in and read the admin's lists. Returns the responses, with `VOLATILE` values masked."""
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
        responses = [client.get("/admin/"), client.get("/admin/login/")]
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', responses[-1].text)[1]
        form = {"username": username, "next": "/admin/", "csrfmiddlewaretoken": token}
        responses += [
            client.post("/admin/login/", data=form | {"password": "not-the-password"}),
            client.post("/admin/login/", data=form | {"password": PASSWORD}),
            client.get("/admin/"),
            client.get("/admin/auth/user/"),
            client.get("/admin/auth/user/?q=a&o=-1"),
            client.get("/admin/auth/group/"),
            client.get("/admin/auth/user/?is_staff__exact=1&password__startswith=p"),
            client.get("/admin/auth/user/?username=%00"),
        ]
    statuses = [response.status_code for response in responses]
    assert statuses == [302, 200, 200, 302, 200, 200, 200, 200, 400, 500]
    # The last two are Django's debug page, which lists object addresses and the server's own frames.
    return [
        (
            [(name, VOLATILE.sub("*", value)) for name, value in response.headers.multi_items()],
            VOLATILE.sub("*", response.text),
        )
        for response in responses[:-2]
    ]


def serve_traffic(project, start_order):
    """Serve concurrent users with gunicorn. Returns what they and Sentry received."""
    run_python(project, "manage.py", "shell", "-c", CREATE_USERS)
    with serve_sentry() as (dsn, sentry_requests), socket.create_server(("127.0.0.1", 0)) as listener:
        environment = {"START_ORDER": start_order, "SENTRY_DSN": dsn}
        options = ["--bind", f"fd://{listener.fileno()}", "--threads", "4", "--timeout", "120"]
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", "production:application", *options],
            cwd=project,
            env=os.environ | environment | {"HOME": str(project), "XDG_RUNTIME_DIR": str(project)},
            pass_fds=[listener.fileno()],
        )
        ports = [listener.getsockname()[1]] * len(USERNAMES)
        listener.close()  # so that clients fail at once if gunicorn exits
        try:
            with ThreadPoolExecutor(len(USERNAMES)) as pool:
                responses = list(pool.map(browse_admin, ports, USERNAMES))
        finally:
            server.terminate()
            server.wait()
    return SimpleNamespace(responses=responses, events=count_events(sentry_requests), environment=environment)


@pytest.fixture(scope="module")
def deployments(tmp_path_factory):
    """Serve the project without capture and in both start orders, then stop every service."""
    project, results = tmp_path_factory.mktemp("project"), {}
    with start_postgres() as database:
        create_project(project, database)
        for start_order in ("sentry", "sentry,capture", "capture,sentry"):
            directory = shutil.copytree(project, tmp_path_factory.mktemp("deployment"), dirs_exist_ok=True)
            results[start_order] = serve_traffic(directory, start_order)
            results[start_order].project = directory
    return results


@pytest.fixture(params=["sentry,capture", "capture,sentry"])
def captured(deployments, request):
    return deployments[request.param]


def verify_build(project, environment):
    arguments = ["verify", "captures", "--app", "production:application", "--jsonl", "report.jsonl"]
    process = run_python(project, "-m", "shadowcap", *arguments, check=False, **environment)
    *runs, _ = map(json.loads, (project / "report.jsonl").read_text().splitlines())
    return process, runs


def test_capture_does_not_change_the_responses(deployments, captured):
    assert captured.responses == deployments["sentry"].responses


def test_capture_does_not_change_what_sentry_receives(deployments, captured):
    expected = deployments["sentry"].events
    event_types = [event[0] for event in expected.elements()]
    assert event_types.count("transaction") == len(USERNAMES) * REQUESTS_PER_USER
    assert event_types.count("error") >= len(USERNAMES)
    assert captured.events == expected


def test_every_request_verifies_with_the_services_stopped(captured):
    process, runs = verify_build(captured.project, captured.environment)
    assert process.returncode == 0, process.stdout + process.stderr
    assert [run["verdict"] for run in runs] == ["passed"] * len(USERNAMES) * REQUESTS_PER_USER


def test_a_changed_build_fails_on_the_requests_that_it_changes(captured, tmp_path):
    project = shutil.copytree(captured.project, tmp_path / "changed")
    with (project / "mysite/urls.py").open("a") as urls:
        urls.write(
            "from django.contrib.auth.admin import GroupAdmin\nGroupAdmin.show_full_result_count = False\n"
        )
        urls.write('admin.site.index_title = "Back office"\n')
    process, runs = verify_build(project, captured.environment)
    assert process.returncode == 1, process.stdout + process.stderr
    failed = sorted(run["name"] for run in runs if run["verdict"] != "passed")
    assert failed == sorted(["GET /admin/", "GET /admin/auth/group/"] * len(USERNAMES))
