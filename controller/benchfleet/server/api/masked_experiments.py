"""An experiment as a viewer may see it. Its stored spec is not masked, since the driver submits trials from it."""

from collections.abc import Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from benchfleet_proto import api
from benchfleet_proto.job_secrets import secrets_in_values, secrets_of_job
from benchfleet_proto.masked_records import fingerprint
from benchfleet_proto.masking import masked
from benchfleet_proto.spec import JobSpec, Origin

_MAY_HOLD_SECRETS = ("steps", "env", "setup", "wrapper", "matrix")


def masked_experiment(view: api.ExperimentView) -> api.ExperimentView:
    spec = view.spec
    known = secrets_of_job(spec, {})
    for values in spec.matrix.axes.values() if spec.matrix else ():
        for params in values:
            known |= secrets_in_values(params) | secrets_of_job(spec, params)
    fields = msgspec.to_builtins(spec)
    fields |= {key: _masked(fields[key], known) for key in _MAY_HOLD_SECRETS if key in fields}
    return replace(view, spec=msgspec.convert(fields, JobSpec), origin=Origin(owner=view.origin.owner))


def _masked(value: Any, known: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, known) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item, known) for item in value]
    # With a fingerprint, as in records, so that cells which differ only in a secret stay apart.
    return masked(value, known, fingerprint) if isinstance(value, str) else value
