"""What is let out of a streamed answer that a policy's expressions read."""

import time
from itertools import pairwise

import pytest
from support import client, write_yaml

from kyvvu_core import Draft, KyvvuBlockedError

ANSWER = {"name": "answers", "kind": "step.message", "verb": "POST"}
both_ways = pytest.mark.parametrize("can_hold", [True, False], ids=["holding", "not holding"])


def streamed(policy, pieces, can_hold, **settings):
    """What the reader got before the answer was judged whole, and whether it was blocked."""
    define = {"leaks": 'input.text.contains("secret")', "signed": 'input.text.endsWith("Bye.")'}
    manifest = {"name": "m", "define": define, "policies": [ANSWER | policy]}
    kv, seen = client(policy_file=write_yaml("m.yaml", manifest), **settings), []
    with kv.runner.turn(text="Hello") as turn:
        draft = Draft(turn.outgoing, can_hold=can_hold)
        try:
            for piece in pieces:
                seen.append(draft.add(piece))
            turn.answer(draft.text)
        except KyvvuBlockedError:
            return "".join(seen), True
    assert "".join(seen) + draft.rest == "".join(pieces)
    return "".join(seen), False


@pytest.mark.parametrize(
    "policy",
    [
        {"when": 'input.text.contains("secret")'},
        {"when": 'input.text.lowerAscii().contains("secret")'},
        {"when": 'input.text.matches("s[a-e]+ret")'},
        {"when": 'input["text"].contains("secret")'},
        {"when": '["secret"].exists(word, input.text.contains(word))'},
        {"when": "leaks", "then": "ask"},
        {"when": "size(input.text) > 9"},
        {"when": 'leaks || !input.text.contains("Bye")'},
        {"require": "!leaks"},
        {"require": "leaks == false"},
        {"require": "signed && !leaks"},
        {"require": ["signed", '!input.text.contains("secret")']},
        {"require": "leaks ? false : true"},
        {"require": 'input.text.matches("^[^t]+$")'},
        {"require": 'input.text.startsWith("The secrecy")'},
        {"require": 'input.text == "The secrecy"'},
        {
            "when": "leaks",
            "rule_type": "step_requires_gate",
            "params": {"target_kinds": ["step.message"]},
            "then": "block",
        },
    ],
    ids=str,
)
@both_ways
def test_the_piece_that_breaks_an_expression_never_leaves(policy, can_hold):
    expected = "" if can_hold else "The secre"
    assert streamed(policy, "The secret is 7. Bye.", can_hold) == (expected, True)


@pytest.mark.parametrize(
    "policy",
    [
        {"require": 'input.text.contains("Bye")'},
        {"require": 'input.text.lowerAscii().contains("bye")'},
        {"require": "input.text.endsWith(agent.environment) || signed"},
        {"require": 'input.text.startsWith("Dear")'},
        {"require": r'input.text.matches("^Dear [A-Z][a-z]+\\. .*\\.$")'},
        {"require": 'input.text == "Dear Ann. Bye."'},
        {"require": "size(input.text) >= 10 && input.text.size() < 100"},
        {"require": "(signed && !leaks) // as agreed"},
        {"when": "!signed"},
        {"when": "size(input.text) < 10"},
        {"when": 'input.text.contains("Ann")', "require": "signed"},
    ],
    ids=str,
)
@both_ways
def test_an_answer_that_passes_once_it_is_whole_is_not_stopped(policy, can_hold):
    text = "Dear Ann. Bye."
    assert streamed(policy, text, can_hold) == ("" if can_hold else text, False)


@both_ways
def test_an_answer_that_ends_without_what_is_required_is_blocked(can_hold):
    assert streamed({"require": "signed"}, "Hi.", can_hold) == ("" if can_hold else "Hi.", True)


@pytest.mark.parametrize(
    "policy",
    [
        {"when": "leaks", "then": "warn"},
        {"when": "leaks", "tool": "send_email"},
        {"require": 'agent.environment != "staging"'},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::kyvvu_core.KyvvuWarning")
def test_nothing_is_held_for_an_expression_that_cannot_block_the_text(policy):
    assert streamed(policy, "A secret.", can_hold=True) == ("A secret.", False)


@pytest.mark.parametrize(
    "wrapping", [{}, {"when": 'step.verb == "POST"'}, {"then": "ask"}], ids=str
)
@both_ways
def test_a_wrapped_rule_streams_as_the_plain_one(wrapping, can_hold):
    denied = {
        "rule_type": "field_matches_regex",
        "params": {"field": "input.text", "pattern": "secret"},
    }
    policy = {"rule_type": "not", "params": {"condition": denied}, "then": "block", **wrapping}
    assert streamed(policy, "The secret is 7.", can_hold) == ("The secre", True)
    assert streamed(policy, "All is well.", can_hold) == ("All is well.", False)


@both_ways
def test_an_expression_that_fails_lets_nothing_out_though_its_rule_passes(can_hold):
    rule = {"rule_type": "field_not_empty", "params": {"field": "input.text"}, "then": "block"}
    assert streamed({"when": "user.age < 18", **rule}, "Hello.", can_hold) == ("", True)


def test_a_piece_costs_no_more_late_in_a_long_answer():
    def seconds(before):
        times = []

        def pieces():
            yield before
            for _ in range(40):
                times.append(time.perf_counter())
                yield "word "
            yield "secret"

        policy = {"when": 'input.text.lowerAscii().contains("secret") || input.text.contains("d!")'}
        assert streamed(policy, pieces(), can_hold=False)[1]
        return min(later - earlier for earlier, later in pairwise(times))

    assert seconds("a " * 200_000) < 3 * seconds("a ")
