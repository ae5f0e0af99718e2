"""A real web server, with and without TLS."""

import os
import shutil
import socket
import subprocess
import time

from cli.remote.hub_test import SOURCE, TINY, TOKEN, HubTest, one_file
from support.folders import write_files
from support.program import PATIENCE, ROOT

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin:{ROOT}/build/nginx/usr/sbin")
NAME = "model.safetensors"
CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
  access_log off;
  client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
  uwsgi_temp_path temp; scgi_temp_path temp;
  server {{
    listen 127.0.0.1:{http};
    listen 127.0.0.1:{https} ssl;
    ssl_certificate trusted/server.pem;
    ssl_certificate_key key.pem;
    root files;
    gzip on;
    gzip_types *;
    keepalive_requests 3;
    location /whole/ {{ alias files/; max_ranges 0; }}
    location /up/ {{ return 302 https://127.0.0.1:{https}/{name}; }}
    location /down/ {{ return 302 http://127.0.0.1:{http}/{name}; }}
    location /hub/ {{ proxy_pass {hub}/; proxy_buffering off; }}
  }}
}}
"""


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


class Nginx(HubTest):
    def setUp(self):
        super().setUp()
        if not NGINX or not shutil.which("openssl"):
            self.skipTest("needs nginx and openssl, which tools/test provides where there is apt")
        self.use_hub(mirror=True)
        place = self.folder({f"files/{NAME}": one_file(), "trusted/none": ""})
        self.files, self.certificates = place / "files", place / "trusted"
        for command in (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tests "
            "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out trusted/server.pem",
            "rehash trusted",
        ):
            subprocess.run(
                ["openssl", *command.split()], cwd=place, check=True, capture_output=True
            )
        self.trusting = {"SSL_CERT_FILE": str(self.certificates / "server.pem")}

        http, https = free_ports(2)
        self.http, self.https = f"http://127.0.0.1:{http}", f"https://127.0.0.1:{https}"
        config = CONFIG.format(http=http, https=https, name=NAME, hub=self.hub.endpoint)
        write_files(place, {"nginx.conf": config})
        command = [NGINX, "-p", place, "-c", "nginx.conf", "-e", "error.log"]
        server = self.closing.enter_context(subprocess.Popen(command))
        self.closing.callback(server.terminate)
        deadline = time.monotonic() + PATIENCE
        while not (place / "nginx.pid").exists():  # It is written once the ports are open.
            self.assertTrue(server.poll() is None and time.monotonic() < deadline)
            time.sleep(0.01)

    def test_a_file(self):
        for url in (self.http, self.https, f"{self.http}/up", f"{self.http}/whole"):
            with self.subTest(url):
                self.assert_converts_as(f"{url}/{NAME}", self.files, env=self.trusting)
        self.assert_fails(f"{self.http}/none.safetensors", "not-found", "404")

    def test_a_large_file(self):
        write_files(self.files, {NAME: one_file(20 << 20)})
        self.assert_converts_as(f"{self.https}/{NAME}", self.files, env=self.trusting)
        self.assert_fails(f"{self.http}/whole/{NAME}", "network-error", "ignores Range")

    def test_a_hub_behind_it(self):
        env = self.trusting | {"HF_ENDPOINT": f"{self.https}/hub", "HF_TOKEN": TOKEN}
        self.assert_converts_as(SOURCE, TINY, env=env)
        self.assertEqual(
            {r.headers["authorization"] for r in self.hub.requests}, {f"Bearer {TOKEN}"}
        )

    def test_certificates(self):
        url, unset = f"{self.https}/{NAME}", {"SSL_CERT_FILE": "", "SSL_CERT_DIR": ""}
        self.assert_fails(url, "network-error", "127.0.0.1", "certificate", env=unset)
        self.convert(url, env=unset | {"SSL_CERT_DIR": str(self.certificates)})

    def test_no_way_down_from_https(self):
        self.assert_fails(
            f"{self.https}/down/{NAME}", "network-error", "redirect", env=self.trusting
        )
        self.hub.page_size = 1  # Its links lead past nginx, to plain HTTP.
        env = self.trusting | {"HF_ENDPOINT": f"{self.https}/hub"}
        self.assert_fails(SOURCE, "network-error", "redirect", env=env)
