"""Every feature through every interface that offers it, beside its best peer or its floor."""

import contextlib
import itertools
import json
import shlex
import subprocess

from benchmarks import inputs
from benchmarks.harness import (
    BIN,
    FETCHD,
    KIB,
    MIB,
    PEERS,
    TENSORFLOW_PEERS,
    TENSORFLOW_READERS,
    python,
)
from benchmarks.pull import curl_all

SIZES = {
    "small": inputs.mixed_sizes(37, 90 * KIB, seed=1),
    "large": inputs.mixed_sizes(211, 2 * MIB, seed=2),
}
TARGETS = {"ann1": 1.5, "gguf": 2, "pytorch": 2}  # By reader. Any other is to be no faster.


def library(call):
    return python(f"import fetchd; fetchd.{call}")


def formats(bench, nginx):
    """From a URL to arrays. Only fetchd's result is cached and durable."""
    bench.environment["SSL_CERT_FILE"] = str(nginx.ca)
    for size, sizes in SIZES.items():
        tensors = inputs.weights(sizes)
        for number, (title, (write, reader)) in enumerate(inputs.FORMATS.items()):
            name = f"{size}{number}/{write(nginx.www / f'{size}{number}', tensors)}"
            with nginx.serving():
                url = nginx.url("near", name, tls=True)
                peers = TENSORFLOW_PEERS if reader in TENSORFLOW_READERS else PEERS
                peer = {
                    "urllib and its usual reader": (
                        f"{peers} read {reader} {url}",
                        TARGETS.get(reader, 1) if size == "large" else None,
                    )
                }
                bench.race(f"{title}, {size}", library(f"load_checkpoint_sync({url!r})"), peer)


def vocabulary(bench, nginx):
    """The gguf package reads only local files, so it is spared the download."""
    tensors = inputs.weights(SIZES["small"])
    name = inputs.write_gguf(nginx.www / "words", tensors, inputs.vocabulary(150_000))
    reader = f"import gguf; print(gguf.GGUFReader('{nginx.www / 'words' / name}').tensors[0].name)"
    with nginx.serving():
        ours = f"{FETCHD} show {nginx.url('near', f'words/{name}')}"
        bench.race("show, GGUF with 150,000 tokens", ours, {"GGUFReader": (python(reader), 10)})


class Daemon:
    def __init__(self, bench):
        self.socket, self.cache = bench.folder / "daemon.sock", bench.folder / "daemon-cache"
        self._bench = bench

    @contextlib.contextmanager
    def serving(self):
        command = [BIN / "fetchd", "serve", "--socket", self.socket, "--listen", "127.0.0.1:0"]
        command += ["--cache-dir", self.cache]
        quiet = {"stderr": subprocess.DEVNULL, "env": self._bench.environment}
        with subprocess.Popen(command, **quiet) as process:
            try:
                self._bench.run(
                    self.get("healthz", "--retry 20 --retry-all-errors --retry-delay 1")
                )
                yield self
            finally:
                process.terminate()

    def get(self, path, options=""):
        return f"curl -fsS --unix-socket {self.socket} {options} 'http://localhost/{path}'"

    def pull(self, url, **keywords):
        body = shlex.quote(json.dumps({"url": url, **keywords}))
        return self.get("v1/pulls", f"--json {body}")

    @property
    def emptied(self):
        return f"{FETCHD} prune --max-size 0 --cache-dir {self.cache}"

    def pulls(self, url, **keywords):
        """The same pull through each interface."""
        flags = "".join(
            f" --{flag} {value}" for flag, values in keywords.items() for value in values
        )
        return {
            "command": f"{FETCHD} pull {url}{flags}",
            "library": library(f"pull_sync({url!r}, **{keywords!r})"),
            "daemon": self.pull(url, **keywords),
        }


