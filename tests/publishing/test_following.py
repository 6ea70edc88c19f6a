"""A published destination as a source, and the patches between its versions."""

import asyncio
import hashlib
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import fetchd
from fetchd.cache.store import Cache
from fetchd.errors import IntegrityError, NotFoundError, UsageError
from fetchd.formats import patch
from fetchd.formats.sniff import HEAD_BYTES
from fetchd.loader.options import check_options
from fetchd.loader.reader import WeightsFile
from fetchd.publishing.folder import FolderTarget
from fetchd.publishing.oci import OciTarget
from fetchd.publishing.static import StaticTarget
from fetchd.pulls.source_files import MAX_STORED_HEADER_BYTES
from tests.support.checkpoints import assert_same_tensors, read_npz

SIZE = 4 * 2 * 100_000


class Trainer:
    """Publishes to a folder, which the origin then serves."""

    def __init__(self, folder, origin):
        self.folder, self.origin, self.url = folder / "published", origin, origin.url("run") + "/"
        self._cache, self._random = folder / "trainer", np.random.default_rng(0)
        self._served = set()
        self.weights = {f"w{n}": self._random.normal(size=100_000).astype("f2") for n in range(4)}

    async def step(self, moved=("w0", "w1", "w2", "w3"), **options):
        for name in moved:
            self.weights[name].view("u2")[self._random.random(100_000) < 0.01] += 1
        done = await fetchd.publish(self.weights, self.folder, cache_dir=self._cache, **options)
        self.serve()
        return done

    def serve(self):
        paths = {str(p.relative_to(self.folder)) for p in self.folder.rglob("*") if p.is_file()}
        for path in self._served - paths:
            self.origin.remove(f"run/{path}")
        for path in paths:
            self.origin.add(f"run/{path}", (self.folder / path).read_bytes())
        self._served = paths
        self.origin.log.clear()

    @property
    def patches(self):
        stated = json.loads((self.folder / "manifest.json").read_bytes())["patches"]
        return [self.folder / "blobs" / patch["sha256"] for patch in stated.values()]

    @property
    def sent(self):
        return self.origin.bytes_sent("run/*")


@pytest.fixture
def trainer(request, tmp_path, origin, quick_retries, monkeypatch):
    monkeypatch.setattr("fetchd.publishing.shards.SHARD_BYTES", getattr(request, "param", 400_000))
    monkeypatch.setattr("fetchd.formats.patch.BLOCK_BYTES", 1 << 17)
    return Trainer(tmp_path, origin)


async def pulled(url, **keywords):
    return read_npz((await fetchd.pull(url, **keywords)).path)


async def got(url, **keywords):
    folder = await fetchd.get(url, **keywords)
    files = map(safetensors.numpy.load_file, sorted(folder.glob("*.safetensors")))
    return {name: tensor for file in files for name, tensor in sorted(file.items())}


async def loaded(url, **keywords):
    return dict(await fetchd.load_checkpoint(url, **keywords))


each_way = pytest.mark.parametrize("take", [pulled, got, loaded])


@each_way
@pytest.mark.parametrize("trainer", [1 << 30, 400_000], indirect=True)
async def test_a_follower_downloads_only_patches(trainer, take):
    await trainer.step()
    assert_same_tensors(await take(trainer.url), trainer.weights)
    for steps, moved in [(1, ["w0", "w3"]), (1, ["w0"]), (1, ["w3"]), (3, ["w0", "w3"])]:
        for number in range(steps):
            await trainer.step(moved, metadata={"note": "x" * 70 * number} if steps > 1 else None)
        assert_same_tensors(await take(trainer.url), trainer.weights)
        assert trainer.sent < SIZE / 40
    trainer.origin.log.clear()
    await take(trainer.url)
    assert len(trainer.origin.log) == 1


