import pytest

from torch_tpu.device_sim import workers


@pytest.fixture(autouse=True)
def _every_thread_asked_for(monkeypatch):
    """A test of three threads gets three, however few or busy the cores are."""
    monkeypatch.setattr(workers, "usable", lambda threads: max(threads, 1))
