"""Files as published: `get`, the Hub's cache, `load_pretrained`, and a cache of many entries."""

import hashlib
import json
import statistics

from benchmarks import inputs
from benchmarks.harness import BIN, FETCHD, GIB, RUNS, Result, python
from benchmarks.nginx import FAR_BYTES_PER_SECOND, FAR_DELAY_SECONDS

COMMIT = "a" * 40
MODEL = "hf://org/model"
MANY = 10_000

# The far link's delay comes first. Each location then answers as the Hub's does.
_ROUTE = """
location ~ ^/near-hub/{path}$ {{ alias {file}; {headers} }}
location ~ ^/far-hub/{path}$ {{ echo_sleep {delay}; echo_exec /far-hub-{number}; }}
location = /far-hub-{number} {{
    internal; alias {file}; {headers} limit_rate {rate}; sendfile_max_chunk 256k;
}}"""
_ABSENT = f"""
location ~ ^/(near|far)-hub/ {{
    add_header X-Repo-Commit {COMMIT} always; add_header X-Error-Code EntryNotFound always;
    return 404;
}}"""

# SmolLM2-135M's shape, with random weights.
_WRITE_MODEL = """
import torch, transformers
config = transformers.LlamaConfig(
    vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
    num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained({folder!r})
"""
_TIME_A_MODEL = """
import time, aiohttp, fetchd, torch, transformers.models.llama.modeling_llama
from transformers import AutoModelForCausalLM as Model
fetchd.load_pretrained_sync
start = time.perf_counter()
{call}(torch.tensor([[1]]))
print(time.perf_counter() - start)
"""
_FILL_A_CACHE = """
import asyncio, fetchd
async def fill():
    async with fetchd.Client({cache!r}) as client:
        for number in range({count}):
            await client.pull(f"{url}?n={{number}}")
asyncio.run(fill())
"""


def hub_locations(folder):
    """One repository with this folder's files, and no Xet."""
    routes, rows = {}, []
    for path in sorted(folder.iterdir()):
        row = {"rfilename": path.name, "size": (size := path.stat().st_size)}
        if path.suffix == ".safetensors":
            etag = inputs.sha256_of(path)
            row["lfs"] = {"sha256": etag, "size": size, "pointerSize": 134}
        else:
            row["blobId"] = etag = hashlib.sha1(b"blob %d\0" % size + path.read_bytes()).hexdigest()
        headers = f"add_header X-Repo-Commit {COMMIT}; add_header X-Linked-Etag '\"{etag}\"';"
        routes[f"org/model/resolve/[^/]+/{path.name}"] = path, headers
        rows.append(row)
    revision = {"id": "org/model", "sha": COMMIT, "private": False, "gated": False}
    (listing := folder.with_suffix(".json")).write_text(json.dumps(revision | {"siblings": rows}))
    routes["api/models/org/model/revision/[^/]+"] = listing, ""
    (tree := folder.with_suffix(".tree")).write_text(json.dumps(list(map(_tree_row, rows))))
    routes["api/models/org/model/tree/[^/]+"] = tree, ""
    link = {"delay": FAR_DELAY_SECONDS, "rate": FAR_BYTES_PER_SECOND}
    locations = (
        _ROUTE.format(path=path, file=file, headers=headers, number=number, **link)
        for number, (path, (file, headers)) in enumerate(routes.items())
    )
    return "".join(locations) + _ABSENT


def _tree_row(row):
    stated = {"type": "file", "path": row["rfilename"], "size": row["size"]}
    lfs = {"lfs": {"oid": row["lfs"]["sha256"], **row["lfs"]}} if "lfs" in row else {}
    return stated | lfs | {"oid": row.get("blobId", COMMIT)}


def at_hub(nginx, link):
    endpoint = nginx.url(f"{link}-hub", "", tls=True).rstrip("/")
    return f"HF_ENDPOINT={endpoint} SSL_CERT_FILE={nginx.ca}"


def get(bench, nginx):
    folder = nginx.www / "m"
    name = inputs.write_safetensors(folder, inputs.weights(inputs.mixed_sizes(290, GIB / 290)))
    (folder / "config.json").write_text("{}")
    with nginx.serving(hub_locations(folder)):
        for link in ("far", "near"):
            hub, url = at_hub(nginx, link), nginx.url(link, f"m/{name}", tls=True)
            pull = {"fetchd pull": (f"{hub} {FETCHD} pull {MODEL}", 1)}
            bench.race(f"get 1 GiB from a Hub, {link}", f"{hub} {FETCHD} get {MODEL}", pull)
            pull = {"fetchd pull, which then takes no SHA-256": (f"{FETCHD} pull {url}", 1)}
            bench.race(f"get 1 GiB with no stated digest, {link}", f"{FETCHD} get {url}", pull)

        kept = f"{hub} {FETCHD} get {MODEL} --cache-dir {bench.folder}/kept"
        bench.run(kept)
        bench.race(
            "cached get, --offline", f"{kept} --offline", {"hf --help": (f"{BIN}/hf --help", 3)}
        )

        theirs = f"{hub} HF_HOME={bench.folder}/hf"
        bench.run(f"{theirs} {BIN}/hf download org/model {name}")
        hashing = python(
            f"import hashlib; hashlib.file_digest(open('{folder / name}', 'rb'), 'sha256')"
        )
        adopting = f"{theirs} {FETCHD} get {MODEL}"
        bench.race("get 1 GiB from the Hub's cache", adopting, {"SHA-256 alone": (hashing, 1)})
        print(f"  fetched: {nginx.body_bytes_during(lambda: bench.seconds(adopting))} bytes")


def pretrained(bench, nginx):
    """From a URL to a model that has run once. The process times itself, to leave imports out."""
    folder = nginx.www / "m"
    bench.run(python(_WRITE_MODEL.format(folder=str(folder))))
    calls = [f"fetchd.load_pretrained_sync(Model, {MODEL!r})", "Model.from_pretrained('org/model')"]
    with nginx.serving(hub_locations(folder)):
        for link, target in (("far", 2), ("near", None)):
            commands = [
                f"{at_hub(nginx, link)} {python(_TIME_A_MODEL.format(call=c))}" for c in calls
            ]
            rounds = [[bench.own_seconds(command) for command in commands] for _ in range(RUNS)]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            print(
                Result(f"load_pretrained, 270 MB, {link}", "from_pretrained", ours, theirs, target)
            )


def entries(bench, nginx):
    name = inputs.write_safetensors(nginx.www / "m", inputs.weights([1024] * 4))
    with nginx.serving():
        url, pulls = nginx.url("near", f"m/{name}"), {}
        for count in (10, MANY):
            cache = f"{bench.folder}/{count}"
            bench.run(python(_FILL_A_CACHE.format(cache=cache, count=count, url=url)))
            pulls[count] = f"{FETCHD} pull --cache-dir {cache} {url}?n="
        for work, end in (("a hit", "0 --offline"), ("a cold pull", "$(date +%s%N)")):
            few = {"among ten": (pulls[10] + end, 1)}
            bench.race(f"{work} among {MANY:,} entries", pulls[MANY] + end, few)
