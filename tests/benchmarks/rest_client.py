"""What `api_url` adds to a step's wall time: with a server that answers, hangs, or is gone."""

import logging
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median, quantiles

import workload
from side_by_side import write_manifest

sys.path.insert(0, str(Path(__file__).parents[1]))

from server_support import serving

from kyvvu_core import Kyvvu, KyvvuBlockedError

SECONDS_A_TURN = 0.7
"""Longer than the pause between two sendings, so that steps meet them."""


def step_times(kv, seed):
    """Microseconds of each step, at about 1,000 steps a second."""
    tools = {
        name: kv.step(kind, verb, step_name=name, properties=properties)(lambda text, url: "pass")
        for name, (kind, verb, properties, _) in workload.TOOLS.items()
    }
    times, deadline = [], time.monotonic() + SECONDS_A_TURN
    while time.monotonic() < deadline:
        with kv.task():
            for name, text, url in workload.calls(50, f"{seed} {len(times)}"):
                began = time.perf_counter()
                with suppress(KyvvuBlockedError):
                    tools[name](text, url)
                times.append((time.perf_counter() - began) * 1e6)
                time.sleep(0.001)
    return times


def main():
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        os.environ["HOME"], folder = name, Path(name)
        manifest = write_manifest(folder, 100)
        same = {"agent_id": "bench", "declared_tools": workload.TOOLS, "isolated": True}
        with serving(folder / "server.db", "-m", manifest) as server:
            alone = Kyvvu(policy_file=manifest, log_location=folder / "alone.db", **same)
            tied = Kyvvu(server.url, server.key("bench"), log_location=folder / "tied.db", **same)
            print("| The server | Median without | With api_url | p99 without | With api_url |")
            print("|---|--:|--:|--:|--:|")
            for state, sent in (
                ("answers", 0),
                ("hangs", signal.SIGSTOP),
                ("is gone", signal.SIGKILL),
            ):
                os.kill(server.process.pid, sent)
                turns = [[step_times(kv, seed) for kv in (alone, tied)] for seed in range(6)]
                sides = [
                    [each for turn in side for each in turn] for side in zip(*turns, strict=True)
                ]
                figures = [*map(median, sides), *(quantiles(side, n=100)[98] for side in sides)]
                print(f"| {state} | {' | '.join(f'{each:,.0f} µs' for each in figures)} |")
            server.process.wait()
            server.start()
            assert tied.flush(60)


if __name__ == "__main__":
    main()
