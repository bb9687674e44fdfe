"""CPU seconds of `kyvvu check` and `kyvvu diff`, as whole commands. The peer has neither."""

import json
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import workload
import yaml

from kyvvu_core.policies.manifest import BASELINE, bundled_manifests


def command(*arguments):
    """The JSON that it printed, and the seconds that it took."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(
        [sys.executable, "-m", "kyvvu_core", *arguments, "--json"], capture_output=True
    )
    if not done.stdout:
        raise SystemExit(done.stderr.decode())
    return json.loads(done.stdout), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def written(folder, name, policies):
    file = Path(folder, f"{name}.yaml")
    file.write_text(yaml.safe_dump({"name": "benchmark", "policies": policies}))
    return str(file)


def check(title, target, *manifests):
    report, seconds = command("check", *manifests)
    results = dict(Counter(policy["result"] for policy in report["policies"]))
    print(f"check {title:<24} {seconds:6.2f} s (target {target})  {results}")


def edits(policies):
    """Each of the first 25, one of every type: dropped, made a warning, and swapped for another."""
    spare = workload.policies(len(policies) + 25)[len(policies) :]
    for index, policy in enumerate(policies[:25]):
        warning, other = {**policy, "severity": "high"}, {**spare[index], "name": policy["name"]}
        for how, new in (("dropped", []), ("warning", [warning]), ("swapped", [other])):
            yield f"{policy['name']} {how}", [*policies[:index], *new, *policies[index + 1 :]]


def main():
    check("baseline", 2, *BASELINE)
    for name in bundled_manifests():
        check(name, 2, name)
    with tempfile.TemporaryDirectory() as folder:
        policies = workload.policies(100)
        old = written(folder, "old", policies)
        check("100 policies", 30, old)
        rows = []
        for title, edited in edits(policies):
            report, seconds = command("diff", old, written(folder, "new", edited))
            rows.append((seconds, title, report["result"]))
    rows.sort()
    print(f"diff, {len(rows)} edits to 100 policies: {dict(Counter(row[2] for row in rows))}")
    print(f"  median {rows[len(rows) // 2][0]:.2f} s (target 2); the slowest, and the unknown:")
    for seconds, title, result in rows:
        if result == "unknown" or seconds >= rows[-3][0]:
            print(f"  {seconds:6.2f} s  {title}: {result}")


if __name__ == "__main__":
    main()
