"""fetchd, installed as users install it, pulls a checkpoint from outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import assert_same_tensors, deeplearn_files, random_tensors, read_npz

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

CHECKOUT = Path(__file__).parents[2]
USERS_ENVIRONMENT = dict(os.environ)  # With the real HOME, where pip finds its own settings.


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built_wheel(folder):
    """By way of the source archive, so that a file missing from either shows."""
    run(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT, env=USERS_ENVIRONMENT)
    [wheel] = folder.glob("*.whl")
    return wheel


def git_url(_):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("requirement", [built_wheel, git_url])
def test_an_installed_fetchd_pulls_and_loads(requirement, origin, tmp_path, cache_dir):
    venv = tmp_path / "venv"
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", venv)
    run(python, "-m", "pip", "install", requirement(tmp_path / "dist"), env=USERS_ENVIRONMENT)
    tensors = random_tensors()
    url = origin.add_all("ckpt", deeplearn_files(tensors))

    path = run(venv / "bin/fetchd", "pull", url, cwd=tmp_path).strip()
    script = f"import fetchd; print(fetchd.__file__, len(fetchd.load_checkpoint_sync({url!r})))"
    module, count = run(python, "-c", script, cwd=tmp_path).rsplit(maxsplit=1)

    assert_same_tensors(read_npz(path), tensors)
    assert int(count) == len(tensors)
    package = Path(module).parent
    assert package.is_relative_to(venv)
    assert (package / "py.typed").exists()
    assert set(os.listdir(package / "daemon/page")) == set(
        os.listdir(CHECKOUT / "fetchd/daemon/page")
    )
