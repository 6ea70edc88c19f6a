"""The headline targets: from a URL to a checked, durable file."""

import json

from benchmarks import inputs
from benchmarks.harness import BIN, FETCHD, GIB, KIB, MIB, PEERS

HEAP_LIMIT_MEGABYTES = 256
SHARDED = {
    "2,000 shards": inputs.mixed_sizes(2000, 64 * KIB),
    "30 shards": inputs.mixed_sizes(30, 512 * KIB),
    "4 shards of 256 MiB": [256 * MIB] * 4,
}
HUB_FILE = """location = /org/model/resolve/main/model.safetensors {{
    alias {path}; add_header X-Repo-Commit {commit}; add_header X-Linked-Etag '"{sha256}"';
}}"""


def curl_all(nginx, url, folder, options=""):
    """The manifest and every shard. Its list of URLs is made beforehand, which favours curl."""
    manifest = json.loads((nginx.www / folder / "manifest.json").read_text())
    names = ["manifest.json", *(spec["filename"] for spec in manifest.values())]
    listing = nginx.www.parent / f"{abs(hash(url))}.curl"
    listing.write_text("".join(f'url = "{url}{name}"\n' for name in names))
    return f"curl -fsS -Z --parallel-immediate --remote-name-all {options} -K {listing}"


def shards(bench, nginx):
    for number, sizes in enumerate(SHARDED.values()):
        inputs.write_deeplearn(nginx.www / str(number), inputs.weights(sizes))
    with nginx.serving():
        for number, work in enumerate(SHARDED):
            for link in ("far", "near"):
                url, is_target = nginx.url(link, f"{number}/"), (number, link) == (0, "far")
                peers = {}
                for options, target in (("", 2), ("--parallel-max 128", 1))[
                    : 2 if number == 0 else 1
                ]:
                    curl = curl_all(nginx, url, str(number), options)
                    chain = f"{curl} && {PEERS} savez . && sync"
                    peers[f"curl -Z {options}".strip() + ", savez, sync"] = (
                        chain,
                        target if is_target else None,
                    )
                bench.race(f"{work}, {link}", f"{FETCHD} pull {url}", peers)
        _cached(bench, nginx, nginx.url("far", "0/"))


def _cached(bench, nginx, url):
    kept = f"{FETCHD} pull {url} --cache-dir {bench.folder}/kept"
    bench.run(kept)
    first_pull = {"the first pull": (f"{FETCHD} pull {url}", 1)}
    bench.race("revalidating 2,000 shards, far", kept, first_pull)
    print(f"  bodies fetched: {nginx.body_bytes_during(lambda: bench.run(kept))} bytes; target 0")
    bench.race("cached, --offline", f"{kept} --offline", {"hf --help": (f"{BIN}/hf --help", 3)})


def one_file(bench, nginx):
    name = inputs.write_safetensors(
        nginx.www / "m", inputs.weights(inputs.mixed_sizes(290, GIB / 290))
    )
    path = nginx.www / "m" / name
    sha256 = inputs.sha256_of(path)
    with nginx.serving(HUB_FILE.format(path=path, commit="a" * 40, sha256=sha256)):
        for link in ("far", "near"):
            url, is_far = nginx.url(link, f"m/{name}"), link == "far"
            aria2 = f"aria2c -q -x16 -s16 --checksum=sha-256={sha256} {url} && sync"
            peers = {
                "aria2c -x16 --checksum, sync": (aria2, 2.5 if is_far else None),
                "hf_transfer, hash, sync": (
                    f"{PEERS} hf_transfer {url} {sha256} 100 && sync",
                    1.5 if is_far else None,
                ),
            }
            if not is_far:
                hub = f"{PEERS} hub http://127.0.0.1:{nginx.port} org/model"
                peers["hf_hub_download (no hash, no flush)"] = (hub, 2)
            bench.race(
                f"1 GiB file, SHA-256, {link}", f"{FETCHD} pull {url} --sha256 {sha256}", peers
            )


def memory(bench, nginx):
    inputs.write_safetensors(nginx.www / "m", inputs.weights([128 * MIB] * 16))
    with nginx.serving():
        for link in ("far", "near"):
            pull = f"{FETCHD} pull {nginx.url(link, 'm/')}"
            _report_heap(f"2 GiB pull, {link}", bench.peak_megabytes(pull))
        export = f"{FETCHD} export {nginx.url('near', 'm/')} out.safetensors --dtype bfloat16"
        _report_heap("2 GiB export, cast to bfloat16", bench.peak_megabytes(export, before=pull))


def _report_heap(work, megabytes):
    outcome = "met" if megabytes < HEAP_LIMIT_MEGABYTES else "MISSED"
    print(f"{work:46}{megabytes:7.0f} MB at most; target {HEAP_LIMIT_MEGABYTES} MB: {outcome}")
