"""Seeded random policies and steps over a small alphabet, so that they often meet."""

import os

from model import Entry, Expression, boolean, either, equals, key_of, number
from support import rule

from kyvvu_core.rules import RULE_TYPES as DECLARED

PAIRS = [
    *[("step.resource", verb) for verb in ("GET", "POST", "DELETE")],
    ("step.message", "POST"),
    ("step.message", "GET"),
    ("step.model", None),
    ("step.exec", None),
    ("step.gate", None),
    ("step.gate", None),
    ("task.idle", None),
]
ROUNDS = int(os.environ.get("ANALYSIS_ROUNDS", 24))
"""Scales the random cases of `check`, `diff` and `replay`. CI runs more."""
KINDS = sorted({kind for kind, _ in PAIRS})
RULE_TYPES = list(DECLARED)
LEAF_TYPES = [name for name in RULE_TYPES if name not in ("all_of", "any_of", "not")]
NAMES = ["read", "write", "run"]
VALUES = [None, "", " ", "pii", "rm -rf", ["pii", "x"], ["rm", "-rf"], {"pii": 1}, 0, 1, True, 1.0]
VALUES += ["pii\n", ["pii\r\n"]]
HOSTS = [
    "a.test",
    "https://x.a.test/p",
    "b.test/?u=https://a.test",
    "u@A.test.:80",
    "/srv/a",
    "../x",
    7,
]
AMOUNTS = [*[1, 2.5, "3", 0.1, 0.2, "0.7", None] * 3, -1, True, "many"]
FIELDS = ["input.v", "properties.label", "step_name", "verb", "kind"]
OUTPUTS = [
    *[{"status": "success"}, {"status": "success", "decision": "pass"}] * 3,
    {"decision": "deny"},
    {"status": "failed", "decision": "pass"},
    {"status": "blocked"},
    {"status": {"code": 200}, "label": "pii"},
    {"label": ["pii"], "decision": "pass"},
]
TARGETS = [
    *["a@b.co", "A@B.co", "a@b.com", "x@b.co, a@b.co", "Zoe\u0308  K", "zo\u00eb k", "13", 13],
    *["https://A.test/x", "a.test/x/", "a.test/X", "www.a.test", "", None, True],
]
RESULTS = [None, "", "id: 13", {"id": 13}, {"id": "13"}, [{"type": "text", "text": "13"}]]
SENTENCES = ["{}", "To '{}'.", "({}), please", "x{}", "{}.uk", "{}/y", "me+{}", "see {} and"]
TYPES = ["email", "email", "url", "file_id", "password"]


def random_targets(rng):
    one, two = rng.choices(TARGETS, k=2)
    return rng.choice([one, one, [one, [two]], {"id": one}, [{"id": one}, {"id": two}]])


def random_text(rng):
    chosen = rng.sample(TARGETS, rng.randint(0, 5))
    return " ".join(rng.choice(SENTENCES).format(each) for each in chosen)


def random_output(rng):
    result = [random_targets(rng) for _ in range(rng.randint(0, 4))]
    return {**rng.choice(OUTPUTS), "result": rng.choice([result, rng.choice(RESULTS)])}


def random_provenance(rng):
    def some(make, least=0):
        return {name: make() for name in rng.sample(NAMES, rng.randint(least, 2))}

    def sink():
        return {
            "args": {rng.choice(["to", "to", "to.id", "cc"]): rng.choice(TYPES)},
            "links_in": ["text"] * (rng.random() < 0.3),
            "user_only": rng.random() < 0.3,
        }

    return {
        "sinks": some(sink, least=1),
        "sources": some(lambda: {".": rng.choice(TYPES), "id": rng.choice(TYPES)}),
        "untrusted": rng.sample(NAMES, rng.randint(0, 1)),
        "secrets": some(lambda: [rng.choice([".", "id"])]) if rng.random() < 0.4 else {},
        "allow": {"email": rng.sample(["*@b.co", "1*"], rng.randint(0, 1))},
        "untargeted": rng.choice(["allow", "violate"]),
    }


