"""Files of other people's making, against what the loader gives of them."""

import numpy as np
import pytest

import fetchd
from fetchd.model.request import Request
from fetchd.runtime.threads import run_blocking

pytestmark = pytest.mark.usefixtures("cache_dir")

FOLDERS = [
    "corpus/graph-langdetect-strings",
    "corpus/made-tfjs-alltypes",
    "corpus-2/made-gguf-alltypes",
    "corpus-2/made-pt-sharded",
    "corpus-2/made-pt-zip-quant-sparse",
    "corpus-2/made-pt-zip-views",
    "corpus-2/pt-zip-alltypes",
]


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_form_has_the_same_values_and_parameters(corpus, folder):
    pytest.importorskip("gguf")
    source = corpus.parent / folder
    from_headers, described = fetchd.describe_sync(source), fetchd.describe_sync(source, stats=True)
    for name, array in fetchd.load_checkpoint_sync(source, dtype="float64").items():
        if array.size and array.dtype.kind in "biuf":
            stats, finite = described.stats[name], array[np.isfinite(array)].astype(float)
            assert stats.nan + stats.inf + finite.size == array.size
            expected = [finite.min(), finite.max(), finite.mean(), finite.std()]
            assert [stats.min, stats.max, stats.mean, stats.std] == pytest.approx(expected)
    npz = fetchd.pull_sync(source)
    original = fetchd.Client().fetch(Request(str(source), "original"))
    for entry in npz, run_blocking(original):
        assert not fetchd.diff_sync(source, entry.id)
        assert fetchd.describe_sync(entry.id).summary == from_headers.summary == described.summary
