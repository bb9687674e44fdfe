"""The cost of recording: beside Kyvvu 0.23's file log, on PostgreSQL, and on a million steps."""

import multiprocessing
import subprocess
import sys
import time
import tracemalloc
import warnings
from pathlib import Path
from statistics import median

import workload
from side_by_side import setting, workers, write_manifest
from steps_worker import governed_tools, run

sys.path.append(str(Path(__file__).parents[1]))
import postgres_server


def beside_the_peer(options, folder, manifest):
    job = {"manifest": manifest, "history": 50, "timed": 100, "tasks": 5}
    logs = {"peer.jsonl": 1, "ours.jsonl": 0, "ours.db": 0}
    with workers("steps_worker.py", options, folder) as pair:
        rounds = [
            [pair[side](seed=seed, log_location=log, **job) for log, side in logs.items()]
            for seed in range(options.rounds)
        ]
    if any(each["verdicts"] != results[0]["verdicts"] for results in rounds for each in results):
        raise SystemExit("Verdicts differ")
    peer, *ours = (
        median(each["microseconds"] for each in side) for side in zip(*rounds, strict=True)
    )
    print(f"A step at 100 policies and 50 of history. Kyvvu 0.23 with its file log: {peer:,.0f} µs")
    for name, cost, target in zip(("JSONL sink", "SQLite store"), ours, (60, 45), strict=True):
        print(f"  our {name}: {cost:.1f} µs, {peer / cost:.0f}x (target {target}x)")


def fill(manifest, location, tasks, steps, ready=None):
    kv, tools, blocked = governed_tools("kyvvu_core", manifest, location)
    calls = list(workload.calls(steps, "fill"))
    if ready:
        ready.wait()
    for _ in range(tasks):
        with kv.task():
            run(tools, blocked, calls)


def on_postgresql(manifest, tasks=15, steps=100):
    fork = multiprocessing.get_context("fork")
    print("\nPostgreSQL on this machine, with durable commits, each worker in tasks of its own:")
    with postgres_server.running(options="") as server:
        for count in (1, 2, 4, 8):
            job = (manifest, server.new_database(), tasks, steps, ready := fork.Barrier(count + 1))
            processes = [fork.Process(target=fill, args=job) for _ in range(count)]
            for process in processes:
                process.start()
            ready.wait()
            began = time.perf_counter()
            for process in processes:
                process.join()
                assert process.exitcode == 0
            rate = count * tasks * steps / (time.perf_counter() - began)
            print(f"  {count} workers: {rate:,.0f} steps a second")


def on_a_million_steps(manifest, location):
    kv, tools, blocked = governed_tools("kyvvu_core", manifest, location)
    fill(manifest, location, 9_000, 100)
    with kv.task("short"):
        run(tools, blocked, list(workload.calls(100, "short")))
    kv.start_task("long")
    run(tools, blocked, list(workload.calls(100_000, "long")))
    size = Path(location).stat().st_size / 2**20
    print(f"\nA million steps in SQLite ({size:,.0f} MiB), wall time:")
    for command in (
        "list --limit 20",
        "list --verdict block",
        "show short",
        "show long",
        "verify",
        "export",
    ):
        began = time.perf_counter()
        arguments = [
            sys.executable,
            "-m",
            "kyvvu_core",
            "log",
            *command.split(),
            "--log-location",
            location,
        ]
        subprocess.run(arguments, stdout=subprocess.DEVNULL, check=True)
        print(f"  kyvvu log {command}: {time.perf_counter() - began:.2f} s")

    began = time.perf_counter()
    governed_tools("kyvvu_core", manifest, location)[0].resume_task("long")
    took, again = time.perf_counter() - began, governed_tools("kyvvu_core", manifest, location)[0]
    tracemalloc.start()
    again.resume_task("long")
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    print(f"  resuming a task of 100,000 steps: {took:.2f} s, in {peak:.1f} MiB")


def main():
    warnings.simplefilter("ignore")
    with setting(__doc__) as (options, folder):
        manifest = write_manifest(folder, 100)
        beside_the_peer(options, folder, manifest)
        on_postgresql(manifest)
        on_a_million_steps(manifest, str(folder / "million.db"))


if __name__ == "__main__":
    main()
