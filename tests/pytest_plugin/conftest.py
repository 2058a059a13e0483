"""A user's project in a temporary directory, and a loopback service for it to call."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import shadowcap

PRELUDE = """\
import os, httpx, pytest, shadowcap
API = os.environ["API"]
client = httpx.Client(base_url=API, verify=False)
def get(path, **options): return client.get(path, **options).json()
"""


class ApiHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        number = next(self.server.numbers)
        responses = {"/ticket": number, "/login": {"access_token": f"planted-token-{number:08}"}}
        body = json.dumps(responses.get(self.path, self.path.partition("?")[0].split("/")[1])).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class ApiServer(ThreadingHTTPServer):
    """Responds to /ticket with a new number, to /login with a new token, and to /NAME with NAME."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ApiHandler)
        self.seen, self.numbers = [], itertools.count(1)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class PytestResult:
    def __init__(self, process):
        self.status, self.output = process.returncode, process.stdout + process.stderr
        lines = re.findall(r"^(PASSED|FAILED|ERROR|XFAIL|XPASS) \S+?::(\S+)", self.output, re.MULTILINE)
        self.outcomes = {}
        for outcome, name in lines:
            self.outcomes[name] = f"{self.outcomes.get(name, '')} {outcome}".strip()
        self.summary = "".join(re.findall(r"= shadowcap =+\n(.*?)^=", self.output, re.DOTALL | re.MULTILINE))


class Project:
    def __init__(self, root, api):
        self.root, self.api = root, api
        self.configure("")

    def configure(self, table):
        (self.root / "pyproject.toml").write_text(
            f"[tool.pytest.ini_options]\n[tool.shadowcap]\n{textwrap.dedent(table)}"
        )

    def write(self, source, name="test_it.py"):
        shutil.rmtree(
            self.root / "__pycache__", ignore_errors=True
        )  # cached bytecode has one-second timestamps
        (self.root / name).write_text(PRELUDE + textwrap.dedent(source))

    def run(self, *args, plugins=(), status=0, **variables):
        plugin_options = [f"-p{name}" for name in ("shadowcap.pytest_plugin", *plugins)]
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-rpfExX",
            "--strict-markers",
            "--assert=plain",
            "--tb=short",
        ]
        variables |= {
            "API": self.api.url,
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONDONTWRITEBYTECODE": "",
        }
        process = subprocess.run(
            [*command, *plugin_options, *args],
            cwd=self.root,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=100,
        )
        run = PytestResult(process)
        assert run.status == status, run.output
        return run

    def record(self, *args, **options):
        return self.run("--shadowcap=record", *args, **options)

    def replay(self, *args, **options):
        self.api.stop()
        return self.run(*args, **options)

    def read_journals(self):
        paths = self.root.rglob("*.scap")
        return {str(path.relative_to(self.root)): path.read_bytes() for path in sorted(paths)}

    def list_call_paths(self, pattern):
        (path,) = self.root.glob(f"journals/{pattern}.scap")
        urls = (call.arguments.get("url") for call in shadowcap.open_journal(path).calls())
        return ["/" + url.rpartition("/")[2] for url in urls if url]


@pytest.fixture
def project(tmp_path):
    api = ApiServer()
    yield Project(tmp_path, api)
    api.stop()
