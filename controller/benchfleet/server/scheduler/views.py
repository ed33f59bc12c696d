"""The state as users see it: why a job waits, and how a node stands."""

import math

from msgspec.structs import asdict, replace

from benchfleet.server.placement import describe
from benchfleet.server.scheduler import cap, matching, setups
from benchfleet.server.scheduler.fleet import Fleet, Node
from benchfleet.server.scheduler.jobs import Job
from benchfleet.server.scheduler.learning import why_held
from benchfleet.server.scheduler.needs import Need
from benchfleet.server.scheduler.planner import effective_need, ready_need
from benchfleet.server.scheduler.queue import Line
from benchfleet.server.scheduler.rivals import Rivals
from benchfleet.server.scheduler.state import State
from benchfleet.text.wording import first_few, natural_order
from benchfleet_proto.api import GpuState, GpuView, NodeState, NodeView
from benchfleet_proto.messages import GpuLoad
from benchfleet_proto.record import JobRecord, Reason, SetupRecord
from benchfleet_proto.topology import Gpu
from benchfleet_proto.units import format_duration

MAX_NODES_NAMED = 3
PAUSED = "paused, since it fails one job after another at once"

_NO_LOAD = GpuLoad(gpu=0)


class JobViews:
    """Records of unfinished jobs, for one answer: each line's reason is worked out once."""

    def __init__(self, state: State) -> None:
        self._state, self._rivals = state, Rivals(state)
        self._reasons: dict[Line, tuple[Reason, list[SetupRecord]]] = {}

    def record(self, job: Job) -> JobRecord:
        if job.attempt:
            by = job.attempt.cancelled_by
            return job.record(
                None if by is None else Reason("cancelling", f"cancelled by {by}; its processes are ending")
            )
        state = self._state
        if job.paused_by is not None:
            return job.record(Reason("paused", f"it was paused by {job.paused_by}; `benchfleet unpause` lets it run"))
        if job.id in job.submission.followers:
            return job.record(Reason("follows", f"it runs straight after job {job.id - 1}, on the same GPUs"))
        if job.submission.lessons.is_held(job.id):
            return job.record(why_held(job.submission.lessons.of_job[job.id]))
        if (line := state.queue.line_of.get(job.id)) is None:
            return job.record(Reason("backoff", "it backs off before its next attempt"))
        if state.turns.held and (collision := state.turns.collision(job.spots)):
            return job.record(Reason("takes_turns", f"a running job also brings back {'/'.join(collision.own)}"))
        if line not in self._reasons:
            reason, running = self._with_setups(line, _why_waiting(state.fleet, line))
            if reason.code in ("busy", "reserved"):
                reason = Reason(reason.code, reason.text + self._rivals.text(line))
            self._reasons[line] = reason, running
        (reason, running), head = self._reasons[line], line.head
        if head is not job and reason.code in ("busy", "reserved"):
            reason = Reason("behind", f"it is in line behind job {head.id}, and {reason.text}")
        return replace(job.record(reason), setups=running)

    def _with_setups(self, line: Line, reason: Reason) -> tuple[Reason, list[SetupRecord]]:
        """Put a set-up in the place of `busy`, if that is what the line waits for. Also returns its running set-ups."""
        fleet = self._state.fleet
        if reason.code not in ("busy", "reserved"):
            return reason, []
        need = ready_need(fleet, line)
        efforts = list(filter(None, map(self._state.workspaces.efforts.get, sorted(need.workspaces))))
        own = [setup for one in efforts for name, setup in one.running.items() if name in matching.scope(fleet, need)]
        if own:
            nodes = [fleet.nodes[setup.record.nodes[0].node] for setup in own]
            text = f"it waits for its set-up on {first_few([node.name for node in nodes], MAX_NODES_NAMED)}"
            if all(node.setup_stands_still for node in nodes):
                text += ", which stands still while running jobs have the cores"
            return Reason("setup", text), list(map(setups.record_of, own[:MAX_NODES_NAMED]))
        if need.workspaces and not matching.can_run(fleet, need):
            backs_off = any(effort.backs_off for effort in efforts)
            text = "its set-up is about to be tried again" if backs_off else "its set-up waits for others to end"
            return Reason("setup", text), []
        gpus = matching.gpus_needed(fleet, need).count
        for node in matching.candidates(fleet, need, gpus):
            if node.setup and node.waits_for_setup(line.head):
                return Reason("setup", f"it waits for the set-up of job {node.setup.job.id} on {node.name}"), []
        return reason, []


def _why_waiting(fleet: Fleet, line: Line) -> Reason:
    if line.limited and line.limited.is_at_parallel_limit:
        return Reason("max_parallel", f"its submission is at its max_parallel of {line.limited.spec.max_parallel}")
    need = effective_need(fleet, line)
    can_run = matching.can_run(fleet, need)
    # The nearest miss takes a look at every node. Only a gang can fit on each of its nodes, and still miss.
    if (need.nodes > 1 or not can_run) and (miss := matching.nearest_miss(fleet, need)):
        return Reason("unsatisfiable", miss)
    if too_large := cap.too_large(fleet, need):
        return Reason("unsatisfiable", too_large)
    if at_cap := can_run and cap.why_stopped(fleet, line, need):
        return Reason("owner_cap", at_cap)
    if not can_run:
        return Reason("unavailable", f"what could run it is out of use: {_obstacles(fleet, need)}")
    gpus = matching.gpus_needed(fleet, need)
    text = f"it waits for {describe(gpus) if gpus.count else 'a free slot'}"
    text += f" on {' and '.join(need.pin.nodes)}" if need.pin else f" on each of {need.nodes} nodes" * (need.nodes > 1)
    text += ", under one switch or in one NVLink domain (`near`)" if need.near else ""
    text += ", with nothing else on the node" if need.exclusive else ""
    text += ", larger than those that ran out of memory" if need.larger_than else ""
    text += f", away from {', '.join(sorted(need.shunned))}" if need.shunned else ""
    if need.time_wanted and (short := _too_short(fleet, need)):
        text += f"; its timeout of {format_duration(need.time_wanted)} outlasts {first_few(short, MAX_NODES_NAMED)}"
    if line.reserved:
        return Reason("busy", f"{text}; it has reserved them on {_reserved_text(fleet, line)}")
    for node in matching.candidates(fleet, need):
        free = matching.eligible_gpus(need, node) - node.taken
        if node.reservation and node.reservation.line.jobs and node.has_room and node.chooser.choose(gpus, free):
            holder = node.reservation.line.head.id
            return Reason("reserved", f"{text}; {node.name} is reserved for job {holder}, which it could delay")
    return Reason("busy", text)


