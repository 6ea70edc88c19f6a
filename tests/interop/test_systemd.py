"""The units and the daemon, under systemd's own tools. None of them needs a running systemd."""

import re
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tests.support.daemon import DaemonProcess

pytestmark = pytest.mark.interop

UNITS = Path(__file__).parents[2] / "systemd"


def analyze(*arguments):
    done = subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("kind", ["system", "user"])
def test_the_units_verify(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    units = [UNITS / kind / name for name in ("fetchd.service", "fetchd.socket")]
    assert "fetchd" not in analyze(f"--{kind}", "verify", *units)  # Unknown keys only warn.


def test_the_system_unit_is_hardened():
    report = analyze("security", "--offline=true", UNITS / "system/fetchd.service")
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) < 2.0


def test_socket_activation_readiness_and_the_watchdog(tmp_path, run_cli):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    with (
        DaemonProcess(tmp_path / "served") as daemon,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
    ):
        manager.bind(str(daemon.folder / "notify"))
        manager.settimeout(30)

        def wait_for(message):
            while not manager.recv(4096).startswith(message):
                pass

        activated = daemon.folder / "activated"
        passed = ["HOME", f"NOTIFY_SOCKET={manager.getsockname()}", "WATCHDOG_USEC=1000000"]
        options = [f"--listen={activated}", f"--listen={address}"]
        daemon.launch(["systemd-socket-activate", *options, *(f"--setenv={v}" for v in passed)])
        daemon.wait_for_log(f"Listening on {address}")

        assert run_cli("ps", "--socket", activated).returncode == 0
        wait_for(b"READY=1")
        wait_for(b"WATCHDOG=1")
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"http://{address}/v1/pulls")
        assert not daemon.socket.exists()

        daemon.process.send_signal(signal.SIGHUP)
        wait_for(b"RELOADING=1")
        wait_for(b"READY=1")
        daemon.process.terminate()
        wait_for(b"STOPPING=1")
        assert daemon.process.wait() == 0
        assert activated.is_socket()  # It is systemd's, and waits for the next caller.
