"""The npz that `Checkpoint.path` makes lasts as long as the checkpoint."""

import gc

import pytest

import fetchd
from fetchd.cache.eviction import prune
from fetchd.cache.store import Cache
from tests.support.caching import version
from tests.support.checkpoints import assert_same_tensors, read_npz, safetensors_bytes


@pytest.mark.parametrize("is_local", [False, True])
def test_pruning_spares_it_until_the_checkpoint_is_gone(origin, tmp_path, cache_dir, is_local):
    (file := tmp_path / "model.safetensors").write_bytes(safetensors_bytes(version(1)))
    checkpoint = fetchd.load_checkpoint_sync(file if is_local else origin.add(file.name, file))
    path = checkpoint.path

    prune(Cache(cache_dir), max_bytes=0)
    assert_same_tensors(read_npz(checkpoint.path), version(1))

    del checkpoint
    gc.collect()
    prune(Cache(cache_dir), max_bytes=0)
    assert not path.exists()
