"""Times tool calls inside a chain, under one engine's handler and under one that does nothing.

It runs in that engine's own environment. Each line on stdin is a round, and on stdout its result.
"""

import gc
import os
import time
from functools import cache

import jobs
import workload
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool

from kyvvu_langchain import KyvvuLangChainHandler

READING = [name for name, (_, verb, _, _) in workload.TOOLS.items() if verb == "GET"]

# The peer's templates cannot read a tool's arguments, so it is told the host that ours works out.
TARGET = {"target": {"resource_type": "tool", "host": "https://api.corp.test/v1"}}
PEER_EVENTS = {
    "on_chain_start": {"kind": "task.start", "step_name": "chain"},
    "on_chain_end": {"kind": "task.end", "step_name": "chain"},
    "on_chain_error": {"kind": "task.error", "step_name": "chain"},
    "on_message_in": {"kind": "step.message", "verb": "GET", "step_name": "user_input"},
    "on_message_out": {"kind": "step.message", "verb": "POST", "step_name": "agent_response"},
    "on_tool_start": {
        "kind": "step.resource",
        "verb": "POST",
        "step_name": "{{ name }}",
        "properties": TARGET,
    },
}
PEER_TEMPLATE = {
    "name": "bench",
    "rules": [
        {"id": event, "match": {"event": event}, "behavior": behavior}
        for event, behavior in PEER_EVENTS.items()
    ],
}


def body(text: str, url: str, region: str = "eu") -> str:
    """Does nothing."""
    return "ok"


TOOLS = {name: StructuredTool.from_function(body, name=name) for name in workload.TOOLS}


def governed(engine, manifest):
    os.environ["KV_POLICY_FILE"] = manifest
    module = __import__(engine)
    declared = [*TOOLS, "user_input", "agent_response"]
    kv = module.Kyvvu(
        agent_id="bench", declared_tools=declared, read_only_tools=READING, log_location="none"
    )
    options = {"template": module.BehaviorTemplate(PEER_TEMPLATE)} if engine == "kyvvu" else {}
    return kv, KyvvuLangChainHandler(kv, **options), module.KyvvuBlockedError


def one_task(kv, handler, blocked_error, calls, timed):
    """For each of the last `timed` calls, its CPU seconds and the block that stopped it."""
    measured = []

    def work(_):
        for index, (name, text, url) in enumerate(calls):
            if kv and index % 4 == 0:
                kv.add_step("step.model", "think")
            block, began = None, time.process_time()
            try:
                TOOLS[name].invoke({"text": text, "url": url})
            except blocked_error as error:
                block = error.result
            measured.append((time.process_time() - began, block))

    RunnableLambda(work, name="task").invoke("go", {"callbacks": [handler]})
    return measured[-timed:]


def measure(governing, history, timed, tasks, seed):
    """A blocked call skips LangChain's own work, so only the allowed ones are timed."""
    kv, handler, blocked_error = governing
    extra, verdicts = [], []
    for task in range(tasks):
        calls = list(workload.calls((history + timed // 2) * 4 // 5, f"{seed} {task}"))
        # The peer has no `input.text` for a policy to deny.
        calls = [each for each in calls if "rm -rf" not in each[1]]
        bare = one_task(None, BaseCallbackHandler(), blocked_error, calls, timed)
        judged = one_task(kv, handler, blocked_error, calls, timed)
        for (floor, _), (seconds, block) in zip(bare, judged, strict=True):
            extra += [] if block else [seconds - floor]
            verdicts.append(block and [each.name for each in block.policies if each.violated])
    return {"microseconds": sum(extra) / len(extra) * 1e6, "verdicts": verdicts}


@cache
def warmed_up(engine, manifest):
    client = governed(engine, manifest)
    measure(client, history=50, timed=60, tasks=1, seed="warm-up")
    return client


def one_round(engine, manifest, **job):
    client = warmed_up(engine, manifest)
    gc.collect()
    return measure(client, **job)


if __name__ == "__main__":
    jobs.serve(one_round)
