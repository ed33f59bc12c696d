"""The scheduler core on a test bench: a clock to turn, nodes that obey, and an invariant check after every step."""

from itertools import count
from random import Random

import msgspec

from benchfleet.jobfile import load_job
from benchfleet.server.scheduler import changes, submissions
from benchfleet.server.scheduler.attempts import Verdict
from benchfleet.server.scheduler.core import Core
from benchfleet.server.scheduler.facts import Fact
from benchfleet.server.scheduler.snapshot import snapshot
from benchfleet.server.scheduler.state import State
from benchfleet.server.scheduler.views import JobViews, node_view
from benchfleet_proto.categories import DEFAULT_ACTIONS
from benchfleet_proto.changes import Change
from benchfleet_proto.experiments import LaunchOrder
from benchfleet_proto.messages import Exit, Heartbeat, Inventory
from benchfleet_proto.protocol import PROTOCOL
from benchfleet_proto.record import Diagnosis, Metric, StepRecord
from benchfleet_proto.shapes import load_shape
from benchfleet_proto.spec import Origin

CLUSTER = "cluster"
NODE_TIMEOUT = 30.0


def judge_by_detail(attempt):
    """An exit's `detail` names its category, as in `crash` or `crash: evidence`, or is the value of its one metric."""
    for rank, report in sorted(attempt.exits.items(), key=lambda item: item[0] != attempt.first_failure):
        if report.stop or report.failed_step is not None:
            category = "node_lost" if report.stop == "lost" else report.detail or "unknown"
            category, _, evidence = category.partition(": ")
            category = report.evidence[0].category if report.evidence else category
            action = attempt.job.spec.actions.get(category, DEFAULT_ACTIONS[category])
            diagnosis = Diagnosis(category=category, action=action, evidence=evidence or None, rank=rank)
            return Verdict(diagnosis, 1, warnings=report.warnings)
    value = attempt.exits[0].detail
    return Verdict(None, 0, [Metric(name="speed", value=float(value), unit="t/s", better="higher")] if value else [])


def exit_of(token, category=None, **fields):
    step = StepRecord(name="main", state="failed" if category else "succeeded", exit_code=int(bool(category)))
    return Exit(
        **{"token": token, "steps": [step], "failed_step": 0 if category else None, "detail": category or ""} | fields
    )


def replayed(facts, now=0.0):
    """Through the stored form, as a new controller would get them."""
    state = State(now, now)
    for fact in msgspec.msgpack.decode(msgspec.msgpack.encode(list(facts)), type=list[Fact]):
        state.apply(fact)
    return state


def check_invariants(state):
    given = [
        (share.node, gpu)
        for attempt in state.attempts.values()
        for rank, share in enumerate(attempt.record.nodes)
        if rank not in attempt.lost
        for gpu in share.gpus
    ]
    assert len(given) == len(set(given)), "a GPU is given twice"
    assert all(gpu in state.fleet.nodes[node].taken for node, gpu in given)
    results = [record.id for record in state.results.items]
    assert len(results) == len(set(results)), "a job has two results"
    assert state.jobs.keys().isdisjoint(results)
    assert not any(job.id in state.queue.line_of and job.attempt for job in state.jobs.values())
    for submission in state.submissions.values():
        check_lessons(state, submission)
    for node in state.fleet.nodes.values():
        assert (node.reservation is None) or node.name in node.reservation.line.reserved
    check_holdings(state)
    indexed = sorted(name for bucket in state.fleet.buckets() for name in bucket)
    assert indexed == sorted(name for name, node in state.fleet.nodes.items() if node.in_service)


def check_holdings(state):
    tenants = [tenant for node in state.fleet.nodes.values() for tenant in node.tenants.values()]
    for owner, holding in state.fleet.holdings.by_owner.items():
        own = [tenant for tenant in tenants if tenant.owner == owner]
        assert (holding.gpus, holding.given) == (sum(one.kept for one in own), sum(len(one.gpus) for one in own))
        assert holding.given <= (state.fleet.holdings.cap or holding.given), "an owner is past the cap"
    assert not any(line.paused and line.reserved for line in state.queue.lines.values()), "a paused job reserves"


def check_lessons(state, submission):
    lessons = submission.lessons
    assert lessons.held == {job for lesson in lessons.by_key.values() for job in lesson.held}
    assert lessons.of_job.keys() == lessons.held.union(*(lesson.pending for lesson in lessons.by_key.values()))
    assert lessons.of_job.keys() <= state.jobs.keys(), "a lesson remembers a job that has ended"
    assert not any(state.jobs[job].attempt or job in state.queue.line_of for job in lessons.held)
    assert len(lessons.held) < submission.unfinished, "held jobs wait for nothing"
    assert not any(lesson.held and lesson.mended for lesson in lessons.by_key.values()), "a mended error is held"


