"""Judging an agent record."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from kyvvu_core.engine.program import Program
from kyvvu_core.engine.result import EvalResult
from kyvvu_core.engine.state import State
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.vocabulary.step import Context, Step
from kyvvu_core.vocabulary.values import JsonObject

REGISTRATION = "agent_registration"


def judge_registration(
    policies: Iterable[Policy], record: JsonObject, context: Context, now: float
) -> EvalResult:
    context = replace(context, record=record)
    program = Program(policies, context, REGISTRATION)
    step = Step(REGISTRATION, None, REGISTRATION, {}, record, now)
    plan = program.plans[step.pair]
    return EvalResult(State(program).judge(plan, step, plan.read(step, context)), step)
