"""The conditions that jobs ran in: their environment, and what disturbed them."""

import re
from collections import Counter
from collections.abc import Iterator

from benchfleet.analysis.cells import shares_of
from benchfleet.text.job_text import command_text
from benchfleet.text.network_text import reach
from benchfleet.text.wording import first_few
from benchfleet_proto.record import JobRecord
from benchfleet_proto.telemetry import BOOKKEEPING_KEYS

MAX_VALUES_NAMED = 4
PARAMETER = "parameter "
"""The prefix of the environment keys under which `--by` keeps the parameters that it compares."""
NETWORK = "network"
"""The key for how far apart a gang's nodes were."""
FILE_KINDS = ("program", "file")
"""The kinds of key whose value is a file's path, size and time."""
_CPU_SPAN = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")


def conditions_of(records: list[JobRecord]) -> dict[str, set[str]]:
    """Every value that each part of the environment took."""
    seen: dict[str, set[str]] = {}
    for record in records:
        for key, text in _conditions(record):
            seen.setdefault(key, set()).add(text)
    return seen


def kind_of(key: str) -> str:
    """The kind of an environment key: `env` for `env.NAME`, and `command` for `command` and `command.STEP`."""
    return key.partition(".")[0]


def says_what_ran(record: JobRecord) -> bool:
    """Whether the record's environment lists its command, variables and files. Imported and older ones do not."""
    return any(kind_of(key) == "command" for key in record.environment)


def core_counts(records: list[JobRecord]) -> set[str]:
    return {_cpu_count(str(cpus)) for record in records if (cpus := record.environment.get("cpus"))}


def disturbance_codes(record: JobRecord) -> list[str]:
    return list(dict.fromkeys(reason.code for last in record.attempts[-1:] for reason in last.disturbances))


def disturbances_of(records: list[JobRecord]) -> Counter[str]:
    """How many of the jobs each disturbance touched."""
    return Counter(code for record in records for code in disturbance_codes(record))


def listed(values: set[str]) -> str:
    return first_few(sorted(values), MAX_VALUES_NAMED)


def _conditions(record: JobRecord) -> Iterator[tuple[str, str]]:
    links = ", ".join(sorted({share.worst_link for share in shares_of(record) if share.worst_link}))
    written = {} if says_what_ran(record) else {"command": command_text(record.command)}
    for key, value in {"links": links, NETWORK: reach(shares_of(record)), **record.environment, **written}.items():
        if key in BOOKKEEPING_KEYS:
            continue
        if key == "cpus" and value:
            yield key, _cpu_count(str(value))
        elif value == "" and kind_of(key) == "env":
            yield key, '""'
        elif isinstance(value, bool):
            yield key, str(value).lower()
        elif key != "gpu_model" and value not in (None, ""):
            yield key, f"{value:g}" if isinstance(value, float) else str(value)


def _cpu_count(text: str) -> str:
    """Count the cores in a CPU list, since which ones a job gets is chance. A gang's ranks are joined by `+`."""
    ranks = (_CPU_SPAN.findall(rank) for rank in text.split("+"))
    counts = {sum(int(last or first) - int(first) + 1 for first, last in spans) for spans in ranks}
    return " + ".join(map(str, sorted(counts)))
