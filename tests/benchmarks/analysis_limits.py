"""CPU seconds and memory of `kyvvu diff` on manifests that reach a search's limits."""

import json
import os
import subprocess
import sys
import tempfile

from analysis import written


def rule(rule_type, **params):
    return {"rule_type": rule_type, "params": params}


def all_of(*conditions):
    return rule("all_of", conditions=list(conditions))


def any_of(*conditions):
    return rule("any_of", conditions=list(conditions))


def at_most(count, name=None):
    return rule("execution_max_steps", kind="step.exec", max_steps=count, step_name=name)


def seen(number):
    wanted = {f"p{number}": 1}
    return rule("history_contains", kind="step.exec", count_attempts=True, property_filter=wanted)


def matches(number, field="input.text"):
    return rule("field_matches_regex", field=field, pattern=f"word{number}(a|b|c|d)[a-z0-9]+x")


def hosts(count):
    domains = [f"host{number}.test" for number in range(count)]
    return rule("domain_allowlist", target_kinds=["step.resource"], allowed_domains=domains)


def listed(count):
    return rule("field_in_list", field="input.to", values=[f"v{n}" for n in range(count)])


def pairs(count):
    return any_of(
        *(all_of(matches(n, f"input.a{n}"), matches(n, f"input.b{n}")) for n in range(count))
    )


COUNTS = [at_most(1000, name) for name in "abc"]
CASES = {
    "a path of 5,000 steps": (at_most(4999), at_most(5000)),
    "a longer path": (at_most(10**6), at_most(10**6 + 1)),
    "three counts of 1,000": (all_of(*COUNTS), all_of(*COUNTS, at_most(1001, "a"))),
    "24 taints": (any_of(*map(seen, range(24))), any_of(*map(seen, range(23)))),
    "24 pairs of fields": (pairs(24), pairs(23)),
    "5,000 patterns": (any_of(*map(matches, range(5000))), any_of(*map(matches, range(4999)))),
    "10,000 hosts": (hosts(10_000), hosts(9_999)),
    "50,000 listed values": (listed(50_000), listed(49_999)),
}


def main(options):
    for title, rules in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            entry = {"name": "p", "severity": "critical", "enforcement_point": "step_execution"}
            old, new = (written(folder, n, [{**entry, **each}]) for n, each in enumerate(rules))
            command = [sys.executable, "-m", "kyvvu_core", "diff", old, new, "--json", *options]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
                report = json.load(child.stdout)
                usage = os.wait4(child.pid, 0)[2]
        reasons = [each["reason"] for each in report["unknown"]]
        print(
            f"{title:<22} {usage.ru_utime + usage.ru_stime:5.1f} s {usage.ru_maxrss / 1024:5.0f} MB"
            f"  {report['result']} {reasons[:1]}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
