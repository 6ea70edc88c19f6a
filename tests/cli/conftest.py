import pytest

from tests.support.checkpoints import deeplearn_files, random_tensors


@pytest.fixture
def tensors():
    return random_tensors()


@pytest.fixture
def url(origin, tensors):
    return origin.add_all("ckpt", deeplearn_files(tensors))


@pytest.fixture
def ok(run_cli):
    """Runs the command, which must succeed, and returns its stdout."""

    def run(*arguments, **options):
        result = run_cli(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.removesuffix("\n")

    return run
