"""The certificate authorities that are trusted, and what to say when a server has none."""

import functools
import os
import ssl
import sys
from pathlib import Path

from fetchd.errors import UsageError

_CA_VARIABLES = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")

# OpenSSL's X509_V_ERR codes.
_UNKNOWN_ISSUER = {2, 18, 19, 20, 21}
_OUT_OF_DATE = {9, 10}
_WRONG_NAME = {62, 64}
_ONLY_IF_STRICT = {78, *range(80, 95)}


def trust_context(ca_bundle: Path | None) -> ssl.SSLContext:
    """This reads files, so call it on a thread.

    Parsing the system's authorities takes longer than a round trip, and a plain call or a watch's
    check has a client of its own. So a context is kept for as long as its files are unchanged."""
    system = ssl.get_default_verify_paths()
    places = [*filter(None, (system.cafile, system.capath)), *map(str, ca_bundles(ca_bundle))]
    return _context(ca_bundle, tuple(map(_state_of, places)))


def _state_of(place: str) -> tuple[object, ...]:
    try:
        status = os.stat(place)
    except OSError:
        return (place,)
    return place, status.st_ino, status.st_size, status.st_ctime_ns


@functools.lru_cache(4)
def _context(ca_bundle: Path | None, _states: object) -> ssl.SSLContext:
    loaded = None
    if sys.platform == "darwin":  # Elsewhere OpenSSL reads the system's store by itself.
        import truststore

        context: ssl.SSLContext = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    else:
        context, loaded = ssl.create_default_context(), ssl.get_default_verify_paths().cafile
    for bundle in ca_bundles(ca_bundle):
        if str(bundle) == loaded:  # Parsing it takes 20 ms or more.
            continue
        try:
            if bundle.is_dir():
                context.load_verify_locations(capath=bundle)
            else:
                context.load_verify_locations(bundle)
        except OSError as error:
            if bundle == ca_bundle:  # Another tool's may be left over, and not be needed.
                raise UsageError(f"Cannot use the CA bundle {bundle}: {error.strerror}") from None
    return context


def ca_bundles(ca_bundle: Path | None) -> list[Path]:
    """The files and folders whose authorities are trusted beside the system's."""
    named = (ca_bundle, *map(os.environ.get, _CA_VARIABLES))
    return list(dict.fromkeys(Path(os.path.expanduser(each)) for each in named if each))


def why_untrusted(error: Exception, ca_bundle: Path | None) -> str:
    code = getattr(error, "verify_code", None)
    if code in _OUT_OF_DATE:
        advice = "Check this machine's clock, or have the certificate renewed"
    elif code in _WRONG_NAME:
        advice = "Use a host name that the certificate was issued for"
    elif code in _ONLY_IF_STRICT:
        advice = (
            "Python 3.13 and later hold certificates strictly to RFC 5280, which asks for key "
            "usage and key identifiers. Have it or its CA reissued, or run fetchd on Python 3.12"
        )
    elif code is not None and code not in _UNKNOWN_ISSUER:
        advice = "Tell whoever runs the server"
    elif bundles := ca_bundles(ca_bundle):
        names = (f"{path}{'' if os.access(path, os.R_OK) else ' (unreadable)'}" for path in bundles)
        advice = (
            f"Its CA is not among the system's, nor in {' or '.join(names)}. "
            "Add it there, with any intermediate certificate that the server leaves out"
        )
    else:
        advice = "For a private CA, set FETCHD_CA_BUNDLE"
    reason = getattr(error, "verify_message", "not trusted")
    return f"its certificate is bad ({reason.rstrip('.')}). {advice}"
