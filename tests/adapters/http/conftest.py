import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import trustme


class HttpServers:
    """The servers of server.py. They take a second to start, so tests pause them instead of stopping."""

    def __init__(self, directory):
        certificate_authority, self.ca_path, chain_path = (
            trustme.CA(),
            str(directory / "authority.pem"),
            directory / "chain.pem",
        )
        certificate_authority.cert_pem.write_to_path(self.ca_path)
        certificate_authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(chain_path)
        command = [sys.executable, Path(__file__).with_name("server.py"), chain_path]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        ports = self.process.stdout.readline().split()
        schemes = "http", "http", "https"
        self.httpbin, self.raw, self.tls = (
            f"{scheme}://127.0.0.1:{port}" for scheme, port in zip(schemes, ports, strict=True)
        )

    @contextmanager
    def pause(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.process.pid, signal.SIGCONT)

    def stop(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    servers = HttpServers(tmp_path_factory.mktemp("web"))
    yield servers
    servers.stop()


@pytest.fixture
def stoppable_servers(tmp_path_factory):
    """Servers that the test may stop."""
    servers = HttpServers(tmp_path_factory.mktemp("web"))
    yield servers
    if servers.process.returncode is None:
        servers.stop()
