"""Times fetchd beside its peers. Needs Linux, nginx with its echo module, aria2, curl and wrk."""

import argparse
import compileall
import subprocess
import sys
import tempfile
from pathlib import Path

import fetchd
from benchmarks import deploy, features, files, inspection, pull, scale, xet
from benchmarks.harness import Bench
from benchmarks.nginx import Nginx

RACES = {
    "one-file": pull.one_file,
    "xet": xet.hub,
    "shards": pull.shards,
    "memory": pull.memory,
    "get": files.get,
    "pretrained": files.pretrained,
    "entries": files.entries,
    "formats": features.formats,
    "vocabulary": features.vocabulary,
    "links": features.links,
    "features": features.features,
    "deploy": deploy.deploy,
    "inspect": inspection.inspect,
    "scale": scale.scale,
}
# Modules with methods of their own, as is `gpu`.
PROGRAMS = ("loader", "pytorch", "daemon", "mirror", "fleet", "publish")
HEADLINE = ("xet", "one-file")


def run(part):
    print(f"\n{part:46} fetchd      peer   ratio", flush=True)
    if part not in RACES:
        subprocess.run([sys.executable, "-m", f"benchmarks.{part}"], check=False)
        return []
    with tempfile.TemporaryDirectory(prefix="fetchd-bench-") as folder:
        nginx = Nginx(Path(folder))
        bench = Bench(Path(folder), {"FETCHD_CA_BUNDLE": str(nginx.ca)})
        RACES[part](bench, nginx)
        return bench.results


def main():
    known = [*RACES, *PROGRAMS, "gpu"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(known)}; by default all but gpu")
    parser.add_argument("--chart", type=Path, help="draw the headline's parts into this image")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"there is no part {min(unknown)!r}")
    # pip has done this for the peers, and does for fetchd unless it is installed as editable.
    compileall.compile_dir(fetchd.__path__[0], quiet=1)
    results = {part: run(part) for part in arguments.parts or known[:-1]}
    if arguments.chart:
        from benchmarks.chart import draw

        headline = [each for part in HEADLINE for each in results.get(part, [])]
        draw([each for each in headline if each.target], arguments.chart)


main()
