"""The shipped script under a real PyTorch, on CPUs. `make test-check` names its Python in TEST_TORCH_PYTHON."""

import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from benchfleet.check.plan import JOBS

STAGED = [os.environ["TEST_TORCH_PYTHON"], str(Path(__file__).with_name("staged.py"))]
pytestmark = pytest.mark.timeout(600)


def probe(tmp_path, stage, staged):
    variables = {
        "STAGED": staged,
        "BENCHFLEET_NODE": "n",
        "BENCHFLEET_GPUS": "2,5",
        "BENCHFLEET_SCRATCH": str(tmp_path),
    }
    command = [*STAGED, JOBS / "probe.py", stage]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    rows = re.findall(r"^::metric (\w+) (\S+).*?(?: gpu=(\S+))?$", done.stdout, re.MULTILINE)
    return done, {(name, gpu): float(value) for name, value, gpu in rows if name != "ready"}


@pytest.mark.parametrize("staged", ["gpus", "gpus bfloat16"])
def test_a_right_product_passes_in_every_format(tmp_path, staged):
    done, figures = probe(tmp_path, "gpu", staged)
    assert done.returncode == 0, done.stderr
    assert [figures.pop(("wrong_values", gpu)) for gpu in "25"] == [0, 0]
    assert figures.keys() == {(name, gpu) for name in ("matmul", "memory", "to_gpu", "from_gpu") for gpu in "25"}


def test_one_wrong_element_is_found_in_each_round_and_format(tmp_path):
    assert probe(tmp_path, "gpu", "gpus wrong-n")[1]["wrong_values", "2"] == 4


def test_links_and_the_all_reduce_of_gpus_are_measured_and_right(tmp_path):
    done, figures = probe(tmp_path, "node", "gpus")
    assert done.returncode == 0, done.stderr
    assert figures.pop(("wrong_values", "2,5")) == figures.pop(("wrong_values", "")) == 0
    assert figures.keys() == {("copy", "2,5"), ("all_reduce", "")}


@pytest.mark.parametrize(("stage", "part"), [("gpu", "2"), ("node", "2,5")])
def test_every_word_that_a_copy_loses_is_counted(tmp_path, stage, part):
    assert probe(tmp_path, stage, "gpus lost-copies")[1]["wrong_values", part] >= 2**18


def test_a_pytorch_without_nccl_stops_before_the_hardware_could_be_blamed(tmp_path):
    done, _ = probe(tmp_path, "node", "gpus no-nccl")
    assert done.returncode == 1 and "built without NCCL" in done.stderr and "ready" not in done.stdout


def test_a_pytorch_for_cpus_does_not_pass_for_a_real_gpu(tmp_path):
    done, figures = probe(tmp_path, "gpu", "gpus no-cuda")
    assert done.returncode == 1 and "neither CUDA nor ROCm" in done.stderr and not figures


def test_a_slow_node_and_a_wrong_one_are_drained_and_the_others_are_not(cluster, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.join(STAGED)} "$@"\n')
    python.chmod(0o755)
    cluster.add_controller()
    for name in ("n1", "n2", "n3", "n4"):
        cluster.add_agent(name, "cpu")
    cluster.await_nodes("n1", "n2", "n3", "n4")
    report = cluster.client.check(python=str(python), env={"STAGED": "slow-n2 wrong-n4"}, drain=True)
    verdicts = {part.name: part.verdict for part in report.parts if part.type == "node"}
    assert verdicts == {"n1": "ok", "n2": "slow", "n3": "ok", "n4": "failed"}, report
    assert [node.name for node in cluster.client.nodes() if node.state == "draining"] == ["n2", "n4"]
    assert [part.figures[0].metric for part in report.parts if part.type == "link"] == ["all_reduce"] * 3


def test_a_wheel_holds_the_job_files_and_the_script(tmp_path):
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, root], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {Path(name).name for name in wheel.namelist() if name.startswith("benchfleet/check/jobs/")}
    assert shipped == {"gpu.toml", "node.toml", "network.toml", "probe.py"}