@pytest.mark.parametrize("full_every", [1, 9])
@pytest.mark.parametrize("trainer", [200_000], indirect=True)
async def test_more_shards_than_a_record_has_heads_for_are_patched(trainer, full_every):
    count = MAX_STORED_HEADER_BYTES // HEAD_BYTES + 2
    trainer.weights = {f"w{n}": np.roll(trainer.weights["w0"], n) for n in range(count)}
    for step, moved in enumerate([[], trainer.weights, ["w1"], trainer.weights]):
        await trainer.step(moved, full_every=full_every)
        assert_same_tensors(await pulled(trainer.url), trainer.weights)
        # An unchanged shard's format is told from its first bytes, which are then asked for again.
        heads = (count - len(moved)) * HEAD_BYTES
        assert step == 0 or trainer.sent < heads + count * 200_000 / 40


@each_way
@pytest.mark.parametrize("full_every", [1, 9])
async def test_a_file_that_is_named_after_its_step_is_patched(trainer, take, tmp_path, full_every):
    for step in range(8, 12):
        trainer.weights["w0"][step] += 1
        safetensors.numpy.save_file(trainer.weights, path := tmp_path / f"step-{step}.safetensors")
        await fetchd.push(path, trainer.folder, cache_dir=tmp_path / "own", full_every=full_every)
        trainer.serve()
        if step != 10:
            assert_same_tensors(await take(trainer.url), trainer.weights)
            assert step == 8 or trainer.sent < SIZE / 40
    assert_same_tensors(await take(trainer.url, cache_dir=tmp_path / "new"), trainer.weights)


@each_way
async def test_one_more_shard_costs_only_that_shard(trainer, take):
    await trainer.step()
    await take(trainer.url)
    trainer.weights["w4"] = np.ones(1000, "f2")
    await trainer.step()
    assert_same_tensors(await take(trainer.url), trainer.weights)
    assert trainer.sent < SIZE / 20


@each_way
async def test_a_rollback_to_weights_that_are_still_cached_costs_no_download(trainer, take):
    earlier = {name: each.copy() for name, each in trainer.weights.items()}
    for moved in ([], ["w0", "w3"]):
        await trainer.step(moved)
        await take(trainer.url)
    trainer.weights = earlier
    await trainer.step([])
    assert_same_tensors(await take(trainer.url), earlier)
    assert trainer.sent < SIZE / 40


async def test_a_pull_of_a_pytorch_file_takes_patches(trainer, tmp_path, cache_dir, run_cli):
    torch, path = pytest.importorskip("torch"), tmp_path / "model.pt"
    for step in range(7):
        trainer.weights["w0"][step] += 1
        torch.save({name: torch.from_numpy(each) for name, each in trainer.weights.items()}, path)
        done = await fetchd.push(path, trainer.folder, cache_dir=tmp_path / "own")
        trainer.serve()
        entry = await fetchd.pull(trainer.url, sha256=done.sha256 if step == 4 else None)
        assert_same_tensors(read_npz(entry.path), trainer.weights)
        assert step < 2 or trainer.sent < SIZE / 40
    assert len(list(cache_dir.glob("v2/checkpoints/*"))) == 6
    entry.path.chmod(0o644)
    entry.path.write_bytes(bytes(entry.path.stat().st_size))
    await asyncio.to_thread(run_cli, "verify", "--repair")
    assert_same_tensors(await pulled(trainer.url, offline=True), trainer.weights)


async def test_a_pull_decodes_few_blocks_of_a_patch_twice(tmp_path, monkeypatch):
    weights, folder, decoded = {"w": np.zeros(10 * patch.BLOCK_BYTES, "u1")}, tmp_path / "run", []
    apply = patch._apply
    monkeypatch.setattr(patch, "_apply", lambda *record: decoded.append(apply(*record)))
    for _ in range(2):
        weights["w"][::1000] += 1
        await fetchd.publish(weights, folder, cache_dir=tmp_path / "trainer")
        assert_same_tensors(await pulled(folder), weights)
    assert 10 <= len(decoded) < 20


