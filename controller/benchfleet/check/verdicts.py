"""From what was measured to a verdict for each part, the levels to remember, and what to drain."""

import hashlib
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

from msgspec.structs import replace

from benchfleet.analysis.pair_blame import Blame, Measured, find_blame
from benchfleet.analysis.results_view import level_line
from benchfleet.analysis.tables import quantity
from benchfleet.check.report import BAD, Figure, Part, Verdict
from benchfleet.check.survey import METRICS, Subject, Survey, network_kind
from benchfleet.text.wording import counted, first_few

MARGIN = 0.10
"""How far a GPU's own speed may lie below its yardstick. Sound cards of one model differ by several percent."""
TRANSFER_MARGIN = 0.15
CPU_MARGIN = 0.30
CPU_TRANSFER_MARGIN = 0.45
"""A CPU shares its caches and its memory with whatever else runs."""
LEAST_RISE = 0.02
"""A remembered level is raised only by more than this, so that a steady fleet stores next to nothing."""
MAX_PARTS_NAMED = 4
_GRAVITY = {verdict: rank for rank, verdict in enumerate(reversed(get_args(Verdict)))}


class Judgement:
    """The verdicts on a survey as it stands. `levels` are those of earlier checks."""

    def __init__(self, survey: Survey, levels: Mapping[str, float]) -> None:
        self._survey, self._levels = survey, levels
        self._subjects = list(survey.subjects.values())
        self._parts = {subject: replace(subject.part) for subject in self._subjects}
        self._switches: list[Part] = []
        self.notes: list[str] = []
        self.new_levels: dict[str, float] = {}
        self.to_drain: list[Part] = []
        self._blamed: dict[Subject, Blame] = {}
        self._blame_network()
        self._peers: dict[tuple[str, str], list[tuple[float, tuple[str, ...]]]] = {}
        for subject in self._subjects:
            for metric, reading in subject.readings.items() if not (subject.fault or subject in self._blamed) else ():
                self._peers.setdefault((metric, reading.kind), []).append((reading.value, subject.part.nodes))
        # With half of them slow, the higher of the two in the middle is a healthy one.
        self._usual = {key: statistics.median_high(peers)[0] for key, peers in self._peers.items()}
        self._spans_nodes = {key for key, peers in self._peers.items() if len({nodes for _, nodes in peers}) > 1}
        self._lagging: set[Subject] = set()
        self._spared = set(self._failing_everywhere())
        """Parts that are not drained, as what is wrong with them is wrong everywhere."""
        for subject in self._subjects:
            self._judge(subject)
        self.doubted = [subject for subject in self._subjects if self._is_doubted(subject)]
        """The slow parts, which are worth measuring again."""
        within: dict[str, list[Subject]] = {name: [] for name in survey.nodes}
        for subject in self._subjects:
            if subject.part.gpus:
                within[subject.part.nodes[0]].append(subject)
        for name, subjects in within.items():
            self._sum_up(survey.subjects[name], subjects)

    @property
    def parts(self) -> list[Part]:
        """Each node, followed by its GPUs and their links. Then the links between nodes, and switches."""
        ordered = sorted(self._parts.values(), key=lambda one: (len(one.nodes), one.nodes, len(one.gpus), one.gpus))
        return ordered + self._switches

    @property
    def verdict(self) -> Literal["ok", "failed", "incomplete"]:
        verdicts = {part.verdict for part in self._parts.values()}
        return (
            "failed"
            if verdicts & {*BAD}
            else "incomplete"
            if "unchecked" in verdicts or verdicts == {"skipped"}
            else "ok"
        )

    def own_levels(self) -> dict[str, float]:
        """Every figure as it was measured, for a check whose results are accepted."""
        sound = (subject for subject in self._subjects if not subject.fault)
        return {
            _key(subject, metric): subject.readings[metric].value for subject in sound for metric in subject.readings
        }

    def _is_doubted(self, subject: Subject) -> bool:
        """Whether its own figures make it slow. A node that is blamed for its links is measured again by those."""
        return self._parts[subject].verdict == "slow" and (subject in self._lagging or subject in self._blamed)

    def _blame_network(self) -> None:
        groups: dict[str, list[Subject]] = {}
        for link in self._subjects:
            if link.ends and (link.fault or link.readings):
                groups.setdefault(" ".join(network_kind(link)), []).append(link)
        for links in groups.values():
            self._blame(links, [0.5 if link.fault else 1 for link in links], "failed")
            working = [link for link in links if not link.fault]
            self._blame(working, [link.readings["all_reduce"].value for link in working], "slow")

    def _blame(self, links: list[Subject], values: list[float], verdict: Verdict) -> None:
        measured = [Measured(link.ends, value) for link, value in zip(links, values, strict=True)]
        for blame in find_blame(measured, "higher", _margin(links[0], "all_reduce")) if links else ():
            if blame.kind == "level":
                self.notes += [level_line(blame, "all_reduce", "GB/s")] * (verdict == "slow")
                continue
            own = [links[at] for at in blame.pairs if links[at].fault or verdict == "slow"]
            whom = "every partner" if blame.kind == "node" else counted(len(own), "pair")
            faults = [link.fault.text for link in own if link.fault]
            if faults:
                reason = f"the all-reduce fails with {whom}: {faults[0]}"
            else:
                reason = f"with {whom}, " + _below("all_reduce", blame.value, blame.usual, "GB/s", "its peers'")
            jobs = sorted(job for link in own for job in link.part.jobs)
            if blame.kind == "switch":
                self._switches.append(Part(type="switch", name=blame.place, verdict=verdict, reason=reason, jobs=jobs))
            else:
                node = self._parts[self._survey.subjects[blame.place]]
                node.verdict, node.reason, node.jobs = verdict, reason, node.jobs + jobs
            self._blamed |= dict.fromkeys(own, blame)

    def _failing_everywhere(self) -> Iterable[Subject]:
        """Parts that fail on several nodes in a job that no node has passed. The software is the likelier cause."""
        for kind in ("gpu", "node"):
            alike = [subject for subject in self._subjects if subject.part.type == kind]
            failing = [one for one in alike if one.fault and one.fault.code not in ("wrong_result", "gpu_hardware")]
            has_passed = any(one.readings and not one.fault for one in alike)
            if len({one.part.nodes for one in failing}) > 1 and not has_passed:
                yield from failing

    def _judge(self, subject: Subject) -> None:
        part, blame = self._parts[subject], self._blamed.get(subject)
        part.figures, complaints, remark, is_like_peers = [], [], "", True
        for metric in filter(subject.readings.__contains__, METRICS):
            (value, unit, kind), key = subject.readings[metric], _key(subject, metric)
            peers = 0 if subject.fault else blame.peers if blame else len(self._peers[metric, kind]) - 1
            usual = blame.usual if blame and not subject.fault else self._usual[metric, kind] if peers else None
            last, least = self._levels.get(key), 1 - _margin(subject, metric)
            has_other_nodes = (metric, kind) in self._spans_nodes
            part.figures.append(
                Figure(metric=metric, value=value, unit=unit, peers=peers, peer_median=usual, last=last)
            )
            # One lucky figure must not become what the part is held to.
            level = min(value, usual or value)
            if usual and value < usual * least:
                complaints.append(_below(metric, value, usual, unit, "its peers'"))
                # So it is still found slow when it is checked alone.
                level, is_like_peers = usual, False
            elif last and value < last * least and has_other_nodes and _shared_its_cpu(subject):
                remark = "it is slower than at the last check, as are its peers, but other processes used the cores"
            elif last and value < last * least:
                complaints.append(_below(metric, value, last, unit, "the last check's"))
                is_like_peers &= has_other_nodes
            if not subject.fault and level > (last or 0) * (1 + LEAST_RISE):
                self.new_levels[key] = level
        if complaints:
            self._lagging.add(subject)
        if blame:
            part.verdict, part.reason = "failed" if subject.fault else "slow", f"{blame.place} is to blame"
        elif part.verdict in BAD:
            part.reason = "; ".join([*complaints, part.reason])
        else:
            part.verdict, part.reason = _verdict(subject, part, complaints)
            part.reason = part.reason or remark
            if part.verdict == "slow" and is_like_peers:
                self._spared.add(subject)
                part.reason += "; its peers are no faster"

    def _sum_up(self, node: Subject, within: list[Subject]) -> None:
        """Blame a GPU whose links are all bad, give the node its parts' verdict, and choose what to drain."""
        own = self._parts[node]
        gpus = {one.part.gpus[0]: one for one in within if one.part.type == "gpu"}
        links = [one for one in within if one.part.type == "link"]
        bad_links = [link for link in links if self._parts[link].verdict in BAD and link not in self._spared]
        tried, bad = (Counter(gpu for link in some for gpu in link.part.gpus) for some in (links, bad_links))
        for index, gpu in gpus.items():
            part = self._parts[gpu]
            if 1 < bad[index] == tried[index] and len(bad_links) < len(links) and part.verdict not in BAD:
                part.verdict = _gravest(self._parts[link] for link in bad_links if index in link.part.gpus)
                part.reason = f"each of its {bad[index]} links is slow or fails"
        culprits = {at for at, gpu in gpus.items() if self._parts[gpu].verdict in BAD and gpu not in self._spared}
        # A link is taken out by its two ends.
        culprits |= {index for link in bad_links if culprits.isdisjoint(link.part.gpus) for index in link.part.gpus}
        quarantined = {index for index, gpu in gpus.items() if gpu.fault and gpu.fault.code == "quarantined"}
        culprits -= quarantined
        # A bad GPU explains a bad all-reduce, so the node's others stay in use.
        if culprits and culprits | quarantined != gpus.keys():
            self.to_drain += [self._parts[gpus[index]] for index in sorted(culprits)]
        elif culprits or (own.verdict in BAD and node not in self._spared):
            self.to_drain.append(own)
        parts = [self._parts[one] for one in within]
        if parts and own.verdict not in BAD and not node.omission:
            verdict = _gravest([*parts, own] if own.figures else parts)
            named = [part.name for part in parts if part.verdict == verdict and verdict not in ("ok", "unrated")]
            own.verdict, own.reason = verdict, f"see {first_few(named, MAX_PARTS_NAMED, ' ')}" if named else ""


