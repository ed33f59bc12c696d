"""Running benchfleet or aiperf on the same load."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

RUN_SECONDS = 600


@dataclass(frozen=True)
class Load:
    url: str
    model: str
    tokenizer: str
    concurrency: int | None
    requests: int
    isl: int | None = None
    osl: int | None = None
    trace: Path | None = None
    """A Mooncake trace, which gives the lengths. With no `concurrency`, it gives the times too."""


@dataclass(frozen=True)
class Figures:
    launched_at: float
    ttft_ms: float
    itl_ms: float
    latency_ms: float
    tokens_per_s: float
    late_p99_ms: float | None = None


def run_benchfleet(load: Load) -> Figures:
    flags = {
        "--benchmark-name": "benchmark",
        "--endpoint-url": load.url,
        "--requests": load.requests,
        "--std": 0,
        "--dataset": load.trace,
        "--replay": None if load.concurrency else 1,
    }
    with tempfile.TemporaryDirectory() as folder:
        launched_at = time.monotonic()
        program = [sys.executable, "-m", "benchfleet", "endpoint", "--json", "--no-plots"]
        level = json.loads(_run(program, flags, load, folder))
    if level["failed"]:
        raise SystemExit(f"benchfleet's requests failed: {level['warnings']}")
    medians = [level[name]["p50"] or 0.0 for name in ("ttft_ms", "itl_ms", "latency_ms")]
    return Figures(
        launched_at, medians[0], medians[1], medians[2], level["output_tokens_per_s"], level["late_ms"]["p99"]
    )


def run_aiperf(program: str, load: Load) -> Figures:
    lengths = {} if load.trace else {"max_tokens": load.osl, "min_tokens": load.osl}
    flags = {
        "--url": load.url,
        "--endpoint-type": "chat",
        "--request-count": load.requests,
        "--extra-inputs": json.dumps(lengths | {"ignore_eos": True}),
        "--input-file": load.trace,
        "--custom-dataset-type": load.trace and "mooncake_trace",
        "--artifact-dir": "out",
        "--ui": "none",
    }
    switches = ["--streaming", "--use-server-token-count", "--no-gpu-telemetry", "--no-server-metrics"]
    if load.trace:
        switches.append("--no-fixed-schedule" if load.concurrency else "--fixed-schedule")
    with tempfile.TemporaryDirectory() as folder:
        launched_at = time.monotonic()
        _run([program, "profile", *switches], flags, load, folder)
        found = json.loads(Path(folder, "out", "profile_export_aiperf.json").read_text())
    if found["request_count"]["avg"] != load.requests:
        raise SystemExit(f"only {found['request_count']['avg']} of aiperf's {load.requests} requests succeeded")
    medians = [found[name]["p50"] for name in ("time_to_first_token", "inter_token_latency", "request_latency")]
    return Figures(launched_at, medians[0], medians[1], medians[2], found["output_token_throughput"]["avg"])


def verdict_of(met: bool) -> str:
    return "met" if met else "MISSED"


def _run(program: list[str], flags: dict[str, object], load: Load, folder: str) -> str:
    shared = {name: getattr(load, name) for name in ("model", "tokenizer", "concurrency", "isl", "osl")}
    flags = flags | {f"--{name}": value for name, value in shared.items()}
    done = subprocess.run(
        program + [str(word) for pair in flags.items() if pair[1] is not None for word in pair],
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=RUN_SECONDS,
    )
    if done.returncode:
        raise SystemExit(f"{program[0]} exited {done.returncode}:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout
