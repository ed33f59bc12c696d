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
    concurrency: int
    requests: int
    isl: int
    osl: int


@dataclass(frozen=True)
class Figures:
    launched_at: float
    ttft_ms: float
    itl_ms: float
    latency_ms: float
    tokens_per_s: float


def run_benchfleet(load: Load) -> Figures:
    flags = {
        "--benchmark-name": "benchmark",
        "--endpoint-url": load.url,
        "--requests": load.requests,
        "--std": 0,
    }
    with tempfile.TemporaryDirectory() as folder:
        launched_at = time.monotonic()
        program = [sys.executable, "-m", "benchfleet", "endpoint", "--json", "--no-plots"]
        level = json.loads(_run(program, flags, load, folder))
    if level["failed"]:
        raise SystemExit(f"benchfleet's requests failed: {level['warnings']}")
    medians = [level[name]["p50"] or 0.0 for name in ("ttft_ms", "itl_ms", "latency_ms")]
    return Figures(launched_at, medians[0], medians[1], medians[2], level["output_tokens_per_s"])


def run_aiperf(program: str, load: Load) -> Figures:
    flags = {
        "--url": load.url,
        "--endpoint-type": "chat",
        "--request-count": load.requests,
        "--extra-inputs": json.dumps({"max_tokens": load.osl, "min_tokens": load.osl, "ignore_eos": True}),
        "--artifact-dir": "out",
        "--ui": "none",
    }
    switches = ["--streaming", "--use-server-token-count", "--no-gpu-telemetry", "--no-server-metrics"]
    with tempfile.TemporaryDirectory() as folder:
        launched_at = time.monotonic()
        _run([program, "profile", *switches], flags, load, folder)
        found = json.loads(Path(folder, "out", "profile_export_aiperf.json").read_text())
    if found["request_count"]["avg"] != load.requests:
        raise SystemExit(f"only {found['request_count']['avg']} of aiperf's {load.requests} requests succeeded")
    medians = [found[name]["p50"] for name in ("time_to_first_token", "inter_token_latency", "request_latency")]
    return Figures(launched_at, medians[0], medians[1], medians[2], found["output_token_throughput"]["avg"])


def _run(program: list[str], flags: dict[str, object], load: Load, folder: str) -> str:
    shared = {name: getattr(load, name) for name in ("model", "tokenizer", "concurrency", "isl", "osl")}
    flags = flags | {f"--{name}": value for name, value in shared.items()}
    done = subprocess.run(
        program + [str(word) for pair in flags.items() for word in pair],
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=RUN_SECONDS,
    )
    if done.returncode:
        raise SystemExit(f"{program[0]} exited {done.returncode}:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout
