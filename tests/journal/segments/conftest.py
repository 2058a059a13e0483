import pytest

from tests.journal.segments.support import create_store


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "captures"


@pytest.fixture
def start_store(directory):
    """Return a factory of segment stores, which are closed after the test."""
    stores = []

    def open_store(**limits):
        stores.append(create_store(directory, **limits))
        return stores[-1]

    yield open_store
    for store in stores:
        store.close()
