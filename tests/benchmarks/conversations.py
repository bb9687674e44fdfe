"""What one more turn of a long conversation costs, above the same turn with no Kyvvu.

Twelve patterns are denied in `input.text`. `--before PYTHON` compares with the release that is
installed there, in alternating rounds. Stops if any step is blocked.
"""

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import workload
from side_by_side import Worker

# The worker's name for it, its length, the turns in a round, and whether the release has it.
ROWS = {
    "the decorator": ("decorator", 2000, 7, False),
    "LangChain, a model": ("langchain", 2000, 7, True),
    "LangChain, a model, a new task for each turn": ("langchain_with_no_thread", 2000, 7, True),
    "LangGraph": ("langgraph", 2000, 5, True),
    "OpenAI Agents SDK": ("openai_agents", 2000, 5, False),
    "Pydantic AI": ("pydantic_ai", 2000, 5, False),
    "CrewAI, a whole kickoff of 250 calls": ("crewai", 250, 1, True),
}


def write_manifest(folder):
    policies = [
        {
            "name": f"pattern {number}",
            "severity": "critical",
            "enforcement_point": "step_execution",
            "rule_type": "not",
            "params": {
                "condition": {
                    "rule_type": "field_matches_regex",
                    "params": {"field": "input.text", "pattern": pattern},
                }
            },
        }
        for number, pattern in enumerate(workload.PATTERNS)
    ]
    path = folder / "patterns.yaml"
    path.write_text(json.dumps({"name": "bench", "policies": policies}))
    return str(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", help="the Python of an environment that has the release")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        manifest = write_manifest(folder)
        pythons = filter(None, [sys.executable, options.before])
        workers = [Worker(each, "conversations_worker.py", "", folder) for each in pythons]
        for worker in workers:
            stack.enter_context(worker.process)
        print("| One more turn in | With no Kyvvu | We add | The release adds | Ratio |")
        print("|---|--:|--:|--:|--:|")
        for title, (framework, length, turns, is_released) in ROWS.items():
            job = {"framework": framework, "length": length, "turns": turns}
            sides = workers if is_released else workers[:1]
            bare, extra = [], [[] for _ in sides]
            for _ in range(options.rounds):
                for worker, added in zip(sides, extra, strict=True):
                    bare.append(worker(**job, manifest=None))
                    added.append(worker(**job, manifest=manifest) - bare[-1])
            ours, *before = map(statistics.median, extra)
            beside = f"{before[0]:.1f} ms | {before[0] / ours:.1f}x" if before else " | "
            print(f"| {title} | {statistics.median(bare):.1f} ms | {ours:.1f} ms | {beside} |")


if __name__ == "__main__":
    main()