def _too_short(fleet: Fleet, need: Need) -> list[str]:
    """The nodes that could start the job now, if they stayed for long enough."""
    nodes = matching.candidates(fleet, replace(need, time_wanted=0.0), matching.gpus_needed(fleet, need).count)
    return [node.name for node in nodes if not matching.has_time(fleet, need, node)]


def _reserved_text(fleet: Fleet, line: Line) -> str:
    names = ", ".join(sorted(line.reserved, key=natural_order))
    if line.need.near:
        zones = matching.near_zones(fleet, line.need, map(fleet.nodes.__getitem__, line.reserved))
        return next((f"{names}, {zone}" for zone, there in zones.items() if len(there) == len(line.reserved)), names)
    return names


def _obstacles(fleet: Fleet, need: Need) -> str:
    gpus = matching.gpus_needed(fleet, need)
    obstacles = []
    for node in matching.scope(fleet, need).values():
        if matching.is_equipped(need, node) and node.chooser.miss(gpus) is None:
            state, reason = node_state(node)
            out = sorted({gpu_state(node, index)[0] for index in node.gpus if index not in node.usable})
            if state != "ready" or reason:
                obstacles.append(f"{node.name} is {state} ({reason})")
            elif not matching.has_time(fleet, need, node):
                obstacles.append(f"{node.name} {matching.time_left(fleet, node)}, before the job's timeout would end")
            elif out:
                obstacles.append(f"{node.name} has {' and '.join(out)} GPUs")
    more = len(obstacles) - MAX_NODES_NAMED
    return "; ".join(obstacles[:MAX_NODES_NAMED]) + (f"; and {more} more" if more > 0 else "")


def node_view(node: Node, now: float | None = None) -> NodeView:
    state, reason = node_state(node)
    inventory = node.inventory
    seconds_left = None if now is None or node.ends_by == math.inf else max(round(node.ends_by - now), 0)
    if reason is None and seconds_left is not None:
        reason = f"it leaves in {format_duration(seconds_left)}"
    return NodeView(
        name=node.name,
        state=state,
        reason=reason,
        gpus=[_gpu_view(node, gpu) for gpu in inventory.topology.gpus],
        links=inventory.topology.links,
        no_peer_access=inventory.topology.no_peer_access,
        simulated=any(gpu.simulated for gpu in inventory.topology.gpus),
        slots=inventory.slots,
        jobs=sorted({tenant.job for tenant in node.tenants.values()}),
        labels=inventory.labels,
        engine=inventory.engine,
        address=inventory.address,
        network=inventory.network,
        nvlink_domain=inventory.nvlink_domain,
        disk_free=node.disk_free,
        allocation=inventory.allocation,
        seconds_left=seconds_left,
        agent_version=inventory.agent_version,
        protocol=inventory.protocol,
    )


def node_state(node: Node) -> tuple[NodeState, str | None]:
    if node.lost:
        return "lost", "its agent does not answer"
    if node.quarantined:
        return "unhealthy", f"quarantined: {node.holds['quarantined'][None]}"
    if problem := node.problem or node.inventory.driver_problem:
        return "unhealthy", problem
    if node.is_leaving:
        return "draining", f"it is leaving: {node.condition.leaving}"
    if node.drained:
        return "draining", node.holds["drained"][None]
    if node.session is None or node.overdue:
        return "ready", "its next heartbeat is awaited"
    return "ready", PAUSED if None in node.paused else None


def gpu_state(node: Node, index: int) -> tuple[GpuState, str | None, int | None]:
    """The GPU's state, the reason for it, and the job that is on it. It is free only if its node takes jobs."""
    job = next((tenant.job for tenant in node.tenants.values() if index in tenant.gpus), None)
    state: GpuState = "free"
    if reason := node.holds["quarantined"].get(index) or node.condition.faults.get(index):
        state = "quarantined"
    elif node.lost:
        state = "lost"
    elif job is not None:
        state, reason = "busy", node.holds["drained"].get(index)
    elif index in node.condition.foreign:
        state, reason = "foreign", "a process outside benchfleet computes on it"
    elif reason := node.holds["drained"].get(index):
        state = "drained"
    elif node.quarantined or node.drained:
        state = "quarantined" if node.quarantined else "drained"
    elif node_state(node)[0] == "unhealthy":
        state = "unhealthy"
    elif index in node.paused:
        reason = PAUSED
    return state, reason, job


def _gpu_view(node: Node, gpu: Gpu) -> GpuView:
    index = gpu.index
    state, reason, job = gpu_state(node, index)
    load = next((load for load in node.load if load.gpu == index and not node.lost), _NO_LOAD)
    return GpuView(
        **asdict(gpu),
        state=state,
        job=job,
        reason=reason,
        utilisation=load.utilisation,
        temperature=load.temperature,
        power=load.power,
        memory_used=load.memory_used,
    )
