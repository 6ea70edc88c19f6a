"""A real S3 server: SeaweedFS on 127.0.0.1, with made-up keys and one bucket."""

import contextlib
import http.client
import json
import socket
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import obstore
from obstore.store import S3Store

from tests.support.bucket import ACCESS_KEY, SECRET_KEY

READER_KEY = "MADEUPREADERKEY"
PUBLIC_BUCKET = "public"
_START_SECONDS = 90


class SeaweedFS:
    def __init__(self, port):
        self.port = port
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def store(self, bucket="bucket"):
        return S3Store(
            bucket,
            endpoint=self.environment["AWS_ENDPOINT_URL"],
            access_key_id=ACCESS_KEY,
            secret_access_key=SECRET_KEY,
            client_options={"allow_http": True},
        )

    def keys(self, prefix):
        return sorted(each["path"] for each in obstore.list(self.store(), prefix).collect())

    def create_bucket(self, name):
        """obstore cannot, but it can sign the request that does."""
        url = obstore.sign(self.store(name), "PUT", "", timedelta(minutes=1))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("PUT", url.removeprefix(self.environment["AWS_ENDPOINT_URL"]))
            return connection.getresponse().status in (200, 409)


@contextlib.contextmanager
def running_seaweedfs(folder):
    """`weed` must be on PATH."""
    (folder / "s3.json").write_text(json.dumps({"identities": _identities()}))
    names = [
        f"{part}.port{end}" for part in ("s3", "master", "volume", "filer") for end in ("", ".grpc")
    ]
    ports = dict(zip(names, _spare_ports(len(names)), strict=True))
    command = [
        *("weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"),
        *("-master.peers=none", "-master.telemetry=false", "-master.volumeSizeLimitMB=1024"),
        *("-volume.max=100", "-volume.minFreeSpace=0"),
        *("-s3", f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            server = SeaweedFS(ports["s3.port"])
            _wait_for_buckets(server, process, folder / "log")
            yield server
        finally:
            process.kill()
            for port in ports.values():  # It makes these wherever its own folder is.
                for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    path.unlink()


def _identities():
    def identity(key, actions):
        credentials = [{"accessKey": key, "secretKey": SECRET_KEY}]
        return {"name": key, "credentials": credentials, "actions": actions}

    return [
        identity(ACCESS_KEY, ["Admin"]),
        identity(READER_KEY, ["Read", "List"]),
        {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}"]},
    ]


def _spare_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def _wait_for_buckets(server, process, log):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if server.create_bucket("bucket") and server.create_bucket(PUBLIC_BUCKET):
                for key in ("first", "second"):  # A new server holds up all writes but its first.
                    obstore.put(server.store(), key, b"ready")
                return
        time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
