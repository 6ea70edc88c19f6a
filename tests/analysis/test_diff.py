"""What `diff` reports, and what it leaves unread."""

import json
import zlib

import ml_dtypes
import numpy as np
import pytest

import fetchd
from fetchd.analysis import values
from fetchd.api import inspection
from fetchd.model.difference import Change
from tests.support.checkpoints import (
    random_tensors,
    safetensors_bytes,
    sharded_safetensors_files,
    write_files,
)
from tests.support.daemon import daemon_in_loop
from tests.support.hub import start_hub
from tests.support.samples import npz_bytes, tar_bytes, zstd

pytestmark = pytest.mark.usefixtures("cache_dir")

OLD = random_tensors({f"w[{number}]": (500, 500) for number in range(4)})
NEW = OLD | {"w[3]": OLD["w[3]"] * np.float32(2)}
SHARD_BYTES = OLD["w[0]"].nbytes
I8, U8 = np.iinfo("i8"), np.iinfo("u8")

# Before, after, and the count that differs, the largest difference and the non-finite count.
PAIRS = {
    "one value": ([1.0, 2.0], [1.0, 2.5], (1, 0.5, 0)),
    "NaN and zeros": ([np.nan, 0.0, np.inf], [-np.nan, -0.0, np.inf], None),
    "beside NaN": ([np.nan, 1.0], [np.nan, 3.0], (1, 2, 0)),
    "to NaN": ([1.0, np.inf, 1.0], [np.nan, -np.inf, 1.0], (2, None, 2)),
    "to NaN and more": ([1.0, 1.0], [np.nan, 2.0], (2, 1, 1)),
    "past float32": (np.float32([2.0**127]), np.float32([-(2.0**127)]), (1, 2.0**128, 0)),
    "int64's ends": ([I8.min, 0], [I8.max, 0], (1, U8.max, 0)),
    "uint64's top": (np.uint64([U8.max]), np.uint64([U8.max - 1]), (1, 1, 0)),
    "signed to unsigned": ([I8.max], np.uint64([I8.max - 1]), (1, 1, 0)),
    "int64 to complex": ([2**53 + 1], [complex(2**53)], (1, 1, 0)),
    "int8's ends": (np.int8([-128]), np.int8([127]), (1, 255, 0)),
    "bool": ([True, False], [True, True], (1, 1, 0)),
    "complex": ([1 + 1j, np.nan], [4 + 5j, np.nan], (1, 5, 0)),
    "widened": (np.float16([0.1, np.nan]), np.float16([0.1, np.nan]).astype("f4"), (0, 0, 0)),
    "rounded": (np.float32([1, 257]), np.array([1, 257], ml_dtypes.bfloat16), (1, 1, 0)),
    "packed": (
        np.array([-8, 1, 2], ml_dtypes.int4),
        np.array([7, 1, 2], ml_dtypes.int4),
        (1, 15, 0),
    ),
    "strings": (np.array([b"a", b"bc"], object), np.array([b"ab", b"bc"], object), (1, None, 0)),
    "same strings": (np.array([b"a", b""], object), np.array([b"a", b""], object), None),
    "text": (["a", "bc"], ["b", "bc"], (1, None, 0)),
}


@pytest.fixture
def compare(tmp_path):
    def run(before, after):
        paths = (tmp_path / "a.npz", tmp_path / "b.npz")
        return fetchd.diff_sync(*map(fetchd.save_checkpoint_sync, (before, after), paths))

    return run


@pytest.fixture
def hub(make_origin, monkeypatch):
    hub = start_hub(make_origin, monkeypatch)
    hub.publish("org/m", sharded_safetensors_files(OLD, 4), ref="v1")
    hub.publish("org/m", sharded_safetensors_files(NEW, 4))
    return hub


@pytest.fixture
def names_read(monkeypatch):
    names, bytes_of = set(), values.RowReader.bytes_of
    monkeypatch.setattr(
        values.RowReader, "bytes_of", lambda self, b: names.update(b.names) or bytes_of(self, b)
    )
    return names


def assert_only_the_last_changed(difference):
    assert (difference.added, difference.removed, difference.unchanged_count) == ([], [], 3)
    assert difference.changed["w[3]"].max_difference == np.abs(OLD["w[3]"]).max()


@pytest.mark.parametrize("copies", [1, 301])
def test_values_are_compared_as_numbers(compare, monkeypatch, copies):
    monkeypatch.setattr(values, "BATCH_ITEMS", 256)
    before, after = ({n: np.tile(p[side], copies) for n, p in PAIRS.items()} for side in (0, 1))
    changed = compare(before, after).changed
    for name, (_, _, expected) in PAIRS.items():
        if expected is None:
            assert name not in changed
            continue
        (count, largest, non_finite), change = expected, changed[name]
        assert change.differing_count == count * copies, name
        assert change.differing_share == count * copies / before[name].size, name
        assert change.max_difference == largest, name
        assert change.non_finite_count == non_finite * copies, name


