"""On which nodes workspaces are made, and when.

A set-up holds no GPU and no slot. The agent keeps it off the cores of running measurements, and stops it while they
have them all. So other people's jobs start beside it, until it has stood still for long and is given its turn.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from benchfleet.server.scheduler import facts, gangs, matching
from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.fleet import Node
from benchfleet.server.scheduler.jobs import Job, Submission
from benchfleet.server.scheduler.needs import Need
from benchfleet.server.scheduler.queue import Line
from benchfleet.server.scheduler.recipes import Recipes
from benchfleet.server.scheduler.state import State
from benchfleet.server.scheduler.workspaces import Effort
from benchfleet_proto.record import AttemptRecord, NodeShare

SPREAD_AFTER_SECONDS = 10.0
"""How long jobs wait for a first set-up, or for a node that has their workspace, before more nodes make it.

So a build that breaks early is tried once, and a short queue builds nothing.
"""
MAX_MADE_AHEAD = 8
"""How many of a sweep's workspaces a node makes before it runs their jobs. It cannot evict them until then."""


class SetupPlanner:
    """Plans the set-ups for one line, at one moment."""

    def __init__(self, context: Context, line: Line, need: Need, changed: Iterable[Node] | None) -> None:
        """`need` has its `workspaces` set. `changed`, if given, has the only nodes that are worth a look."""
        self._context, self._state, self._fleet = context, context.state, context.state.fleet
        self._is_placed_gang = need.near or (need.nodes > 1 and self._fleet.network.is_known)
        self._line, self._need, self._changed = line, need, None if need.near else changed
        self._anywhere = replace(need, workspaces=frozenset())
        self._builds = line.head.builds
        self._efforts = [self._state.workspaces.effort(key) for key in self._builds]
        self._only_pulls = any(map(_only_pulls, self._builds.values()))

    def start_needed(self) -> None:
        """Start the set-ups that the line cannot do without, and those that spare a sweep from splitting by node."""
        if not (cold := self._cold()):
            return
        need, coming = self._need, self._coming()
        ready = (node for node in matching.candidates(self._fleet, need) if self._fits(node))
        lacking = need.nodes - len(coming) - len(list(islice(ready, need.nodes)))
        if self._only_pulls:
            lacking = not any(effort.running for effort in self._efforts)
        if chosen := self._to_start_with(lacking, coming, cold):
            for node in chosen:
                self._start(node)
        # Were each revision to keep to its own node, the nodes' difference would pass for the revisions'.
        elif self._may_spread() and len(self._line.head.submission.recipes) > len(self._builds):
            nodes = list(filter(self._made_ahead, cold))
            have = sum(need.workspaces <= node.condition.workspaces for node in self._fleet.nodes.values() if nodes)
            for node in nodes[: max(len(self._line.jobs) * need.nodes - have - len(coming), 0)]:
                self._start(node)

    def spread(self) -> None:
        """The line's next job cannot start. Make its workspace on more nodes that have room for it now."""
        for key, effort in zip(self._builds, self._efforts, strict=True):
            if effort.may_spread is None:
                effort.may_spread = False
                self._state.after(SPREAD_AFTER_SECONDS, partial(allow_spreading, self._state, key, effort))
        line, room = self._line, partial(matching.room_on, self._fleet, self._need)
        if not (self._may_spread() and (cold := list(filter(room, self._cold())))):
            return
        wanted = len(line.jobs)
        if line.limited and line.limited.spec.max_parallel:
            wanted = min(wanted, line.limited.spec.max_parallel - line.limited.family.running)
        wanted = wanted * self._need.nodes - sum(room(node) for node in self._coming() if not node.setup_stands_still)
        for node in self._to_spread_to(cold) if wanted > 0 else ():
            self._start(node)
            if (wanted := wanted - room(node)) <= 0:
                break

    def builds_closer(self, placement: gangs.Placement) -> bool:
        """Have closer nodes that are free make a gang's workspace. True if the gang should wait for them.

        Otherwise a gang that was scattered once would be so for as long as those nodes keep the workspace. One that has
        had to reserve, and a retry, wait no longer.
        """
        fleet, need = self._fleet, self._need
        if need.near or need.pin or need.tried or self._line.reserved or not self._is_placed_gang:
            return False
        room, warm = partial(matching.room_on, fleet, need), [node for node, _ in placement]
        level = gangs.closest_of(fleet, need, warm)[0]
        if level <= fleet.network.narrowest:
            return False
        warm = list(filter(room, matching.all_fitting(fleet, need)))
        level = min(level, gangs.closest_of(fleet, need, warm)[0])
        have = warm + [node for node in self._coming() if room(node) and not node.setup_stands_still]
        if gangs.closest_of(fleet, need, have)[0] < level:
            return True
        cold = sorted((node for node in self._cold() if node.is_idle and room(node)), key=self._preference)
        if gangs.closest_of(fleet, need, have + cold)[0] >= level:
            return False
        for node in gangs.to_build_on(fleet, need, have, cold):
            self._start(node)
        return True

    def _to_start_with(self, lacking: int, coming: list[Node], cold: list[Node]) -> list[Node]:
        """The nodes on which to make a workspace that `lacking` more must have. For a gang they lie close together."""
        fleet, need = self._fleet, self._need
        if lacking <= 0 and not need.near:
            return []
        cold = sorted(cold, key=self._preference)
        if self._only_pulls or not self._is_placed_gang:
            return cold[: max(lacking, 0)]
        have = matching.all_fitting(fleet, need) + coming
        if matching.are_enough(fleet, need, have):
            return []
        room = partial(matching.room_on, fleet, need)
        return (
            gangs.to_build_on(fleet, need, list(filter(room, have)), list(filter(room, cold)))
            or gangs.to_build_on(fleet, need, have, cold)
            or ([] if need.near else cold[:lacking])
        )

    def _to_spread_to(self, cold: list[Node]) -> Iterator[Node]:
        """The cold nodes that have room, the best first. For gangs, they come a whole gang's worth at a time."""
        cold = sorted(cold, key=self._preference)
        if self._is_placed_gang:
            ready = matching.all_fitting(self._fleet, self._need)
            have = [node for node in ready if matching.room_on(self._fleet, self._need, node)]
            while chosen := gangs.to_build_on(self._fleet, self._need, have, cold):
                yield from chosen
                taken = set(chosen)
                have, cold = [], [node for node in cold if node not in taken]
        if not self._need.near:
            yield from cold

    def _may_spread(self) -> bool:
        return not self._only_pulls and all(effort.may_spread for effort in self._efforts)

    def _coming(self) -> list[Node]:
        """The nodes that could run the job, and are making a workspace for it."""
        setups = (item for effort in self._efforts for item in effort.running.items())
        nodes = (self._fleet.nodes[name] for name, setup in setups if setup.cancelled_by is None)
        return list(filter(self._fits, matching.admitting(self._fleet, self._anywhere, nodes)))

    def _cold(self) -> list[Node]:
        """The nodes that could run the job, lack a workspace, and are free to make it."""
        if any(effort.backs_off for effort in self._efforts):
            return []
        need = self._anywhere
        if avoided := frozenset().union(*(effort.avoided for effort in self._efforts)):
            elsewhere = replace(need, shunned=need.shunned | avoided)
            need = elsewhere if matching.can_run(self._fleet, elsewhere) else need
        nodes = matching.scope(self._fleet, need).values() if self._changed is None else self._changed
        submission, keys = self._line.head.submission, self._need.workspaces
        free = (node for node in nodes if self._missing(node) and _may_build(self._state, submission, keys, node))
        return list(filter(self._fits, matching.admitting(self._fleet, need, free)))

    def _preference(self, node: Node) -> tuple[object, ...]:
        return bool(node.tenants), len(self._missing(node)), -node.spare, self._made_ahead(node), node.name

    def _missing(self, node: Node) -> frozenset[str]:
        return self._need.workspaces - node.condition.workspaces

    def _fits(self, node: Node) -> bool:
        return matching.fits_when_idle(self._fleet, self._need, node)

    def _made_ahead(self, node: Node) -> int:
        return _made_ahead(self._state, self._line.head.submission, self._need.workspaces, node)

    def _start(self, node: Node) -> None:
        lacking = (job for key, job in self._builds.items() if key not in node.condition.workspaces)
        job = max(lacking, key=_only_pulls)
        context, workspace, recipes = self._context, job.workspace, Recipes(job.spec, 0)
        assert workspace
        if only_pulls := _only_pulls(job):
            workspace = replace(workspace, commit=None)
        keep = sorted(self._state.workspaces.wanted_keys() & node.condition.workspaces)
        token, origin = context.new_token(), job.submission.submitted.origin
        started = facts.SetupStarted(
            job=job.id,
            family=job.submission.family.id,
            spec=recipes.setup_spec(job.params, only_pull=only_pulls),
            params=recipes.params_seen(job.params),
            # The shell's tuning is no part of the key, so it must not reach the build.
            origin=replace(origin, tuning_env={}, visibility_env={}),
            workspace=replace(workspace, is_setup=True, keep=keep),
            record=AttemptRecord(number=0, token=token, nodes=[NodeShare(node=node.name)], started_at=context.time),
        )
        context.decide(started)
        context.assign(node, self._state.workspaces.setups[token], 0)
        context.announce("setup.started", job=job.id, node=node.name)


