import numpy as np
import pytest

from tests.support.checkpoints import safetensors_bytes


@pytest.fixture
def stalled(origin, cache_dir):
    """Makes the URL of 2 MB that stop partway, until the origin resumes."""

    def serve(name):
        url = origin.add(name, safetensors_bytes({"w": np.ones(500_000, "f4")}))
        origin.stall(name.replace("[", "[[]"), at=1_500_000)
        return url

    return serve
