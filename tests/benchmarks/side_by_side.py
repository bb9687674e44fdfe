"""Running a worker script under our Python and under the peer's, in one run."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import venv
from contextlib import contextmanager
from pathlib import Path

import workload
import yaml

PEER = "kyvvu==0.23.0"


@contextmanager
def setting(description, *peer_packages, plots=False, peer=PEER):
    """Gives the options, and a scratch folder. Without `--peer`, installs the peer in it."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peer", help="the Python of an environment that has the peer")
    parser.add_argument("--rounds", type=int, default=5)
    if plots:
        parser.add_argument("--plot", help="draw the figures in this file; needs matplotlib")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not options.peer:
            venv.create(f"{folder}/peer", with_pip=True)
            options.peer = f"{folder}/peer/bin/python"
            install = [options.peer, "-m", "pip", "install", "--quiet", peer, *peer_packages]
            subprocess.run(install, check=True)
        print(
            f"CPython {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores\n"
        )
        yield options, Path(folder)


def write_manifest(folder, count):
    path = folder / f"{count}.yaml"
    policies = json.loads(json.dumps(workload.policies(count)))
    path.write_text(yaml.safe_dump({"name": "bench", "policies": policies}))
    return str(path)


def bare_environment(folder):
    """No setting or key of the user's. Bytecode is cached, or start-up would time the compiler."""
    dropped = ("KV_", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return {**kept, "HOME": str(folder)}


class Worker:
    """A script that answers each JSON line with one."""

    def __init__(self, python, script, engine, folder):
        self.process = subprocess.Popen(
            [os.path.abspath(python), Path(__file__).with_name(script), engine],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
            env=bare_environment(folder),
        )

    def __call__(self, **job):
        print(json.dumps(job), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@contextmanager
def workers(script, options, folder):
    """Our worker and the peer's."""
    pair = (
        Worker(sys.executable, script, "kyvvu_core", folder),
        Worker(options.peer, script, "kyvvu", folder),
    )
    with pair[0].process, pair[1].process:
        yield pair
