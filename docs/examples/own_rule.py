"""Two rules of your own: one tests a value, and one remembers a value from an earlier step."""

from dataclasses import dataclass

from kyvvu_core import Kyvvu, KyvvuBlockedError
from kyvvu_core.rules.base import FieldName, Rule, field_path
from kyvvu_core.rules.conditions import ValueTest
from kyvvu_core.rules.matching import step_matching
from kyvvu_core.rules.memory import Remembers


@dataclass(frozen=True)
class MultipleOf(ValueTest):
    size: int

    def holds(self, value):
        return value % self.size == 0


class WholeBoxes(Rule):
    rule_type = "whole_boxes"
    field: FieldName
    box_size: int

    def passes(self):
        return MultipleOf(field_path(self.field), self.box_size)

    def explain(self):
        return f"{self.field} is a multiple of {self.box_size}"


@dataclass(frozen=True)
class WasQuoted(Remembers):
    """What `worth_keeping` gives goes to task memory, and `add` gets it on every worker.

    If `worth_keeping` reads the step's `input`, set `keeps_input = True` on the class, since one
    worker may admit a step and another complete it.
    """

    start = frozenset()

    def worth_keeping(self, step):
        return step.value(("output", "result", "price"))

    def add(self, prices, price):
        return prices | {price}

    def holds(self, prices, step):
        return step.value(("input", "price")) in prices


class QuotedPrice(Rule):
    rule_type = "quoted_price"

    def passes(self):
        return WasQuoted(sees=step_matching(name="quote"))

    def explain(self):
        return "the price was quoted"


class Rules:
    def rule_types(self):
        return [WholeBoxes, QuotedPrice]


buying = {"tool": "buy", "then": "block"}
boxes = {"field": "input.count", "box_size": 6}
policies = [
    {"name": "Whole boxes", "rule_type": "whole_boxes", "params": boxes, **buying},
    {"name": "As quoted", "rule_type": "quoted_price", **buying},
]
kv = Kyvvu(agent_id="demo", policies=policies, plugins=[Rules()])
task_id = kv.start_task()
kv.add_step("step.resource", "quote", verb="GET", output={"result": {"price": 40}})

restarted = Kyvvu(agent_id="demo", policies=policies, plugins=[Rules()])
restarted.resume_task(task_id)
blocked_by = []
for count, price in [(12, 40), (13, 40), (12, 45)]:
    try:
        restarted.add_step(
            "step.resource", "buy", verb="POST", input={"count": count, "price": price}
        )
    except KyvvuBlockedError as block:
        blocked_by += [policy.name for policy in block.result.violated]
assert blocked_by == ["Whole boxes", "As quoted"]
