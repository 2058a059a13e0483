import pytest

from shadowcap._journal.ring import is_network_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.scap"


@pytest.fixture
def mapped_ring(tmp_path):
    probe = tmp_path / "probe"
    with probe.open("wb", buffering=0) as file:
        if is_network_file(file):
            pytest.skip("this file system cannot hold a mapped ring")
    probe.unlink()
