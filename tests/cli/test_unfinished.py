"""What the command says of pulls that were stopped, and of what `prune` leaves."""

import asyncio
import json
import signal

import pytest

import fetchd
from fetchd.cache.removal import open_entry
from fetchd.cache.store import Cache
from fetchd.cli.main import run
from fetchd.pulls.unfinished import unfinished_pulls
from tests.support.caching import version
from tests.support.checkpoints import safetensors_bytes
from tests.support.daemon import daemon_in_loop

DATA = safetensors_bytes(version(1, elements=2_000_000))


@pytest.fixture
def say(capsys):
    def say(*arguments, exit_code=0):
        assert run(list(arguments)) == exit_code
        return "".join(capsys.readouterr())

    return say


@pytest.fixture
def begin(start_cli, cache_dir):
    def begin(origin, query=""):
        url = origin.add("model.safetensors", DATA) + query
        process = start_cli("pull", url, "--limit-rate", "2MB", "--no-progress")
        # A resumed pull may fetch 64 KiB of each of eight connections again, to save requests.
        origin.wait_until(
            lambda: any(
                each.completed_bytes > 1_500_000 for each in unfinished_pulls(Cache(cache_dir))
            )
        )
        return url, process

    return begin


def interrupt(process):
    process.send_signal(signal.SIGINT)
    return process.communicate()[1]


@pytest.mark.parametrize("habits", [{}, {"ranges": False}, {"etag": None, "last_modified": False}])
def test_ctrl_c_promises_to_resume_only_if_it_will(make_origin, begin, say, habits):
    origin = make_origin(**habits)
    url, process = begin(origin)
    promised = "will resume" in interrupt(process)
    (pull,) = json.loads(say("ls", "--unfinished", "--json"))
    origin.reset_log()
    say("pull", url)
    resumed = origin.bytes_sent() < len(DATA) - pull["completed_bytes"] // 2
    assert promised == pull["resumable"] == resumed == (not habits)
    assert "unfinished" not in say("ls")


@pytest.mark.parametrize("removal", [["prune"], ["rm", "--all", "-y"], ["rm", "{}"]])
def test_ls_shows_a_pull_until_it_is_removed(origin, begin, say, removal):
    url, process = begin(origin)
    assert "running" in say("ls")
    assert "(still running)" in say("prune")
    process.kill()
    process.wait()
    assert "unfinished, " in say("ls").splitlines()[1]
    assert "Its pull is unfinished" in say("ls", url, exit_code=9)
    assert (say("ls", "--json"), say("ls", "-q")) == ("[]\n", "")
    assert f"Removed an unfinished pull of {url}" in say(*(each.format(url) for each in removal))
    assert url not in say("ls")


def test_rm_leaves_a_running_pull_and_that_of_another_query(origin, begin, say):
    url, process = begin(origin, "?version=1")
    assert "Its pull is running" in say("rm", url, exit_code=9)
    say("rm", "--all", "-y")
    interrupt(process)
    say("rm", url.replace("=1", "=2"), exit_code=9)
    for name in (url, say("ls", "--unfinished", "-q").strip()):
        assert "Would remove an unfinished pull" in say("rm", name, "--dry-run")


async def test_ctrl_c_leaves_a_daemon_to_go_on_and_says_so(origin, start_cli, tmp_path):
    url = origin.add("model.safetensors", DATA)
    async with daemon_in_loop(tmp_path / "far", limit_rate=4_000_000) as daemon:
        process = start_cli("pull", url, env={"FETCHD_DAEMON": daemon.socket})
        await daemon.until_listed("pulls", lambda pull: pull["completed_bytes"])
        said = await asyncio.to_thread(interrupt, process)
        assert (process.returncode, "The daemon goes on" in said) == (130, True)
        await daemon.until_listed("pulls", lambda pull: pull["state"] == "done")


def test_prune_says_what_it_spared_and_why(origin, cache_dir, say):
    def pull(name, number, **keywords):
        url = origin.add(f"{name}.safetensors", safetensors_bytes(version(number)))
        return fetchd.pull_sync(url, **keywords).id

    def reasons(*options):
        spared = json.loads(say("prune", "--json", *options).splitlines()[0])["spared"]
        return {each["id"]: each["reason"] for each in spared}

    pinned, loaded, old, new = pull("a", 1, pin=True), pull("b", 2), pull("c", 3), pull("c", 4)
    with open_entry(Cache(cache_dir).by_id(loaded)):
        kept = {pinned: "pinned", loaded: "loaded"}
        assert reasons() == kept | {old: "recent", new: "wanted"}
        assert f"Spared {old} (used in the last hour)  {origin.url('c.safetensors')}" in say(
            "prune"
        )
        assert reasons("--max-size", "0") == kept


def test_an_error_calls_no_kept_file_a_variable(origin, quick_retries):
    url = origin.add("a.bin", bytes(300_000))
    with pytest.raises(fetchd.IntegrityError) as caught:
        fetchd.get_sync(url, sha256="0" * 64)
    assert caught.value.variable is None
    assert "Variable" not in str(caught.value)
