"""`replay`, `check` and `diff` on limits, on `then: stop` and on policies in shadow mode."""

import json
import random
from contextlib import suppress

import pytest
from random_cases import ROUNDS
from support import client, kyvvu, write_manifest

from kyvvu_core import Call, KyvvuBlockedError, Step

pytestmark = pytest.mark.filterwarnings("ignore::kyvvu_core.KyvvuWarning")
START = 1_700_000_000.0
OTHER = {"name": "other", "tool": "other"}


def limit(name="cap", more=None, **terms):
    return {"name": name, "tool": "refund", "limit": terms, **(more or {})}


def run(policies, calls, journal="j.db", **settings):
    """Each call is a task's id, a second, an order and an amount. Gives their actions."""
    kv = client(policy_file=write_manifest(*policies), log_location=journal, **settings)
    ids = sorted({task for task, *_ in calls})
    tasks = {id: kv.runner.start_task(id) for id in ids}
    actions = []
    for task, second, order, amount in calls:
        input = {"order": order, "amount": amount}
        step = Step("step.resource", "POST", "refund", {}, input, START + second)
        call = Call(kv.runner.lifecycle, tasks[task], step)
        with suppress(KyvvuBlockedError):
            call.run(lambda: None)
        actions.append(call.result.action if call.handle else "block")
    return actions


def answer(*arguments):
    return json.loads(kyvvu(*arguments, "--json").stdout)


def replay(*policies, options=(), journal="j.db"):
    found = answer("replay", "-m", write_manifest(*policies), "--log-location", journal, *options)
    return {(each["old"], each["new"]): each["steps"] for each in found["policies"]}


def test_steps_count_in_the_order_of_time_whichever_task_they_are_in():
    run([OTHER], [("b", 0, 1, 1), ("a", 10, 1, 1), ("b", 65, 1, 1)])
    new = write_manifest(limit(max=1, window="1m"))
    [group] = answer("replay", "-m", new, "--log-location", "j.db")["policies"]
    assert (group["new"], [each["task_id"] for each in group["examples"]]) == ("block", ["a"])


def test_a_higher_max_frees_only_the_calls_that_fit():
    run([limit(max=2, per="input.order")], [(f"t{n}", n, "o", 1) for n in range(6)])
    assert replay(limit(max=2, per="input.order")) == {}
    assert replay(limit(max=3, per="input.order")) == {("block", "allow"): 1}
    assert replay(limit("renamed", max=1, per="input.order")) == {("allow", "block"): 1}


def test_a_key_that_was_withheld_is_unknown():
    run([OTHER], [("a", 0, "o", 1), ("b", 1, "o", 1)])
    assert replay(limit(max=1, per="input.order")) == {("allow", "unknown"): 2}


def test_what_other_agents_and_pruned_tasks_used_still_counts():
    shared = limit(max=2, scope="all")
    run([shared], [("a", 0, 1, 1)], agent_id="first")
    run([shared], [("b", 1, 1, 1), ("c", 2, 1, 1)])
    hourly = limit(max=1, scope="all", window="1h")
    assert replay(hourly, options=["--agent", "tester"]) == {("allow", "block"): 1}
    kyvvu("log", "prune", "--older-than", "0s", "--include-open", "--log-location", "j.db")
    assert run([shared], [("d", 3, 1, 1)]) == ["block"]
    assert replay(shared) == {}


@pytest.mark.parametrize("payloads", ["metadata_only", "full"])
def test_amounts_that_only_an_outcome_shows(payloads):
    def tokens(most, **more):
        terms = {"max": most, "sum_after": "result.tokens"}
        return {"name": "tokens", "tool": "think", "limit": terms, **more}

    manifest = write_manifest(tokens(100, mode="shadow"))
    kv = client(policy_file=manifest, log_location="j.db", log_payloads=payloads)
    for _ in range(5):
        with kv.task():
            kv.step(step_name="think")(lambda: {"tokens": 40})()
    assert replay(tokens(100)) == {("allow", "block"): 2}
    assert replay(tokens(50)) == {("allow", "block"): 3}