def random_step(rng):
    kind, verb = rng.choice(PAIRS)
    properties = {
        "label": rng.choice(VALUES),
        "cost": rng.choice(AMOUNTS),
        "target": {"host": rng.choice(HOSTS)},
        "kind": rng.choice(["human", "guardrail"]),
        "task": {"reason": "turn_end"},
    }
    properties = {key: value for key, value in properties.items() if rng.random() < 0.7}
    input = {"v": rng.choice(VALUES), "to": random_targets(rng), "text": random_text(rng)}
    input = None if kind == "task.idle" else input
    return Entry(kind, verb, rng.choice(NAMES), properties, input)


def random_rule(rng, rule_type, depth=0):
    def maybe(**params):
        return {key: value for key, value in params.items() if rng.random() < 0.4}

    def kinds(least=1):
        return rng.sample(KINDS, rng.randint(least, 3))

    def child():
        return random_rule(rng, rng.choice(RULE_TYPES if depth < 2 else LEAF_TYPES), depth + 1)

    def label():
        return {"label": rng.choice(["pii", "pii", 1, None])}

    def output():
        field = {rng.choice(["result.id", "result.id.n"]): rng.choice([13, None])}
        return rng.choice([label(), field, {**label(), **field}])

    def verb(name, pair):
        return maybe(**{name: pair[1]}) if pair[1] else {}

    one, other = rng.choice(PAIRS), rng.choice(PAIRS)
    targets = {"target_kinds": [other[0], *kinds(0)], **verb("target_verb", other)}
    earlier = {"required_kind": one[0], **targets, **maybe(target_property_filter=label())}
    guardrails = maybe(count_guardrails=False)
    earlier |= guardrails if one[0] == "step.gate" else {}
    field = rng.choice(FIELDS)
    params = {
        "field_not_empty": lambda: {"field": field},
        "field_in_list": lambda: {"field": field, "values": rng.sample([*VALUES, *NAMES], 6)},
        "field_matches_regex": lambda: {
            "field": field,
            "pattern": rng.choice([r"rm\s+-rf", "^pii$", "^$", "e", "True|1"]),
        },
        "step_requires_predecessor": lambda: earlier,
        "step_directly_preceded_by": lambda: earlier,
        "step_preceded_by_without_intervening": lambda: {
            **earlier,
            "forbidden_intervening": kinds(0),
        },
        "step_requires_dedicated_predecessor": lambda: earlier,
        "step_requires_gate": lambda: {
            **targets,
            **guardrails,
            **maybe(
                gate_kind="human", gate_decision="deny", max_steps_since_gate=rng.randint(1, 4)
            ),
        },
        "step_not_after": lambda: {**targets, "forbidden_predecessor_kinds": kinds()},
        "tainted_path_block": lambda: {
            **targets,
            "taint_kind": one[0],
            **verb("taint_verb", one),
            **maybe(taint_property_filter=label(), taint_output_filter=output()),
        },
        "sequence_forbidden": lambda: {
            "forbidden_sequence": rng.choices(KINDS, k=rng.randint(1, 4))
        },
        "conditional_successor_required": lambda: {
            "trigger_kinds": kinds(2),
            "trigger_condition": {
                "field": field,
                "op": rng.choice(["equals", "contains"]),
                "value": rng.choice(["pii", "e", "read", None, 1]),
            },
            **rng.choice(
                [
                    {"required_kind": "step.gate"},
                    {"required_kind": one[0]},
                    {"forbidden_kinds": kinds()},
                ]
            ),
        },
        "history_contains": lambda: {
            "kind": one[0],
            "count_attempts": rng.random() < 0.5,
            **verb("verb", one),
            **maybe(property_filter=label(), output_filter=output()),
        },
        "current_is": lambda: {
            "kind": one[0],
            **verb("verb", one),
            **maybe(property_filter=label()),
        },
        "execution_max_steps": lambda: {
            "kind": one[0],
            "max_steps": rng.randint(0, 3),
            **verb("verb", one),
            **maybe(step_name="run"),
        },
        "max_consecutive_same_type": lambda: {"kind": one[0], "max_consecutive": rng.randint(0, 2)},
        "usage_budget": lambda: {
            "kind": one[0],
            "property_path": "cost",
            "budget": rng.randint(0, 6),
        },
        "step_name_in_allowlist": lambda: {
            "agent_field": "declared_tools",
            **maybe(target_kinds=kinds()),
        },
        "step_forbidden_for_classification": lambda: {
            "forbidden_kind": one[0],
            "agent_risk_classifications": rng.sample(["minimal", "limited", "high"], 2),
            **verb("forbidden_verb", one),
            **maybe(target_property_filter=label()),
        },
        "working_hours_only": lambda: {
            "start_hour": rng.randint(0, 23),
            "end_hour": rng.randint(0, 24),
            **maybe(timezone="Asia/Tokyo"),
        },
        "domain_allowlist": lambda: {
            "target_kinds": kinds(),
            "allowed_domains": rng.sample(["a.test", "b.test", "*.a.test"], rng.randint(0, 2)),
        },
        "path_within_root": lambda: maybe(
            target_kinds=kinds(), target_verbs=["POST"], field="input.v"
        ),
        "argument_provenance": lambda: random_provenance(rng),
        "all_of": lambda: {"conditions": [child() for _ in range(rng.randint(1, 3))]},
        "any_of": lambda: {"conditions": [child() for _ in range(rng.randint(1, 3))]},
        "not": lambda: {"condition": child()},
    }[rule_type]()
    return rule(rule_type, **params)


