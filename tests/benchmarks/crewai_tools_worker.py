"""Times one listener in real crews. It runs in that listener's own environment.

Counted is the CPU time of the hooks before and after a tool, and of any wrapper around the
tool's `run`. Counted apart is the time spent on a tool's events: by the listener's handlers on
CrewAI's event pool, and by sinks, which hear events inline.
"""

import os
import sys
import time
from functools import cache
from importlib import import_module
from pathlib import Path

import jobs
import workload

sys.path.append(str(Path(__file__).parents[2] / "docs" / "examples"))
scripted = import_module("crewai_offline").scripted
TOOLS = ["search_docs", "read_crm", "fetch_page", "save_note", "update_ticket"]
in_hooks, on_events, ran = [], [], []


def timed(function, sign=1, counts=lambda *args: True, spent=in_hooks):
    def call(*args, **kwargs):
        if not counts(*args):
            return function(*args, **kwargs)
        began = time.thread_time()
        try:
            return function(*args, **kwargs)
        finally:
            spent.append(sign * (time.thread_time() - began))

    return call


def timed_listener(engine, manifest):
    from crewai.tools.base_tool import Tool

    from kyvvu_crewai import KyvvuCrewAIListener

    os.environ["KV_POLICY_FILE"] = manifest
    declared = [*TOOLS, "think", "user_input", "crew_output"]
    kv = import_module(engine).Kyvvu(
        agent_id="bench", declared_tools=declared, read_only_tools=TOOLS[:3], log_location="none"
    )
    bare = Tool.run
    inner = Tool.run = timed(bare, -1)
    listener = KyvvuCrewAIListener(kv)
    Tool.run = bare if Tool.run is inner else timed(Tool.run)
    hooks = import_module("crewai.hooks.dispatch")
    hooks._invoke_hook = timed(hooks._invoke_hook, 1, lambda point, *_: "tool" in point.value)

    def is_about_a_tool(source, event):
        return type(event).__name__.startswith("Tool")

    def is_the_listeners(handler, source, event, *_):
        return handler.__module__.startswith("kyvvu") and is_about_a_tool(source, event)

    bus = import_module("crewai.events.event_bus")
    bus.is_call_handler_safe = timed(bus.is_call_handler_safe, 1, is_the_listeners, on_events)
    bus.publish_stream_event = timed(bus.publish_stream_event, 1, is_about_a_tool, on_events)
    return listener


def crew(calls, seed):
    from crewai import Agent, Crew, Task
    from crewai.tools import tool

    def body(text: str, url: str, region: str = "eu") -> str:
        """Do it."""
        ran.append(url)
        return "ok"

    allowed = (
        (name, {"text": text, "url": url})
        for name, text, url in workload.calls(calls * 10, seed)
        if name in TOOLS and "rm -rf" not in text
    )
    model = scripted(*(next(allowed) for _ in range(calls)), "Done.")
    model.model = "think"
    tools = [tool(name)(body) for name in TOOLS]
    agent = Agent(role="Clerk", goal="Help", backstory="None", tools=tools, llm=model, max_iter=999)
    task = Task(description="Do the job.", expected_output="A report.", agent=agent)
    return Crew(agents=[agent], tasks=[task])


@cache
def warmed_up(engine, manifest, calls):
    listener = timed_listener(engine, manifest)
    listener.kickoff(crew(calls, "warm-up"))
    return listener


def one_round(engine, manifest, calls, kickoffs, seed):
    listener = warmed_up(engine, manifest, calls)
    bus = import_module("crewai.events").crewai_event_bus
    bus.flush()
    for collected in (in_hooks, on_events, ran):
        collected.clear()
    for kickoff in range(kickoffs):
        listener.kickoff(crew(calls, f"{seed} {kickoff}"))
    bus.flush()
    hooks, events = (sum(spent) / len(ran) * 1e6 for spent in (in_hooks, on_events))
    return {"hooks": hooks, "hooks and events": hooks + events, "ran": ran}


if __name__ == "__main__":
    jobs.serve(one_round)
