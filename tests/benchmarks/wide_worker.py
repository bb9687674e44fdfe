"""Payloads, memory and loading, in one engine. It runs in that engine's own environment."""

import gc
import time
import tracemalloc

import jobs
import workload
from steps_worker import governed_tools, run


def payload(engine, manifest, seed, size, calls):
    """Microseconds for a step that takes and returns `size` bytes, at about 50 of history."""
    kv, tools, blocked = governed_tools(engine, manifest, echo=True)
    kv.start_task()
    run(tools, blocked, list(workload.calls(100, "warm-up", min(size, 10_000))))
    kv.start_task()
    run(tools, blocked, list(workload.calls(50 - calls // 2, seed)))
    took, blocks = run(tools, blocked, list(workload.calls(calls, seed, size)))
    return took / calls * 1e6, [block is None for block in blocks]


def memory(engine, manifest, seed):
    """Kilobytes that 1,000 steps keep, in ten tasks that stay open."""
    kv, tools, blocked = governed_tools(engine, manifest)

    def ten_tasks(label):
        verdicts = []
        for task in range(10):
            kv.start_task()
            blocks = run(tools, blocked, list(workload.calls(100, f"{label} {task}")))[1]
            verdicts += [block is None for block in blocks]
        gc.collect()
        return verdicts

    kv.start_task()
    run(tools, blocked, list(workload.calls(100, "warm-up")))
    tracemalloc.start()
    verdicts = ten_tasks(seed)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return kept / 1000, verdicts


def loading(engine, manifest, seed):
    """Milliseconds from a manifest on disk to the end of the first step, imports done."""
    __import__(engine).Kyvvu  # noqa: B018
    began = time.process_time()
    kv, tools, blocked = governed_tools(engine, manifest)
    kv.start_task()
    blocks = run(tools, blocked, list(workload.calls(1, seed)))[1]
    return (time.process_time() - began) * 1e3, [block is None for block in blocks]


def one_round(engine, what, **job):
    figure, verdicts = globals()[what](engine, **job)
    return {"figure": figure, "verdicts": verdicts}


if __name__ == "__main__":
    jobs.serve(one_round)
