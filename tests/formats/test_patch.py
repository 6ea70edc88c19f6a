import contextlib
import struct
import tracemalloc

import numpy as np
import pytest

from fetchd.formats import patch
from fetchd.formats.patch import BadPatchError, Patched, write_patch, zstd
from fetchd.runtime.spans import DiskSpan


@pytest.fixture
def on_disk(tmp_path):
    def write(name, data):
        (tmp_path / name).write_bytes(data)
        return DiskSpan(tmp_path / name, 0, len(data))

    return write


@pytest.fixture
def diff(on_disk, tmp_path):
    def make(old, new):
        with (tmp_path / "out").open("wb") as out:
            is_worthwhile = write_patch(on_disk("old", old), on_disk("new", new), out)
        return (tmp_path / "out").read_bytes() if is_worthwhile else None

    return make


@pytest.fixture
def apply(on_disk):
    def run(base, patches, size, span=None):
        spans = [on_disk(f"patch{number}", each) for number, each in enumerate(patches)]
        file = Patched([on_disk("base", base)], spans, size)
        return b"".join(map(bytes, file.chunks(*span or (0, size))))

    return run


def moved(data, random, share, width):
    values = np.frombuffer(data[: len(data) // width * width], f"<u{width}").copy()
    chosen = random.random(len(values)) < share
    values[chosen] += random.integers(-2, 3, chosen.sum()).astype(values.dtype)
    return values.tobytes() + data[values.nbytes :]


@pytest.mark.parametrize("seed", range(40))
def test_a_chain_of_patches_gives_the_same_bytes(diff, apply, monkeypatch, seed):
    monkeypatch.setattr(patch, "BLOCK_BYTES", 4096)
    random = np.random.default_rng(seed)
    base = random.bytes(random.integers(6000, 200_000))
    growth, width = random.choice([-5000, -8, 0, 0, 3, 64]), random.choice([1, 2, 4])
    versions = [base, bytes(max(0, growth)) + base[max(0, -growth) :]]
    for share in (0.0005, 0.02, 1):
        versions.append(moved(versions[-1], random, share, width))
    patches = list(map(diff, versions, versions[1:]))
    assert apply(base, patches, len(versions[-1])) == versions[-1]
    for start, stop in np.sort(random.integers(0, len(versions[-1]), (8, 2))).tolist():
        assert apply(base, patches, len(versions[-1]), (start, stop)) == versions[-1][start:stop]


def test_the_largest_differences_wrap_around(diff, apply):
    old = np.tile(np.uint16([0, 0xFFFF, 0x8000, 0x7FFF]), 1000)
    new = np.tile(np.uint16([0x8000, 0, 0, 0xFFFF]), 1000)
    assert apply(old.tobytes(), [diff(old.tobytes(), new.tobytes())], 8000) == new.tobytes()


def test_unrelated_files_get_no_patch(diff):
    random = np.random.default_rng(0)
    assert diff(random.bytes(50_000), random.bytes(50_000)) is None


def test_a_mutated_patch_is_refused_or_gives_the_stated_size(diff, apply):
    random = np.random.default_rng(0)
    base = random.bytes(5000)
    sound = diff(base, moved(base, random, 0.02, 2))
    for position in range(len(sound)):
        with pytest.raises(BadPatchError):
            apply(base, [sound[:position]], 5000)
        mutated = sound[:position] + random.bytes(1) + sound[position + 1 :]
        with contextlib.suppress(BadPatchError):
            assert len(apply(base, [mutated], 5000)) == 5000


def test_a_frame_that_unpacks_to_too_much_is_not_unpacked(apply):
    frame = zstd.compress(bytes(64 << 20), 1)
    body = struct.pack("<I", len(frame)) + frame
    bomb = struct.pack("<8sQQBI", patch.MAGIC, 5000, 5000, 2, len(body)) + body
    tracemalloc.start()
    try:
        with pytest.raises(BadPatchError):
            apply(bytes(5000), [bomb], 5000)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
