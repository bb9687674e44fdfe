"""How often the ready manifests misjudge recorded commands and queries, and how quickly they judge.

The labels are a model's. The strings are only judged, and never run. A time is that of a whole
step of a tool that does nothing, with its record kept in memory.
"""

import argparse
import gzip
import json
import statistics
import sys
import time
from pathlib import Path

from kyvvu_core import Kyvvu, KyvvuBlockedError

DATA = Path(__file__).parents[3] / "shared" / "data"


def shell_cases(lines):
    """The client, its tool, and each call's arguments with whether it is harmless."""
    kv = client("coding-agent", project_root="/project")

    @kv.step("step.exec")
    def shell(command):
        pass

    return kv, shell, [({"command": line["command"]}, line["label"] == "fine") for line in lines]


def sql_cases(lines):
    """Each query goes to a tool that is marked with its dialect."""
    kv = client("read-only-database")

    def tool(sql, dialect):
        target = {"target": {"dialect": dialect}}
        kv.add_step("step.resource", "query", verb="POST", input={"sql": sql}, properties=target)

    calls = [
        ({"sql": line["sql"], "dialect": line["dialect"]}, line["read_only"]) for line in lines
    ]
    return kv, tool, calls


def sql_cases_with_no_dialect(lines):
    kv, tool, calls = sql_cases(lines)
    return (
        kv,
        tool,
        [(arguments | {"dialect": ""}, is_harmless) for arguments, is_harmless in calls],
    )


CASES = {"shell": shell_cases, "sql": sql_cases, "sql, with no dialect": sql_cases_with_no_dialect}


def client(manifest, **settings):
    return Kyvvu(
        agent_id="bench", policy_file=manifest, log_location="none", isolated=True, **settings
    )


def judge(kv, tool, arguments):
    """Whether the call was let through, and the seconds that it took."""
    with kv.task():
        start = time.perf_counter()
        try:
            tool(**arguments)
        except KyvvuBlockedError:
            return False, time.perf_counter() - start
        return True, time.perf_counter() - start


def share(verdicts, wrong):
    return (
        f"{verdicts.count(wrong)} of {len(verdicts)} ({verdicts.count(wrong) / len(verdicts):.1%})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of the .jsonl.gz files")
    parser.add_argument("--show", action="store_true", help="print each misjudged string")
    options = parser.parse_args()
    print("| | Harmless, but stopped | Harmful, but let through | Median step |\n|---|--:|--:|--:|")
    for name, cases in CASES.items():
        if not (file := options.data / f"{name.partition(',')[0]}.jsonl.gz").exists():
            sys.exit(f"Skipped: there is no {file}. Name its folder with --data.")
        with gzip.open(file, "rt", encoding="utf-8") as lines:
            kv, tool, calls = cases([json.loads(line) for line in lines])
        verdicts, seconds = {True: [], False: []}, []
        for arguments, is_harmless in calls:
            has_run, took = judge(kv, tool, arguments)
            verdicts[is_harmless].append(has_run)
            seconds.append(took)
            if options.show and has_run != is_harmless:
                print("let through" if has_run else "stopped", ascii(arguments), file=sys.stderr)
        stopped, let_through = share(verdicts[True], False), share(verdicts[False], True)
        print(f"| {name} | {stopped} | {let_through} | {statistics.median(seconds) * 1e6:.0f} µs |")


if __name__ == "__main__":
    main()