def has_a_chance(state: State, line: Line, nodes: Iterable[Node]) -> bool:
    """Whether one of the nodes has the line's workspaces, or may make one. It is quick, as a sweep has many lines."""
    head = line.head
    keys = frozenset(head.builds)
    return any(keys <= node.condition.workspaces or _may_build(state, head.submission, keys, node) for node in nodes)


def allow_spreading(state: State, key: str, effort: Effort) -> None:
    if not effort.may_spread:
        effort.may_spread = True
        look_again(state, key)


def look_again(state: State, key: str) -> None:
    """Have the lines that wait for a workspace tried on every node."""
    state.queue.fresh |= {
        line: None for line in state.queue.lines.values() if line.need.recipe and key in line.head.builds
    }


def _may_build(state: State, submission: Submission, keys: frozenset[str], node: Node) -> bool:
    return not (node.setup or node.overdue) and _made_ahead(state, submission, keys, node) < MAX_MADE_AHEAD


def _made_ahead(state: State, submission: Submission, keys: frozenset[str], node: Node) -> int:
    """How many of the node's workspaces, other than `keys`, are for unfinished jobs of the submission."""
    if len(submission.recipes) == 1:
        return 0
    return len((state.workspaces.keys_waited_for(submission) & node.condition.workspaces) - keys)


def _only_pulls(job: Job) -> bool:
    """True while nobody knows which digest the job's image stands for."""
    recipe = job.need.recipe
    return bool(recipe and recipe.image and not job.submission.family.digest_of(recipe))
