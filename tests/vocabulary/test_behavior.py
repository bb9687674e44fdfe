import itertools

import pytest

from kyvvu_core import TASK_BOUNDARY_KINDS, VALID_COMBINATIONS, ActionKind, Behavior, Verb


def behavior(**fields):
    return Behavior(
        **{"agent_id": "a", "task_id": "t", "step_name": "x", "kind": "step.exec", **fields}
    )


def test_exactly_the_22_pairs_can_be_built():
    built = set()
    for kind, verb in itertools.product(ActionKind, [None, *Verb]):
        try:
            built.add((behavior(kind=kind.value, verb=verb).kind, verb))
        except ValueError as error:
            assert "Invalid behavior combination" in str(error)
    assert built == VALID_COMBINATIONS
    assert (len(built), len(ActionKind)) == (22, 12)
    assert {"task.start", "task.end", "task.error", "task.idle"} == TASK_BOUNDARY_KINDS


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"kind": "step.model", "verb": "GET"},
            "Invalid behavior combination: kind='step.model', verb='GET'. "
            "step.model takes no verb (omit it).",
        ),
        ({"kind": "step.message"}, "step.message takes one of these verbs: GET, POST."),
        ({"kind": "step.resource", "verb": "post"}, "verb"),
        ({"colour": "red"}, "colour"),
        ({"aag_version": "0.7.0"}, "aag_version belongs on task.start only"),
        ({"kind": "task.end", "output": {}}, "carries neither input nor output"),
        ({"task_id": "t\n"}, "task_id must be 1-100"),
        ({"meta": {"kyvvu.eval": 1}}, "reserved"),
        ({"timestamp": "2026-01-05T12:00:00"}, "timestamp"),
        ({"input": {"items": [0, 1, 2**53]}}, "input.items[2] is not I-JSON"),
        ({"properties": {"a": {"b": (1,)}}}, "properties.a.b is not I-JSON: a tuple"),
        ({"output": {"a": float("nan")}}, "output.a is not I-JSON"),
        ({"input": {1: "a"}}, "the key 1 is not text"),
        ({"input": {"a": "\U0010ffff"}}, "noncharacter"),
    ],
)
def test_what_is_outside_the_vocabulary_is_refused(fields, message):
    with pytest.raises(ValueError) as refused:
        behavior(**fields)
    assert message in str(refused.value)


def test_a_start_may_declare_its_version_and_custom_properties_pass_through():
    start = behavior(kind="task.start", aag_version="0.7.0", properties={"mine": {"é": ["😀"]}})
    assert (start.aag_version, start.properties) == ("0.7.0", {"mine": {"é": ["😀"]}})
    assert Behavior.model_validate_json(start.model_dump_json()) == start