def links(bench, nginx):
    """One safetensors file to a durable copy."""
    for size, sizes in SIZES.items():
        inputs.write_safetensors(nginx.www / size, inputs.weights(sizes))
    with nginx.serving(), Daemon(bench).serving() as daemon:
        for size, link, tls in itertools.product(SIZES, ("near", "far"), (False, True)):
            url = nginx.url(link, f"{size}/model.safetensors", tls=tls)
            aria2 = f"aria2c -q -x16 -s16 -k1M --file-allocation=none --ca-certificate={nginx.ca}"
            peer, fetch = (
                ("aria2c -x16", aria2)
                if link == "far"
                else ("curl", f"curl -fsSO --cacert {nginx.ca}")
            )
            for interface, ours in daemon.pulls(url).items():
                work = f"{size}, {link}, {'HTTPS' if tls else 'HTTP'}, {interface}"
                bench.race(
                    work, ours, {f"{peer}, sync": (f"{fetch} {url} && sync", None)}, daemon.emptied
                )


def features(bench, nginx):
    for size, sizes in SIZES.items():
        tensors = inputs.weights(sizes)
        inputs.write_safetensors(nginx.www / size, tensors)
        inputs.write_deeplearn(nginx.www / f"{size}-shards", tensors)
        with nginx.serving(), Daemon(bench).serving() as daemon:
            _remote_features(bench, nginx, daemon, size, tensors)
            _cached_features(bench, nginx, daemon, size)


def _remote_features(bench, nginx, daemon, size, tensors):
    url = nginx.url("far", f"{size}/model.safetensors", tls=True)
    (name, array), curl = [*tensors.items()][20], f"curl -fsS --cacert {nginx.ca}"
    header = f"{curl} -r 0-65535 -o header {url}"
    ranged = {
        "curl: header, range, sync": (
            f"{header} && {curl} -r 0-{array.nbytes} -O {url} && sync",
            None,
        )
    }
    for interface, ours in daemon.pulls(url, include=[name]).items():
        bench.race(f"one tensor, {size}, far, {interface}", ours, ranged, daemon.emptied)
    shows = {"command": f"{FETCHD} show {url}", "library": library(f"describe_sync({url!r})")}
    for interface, ours in shows.items():
        bench.race(f"show, {size}, far, {interface}", ours, {"curl: header": (header, None)})

    url = nginx.url("far", f"{size}-shards/", tls=True)
    heads = {
        "curl -Z --head": (
            curl_all(nginx, url, f"{size}-shards", "--head --parallel-max 128"),
            None,
        )
    }
    bench.run(daemon.pull(url))
    for interface, ours in daemon.pulls(url).items():
        bench.race(f"revalidate, {size}, far, {interface}", _in(daemon.cache, ours), heads)


def _cached_features(bench, nginx, daemon, size):
    url = nginx.url("near", f"{size}/model.safetensors")
    entry = json.loads(bench.run(daemon.pull(url)))
    name, path, original = entry["id"], entry["path"], nginx.www / size / "model.safetensors"
    convert = ("numpy.load, save_file, sync", f"{PEERS} convert {path} && sync")
    load_file = (
        "load_file",
        python(f"from safetensors.numpy import load_file; load_file('{original}')"),
    )
    view = daemon.get(f"v1/checkpoints/{name}/model.safetensors", "-o out.safetensors")
    listing = ("hf --help", f"{BIN}/hf --help")
    for work, ours, (peer, theirs) in [
        ("export, command", f"{FETCHD} export {name} out.safetensors", convert),
        ("export, library", library(f"export_sync({name!r}, 'out.safetensors')"), convert),
        ("export, daemon", f"{view} && sync", convert),
        ("verify, command", f"{FETCHD} verify {name}", ("sha256sum", f"sha256sum {path}")),
        ("ls, command", f"{FETCHD} ls", listing),
        ("ls, daemon", daemon.get("v1/checkpoints"), listing),
        ("load, library", library(f"load_checkpoint_sync({url!r}, offline=True)"), load_file),
    ]:
        bench.race(work.replace(",", f", {size},"), _in(daemon.cache, ours), {peer: (theirs, None)})


def _in(cache, command):
    return f"export FETCHD_CACHE_DIR={cache}; {command}"
