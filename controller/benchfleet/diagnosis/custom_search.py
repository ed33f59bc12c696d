"""Runs the patterns of sites and jobs, within a budget of time.

RE2 takes linear time, but that can still be slow for a pattern and a log that are made for each other. So the
patterns run in small groups on small blocks, and the clock is read between them.
"""

import time
from collections.abc import Sequence

from benchfleet.diagnosis.patterns import Patterns
from benchfleet.diagnosis.rule import Rule
from benchfleet_proto.errors import InputError

BLOCK_BYTES = 8 * 1024
BURST_SECONDS = 0.25
MAX_TOTAL_COST = 50_000
_GROUP_COST = 1000
_SECONDS_PER_BYTE = 0.5e-6
_SECONDS_PER_CALL = 20e-6


class CustomRules:
    """A job's rules and then its site's. The first that matches a line takes it."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = tuple(rules)
        costs = [rule.patterns.cost() for rule in rules]
        if sum(costs) > MAX_TOTAL_COST:
            raise InputError("the rules' patterns are too costly together; remove some, or shorten counted repeats")
        groups: list[list[tuple[str, Rule]]] = []
        room = 0
        for rule, cost in zip(rules, costs, strict=True):
            if cost > room:
                groups.append([])
                room = _GROUP_COST
            room -= cost
            groups[-1] += ((text, rule) for text in rule.patterns.expressions)
        self._groups = [
            (Patterns([text for text, _ in group], ignore_case=False), [rule for _, rule in group]) for group in groups
        ]

    def search(self, lines: bytes, allowance: float) -> tuple[list[tuple[int, int, Rule]], float]:
        """The start, end and rule of each matching line, and the seconds left: below 0 if it had to give up."""
        earned = len(lines) * _SECONDS_PER_BYTE + (lines.count(b"\n") + len(self._groups)) * _SECONDS_PER_CALL
        deadline = time.thread_time() + allowance + earned
        found: dict[int, tuple[int, int, Rule]] = {}
        for patterns, owners in self._groups:
            suspects = lines.split(b"\n") if patterns.matches(lines) else []
            start = 0
            for line in suspects:
                for rule in (owners[position] for position in patterns.which(line)):
                    if time.thread_time() > deadline:
                        break
                    if not (rule.unless and rule.unless.matches(line)):
                        found.setdefault(start, (start, start + len(line), rule))
                        break
                start += len(line) + 1
            if time.thread_time() > deadline:
                break
        return list(found.values()), min(deadline - time.thread_time(), BURST_SECONDS)
