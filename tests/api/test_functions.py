"""The `_sync` twins work anywhere, and calls import only what they need."""

import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fetchd
from tests.support.caching import pull_expecting, serve, version
from tests.support.checkpoints import assert_same_tensors
from tests.support.samples import npz_bytes

pytestmark = pytest.mark.usefixtures("cache_dir")

V1 = version(1)


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


def test_every_async_call_has_a_twin_with_its_signature():
    calls = [name for name in fetchd.__all__ if inspect.iscoroutinefunction(getattr(fetchd, name))]
    assert "pull" in calls
    for name in calls:
        twin = getattr(fetchd, f"{name}_sync")
        assert inspect.signature(twin) == inspect.signature(getattr(fetchd, name))


async def test_a_twin_works_inside_a_running_loop_and_raises_to_its_caller(origin):
    assert_same_tensors(fetchd.load_checkpoint_sync(serve(origin, V1)), V1)
    with pytest.raises(fetchd.NotFoundError):
        fetchd.pull_sync(origin.url("absent.npz"))


def test_threads_that_pull_at_once_cost_one_download(origin):
    origin.delay = 0.05
    url = serve(origin, V1)
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda _: pull_expecting(url, V1).path, range(6)))) == 1
    assert origin.bytes_sent("ckpt/?") == 3 * V1["a"].nbytes


def test_a_call_leaves_no_thread_behind(origin):
    fetchd.load_checkpoint_sync(serve(origin, V1))
    origin.wait_until(lambda: not any("fetchd" in each.name for each in threading.enumerate()), 5)


FORK = """
import os, sys, fetchd
fetchd.pull_sync(sys.argv[1])
if os.fork() == 0:
    print(*fetchd.load_checkpoint_sync(sys.argv[2]), flush=True)
    os._exit(0)
print(os.wait()[1], *fetchd.pull_sync(sys.argv[2]).tensors)
"""


def test_a_forked_child_pulls_and_so_does_its_parent(origin):
    printed = run_python(FORK, serve(origin, V1), serve(origin, V1, "other"))
    assert printed == [*"abc", "0", *"abc"]


FORK_DURING_A_PULL = """
import os, sys, fetchd
from fetchd.events import Progress, Status
reader, writer = os.pipe()
def fork(event):
    if isinstance(event, Progress) and os.fork() == 0:
        os.close(writer)
        os.read(reader, 1)  # It lives as long as its parent.
        os._exit(0)
fetchd.pull_sync(sys.argv[1], on_event=fork)
events = []
fetchd.pull_sync(sys.argv[1], on_event=events.append)
print(*[each.state for each in events if isinstance(each, Status)], events[-1].outcome)
"""


def test_a_child_forked_during_a_pull_does_not_keep_its_lock(make_origin):
    url = serve(make_origin(etag=None, last_modified=False), V1)
    assert run_python(FORK_DURING_A_PULL, url) == ["verifying", "downloaded"]


FORK_BESIDE_A_PULL = """
import os, signal, sys, threading, time, ast, fetchd, fetchd.pulls.source_files
fetchd.pull_sync(sys.argv[1], cache_dir=f"{sys.argv[2]}/warm")
module, name = sys.modules[sys.argv[3]], sys.argv[4]
step, is_in_step = getattr(module, name), threading.Event()
def slow_step(*arguments):
    setattr(module, name, step)
    is_in_step.set()
    time.sleep(0.3)
    return step(*arguments)
setattr(module, name, slow_step)
pull = lambda name: fetchd.pull_sync(sys.argv[5], cache_dir=f"{sys.argv[2]}/{name}")
threading.Thread(target=pull, args=["parent"]).start()
assert is_in_step.wait(20)
if os.fork() == 0:
    signal.alarm(20)
    pull("child")
    os._exit(0)
print(os.wait()[1])
"""


@pytest.mark.parametrize("step", ["fetchd.pulls.source_files Journal", "ast literal_eval"])
def test_a_child_inherits_no_lock_of_another_threads_pull(origin, tmp_path, step):
    warm = origin.add("warm.npz", npz_bytes(V1))
    url = origin.add("m.npz", npz_bytes(version(2, elements=77)))
    assert run_python(FORK_BESIDE_A_PULL, warm, str(tmp_path), *step.split(), url) == ["0"]


def test_ctrl_c_as_the_call_starts_stops_it_too(origin, monkeypatch):
    start, started = threading.Thread.start, []

    def interrupted(thread):
        start(thread)
        if thread.name == "fetchd-loop":
            started.append(thread)
            raise KeyboardInterrupt

    origin.hang()
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fetchd.pull_sync(serve(origin, V1))
    assert not started[0].is_alive()


CTRL_C = """
import signal, sys, threading, fetchd
signal.signal(signal.SIGINT, signal.default_int_handler)
to_interrupt = [threading.get_ident()]
def interrupt(_):
    if to_interrupt:
        signal.pthread_kill(to_interrupt.pop(), signal.SIGINT)
try:
    fetchd.pull_sync(sys.argv[1], on_event=interrupt)
except KeyboardInterrupt:
    print("interrupted", *(each.name for each in threading.enumerate()))
"""


def test_ctrl_c_stops_the_pull_before_it_reaches_the_caller(origin):
    origin.hang("ckpt/c")
    outcome, *threads = run_python(CTRL_C, serve(origin, V1))
    assert outcome == "interrupted"
    assert not {"fetchd-loop", "fetchd-sink"} & set(threads)


@pytest.mark.parametrize("error", [ValueError, SystemExit, KeyboardInterrupt])
def test_what_a_callback_raises_reaches_the_caller(origin, error):
    def stop(_):
        raise error

    with pytest.raises(error):
        fetchd.pull_sync(serve(origin, V1), on_event=stop)


IMPORTS = """
import sys, fetchd
fetchd.pull_sync(sys.argv[1], **eval(sys.argv[2]))
print(*sorted({"aiohttp", "numpy", "rich", "ml_dtypes", "torch", "jax"} & sys.modules.keys()))
"""


def test_a_direct_pull_loads_no_numpy_and_an_offline_one_no_aiohttp(origin):
    url = serve(origin, V1)
    assert run_python(IMPORTS, url, "{}") == ["aiohttp"]
    assert run_python(IMPORTS, url, "dict(offline=True)") == []
    assert run_python(IMPORTS, url, "dict(offline=True, include='a', format='ann1')") == []


def test_habits_from_other_libraries_are_told_what_to_do(cache_dir):
    with pytest.raises(TypeError, match=r"'revision'.*hf://org/name@REVISION"):
        fetchd.get_sync("hf://org/name", revision="main")
    with pytest.raises(fetchd.UsageError, match="The target comes first"):
        fetchd.load_into_sync("hf://org/name", {})
    with pytest.raises(TypeError, match="must be a URL or a path, not type"):
        fetchd.load_pretrained_sync("hf://org/name", dict)
