"""What the tests of the shared tier have in common."""

import asyncio

from tests.support.checkpoints import (
    random_tensors,
    safetensors_bytes,
)

SHAPES = {"a": (1 << 18,), "b": (300, 500)}
TENSORS, RETRAINED = random_tensors(SHAPES), random_tensors(SHAPES, seed=1)
FILE = safetensors_bytes(TENSORS)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


async def together(origin, bucket, pulls):
    """The origin sends no weights until every machine has looked in the bucket."""
    origin.hang("*", times=1)
    bucket.server.reset_log()
    running = [asyncio.ensure_future(each) for each in pulls]
    await until(
        lambda: len({r.connection for r in bucket.server.requests("*/labels/*")}) >= len(running)
    )
    await until(lambda: bucket.named("leases") and any(r.status is None for r in origin.log))
    await asyncio.sleep(0.15)
    origin.resume()
    return await asyncio.gather(*running)


def is_upload(request):
    return request.method == "PUT" and "/objects/" in request.path
