"""The search of a growing text agrees with RE2 on each prefix."""

import random

import pytest

from kyvvu_core.policies.manifest import bundled_manifests, load_manifests
from kyvvu_core.rules.patterns import checked_pattern, ignoring_last_newlines, pattern_search
from kyvvu_core.streams.patterns import PatternStream
from kyvvu_core.vocabulary.values import nested_values

TOKENS = [
    *"a a b b K é . ^ $ | | ( ( ) ) * + ? *? ?? {2} {1,2} {2,} {0} { } ] - \n".split(" "),
    *r"\b \B \A \z \s \W \d \pL \p{^Ll} \x61 \x{e9} \141 \. \\ \( \Qa.\E \Q* [^a] []a]".split(),
    *r"[a-c\]] [[:upper:]|] [^\n] (?i) (?m) (?-s) (?i: (?-i: (?: (?P<n> (?U)".split(),
]


def random_patterns(rng):
    while True:
        pattern = "".join(rng.choices(TOKENS, k=rng.randint(1, 7)))
        try:
            yield ignoring_last_newlines(checked_pattern(pattern))
        except ValueError:
            continue


def agrees(patterns, text):
    search, stream, outcomes = pattern_search(patterns), PatternStream(patterns), set()
    for length in range(len(text) + 1):
        assert stream.matching_now() == set(search(text[:length])), (patterns, text[:length])
        assert stream.matching_for_good() <= set(search(text)), (patterns, text, length)
        outcomes.add(bool(stream.matching_now()))
        stream.add(text[length : length + 1])
    return outcomes


def test_random_patterns():
    rng, outcomes = random.Random(0), set()
    for _, pattern in zip(range(1500), random_patterns(rng), strict=False):
        # RE2 finds `\B` between the bytes of one character too.
        letters = "aaabbAk1 .\n\r]{*" + "é\u212a" * (r"\B" not in pattern)
        outcomes |= agrees((pattern,), "".join(rng.choices(letters, k=10)))
    assert outcomes == {True, False}


@pytest.mark.parametrize("text", ["sudo rm -r x", "cat a/.env.local", f"AKIA{'A' * 16}", "pii"])
def test_the_patterns_of_the_bundled_manifests_together(text):
    written = [policy.written for policy in load_manifests(bundled_manifests())]
    params = [each for each in nested_values(written) if isinstance(each, dict)]
    patterns = [each["pattern"] for each in params if "pattern" in each]
    patterns += [r"\brm\s([^;|&]*\s)?-[a-zA-Z]*[rR]", r"(?i)(^|[/\s])\.env(\.local)*($|[/\s])"]
    assert True in agrees(tuple(patterns), text)