@pytest.mark.parametrize("verb", ["pull", "get"])
async def test_a_dry_run_counts_patches(trainer, run_cli, verb):
    def planned():
        return json.loads(run_cli(verb, trainer.url, "--dry-run", "--json").stdout)

    await trainer.step()
    assert planned()["download_bytes"] >= SIZE
    await getattr(fetchd, verb)(trainer.url)
    steps = [await trainer.step(["w0"]), await trainer.step(["w0"])]
    assert planned()["download_bytes"] == sum(each.patch_bytes for each in steps)


@pytest.mark.parametrize("note", ["", "x" * 101])
async def test_the_header_of_an_unsent_file_costs_no_weights(trainer, note):
    await trainer.step(full_every=9, metadata={"step": "1", "note": "x" * 50})
    for step in "23":
        await trainer.step(full_every=9, metadata=(metadata := {"step": step, "note": note}))
    described = await fetchd.describe(trainer.url)
    assert (list(described.tensors), described.metadata) == (list(trainer.weights), metadata)
    assert trainer.sent < SIZE / 4


async def test_a_push_counts_the_bytes_that_it_sends(destination):
    weights = {"w": np.random.default_rng(0).random(100_000)}
    for _ in range(2):
        events = []
        done = await fetchd.publish(weights, destination, on_event=events.append)
        counts = [e for e in events if isinstance(e, fetchd.events.Progress) and e.total_bytes]
        assert {(each.url, each.total_bytes) for each in counts} == {(done.url, done.sent_bytes)}
        assert (counts[0].completed_bytes, counts[-1].completed_bytes) == (0, done.sent_bytes)
        weights["w"][0] += 1


