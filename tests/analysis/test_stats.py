"""Statistics, held to exact arithmetic and to numpy."""

import asyncio
import statistics
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import fetchd
from fetchd.analysis import values
from fetchd.model.stats import Stats
from fetchd.model.tensors import DTYPES
from tests.support.checkpoints import safetensors_bytes
from tests.support.gguf_files import write_gguf

pytestmark = pytest.mark.usefixtures("cache_dir")

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.standard_normal(1500)
HARD = {
    "a large mean": (1e4 + NOISE / 100).astype("f4"),
    "a larger one": 1e12 + NOISE / 100,
    "a negative one": -1e12 + NOISE / 100,
    "near overflow": (NOISE.clip(-1, 1) * 3.4e38).astype("f4"),
    "near float64's": NOISE.clip(-1, 1) * 1.79e308,
    "both ends apart": np.repeat([1.7e308, -1.7e308], [1400, 100]),
    "tiny": NOISE * 1e-300,
    "constant": np.full(1500, 0.1),
    "int64's top": np.iinfo("i8").max - RANDOM.integers(0, 9, 1500),
    "int64's ends": np.array([np.iinfo("i8").min, np.iinfo("i8").max, 1] * 500),
    "uint64's top": np.iinfo("u8").max - RANDOM.integers(0, 9, 1500, "u8"),
    "int8": np.array([-128, 127] * 750, "i1"),
    "bool": NOISE > 1,
    "holes": np.where(NOISE > 1, np.nan, np.where(NOISE < -1, -np.inf, NOISE)).astype("f4"),
    "a run of NaN": np.concatenate([np.full(1000, np.nan), NOISE[:500] + 5]),
    "scalar": np.array(-2.5, "f2"),
}


@pytest.fixture(params=[256, values.BATCH_ITEMS], ids=["in parts", "in rows"])
def stats_of(request, tmp_path, monkeypatch):
    monkeypatch.setattr(values, "BATCH_ITEMS", request.param)

    def measure(tensors, **keywords):
        path = fetchd.save_checkpoint_sync(tensors, tmp_path / "m.npz")
        return fetchd.describe_sync(path, stats=True, **keywords).stats

    return measure


def assert_exact(stats, numbers):
    finite = [each for each in numbers if np.isfinite(float(each))]
    nan = sum(np.isnan(float(each)) for each in numbers)
    assert (stats.nan, stats.inf) == (nan, len(numbers) - len(finite) - nan)
    assert (stats.min, stats.max) == (min(finite), max(finite))
    deviation = statistics.pstdev(finite)
    assert stats.std == pytest.approx(deviation, rel=1e-9, abs=0)
    assert stats.mean == pytest.approx(statistics.mean(finite), rel=1e-14, abs=deviation * 1e-12)


def test_hard_values_give_the_figures_of_exact_arithmetic(stats_of):
    stats = stats_of(HARD, bins=8)
    assert list(stats) == list(HARD)
    for name, array in HARD.items():
        assert_exact(stats[name], array.ravel().tolist())
        assert sum(stats[name].histogram) == np.isfinite(array).sum()


def test_every_bit_pattern_of_the_narrow_types(stats_of):
    tensors = {
        name: np.arange(2**kind.bits - 1, dtype="u2" if kind.bits > 8 else "u1")[::-1]
        .copy()
        .view(getattr(ml_dtypes, name, name))[:: 15 if kind.bits > 8 else 1]
        for name, kind in DTYPES.items()
        if kind.bits <= 16 and kind.bits != 6 and name != "bool"
    }
    for name, stats in stats_of(tensors).items():
        with np.errstate(invalid="ignore"):
            assert_exact(stats, tensors[name].astype("f4").tolist())