@pytest.mark.parametrize("payloads", ["metadata_only", "full"])
def test_a_replay_agrees_with_running_the_same_calls_under_the_new_limit(payloads):
    flips = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)

        def terms(rng=rng):
            return {"max": rng.randint(2, 9), "window": rng.choice(["10s", "30s", "1d"])}

        def claims(rng=rng):
            scope = rng.choice(["agent", "agent", "task"])
            return {"scope": scope, **rng.choice([{"per": "input.order"}, {"sum": "input.amount"}])}

        same = claims()
        effect = rng.choice([{}, {"mode": "shadow"}, {"then": "warn"}])
        old = limit(more=effect, **same, **terms())
        new = limit(**(claims() if payloads == "full" else same), **terms())
        seconds = sorted(rng.sample(range(90), 25))
        calls = [(rng.choice("abc"), at, rng.choice("xy"), rng.randint(0, 4)) for at in seconds]
        before = run([old], calls, f"{seed}.db", log_payloads=payloads)
        changes = list(zip(before, run([new], calls, "none"), strict=True))
        expected = {(a, b): changes.count((a, b)) for a, b in changes if a != b}
        assert replay(new, journal=f"{seed}.db") == expected, seed
        flips += sum(expected.values())
    assert flips > ROUNDS


def diff(old, new):
    return answer("diff", write_manifest(*old, file="a.yaml"), write_manifest(*new, file="b.yaml"))


def differences(old, new):
    return [(d["old"], d["new"], len(d["path"]["steps"])) for d in diff(old, new)["differences"]]


@pytest.mark.parametrize(
    ("terms", "steps"),
    [
        ({"max": 3, "per": "user.id", "window": "1d"}, 4),
        ({"max": 60, "per": "[step.name, input]", "scope": "task"}, 61),
        ({"max": 5000, "sum": "input.amount"}, 1),
        ({"max": 900, "sum_after": "properties.usage.total_tokens"}, 2),
    ],
)
def test_check_finds_a_path_that_passes_a_limit(terms, steps):
    [found] = answer("check", write_manifest(limit(**terms)))["policies"]
    assert (found["result"], len(found["path"]["steps"])) == ("found", steps)
    assert found["failure"] is None


def test_check_passes_a_limit_in_several_tasks_if_one_cannot():
    manifest = write_manifest(limit(max=3), limit("once", max=1, scope="task"))
    found = answer("check", manifest)["policies"][0]
    assert [step["kind"] for step in found["path"]["steps"]].count("task.start") == 3


def test_diff_of_a_limits_max():
    assert differences([limit(max=3)], [limit(max=5)]) == [("block", "allow", 4)]
    amounts = [[limit(max=most, sum="input.amount")] for most in (5000, 4000)]
    assert differences(*amounts) == [("allow", "block", 1)]
    assert diff([limit(max=3)], [limit(max=5)])["counts"] == []


@pytest.mark.parametrize(
    ("old", "new", "afresh"),
    [
        (limit(max=3), limit("renamed", max=3), [True]),
        (limit(max=3), limit(more={"id": 7}, max=3), [True]),
        (limit(max=3), limit(max=3, per="user.id"), [True]),
        (limit(max=3), limit(max=3, scope="all"), [True]),
        (limit(max=3, window="1h"), limit(max=3, window="1d"), [False]),
        (limit(max=3, window="1d"), limit(max=3, window="1h"), [False]),
        (limit(more={"id": 7}, max=3), limit("renamed", {"id": 7}, max=3), []),
    ],
)
def test_diff_says_when_an_edit_starts_a_count_afresh(old, new, afresh):
    found = diff([old], [new])
    assert [each["afresh"] for each in found["counts"]] == afresh
    assert found["result"] == ("different" if afresh else "same")
    assert ("starts afresh" in kyvvu("diff", "a.yaml", "b.yaml").stdout) == any(afresh)


def test_diff_of_a_mode_and_of_a_stop():
    shadow = OTHER | {"mode": "shadow"}
    assert differences([shadow], [OTHER]) == [("allow", "block", 1)]
    assert differences([OTHER | {"then": "ask"}], [shadow]) == [("ask", "allow", 1)]
    assert differences([OTHER], [OTHER | {"then": "stop"}]) == [("block", "stop", 1)]
    added = diff([OTHER], [OTHER, limit(more={"mode": "shadow"}, max=1)])
    assert (added["result"], added["shadow"]) == ("same", [{"policy": "cap", "change": "added"}])


def test_check_knows_that_a_shadow_policy_stops_nothing():
    never = write_manifest(OTHER | {"then": "stop"}, file="never.yaml")
    for more, result in [({"mode": "shadow"}, "found"), ({"then": "stop"}, "never")]:
        found = answer("check", write_manifest(OTHER | more), "--never", never)
        assert (found["policies"][0]["result"], found["never"][0]["result"]) == ("found", result)
