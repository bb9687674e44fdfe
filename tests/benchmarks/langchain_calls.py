"""The cost of a LangChain tool call above a handler that does nothing, ours beside Kyvvu 0.23's.

Stops if any verdict differs.
"""

import workload
from side_by_side import setting, workers, write_manifest
from steps import compare

PEER_PACKAGES = ("kyvvu-langchain==0.1.0", "langchain-core")
# policies, steps of history, calls timed in each task, tasks in each round, target ratio
ROWS = [(100, 50, 60, 8, "30x"), (100, 1000, 200, 1, "")]


def main():
    workload.BOUNDARIES += ["chain", "user_input", "agent_response"]
    with (
        setting(__doc__, *PEER_PACKAGES) as (options, folder),
        workers("langchain_calls_worker.py", options, folder) as pair,
    ):
        print("| Policies | History | Allowed | Kyvvu 0.23 | Ours | Ratio | Target |")
        print("|--:|--:|--:|--:|--:|--:|--:|")
        for count, history, timed, tasks, target in ROWS:
            job = {"manifest": write_manifest(folder, count)}
            job |= {"history": history, "timed": timed, "tasks": tasks}
            ours, peer, allowed = compare(*pair, options.rounds, **job)
            print(
                f"| {count:,} | {history:,} | {allowed:.0%} | {peer:,.0f} µs | {ours:.1f} µs "
                f"| {peer / ours:.0f}x | {target} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
