"""The listener's time for each tool call of a real crew, ours beside Kyvvu 0.23's."""

from importlib.metadata import version
from statistics import median

import yaml
from side_by_side import setting, workers, write_manifest

CALLS, KICKOFFS, TARGET = 25, 4, 25
PEER_PACKAGES = ("kyvvu-crewai==0.1.0", f"crewai=={version('crewai')}")


def crew_manifest(folder):
    """The common 100 policies, with a crew's own step names added to the lists of names."""
    path = write_manifest(folder, 100)
    with open(path) as file:
        manifest = yaml.safe_load(file)
    for policy in manifest["policies"]:
        if policy["rule_type"] == "field_in_list":
            policy["params"]["values"] += ["crew", "user_input", "crew_output"]
        if policy["rule_type"] == "domain_allowlist":
            # The peer's listener cannot fill in a host, so it would refuse every tool.
            policy["params"]["target_kinds"] = ["step.exec"]
    with open(path, "w") as file:
        yaml.safe_dump(manifest, file)
    return path


def main():
    with (
        setting(__doc__, *PEER_PACKAGES) as (options, folder),
        workers("crewai_tools_worker.py", options, folder) as pair,
    ):
        job = {"manifest": crew_manifest(folder), "calls": CALLS, "kickoffs": KICKOFFS}
        rounds = [[side(seed=seed, **job) for side in pair] for seed in range(options.rounds)]
    if any(ours["ran"] != peer["ran"] or not ours["ran"] for ours, peer in rounds):
        raise SystemExit("The two sides did not run the same tools")
    print(f"100 policies, {CALLS} tool calls in a kickoff\n")
    print("| Time in | Kyvvu 0.23 | Ours | Ratio | Target |")
    print("|---|--:|--:|--:|--:|")
    for part in ("hooks", "hooks and events"):
        ours, peer = (median(each[part] for each in side) for side in zip(*rounds, strict=True))
        print(f"| {part} | {peer:,.0f} µs | {ours:.0f} µs | {peer / ours:.1f}x | {TARGET}x |")


if __name__ == "__main__":
    main()
