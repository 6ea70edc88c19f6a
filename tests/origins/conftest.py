"""Every pull here has a cache of its own, and hardly waits between tries."""

import pytest


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch, cache_dir):
    monkeypatch.setattr("fetchd.origins.retrying._FIRST_WAIT_SECONDS", 0.002)
