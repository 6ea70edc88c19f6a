"""An origin for benchmarks: one nginx worker on loopback, with a near link and a far one."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import trustme

FAR_DELAY_SECONDS = 0.04
FAR_BYTES_PER_SECOND = 25_000_000
_ECHO_MODULE = "/usr/lib/nginx/modules/ngx_http_echo_module.so"

# nginx pauses only between two writes. Short ones hold small ranges to the far link's rate too.
_CONFIG = """
load_module {module};
daemon off; master_process off; pid {folder}/nginx.pid;
events {{ worker_connections 4096; }}
http {{
    log_format sizes '$status $body_bytes_sent';
    access_log {folder}/access.log sizes buffer=256k flush=100ms;
    log_not_found off; sendfile on; tcp_nopush on; keepalive_requests 100000000;
    client_body_temp_path {folder}/t; proxy_temp_path {folder}/t; fastcgi_temp_path {folder}/t;
    uwsgi_temp_path {folder}/t; scgi_temp_path {folder}/t;
    ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.pem;
    ssl_protocols TLSv1.3;
    server {{
        listen 127.0.0.1:{port} backlog=1024;
        listen 127.0.0.1:{tls_port} ssl backlog=1024;
        location /near/ {{ alias {www}/; }}
        location ~ ^/far/(.*) {{ echo_sleep {delay}; echo_exec /capped/$1; }}
        location /capped/ {{ internal; alias {www}/; limit_rate {rate}; sendfile_max_chunk 256k; }}
        {locations}
    }}
}}
"""


def spare_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def wait_for_port(process, port):
    while process.poll() is None:
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    sys.exit(f"{process.args[0]} did not start.")


class Nginx:
    def __init__(self, folder):
        self.www = folder / "www"
        self.www.mkdir(exist_ok=True)
        self.ca = folder / "ca.pem"
        self.port, self._tls_port = spare_port(), spare_port()
        self._folder = folder
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")

    def url(self, link, path, *, tls=False):
        site = f"https://127.0.0.1:{self._tls_port}" if tls else f"http://127.0.0.1:{self.port}"
        return f"{site}/{link}/{path}"

    @contextlib.contextmanager
    def serving(self, locations=""):
        """Serve what is in `www`, dated an hour ago: files that are brand new never revalidate."""
        for path in self.www.rglob("*"):
            os.utime(path, (time.time() - 3600,) * 2)
        config = self._folder / "nginx.conf"
        config.write_text(
            _CONFIG.format(
                module=os.environ.get("NGINX_ECHO_MODULE", _ECHO_MODULE),
                folder=self._folder,
                www=self.www,
                port=self.port,
                tls_port=self._tls_port,
                delay=FAR_DELAY_SECONDS,
                rate=FAR_BYTES_PER_SECOND,
                locations=locations,
            )
        )
        with subprocess.Popen(["nginx", "-e", "stderr", "-c", config]) as process:
            try:
                wait_for_port(process, self.port)
                yield self
            finally:
                process.terminate()

    def body_bytes_during(self, work):
        log = self._folder / "access.log"
        time.sleep(0.3)
        log.write_text("")
        work()
        time.sleep(0.3)
        return sum(int(line.split()[1]) for line in log.read_text().splitlines())
