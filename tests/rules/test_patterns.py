"""Where RE2 differs from Python's `re`, and where it can fail."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import re2
from support import client, deny_text, policy

from kyvvu_core import KyvvuBlockedError, PolicyLoadError
from kyvvu_core.rules.patterns import pattern_search

# Each of its characters takes `a.{200}c` to a state that RE2 has not cached.
NOISE = "".join(random.Random(0).choices("ab", k=30_000))


def blocked_by(kv, value):
    try:
        with kv.task():
            kv.add_step("step.exec", "run", input={"v": value})
    except KyvvuBlockedError as block:
        assert not any("raised" in each.violation_details for each in block.result.violated)
        return [each.name for each in block.result.violated]
    return []


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        *[(f"a{count}", "as plain text") for count in ("{,3}", "{,}", "{1, 3}", "{01}", "{1,02}")],
        ("a{10000000000}", "as plain text"),
        (r"\\{,3}", "as plain text"),
        ("[:digit:]+", "as a set of letters"),
        ("(a)" * 10 + r"\10", "no backreferences"),
        ("\brm\b", "single quotes"),
        ("rm -rf\n", "on one line"),
        *[
            (pattern, "only ASCII letters")
            for pattern in (r"\bété", r"café\b", r"\b(?:pin|密码)", r"(né|pin)\b", r"\b\pL+")
        ],
        *[
            (pattern, "RE2 rejects")
            for pattern in (r"a\Z", r"\u00e9", "a{1001}", "(a{100}){11}", r"\pL{1000}", "a++")
        ],
        *[(f"(?{flag})a", "RE2 rejects") for flag in "axu"],
        ("\ud800", "pattern"),
    ],
    ids=ascii,
)
def test_a_pattern_that_would_not_find_what_it_says_is_refused(pattern, message, capfd):
    with pytest.raises(PolicyLoadError, match=message):
        client(deny_text("input.v", pattern))
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "found", "missed"),
    [
        (r"a\{,3}", "a{,3}", "a"),
        (r"[{,3}]\Q{,3}", "3{,3}", "3"),
        (r"\x{0041}{0,2}b{2,}c{}", "Abbc{}", "Abc"),
        (r"[[:digit:]\12]\101", "\nA", "aA"),
        (r"\bcontraseña\b|été", "la contraseña.", "contrasenas"),
        (r"(^|\PL)été(\PL|$)", "un été", "répété"),
        (r"C:\\bücher|\\bé", r"C:\bücher", "bé"),
        ("(;|\n)rm", "ls\nrm", "ls rm"),
        ("a.b", "a\nb", "ab"),
        ("^.$", "\U0001f600", "ab"),
        ("a.b", "a\ud800b", "ab"),
        ("a\0b", "a\0b", "a"),
        ("^stop$", "stop\n", "stop\nnow"),
        ("(^|;)stop($|;)", "stop\r\n", "stop \n"),
        ("^stop$", ["stop\n\n"], "\nstop"),
        ("(?m)^stop$", "stop\r\nnow", "stop now"),
        (r"env\z", ".env", ".env\n"),
        (r"a[$]\$\Q$\E$", "a$$$\n", "a\n"),
        (r"env\s*$", ".env\n", ".envy"),
        (r"\d", "3", "\u0663"),
        (r"\p{Nd}", "\u0663", "a"),
        (r"a\sb", "a\tb", "a\vb"),
        (r"a[\s\v\pZ]b", "a\xa0b", "ab"),
        ("(?i)ské", "\u017f\u212aÉ", "ske"),
        ("(?i)i", "I", "\u0130"),
        ("a(?i)b", "aB", "AB"),
    ],
    ids=ascii,
)
def test_what_a_pattern_finds(pattern, found, missed):
    kv = client(deny_text("input.v", pattern))
    assert blocked_by(kv, found) and not blocked_by(kv, missed)


def test_a_last_newline_does_not_pass_a_pattern_that_allows():
    kv = client(policy("field_matches_regex", field="input.v", pattern="^(ls)?$"))
    assert blocked_by(kv, "ls\n") and not blocked_by(kv, "ls")


def test_text_that_was_not_captured_may_hold_half_a_character():
    assert pattern_search(("a.b", "c"))("a\ud800b") == [0]


def test_a_set_that_runs_out_of_memory_still_finds_its_patterns(monkeypatch):
    monkeypatch.setattr(re2.Set, "Match", lambda self, text: None)
    kv = client(*(deny_text("input.v", word, name=word) for word in ("one", "two", "three")))
    assert blocked_by(kv, "three, one") == ["one", "three"]
    assert not blocked_by(kv, "four")


def test_a_thousand_patterns_that_do_not_fit_one_set(capfd):
    patterns = [f"^{n}:" + r"\pL{300}" * (n % 400 == 0) for n in range(1000)]
    whole = re2.Set.SearchSet()
    for pattern in patterns:
        whole.Add(pattern)
    with pytest.raises(re2.error):
        whole.Compile()
    capfd.readouterr()
    kv = client(*(deny_text("input.v", each, name=n) for n, each in enumerate(patterns, 1)))
    for n in (0, 1, 400, 999):
        assert blocked_by(kv, f"{n}:" + "é" * 300) == [str(n + 1)]
    assert not blocked_by(kv, "400:é")
    assert not capfd.readouterr().err


def test_a_long_allow_list_of_links_is_no_error(capfd):
    allow = {"url": [f"https://*.site{n}.test/*" for n in range(1000)]}
    kv = client(policy("argument_provenance", sinks={"run": {"args": {"v": "url"}}}, allow=allow))
    assert not blocked_by(kv, "https://www.site999.test/a")
    assert blocked_by(kv, "https://www.site1000.test/a")
    assert not capfd.readouterr().err


def test_threads_share_a_search_whose_cache_overflows():
    search = pattern_search(("a.{200}c", "d"))
    texts = [NOISE + "a" * 201 + end for end in "cdcd"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(search, texts)) == [[0], [1], [0], [1]]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_a_search_can_search():
    kv = client(deny_text("input.v", "a.{200}c"))
    searched, stop = threading.Semaphore(0), threading.Event()

    def keep_searching():
        while not stop.is_set():
            searched.release()
            pattern_search(("a.{200}c",))(NOISE * 3)

    assert not blocked_by(kv, "a")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_searching)
        endings = []
        for _ in range(3):
            searched.acquire()
            stop.wait(0.05)
            if not (child := os.fork()):
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(20)
                    os._exit(0 if blocked_by(kv, "a" * 201 + "c") else 1)
                finally:
                    os._exit(2)
            endings.append(os.waitpid(child, 0)[1])
        stop.set()
    assert endings == [0, 0, 0]
