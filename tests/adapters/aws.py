"""A moto server on loopback, in a child process, and the settings that direct the AWS SDKs to it."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "AKIADUMMYACCESSKEY00",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-access-key-0123456789abcdef",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}

_SERVE = """
import logging, sys
from moto.server import ThreadedMotoServer

logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()  # returns when the parent process exits
"""


class Moto:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, "-c", _SERVE], **pipes)
        self.port = int(self._process.stdout.readline())
        self.url = f"http://127.0.0.1:{self.port}"

    @contextmanager
    def pause(self):
        """Pause the server in the block, which proves that a replay is offline without a slow restart."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def stop(self):
        if self._process.returncode is None:
            self._process.kill()
            self._process.communicate()


@contextmanager
def moto_server():
    """Start moto, with only dummy AWS settings in the environment. It is slow: use one for a module."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with mock.patch.dict(os.environ, others | ENVIRONMENT, clear=True):
        server = Moto()
        try:
            yield server
        finally:
            server.stop()
