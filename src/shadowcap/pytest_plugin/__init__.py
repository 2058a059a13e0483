"""The pytest plugin. It imports the engines only after a marked test has been collected."""

import pytest

# pytest loads every installed plugin, so this module must import under any pytest version.
if hasattr(pytest, "StashKey"):
    from shadowcap.pytest_plugin.plugin import (
        pytest_addoption,
        pytest_collection_finish,
        pytest_configure,
        shadowcap_session,
    )

    __all__ = ["pytest_addoption", "pytest_collection_finish", "pytest_configure", "shadowcap_session"]
else:

    def pytest_runtest_setup(item: pytest.Item) -> None:
        if item.get_closest_marker("shadowcap"):
            pytest.fail(f"shadowcap needs pytest 7 or later, not {pytest.__version__}", pytrace=False)