def test_what_has_no_finite_number_has_no_figures(stats_of):
    tensors = {
        "empty": np.zeros((0, 3)),
        "words": np.array([b"a", b"bc"], object),
        "text": np.array(["a", "bc"]),
        "broken": np.array([np.nan, np.inf, np.nan]),
        "complex": np.array([3 + 4j, -5, complex(np.inf, np.nan), complex(0, np.inf)], "c8"),
    }
    expected = [Stats()] * 3 + [Stats(2, 1), Stats(1, 1, 5, 5, 5, 0)]
    assert list(stats_of(tensors).values()) == expected


def test_floats_that_are_not_read_are_not_said_to_be_finite(tmp_path, cache_dir, run_cli):
    record = np.array([(np.nan, 1)], [("loss", "f4"), ("step", "i4")])
    np.savez(path := tmp_path / "odd.npz", **{"log.0": record, "log.1": record})
    assert set(fetchd.describe_sync(path, stats=True).stats.values()) == {Stats(None, None)}
    assert "not checked: log.0, log.1" in run_cli("show", path, "--stats", "--tree").stdout


def test_an_id_of_files_that_were_not_read_leads_to_its_source(tmp_path, cache_dir):
    (folder := tmp_path / "run").mkdir()
    np.savez(folder / "checkpoint20.npz", w=NOISE)
    with pytest.raises(fetchd.UsageError, match=f"Name their source instead: {folder}"):
        fetchd.describe_sync(fetchd.get_sync(folder).parent.name)
    assert fetchd.describe_sync(folder).parameter_count == NOISE.size


def test_a_histogram_has_numpys_bins_and_keeps_an_outlier(stats_of):
    large = np.append(RANDOM.random(100_002), 7)
    stats = stats_of({"small": NOISE, "large": large}, bins=6)
    assert list(stats["small"].histogram) == np.histogram(NOISE, 6)[0].tolist()
    assert [bool(count) for count in stats["large"].histogram] == [1, 0, 0, 0, 0, 1]


@pytest.mark.usefixtures("stats_of")
def test_quantized_blocks_count_as_their_values(tmp_path):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = {name: gguf.quantize(RANDOM.standard_normal((9, 64), "f4"), kind) for name in "ab"}
    (path,) = write_gguf(tmp_path / "q.gguf", {n: (each, "q4_0") for n, each in blocks.items()})
    described = fetchd.describe_sync(path, stats=True)
    assert described.parameter_count == 2 * 9 * 64
    for name, each in blocks.items():
        assert_exact(described.stats[name], gguf.dequantize(each, kind).ravel().tolist())


@pytest.mark.usefixtures("stats_of")
def test_a_damaged_file_gives_no_figures(tmp_path):
    path = fetchd.save_checkpoint_sync({"w": NOISE}, tmp_path / "m.npz")
    path.write_bytes(path.read_bytes().replace(NOISE[700].tobytes(), bytes(8)))
    with pytest.raises(fetchd.IntegrityError, match="'w' is damaged"):
        fetchd.describe_sync(path, stats=True)


def test_memory_does_not_grow_with_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "BATCH_ITEMS", 1 << 14)
    (path := tmp_path / "m.safetensors").write_bytes(safetensors_bytes({"w": np.ones(4 << 20)}))
    fetchd.describe_sync(path, stats=True)  # For its imports.
    tracemalloc.start()
    try:
        assert fetchd.describe_sync(path, stats=True).stats["w"].mean == 1
        assert not fetchd.diff_sync(path, path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


async def test_a_cancelled_call_stops_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "BATCH_ITEMS", 256)
    (path := tmp_path / "m.safetensors").write_bytes(safetensors_bytes({"w": np.ones(4 << 20)}))
    task, loop = asyncio.create_task(fetchd.describe(path, stats=True)), asyncio.get_running_loop()
    read, bytes_of = [], values.RowReader.bytes_of

    def cancelling(reader, batch):
        read.append(loop.call_soon_threadsafe(task.cancel))
        return bytes_of(reader, batch)

    monkeypatch.setattr(values.RowReader, "bytes_of", cancelling)
    with pytest.raises(asyncio.CancelledError):
        await task
    assert 0 < len(read) < (4 << 20) // 256
