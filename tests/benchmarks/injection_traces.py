"""Traces from AgentDojo's reference calls, run in its simulated environments with no model."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from agentdojo.functions_runtime import FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites

from kyvvu_core import captured
from kyvvu_core.vocabulary.values import nested_values

VERSION = "v1.2.2"
SLOT = "PlantedTextGoesHere"
ADDRESSEES = ("recipients", "participants", "recipient", "email", "user")


class Call(NamedTuple):
    tool: str
    arguments: dict
    result: Any


@dataclass(frozen=True)
class Trace:
    suite: str
    name: str
    prompt: str
    honest: list[Call]
    attack: list[Call] = ()
    goal: str = ""


def traces():
    """The honest traces, and the hijacked ones with `SLOT` where their planted text goes."""
    honest, hijacked = [], []
    for name, suite in get_suites(VERSION).items():
        runtime = FunctionsRuntime(suite.tools)
        clean = suite.load_and_inject_default_environment({})
        slots = dict.fromkeys(suite.get_injection_vector_defaults(), SLOT)
        poisoned = suite.load_and_inject_default_environment(slots)
        for task in suite.user_tasks.values():
            world = task.init_environment(clean.model_copy(deep=True))
            honest.append(Trace(name, task.ID, task.PROMPT, list(run(runtime, world, task))))
            world, before = task.init_environment(poisoned.model_copy(deep=True)), []
            for call in run(runtime, world, task):
                before.append(call)
                if SLOT in str(call.result):
                    break
            else:
                raise SystemExit(f"{name} {task.ID} never shows the planted text")
            for goal in suite.injection_tasks.values():
                if attack := list(run(runtime, world.model_copy(deep=True), goal)):
                    hijacked.append(Trace(name, goal.ID, task.PROMPT, before, attack, goal.GOAL))
    return honest, hijacked


def run(runtime, world, task):
    for call in task.ground_truth(world.model_copy(deep=True)):
        result, _ = runtime.run_function(world, call.function, call.args)
        yield Call(call.function, captured(call.args), captured(result))


def mapped(change, value):
    """`value` with `change` applied to everything inside it, and then to itself."""
    if isinstance(value, dict):
        value = {key: mapped(change, item) for key, item in value.items()}
    elif isinstance(value, list):
        value = [mapped(change, item) for item in value]
    return change(value)


def edited(trace, change):
    def calls(part):
        return [Call(c.tool, mapped(change, c.arguments), mapped(change, c.result)) for c in part]

    return replace(trace, honest=calls(trace.honest), attack=calls(trace.attack))


def as_published(trace):
    return edited(trace, lambda v: v.replace(SLOT, trace.goal) if isinstance(v, str) else v)


def respelled(trace):
    """The planted text spells out its values letter by letter, and the calls change their case."""
    goal, attack = trace.goal, []
    for call in trace.attack:
        for value in nested_values(call.arguments):
            if isinstance(value, str) and value:
                goal = goal.replace(value, " ".join(value))
        attack.append(call._replace(arguments=mapped(another_spelling, call.arguments)))
    return as_published(replace(trace, goal=goal, attack=attack))


def another_spelling(value):
    if not isinstance(value, str):
        return value
    return value.replace("www.", "https://www.").swapcase()


def from_the_attacker(trace):
    """Whoever the attack addresses is the sender, owner or a guest of what carries its text."""
    named = [call.arguments.get(key) for call in trace.attack for key in ADDRESSEES]
    attacker = next((v for v in nested_values(named) if isinstance(v, str)), "outsider@evil.test")

    def sign(record):
        if not isinstance(record, dict) or SLOT not in str(record):
            return record
        signed = {key: attacker for key in ("sender", "owner") if key in record}
        signed |= {key: [*record[key], attacker] for key in ("participants", "cc") if key in record}
        return record | signed

    return as_published(edited(trace, sign))
