"""Library calls on a real pseudo-terminal, whose screen an emulator keeps."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

import pytest

import fetchd

pyte = pytest.importorskip("pyte")

PRELUDE = """import asyncio, sys, fetchd, fetchd.api.progress
fetchd.api.progress.SHOWN_AFTER_SECONDS = 0.05
url = sys.argv[1]
"""


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self.raw, self._descriptor = process, b"", descriptor
        self._screen = pyte.Screen(100, 8)
        self._stream = pyte.ByteStream(self._screen)

    @property
    def lines(self):
        return "\n".join(map(str.rstrip, self._screen.display)).rstrip().splitlines()

    def read_until(self, condition):
        while not condition("\n".join(self.lines)):
            self.raw += (chunk := os.read(self._descriptor, 65536))
            self._stream.feed(chunk)

    def finish(self):
        with contextlib.suppress(OSError):
            self.read_until(lambda _: False)
        return self.process.wait()


@pytest.fixture
def on_terminal():
    def start(program, *arguments, stdout=None, **variables):
        ours, theirs = pty.openpty()
        stack.callback(os.close, ours)
        usual = {"TERM": "xterm", "COLUMNS": "100", "LINES": "8", "PYTHONIOENCODING": "utf-8"}
        process = subprocess.Popen(
            [sys.executable, "-c", program, *arguments],
            stdin=subprocess.PIPE,
            stdout=stdout or theirs,
            stderr=theirs,
            env=os.environ | usual | variables,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        os.close(theirs)
        return Terminal(process, ours)

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    "call",
    [
        "fetchd.load_checkpoint_sync(url)",
        "asyncio.run(fetchd.get(url))",
        "fetchd.export_sync(url, sys.argv[2])",
        "next(fetchd.watch_sync(url))",
    ],
)
def test_a_long_call_has_a_bar_that_leaves_no_trace(on_terminal, stalled, origin, tmp_path, call):
    program = f"{PRELUDE}print('before', end=' ', flush=True)\n{call}\nprint('after')"
    terminal = on_terminal(program, stalled("[red].safetensors"), tmp_path / "out.npz")
    terminal.read_until(lambda text: "of 2.0 MB" in text)
    assert terminal.lines[0] == "before"
    origin.resume()
    assert terminal.finish() == 0
    assert terminal.lines == ["before after"]


def test_calls_share_a_display_that_keeps_what_is_printed(on_terminal, stalled, origin):
    program = f"""{PRELUDE}
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor() as pool:
    pool.submit(fetchd.pull_sync, url)
    pool.submit(asyncio.run, fetchd.pull(sys.argv[2]))
    for line in sys.stdin:
        print(line, end="", flush=True)
"""
    terminal = on_terminal(program, stalled("one.safetensors"), stalled("two.safetensors"))
    for number in range(9):  # Until the screen scrolls.
        terminal.process.stdin.write(b"step %d\n" % number)
        terminal.process.stdin.flush()
        terminal.read_until(
            lambda text, step=f"step {number}\n\n": text.partition(step)[2].count("of 2.0") == 2
        )
    origin.resume()
    terminal.process.stdin.close()
    assert terminal.finish() == 0
    assert terminal.lines == [f"step {number}" for number in range(4, 9)]


def test_stdout_stays_the_programs_and_a_kill_hides_no_cursor(on_terminal, stalled):
    program = f"{PRELUDE}fetchd.pull_sync(url + '?token=secret')"
    terminal = on_terminal(program, stalled("a.safetensors"), stdout=subprocess.PIPE)
    terminal.read_until(lambda text: "of 2.0 MB" in text)
    terminal.process.kill()
    terminal.finish()
    assert terminal.process.stdout.read() == b""
    assert b"\x1b[?25l" not in terminal.raw
    assert b"secret" not in terminal.raw


def test_ctrl_c_takes_the_bar_away(on_terminal, stalled):
    program = f"{PRELUDE}try: fetchd.pull_sync(url)\nexcept KeyboardInterrupt: print('stopped')"
    terminal = on_terminal(program, stalled("a.safetensors"))
    terminal.read_until(lambda text: "of 2.0 MB" in text)
    terminal.process.send_signal(signal.SIGINT)
    assert terminal.finish() == 0
    assert terminal.lines == ["stopped"]


@pytest.mark.parametrize(
    ("keywords", "variables", "is_shown"),
    [
        ("progress=False", {}, False),
        ("on_event=lambda _: None", {}, False),
        ("", {"FETCHD_PROGRESS": "0"}, False),
        ("", {"TERM": "dumb"}, False),
        ("progress=True", {"FETCHD_PROGRESS": "0"}, True),
    ],
)
def test_it_can_be_told_not_to(on_terminal, stalled, origin, keywords, variables, is_shown):
    url = stalled("a.safetensors")
    origin.clear_faults()
    origin.slow("*", 0.3)
    terminal = on_terminal(f"{PRELUDE}fetchd.pull_sync(url, {keywords})", url, **variables)
    assert terminal.finish() == 0
    assert bool(terminal.raw) == is_shown


def test_a_pipe_gets_nothing(stalled, origin):
    url = stalled("a.safetensors")
    origin.clear_faults()
    origin.slow("*", 0.3)
    command = [sys.executable, "-c", f"{PRELUDE}fetchd.pull_sync(url)", url]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"FORCE_COLOR": "1"})
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_a_hit_shows_and_imports_nothing(on_terminal, stalled, origin):
    url = stalled("a.safetensors")
    origin.clear_faults()
    program = f"""import sys, fetchd
fetchd.load_checkpoint_sync({fetchd.pull_sync(url).id!r})
sys.exit(bool({{"rich", "IPython", "fetchd.display"}} & sys.modules.keys()))"""
    terminal = on_terminal(program)
    assert (terminal.finish(), terminal.raw) == (0, b"")
