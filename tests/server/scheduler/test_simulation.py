"""The core against agents that lose, delay, repeat and reorder messages, while everything crashes now and then."""

import heapq
from collections import Counter
from itertools import count
from random import Random

import pytest
from msgspec.structs import replace

from benchfleet.jobfile import load_job
from benchfleet.server.scheduler import changes, facts, submissions
from benchfleet.server.scheduler.core import Core
from benchfleet.server.scheduler.learning import FIRST_SAMPLE
from benchfleet.server.scheduler.snapshot import snapshot
from benchfleet.server.scheduler.views import JobViews
from benchfleet_proto import messages
from benchfleet_proto.changes import Change
from benchfleet_proto.experiments import LaunchOrder
from benchfleet_proto.protocol import PROTOCOL
from benchfleet_proto.shapes import load_shape
from benchfleet_proto.spec import Origin
from tests.support.bench import CLUSTER, check_invariants, exit_of, judge_by_detail, replayed

TICK = 0.25
NODE_TIMEOUT = 6.0
STORMY_SECONDS = 150
PLACES = {"a": "spine/leaf1", "b": "spine/leaf2", "c": "spine/leaf1"}
OUTCOMES = [None] * 8 + ["gpu_hang", "crash", "user_error", "driver"]
JOBS = [{}, {"gpus": 0}, {"gpus": 2, "timeout": 20}, {"gpus": 4}, {"nodes": 2}, {"exclusive": True}, {"each": "node"}]
JOBS += [{"nodes": 2, "near": True}]
EXTRAS = [{}, {"repeat": 4}, {"repeat": 3, "max_parallel": 1}, {"priority": 1}, {"cooldown": 1}, {"queue_timeout": 9}]
EXTRAS += [
    {"artifacts": ["out"], "workdir": "/data", "repeat": 2},
    {"artifacts": ["out/${BENCHFLEET_JOB_ID}"], "workdir": "/data", "max_parallel": 2, "repeat": 3},
    {"same_node": ["n"], "repeat": 2},
    {"same_node": ["n"], "repeat": 2, "max_parallel": 3},
]
CHANGES = [Change(paused=True), Change(paused=False), Change(priority=2), Change(max_parallel=2)]
TOO_LARGE = {"command": "too-large", "matrix": {"n": list(range(1, 31))}}
"""Two thirds of its cells fail each time. With the command `flaky`, a retry may mend them."""
SWEEP_EXTRAS = [{}, {"max_parallel": 4}, {"queue_timeout": 60}, {"same_node": ["n"]}, {"gpus": 0}]


def is_setup(order):
    return bool(order.workspace and order.workspace.is_setup)


