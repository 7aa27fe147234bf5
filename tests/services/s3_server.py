"""A real S3 server on loopback: rclone's."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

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


def _answers(address):
    with suppress(OSError), socket.create_connection(address):
        return True
    return False
