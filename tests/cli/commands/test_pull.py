"""`fetchd pull`, as a shell and a person see it."""

import contextlib
import hashlib
import json
import os
import pty
import signal
from pathlib import Path

import pytest

from fetchd.cli.progress import Display
from fetchd.events import Progress
from tests.support.checkpoints import (
    assert_same_tensors,
    deeplearn_files,
    random_tensors,
    read_npz,
    safetensors_bytes,
)


def test_stdout_is_the_path_and_stderr_says_what_happened(run_cli, url, tensors):
    first, again = run_cli("pull", url), run_cli("pull", url)
    assert_same_tensors(read_npz(first.stdout.removesuffix("\n")), tensors)
    assert again.stdout == first.stdout
    assert "downloaded" in first.stderr
    assert "up to date" in again.stderr
    assert run_cli("pull", "-q", url).stderr == ""


def test_sources_are_pulled_together_and_printed_in_order(start_cli, origin, url, tensors):
    others = random_tensors(seed=1)
    other_url = origin.add("other.safetensors", safetensors_bytes(others))
    origin.hang("ckpt/*")
    process = start_cli("pull", url, other_url)
    assert other_url in next(line for line in process.stderr if "downloaded" in line)
    origin.resume()
    first, second = process.communicate()[0].splitlines()
    assert_same_tensors(read_npz(first), tensors)
    assert_same_tensors(read_npz(second), others)


def test_one_failing_source_does_not_stop_the_others(run_cli, origin, url, tensors):
    result = run_cli("pull", origin.url("absent.npz"), url)
    assert result.returncode == 3
    assert_same_tensors(read_npz(result.stdout.strip()), tensors)


@pytest.mark.parametrize(
    ("status", "body", "code", "exit_code"),
    [
        (404, b"", "not-found", 3),
        (403, b"", "auth", 4),
        (503, b"", "network", 5),
        (200, b"short", "integrity", 6),
        (200, b"<!DOCTYPE html><html>Sign in</html>", "format", 7),
    ],
)
def test_each_kind_of_failure_has_its_exit_code(
    run_cli, origin, url, status, body, code, exit_code
):
    origin.fail("ckpt/dense_kernel", status, body=body)
    result = run_cli("pull", url, "--json", env={"FETCHD_RETRIES": 0})
    error = json.loads(result.stderr)
    assert (result.returncode, result.stdout) == (exit_code, "")
    assert (error["code"], error["variable"]) == (code, "dense/kernel")


def test_an_unwritable_cache_is_exit_code_8(run_cli, url, tmp_path):
    (tmp_path / "file").touch()
    assert run_cli("pull", url, "--cache-dir", tmp_path / "file/cache").returncode == 8


def test_offline_opens_no_connection(run_cli, ok, origin, url):
    assert run_cli("pull", "--offline", url).returncode == 9
    assert origin.connections == 0
    checkpoint = json.loads(ok("pull", url, "--json"))
    origin.reset_log()
    assert ok("pull", url, "--offline") == checkpoint["path"]
    assert ok("pull", url, env={"FETCHD_OFFLINE": "yes"}) == checkpoint["path"]
    assert ok("pull", checkpoint["id"], "--pin") == checkpoint["path"]
    assert origin.connections == 0
    assert json.loads(ok("ls", "--json"))[0]["pinned"]
    ok("pull", url, "--refresh", env={"FETCHD_OFFLINE": "yes"})
    assert origin.connections > 0


def test_a_dead_origin_gives_the_last_copy_with_a_warning(run_cli, ok, origin, url):
    ok("pull", url)
    origin.stop()
    result = run_cli("pull", url, "--json")
    assert json.loads(result.stdout)["stale"]
    assert json.loads(result.stderr)["level"] == "warning"
    assert run_cli("pull", url, "--refresh", env={"FETCHD_RETRIES": 0}).returncode == 5


def test_flags_reach_the_pull(ok, origin, tensors):
    data = safetensors_bytes(tensors)
    url = origin.add_all("m", {"model.safetensors": data, "vocab.txt": b"a b"})
    origin.required_headers = {"X-Key": "a:b"}
    flags = [
        "--include",
        "dense/*",
        "--exclude",
        "*bias",
        "--with",
        "vocab.txt",
        "--format",
        "ANN1",
    ]
    flags += ["--sha256", hashlib.sha256(data).hexdigest().upper(), "--header", " x-key : a:b "]
    checkpoint = json.loads(ok("pull", url, "--json", *flags))
    assert list(checkpoint["tensors"]) == ["dense/kernel"]
    assert checkpoint["path"].endswith(".ann1")
    assert Path(checkpoint["files"]["vocab.txt"]).read_bytes() == b"a b"


def test_https_trusts_the_roots_that_the_environment_names(run_cli, ok, make_origin, ca_bundle):
    url = make_origin(tls=True).add_all("ckpt", deeplearn_files(random_tensors()))
    assert run_cli("pull", url).returncode == 5
    ok("pull", url, env={"SSL_CERT_FILE": ca_bundle})


def test_connections_can_be_limited(ok, origin, url):
    origin.delay = 0.02
    ok("pull", url, "--connections", "1")
    assert origin.peak_concurrency == 1


def test_a_dry_run_fetches_no_weights(ok, origin, url, tensors):
    preview = json.loads(ok("pull", url, "--dry-run", "--json"))
    assert preview["download_bytes"] == sum(array.nbytes for array in tensors.values())
    assert "4 tensors" in ok("pull", url, "--dry-run")
    assert origin.bytes_sent("ckpt/dense*") == 0
    assert ok("ls", "-q") == ""


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_pull_keeps_its_work(start_cli, ok, origin, number, exit_code):
    tensors = random_tensors({"first": (2**20,), "second": (2**10,)})
    url = origin.add_all("ckpt", deeplearn_files(tensors))
    origin.hang("ckpt/second")
    process = start_cli("pull", url)
    assert "4.2 MB of 4.2 MB" in process.stderr.readline()
    process.send_signal(number)
    stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (exit_code, "")
    assert "Traceback" not in stderr
    origin.resume()
    origin.reset_log()
    assert_same_tensors(read_npz(ok("pull", url)), tensors)
    assert origin.bytes_sent("ckpt/first") < tensors["first"].nbytes / 2


def test_a_line_of_progress_says_why_nothing_moves(start_cli, origin, url):
    origin.fail("*", 429, headers={"Retry-After": "200"})
    line = start_cli("pull", url).stderr.readline
    assert any("(retrying: " in line() for _ in range(4))


def test_a_terminal_gets_a_bar_in_which_markup_is_text(start_cli, origin, tensors):
    origin.add_all("[red]", deeplearn_files(tensors))
    origin.hang("*/dense_bias")
    screen, terminal = pty.openpty()
    variables = {"TERM": "xterm", "COLUMNS": 120, "PYTHONIOENCODING": "utf-8"}
    process = start_cli("pull", f"{origin.url()}[red]/", stderr=terminal, env=variables)
    os.close(terminal)
    shown = b""
    while "━".encode() not in shown:
        shown += os.read(screen, 4096)
    origin.resume()
    with contextlib.suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert process.wait() == 0
    assert b"[red]" in shown.partition("━".encode())[0]
    assert b"\x1b[?25l" not in shown, "A kill would leave the cursor hidden."


def test_progress_claims_no_count_before_there_is_a_plan():
    meter = Display(invocation=None).tracker("https://a.example/model.json")
    assert meter.amount() == "preparing"
    meter(Progress("https://a.example/model.json", 0, 2000))
    assert meter.amount() == "0 B of 2.0 kB"
