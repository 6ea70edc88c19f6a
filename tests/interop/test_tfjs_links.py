"""The real TensorFlow.js, loading through the daemon's read-only links."""

import asyncio
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.daemon import daemon_in_loop

pytestmark = pytest.mark.interop


async def predict(url):
    command = ["node", Path(__file__).with_name("tfjs_oracle.js"), "predict", url]
    return json.loads(await asyncio.to_thread(subprocess.check_output, command))


@pytest.mark.parametrize(
    ("model", "entry"),
    [
        pytest.param("graph-faceboxes-f16", "faceboxes.json", id="quantized graph"),
        pytest.param("graph-magika-bool", "model.json", id="graph"),
        pytest.param("keras2-crepe", "model.json", id="layers"),
    ],
)
async def test_predictions_equal_the_originals(corpus, origin, tmp_path, model, entry):
    original = origin.add_all(model, corpus / model) + entry
    async with daemon_in_loop(tmp_path / "served") as daemon:
        link = await daemon.link((await daemon.pull(original))["id"])
        expected = await predict(original)
        origin.stop()
        assert await predict(link + "model.json") == expected
    assert any(np.ptp(output) > 0 for output in expected)
