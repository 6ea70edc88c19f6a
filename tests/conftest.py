"""Fixtures for every test, each of which runs apart from the user's settings and cache."""

import contextlib
import gc
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.origin import Origin, certificate_authority
from tests.support.registry import running_registry
from tests.support.tracing import retry_settrace

# Read before any test hides them.
CORPUS = os.environ.get("FETCHD_TEST_CORPUS")
REAL_HOME = Path.home()

BEYOND_CORE = ("torch", "jax", "schemathesis", "onnx")
CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
OWN_PREFIXES = (
    "FETCHD_",
    "XDG_",
    "AWS_",
    "GOOGLE_",
    "DOCKER_CONFIG",
    "LISTEN_",
    "NOTIFY_SOCKET",
    "WATCHDOG_",
)


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help=f"leave out what needs {BEYOND_CORE}")
    parser.addoption("--tls-workers", action="store_true", help="origins speak TLS, to workers")


def pytest_ignore_collect(collection_path, config):
    """A file is left out if it imports one of them, and a folder if its conftest.py does."""
    path = collection_path / "conftest.py" if collection_path.is_dir() else collection_path
    if config.getoption("--core") and path.suffix == ".py" and path.exists():
        imports = rf"^(import|from) ({'|'.join(BEYOND_CORE)})\b"
        return bool(re.search(imports, path.read_text(), re.MULTILINE)) or None
    return None


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the commands that tests send it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.version_info < (3, 12):
        retry_settrace()


def pytest_collection_finish():
    """Going through torch, jax and the tests takes the collector longer than some tests wait."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated_environment(request, monkeypatch, tmp_path_factory):
    """Interop tests download, so they keep what leads to the network and one Hub cache."""
    downloads = request.node.get_closest_marker("interop") is not None
    for name in list(os.environ):
        leads_out = (
            name.startswith("HF_") or name.lower().endswith("_proxy") or name in CA_VARIABLES
        )
        if name.startswith(OWN_PREFIXES) or (leads_out and not downloads):
            monkeypatch.delenv(name)
    if downloads:
        monkeypatch.setenv("HF_HOME", os.getenv("HF_HOME", str(REAL_HOME / ".cache/huggingface")))
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr("fetchd.config.layers.SYSTEM_FILE", home / "etc/config.toml")


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """A cache that is yet to be made, and that the library and the command use by default."""
    monkeypatch.setenv("FETCHD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def quick_retries(monkeypatch, cache_dir):
    """A cache of its own, and hardly a wait between tries."""
    monkeypatch.setattr("fetchd.net.retry._FIRST_WAIT_SECONDS", 0.002)


@pytest.fixture(scope="session")
def corpus():
    if not CORPUS:
        pytest.skip("FETCHD_TEST_CORPUS is not set")
    return Path(CORPUS).absolute()


@pytest.fixture
def make_origin(request, monkeypatch):
    """Starts origins: `make_origin(tls=True, ranges=False)`."""
    usual = {}
    if request.config.getoption("--tls-workers"):
        monkeypatch.setenv("FETCHD_WORKERS", "1")
        if not request.node.get_closest_marker("own_scheme"):
            monkeypatch.setenv("SSL_CERT_FILE", str(request.getfixturevalue("ca_bundle")))
            usual["tls"] = True
    with contextlib.ExitStack() as origins:
        yield lambda **options: origins.enter_context(Origin(**usual | options))


@pytest.fixture
def origin(make_origin):
    return make_origin()


@pytest.fixture(scope="session")
def registry_host(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as host:
        yield host


@pytest.fixture
def registry(registry_host):
    """A new repository in a real registry, as "host:port/name"."""
    return f"{registry_host}/team/m{os.urandom(6).hex()}"


@pytest.fixture
def ca_bundle(tmp_path_factory):
    """The file that makes a client trust `make_origin(tls=True)`."""
    path = tmp_path_factory.mktemp("trust") / "ca.pem"
    certificate_authority().cert_pem.write_to_path(path)
    return path


@pytest.fixture
def start_cli(cache_dir):
    """Starts the real command and returns its Popen. It is killed if it outlives the test."""

    def start(*arguments, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        command = [sys.executable, "-m", "fetchd", *map(str, arguments)]
        environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
        process = processes.enter_context(subprocess.Popen(command, env=environment, **options))
        processes.callback(process.kill)
        return process

    with contextlib.ExitStack() as processes:
        yield start


@pytest.fixture
def run_cli(start_cli):
    """Runs the real command to its end: `.returncode`, `.stdout`, `.stderr`."""

    def run(*arguments, **options):
        process = start_cli(*arguments, **options)
        stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    return run
