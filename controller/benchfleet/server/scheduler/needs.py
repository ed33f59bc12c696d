"""What a job needs of a node. Waiting jobs with equal needs are looked at as one."""

from msgspec import Struct
from msgspec.structs import replace

from benchfleet.server.placement import GpuNeed
from benchfleet.server.scheduler.recipes import Recipe, Recipes
from benchfleet.server.scheduler.turns import Spot
from benchfleet_proto.api import Pin
from benchfleet_proto.spec import JobSpec, Params, param_text
from benchfleet_proto.workspaces import has_workspace

NO_GPUS = GpuNeed(count=0)

AllowedGpus = dict[str, tuple[int, ...]] | None


class Need(Struct, frozen=True, kw_only=True, cache_hash=True):
    gpus: GpuNeed
    gpus_optional: bool = False
    """True if the spec says nothing of GPUs, so that a fleet that has none may run it."""
    nodes: int = 1
    near: bool = False
    """True for a gang that must lie under one switch, or in one NVLink domain."""
    on: tuple[str, ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    engine: bool = False
    """True if the node must have podman or Docker."""
    disk: int = 0
    exclusive: bool = False
    on_drained: bool = False
    pin: Pin | None = None
    allowed: frozenset[tuple[str, int]] | None = None
    """The only GPUs that it may have, by node and index. None for any."""
    turn: Spot | None = None
    """The artifact path at which the job found another one running, and waits its turn."""
    recipe: Recipe | None = None
    partners: tuple[Recipe, ...] = ()
    """The recipes of the jobs that follow it in its trial."""
    follows: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The nodes and GPUs that the job before it in its trial has just left. It goes first, so as to get them."""
    workspaces: frozenset[str] = frozenset()
    """The keys of the workspaces that the node must have ready. The planner sets them for a line's first job."""
    timeout: float | None = None
    time_wanted: float = 0.0
    """How long the node must stay for the job's timeouts to run out."""
    tried: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Where earlier attempts failed. Others are preferred, if they are free."""
    shunned: frozenset[str] = frozenset()
    """Nodes to stay off for as long as another could run the job."""
    shunned_gpus: frozenset[tuple[str, int]] = frozenset()
    larger_than: int = 0
    """GPU memory that ran out. Larger GPUs are waited for, if the fleet has any."""

    def allowed_of(self, node: str, gpus: frozenset[int]) -> frozenset[int]:
        return gpus if self.allowed is None else frozenset(gpu for gpu in gpus if (node, gpu) in self.allowed)

    @property
    def pinned_nodes(self) -> tuple[str, ...]:
        return self.pin.nodes if self.pin else ()

    @property
    def is_small(self) -> bool:
        """Whether any one GPU or slot that comes free can start it. Such a job needs no reservation."""
        return self.gpus.count <= 1 and not self.gpus.total_vram and self.nodes == 1 and not self.exclusive


def need_of(spec: JobSpec, params: Params, pin: Pin | None, allowed: AllowedGpus = None) -> Need:
    resources = spec.resources
    count, prefer = _count(resources.gpus, params), _count(resources.prefer_gpus, params)
    if pin and pin.gpus:
        count, prefer = len(pin.gpus), None
    elif count is None and allowed is not None and not any(allowed.values()):
        count = 0
    gpus = GpuNeed(
        count=1 if count is None else count,
        # The ranks of a gang must be alike.
        prefer=prefer if resources.nodes == 1 else None,
        most=count if resources.total_vram and prefer is None else None,
        vram=resources.vram,
        total_vram=resources.total_vram,
        model=resources.gpu_model,
        vendor=resources.vendor,
        link=resources.link,
    )
    return Need(
        gpus=gpus,
        gpus_optional=count is None and gpus == GpuNeed(count=1),
        nodes=len(pin.nodes) if pin else resources.nodes,
        near=resources.near and resources.nodes > 1 and not pin,
        on=() if pin else resources.on,
        labels=tuple(sorted(resources.labels.items())),
        engine=bool(spec.image),
        disk=resources.disk,
        # Two pairs on one node would share its network, and each would look slow.
        exclusive=resources.exclusive or resources.each == "node_pair",
        on_drained=resources.on_drained,
        pin=pin,
        allowed=None if allowed is None else frozenset((node, gpu) for node in allowed for gpu in allowed[node]),
        timeout=longest_run(spec),
        time_wanted=_time_wanted(spec),
    )


class Needs:
    """The needs of one spec's jobs, each worked out once. Even a large sweep has only a few."""

    def __init__(self, spec: JobSpec, allowed: AllowedGpus = None, family: int = 0) -> None:
        self._spec, self._allowed = spec, allowed
        self._recipes = Recipes(spec, family) if has_workspace(spec) else None
        counts = (spec.resources.gpus, spec.resources.prefer_gpus)
        self.keys = [count[2:-1] for count in counts if isinstance(count, str)]
        """The matrix keys on which the needs depend."""
        self.keys += self._recipes.keys if self._recipes else []
        self._known: dict[tuple[object, ...], Need] = {}

    def of(self, params: Params, pin: Pin | None) -> Need:
        key = pin, *map(repr, map(params.get, self.keys))
        if key not in self._known:
            need = need_of(self._spec, params, pin, self._allowed)
            self._known[key] = replace(need, recipe=self._recipes.of(params)) if self._recipes else need
        return self._known[key]


def longest_run(spec: JobSpec) -> float | None:
    """How long an attempt can keep its GPUs, where the spec bounds that."""
    clean_ups = [step.timeout for step in spec.steps if step.always]
    others = [step.timeout for step in spec.steps if not step.always]
    main = spec.timeout or (None if None in others else sum(filter(None, others)))
    return None if main is None or None in clean_ups else main + sum(filter(None, clean_ups)) + spec.cooldown


def _time_wanted(spec: JobSpec) -> float:
    """The sum of the timeouts that the job states. Unlike in `longest_run`, a step without one counts for nothing."""
    in_turn = sum(step.timeout or 0 for step in spec.steps if not (step.always or step.background))
    beside = max((step.timeout or 0 for step in spec.steps if step.background), default=0)
    return (spec.timeout or max(in_turn, beside)) + sum(step.timeout or 0 for step in spec.steps if step.always)


def _count(value: int | str | None, params: Params) -> int | None:
    return int(param_text(params[value[2:-1]])) if isinstance(value, str) else value
