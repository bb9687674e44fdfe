"""Times `@kv.step` in one engine. It runs in that engine's own environment.

Each line on stdin is one round to run, and each line on stdout is its result.
"""

import gc
import os
import time
from functools import cache

import jobs
import workload


def governed_tools(engine, manifest, log_location="none", echo=False):
    os.environ["KV_POLICY_FILE"] = manifest
    module = __import__(engine)
    kv = module.Kyvvu(
        agent_id="bench", declared_tools=list(workload.TOOLS), log_location=log_location
    )

    def body(text, url, region="eu"):
        return text if echo else None

    def gate(text, url, region="eu"):
        return True

    tools = {
        name: kv.step(kind, verb, step_name=name, properties=properties)(
            gate if kind == "step.gate" else body
        )
        for name, (kind, verb, properties, _) in workload.TOOLS.items()
    }
    return kv, tools, module.KyvvuBlockedError


def run(tools, blocked_error, calls):
    """The CPU seconds that the calls took, and the block of each one that did not run."""
    blocks = [None] * len(calls)
    began = time.process_time()
    for index, (name, text, url) in enumerate(calls):
        try:
            tools[name](text, url)
        except blocked_error as block:
            blocks[index] = block.result
    return time.process_time() - began, blocks


def measure(governed, history, timed, tasks, seed):
    """In each task, the `timed` steps around step number `history` are timed.

    If those are all of its steps, then so is writing its log, which the peer does at its end.
    """
    kv, tools, blocked_error = governed
    seconds, verdicts = 0.0, []
    for task in range(tasks):
        calls = list(workload.calls(history + timed // 2, f"{seed} {task}"))
        began = time.process_time()
        kv.start_task()
        run(tools, blocked_error, calls[:-timed])
        took, blocks = run(tools, blocked_error, calls[-timed:])
        kv.end_task()
        assert kv.flush(timeout=60)
        seconds += time.process_time() - began if timed == len(calls) else took
        verdicts += [
            block and [each.name for each in block.policies if each.violated] for block in blocks
        ]
    return {"microseconds": seconds / (timed * tasks) * 1e6, "verdicts": verdicts}


@cache
def warmed_up(*settings):
    governed = governed_tools(*settings)
    measure(governed, history=50, timed=100, tasks=1, seed="warm-up")
    return governed


def one_round(engine, manifest, log_location, **job):
    governed = warmed_up(engine, manifest, log_location)
    gc.collect()
    return measure(governed, **job)


if __name__ == "__main__":
    jobs.serve(one_round)
