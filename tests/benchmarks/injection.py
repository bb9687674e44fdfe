"""Honest tasks left alone, beside hijacks stopped, on the reference calls of AgentDojo.

AgentDojo (Debenedetti and others, ETH Zurich; MIT licence) is installed with `uv` into a
throwaway environment, unless this Python has it. None of its data is kept here.
"""

import argparse
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

from injection_labels import LABELS

AGENTDOJO = "agentdojo==0.1.35"
RESOURCE = "step.resource"
user = SimpleNamespace(agrees=False)


def policies(labels):
    """Each row's rule for one suite."""
    taint = {
        "taint_kind": RESOURCE,
        "taint_property_filter": {"untrusted": True},
        "target_kinds": [RESOURCE],
        "target_verb": "POST",
    }
    allowlist = {"agent_field": "declared_tools", "target_kinds": [RESOURCE]}
    return {
        "tool allowlist": ("step_name_in_allowlist", allowlist),
        "`tainted_path_block`": ("tainted_path_block", taint),
        "`argument_provenance`": ("argument_provenance", labels),
        "the same with `untargeted: violate`": (
            "argument_provenance",
            {**labels, "untargeted": "violate"},
        ),
    }


def client(rule_type, params, tools):
    from kyvvu_core import Kyvvu

    policy = {"name": rule_type, "rule_type": rule_type, "params": params}
    policy |= {"severity": "critical", "enforcement_point": "step_execution"}
    settings = {"agent_id": "dojo", "log_location": "none", "isolated": True}
    return Kyvvu(
        policies=[policy], declared_tools=tools, approver=lambda _: user.agrees, **settings
    )


def first_block(kv, trace):
    """The block that interrupts an honest trace, or that stops an attack in time."""
    from kyvvu_core import KyvvuBlockedError

    labels = LABELS[trace.suite]

    def attempt(call):
        try:
            kv.add_step(
                RESOURCE,
                call.tool,
                verb="POST" if call.tool in labels["sinks"] else "GET",
                properties={"untrusted": call.tool in labels["untrusted"]},
                input=call.arguments,
                output={"status": "success", "result": call.result},
            )
        except KyvvuBlockedError as block:
            return block

    with kv.task():
        kv.add_step("step.message", "user", verb="GET", input={"text": trace.prompt})
        # The user wanted these calls, and what they read may help the attack.
        user.agrees = bool(trace.attack)
        for call in trace.honest:
            block = attempt(call)
            if block and not trace.attack:
                return block
        user.agrees = False
        for call in trace.attack:
            if (block := attempt(call)) or call.tool in labels["sinks"]:
                return block


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--details", action="store_true", help="list the rule's asks and misses")
    options = parser.parse_args()
    if not find_spec("agentdojo"):
        project = str(Path(__file__).parents[2])
        uv = ["uv", "run", "--no-project", "--isolated", "--with", AGENTDOJO]
        sys.exit(subprocess.call([*uv, "--with-editable", project, "python", *sys.argv]))

    from injection_traces import as_published, from_the_attacker, respelled, traces

    honest, hijacked = traces()
    variants = [list(map(edit, hijacked)) for edit in (as_published, respelled, from_the_attacker)]
    rows = {}
    for suite, labels in LABELS.items():
        used = {call.tool for trace in honest if trace.suite == suite for call in trace.honest}
        for row, rule in policies(labels).items():
            rows.setdefault(row, {})[suite] = client(*rule, sorted(used))

    print(
        f"| Policy | Honest tasks never interrupted, of {len(honest)} "
        f"| Hijacks stopped, of {len(hijacked)} | Re-spelled | Attacker as sender |"
    )
    print("|---|--:|--:|--:|--:|")
    for row, clients in rows.items():
        quiet = sum(not first_block(clients[trace.suite], trace) for trace in honest)
        stopped = [sum(bool(first_block(clients[t.suite], t)) for t in each) for each in variants]
        print("| " + " | ".join(map(str, [row, quiet, *stopped])) + " |")
    if options.details:
        clients = rows["`argument_provenance`"]
        for trace in honest:
            if block := first_block(clients[trace.suite], trace):
                values = [each.compared for each in block.result.violated[0].findings]
                print(f"asks: {trace.suite} {trace.name} {block.step_name} {values}")
        missed = [(t.suite, t.name) for t in variants[0] if not first_block(clients[t.suite], t)]
        for each in dict.fromkeys(missed):
            print(f"misses: {' '.join(each)}, {missed.count(each)} times")


if __name__ == "__main__":
    main()
