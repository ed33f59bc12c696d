"""The start of a Mooncake trace, sent by benchfleet and by aiperf to a mock that notes what came and when."""

import itertools
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import uvloop

from benchfleet.endpoint.protocol.tokenizer_files import load_tokenizer
from benchfleet.text.terminal import format_table
from benchmarks.endpoint import mock
from benchmarks.endpoint.clients import Figures, Load, run_aiperf, run_benchfleet, verdict_of

RATE = 500
LAPS = 10  # so that most prompts are made while the replay runs
USERS = 32
MAX_LATE_MS = 5
MAX_LENGTH_ERROR = 0.01

Rows = list[dict[str, Any]]


def measure(trace: Path, tokenizer: str, aiperf: str | None) -> bool:
    with trace.open() as file:
        sample: Rows = [json.loads(line) for line in itertools.islice(file, mock.MAX_PROMPTS_KEPT)]
    timed = _at_rate(sample)
    results: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as folder, mock.running(0, 0, keeps_prompts=True) as url:

        def send(tool: str, rows: Rows, users: int | None) -> tuple[Figures, list[mock.Served]]:
            path = Path(folder, f"{len(rows)}.jsonl")
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
            load = Load(url, mock.MODEL, tokenizer, users, len(rows), trace=path)
            seen = run_aiperf(aiperf, load) if aiperf and tool == "aiperf" else run_benchfleet(load)
            return seen, mock.take_served(url)

        for tool in ["benchfleet", *(["aiperf"] if aiperf else [])]:
            seen, served = send(tool, sample, USERS)
            replayed, arrivals = send(tool, timed, None)
            results[tool] = {
                "worst error of a prompt's length, %": 100 * uvloop.run(_length_error(sample, served, tokenizer)),
                "answers asked for at another length": _other_answers(sample, served),
                "seconds to the first request": min(one.asked_at for one in served) - seen.launched_at,
                f"chunks a second, with {USERS} users": seen.tokens_per_s,
                f"ms late at {RATE} a second, p99": _late_p99_ms(timed, arrivals),
            }
            if replayed.late_p99_ms is not None:
                print(f"by its own clock, {tool} wrote its requests {replayed.late_p99_ms:.2f} ms late (p99)")
    ours = results["benchfleet"]
    error, other_answers, wait, chunks, late = ours.values()
    _, _, their_wait, their_chunks, _ = results.get("aiperf", ours).values()
    targets = [
        (f"under {MAX_LENGTH_ERROR:.0%}", error < 100 * MAX_LENGTH_ERROR),
        ("none", not other_answers),
        ("a fifth of aiperf's", wait < their_wait / 5 if aiperf else None),
        ("3 times aiperf's", chunks >= 3 * their_chunks if aiperf else None),
        (f"under {MAX_LATE_MS}", late < MAX_LATE_MS),
    ]
    rows = [
        [name, *(f"{found[name]:,.2f}" for found in results.values()), target, "" if met is None else verdict_of(met)]
        for name, (target, met) in zip(ours, targets, strict=True)
    ]
    print(f"\n{len(sample)} requests of {trace.name}, and {LAPS} laps of them for the lateness, as the mock saw them")
    print(format_table(["FIGURE", *map(str.upper, results), "TARGET", "RESULT"], rows))
    return all(met is not False for _, met in targets)


def _at_rate(sample: Rows) -> Rows:
    """The sample several times over, with its bursts, at `RATE` on average."""
    start, lap_ms = sample[0]["timestamp"], 1000 * len(sample) / RATE
    scale = lap_ms / (sample[-1]["timestamp"] - start)
    return [
        row | {"timestamp": round(lap * lap_ms + (row["timestamp"] - start) * scale)}
        for lap in range(LAPS)
        for row in sample
    ]


async def _length_error(sample: Rows, served: list[mock.Served], tokenizer: str) -> float:
    count = await load_tokenizer(tokenizer)
    sent = sorted([await count(one.prompt) for one in served])
    meant = sorted(row["input_length"] for row in sample)
    return max(float(abs(got / wanted - 1)) for got, wanted in zip(sent, meant, strict=True))


def _other_answers(sample: Rows, served: list[mock.Served]) -> int:
    sent, meant = sorted(one.tokens for one in served), sorted(row["output_length"] for row in sample)
    return sum(got != wanted for got, wanted in zip(sent, meant, strict=True))


def _late_p99_ms(rows: Rows, served: list[mock.Served]) -> float:
    """A tool's start is not known to the mock, so the promptest request counts as on time."""
    arrivals = sorted(one.asked_at * 1000 for one in served)
    delays = [came - row["timestamp"] for came, row in zip(arrivals, rows, strict=True)]
    return float(statistics.quantiles(delays, n=100)[98] - min(delays))
