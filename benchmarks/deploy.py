"""The steps from a Hub model to a deploy, each beside the commands that people use for it today."""

import functools

from benchmarks import inputs
from benchmarks.features import Daemon, library
from benchmarks.files import COMMIT, MODEL, at_hub, hub_locations
from benchmarks.harness import BIN, FETCHD, KIB, python
from tests.support.registry import running_registry

SIZES = {
    "small": inputs.mixed_sizes(53, 70 * KIB, seed=3),
    "large": inputs.mixed_sizes(389, 1300 * KIB, seed=4),
}
SHA256 = "openssl dgst -sha256"  # Several times as fast as sha256sum.
_WITH_TENSORS = "from safetensors.numpy import load_file, save_file; t = load_file('{}'); {}"


def deploy(bench, nginx):
    for size, sizes in SIZES.items():
        folder = nginx.www / size
        inputs.write_sharded(folder, inputs.weights(sizes))
        (folder / "config.json").write_text("{}")
        inputs.write_safetensors(nginx.www / f"{size}-whole", inputs.weights(sizes))
        race = functools.partial(_race, bench, size)
        with nginx.serving(hub_locations(folder)):
            _from_the_hub(bench, nginx, race, size)
            _between_machines(bench, nginx, race, folder)
        _from_memory(race, nginx.www / f"{size}-whole/model.safetensors")


def _race(bench, size, work, interfaces, peer, theirs, before=None):
    for interface, ours in interfaces.items():
        bench.race(f"{work}, {size}, {interface}", ours, {peer: (theirs, None)}, before)


def _from_the_hub(bench, nginx, race, size):
    bench.environment |= dict(each.split("=") for each in at_hub(nginx, "far").split())
    download, lock = f"{BIN}/hf download org/model", bench.folder / f"{size}.lock"
    with Daemon(bench).serving() as daemon:
        gets = {
            "command": f"{FETCHD} get {MODEL}",
            "library": library(f"get_sync({MODEL!r})"),
            "daemon": daemon.pull(MODEL, format="original"),
        }
        race("get", gets, "hf download", download, daemon.emptied)
        for interface, ours in gets.items():
            filling = f"{ours} && {download}"
            race("get, cached", {interface: ours}, "hf download", download, filling)
    locking = {"command": f"{FETCHD} lock {MODEL}"}
    race("lock", locking, "hf download --dry-run", f"{download} --dry-run")
    bench.run(f"{FETCHD} lock {MODEL} --lock {lock}")
    syncing = {"command": f"{FETCHD} sync --lock {lock}"}
    race("sync", syncing, "hf download --revision", f"{download} --revision {COMMIT}")


def _between_machines(bench, nginx, race, folder):
    kept, tar = f"--cache-dir {bench.folder}/kept-{folder.name}", bench.folder / "bundle.tar"
    bench.run(f"{FETCHD} bundle {tar} {MODEL} {kept}")
    bundling = {"command": f"{FETCHD} bundle out.tar {MODEL} --offline {kept}"}
    packing = f"tar -cf out.tar -C {folder} . && {SHA256} {folder}/* && sync"
    race("bundle", bundling, "tar, SHA-256, sync", packing)
    unpacking = f"tar -xf {tar} && find . -type f -exec {SHA256} {{}} + && sync"
    race("import", {"command": f"{FETCHD} import {tar}"}, "tar, SHA-256, sync", unpacking)
    pushes = {
        "command": f"{FETCHD} push {folder} out/",
        "library": library(f"push_sync('{folder}', 'out/')"),
    }
    race("push", pushes, "cp, SHA-256, sync", f"cp -r {folder} out && {SHA256} out/* && sync")

    (store := bench.folder / f"registry-{folder.name}").mkdir()
    with running_registry(store) as host:
        bench.run(f"{FETCHD} push {folder} oci://{host}/model:v1")
        copying = f"skopeo copy -q --src-tls-verify=false docker://{host}/model:v1 dir:out && sync"
        getting = {"command": f"{FETCHD} get oci://{host}/model:v1"}
        race("get from a registry", getting, "skopeo copy, sync", copying)


def _from_memory(race, file):
    def after_loading(code):
        return python(_WITH_TENSORS.format(file, code))

    saving = after_loading("save_file(t, 'out')")
    ours = after_loading("import fetchd; fetchd.save_checkpoint_sync(t, 'out.safetensors')")
    race("save_checkpoint", {"library": ours}, "save_file, sync", f"{saving} && sync")
    ours = after_loading("import fetchd; fetchd.publish_sync(t, 'out/')")
    hashing = f"{saving} && {SHA256} out && sync"
    race("publish", {"library": ours}, "save_file, SHA-256, sync", hashing)
