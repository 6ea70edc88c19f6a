"""The manual's recipe for a container image, as far as it runs without Docker."""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.support.checkpoints import many_tensors, safetensors_bytes
from tests.support.hub import GOOD_TOKEN, start_hub

PAGE = Path(__file__).parents[1] / "docs/deploy.md"
TENSORS = many_tensors(4)
FILES = {"model.safetensors": safetensors_bytes(TENSORS), "config.json": b"{}"}

# This interpreter's own files may be closed to other users, so a first round imports all it needs.
AS_THE_APP = """
import os, sys, fetchd
from fetchd.cli.main import run

def use():
    assert run(sys.argv[2:]) == 0
    print(len(fetchd.load_checkpoint_sync(sys.argv[-1])), flush=True)

image, os.environ["FETCHD_CACHE_DIR"] = os.environ["FETCHD_CACHE_DIR"], sys.argv[1]
use()
os.environ["FETCHD_CACHE_DIR"] = image
os.setgroups([]), os.setgid(65534), os.setuid(65534)
use()
assert not os.access(image, os.W_OK)
from pathlib import Path
[weights] = Path(os.environ["HF_HUB_CACHE"]).glob("*/snapshots/*/model.safetensors")
assert weights.read_bytes() and weights.samefile(fetchd.get_sync(sys.argv[-1]) / weights.name)
"""


@pytest.fixture
def open_folder():
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_reads_the_image_offline(make_origin, monkeypatch, open_folder, tmp_path):
    hub, models = start_hub(make_origin, monkeypatch), open_folder / "models"
    hub.publish("distilbert/distilgpt2", FILES, private=True)
    [recipe] = re.findall(r"(?ms)^```dockerfile\n(.*?)^```", PAGE.read_text())
    lines = [line.partition(" ") for line in recipe.replace("/opt/models", str(models)).split("\n")]
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for word, _, rest in lines:
        if word == "ENV":
            for setting in rest.split():
                monkeypatch.setenv(*setting.split("="))
        elif word == "RUN" and rest.startswith("fetchd"):
            subprocess.run(rest, shell=True, check=True, env=os.environ | {"HF_TOKEN": GOOD_TOKEN})
        elif word == "CMD":
            command = json.loads(rest)[1:]
    with tarfile.open(tmp_path / "layer.tar", "w", format=tarfile.GNU_FORMAT) as layer:
        layer.add(models, models.name)
    built = models.rename(open_folder / "built")
    subprocess.run(["tar", "-xpf", tmp_path / "layer.tar", "-C", open_folder], check=True)
    hub.reset_logs()

    arguments = [sys.executable, "-c", AS_THE_APP, built / "fetchd", *command]
    done = subprocess.run(arguments, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    *_, folder, count = done.stdout.split()
    assert Path(folder).is_relative_to(models)
    assert {path.name: path.read_bytes() for path in Path(folder).iterdir()} == FILES
    assert int(count) == len(TENSORS)
    assert not hub.site.requests()
    assert GOOD_TOKEN.encode() not in (tmp_path / "layer.tar").read_bytes()
