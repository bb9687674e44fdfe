"""The cost of one `@kv.step` call, ours beside Kyvvu 0.23's. Stops if any verdict differs."""

from statistics import median

from side_by_side import setting, workers, write_manifest

# policies, steps of history, steps timed in each task, tasks in each round, target ratio
ROWS = [
    (15, 10, 20, 40, 15),
    (100, 50, 60, 8, 55),
    (100, 1000, 200, 1, 220),
    (1000, 50, 60, 2, 270),
]


def compare(ours, peer, rounds, **job):
    """Median microseconds of each side over alternating rounds, and the share of allowed steps."""
    results = [(ours(seed=seed, **job), peer(seed=seed, **job)) for seed in range(rounds)]
    for mine, theirs in results:
        if mine["verdicts"] != theirs["verdicts"]:
            pairs = zip(mine["verdicts"], theirs["verdicts"], strict=True)
            raise SystemExit(f"Verdicts differ: {next(p for p in pairs if p[0] != p[1])}")
    verdicts = [verdict for mine, _ in results for verdict in mine["verdicts"]]
    costs = [
        median(result["microseconds"] for result in side) for side in zip(*results, strict=True)
    ]
    return *costs, verdicts.count(None) / len(verdicts)


def plot(costs, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for side, (name, colour) in enumerate([("Kyvvu 0.23", "#9aa3b2"), ("Ours", "#3b4fd8")]):
        places = [row + 0.4 * side - 0.2 for row in range(len(costs))]
        bars = axes.barh(
            places, [each[side] for each in costs.values()], 0.38, label=name, color=colour
        )
        axes.bar_label(bars, fmt="{:,.0f} µs", padding=3)
    axes.set(xscale="log", xlim=(1, 1e5), xlabel="One governed step, in µs (log scale)")
    axes.set_yticks(range(len(costs)), costs)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=110, metadata={"Software": None})


def main():
    with (
        setting(__doc__, plots=True) as (options, folder),
        workers("steps_worker.py", options, folder) as pair,
    ):
        print("| Policies | History | Allowed | Kyvvu 0.23 | Ours | Ratio | Target |")
        print("|--:|--:|--:|--:|--:|--:|--:|")
        costs = {}
        for count, history, timed, tasks, target in ROWS:
            job = {"manifest": write_manifest(folder, count), "log_location": "none"}
            job |= {"history": history, "timed": timed, "tasks": tasks}
            ours, peer, allowed = compare(*pair, options.rounds, **job)
            costs[f"{count:,} policies\n{history:,} steps of history"] = peer, ours
            print(
                f"| {count:,} | {history:,} | {allowed:.0%} | {peer:,.0f} µs | {ours:.1f} µs "
                f"| {peer / ours:.0f}x | {target}x |",
                flush=True,
            )

        if options.plot:
            plot(costs, options.plot)

        job = {"manifest": write_manifest(folder, 100), "log_location": "none"}
        print("\nOurs at 100 policies, by the length of the task:")
        for history, timed, tasks in ((100, 100, 20), (1000, 1000, 2), (100_000, 2000, 1)):
            rounds = [
                pair[0](seed=seed, history=history, timed=timed, tasks=tasks, **job)
                for seed in range(options.rounds)
            ]
            print(f"  step {history:>7,}: {median(each['microseconds'] for each in rounds):.1f} µs")


if __name__ == "__main__":
    main()
