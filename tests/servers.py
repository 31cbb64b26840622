"""Servers on loopback: a web server with faults, a real S3 server, and a Ray cluster of two nodes."""

import hashlib
import io
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

KEY, SECRET = "test-key", "test-secret"


class Handler(SimpleHTTPRequestHandler):
    """Serves a folder. Each request for a file's content first suffers the next of `server.faults`."""

    def send_head(self):
        path = Path(self.translate_path(self.path))
        if self.server.status:
            return self.send_error(self.server.status)
        if not path.is_file():
            return super().send_head()
        fault = self.server.faults.pop(0) if self.command == "GET" and self.server.faults else None
        if fault == "busy":
            return self.send_error(503)
        whole, asked = path.read_bytes(), self.headers["Range"] if self.server.has_ranges else None
        first, _, last = (asked or "0-").removeprefix("bytes=").partition("-")
        data = whole[int(first) : int(last or len(whole)) + 1]
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", f'"{hashlib.sha256(whole).hexdigest()}"')
        self.end_headers()
        if fault:
            self.wfile.write(data[: len(data) // 3])
            time.sleep(0.5 if fault == "stall" else 0.02)
        return None if fault else io.BytesIO(data)

    def log_message(self, *arguments):
        pass


@contextmanager
def web_server(folder, handler=Handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        server.faults, server.status, server.has_ranges = [], None, True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def s3_server(folder, monkeypatch, cache="1h"):
    """Serves `folder/bucket` as s3://bucket, and points the environment at it. Yields its address.

    With `cache="0s"` it sees later changes to the folder, but grows slower with every object written to it.
    """
    pytest.importorskip("s3fs")
    if not shutil.which("rclone"):
        pytest.skip("rclone is not installed")
    (folder / "bucket").mkdir(parents=True)
    command = ["rclone", "serve", "s3", folder, "--addr", "127.0.0.1:0", "--auth-key", f"{KEY},{SECRET}"]
    options = ["--dir-cache-time", cache, "--config", os.devnull]
    with subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            endpoint = next(filter(None, found))[0]
            threading.Thread(target=server.stderr.read, daemon=True).start()
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                monkeypatch.delenv(name)
            settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
            settings |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}
            for name, value in settings.items():
                monkeypatch.setenv(f"AWS_{name}", value)
            yield endpoint
        finally:
            server.kill()


@contextmanager
def closed_port():
    """An address that is ours, and where nothing answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@contextmanager
def ray_cluster(home):
    """Two nodes of one CPU each. Yields the head's address."""
    with pytest.MonkeyPatch.context() as patch, closed_port() as nowhere:
        # Even with statistics off, a head reports that fact, and without this file it asks cloud metadata
        # services where it is. Nothing here may leave the machine.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", f"http://{nowhere}/")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which means loopback only
        utils = pytest.importorskip("ray.cluster_utils")
        cluster = utils.Cluster(shutdown_at_exit=False)
        try:
            for _ in range(2):
                cluster.add_node(
                    num_cpus=1,
                    node_ip_address="127.0.0.1",
                    include_dashboard=False,
                    object_store_memory=80 << 20,
                )
            yield cluster.address
        finally:
            cluster.shutdown()
