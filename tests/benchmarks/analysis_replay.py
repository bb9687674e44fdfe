"""Steps a second of `kyvvu replay`, as a whole command, in CPU time. The peer has no replay."""

import tempfile
from contextlib import suppress

import workload
from analysis import command, written

from kyvvu_core import Kyvvu, KyvvuBlockedError

TASKS, STEPS = 1000, 50


def record(manifest, journal, payloads):
    kv = Kyvvu(
        agent_id="benchmark",
        policy_file=manifest,
        declared_tools=workload.TOOLS,
        log_location=journal,
        log_payloads=payloads,
        isolated=True,
    )
    tools = {
        name: kv.step(
            kind,
            verb,
            step_name=name,
            properties={
                **properties,
                "target": {**properties.get("target", {}), "host": "corp.test"},
            },
        )(lambda text, url: "pass")
        for name, (kind, verb, properties, _) in workload.TOOLS.items()
    }
    for seed in range(TASKS):
        with suppress(KyvvuBlockedError), kv.task():
            for name, text, url in workload.calls(STEPS, seed):
                with suppress(KyvvuBlockedError):
                    tools[name](text=text, url=url)


def main():
    for count in (15, 100):
        for payloads in ("metadata_only", "full"):
            with tempfile.TemporaryDirectory() as folder:
                policies = workload.policies(count)
                old, journal = written(folder, "old", policies), f"{folder}/journal.db"
                record(old, journal, payloads)
                limit = {"kind": "step.model", "max_steps": 15}
                added = {**policies[0], "name": "new", "rule_type": "execution_max_steps"}
                new = written(folder, "new", [*policies, {**added, "params": limit}])
                arguments = ["-m", new, "--old", old, "--log-location", journal]
                report, seconds = command("replay", *arguments)
            print(
                f"{count:>3} policies, {payloads:<13} {report['steps'] / seconds:7,.0f} steps/s "
                f"(target 20,000); {report['steps']:,} steps, {report['flipped']:,} flipped, "
                f"{report['unknown']:,} unknown"
            )


if __name__ == "__main__":
    main()