class Agent:
    """What the protocol asks of an agent, and no more."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        topology = load_shape("pcie-4")
        self.inventory = messages.Inventory(topology=topology, slots=4, protocol=PROTOCOL, network=PLACES[name])
        self.away_until = 0.0
        self.workspaces = frozenset()
        self.reboot()

    def reboot(self):
        self.incarnation = f"boot {next(self.world.counter)}"
        self.held, self.exits, self.ends = {}, {}, {}
        self.restart()

    def restart(self):
        self.session, self.sequence = f"session {next(self.world.counter)}", count()
        self.forgotten, self.epoch = set(), 0

    def hear(self, epoch, session, order):
        if epoch < self.epoch or session not in (self.session, None) or self.world.now < self.away_until:
            return
        self.epoch = epoch
        if isinstance(order, messages.Probe):
            self.beat()
        elif isinstance(order, messages.Assign) and order.token not in self.held.keys() | self.forgotten:
            self.start(order)
        elif isinstance(order, messages.Kill) and order.token not in self.exits:
            self.end(exit_of(order.token, "crash", stop=order.reason))
        elif isinstance(order, messages.Forget) and self.exits.pop(order.token, None):
            self.held.pop(order.token, None)
            self.forgotten.add(order.token)

    def start(self, order):
        busy = {gpu for token in self.ends for gpu in self.held[token].gpus}
        assert busy.isdisjoint(order.gpus) or self.name in self.world.ever_lost, "a GPU runs two jobs"
        if order.workspace and not order.workspace.is_setup:
            assert order.workspace.key in self.workspaces, "a job was sent to a node that lacks its workspace"
        self.world.starts[order.token, self.name] += 1
        self.held[order.token], self.ends[order.token] = order, self.world.now + self.world.chance.uniform(0, 6)

    def end(self, report):
        if self.ends.pop(report.token, None) is None:
            self.forgotten.add(report.token)
        else:
            self.exits[report.token] = report
            if is_setup(order := self.held[report.token]) and report.failed_step is None:
                self.workspaces |= {order.workspace.key}
        self.report(report)

    def report(self, report):
        session, sequence = self.session, next(self.sequence)

        def deliver(core):
            core.hear_report(self.name, session, sequence)
            core.rank_ended(self.name, report)

        self.send(deliver)

    def beat(self):
        attempts = [
            messages.Held(
                token=token,
                job=a.job,
                attempt=a.attempt,
                gpus=a.gpus,
                cluster=CLUSTER,
                ended=token in self.exits,
                is_setup=is_setup(a),
                stands_still=is_setup(a) and len(self.ends) > 1,
            )
            for token, a in self.held.items()
        ]
        beat = messages.Heartbeat(
            incarnation=self.incarnation,
            session=self.session,
            sequence=next(self.sequence),
            inventory_digest="digest",
            inventory=self.inventory,
            condition=messages.Condition(workspaces=self.workspaces),
            attempts=attempts,
        )
        self.send(lambda core: core.hear_beat(self.name, beat))
        for report in self.exits.values():
            self.report(report)

    def send(self, deliver):
        if self.world.now >= self.away_until:
            self.world.post(lambda: deliver(self.world.core))

    def outcome(self, order):
        if is_setup(order):
            return self.world.chance.choice([None] * 8 + ["download", "user_error", "disk_full"])
        chance, command = self.world.chance, order.spec.steps[0].command
        if command == "true":
            return chance.choice(OUTCOMES)
        passes = order.params["n"] % 3 == 0 or (command == "flaky" and order.attempt > 1 and chance.random() < 0.2)
        return None if passes else f"unknown: tensor {order.job} does not fit"

    def tick(self):
        for token in [token for token, end in self.ends.items() if end <= self.world.now]:
            self.end(exit_of(token, self.outcome(self.held[token]), seconds=3))
        if self.world.now % 1 == 0:
            self.beat()


class World:
    def __init__(self, seed):
        self.chance, self.counter = Random(seed), count()
        self.now, self.stormy = 0.0, True
        self.in_flight, self.journal = [], []
        self.acknowledged, self.unstored = set(), set()
        self.results, self.starts, self.ever_lost = {}, Counter(), set()
        self.sweeps_due = [STORMY_SECONDS - 30, 10]
        self.epoch, self.cap = 0, 6 if seed % 3 == 2 else None
        self.take_over()
        self.agents = {name: Agent(self, name) for name in PLACES}

    def take_over(self):
        self.epoch += 1
        self.unstored.clear()
        self.core = Core(
            replayed(self.journal, self.now),
            judge_by_detail,
            CLUSTER,
            NODE_TIMEOUT,
            self.chance,
            max_gpus_per_owner=self.cap,
        )
        self.core.liveness.listen_afresh()

    def post(self, deliver):
        copies = self.chance.choices([0, 1, 2], [1, 8, 1])[0] if self.stormy else 1
        for _ in range(copies):
            delay = self.chance.expovariate(2) * (10 if self.chance.random() < 0.03 else 1) if self.stormy else 0
            heapq.heappush(self.in_flight, (self.now + delay, next(self.counter), deliver))

    def commit(self):
        effects = self.core.flush()
        check_invariants(self.core.state)
        crash = self.chance.choices([None, "before", "after"], [400, 1, 1])[0] if self.stormy else None
        if crash != "before":
            self.journal = (
                list(snapshot(self.core.state)) if self.chance.random() < 0.005 else self.journal + effects.facts
            )
            self.acknowledged |= self.unstored
            self.check_no_retry_is_dropped_wrongly(effects.facts)
            self.ever_lost |= {name for name, node in self.core.state.fleet.nodes.items() if node.lost}
            self.ever_lost |= {event.node for event in effects.events if event.event == "node.lost"}
            for record in self.core.state.results.items:
                assert self.results.setdefault(record.id, record) == record, "a job has two results"
        if crash:
            self.take_over()
            return
        for (name, session), orders in effects.orders.items():
            for order in orders:
                self.post(lambda name=name, message=(self.epoch, session, order): self.agents[name].hear(*message))

    def check_no_retry_is_dropped_wrongly(self, decided):
        results = self.core.state.results.items
        for fact in (fact for fact in decided if isinstance(fact, facts.RetriesDropped)):
            sweep = next(record.submission for record in results if record.id == fact.jobs[0])
            retried = [job for job in results if job.submission == sweep and len(own_attempts(job)) > 1]
            assert not any(job.state == "succeeded" for job in retried), "a retry had mended the error"
            assert len(retried) >= FIRST_SAMPLE, "too few retries were tried"

    def disturb(self):
        chance, core = self.chance, self.core
        agent = chance.choice(list(self.agents.values()))
        match chance.choices(
            ["none", "submit", "cancel", "restart", "reboot", "partition", "change"], [200, 20, 3, 2, 1, 2, 6]
        )[0]:
            case "submit" if any(
                not node.lost and node.sound and not node.quarantined for node in core.state.fleet.nodes.values()
            ):
                options = chance.choice(JOBS) | chance.choice(EXTRAS)
                matrix = {"matrix": {"n": [1, 2]}} if "same_node" in options else {}
                if chance.random() < 0.3:
                    options |= {"setup": f"make $n {chance.randrange(12)}"}
                spec = load_job({"command": "true"} | matrix, options)
                if self.sweeps_due and self.now > self.sweeps_due[-1]:
                    self.sweeps_due.pop()
                    sweep = TOO_LARGE | {"command": chance.choice(["too-large", "too-large", "flaky"])}
                    spec = load_job(sweep, chance.choice(SWEEP_EXTRAS))
                submitted = submissions.draft(
                    core.context, str(next(self.counter)), spec, Origin(owner=chance.choice("xy"))
                )
                if not (spec.matrix or spec.resources.each) and chance.random() < 0.3:
                    launches = [LaunchOrder(1, {"n": side}) for side in (1, 2, 3)]
                    submitted = replace(submitted, count=3, launches=launches)
                core.submit(submitted)
                self.unstored.update(range(submitted.id, submitted.id + submitted.count))
            case "cancel" if core.state.jobs:
                job = chance.choice(list(core.state.jobs))
                core.cancel([(job, job + 1)], "x")
            case "change" if core.state.jobs:
                job = chance.choice(list(core.state.jobs))
                changes.change_jobs(core.context, [(job, job + 5)], chance.choice(CHANGES), "x")
            case "restart":
                agent.restart()
            case "reboot":
                agent.reboot()
            case "partition":
                agent.away_until = self.now + chance.uniform(0, 2 * NODE_TIMEOUT)

    def tick(self):
        self.now += TICK
        self.core.advance(self.now, self.now)
        if self.stormy:
            self.disturb()
        else:
            for name in self.core.state.fleet.nodes:
                self.core.resume(name, None)
        self.commit()
        for agent in self.agents.values():
            agent.tick()
        while self.in_flight and self.in_flight[0][0] <= self.now:
            heapq.heappop(self.in_flight)[2]()
            self.commit()
        self.check_nothing_is_overlooked()
        self.core.liveness.hear_echo(self.now)

    def check_nothing_is_overlooked(self):
        """The planner tries only lines that have a new chance. Trying them all must start nothing more."""
        state = self.core.state
        running = set(state.attempts)
        state.queue.fresh |= {line: None for line in state.queue.lines.values() if line.need.is_small}
        self.commit()
        assert state.attempts.keys() == running, "a job that could start was left waiting"


def own_attempts(record):
    return [attempt for attempt in record.attempts if not attempt.free]


def visible(state):
    views = JobViews(state)
    jobs = {
        job.id: (views.record(job).attempts, job.attempt and job.attempt.cancelled_by, job.paused_by, job.spec.priority)
        for job in state.jobs.values()
    }
    return (
        jobs,
        list(state.results.items),
        state.next_id,
        {number: (one.outcomes, one.spec.max_parallel) for number, one in state.submissions.items()},
        {number: list(submission.lessons.as_facts(number)) for number, submission in state.submissions.items()},
        {token: setup.setup for token, setup in state.workspaces.setups.items()},
        {number: (list(trial.followers), trial.follows) for number, trial in state.submissions.items()},
        {name: node.holds for name, node in state.fleet.nodes.items()},
    )


@pytest.mark.parametrize("seed", [*range(12), 120, 151])
def test_every_acknowledged_job_gets_one_result_and_no_gpu_is_given_twice(seed):
    world = World(seed)
    while world.now < STORMY_SECONDS:
        world.tick()
    world.stormy = False
    world.commit()
    assert (
        visible(replayed(world.journal)) == visible(world.core.state) == visible(replayed(snapshot(world.core.state)))
    )
    changes.change_jobs(world.core.context, [(1, world.core.state.next_id)], Change(paused=False), "x")
    while world.core.state.jobs or any(agent.held for agent in world.agents.values()):
        world.tick()
        assert world.now < 6 * STORMY_SECONDS, "jobs are stuck"
    assert world.results.keys() == world.acknowledged and len(world.results) > 20
    assert set(world.starts.values()) == {1}, "an attempt was started twice"
    assert world.epoch > 1 and any(agent.workspaces for agent in world.agents.values())
