"""Expected verdicts that are kept outside the project. Without them these tests skip."""

import json

import pytest
from support import ROOT, kyvvu, write_yaml

from kyvvu_core import Behavior

FOLDER = ROOT.parent / "shared" / "conformance"
pytestmark = pytest.mark.skipif(
    not FOLDER.is_dir(), reason="no conformance cases beside the project"
)


def cases(*files):
    lines = [line for name in files for path in FOLDER.glob(name) for line in path.open("rb")]
    return [pytest.param(case, id=case["id"]) for case in map(json.loads, lines)]


def arguments(case):
    steps = {
        "agent": case.get("agent"),
        "steps": case.get("steps", [{"step_name": "x", "kind": "step.model"}]),
    }
    manifest = ["-m", write_yaml("m.yaml", case["manifest"])] if "manifest" in case else []
    return [*manifest, "--steps", write_yaml("s.yaml", steps)]


def verdict(found):
    names = [policy["name"] for policy in found["violated"]]
    return {"action": found["action"], "risk_score": found["risk_score"], "violated": names}


@pytest.mark.parametrize("case", cases("cases.jsonl", "stricter.jsonl", "invalid.jsonl"))
def test_case(case):
    if "behavior" in case:
        with pytest.raises(ValueError) as refused:
            Behavior(**case["behavior"])
        assert case["expect_error"].lower() in str(refused.value).lower()
    elif "expect_error" in case:
        result = kyvvu("try", *arguments(case))
        assert result.exit_code == 1
        assert case["expect_error"].lower() in result.stderr.replace(".yaml", "").lower()
    else:
        runs = [arguments(case)]
        if case["id"].startswith("baseline-"):
            runs.append(runs[0][2:])
        for run in runs:
            result = kyvvu("try", "--json", *run, env={"KV_ENVIRONMENT": case["environment"]})
            report = json.loads(result.stdout)
            assert [verdict(each) for each in report["decisions"]] == case["expect"]
            if "expect_registration" in case:
                assert verdict(report["registration"]) == case["expect_registration"]
