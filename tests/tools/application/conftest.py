import pytest


@pytest.fixture
def in_app_directory(app_directory, monkeypatch):
    """Change to the test module's application directory, and assert that no live call was made."""
    monkeypatch.chdir(app_directory)
    yield app_directory
    assert not (app_directory / "live.log").exists()
