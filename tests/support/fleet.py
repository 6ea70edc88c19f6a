"""What the tests of the shared tier have in common."""

import asyncio
import hashlib

from msgspec.structs import replace

from fetchd.cache.records import decode_record, encode_record
from fetchd.fleet.copy import MAGIC, RECORD
from fetchd.model.manifest import Blob
from fetchd.model.publication import Publication, StoredBlob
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
        lambda: len({r.connection for r in bucket.server.requests("*/tags/*")}) >= len(running)
    )
    await until(lambda: bucket.named("/lease") and any(r.status is None for r in origin.log))
    await asyncio.sleep(0.15)
    origin.resume()
    return await asyncio.gather(*running)


def is_upload(request):
    return request.method == "PUT" and "/blobs/" in request.path


def flipped(data):
    return data[:1000] + bytes([data[1000] ^ 1]) + data[1001:]


def weights_key(bucket):
    return max(bucket.named("/blobs/"), key=lambda key: len(bucket[key]))


def weights_sent(bucket):
    """Beyond the records, which are read first."""
    return bucket.server.bytes_sent("*/blobs/*") > 100_000


def forge(bucket, change_weights=bytes, change_record=lambda _: {}, stated_size=None):
    """As a writer of the bucket could: the manifest agrees with the blobs."""
    (tag,) = bucket.named("/tags/")
    root, manifest = tag.partition("tags/")[0], Publication.parse(bucket[tag], tag).manifest
    files = {}
    for name, blob in manifest.files.items():
        data = bucket[root + StoredBlob.of(blob, name).key]
        if name == RECORD:
            record = decode_record(data.removeprefix(MAGIC))
            data = MAGIC + encode_record(replace(record, **change_record(record)))
        else:
            data = change_weights(data)
        size = (name != RECORD and stated_size) or len(data)
        files[name] = Blob(hashlib.sha256(data).hexdigest(), size)
        bucket.add(root + StoredBlob.of(files[name], name).key, data)
    bucket.add(tag, Publication.of(replace(manifest, files=files)).text)
