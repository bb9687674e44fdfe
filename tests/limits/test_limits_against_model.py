"""Random limits, on random calls of several agents and tasks, hold each ledger to the model."""

import json
import random
from collections import Counter

import model
import pytest
from model import Attempt, Entry, Expression
from support import attempt, client

from kyvvu_core.vocabulary.step import Outcome

pytestmark = pytest.mark.filterwarnings("ignore::kyvvu_core.KyvvuWarning")

ID = Expression("input.id", lambda scope: scope.argument("id"))
WHOLE_CALL = Expression("[step.name, input]", lambda it: [it.step.step_name, it.step.input])
AMOUNT = Expression("input.amount", lambda scope: scope.argument("amount"))
COST = Expression("result.cost", lambda scope: model.key_of(scope.result, "cost"))
URGENT = Expression("input.urgent", lambda scope: scope.argument("urgent"))
AMOUNTS = [0, 0.1, 0.2, "0.3", 1, 1.0, 2, 0.1, 0.2, 1, -1, "many"]


def random_policy(rng, number):
    limit = {"max": rng.choice([0.3, 1, 2, 3, 5]), "scope": rng.choice(["task", "agent", "all"])}
    limit |= rng.choice([{}, {"sum": AMOUNT}, {"sum": AMOUNT}, {"sum_after": COST}])
    limit |= rng.choice([{}, {"per": ID}, {"per": ID}, {"per": WHOLE_CALL}])
    limit |= rng.choice([{}, {"window": "5s"}, {"window": "20s"}, {"window": "1m"}])
    policy = {"name": str(number), "tool": rng.choice(["pay", "send", "*"]), "limit": limit}
    policy |= rng.choice([{}, {}, {"when": URGENT}])
    return {**policy, "then": rng.choice(["block", "block", "warn", "ask"])}


def random_step(rng):
    input = {"id": rng.choice([1, 1.0, "1", None, [1]]), "amount": rng.choice(AMOUNTS)}
    input["urgent"] = rng.random() < 0.7
    if rng.random() < 0.1:
        del input[rng.choice(list(input))]
    return Entry("step.resource", "POST", rng.choice(["pay", "send"]), input=input)


def test_each_ledger_agrees_with_the_model(anywhere, monkeypatch):
    monkeypatch.setattr("kyvvu_core.journal.memory_ledger.COUNTS_IN_MEMORY", 12)
    verdicts, at = Counter(), 1e9
    monkeypatch.setattr("kyvvu_core.tasks.claims.time", lambda: at)
    for seed in range(40 if anywhere == "none" else 8):
        rng = random.Random(f"{anywhere[:4] == 'none'} {seed}")
        policies = [random_policy(rng, f"{seed}.{number}") for number in range(3)]
        settings = {"policies": json.loads(json.dumps(policies)), "log_location": anywhere}
        # Clients in memory share nothing.
        agents = [client(agent_id=id, **settings) for id in ("a" if anywhere == "none" else "ab")]
        tasks = [(kv, kv.agent.tasks.new()) for kv in agents for _ in range(3)]
        attempts = []
        for index in range(60):
            at += rng.choice([0, 0, 0.5, 1, 5])
            kv, task = rng.choice(tasks)
            now = Attempt(kv.agent.id, task.id, at, random_step(rng))
            expected = {each["name"]: model.limit_verdict(each, attempts, now) for each in policies}
            violated = [each for each in policies if expected[each["name"]] != "passes"]
            now.ran = all(each["then"] == "warn" for each in violated)

            call, result = attempt(kv, task, now.step, at)
            found = ([each.name for each in result.violated], result.action != "block")
            assert found == ([each["name"] for each in violated], now.ran), (seed, index)
            if now.ran and rng.random() < 0.9:
                success = {"status": "success", "result": {"cost": rng.choice(AMOUNTS)}}
                now.step.output = rng.choice([success, success, {"status": "failed"}])
                call.end(Outcome(now.step.output))
            attempts.append(now)
            verdicts.update(expected.values())
    assert min(verdicts[each] for each in ("passes", "violated", "failed")) > verdicts.total() / 40
