"""A real S3 server on loopback: rclone's."""

import http.client
import os
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from tests.programs import program


@contextmanager
def s3_server(folder):
    """Points this process and its children at it, and yields a bucket's URL."""
    (folder / "root" / "bucket").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    options = ["--addr", "{}:{}".format(*address), "--auth-key", "test,password", "--config", os.devnull]
    with subprocess.Popen([program("rclone"), "serve", "s3", folder / "root", *options]) as server:
        try:
            while not _answers(address):
                assert server.poll() is None
                time.sleep(0.1)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*address))
                patch.setenv("AWS_ACCESS_KEY_ID", "test")
                patch.setenv("AWS_SECRET_ACCESS_KEY", "password")
                patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
                yield "s3://bucket"
        finally:
            server.kill()


@contextmanager
def prefix_policy(url):
    """Puts a proxy before the server that allows only the objects below `url`. Yields what it has denied.

    As on AWS, where a caller may not list the whole bucket, reading a missing object is denied too.
    """
    server, denied = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc, []
    bucket, prefix = f"{url.removeprefix('s3://')}/".split("/", 1)

    class Proxy(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def is_allowed(self):
            target = urlsplit(self.path)
            query = parse_qs(target.query, keep_blank_values=True)
            if target.path.strip("/") != bucket:
                return unquote(target.path).startswith(f"/{bucket}/{prefix}")
            return "delete" in query or query.get("prefix", [""])[0].startswith(prefix)

        def answer(self):
            body, status = self.rfile.read(int(self.headers.get("Content-Length", 0))), 404
            if self.is_allowed():
                with closing(http.client.HTTPConnection(server)) as connection:
                    connection.request(self.command, self.path, body, dict(self.headers))
                    reply = connection.getresponse()
                    status, headers, body = reply.status, dict(reply.getheaders()), reply.read()
            if status == 404:
                denied.append(f"{self.command} {self.path}")
                status, headers, body = 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
            self.send_response(status)
            headers.pop("Transfer-Encoding", None)
            for name, value in ({"Content-Length": len(body)} | headers | {"Connection": "close"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*proxy.server_address))
        try:
            yield denied
        finally:
            proxy.shutdown()


def _answers(address):
    with suppress(OSError), socket.create_connection(address):
        return True
    return False