def _verdict(subject: Subject, part: Part, complaints: list[str]) -> tuple[Verdict, str]:
    disturbances = {reason.code: reason.text for reason in subject.disturbances}
    if subject.fault:
        return "failed", subject.fault.text
    if complaints and "foreign_process" in disturbances:
        return "unchecked", f"it was slow, but not alone: {disturbances['foreign_process']}"
    if complaints:
        return "slow", "; ".join([*complaints, *disturbances.values()])
    if subject.omission or not part.figures:
        return "skipped" if subject.is_skipped else "unchecked", subject.omission or "no job could be given it"
    if any(figure.peer_median or figure.last for figure in part.figures):
        return "ok", ""
    return "unrated", "its answers are right; there is no peer and no earlier check to compare its speed with"


def _shared_its_cpu(subject: Subject) -> bool:
    return subject.part.on_cpu and any(reason.code == "cpu_contention" for reason in subject.disturbances)


def _gravest(parts: Iterable[Part]) -> Verdict:
    return max((part.verdict for part in parts), key=_GRAVITY.__getitem__)


def _margin(subject: Subject, metric: str) -> float:
    if subject.part.on_cpu:
        return CPU_MARGIN if metric == "matmul" else CPU_TRANSFER_MARGIN
    return MARGIN if metric in ("matmul", "memory") else TRANSFER_MARGIN


def _below(metric: str, value: float, yardstick: float, unit: str, whose: str) -> str:
    return f"{metric} is {1 - value / yardstick:.0%} below {whose} {quantity(float(f'{yardstick:.3g}'))} {unit}"


def _key(subject: Subject, metric: str) -> str:
    """What a level is stored under. Other hardware in the same place has another key, and starts afresh."""
    return hashlib.sha256(f"{subject.part.name} {metric} {subject.readings[metric].kind}".encode()).hexdigest()[:32]
