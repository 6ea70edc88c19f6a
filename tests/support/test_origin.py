"""The test origin judges everything else, so a plain HTTP client judges it."""

import gzip
import http.client
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

DATA = bytes(range(256)) * 1000


def get(origin, path="f", timeout=10, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", origin.port, timeout=timeout)
    connection.request(
        "GET", f"/{path}", headers={k.replace("_", "-"): v for k, v in headers.items()}
    )
    return connection.getresponse()


@pytest.fixture(autouse=True)
def _file(origin):
    origin.add("f", DATA)


def test_ranges_and_validators(origin):
    etag = get(origin).headers["ETag"]
    assert get(origin, Range="bytes=5-9", If_Range=etag).read() == DATA[5:10]
    assert get(origin, Range="bytes=-3").read() == DATA[-3:]
    assert get(origin, Range=f"bytes={len(DATA)}-").status == 416
    assert get(origin, If_None_Match=etag).status == 304
    origin.add("f", b"retrained")
    assert get(origin, Range="bytes=5-9", If_Range=etag).read() == b"retrained"


@pytest.mark.parametrize("habit", [{"chunked": True}, {"content_length": False}])
def test_bodies_without_a_length(make_origin, habit):
    origin = make_origin(gzip=True, **habit)
    origin.add("f", DATA)
    response = get(origin)
    assert response.headers["Content-Length"] is None
    assert gzip.decompress(response.read()) == DATA


def test_faults_are_counted_and_logged(origin):
    origin.cut("f", after=10, times=1)
    assert get(origin, Range="bytes=0-3").read() == DATA[:4]
    with pytest.raises(http.client.IncompleteRead):
        get(origin).read()
    assert get(origin).read() == DATA
    assert [request.sent for request in origin.requests("f")] == [4, 10, len(DATA)]


def test_a_stalled_reply_goes_on_when_resumed(origin):
    origin.stall("f", at=100)
    response = get(origin)
    assert response.read(100) == DATA[:100]
    assert origin.bytes_sent() == 100
    origin.resume()
    assert response.read() == DATA[100:]


def test_hanging_refusing_and_coming_back(origin):
    origin.hang(times=1)
    with pytest.raises(TimeoutError):
        get(origin, timeout=0.1)
    origin.stop()
    with pytest.raises(ConnectionRefusedError):
        get(origin)
    origin.start()
    assert get(origin).read() == DATA


def test_connections_share_the_total_rate(origin):
    origin.total_rate = 10 * len(DATA)
    started = time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: get(origin).read(), range(4))) == {DATA}
    assert time.monotonic() - started >= 0.39
    assert origin.peak_concurrency > 1


def test_tls_and_keep_alive(make_origin, ca_bundle):
    origin = make_origin(tls=True)
    origin.add("f", DATA)
    context = ssl.create_default_context(cafile=ca_bundle)
    connection = http.client.HTTPSConnection("127.0.0.1", origin.port, context=context)
    for _ in range(2):
        connection.request("GET", "/f")
        assert connection.getresponse().read() == DATA
    assert origin.connections == 1
