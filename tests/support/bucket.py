"""A mock object store on the test origin, so every fault of that origin applies to it too.

    bucket = MockBucket(make_origin(), monkeypatch)    # Points the AWS_* variables at it.
    bucket.add("models/a.npz", data)                   # Gives s3://bucket/models/a.npz.
    bucket.server.fail("*", 503)

It sees which key signed a request, and does not check the signature: SeaweedFS does that.
"""

import re
import threading
import time
from urllib.parse import parse_qs

from tests.support.origin import Reply
from tests.support.origin_replies import File

ACCESS_KEY, SECRET_KEY = "MADEUPACCESSKEY", "made-up-secret-key"


def signer_of(request):
    """The access key, or the Google account, that a request was signed with."""
    query = parse_qs(request.query)
    stated = query.get("X-Amz-Credential") or query.get("X-Goog-Credential")
    header = re.search(r"Credential=(\S+)", request.headers["Authorization"] or "")
    credential = stated[0] if stated else header[1] if header else ""
    return credential.partition("/")[0] or None


def error(status, code, headers=None):
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return Reply(status, headers or {}, body.encode())


class MockBucket:
    def __init__(self, server, monkeypatch):
        self.server = server
        self.keys = set()
        self.signers = {ACCESS_KEY}
        self.is_public = self.is_read_only = self.is_blind = False
        self._parts = {}
        self._lock = threading.Lock()
        server.hook("bucket/*", self._answer)
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url())
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)

    def add(self, key, data, **keywords):
        self.keys.add(key)
        self.server.add(f"bucket/{key}", data, **keywords)
        return f"s3://bucket/{key}"

    def add_all(self, folder, files):
        for name, data in files.items():
            self.add(f"{folder}/{name}", data)
        return f"s3://bucket/{folder}/"

    def remove(self, key):
        if key in self.keys:
            self.keys.remove(key)
            self.server.remove(f"bucket/{key}")

    def __getitem__(self, key):
        return self.server[f"bucket/{key}"]

    def named(self, part):
        return sorted(key for key in self.keys.copy() if part in key)

    def _answer(self, request):
        key, is_read = request.path.removeprefix("bucket/"), request.method in ("GET", "HEAD")
        signer = signer_of(request)
        is_open = not signer and self.is_public and is_read and key in self.keys
        if not (is_open or signer in self.signers):
            return error(403, "AccessDenied")
        if is_read:
            return None
        if self.is_read_only:
            return error(403, "AccessDenied")
        with self._lock:
            return self._write(request, key, parse_qs(request.query, keep_blank_values=True))

    def _write(self, request, key, query):
        if "uploads" in query:
            return Reply(200, {}, b"<Result><UploadId>1</UploadId></Result>")
        if "partNumber" in query:
            self._parts.setdefault(key, {})[int(query["partNumber"][0])] = request.body
            return Reply(200, {"ETag": '"part"'})
        if request.method == "DELETE":
            self._parts.pop(key, None)
            self.remove(key)
            return Reply(204)
        if "uploadId" in query:
            parts = sorted(self._parts.pop(key).items())
            self.add(key, b"".join(part for _, part in parts), modified=time.time())
            return Reply(200, {}, f"<Result><ETag>{self._etag(key)}</ETag></Result>".encode())
        if not (self.is_blind or self._condition_holds(request.headers, key)):
            return error(412, "PreconditionFailed")
        self.add(key, request.body, modified=time.time())
        return Reply(200, {"ETag": self._etag(key)})

    def _condition_holds(self, headers, key):
        if headers["If-None-Match"]:
            return key not in self.keys
        return headers["If-Match"] in (None, self._etag(key))

    def _etag(self, key):
        return f'"{File(self[key], 0, {}).tag}"' if key in self.keys else '""'
