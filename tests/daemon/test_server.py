"""The daemon as a process, through the verbs that talk to it."""

import json
import os
import pty
import signal
import socket
import subprocess
import urllib.request

import pytest

from fetchd.daemon import paths
from tests.support.checkpoints import (
    assert_same_tensors,
    deeplearn_files,
    random_tensors,
    read_npz,
    safetensors_bytes,
)
from tests.support.daemon import TOKEN, DaemonProcess


@pytest.fixture
def served(tmp_path, monkeypatch):
    with DaemonProcess(tmp_path / "served") as daemon:
        monkeypatch.setenv("FETCHD_SOCKET", str(daemon.socket))
        yield daemon


def test_detach_ps_and_url(served, run_cli, origin, source, tensors):
    served.start()
    origin.hang("ckpt/z_big")
    job = run_cli("pull", "--detach", source).stdout.strip()
    assert run_cli("ps").stdout.splitlines()[1].split()[:3] == [job, "running", source]
    (pull,) = json.loads(run_cli("ps", "--json", "--cancel", job).stdout)["pulls"]
    assert pull["state"] == "cancelled"
    origin.resume()
    link = run_cli("url", source, "--expires", "1h").stdout.strip()
    with urllib.request.urlopen(link + "tensors/step") as response:
        assert response.read() == tensors["step"].tobytes()
    with urllib.request.urlopen(run_cli("url", "--status").stdout.strip()) as page:
        assert page.headers.get_content_type() == "text/html"
    assert not any(secret in served.log for secret in (TOKEN, "key=", link.split("/")[-2]))


def test_detach_waits_for_a_daemon_that_is_starting(served, start_cli, source):
    with socket.create_server(str(served.socket), family=socket.AF_UNIX) as too_early:
        detaching = start_cli("pull", "--detach", source)
        too_early.accept()[0].close()
    served.socket.unlink()
    served.start()
    detaching.communicate()
    assert detaching.returncode == 0


def test_without_a_daemon_the_verbs_say_so(served, run_cli):
    result = run_cli("ps")
    assert result.returncode == 5
    assert f"No daemon answers at {served.socket}" in result.stderr


def test_the_socket_flag_outranks_the_environment(served, run_cli, tmp_path):
    result = run_cli("ps", "--socket", served.socket, env={"FETCHD_DAEMON": tmp_path / "other"})
    assert f"No daemon answers at {served.socket}" in result.stderr


def test_a_link_that_would_last_too_long_is_refused_before_any_pull(served, run_cli, source):
    result = run_cli("url", source, "--expires", "31d")
    assert (result.returncode, "at most 30d" in result.stderr) == (2, True)


def test_a_terminal_is_shown_the_status_link(served):
    ours, theirs = pty.openpty()
    with subprocess.Popen(served.command, stderr=theirs) as process, open(ours) as terminal:
        os.close(theirs)
        try:
            link = next(line for line in terminal if "status page" in line).split()[-1]
            with urllib.request.urlopen(link) as page:
                assert b"Checkpoints" in page.read()
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()
    assert process.returncode == 0


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_unfinished_pulls_go_on_after_a_restart_unless_they_hold_secrets(
    served, run_cli, origin, source, tensors, ending
):
    private = origin.add_all("private", deeplearn_files(tensors))
    served.start()
    origin.hang("*/z_big")
    run_cli("pull", "--detach", source, f"{private}manifest.json?token=made-up-secret")
    run_cli("pull", "--detach", private, "--header", "X-Key: made-up-secret")

    def have_all_begun():
        pulls = json.loads(run_cli("ps", "--json").stdout)["pulls"]
        return all(pull["completed_bytes"] >= tensors["dense/bias"].nbytes for pull in pulls)

    origin.wait_until(have_all_begun)
    served.process.send_signal(ending)
    assert served.process.wait() == (0 if ending == signal.SIGTERM else -ending)
    kept = [*paths.state_folder().rglob("*"), *served.cache_dir.rglob("*")]
    assert not any(b"made-up-secret" in path.read_bytes() for path in kept if path.is_file())

    origin.resume()
    origin.reset_log()
    checkpoint = served.start().wait_for_log(r"downloaded .* id (\w+)")[1]
    assert_same_tensors(read_npz(next(served.cache_dir.rglob(f"{checkpoint}/*.npz"))), tensors)
    assert origin.requests("private/*") == []
    assert list(paths.state_folder().rglob("*.json")) == []
    if ending == signal.SIGTERM:
        run_cli(
            "pull", private, "-H", "X-Key: made-up-secret", env={"FETCHD_DAEMON": served.socket}
        )
        assert origin.bytes_sent("*/z_big") == 2 * tensors["z/big"].nbytes
        assert origin.bytes_sent("*/dense_bias") == 0


def test_sigterm_lets_a_download_finish(served, run_cli, origin):
    tensors = random_tensors({"w": (8_000_000,)})
    served.start()
    link = run_cli("url", origin.add("m.safetensors", safetensors_bytes(tensors))).stdout.strip()
    with urllib.request.urlopen(link + "tensors/w") as response:
        served.process.terminate()
        served.wait_for_log("Stopping")
        assert response.read() == tensors["w"].tobytes()
    assert served.process.wait() == 0
    assert not served.socket.exists()


def test_sighup_takes_good_settings_and_keeps_the_old_for_bad(served, run_cli, origin, source):
    served.start()
    watches = "".join(f'[[watch]]\nurl = "{url}"\n' for url in (source, source + "absent.npz"))
    served.config.write_text(f'allowed_prefixes = ["{source}"]\n{watches}')
    served.process.send_signal(signal.SIGHUP)
    served.wait_for_log("downloaded")
    served.wait_for_log("not-found")
    for bad, said in (("watch = [", "TOML"), ('allowed_prefixes = ["x"]', "allowed_prefixes")):
        served.config.write_text(bad)
        served.process.send_signal(signal.SIGHUP)
        served.wait_for_log(f"Keeping the old settings.*{said}")
    assert [line.split()[1] for line in run_cli("ps").stdout.splitlines()[-2:]] == [
        "fresh",
        "failing",
    ]
    assert "allowed_prefixes" in run_cli("pull", "--detach", origin.url("other")).stderr
