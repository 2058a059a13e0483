"""Captures on real servers, and replays each run alone: weeks later, with a dummy key and no services."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

import shadowcap
from tests.adapters.inbound.auth_apps import DUMMY_SIGNING_KEY, PASSWORD, REFRESH_TOKEN, SIGNING_KEY
from tests.adapters.inbound.support import read_stored_bytes

ROOT = Path(__file__).parents[3]
SERVICE = "tests.adapters.inbound.service"
GUNICORN = f"gunicorn {SERVICE}:wsgi_app --bind fd://{{}} --workers 2 --no-control-socket"
SERVERS = {
    "uvicorn": f"uvicorn {SERVICE}:asgi_app --fd {{}} --workers 2 --loop uvloop --no-access-log",
    "sync": GUNICORN,
    "threads-preload": f"{GUNICORN} --threads 4 --preload",
    "gevent": f"{GUNICORN} --worker-class gevent",
    "gevent-preload": f"{GUNICORN} --worker-class gevent --preload",
}


class DependencyHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{self.path} {os.urandom(4).hex()}".encode())

    def log_message(self, *_):
        pass


def build_environment(key, **overrides):
    return os.environ | {"PYTHONPATH": str(ROOT), "SITE_SIGNS_WITH": key, **overrides}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    directory = tmp_path_factory.mktemp("django")
    command = [sys.executable, "-m", "tests.adapters.inbound.django_site"]
    subprocess.run(command, cwd=directory, env=build_environment(SIGNING_KEY), check=True)
    return directory / "site.db"


@contextmanager
def run_server(command, directory):
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), DependencyHandler) as http,
        socket.create_server(("127.0.0.1", 0)) as sock,
    ):
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        dependency = f"http://127.0.0.1:{http.server_port}"
        server = subprocess.Popen(
            [sys.executable, "-m", *command.format(sock.fileno()).split()],
            cwd=directory,
            env=build_environment(SIGNING_KEY, DEPENDENCY=dependency),
            pass_fds=[sock.fileno()],
        )
        try:
            limits = httpx.Limits(max_keepalive_connections=0)
            with httpx.Client(
                base_url=f"http://127.0.0.1:{sock.getsockname()[1]}", timeout=60, limits=limits
            ) as client:
                yield client, dependency
        finally:
            server.terminate()
            server.wait()
            http.shutdown()


def request_orders(client):
    def request_order(number):
        content = [None, b"x" * 300_000, iter([b"in ", b"chunks"])][number % 3]
        return client.request("POST" if content else "GET", f"/orders/{number}", content=content)

    with ThreadPoolExecutor(6) as pool:
        bodies = {
            f"/orders/{number}": response.text
            for number, response in enumerate(pool.map(request_order, range(18)))
        }
    assert client.get("/orders/broken").status_code == 500
    with client.stream("GET", "/events") as events:
        assert all(line.isdecimal() for line, _ in zip(events.iter_lines(), range(3), strict=False))
    return bodies


def request_sessions(client, is_asgi):
    login = {"user": "ada", "password": PASSWORD, "refresh_token": REFRESH_TOKEN}
    client.post("/login", **{"json" if is_asgi else "data": login}).raise_for_status()
    return {path: client.get(path).text for path in ["/session", "/file"]}


def request_django(client):
    def post_form(path, **fields):
        tokens.append(re.search('value="(.*)"', client.get("/django/form").text)[1])
        return client.post(f"/django/{path}", data=fields | {"csrfmiddlewaretoken": tokens[-1]})

    tokens = []
    assert "refused" in post_form("join", username="ada", password1="short", password2="short").json()
    assert "joined" in post_form("join", username="ada", password1=PASSWORD, password2=PASSWORD).json()
    assert post_form("login", username="ada", password="not-the-password").status_code == 401
    link = post_form("login", username="ada", password=PASSWORD, refresh_token=REFRESH_TOKEN).json()["link"]
    me = client.get("/django/me")
    assert me.json() == {"user": "ada", "news": ["Welcome"]}
    assert "md5" in client.get("/django/account").text
    assert client.get("/django/broken").status_code == 500
    assert client.get(link).json() == {"valid": True}
    tokens += [link.rpartition("/")[2], client.cookies["sessionid"], client.cookies["csrftoken"]]
    assert client.post("/django/logout", data={"csrfmiddlewaretoken": "A" * 64}).status_code == 403
    assert post_form("logout").status_code == 200
    return {"/django/me": me.text, "/django/reset/***": '{"valid": true}'}, tokens


@pytest.mark.parametrize("server", SERVERS)
def test_every_captured_request_replays_alone(server, database, tmp_path):
    shutil.copy(database, tmp_path)
    with run_server(SERVERS[server], tmp_path) as (client, dependency):
        bodies, tokens = request_django(client)
        bodies |= request_orders(client) | request_sessions(client, is_asgi=server == "uvicorn")
    (tmp_path / "site.db").unlink()
    assert shadowcap.open_journal(tmp_path / "captures").status == "sealed"
    content = read_stored_bytes(tmp_path / "captures")
    assert b"/django/login" in content
    assert [
        secret for secret in (SIGNING_KEY, PASSWORD, REFRESH_TOKEN, *tokens) if secret.encode() in content
    ] == []

    command = [sys.executable, "-m", SERVICE, "asgi_app" if server == "uvicorn" else "wsgi_app"]
    output = subprocess.check_output(
        command, cwd=tmp_path, env=build_environment(DUMMY_SIGNING_KEY, DEPENDENCY=dependency)
    )
    runs = json.loads(output)
    failures = [f"{run['name']}: {run['failure']}" for run in runs if "failure" in run]
    assert not failures, "\n".join(failures)
    assert len(runs) == 38
    by_path = {run["name"].partition(" ")[2]: run for run in runs}
    assert {path: by_path[path]["answer"] for path in bodies} == bodies
    assert by_path["/django/broken"]["error"] == "KeyError: 'total'"
    assert by_path["/orders/broken"]["status"] == 500
    assert by_path["/django/reset/***"]["route"] == "/django/reset/<token>"
