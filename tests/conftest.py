import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
    if sizes_seen := sys.modules.get("torch._dynamo.pgo"):  # or earlier tests would make this one's shapes symbolic
        sizes_seen.reset_code_state()
