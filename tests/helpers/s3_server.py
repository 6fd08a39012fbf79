"""A SeaweedFS server on loopback. `make test-slow` installs the program."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from pyarrow import fs

from support import ROOT

ACCESS_KEY, SECRET_KEY, REGION = "test-key", "secret/b64d1f7c+9e", "us-east-1"
_SERVICES = "master", "volume", "filer", "s3"


class S3Server:
    def __init__(self, directory):
        search_path = os.pathsep.join([str(ROOT / "build/seaweedfs/bin"), os.environ["PATH"]])
        if not (program := shutil.which("weed", path=search_path)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS is not installed")
        self.directory = directory
        keys = [f"{service}.port{suffix}" for service in _SERVICES for suffix in ("", ".grpc")]
        self.ports = dict(zip(keys, _find_free_ports(len(keys)), strict=True))
        self.command = [
            *(program, "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.electionTimeout=1s"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=20", "-volume.minFreeSpace=0"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *(f"-{key}={port}" for key, port in self.ports.items()),
        ]
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.filesystem = fs.S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=SECRET_KEY,
            region=REGION,
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
        )

    def __enter__(self):
        self.directory.mkdir()
        self.start_process()
        return self

    def __exit__(self, *_):
        self.kill_process()
        for service in _SERVICES:
            port = self.ports[f"{service}.port.grpc"]
            Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)

    def start_process(self):
        """Start the server, and wait until it accepts writes to the bucket `bucket`."""
        env = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.directory, env=env, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 200
        while True:
            try:
                self.filesystem.create_dir("bucket")
                self.write_file("bucket/probe", bytes(4096))
                return
            except OSError:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.kill_process()
                    pytest.fail((self.directory / "log").read_text()[-3000:])
                time.sleep(0.2)

    def kill_process(self):
        self.process.kill()
        self.process.wait()

    def list_addresses(self):
        """Return the local and remote IP addresses of the server's sockets."""
        connections = psutil.Process(self.process.pid).net_connections("inet")
        return {address.ip for c in connections for address in (c.laddr, c.raddr) if address}

    def list_files(self, name):
        entries = self.filesystem.get_file_info(fs.FileSelector(name, True, True))
        return sorted(entry.path for entry in entries if entry.is_file)

    def write_file(self, name, content):
        with self.filesystem.open_output_stream(name) as file:
            file.write(content)

    def read_file(self, name):
        with self.filesystem.open_input_file(name) as file:
            return file.read()


def _find_free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in sockets]
