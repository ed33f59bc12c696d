import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchfleet.diagnosis.builtin import builtin
from benchfleet.diagnosis.literals import required_words
from benchfleet_proto.categories import DEFAULT_ACTIONS
from benchfleet_proto.xid import XIDS
from tests.support.diagnosing import diagnose, plain_book


def wordings():
    category = None
    for line in (Path(__file__).parent / "wordings.txt").read_text("utf-8").splitlines()[1:]:
        if heading := re.fullmatch(r"\[(\w+)\]", line):
            category = heading[1]
        else:
            yield category, line.replace(" ⏎ ", "\n") + "\n"


DRESSES = {
    "plain": lambda line: line + "\n",
    "rank": lambda line: f"[rank3]: {line}\n",
    "timestamp": lambda line: f"2030-01-02T03:04:05.678Z {line}\n",
    "colour": lambda line: "\x1b[1;31m" + line.replace(" ", "\x1b[0m \x1b[33m") + "\x1b[0m\n",
    "crlf": lambda line: line + "\r\n",
}


@pytest.mark.parametrize("dress", DRESSES)
def test_wordings_land_in_their_category_however_they_are_dressed(dress):
    answers = [(log, want, diagnose("".join(map(DRESSES[dress], log.splitlines())))) for want, log in wordings()]
    assert [
        f"{want}, not {got.category} by {got.rule}: {log}" for log, want, got in answers if got.category != want
    ] == []


def test_every_rule_wins_its_own_example():
    results = plain_book().self_test()
    assert [result for result in results if result[1]] == []
    assert len({rule for rule, _ in results}) == len(results)


def test_every_category_has_advice():
    assert all(plain_book().advice(category) for category in DEFAULT_ACTIONS)


def test_every_xid_gets_the_category_of_the_shared_table():
    answers = {code: diagnose(f"NVRM: Xid (PCI:0000:01:00): {code}, pid=9\n").category for code in XIDS}
    assert answers == {code: xid.category for code, xid in XIDS.items()}


def test_only_faults_of_the_gpu_may_end_an_attempt_early():
    assert {rule.category for rule in builtin().rules if rule.unrecoverable} == {
        "gpu_hang",
        "gpu_hardware",
        "kernel_fault",
    }


def test_every_pattern_compiles_and_has_words_to_search_for():
    for rule in builtin().rules:
        assert rule.patterns.cost() and (rule.unless is None or rule.unless.cost())
        short = [word for text in rule.patterns.expressions for word in required_words(text) if len(word) < 3]
        assert short == [], rule.id


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        (r"Out of \w+ memory!", [" memory!"]),
        (r"colou?r", ["colour", "color"]),
        (r"(alpha|beta)+ x|gamma\.", ["alpha", "beta", "gamma."]),
        (r"(optional words)* end", [" end"]),
        (r"[abc|(]{2}(?-i:Tail)\b", ["tail"]),
        (r"word|\d+", ["word", ""]),
    ],
)
def test_required_words(pattern, words):
    assert required_words(pattern) == words


_ATOMS = st.sampled_from(["a", "b", "ab", "ba", r"\.", ".", "[ab]", r"\w"])
_REPEATS = st.sampled_from(["", "", "?", "*", "+", "{2}", "{0,2}"])
_EXPRESSIONS = st.recursive(
    st.tuples(_ATOMS, _REPEATS).map("".join),
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=3).map("".join),
        st.tuples(inner, inner, _REPEATS).map(lambda parts: "({}|{}){}".format(*parts)),
    ),
    max_leaves=6,
)


@settings(max_examples=300)
@given(_EXPRESSIONS, st.lists(st.text("ab.", max_size=7), min_size=10, max_size=10))
def test_no_match_lacks_the_required_words(pattern, texts):
    for text in texts:
        assert not re.search(pattern, text) or any(word in text for word in required_words(pattern))


def test_a_bare_nccl_system_error_says_how_to_get_a_cause():
    diagnosis = diagnose("RuntimeError: NCCL error: unhandled system error\n", 1)
    assert (diagnosis.category, "NCCL_DEBUG=INFO" in diagnosis.advice) == ("unknown", True)
