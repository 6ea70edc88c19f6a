"""The daemon beside one nginx worker, under wrk. Run: python -m benchmarks.daemon [PART...]

Needs Linux, nginx, wrk and 5 GiB in the temporary folder. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.nginx import spare_port, wait_for_port

KIB, MIB, GIB = 2**10, 2**20, 2**30
TOKEN = "benchmark"
NGINX = """daemon off; master_process off; pid {folder}/nginx.pid;
events {{ worker_connections 2048; }}
http {{
    access_log off; sendfile on; tcp_nopush on; keepalive_requests 100000000;
    client_body_temp_path {folder}/t; proxy_temp_path {folder}/t; fastcgi_temp_path {folder}/t;
    uwsgi_temp_path {folder}/t; scgi_temp_path {folder}/t;
    server {{ listen 127.0.0.1:{port}; root {folder}/www; }}
}}"""


class Server:
    """A process that answers HTTP on a port of its own."""

    def __init__(self, stack, command_for):
        self.port = spare_port()
        self.process = stack.enter_context(command_for(self.port))
        stack.callback(self.process.terminate)
        wait_for_port(self.process, self.port)

    def url(self, path):
        return f"http://127.0.0.1:{self.port}/{path}"

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port)

    def ask(self, path, body=None):
        with contextlib.closing(self.connect()) as connection:
            return json.loads(ask(connection, path, body))

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def memory_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * KIB


def ask(connection, path, body=None):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    connection.request("POST" if body else "GET", f"/{path}", body and json.dumps(body), headers)
    response = connection.getresponse()
    data = response.read()
    assert response.status == 200, data
    return data


class Bench:
    def __init__(self, stack, seconds, rounds):
        self.seconds, self.rounds, self.missed = seconds, rounds, False
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fetchd-")))
        (self.folder / "www").mkdir()
        (self.folder / "empty.toml").touch()
        self.nginx, self.daemon = Server(stack, self._nginx), Server(stack, self._daemon)

    def _nginx(self, port):
        (self.folder / "nginx.conf").write_text(NGINX.format(folder=self.folder, port=port))
        return subprocess.Popen(["nginx", "-e", "stderr", "-c", self.folder / "nginx.conf"])

    def _daemon(self, port):
        folder = self.folder
        places = ["--cache-dir", folder / "cache", "--socket", folder / "s"]
        options = ["--quiet", "--config", folder / "empty.toml", "--listen", f"127.0.0.1:{port}"]
        return subprocess.Popen(
            [sys.executable, "-m", "fetchd", "serve", *places, *options],
            env=os.environ | {"FETCHD_TOKEN": TOKEN, "STATE_DIRECTORY": str(folder / "state")},
        )

    def write_checkpoint(self, name, count, nbytes):
        """A safetensors file at the origin, of `count` tensors."""
        spans = {f"layer{n}.weight": [n * nbytes, (n + 1) * nbytes] for n in range(count)}
        form = {"dtype": "F32", "shape": [nbytes // 4]}
        header = json.dumps({key: form | {"data_offsets": span} for key, span in spans.items()})
        path, block = self.folder / "www" / name, os.urandom(nbytes)
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header.encode())
            file.writelines([block] * count)
            os.fsync(file)
        os.utime(path, (time.time() - 3600,) * 2)
        return self.nginx.url(name)

    def pull(self, url):
        return f"v1/checkpoints/{self.daemon.ask('v1/pulls?tensors=false', {'url': url})['id']}"

    def small_tensor(self):
        return self.pull(self.write_checkpoint("small", 100, 64 * KIB)) + "/tensors/layer7.weight"

    def wrk(self, server, path, connections):
        """Requests, bytes a second, and the server's CPU seconds for each request."""
        options = ["-t1", f"-c{connections}", f"-d{self.seconds}s", "--timeout", "60s"]
        before = server.cpu_seconds()
        text = subprocess.check_output(
            ["wrk", *options, "-H", f"Authorization: Bearer {TOKEN}", server.url(path)], text=True
        )
        assert "Non-2xx" not in text, text
        assert "Socket errors" not in text, text
        amount, unit = re.search(r"Transfer/sec:\s*([\d.]+)(\w?)B", text).groups()
        rate = float(amount) * 1024 ** " KMG".index(unit or " ")
        requests = int(re.search(r"(\d+) requests in", text)[1])
        return requests, rate, (server.cpu_seconds() - before) / requests

    def compare(self, title, ours, theirs, connections, target):
        """Turn about, so that a change in the machine's load falls on both."""
        pairs = [
            (self.wrk(self.daemon, ours, connections), self.wrk(self.nginx, theirs, connections))
            for _ in range(self.rounds)
        ]
        sides, rates = [], []
        for name, runs in zip(("fetchd", "nginx"), zip(*pairs, strict=True), strict=True):
            requests, rate, cpu = map(statistics.median, zip(*runs, strict=True))
            rates.append(rate)
            per_second = f"{requests / self.seconds:,.0f} requests/s, {rate / 1e9:.2f} GB/s"
            sides.append(f"{name} {per_second}, {cpu * 1e6:,.0f} us of CPU each")
        ratio = rates[0] / rates[1]
        self.report(title, f"{ratio:.2f}x", f">= {target}x", ratio >= target, "; ".join(sides))

    def report(self, title, figure, target, is_met, details):
        self.missed |= not is_met
        verdict = "ok" if is_met else "MISSED"
        print(f"{title:44}{figure:>10}  target {target:10} {verdict}\n    {details}", flush=True)


