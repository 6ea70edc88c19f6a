"""Cut and altered files of the JSON formats and Hailo give a FetchdError or a valid plan."""

import copy
import math
import os
import random
import tracemalloc

import msgspec
import pytest

from fetchd.errors import FetchdError
from fetchd.model.plan import Annotations
from tests.support import hailo_models
from tests.support import tfjs_models as tfjs
from tests.support.checkpoints import deeplearn_files, random_tensors
from tests.support.sources import materialise

ROUNDS = int(os.environ.get("FETCHD_TEST_MUTATIONS", "120"))
MAX_HEAP_BYTES = 32 * 2**20

ODD_VALUES = [
    *(None, True, 0, 1, -1, 2**31, 2**40, 2**64, -(10**400), 0.5, 1e308, math.nan, math.inf),
    *("", "0", "-1", "9" * 30, "\ud800", "\0", "^", "a:b:c:d", "/" * 300, "string", "Sequential"),
    *([], [[]], [None], [2**30], [0, 2**62], ["a", 0, 0], {}, {"": {}}, {"args": 1}, {"s": [256]}),
]
KERAS_WEIGHTS = [tfjs.floats("tower/dense/kernel", 3)]
WEIGHTS = tfjs.every_kind_of_weight()
POINTED_TO = tfjs.model_files(KERAS_WEIGHTS)
DEEPLEARN = deeplearn_files(random_tensors())
LAYERS = [tfjs.layer("Dense", "a", batch_input_shape=[None, 2]), tfjs.layer("Dense", "b")]
SAMPLES = {
    "deeplearn": DEEPLEARN | {"manifest.json": msgspec.json.decode(DEEPLEARN["manifest.json"])},
    "pointer": {"manifest.json": {"model": "model.json", "labels": ["a"]}} | POINTED_TO,
    "weights": tfjs.model_files(WEIGHTS[:5], WEIGHTS[5:8], WEIGHTS[8:], shard_bytes=30),
    "graph": tfjs.model_files([tfjs.floats("kernel", 1)], **tfjs.graph_def()),
    "keras 2": tfjs.model_files(KERAS_WEIGHTS, modelTopology=tfjs.siamese(tfjs.keras_2_call, 1, 1)),
    "keras 3": tfjs.model_files(KERAS_WEIGHTS, modelTopology=tfjs.siamese(tfjs.keras_3_call, 0, 1)),
    "sequential": {"model.json": {"modelTopology": {"class_name": "Sequential", "config": LAYERS}}},
    "hailo": hailo_models.model_files(),
}


def places(value):
    """Every (container, key) inside a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def with_altered_values(files, chance):
    files = copy.deepcopy(files)
    for _ in range(chance.choice([1, 1, 2, 3])):
        inside = [place for document in files.values() for place in places(document)]
        if not inside:
            break
        (container, key), (other, other_key) = chance.choice(inside), chance.choice(inside)
        match chance.randrange(5):
            case 0:
                del container[key]
            case 1:
                container[key] = copy.deepcopy(other[other_key])
            case 2 if isinstance(container, dict):
                container[chance.choice(["\ud800", "", str(other_key)])] = container.pop(key)
            case _:
                container[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return files


def with_altered_bytes(files, chance):
    files = tfjs.encoded(files)
    name = chance.choice(list(files))
    at, data = chance.randrange(len(files[name]) + 1), files[name]
    patch = chance.choice([chance.randbytes(1), b"\xff\xff\xff\x7f", b"9"])
    changes = [
        data[:at],
        data[:at] + patch + data[at:],
        data[:at] + patch + data[at + len(patch) :],
    ]
    return files | {name: chance.choice(changes)}


async def check(folder, files):
    try:
        plan = await tfjs.plan_of(folder, files)
        materialise(plan)
    except FetchdError as error:
        str(error).encode()
        return
    for encoding in (msgspec.msgpack, msgspec.json):
        stored = encoding.decode(encoding.encode(plan.annotations), type=Annotations)
        assert stored == plan.annotations


@pytest.fixture
def chance():
    tracemalloc.start()
    yield random.Random(0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < MAX_HEAP_BYTES


@pytest.mark.parametrize("alter", [with_altered_values, with_altered_bytes])
@pytest.mark.parametrize("sample", SAMPLES)
async def test_altered_files(tmp_path, chance, sample, alter):
    for _ in range(ROUNDS):
        await check(tmp_path, alter(SAMPLES[sample], chance))


def with_altered_header(archive, chance):
    """The checksum is made right again, so that the change reaches what lies behind it."""
    starts = [at for at in range(0, len(archive), 512) if archive[at + 257 : at + 262] == b"ustar"]
    start = chance.choice(starts)
    header = bytearray(archive[start : start + 512])
    at, patch = chance.choice(
        [
            (124, b"%011o" % chance.choice([0, 1, 511, 5000, 8**11 - 1])),
            (124, chance.choice([b"\xff" * 10, b"\x80", b"\xff"]) + chance.randbytes(2)),
            (156, chance.choice([b"1", b"2", b"5", b"L", b"K", b"S", b"x", b"g"])),
            (chance.randrange(510), chance.randbytes(2)),
        ]
    )
    header[at : at + len(patch)] = patch
    header[148:156] = b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return archive[:start] + header + archive[start + 512 :]


async def test_altered_archives(tmp_path, chance):
    archive = hailo_models.har_bytes(SAMPLES["hailo"], prefix="long" * 30 + "/")
    for _ in range(ROUNDS):
        await check(tmp_path, with_altered_bytes({"net.har": archive}, chance))
        await check(tmp_path, {"net.har": with_altered_header(archive, chance)})
