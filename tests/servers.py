"""Real servers for tests, on loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager

from helpers import wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command, port=None, **options):
    with subprocess.Popen([*map(str, command)], stdin=subprocess.DEVNULL, **options) as process:
        try:
            wait_for(lambda: port is None or listening(port) or process.poll() is not None, 60, 0.05)
            yield process
        finally:
            process.kill()


class Postgres:
    def __enter__(self):
        self.folder, self.port, self.names = tempfile.mkdtemp(), free_port(), itertools.count()
        self.user = {"user": "nobody"} if os.getuid() == 0 else {}  # it refuses to run as root
        if self.user:
            shutil.chown(self.folder, "nobody")
        self.do("initdb", "-D", self.folder, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")
        self.control("start")
        return self

    def __exit__(self, *_):
        self.control("stop")
        shutil.rmtree(self.folder)

    def do(self, *command):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=self.folder, **self.user)

    def control(self, action):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.folder}"
        self.do("pg_ctl", action, "-D", self.folder, "-m", "immediate", "-w", "-o", options, "-l", "log")

    def new_database(self):
        name = f"test{next(self.names)}"
        self.do("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres", name)
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"
