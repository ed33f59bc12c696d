"""`show --script`: putting an attempt's assignment together again, for its node to write as a script."""

import zlib
from functools import partial

from msgspec.structs import replace

from benchfleet.plumbing.tasks import paced
from benchfleet.server.api.questions import Questions
from benchfleet.server.scheduler.attempts import GANG_PORTS
from benchfleet.server.scheduler.expansion import jobs_of
from benchfleet.server.scheduler.facts import Submitted
from benchfleet.server.scheduler.recipes import Recipes, named_digest
from benchfleet.server.scheduler.state import State
from benchfleet.server.scheduler.views import JobViews
from benchfleet.server.store.history import History
from benchfleet_proto import api
from benchfleet_proto.errors import InputError
from benchfleet_proto.messages import Assign, Gang, Workspace, WriteScript
from benchfleet_proto.record import AttemptRecord, JobRecord
from benchfleet_proto.spec import Params
from benchfleet_proto.workspaces import commit_of


async def script_for(request: api.GetScript, state: State, history: History, questions: Questions) -> bytes:
    live = state.jobs.get(request.job)
    record = JobViews(state).record(live) if live else history.result(request.job)
    if record and record.imported_from:
        raise InputError(f"job {record.id} was imported from a log, so what it ran is not known")
    if record is None or (submitted := history.submission_of(record.id)) is None:
        raise InputError(f"there is no job {request.job}; `benchfleet jobs` lists them")
    attempt = _attempt(record, request)
    params = await _params(submitted, record)
    spec, share = replace(submitted.spec, matrix=None, repeat=1), attempt.nodes[request.rank]
    workspace, recipes = None, Recipes(spec, 0)
    if recipe := recipes.of(params):
        recorded = live.submission.family.digest_of(recipe) if live else record.environment.get("image_digest")
        digest = recipe.image and (named_digest(recipe.image) or str(recorded or "") or None)
        workspace = Workspace(
            key=recipe.key(digest),
            commit=commit_of(spec, params),
            image=recipe.image,
            digest=digest,
            is_setup=attempt.failed_in_setup,
        )
        if attempt.failed_in_setup:
            spec, params = recipes.setup_spec(params, only_pull=False), recipes.params_seen(params)
    assignment = Assign(
        token=attempt.token,
        job=record.id,
        submission=submitted.id,
        attempt=attempt.number,
        rank=request.rank,
        gpus=share.gpus,
        spec=spec,
        params=params,
        origin=submitted.origin,
        gang=_gang(state, attempt),
        workspace=workspace,
    )
    # The record has the CPUs of only the last attempt's first rank.
    cpus = record.environment.get("cpus") if attempt is record.attempts[-1] and not request.rank else None
    question = partial(WriteScript, assignment=assignment, workdir=attempt.workdir, cpus=str(cpus) if cpus else None)
    return await questions.script(share.node, question)


def _attempt(record: JobRecord, request: api.GetScript) -> AttemptRecord:
    if not record.attempts:
        raise InputError(f"job {record.id} has not run on any node; `benchfleet why {record.id}` says why")
    found = [attempt for attempt in record.attempts if request.attempt in (None, attempt.number)]
    if not found:
        raise InputError(f"job {record.id} has no attempt {request.attempt}; it has had {len(record.attempts)}")
    if not 0 <= request.rank < len(found[-1].nodes):
        raise InputError(f"job {record.id} has no rank {request.rank}; its last is {len(found[-1].nodes) - 1}")
    return found[-1]


async def _params(submitted: Submitted, record: JobRecord) -> Params:
    """The job's parameters as they were submitted. In its record, those that are secrets are masked."""
    async for number, (_, params, _) in paced(jobs_of(submitted)):
        if number == record.id:
            return params
    return record.params


def _gang(state: State, attempt: AttemptRecord) -> Gang | None:
    """The port follows from the token, so that the scripts of all ranks agree on it."""
    if len(names := [share.node for share in attempt.nodes]) == 1:
        return None
    hosts = [node.inventory.address if (node := state.fleet.nodes.get(name)) else name for name in names]
    return Gang(hosts, GANG_PORTS[zlib.crc32(attempt.token.encode()) % len(GANG_PORTS)], names)