def random_policy(rng, name, rule_type=None):
    written = random_rule(rng, rule_type or rng.choice(RULE_TYPES))
    if rng.random() < 0.3:
        written = rule("not", condition=written)
    return {
        "name": name,
        "severity": "critical" if rng.random() < 0.15 else rng.choice(["low", "medium", "high"]),
        "enforcement_point": "step_execution",
        "risk_classification": rng.choice([None, None, None, "high"]),
        **written,
    }


SHOP_TOOLS = ["get_order", "Get-Order", "getOrder", "list_orders", "refund", "refund", "think"]
IDS = ["a", "a", "b", "b", 7, 7.0, "7", None]
TOTALS = [5, 100, 200, 200.0, 250, 900.5, "250", None]
SELECTORS = [
    *[{"tool": tool} for tool in ("refund", "REFUND", "get_*", ["refund", "list orders"])],
    {"kind": "step.resource"},
    {"kind": ["step.resource", "task.idle"], "verb": ["POST", "DELETE"]},
    {"kind": ["step.model", "task.idle"]},
    {"tool": "*order*", "verb": "GET"},
    {},
]
DEFINES = {
    "is_large": Expression(
        "input.amount > most", lambda s: number(s.argument("amount")) > s.defined("most")
    ),
    "this_order": Expression("order(input.id)", lambda s: s.look_up("order", s.argument("id"))),
}
CONDITIONS = {
    "input.amount > 200": lambda s: number(s.argument("amount")) > 200,
    "input.amount * 2.0 <= 400": lambda s: number(s.argument("amount")) * 2 <= 400,
    "input.force == true": lambda s: equals(s.argument("force"), True),
    "input.force": lambda s: boolean(s.argument("force")),
    'input.id in ["a", "7"]': lambda s: any(equals(s.argument("id"), each) for each in "a7"),
    "has(input.force)": lambda s: "force" in (s.step.input or {}),
    'step.verb == "POST"': lambda s: s.step.verb == "POST",
    "is_large": lambda s: s.defined("is_large"),
    "said(input.id)": lambda s: s.said(s.argument("id")),
    "this_order != null": lambda s: s.defined("this_order") is not None,
    "input.amount <= this_order.total + 0.0": lambda s: (
        number(s.argument("amount")) <= number(key_of(s.defined("this_order"), "total"))
    ),
    "size(order.values()) < 2": lambda s: len(s.values("order")) < 2,
    "customer() == input.id": lambda s: s.look_up("customer") == s.argument("id"),
    "customer() == null": lambda s: s.look_up("customer") is None,
    "paid([input.id, 1]) == null": lambda s: s.look_up("paid", [s.argument("id"), 1]) is None,
    "paid([input.id, 1]) > 150": lambda s: number(s.look_up("paid", [s.argument("id"), 1])) > 150,
}
_RESULT_ID = Expression("result.id", lambda s: key_of(s.result, "id"))
_INPUT_ID = Expression("input.id", lambda s: s.argument("id"))
_IS_LARGE = Expression("result.total >= 200", lambda s: number(key_of(s.result, "total")) >= 200)
_EACH_ORDER = {
    "each": Expression("result.orders", lambda s: key_of(s.result, "orders")),
    "key": Expression("item.id", lambda s: key_of(s.item, "id")),
    "value": Expression("item", lambda s: s.item),
}
_PAYMENT = {
    "key": Expression("[input.id, 1.0]", lambda s: [s.argument("id"), 1]),
    "value": Expression("input.amount", lambda s: s.argument("amount")),
}
REMEMBER = {
    "order": [
        {"tool": "get_order", "key": _RESULT_ID},
        {"tool": ["get_order", "refund"], "key": _INPUT_ID, "when": _IS_LARGE},
        {"tool": "get_order", "key": _RESULT_ID, "first": True},
        {"tool": "list_*", **_EACH_ORDER},
        {"verb": "GET", "kind": "step.resource", **_EACH_ORDER, "first": True},
    ],
    "customer": [
        {"tool": "get_order", "value": _RESULT_ID, "first": True},
        {"tool": "list_orders", "value": _INPUT_ID, "first": True},
        {"tool": "refund", "value": _INPUT_ID},
    ],
    "paid": [{"tool": "refund", **_PAYMENT}, {"verb": "POST", **_PAYMENT, "first": True}],
}
# These judge the same after a restart, as they read no payload of an earlier step.
WRAPPED_TYPES = ["step_not_after", "execution_max_steps", "step_requires_predecessor"]


