import os
import subprocess
from pathlib import Path

import pytest

import shadowcap

LINKER_OPTIONS = {"lazy binding": "-Wl,-z,lazy", "full RELRO": "-Wl,-z,relro,-z,now"}


@pytest.fixture
def empty_journal(path):
    """The path of a journal without calls."""
    with shadowcap.record(path):
        pass
    return path


@pytest.fixture(scope="session")
def library_paths(tmp_path_factory):
    """The C client, linked in each way."""
    directory, source = tmp_path_factory.mktemp("native"), Path(__file__).with_name("native_client.c")
    paths = {name: directory / f"client{index}.so" for index, name in enumerate(LINKER_OPTIONS)}
    for name, option in LINKER_OPTIONS.items():
        command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-pthread", option, source]
        subprocess.run([*command, "-o", paths[name], "-ldl"], check=True)
    return paths
