"""Our whole step beside Cedar's decision alone, on 100 stateless rules. Needs `cedarpy`."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

import cedarpy
import workload
from steps_worker import governed_tools, run


def equivalent_rules(number):
    """One rule in our words and in Cedar's."""
    name = list(workload.TOOLS)[number % len(workload.TOOLS)]
    word = "rm -rf" if number == 0 else f"forbidden-{number}"
    conditions = [
        ({"field": "input.text", "pattern": word}, f'context.text like "*{word}*"'),
        (
            {"field": "input.url", "pattern": f"^https://bad-{number}[.]test/"},
            f'context.url like "https://bad-{number}.test/*"',
        ),
        (
            {"field": "input.region", "values": [f"zone-{number}", "xx"]},
            f'["zone-{number}", "xx"].contains(context.region)',
        ),
        ({"field": "step_name", "values": ["drop_table"]}, 'action == Action::"drop_table"'),
    ]
    params, cedar = conditions[number % 3 if number != 1 else 3]
    tests = [
        {
            "rule_type": "field_in_list" if "values" in params else "field_matches_regex",
            "params": params,
        }
    ]
    scope = "action"
    if number >= 25:
        tests.append(
            {"rule_type": "field_in_list", "params": {"field": "step_name", "values": [name]}}
        )
        scope = f'action == Action::"{name}"'
    ours = {
        "name": f"rule {number}",
        "rule_type": "not",
        "params": {"condition": {"rule_type": "all_of", "params": {"conditions": tests}}},
        "severity": "critical",
        "enforcement_point": "step_execution",
    }
    return ours, f"forbid (principal, {scope}, resource) when {{ {cedar} }};"


def cedar_round(policies, entities, calls):
    requests = [
        {
            "principal": 'Agent::"bench"',
            "action": f'Action::"{name}"',
            "resource": 'Tool::"any"',
            "context": {"text": text, "url": url, "region": "eu"},
        }
        for name, text, url in calls
    ]
    began = time.process_time()
    allowed = [cedarpy.is_authorized(request, policies, entities).allowed for request in requests]
    return time.process_time() - began, allowed


def main():
    ours, theirs = zip(*map(equivalent_rules, range(100)), strict=True)
    policies = cedarpy.PolicySet.from_str(
        "\n".join(["permit (principal, action, resource);", *theirs])
    )
    entities = cedarpy.Entities.from_json_str("[]")
    with tempfile.TemporaryDirectory() as folder:
        (manifest := Path(folder, "stateless.yaml")).write_text(
            json.dumps({"name": "stateless", "policies": ours})
        )
        kv, tools, blocked = governed_tools("kyvvu_core", str(manifest))
        rounds = []
        for seed in range(7):
            calls = list(workload.calls(2000, seed))
            with kv.task():
                took, blocks = run(tools, blocked, calls)
            cedar_took, allowed = cedar_round(policies, entities, calls)
            if allowed != [block is None for block in blocks] or all(allowed):
                raise SystemExit("Verdicts differ, or nothing was blocked")
            rounds.append((took / len(calls) * 1e6, cedar_took / len(calls) * 1e6))
    step, decision = map(median, zip(*rounds, strict=True))
    print(
        f"Cedar's decision: {decision:.1f} µs. Our whole step: {step:.1f} µs, "
        f"{decision / step:.1f}x (target 2x)"
    )


if __name__ == "__main__":
    main()