def some_of(rng, **choices):
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.9}


def random_shop_step(rng):
    pairs = [*[("step.resource", "GET"), ("step.resource", "POST")] * 4, *PAIRS]
    (kind, verb), name = rng.choice(pairs), rng.choice(SHOP_TOOLS)
    input = some_of(rng, id=IDS, amount=TOTALS, force=[True, True, False, False, "true", None])
    input["text"] = rng.choice(["Refund A, please.", "It is 7", "b", "ab", "17"])
    return Entry(kind, verb, name, {}, None if kind == "task.idle" else input)


def random_shop_output(rng):
    def order():
        return some_of(rng, id=IDS, total=TOTALS)

    result = {**order(), "orders": rng.choice([[order(), order()], [order()], [], "none"])}
    status = rng.choice(["success"] * 5 + ["failed"])
    return {"status": status, "decision": "pass", "result": result}


def random_condition(rng, depth=0):
    if depth == 2 or rng.random() < 0.6:
        return Expression(*rng.choice(list(CONDITIONS.items())))
    one, other = sides = [random_condition(rng, depth + 1) for _ in range(2)]
    return rng.choice(
        [
            Expression(f"!({one})", lambda s: not one.meaning(s)),
            Expression(f"({one}) || ({other})", lambda s: either(s, sides, deciding=True)),
            Expression(f"({one}) && ({other})", lambda s: either(s, sides, deciding=False)),
        ]
    )


def random_short_policy(rng, name):
    policy = {"name": name, **rng.choice(SELECTORS)}
    if rng.random() < 0.5 or len(policy) == 1:
        policy["when"] = random_condition(rng)
    body = rng.choice(
        [
            {"require": random_condition(rng)},
            {"require": [random_condition(rng), random_condition(rng)]},
            random_rule(rng, rng.choice(WRAPPED_TYPES)),
            {},
        ]
    )
    # Most only warn, so that steps run and leave something to remember.
    return {**policy, **body, "then": rng.choice(["warn"] * 10 + ["ask", "block"])}


def random_manifest(rng):
    """One policy always uses `said`, so that the user's words are kept from the start."""
    said = Expression("said(input.id)", CONDITIONS["said(input.id)"])
    return {
        "name": "shop",
        "define": {"most": rng.choice([100, 200]), **DEFINES},
        "remember": {name: rng.sample(each, rng.randint(1, 2)) for name, each in REMEMBER.items()},
        "policies": [
            *(random_short_policy(rng, f"p{index}") for index in range(8)),
            {"name": "said", "tool": "refund", "require": said, "then": "warn"},
        ],
    }
