"""A FastAPI service under uvicorn is captured beside its instrumentation, and verifies offline."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.conftest import ROOT
from tests.matrix.services import start_services

APPLICATION = "tests.matrix.fastapi_service:application"


def send_requests(client, quantity):
    return [
        client.post("/orders", json={"item": "tea", "quantity": quantity}).json()["total"],
        client.post("/orders", json={"item": "tea"}).status_code,
        client.get(f"/items/{quantity}").json()["target"],
    ]


@pytest.mark.parametrize("order", ["before", "after"])
def test_concurrent_requests_verify_and_a_changed_build_fails(tmp_path, order):
    def verify(**changes):
        command = [sys.executable, "-m", "shadowcap", "verify", "captures", "--app", APPLICATION, "--jobs=1"]
        arguments = [*command, "--jsonl", "report.jsonl"]
        process = subprocess.run(
            arguments, cwd=tmp_path, env=environment | changes, capture_output=True, text=True
        )
        lines = map(json.loads, (tmp_path / "report.jsonl").read_text().splitlines())
        return process, sorted(line["verdict"] for line in lines if "run" in line)

    with start_services() as services, socket.create_server(("127.0.0.1", 0)) as listener:
        settings = {"SERVICES": json.dumps(services), "INSTRUMENTATION": order, "PRICE": "5"}
        environment = os.environ | settings | {"PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "uvicorn", APPLICATION, "--fd", str(listener.fileno())]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with subprocess.Popen(command, cwd=tmp_path, env=environment, pass_fds=[listener.fileno()]) as server:
            try:
                with httpx.Client(base_url=url, timeout=120) as client, ThreadPoolExecutor(4) as executor:
                    responses = list(executor.map(send_requests, [client] * 4, range(4)))
            finally:
                server.terminate()
    assert responses == [[5 * quantity, 422, f"/items/{quantity}"] for quantity in range(4)]

    process, verdicts = verify()
    assert (process.returncode, verdicts) == (0, ["passed"] * 12), process.stdout + process.stderr
    process, verdicts = verify(PRICE="6")
    assert (process.returncode, verdicts) == (1, ["failed"] * 4 + ["passed"] * 8), process.stdout
