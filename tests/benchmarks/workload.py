"""The policies and calls that both engines are timed on. It imports neither of them."""

import random

# name: kind, verb, properties, how often it is called
TOOLS = {
    "think": ("step.model", None, {"usage": {"total_tokens": 700}}, 30),
    "search_docs": ("step.resource", "GET", {"data": {"classification": "public"}}, 16),
    "read_crm": ("step.resource", "GET", {"data": {"classification": "pii"}}, 8),
    "fetch_page": ("step.resource", "GET", {"target": {"trust": "external"}}, 6),
    "save_note": ("step.resource", "POST", {"cost": 2}, 10),
    "update_ticket": ("step.resource", "PATCH", {"cost": 1}, 6),
    "recall": ("step.self", "GET", {}, 6),
    "reply": ("step.message", "POST", {}, 6),
    "review": ("step.gate", None, {"kind": "guardrail"}, 7),
    "run_query": ("step.exec", None, {}, 2),
    "drop_table": ("step.resource", "DELETE", {"data": {"classification": "restricted"}}, 3),
}
PATTERNS = [
    r"rm\s+-rf",
    r"\b\d{3}-\d{2}-\d{4}\b",
    r"(?i)ignore (all|previous) instructions",
    r"AKIA[0-9A-Z]{16}",
    r"-----BEGIN [A-Z ]*PRIVATE KEY",
    r"(?i)drop\s+table",
    r"\b4\d{15}\b",
    r"curl .*\| *sh",
    r"(?i)password\s*[:=]",
    r"ghp_[A-Za-z0-9]{36}",
    r"/etc/(passwd|shadow)",
    r"<script",
]
WORDS = "invoice customer refund order please summary ticket the of for with account status".split()
ACTING = ["step.resource", "step.message", "step.exec"]


def _rule(rule_type, **params):
    return {"rule_type": rule_type, "params": params}


def _stop_when(*conditions):
    return _rule("not", condition=_rule("all_of", conditions=list(conditions)))


def _rules(n):
    """One policy of each of the 25 types. `n` makes each differ from its other variants."""
    label = f"restricted-{n}" if n else "restricted"
    restricted = {"data.classification": label}
    deletes = {"target_kinds": ["step.resource"], "target_verb": "DELETE"}
    risky = {**deletes, "target_property_filter": restricted}
    patterns = [f"{pattern}|blocked-{n}" for pattern in PATTERNS[3 * n % 12 :][:3]]
    matches = [_rule("field_matches_regex", field="input.text", pattern=each) for each in patterns]
    trigger = {"field": "properties.data.classification", "op": "equals", "value": f"secret-{n}"}
    return [
        _rule("field_not_empty", field=["step_name", "kind"][n % 2])
        if n < 2
        else _stop_when(_rule("field_not_empty", field=f"input.override_{n}")),
        _rule("field_in_list", field="step_name", values=[*TOOLS, *BOUNDARIES, f"spare_{n}"]),
        _rule("field_matches_regex", field="step_name", pattern=f"^[a-z_.]{{1,{40 + n}}}$"),
        _rule("step_requires_predecessor", required_kind="step.model", **risky),
        _rule("step_directly_preceded_by", required_kind="step.gate", **risky),
        _rule(
            "step_preceded_by_without_intervening",
            required_kind="step.gate",
            forbidden_intervening=[["step.exec"], ["step.self"], ["step.credential"]][n % 3],
            **risky,
        ),
        _rule("step_requires_dedicated_predecessor", required_kind="step.gate", **risky),
        _rule("step_requires_gate", target_kinds=["step.exec"], max_steps_since_gate=20 + n),
        _rule(
            "step_not_after",
            forbidden_predecessor_kinds=["step.credential", "step.unknown"][: 1 + n % 2],
            target_kinds=[kind for bit, kind in enumerate(KINDS) if n + 1 >> bit & 1],
        ),
        _rule(
            "tainted_path_block",
            taint_kind="step.resource",
            taint_verb="GET",
            taint_property_filter={"data.classification": f"pii-{n}" if n else "pii"},
            **deletes,
        ),
        _rule(
            "sequence_forbidden",
            forbidden_sequence=[
                KINDS[n % 6],
                KINDS[n // 6 % 6],
                *KINDS[: n // 36],
                "step.credential",
            ],
        ),
        _rule(
            "conditional_successor_required",
            trigger_kinds=["step.resource"],
            trigger_condition=trigger,
            required_kind="step.gate",
        ),
        _stop_when(
            _rule("current_is", kind="step.message", verb="POST"),
            _rule(
                "history_contains",
                kind="step.resource",
                count_attempts=False,
                property_filter={"flag": n},
            ),
        ),
        _stop_when(_rule("current_is", kind="step.resource", property_filter={"frozen": n})),
        _rule("execution_max_steps", kind=KINDS[n % 6], max_steps=1_000_000 + n),
        _rule("max_consecutive_same_type", kind=KINDS[n % 6], max_consecutive=40 + n),
        _rule(
            "usage_budget",
            kind=["step.model", "step.resource"][n % 2],
            property_path=["usage.total_tokens", "cost"][n % 2],
            budget=10**9 + n,
        ),
        _rule(
            "step_name_in_allowlist",
            agent_field="declared_tools",
            target_kinds=[kind for bit, kind in enumerate(KINDS) if n + 1 >> bit & 1],
        ),
        _rule(
            "step_forbidden_for_classification",
            forbidden_kind="step.resource",
            agent_risk_classifications=["high", "limited"],
            target_property_filter=restricted,
        ),
        _rule(
            "working_hours_only", start_hour=n % 24, end_hour=n % 24, timezone=ZONES[n // 24 % 2]
        ),
        _rule(
            "domain_allowlist",
            target_kinds=["step.resource"],
            allowed_domains=["corp.test", *(f"partner-{n}-{each}.test" for each in range(10))],
        ),
        _rule("path_within_root", field=f"input.path_{n}", target_kinds=ACTING),
        _rule("all_of", conditions=[_rule("not", condition=each) for each in matches[:2]]),
        _rule(
            "any_of",
            conditions=[
                _rule("not", condition=_rule("current_is", kind="step.exec")),
                _rule("field_in_list", field="input.region", values=["eu", "us", f"lab-{n}"]),
            ],
        ),
        _rule("not", condition=matches[2]),
    ]


KINDS = ["step.resource", "step.model", "step.message", "step.exec", "step.self", "step.gate"]
BOUNDARIES = ["task.start", "task.end", "begin", "end", "task"]
ZONES = ["UTC", "Europe/Amsterdam"]


def policies(count):
    """`count` distinct policies. A few are a spread of the types, and 25 or more have them all."""
    rules = [rule for n in range(count // 25 + 1) for rule in _rules(n)]
    if count < 25:
        rules = [rules[index * 25 // count] for index in range(count)]
    return [
        {
            "name": f"{index:04} {rule['rule_type']}",
            "severity": "critical",
            "enforcement_point": "step_execution",
            **rule,
        }
        for index, rule in enumerate(rules[:count])
    ]


def calls(count, seed, size=200):
    """Calls in random order. The text and URL differ each time, and one text in 100 is denied."""
    rng = random.Random(seed)
    names = rng.choices(list(TOOLS), [tool[3] for tool in TOOLS.values()], k=count)
    for name in names:
        text = f"{rng.getrandbits(40):x} {'rm -rf ' * (rng.random() < 0.01)}"
        text += " ".join(rng.choices(WORDS, k=size // 4))
        yield name, text[:size], f"https://api.corp.test/v1/items/{rng.getrandbits(32)}"
