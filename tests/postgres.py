"""A real, throwaway PostgreSQL that tests can stop, freeze and kill."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from bide.worker.devserver import free_port
from tests.programs import postgresql

PASSWORD = "canary-db-password"


class Postgres:
    """`with Postgres() as postgres:` runs a server on loopback, and `postgres.database()` is an empty one's URL."""

    def __init__(self, user="bide"):
        self.user = user

    def __enter__(self):
        self.port = free_port()
        self._programs = postgresql()
        self._folder = Path(tempfile.mkdtemp(prefix="bide-postgres-"))
        self._process = None
        self._as = {"cwd": self._folder}
        (self._folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self._as |= {"user": "nobody", "extra_groups": []}
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, "nobody")
        options = [
            "-D",
            "data",
            "-U",
            self.user,
            "--pwfile=password",
            "-A",
            "scram-sha-256",
            "-E",
            "UTF8",
            "--no-locale",
        ]
        try:
            subprocess.run(
                [self._programs / "initdb", *options, "--no-sync"], check=True, stdout=subprocess.DEVNULL, **self._as
            )
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def url(self, database):
        return f"postgresql://{self.user}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        """Start the server, unless it is running, and wait until it answers."""
        log = self._folder / "log"
        if self._process is None:
            # Without fsync a killed server loses nothing. Only a crash of the machine would.
            command = [
                self._programs / "postgres",
                "-D",
                "data",
                "-h",
                "127.0.0.1",
                "-p",
                str(self.port),
                "-k",
                "",
                "-F",
            ]
            with log.open("ab") as output:
                self._process = psutil.Popen(command, stdout=output, stderr=output, **self._as)
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                return psycopg.connect(self.url("postgres"), connect_timeout=5).close()
            time.sleep(0.02)
        raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()}")

    def stop(self):
        """Shut down as an operator would, closing every connection."""
        if self._process:
            self._process.send_signal(signal.SIGINT)
            self._process.wait(30)
            self._process = None

    def kill(self):
        """End every process of the server with kill -9."""
        family = self._signal_all(signal.SIGKILL)
        self._process.kill()
        self._process.wait(30)
        self._process = None
        for process in family:
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)

    @contextmanager
    def frozen(self):
        """Connections stay open, and nothing answers."""
        self._signal_all(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal_all(signal.SIGCONT)
            self._process.resume()

    def _signal_all(self, number):
        self._process.suspend()  # So that it starts no child meanwhile.
        children = self._process.children()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)
        return children