def test_names_shapes_and_types(compare):
    same = {"empty": np.zeros((0, 2)), "scalar": np.array(1)}
    before = same | {"gone": np.ones(1), "turned": np.ones((2, 3)), "spelled": np.ones(1)}
    after = {"new": np.ones(1), "turned": np.ones((3, 2)), "spelled": np.array(["1"])} | same
    difference = compare(before, after)
    assert (difference.added, difference.removed) == (["new"], ["gone"])
    assert difference.changed == {
        "turned": Change(("float64", "float64"), ((2, 3), (3, 2))),
        "spelled": Change(("float64", "'<U1'"), ((1,), (1,))),
    }
    assert repr(difference).endswith("b.npz': 1 added, 1 removed, 2 changed, 2 unchanged>")
    assert not compare(same, same)


def test_equal_crcs_prove_nothing(origin):
    before = np.zeros(8, "u1")
    after = np.frombuffer((0x1DB710641).to_bytes(8, "little"), "u1")  # The CRC's own polynomial.
    assert zlib.crc32(before) == zlib.crc32(after)
    urls = [origin.add(f"{n}.npz", npz_bytes({"w": a})) for n, a in enumerate((before, after))]
    ids = [fetchd.pull_sync(url).id for url in urls]
    assert list(fetchd.diff_sync(*urls).changed) == list(fetchd.diff_sync(*ids).changed) == ["w"]


def test_of_two_revisions_only_the_changed_shard_is_fetched(hub, names_read):
    assert_only_the_last_changed(fetchd.diff_sync("hf://org/m@v1", "hf://org/m"))
    assert hub.cdn.bytes_sent() < 2.7 * SHARD_BYTES
    assert names_read == {"w[3]"}


@pytest.mark.parametrize("keep", [fetchd.pull_sync, fetchd.get_sync])
@pytest.mark.parametrize("cached", [1, 2])
def test_cached_shards_with_one_digest_are_not_read(hub, names_read, keep, cached):
    urls = ["hf://org/m@v1", "hf://org/m"]
    for url in urls[:cached]:
        keep(url)
    hub.reset_logs()
    assert_only_the_last_changed(fetchd.diff_sync(*urls, offline=cached == 2))
    assert hub.cdn.bytes_sent() < 1.4 * SHARD_BYTES
    assert names_read == {"w[3]"}


def test_one_file_under_two_names_is_not_fetched(hub):
    hub.publish("org/a", {"model.safetensors": safetensors_bytes(OLD)})
    hub.publish("org/b", {"other.safetensors": safetensors_bytes(OLD)})
    assert fetchd.diff_sync("hf://org/a", "hf://org/b/other.safetensors").unchanged_count == 4
    assert hub.cdn.bytes_sent() < SHARD_BYTES / 4


def test_an_index_decides_what_the_bytes_of_an_equal_file_mean(tmp_path):
    for name, order in {"a": "xy", "b": "yx"}.items():
        specs = [{"name": each, "shape": [1], "dtype": "float32"} for each in order]
        model = json.dumps({"weightsManifest": [{"paths": ["w.bin"], "weights": specs}]})
        files = {"model.json": model.encode(), "w.bin": np.float32([1, 2]).tobytes()}
        write_files(tmp_path / name, files)
        fetchd.push_sync(tmp_path / name, tmp_path / "out", tag=name)
    tags = (tmp_path / f"out/tags/{name}.json" for name in "ab")
    assert list(fetchd.diff_sync(*tags).changed) == ["x", "y"]


def test_published_tags(tmp_path, origin, names_read):
    for tag, tensors in {"old": OLD, "new": NEW}.items():
        write_files(tmp_path / tag, sharded_safetensors_files(tensors, 4))
        fetchd.push_sync(tmp_path / tag, tmp_path / "out", tag=tag)
    for path in filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*")):
        origin.add(str(path.relative_to(tmp_path)), path.read_bytes())
    urls = origin.url("out/tags/old.json"), origin.url("out/")
    assert_only_the_last_changed(fetchd.diff_sync(*urls, cache_dir=tmp_path / "empty"))
    assert origin.bytes_sent() < 2.7 * SHARD_BYTES
    assert names_read == {"w[3]"}


async def test_a_daemon_fetches_only_the_changed_shard(hub, tmp_path, monkeypatch):
    async with daemon_in_loop(tmp_path / "served") as daemon:
        monkeypatch.setenv("FETCHD_DAEMON", str(daemon.socket))
        assert_only_the_last_changed(await fetchd.diff("hf://org/m@v1", "hf://org/m"))
        assert hub.cdn.bytes_sent() < 2.7 * SHARD_BYTES
        described = await fetchd.describe("hf://org/m", stats=True)
    assert described.stats["w[3]"].max == NEW["w[3]"].max()


def test_a_branch_that_moves_after_the_look_is_compared_whole(hub, monkeypatch):
    compare, newest = inspection._compare, OLD | {name: -OLD[name] for name in ("w[0]", "w[3]")}

    def after_a_commit(*arguments):
        hub.publish("org/m", sharded_safetensors_files(newest, 4))
        return compare(*arguments)

    monkeypatch.setattr(inspection, "_compare", after_a_commit)
    assert list(fetchd.diff_sync("hf://org/m@v1", "hf://org/m").changed) == ["w[0]", "w[3]"]


