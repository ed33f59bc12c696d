"""The conditions under which an attempt measured: its environment, and what its throughput cost in energy."""

from collections.abc import Iterable, Iterator

from benchfleet.scheduler.jobs import Attempt
from benchfleet_proto.record import Metric

MAX_METRICS_PER_JOULE = 200


def environment_of(attempt: Attempt) -> dict[str, object]:
    """Where the ranks of a gang differ, every value is named."""
    facts: dict[str, dict[str, None]] = {}
    for rank, share in enumerate(attempt.record.nodes):
        given = {"gpu_model": share.gpu_model, "links": share.worst_link}
        for key, value in (given | attempt.exits[rank].environment).items():
            if value:
                facts.setdefault(key, {})[value] = None
    if commit := attempt.job.submission.submitted.origin.git_commit:
        facts["git_commit"] = {commit: None}
    return {key: " + ".join(values) for key, values in facts.items()}


def per_joule(attempt: Attempt, metrics: Iterable[Metric]) -> Iterator[Metric]:
    """Each rate over the mean power of all the attempt's GPUs, if the energy of every one is known."""
    watts = 0.0
    for rank, share in enumerate(attempt.record.nodes):
        report = attempt.exits[rank]
        joules = {gpu.gpu: gpu.energy for gpu in report.telemetry if gpu.energy}
        if report.seconds <= 0 or not joules.keys() >= set(share.gpus):
            return
        watts += sum(joules.values()) / report.seconds
    rates = [metric for metric in metrics if metric.better == "higher" and metric.unit.endswith("/s")]
    for rate in rates[:MAX_METRICS_PER_JOULE] if watts > 0 else ():
        if rate.value is not None:
            yield Metric(
                name=f"{rate.name} per joule",
                value=rate.value / watts,
                unit=rate.unit.removesuffix("/s") + "/J",
                better="higher",
                labels=rate.labels,
                tool="benchfleet",
                step=rate.step,
            )