async def test_the_count_moves_during_an_upload(tmp_path, monkeypatch):
    counts = []

    async def slow_link(self, blob, content):
        for _ in content.chunks(SIZE // 4):
            await asyncio.sleep(0.15)
        await upload(self, blob, content)

    upload = FolderTarget.upload
    monkeypatch.setattr(FolderTarget, "upload", slow_link)
    await fetchd.publish({"w": np.zeros(SIZE, "u1")}, tmp_path / "out", on_event=counts.append)
    counts = [each.completed_bytes for each in counts if hasattr(each, "completed_bytes")]
    assert counts == sorted(counts)
    assert len(set(counts)) > 2


async def test_every_target_is_a_source(destination, tmp_path):
    weights = {"w": np.arange(100_000, dtype="f4")}
    for tag in ("one", "two"):
        weights["w"][5] += 1
        done = await fetchd.publish(weights, destination, tag=tag, cache_dir=tmp_path / "own")
        for url in (destination, destination.rstrip("/"), done.url):
            assert_same_tensors(await loaded(url), weights)
        assert_same_tensors(await pulled(done.url, sha256=done.sha256), weights)
    assert (await loaded(done.url.replace("two", "one")))["w"][5] == 6


async def test_one_tag_is_the_base_for_the_next(trainer):
    await trainer.step(tag="one")
    await loaded(trainer.url + "tags/one.json")
    await trainer.step(tag="two")
    assert_same_tensors(await loaded(trainer.url + "tags/two.json"), trainer.weights)
    assert trainer.sent < SIZE / 40


@each_way
async def test_the_manifests_digest_pins_everything(trainer, take):
    first = await trainer.step()
    assert (
        first.sha256 == hashlib.sha256((trainer.folder / "manifest.json").read_bytes()).hexdigest()
    )
    assert_same_tensors(
        await take(trainer.url + "manifest.json", sha256=first.sha256), trainer.weights
    )
    second = await trainer.step()
    with pytest.raises(IntegrityError, match="another version"):
        await take(trainer.url, sha256="0" * 64)
    assert_same_tensors(await take(trainer.url, sha256=second.sha256), trainer.weights)
    trainer.origin.log.clear()
    await take(trainer.url, sha256=second.sha256)
    assert not trainer.origin.log


@pytest.mark.parametrize("keywords", [{}, {"include": "w0"}])
async def test_a_pinned_version_with_a_wrong_byte_is_refused(trainer, keywords):
    done = await trainer.step()
    for blob in trainer.folder.glob("blobs/*.safetensors"):
        blob.write_bytes(blob.read_bytes()[:-1] + b"?")
    trainer.serve()
    with pytest.raises(IntegrityError):
        await pulled(trainer.url, sha256=done.sha256, **keywords)


async def test_a_lock_holds_a_version_that_is_no_longer_the_latest(trainer, run_cli, tmp_path):
    await trainer.step()
    first, lock = {name: each.copy() for name, each in trainer.weights.items()}, tmp_path / "lock"
    assert run_cli("lock", trainer.url, "--lock", lock).returncode == 0
    await trainer.step()
    assert_same_tensors(await loaded(trainer.url, lock=lock, cache_dir=tmp_path / "new"), first)


async def test_a_version_crosses_an_air_gap(trainer, run_cli, tmp_path):
    await trainer.step()
    bundle, far = tmp_path / "b.tar", tmp_path / "far"
    assert run_cli("bundle", bundle, trainer.url).returncode == 0
    assert run_cli("import", bundle, "--cache-dir", far).returncode == 0
    assert_same_tensors(await loaded(trainer.url, cache_dir=far, offline=True), trainer.weights)
    await trainer.step()
    assert_same_tensors(await loaded(trainer.url, cache_dir=far), trainer.weights)


def remove(trainer, _):
    trainer.patches[0].unlink()


def damage(trainer, _):
    trainer.patches[0].write_bytes(trainer.patches[0].read_bytes()[:-9] + bytes(9))


def answer_with_a_page(trainer, _):
    trainer.patches[0].write_text("<!doctype html><html><body>Welcome</body></html>")


def forge(trainer, _):
    """A well-formed patch that passes its own digest, and changes nothing."""
    patch, manifest = trainer.patches[0], trainer.folder / "manifest.json"
    data = patch.read_bytes()[:24].ljust(patch.stat().st_size, b"\0")
    patch.with_name(sha256 := hashlib.sha256(data).hexdigest()).write_bytes(data)
    manifest.write_text(manifest.read_text().replace(patch.name, sha256))


def swap(trainer, _):
    """Each shard gets the other's patch, which applies, and gives wrong weights."""
    manifest, (one, other) = trainer.folder / "manifest.json", trainer.patches
    stated = json.loads(manifest.read_bytes())
    for each, blob in zip(stated["patches"].values(), (other, one), strict=True):
        each.update(sha256=blob.name, size=blob.stat().st_size)
    manifest.write_text(json.dumps(stated))


def rot_the_base(_, cache_dir):
    for path in cache_dir.glob("v2/checkpoints/**/model*"):
        if path.suffix != ".json":
            path.chmod(0o644)
            with path.open("r+b") as file:
                file.seek(100_000)
                file.write(b"rotten")


@pytest.mark.parametrize("take", [pulled, loaded])
@pytest.mark.parametrize("fault", [remove, damage, answer_with_a_page, forge, swap, rot_the_base])
async def test_a_bad_patch_or_base_costs_only_a_download(trainer, take, fault, cache_dir):
    await trainer.step()
    await take(trainer.url)
    await trainer.step()
    fault(trainer, cache_dir)
    trainer.serve()
    assert_same_tensors(await take(trainer.url), trainer.weights)


@each_way
async def test_a_first_push_is_no_version_until_it_commits(destination, take, monkeypatch):
    async def stop(*_):
        raise RuntimeError("killed")

    monkeypatch.setattr(StaticTarget, "commit", stop)
    monkeypatch.setattr(OciTarget, "commit", stop)
    with pytest.raises(RuntimeError, match="killed"):
        await fetchd.publish({"w": np.ones(3)}, destination)
    with pytest.raises(NotFoundError):
        await take(destination)


async def test_new_weights_get_no_patch(trainer):
    await trainer.step()
    trainer.weights = {name: each[::-1].copy() for name, each in trainer.weights.items()}
    assert (await trainer.step()).patch_bytes == 0


@each_way
async def test_full_weights_every_third_version(trainer, take, tmp_path):
    sent = []
    for number in range(5):
        sent.append((await trainer.step(full_every=3, keep=1)).sent_bytes)
        assert_same_tensors(await take(trainer.url), trainer.weights)
        assert number == 0 or trainer.sent < SIZE / 40
        newcomer = tmp_path / f"new{number}"
        assert list((await fetchd.describe(trainer.url, cache_dir=newcomer)).tensors)
        assert_same_tensors(await take(trainer.url, cache_dir=newcomer), trainer.weights)
    assert [each > SIZE for each in sent] == [True, False, False, True, False]
    assert len(list(trainer.folder.glob("versions/*"))) == 2


async def test_a_version_with_no_sound_way_to_it_is_an_error(trainer):
    for _ in range(2):
        await trainer.step(full_every=3)
    forge(trainer, None)
    trainer.serve()
    with pytest.raises(IntegrityError, match="only as a patch"):
        await loaded(trainer.url)


async def test_a_publisher_whose_history_is_gone_sends_full_weights(trainer):
    for _ in range(2):
        await trainer.step(full_every=9)
    shutil.rmtree(trainer.folder / "blobs")
    await trainer.step(full_every=9)
    assert_same_tensors(await loaded(trainer.url), trainer.weights)


async def test_both_disks_stay_bounded(trainer, cache_dir):
    for _ in range(8):
        await trainer.step(["w3"], keep=2)
        weights = await fetchd.load_checkpoint(trainer.url)
    assert_same_tensors(dict(weights), trainer.weights)
    assert len(list(cache_dir.glob("v2/checkpoints/*"))) == 3
    assert len(list(trainer.folder.glob("versions/*"))) == 2


async def test_a_version_that_is_being_read_stays_though_it_shares_its_first_file(
    trainer, cache_dir
):
    await trainer.step()
    await fetchd.get(trainer.url)
    (entry,) = Cache(cache_dir).entries()

    async def move_on():
        for _ in range(3):
            await trainer.step(["w3"])
            await fetchd.get(trainer.url)

    with WeightsFile(entry, check_options(None, None, None)) as file:
        await move_on()
        file.check(file.stored)
    await move_on()
    assert not entry.folder.exists()


async def test_a_reader_beside_two_publishers_sees_whole_versions(
    tmp_path, quick_retries, monkeypatch
):
    monkeypatch.setattr("fetchd.publishing.shards.SHARD_BYTES", 8000)
    folder, seen = tmp_path / "published", set()

    async def publish(values):
        for value in values:
            await fetchd.publish({n: np.full(2000, value, "i4") for n in "abc"}, folder, keep=2)

    await publish([0])
    publishing = asyncio.gather(publish(range(1, 8)), publish(range(101, 108)))
    while not publishing.done():
        (value,) = np.unique(list((await loaded(folder, cache_dir=tmp_path / "reader")).values()))
        seen.add(value)
    await publishing
    assert len(seen) > 1


async def test_the_command_pushes_files_as_they_are(run_cli, tmp_path, origin):
    source = tmp_path / "model"
    source.mkdir()
    np.savez(source / "weights.npz", w=np.arange(9.0))
    (source / "notes #1.txt").write_text("notes")
    pushed = run_cli("push", source, tmp_path / "a", "--with", "*", "--tag", "v1")
    assert pushed.stdout == f"{tmp_path}/a/tags/v1.json\n", pushed.stderr
    url = origin.add_all("a", tmp_path / "a")
    again = json.loads(run_cli("push", url, tmp_path / "b", "--json").stdout)
    folder = await fetchd.get(again["url"])
    assert {p.name: p.read_bytes() for p in folder.iterdir()} == {
        p.name: p.read_bytes() for p in source.iterdir()
    }
    assert (await loaded(url))["w"][8] == 8


@pytest.mark.parametrize("options", [{"tag": "../up"}, {"keep": 0}, {"full_every": 0}])
async def test_wrong_options_write_nothing(tmp_path, cache_dir, options):
    with pytest.raises(UsageError):
        await fetchd.publish({"w": np.ones(1)}, tmp_path / "published", **options)
    assert not (tmp_path / "published").exists()
