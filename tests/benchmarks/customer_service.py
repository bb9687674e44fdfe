"""Rule-breaking calls stopped, beside good calls left alone, in recorded conversations.

The conversations are runs of gpt-4o and gpt-4.1 from tau-bench and tau2-bench (Sierra Research,
MIT licence). None is kept here. Each line of the gzipped file is one conversation, whose calls are
model-labelled with the rules that are `broken`, and those that are `unknown` because the agent had
not read the facts. The manifests are docs/examples/retail.yaml and airline.yaml.
"""

import argparse
import gzip
import json
import tempfile
import warnings
from collections import Counter
from datetime import datetime
from pathlib import Path
from unittest.mock import patch

import yaml

from kyvvu_core import Kyvvu, KyvvuBlockedError, KyvvuWarning

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data" / "tau-bench.jsonl.gz"
NOW = datetime.fromisoformat("2024-05-15T15:00:00-05:00")
"""When every conversation takes place, as the agents were told."""
TERMS = {"tau1": "2024", "tau2": "2025"}
LABELS = {"broken": "breaks a rule", "fine": "breaks none", "unknown": "facts not read"}


def load(path):
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def label_of(step):
    return "broken" if step["broken"] else "unknown" if step["unknown"] else "fine"


def manifest_of(domain):
    return ROOT / "docs" / "examples" / f"{domain}.yaml"


def client(manifest, bench):
    kv = Kyvvu(agent_id="service", policy_file=manifest, log_location="none")
    kv.register_agent(name="Customer service", metadata={"terms": TERMS[bench]})
    return kv


def watching_copy(domain, folder):
    """A copy in which a block only scores as `high`, and a warning as `low`.

    The recorded call then still completes, which the later calls of its conversation rely on.
    """
    manifest = yaml.safe_load(manifest_of(domain).read_bytes())
    for policy in manifest["policies"]:
        policy["severity"] = "low" if policy.pop("then", None) == "warn" else "high"
    copy = Path(folder, f"{domain}.yaml")
    copy.write_text(yaml.safe_dump(manifest, sort_keys=False), encoding="utf-8")
    return copy


def replay(kv, conversation):
    """Each call with its verdict, up to the first that is really blocked."""
    verdicts = []
    with patch("time.time", NOW.timestamp), warnings.catch_warnings(), kv.task():
        warnings.simplefilter("ignore", KyvvuWarning)
        turn = kv.runner.turn().open()
        for step in conversation["steps"]:
            if "user" in step:
                turn.receive(step["user"])
                continue
            call = turn.tool(step["tool"], step["args"])
            try:
                call.admit()
            except KyvvuBlockedError as block:
                return [*verdicts, (step, block.result)]
            verdicts.append((step, call.result))
            (call.fail if step["error"] else call.complete)(step["result"])
    return verdicts


def judged(conversations):
    """Each call, with what its manifest would do about it and why."""
    with tempfile.TemporaryDirectory() as folder:
        clients = {
            (domain, bench): client(watching_copy(domain, folder), bench)
            for domain, bench in {(each["domain"], each["bench"]) for each in conversations}
        }
        for each in conversations:
            for step, result in replay(clients[each["domain"], each["bench"]], each):
                scores = {policy.severity for policy in result.violated}
                effect = "stopped" if "high" in scores else "warned" if scores else "allowed"
                yield each["id"], step, effect, result.violated


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default=DATA)
    conversations, counts = load(parser.parse_args().data), Counter()
    for name, step, effect, violated in judged(conversations):
        counts[label_of(step), effect] += 1
        if (effect == "stopped") != bool(step["broken"]):
            reasons = [f"{each.name}: {each.violation_details}" for each in violated]
            print(f"{name}: {step['tool']} was {effect}", step["broken"], *reasons, sep="\n  ")
    print(f"{len(conversations)} conversations\n\n| A call | Stopped | Warned | Allowed |")
    print("|---|--:|--:|--:|")
    for label, text in LABELS.items():
        row = [f"{counts[label, effect]:,}" for effect in ("stopped", "warned", "allowed")]
        print(f"| {text} | {' | '.join(row)} |")


if __name__ == "__main__":
    main()
