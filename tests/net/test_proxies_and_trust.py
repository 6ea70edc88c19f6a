"""Proxy variables and private CAs are honoured, and netrc is not."""

import asyncio
import ssl
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest
import trustme

from fetchd import AuthError, NetworkError, UsageError
from tests.support.origin import certificate_authority
from tests.support.pulls import SECRET, Served
from tests.support.tunnel import tunnel_to

pytestmark = [pytest.mark.usefixtures("quick_retries"), pytest.mark.own_scheme]


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
async def test_requests_go_through_the_proxy(origin, make_origin, monkeypatch, variable):
    proxy = make_origin()
    monkeypatch.setenv(variable, f"user:{SECRET}@127.0.0.1:{proxy.port}")
    await Served(proxy).arrives(origin.url("ckpt/"))
    assert not origin.log
    assert all(request.target.startswith(origin.url()) for request in proxy.log)
    assert all(request.headers["Proxy-Authorization"] for request in proxy.log)


@pytest.mark.parametrize(
    "hosts", ["*", "example.invalid, 127.0.0.1", "127.0.0.1:{}", "127.0.0.0/8"]
)
async def test_no_proxy_names_the_exceptions(origin, make_origin, monkeypatch, hosts):
    proxy = make_origin()
    monkeypatch.setenv("HTTP_PROXY", proxy.url())
    monkeypatch.setenv("NO_PROXY", hosts.format(origin.port))
    await Served(origin).arrives()
    assert not proxy.log


async def test_a_proxy_that_is_down_is_named_without_its_password(origin, make_origin, monkeypatch):
    proxy = make_origin()
    proxy.stop()
    monkeypatch.setenv("HTTP_PROXY", f"http://user:{SECRET}@127.0.0.1:{proxy.port}")
    message = str(await Served(origin).fails(NetworkError))
    assert f"proxy 127.0.0.1:{proxy.port}" in message
    assert SECRET not in message


async def test_a_socks_proxy_is_refused(origin, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{origin.port}")
    await Served(origin).fails(UsageError)


async def test_https_goes_through_a_tunnel_that_sees_no_secret(make_origin, ca_bundle, monkeypatch):
    origin = make_origin(tls=True)
    monkeypatch.setenv("FETCHD_CA_BUNDLE", str(ca_bundle))
    with tunnel_to(origin) as (url, heads):
        monkeypatch.setenv("HTTPS_PROXY", url)
        await Served(origin).arrives(headers={"Authorization": SECRET})
    assert heads
    assert not any(SECRET.encode() in head for head in heads)


async def test_a_proxy_that_wants_a_password_is_asked_once(origin, make_origin, monkeypatch):
    origin.fail("*", 407)
    monkeypatch.setenv("HTTPS_PROXY", origin.url())
    error = await Served(make_origin(tls=True)).fails(AuthError)
    assert (error.__cause__, error.__context__) == (None, None)  # aiohttp's holds the request.
    assert len(origin.log) == 1


@pytest.mark.parametrize(
    "variable",
    ["FETCHD_CA_BUNDLE", "SSL_CERT_FILE", "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"],
)
async def test_a_private_ca_must_be_named(make_origin, ca_bundle, monkeypatch, variable):
    origin = make_origin(tls=True)
    served = Served(origin)
    assert "FETCHD_CA_BUNDLE" in str(await served.fails(NetworkError))
    assert origin.connections == 1
    monkeypatch.setenv(variable, str(ca_bundle))
    await served.arrives()


async def test_a_ca_bundle_without_certificates_is_named(make_origin, monkeypatch):
    monkeypatch.setenv("FETCHD_CA_BUNDLE", __file__)
    assert __file__ in str(await Served(make_origin(tls=True)).fails(UsageError))


async def test_another_tools_missing_bundle_is_named_only_if_it_matters(
    make_origin, ca_bundle, monkeypatch
):
    monkeypatch.setenv("AWS_CA_BUNDLE", "/absent.pem")
    served = Served(make_origin(tls=True))
    message = str(await served.fails(NetworkError))
    assert "/absent.pem (unreadable)" in message
    assert "FETCHD_CA_BUNDLE" not in message
    monkeypatch.setenv("CURL_CA_BUNDLE", str(ca_bundle))
    await served.arrives()


async def refusal_of(certificate, make_origin, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(context)
    monkeypatch.setattr("tests.support.origin._tls", lambda: context)
    return str(await Served(make_origin(tls=True)).fails(NetworkError))


@pytest.mark.parametrize(
    ("name", "until", "advice"),
    [("other.invalid", 2999, "host name"), ("127.0.0.1", 2001, "renewed")],
)
async def test_a_trusted_cas_bad_certificate_is_not_blamed_on_the_ca(
    make_origin, ca_bundle, monkeypatch, name, until, advice
):
    monkeypatch.setenv("FETCHD_CA_BUNDLE", str(ca_bundle))
    leaf = certificate_authority().issue_cert(name, not_after=datetime(until, 1, 1, tzinfo=UTC))
    assert advice in await refusal_of(leaf, make_origin, monkeypatch)


async def test_a_ca_without_key_usage_is_named_as_the_cause(make_origin, tmp_path, monkeypatch):
    pem, key, usual = tmp_path / "ca.pem", tmp_path / "ca.key", ssl.create_default_context
    command = "openssl req -x509 -nodes -subj /CN=plain -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    await asyncio.to_thread(
        subprocess.check_output, [*command.split(), "-out", pem, "-keyout", key]
    )

    def as_in_python_3_13():
        context = usual()
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    monkeypatch.setenv("FETCHD_CA_BUNDLE", str(pem))
    leaf = trustme.CA.from_pem(pem.read_bytes(), key.read_bytes()).issue_cert("127.0.0.1")
    message = await refusal_of(leaf, make_origin, monkeypatch)
    assert "does not include key usage" in message
    assert "Python 3.13" in message


async def test_netrc_is_not_sent(origin):
    (Path.home() / ".netrc").write_text(f"default login user password {SECRET}\n")
    await Served(origin).arrives()
    assert not any(request.headers["Authorization"] for request in origin.log)


async def test_a_ca_that_is_taken_out_of_its_bundle_is_trusted_no_more(
    make_origin, tmp_path, monkeypatch
):
    monkeypatch.setenv("FETCHD_CA_BUNDLE", str(bundle := tmp_path / "authorities.pem"))
    certificate_authority().cert_pem.write_to_path(bundle)
    await Served(make_origin(tls=True)).arrives()
    trustme.CA().cert_pem.write_to_path(bundle)
    monkeypatch.setenv("FETCHD_CACHE_DIR", str(tmp_path / "empty"))
    assert "certificate is bad" in str(await Served(make_origin(tls=True)).fails(NetworkError))
