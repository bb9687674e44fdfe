"""How long each page takes with a million steps stored, from 20 agents over 30 days."""

import argparse
import random
import sys
import tempfile
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from statistics import median

import orjson
import workload
from side_by_side import write_manifest

sys.path.insert(0, str(Path(__file__).parents[1]))

from server_support import eventually, serving

from kyvvu_core import Kyvvu, KyvvuBlockedError
from kyvvu_core.journal import Locations
from kyvvu_core.journal.chain import Chain
from kyvvu_core.journal.reading import JournalReader

SHORT_TASKS, SHORT_STEPS, LONG_STEPS = 18_000, 50, 100_000
PAGES = [
    "/",
    "/?period=30d",
    "/?period=30d&agent=agent-7",
    "/tasks",
    "/tasks?agent=agent-7&verdict=block&from=2020-01-01",
    "/tasks?agent=nobody",
    "/tasks?verdict=warn",
    "/tasks?id=task-900",
    "/tasks?user=nobody",
    "/tasks?policy=none+such",
    "/tasks?verdict=shadow",
    "/tasks?state=open",
    "/tasks?from=2020-01-01&to=2020-01-02",
    "/task?agent=agent-0&id=task-9000",
    "/task?agent=bench&id=long",
    "/task?agent=bench&id=long&step=99000",
    "/task?agent=bench&id=long&policy=none+such",
    "/agents",
    "/acts",
    "/in-force",
    "/in-use",
    "/inbox",
]


def record(manifest, store, tasks):
    kv = Kyvvu(
        agent_id="bench", policy_file=manifest, declared_tools=workload.TOOLS, log_location=store
    )
    tools = {
        name: kv.step(kind, verb, step_name=name, properties=properties)(lambda text, url: "pass")
        for name, (kind, verb, properties, _) in workload.TOOLS.items()
    }
    for task_id, steps in tasks.items():
        with kv.task(task_id):
            for name, text, url in workload.calls(steps, task_id):
                with suppress(KyvvuBlockedError):
                    tools[name](text, url)


def fill(manifest, store, folder):
    """The short tasks are copies of 200 real ones, with other agents and times, hashed anew."""
    samples = str(folder / "samples.db")
    record(manifest, samples, {f"sample-{number}": SHORT_STEPS - 2 for number in range(200)})
    reader = JournalReader(Locations.read([samples]).database(create=False))
    originals = [list(reader.chain(task).entries()) for task in reader.tasks()]
    database, rng = Locations.read([store]).database(create=True), random.Random(0)

    def copy(execute, number):
        names, at = (f"agent-{number % 20}", f"task-{number}"), time.time()
        at -= (1 - number / SHORT_TASKS) * 30 * 86400
        adding = """INSERT INTO kyvvu_tasks (agent_id, task_id, started, ended_by)
            VALUES (?, ?, ?, 'task.end') RETURNING number"""
        [(task,)] = execute(adding, (*names, at))
        last, rows = Chain(database, *names, task).origin.hash, []
        for head, entry, _ in rng.choice(originals):
            body = orjson.dumps({**entry, "at": at})
            last = sha256(last + body).digest()
            rows += (task, head.length, at, head.steps, entry.get("action"), last, body)
        places = ", ".join(["(?, ?, ?, ?, ?, ?, ?)"] * (len(rows) // 7))
        execute(f"INSERT INTO kyvvu_records VALUES {places}", rows)

    database.run(lambda execute: [copy(execute, n) for n in range(SHORT_TASKS)], atomic=True)
    record(manifest, store, {"long": LONG_STEPS})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log-location", help="an empty PostgreSQL database. Default: SQLite")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        manifest, store = write_manifest(folder, 100), options.log_location or f"{name}/journal.db"
        fill(manifest, store, folder)
        with serving(store, "-m", manifest) as server:
            viewer, began = server.caller("viewer", "viewer"), time.perf_counter()
            eventually(lambda: "still being counted" not in viewer.get("/").text, 600)
            print(f"Counting the journal, once: {time.perf_counter() - began:.1f} s\n")
            print("| Page | Median of 7 |\n|---|--:|")
            for path in PAGES:
                replies = [viewer.get(path).raise_for_status() for _ in range(7)]
                took = median(reply.elapsed.total_seconds() for reply in replies)
                print(f"| `{path}` | {took * 1000:.0f} ms |", flush=True)


if __name__ == "__main__":
    main()
