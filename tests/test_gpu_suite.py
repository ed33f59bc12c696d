"""`make test-gpu` is rehearsed on fake cards, so that no time with a real one goes to mending it."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from scripts import pack_gpu_test
from tests.gpu import __main__ as runner
from tests.gpu.checks import CHECKS
from tests.gpu.evidence import Evidence
from tests.support.fake_card import FakeCards

ROOT = Path(__file__).parents[1]
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="the fake driver needs a C compiler")


def start(variables, *arguments):
    command = [shutil.which("sh"), ROOT / "scripts/test-gpu.sh", *arguments]
    variables = os.environ | {"PYTHON": sys.executable} | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def refusal(variables):
    process = start(variables)
    output, _ = process.communicate()
    assert process.returncode == 2
    return output


def pack_without_packages(folder, version, nats_server):
    """The Python that runs these tests has them all."""
    (folder / "packages").mkdir()
    return pack_gpu_test.write_pack(folder / "pack", version, folder / "packages", nats_server).parent


def rehearse(folder, **hosts):
    """Runs the suite on several hosts at once, each given as its flaws and the checks to run."""
    nats_server = Path(os.environ.get("TEST_NATS_SERVER_NEW") or shutil.which("nats-server"))
    pack, processes, runs = pack_without_packages(folder, VERSION, nats_server), {}, []
    with contextlib.ExitStack() as stack:
        for name, (flaws, checks) in hosts.items():
            cards = stack.enter_context(FakeCards(folder / name, flaws=flaws))
            variables = cards.variables | {"GPU_TEST_PACK": pack, "GPU_TEST_OUTPUT": folder / name / "output"}
            processes[name] = stack.enter_context(start(variables, "--load-seconds=5", *checks))
        for name, process in processes.items():
            output, _ = process.communicate()
            assert not (folder / name / "refused").exists(), "nvidia-smi was used for more than a query"
            verdicts = dict(re.findall(r"^(\w+) +(passed.*|FAILED)$", output, re.MULTILINE))
            saved = {path.name: path.read_text() for path in (folder / name).glob("output/*/*")}
            runs.append(SimpleNamespace(exit_code=process.returncode, output=output, verdicts=verdicts, saved=saved))
    return runs


@needs_compiler
@pytest.mark.timeout(300)
def test_every_check_passes_on_a_sound_card_and_fails_on_a_flawed_one(tmp_path):
    others = [name for name in CHECKS if name != "foreign"]
    flaws = ["other_name", "other_clique", "shows_all", "wrong_energy", "leaks", "miscounts", "odd_oom", "no_fault"]
    sound, flawed, blind, container = rehearse(
        tmp_path,
        sound=([], []),
        flawed=(flaws, others),
        blind=(["hides_strangers"], ["foreign"]),
        container=(["host_pids"], ["foreign"]),
    )

    assert (sound.exit_code, sound.verdicts) == (0, dict.fromkeys(CHECKS, "passed")), sound.output
    assert sorted(sound.saved) == ["cluster.log", "driver.jsonl", "jobs.jsonl", "report.txt"]
    lines = [json.loads(line) for line in sound.saved["driver.jsonl"].splitlines()]
    answers = [(line["call"], line.get("answer", line.get("error"))) for line in lines if "call" in line]
    assert ("nvmlDeviceGetPowerUsage", 650_000) in answers
    assert ("nvmlDeviceGetMigMode", "NVMLError_NotSupported") in answers
    fabrics = [line["arguments"][1] for line in lines if line.get("call") == "nvmlDeviceGetGpuFabricInfoV"]
    assert (fabrics[0]["clusterUuid"][:2], fabrics[0]["cliqueId"]) == ([0x3C, 0x1D], 32766)
    assert "CUDA out of memory" in sound.saved["jobs.jsonl"]

    assert (flawed.exit_code, flawed.verdicts) == (1, dict.fromkeys(others, "FAILED")), flawed.output
    for claim in [
        "GPU 1's model is 'NVIDIA H100 NVL', not 'NVIDIA H100'",
        "its NVLink domain is",
        "the number of GPUs that it sees is 1, not 2",
        "the first check's verdict is unrated (failed: wrong answers",
        "energy in J",
        "that memory is free again",
        "its category is 'gpu_oom', not",
        "its category is 'kernel_fault', not",
    ]:
        assert f"not so: {claim}" in flawed.saved["report.txt"]
    assert blind.exit_code == 1
    assert "not so: the job beside it is marked as disturbed\n    not so: the GPU is shown as foreign" in blind.output
    assert (container.exit_code, container.verdicts) == (0, {"foreign": "passed in part"}), container.output


def test_a_check_that_hangs_or_breaks_does_not_stop_the_next(tmp_path, monkeypatch):
    checks = {
        "hangs": lambda rig, verdict: time.sleep(1000),
        "breaks": lambda rig, verdict: 1 / 0,
        "holds": lambda rig, verdict: verdict.expect(True, "it runs"),
    }
    monkeypatch.setattr(runner, "CHECKS", checks)
    rig = SimpleNamespace(evidence=Evidence(tmp_path), tidy=lambda name: None)
    verdicts = runner.run_checks(rig, list(checks), seconds=1)
    assert [verdict.word for verdict in verdicts.values()] == ["FAILED", "FAILED", "passed"]
    assert "OutOfTime" in verdicts["hangs"].failures[0] and "ZeroDivisionError" in verdicts["breaks"].failures[0]


def test_with_no_gpu_it_says_so(tmp_path):
    for name in ("dirname", "timeout"):
        (tmp_path / name).symlink_to(shutil.which(name))
    assert "no NVIDIA GPU to test: nvidia-smi is not on PATH" in refusal({"PATH": tmp_path})
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho No devices found.\nexit 6\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert "no NVIDIA GPU to test: nvidia-smi says: No devices found." in refusal({"PATH": tmp_path})


@needs_compiler
def test_a_pack_for_another_python_is_refused(tmp_path):
    pack = pack_without_packages(tmp_path, "3.99", Path(__file__))
    output = refusal(FakeCards(tmp_path / "host").variables | {"GPU_TEST_PACK": pack})
    assert f"needs python{VERSION}-" in output and "holds: python3.99-" in output


def test_a_pack_past_its_limit_is_refused_and_the_last_one_kept(tmp_path, monkeypatch):
    pack = pack_without_packages(tmp_path, "3.12", Path(__file__))
    before = {path: path.read_bytes() for path in pack.iterdir()}
    monkeypatch.setattr(pack_gpu_test, "MAX_PACK_BYTES", 1000)
    with pytest.raises(SystemExit, match="the pack would take"):
        pack_gpu_test.write_pack(pack, "3.13", tmp_path / "packages", Path(__file__))
    assert {path: path.read_bytes() for path in pack.iterdir()} == before
