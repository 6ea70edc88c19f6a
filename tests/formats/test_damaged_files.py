"""Cut and altered files give a FetchdError or a valid plan, and never a large allocation."""

import random
import tracemalloc

import pytest

from tests.support.checkpoints import write_files
from tests.support.samples import SAMPLES, read_and_check, values_or_refusal

CHECKSUMMED = {"npz", "npz-deflated", "ann1-xz", "go4ml-zip", "idx-gzip"}
SPLICES = [b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4), b"-1", b"9" * 20, b"1e999", b"null", b"[]"]


def damaged_copies(data, count):
    generator = random.Random(0)
    for _ in range(count):
        at, splice = generator.randrange(len(data)), generator.choice(SPLICES)
        yield generator.choice(
            [
                data[:at],
                data[:at] + bytes([data[at] ^ 1 << generator.randrange(8)]) + data[at + 1 :],
                data[:at] + splice + data[at + len(splice) :],
                data[:at] + splice + data[at + generator.randrange(3) :],
            ]
        )


@pytest.mark.parametrize("parser", SAMPLES)
async def test_damage(tmp_path, parser):
    name, data = next(iter(SAMPLES[parser].items()))
    path = write_files(tmp_path, SAMPLES[parser]) / name
    original, refusals = await read_and_check(path), 0
    assert original
    tracemalloc.start()
    try:
        for copy in damaged_copies(data, 200):
            path.write_bytes(copy)
            values = await values_or_refusal(path)
            refusals += values is None
            if parser in CHECKSUMMED:
                assert values in (None, original)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert refusals
    assert peak_bytes < 32 * 1024**2
