"""The retail and airline manifests of docs/examples, on recorded conversations."""

from collections import Counter

import pytest
from benchmarks import customer_service as recorded

pytestmark = pytest.mark.skipif(
    not recorded.DATA.is_file(), reason="no recorded conversations beside the project"
)


@pytest.fixture(scope="module")
def conversations():
    return recorded.load(recorded.DATA)


def test_every_broken_call_is_stopped_and_no_other(conversations):
    outcomes = Counter(
        (recorded.label_of(step), effect) for _, step, effect, _ in recorded.judged(conversations)
    )
    assert set(outcomes) == {("broken", "stopped"), ("unknown", "warned"), ("fine", "allowed")}
    assert outcomes.total() == sum("tool" in s for each in conversations for s in each["steps"])


@pytest.mark.parametrize(
    ("domain", "bench"), [("retail", "tau2"), ("airline", "tau1"), ("airline", "tau2")]
)
def test_the_manifest_as_it_is_blocks_the_first_broken_call(conversations, domain, bench):
    kv = recorded.client(recorded.manifest_of(domain), bench)
    blocks = 0
    for each in conversations:
        broken = [step for step in each["steps"] if step.get("broken")]
        if broken and (each["domain"], each["bench"]) == (domain, bench):
            step, result = recorded.replay(kv, each)[-1]
            assert step is broken[0] and result.action == "block", each["id"]
            blocks += 1
    assert blocks
