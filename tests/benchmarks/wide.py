"""Payloads, memory, loading, importing and `kyvvu try`, ours beside Kyvvu 0.23's."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from side_by_side import bare_environment, setting, workers, write_manifest

# label, unit, target ratio, whether each round needs a new process, job
ROWS = [
    (
        "a step with 10 KB in and out",
        "µs",
        45,
        False,
        {"what": "payload", "size": 10_000, "calls": 60},
    ),
    (
        "a step with 1 MB in and out",
        "µs",
        40,
        False,
        {"what": "payload", "size": 10**6, "calls": 10},
    ),
    ("memory for 1,000 steps of open tasks", "KB", 15, True, {"what": "memory"}),
    ("manifest on disk to first step, in a new process", "ms", 4, True, {"what": "loading"}),
    ("the same, for a second client", "ms", 4, False, {"what": "loading"}),
]


def report(label, unit, target, rounds):
    ours, peer = map(median, zip(*rounds, strict=True))
    print(
        f"| {label} | {peer:,.0f} {unit} | {ours:,.0f} {unit} | {peer / ours:.1f}x | {target}x |",
        flush=True,
    )


def one_round(pair, **job):
    ours, peer = (side(**job) for side in pair)
    if ours["verdicts"] != peer["verdicts"]:
        raise SystemExit(f"Verdicts differ in {job}")
    return ours["figure"], peer["figure"]


def wall_milliseconds(folder, *command):
    began = time.perf_counter()
    subprocess.run(
        command, cwd=folder, env=bare_environment(folder), capture_output=True, check=True
    )
    return (time.perf_counter() - began) * 1e3


def main():
    with setting(__doc__) as (options, folder):
        manifest, seeds = write_manifest(folder, 100), range(options.rounds)
        print("| At 100 policies | Kyvvu 0.23 | Ours | Ratio | Target |\n|---|--:|--:|--:|--:|")
        for label, unit, target, fresh, job in ROWS:
            rounds = []
            for batch in [[seed] for seed in seeds] if fresh else [seeds]:
                with workers("wide_worker.py", options, folder) as pair:
                    rounds += [
                        one_round(pair, manifest=manifest, seed=seed, **job) for seed in batch
                    ]
            report(label, unit, target, rounds)

        pythons = {sys.executable: "kyvvu_core", options.peer: "kyvvu"}
        imports = [(python, "-c", f"from {name} import Kyvvu") for python, name in pythons.items()]
        trials = [(Path(python).with_name("kyvvu"), "try") for python in pythons]
        for label, target, commands in (
            ("importing `Kyvvu` (wall)", 1.5, imports),
            ("`kyvvu try` (wall)", 1.3, trials),
        ):
            rounds = [
                [wall_milliseconds(folder, *each) for each in commands]
                for _ in range(4 * len(seeds))
            ]
            report(label, "ms", target, rounds)


if __name__ == "__main__":
    main()
