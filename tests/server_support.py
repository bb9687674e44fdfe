"""A real `kyvvu serve` on loopback, and short ways to call it."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from kyvvu_core.journal import Locations
from kyvvu_core.server.keys import Keys, Role
from kyvvu_core.server.tables import open_database

MEMORY_KEY = secrets.token_hex(32)
"""Each server has a home folder of its own, and several may share a store."""


def eventually(condition, seconds=60):
    """The first true value of `condition`. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, store, *options, **environment):
        self.store, self._options, self._environment = str(store), options, environment
        self.keys = Keys(open_database(Locations.read([self.store])))
        self.port, self._callers = 0, []
        self._folder = tempfile.TemporaryDirectory()
        self.home = Path(self._folder.name)
        self._log = self.home / "stderr"

    def start(self):
        command = [sys.executable, "-m", "kyvvu_core", "serve", "--port", str(self.port)]
        command += ["--log-location", self.store, *map(str, self._options)]
        inherited = {name: value for name, value in os.environ.items() if name[:3] != "KV_"}
        environment = {
            **inherited,
            "HOME": self._folder.name,
            "KV_MEMORY_KEY": MEMORY_KEY,
            **self._environment,
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, stderr=log, env=environment, cwd=self._folder.name
            )
        eventually(lambda: "serving on" in self.said or self.process.poll() is not None)
        assert self.process.poll() is None, self.said
        self.url, self.port = re.search(r"serving on (\S+:(\d+))", self.said).groups()

    @property
    def said(self):
        return self._log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def key(self, name, role="agent", groups=()):
        return self.keys.create(name, Role(role), groups)

    def caller(self, name=None, role="agent", key=None):
        self._callers.append(Caller(self.url, name, key or (name and self.key(name, role))))
        return self._callers[-1]

    def close(self):
        self.kill()
        for caller in self._callers:
            caller.close()
        said = self.said
        self._folder.cleanup()
        assert "Traceback" not in said, said


@contextmanager
def serving(store, *options, **environment):
    server = Server(store, *options, **environment)
    server.start()
    try:
        yield server
    finally:
        server.close()


class Caller(httpx.Client):
    """A REST client, as one in another language would be."""

    def __init__(self, url, name, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=url, headers=headers, trust_env=False, verify=False, timeout=60)
        self.name, self.key, self.context = name, key, {"agent_id": name}

    def step(self, task, kind, name=None, **fields):
        step = {"agent_id": self.name, "task_id": task, "kind": kind, "step_name": name or kind}
        return {**step, **fields}

    def call(self, path, body, status=200):
        response = self.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()

    def evaluate(self, step, status=200, **options):
        return self.call(
            "/evaluate", {"intended": step, "context": self.context, **options}, status
        )

    def record(self, step, status=200, **fields):
        return self.call("/record", {"step": {**step, **fields}}, status)

    def start(self, task):
        self.record(self.step(task, "task.start"))
        return task

    def run(self, step, result=None, **options):
        """Evaluate a step and, unless it is blocked, record it. Gives the verdict."""
        verdict = self.evaluate(step, **options)
        if not verdict["blocked"]:
            output = {"status": "success", "result": result}
            self.record(step, action_id=verdict["action_id"], output=output)
        return verdict

    def pending(self):
        return self.get("/approvals").json()["pending"]

    def answer(self, id, approved=True, status=200, **more):
        return self.call(f"/approvals/{id}/answer", {"approved": approved, **more}, status)
