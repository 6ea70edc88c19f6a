import contextlib

import pytest

from tests.support.checkpoints import deeplearn_files, random_tensors
from tests.support.daemon import daemon_in_loop


@pytest.fixture
async def make_daemon(tmp_path):
    async with contextlib.AsyncExitStack() as daemons:
        yield lambda **settings: daemons.enter_async_context(
            daemon_in_loop(tmp_path / "served", **settings)
        )


@pytest.fixture
async def daemon(make_daemon):
    return await make_daemon()


@pytest.fixture
def tensors():
    """One is large enough to be streamed, and one is empty."""
    return random_tensors({"z/big": (300, 500), "dense/bias": (8,), "step": (), "none": (0, 3)})


@pytest.fixture
def source(origin, tensors):
    return origin.add_all("ckpt", deeplearn_files(tensors) | {"vocab.json": b'["a"]'})