def test_a_packed_file_is_downloaded_once(origin, tmp_path):
    packed = zstd.compress(tar_bytes({"model.safetensors": safetensors_bytes(OLD)}))
    (path := tmp_path / "new.npz").write_bytes(npz_bytes(NEW))
    assert_only_the_last_changed(fetchd.diff_sync(origin.add("m.tar.zst", packed), path))
    assert origin.bytes_sent() < 1.2 * len(packed)


async def test_a_daemon_too_downloads_a_packed_file_once(origin, tmp_path, monkeypatch):
    packed = zstd.compress(tar_bytes({"model.safetensors": safetensors_bytes(OLD)}))
    (path := tmp_path / "new.npz").write_bytes(npz_bytes(NEW))
    async with daemon_in_loop(tmp_path / "served") as daemon:
        monkeypatch.setenv("FETCHD_DAEMON", str(daemon.socket))
        assert_only_the_last_changed(await fetchd.diff(origin.add("m.tar.zst", packed), path))
    assert origin.bytes_sent() < 1.2 * len(packed)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_glob_may_match_in_one_source_alone(origin, tmp_path, is_remote):
    def source(name, tensors):
        data = safetensors_bytes(tensors)
        (tmp_path / name).write_bytes(data)
        return origin.add(name, data) if is_remote else tmp_path / name

    base, tuned = source("a", OLD), source("b", NEW | {"lora": OLD["w[0]"]})
    for selection in {"include": "lora*"}, {"exclude": "w*"}:
        assert str(fetchd.diff_sync(base, tuned, **selection)) == "1 added, 0 unchanged"
    found = fetchd.diff_sync(tuned, base, include=["lora*", "w*"], exclude="*0]")
    assert (found.removed, list(found.changed), found.unchanged_count) == (["lora"], ["w[3]"], 2)
    with pytest.raises(fetchd.NotFoundError, match="matches 'typo'"):
        fetchd.diff_sync(base, tuned, include=["lora*", "typo"])


def test_a_selection_applies_to_both(hub):
    difference = fetchd.diff_sync("hf://org/m@v1", "hf://org/m", exclude="*3]")
    assert (bool(difference), difference.unchanged_count) == (False, 3)


def test_headers_never_go_to_two_hosts(origin, make_origin):
    data, other = safetensors_bytes(OLD), make_origin()
    urls = [host.add("m.safetensors", data) for host in (origin, other)]
    with pytest.raises(fetchd.UsageError, match="hosts of both"):
        fetchd.diff_sync(*urls, headers={"Authorization": "secret"})
    assert other.requests() == []
    assert not fetchd.diff_sync(urls[0], urls[0], headers={"Authorization": "secret"})


def test_a_registrys_tags(tmp_path, registry, names_read):
    for tag, tensors in {"old": OLD, "new": NEW}.items():
        write_files(tmp_path / tag, sharded_safetensors_files(tensors, 4))
        fetchd.push_sync(tmp_path / tag, f"oci://{registry}", tag=tag)
    urls, events = (f"oci://{registry}:{tag}" for tag in ("old", "new")), []
    difference = fetchd.diff_sync(*urls, cache_dir=tmp_path / "empty", on_event=events.append)
    assert_only_the_last_changed(difference)
    assert sum(getattr(event, "downloaded_bytes", 0) for event in events) < 2.7 * SHARD_BYTES
    assert names_read == {"w[3]"}


def test_a_lock_holds_both_to_their_versions(hub, run_cli, tmp_path):
    urls, lock = ["hf://org/m@v1", "hf://org/m"], tmp_path / "fetchd.lock"
    assert run_cli("lock", *urls, "--lock", lock).returncode == 0
    hub.publish("org/m", sharded_safetensors_files(OLD, 4))
    hub.reset_logs()
    assert_only_the_last_changed(fetchd.diff_sync(*urls, lock=lock, cache_dir=tmp_path / "empty"))
    assert hub.cdn.bytes_sent() < 2.7 * SHARD_BYTES
    assert not fetchd.diff_sync(*urls)


def test_a_locked_model_is_compared_with_a_local_one_that_is_not(hub, run_cli, tmp_path):
    url, lock, own = "hf://org/m", tmp_path / "fetchd.lock", tmp_path / "own.npz"
    assert run_cli("lock", url, "--lock", lock).returncode == 0
    hub.publish("org/m", sharded_safetensors_files(OLD, 4))
    fetchd.save_checkpoint_sync(OLD, own)
    with pytest.raises(fetchd.NotCachedError, match="fetchd sync"):
        fetchd.diff_sync(own, url, lock=lock, offline=True)
    assert_only_the_last_changed(fetchd.diff_sync(own, url, lock=lock))
    assert run_cli("diff", url, own, "--lock", lock, "-q", "--offline").stdout == "w[3]\n"
    for pair in ([own, own], [url, "hf://org/m@v1"]):
        with pytest.raises(fetchd.UsageError, match="does not name"):
            fetchd.diff_sync(*pair, lock=lock)
