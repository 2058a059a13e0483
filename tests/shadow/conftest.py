import pytest

from shadowcap.shadow import ShadowRunConfig


@pytest.fixture
def config(tmp_path):
    return ShadowRunConfig(tmp_path / "evidence/test", "counting", 42)