def large(bench):
    for count, nbytes in ((64, 4 * MIB), (4096, 64 * KIB)):
        name = f"large-{count}"
        folder = bench.pull(bench.write_checkpoint(name, count, nbytes))
        for view in ("model.npz", "model.safetensors", "model.ann1"):
            bench.compare(f"256 MiB, {count} tensors, {view}", f"{folder}/{view}", name, 4, 0.9)


def small(bench):
    (bench.folder / "www/tensor").write_bytes(os.urandom(64 * KIB))
    bench.compare("64 KiB tensors", bench.small_tensor(), "tensor", 32, 0.3)


def health(bench):
    url, waits = bench.write_checkpoint("huge", 128, 16 * MIB), []
    with ThreadPoolExecutor(1) as pool, contextlib.closing(bench.daemon.connect()) as connection:
        pull = pool.submit(bench.pull, url)
        while not pull.done():
            began = time.perf_counter()
            ask(connection, "healthz")
            waits.append((time.perf_counter() - began) * 1000)
            time.sleep(0.005)
        pull.result()
    slow = statistics.quantiles(waits, n=100, method="inclusive")[-1]
    details = f"{len(waits)} requests, median {statistics.median(waits):.1f}, most {max(waits):.1f}"
    title = "/healthz during a 2 GiB pull, 99th percentile"
    bench.report(title, f"{slow:.1f} ms", "<= 50 ms", slow <= 50, details)


def memory(bench):
    path, requests = bench.small_tensor(), 0
    before = 0
    for _ in range(3):  # The heap swings by a few MiB between runs, so start from its top.
        bench.wrk(bench.daemon, path, 32)
        before = max(before, bench.daemon.memory_bytes())
    while requests < 100_000:
        requests += bench.wrk(bench.daemon, path, 32)[0]
    growth = (bench.daemon.memory_bytes() - before) / MIB
    details = f"{requests:,} requests, from {before / MIB:.1f} MiB"
    bench.report("Growth of memory", f"{growth:.1f} MiB", "<= 2 MiB", growth <= 2, details)


def listing(bench):
    url, waits = bench.write_checkpoint("tiny", 200, 16), []
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(bench.pull, (f"{url}?copy={n}" for n in range(1000))))
    for _ in range(9):
        began = time.perf_counter()
        count = len(bench.daemon.ask("v1/checkpoints")["checkpoints"])
        waits.append((time.perf_counter() - began) * 1000)
    usual = statistics.median(waits)
    details = f"the first took {waits[0]:.0f} ms"
    bench.report(
        f"Listing {count:,} checkpoints", f"{usual:.0f} ms", "<= 100 ms", usual <= 100, details
    )


PARTS = {part.__name__: part for part in (large, small, health, memory, listing)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--seconds", type=int, default=3, help="the length of each run of wrk")
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, arguments.seconds, arguments.rounds)
        for name in arguments.parts or PARTS:
            PARTS[name](bench)
    return int(bench.missed)


if __name__ == "__main__":
    sys.exit(main())