class Bench:
    def __init__(self, cap=None, **shapes):
        self.now, self.cap = 0.0, cap
        self.core = self._core_for(State(self.now, self.now), seed=1)
        self.journal, self.orders, self.events = [], [], []
        self.beats = {}
        self.silent = set()
        self._counter = count(1)
        for name, shape in shapes.items():
            self.add_node(name, shape)

    @property
    def state(self):
        return self.core.state

    def add_node(self, name, shape, memory=None, **fields):
        topology = load_shape(shape)
        if memory:
            gpus = tuple(msgspec.structs.replace(gpu, memory=memory) for gpu in topology.gpus)
            topology = msgspec.structs.replace(topology, gpus=gpus)
        inventory = Inventory(**{"topology": topology, "slots": len(topology.gpus) or 1, "protocol": PROTOCOL} | fields)
        self.beats[name] = Heartbeat(
            incarnation=name, session=name, sequence=0, inventory_digest=shape, inventory=inventory
        )
        self.beat(name)

    def beat(self, name, **changes):
        self.beats[name] = msgspec.structs.replace(self.beats[name], sequence=next(self._counter), **changes)
        self.core.hear_beat(name, self.beats[name])
        self.flush()

    def submit(self, owner="ann", origin=None, **options):
        spec = load_job({"command": "true"} | {key: options.pop(key) for key in ["matrix"] if key in options}, options)
        submitted = submissions.draft(
            self.core.context, f"key {next(self._counter)}", spec, Origin(owner=owner, **origin or {})
        )
        self.core.submit(submitted)
        self.warnings = submissions.warnings(self.state, submitted)
        self.flush()
        return submitted.id

    def submit_trial(self, experiment, owner="ann", launches=2, **options):
        draft = submissions.draft(
            self.core.context, f"key {next(self._counter)}", load_job(["true"], options), Origin(owner=owner)
        )
        orders = [LaunchOrder(1, {"side": side}) for side in range(launches)]
        self.core.submit(msgspec.structs.replace(draft, count=launches, launches=orders, sweep=experiment))
        self.flush()
        return draft.id

    def change(self, first, last, **change):
        changes.change_jobs(self.core.context, [(first, last)], Change(**change), "ann")
        self.flush()

    def end(self, job, category=None, rank=0, **fields):
        attempt = self.state.jobs[job].attempt
        self.core.rank_ended(attempt.record.nodes[rank].node, exit_of(attempt.token, category, **fields))
        self.flush()

    def wait(self, seconds):
        """Let time pass, with every node that is not `silent` still heard."""
        for _ in range(round(seconds * 2)):
            self.now += 0.5
            self.core.advance(self.now, self.now)
            for name in (self.beats.keys() & self.state.fleet.nodes.keys()) - self.silent:
                self.state.fleet.nodes[name].heard = self.now
            self.core.liveness.hear_echo(self.now)
            self.flush()

    def flush(self):
        effects = self.core.flush()
        self.journal += effects.facts
        self.orders += [(node, order) for (node, _), orders in effects.orders.items() for order in orders]
        self.events += effects.events
        check_invariants(self.state)

    def restart(self, from_snapshot=False):
        facts = snapshot(self.state) if from_snapshot else self.journal
        self.core = self._core_for(replayed(facts, self.now), next(self._counter))

    def _core_for(self, state, seed):
        return Core(state, judge_by_detail, CLUSTER, NODE_TIMEOUT, Random(seed), max_gpus_per_owner=self.cap)

    def take_orders(self, kind):
        taken, self.orders = [(node, order) for node, order in self.orders if isinstance(order, kind)], []
        return taken

    @property
    def running(self):
        return sorted(attempt.job.id for attempt in self.state.attempts.values())

    def where(self, job):
        """The node and the GPUs of rank 0, or None."""
        attempt = self.state.jobs[job].attempt
        return attempt and (attempt.record.nodes[0].node, attempt.record.nodes[0].gpus)

    def record(self, job):
        if job in self.state.jobs:
            return JobViews(self.state).record(self.state.jobs[job])
        return next(record for record in self.state.results.items if record.id == job)

    def node(self, name):
        return node_view(self.state.fleet.nodes[name])
