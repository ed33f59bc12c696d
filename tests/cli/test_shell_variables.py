"""Which of the shell's variables go with a submission."""

import pytest

from benchfleet import InputError
from benchfleet.client.shell_variables import shell_variables
from benchfleet.jobfile import load_job

TUNING = {
    "OMP_NUM_THREADS": "8",
    "NCCL_ALGO": "Ring",
    "NCCL_IB_PKEY": "0",
    "GGML_CUDA_FORCE_MMQ": "1",
    "HSA_OVERRIDE_GFX_VERSION": "11.5.1",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "VLLM_MAX_NUM_BATCHED_TOKENS": "8192",
    "VLLM_QUANT_PER_TOKEN": "1",
    "RAYON_NUM_THREADS": "2",
}
OF_THIS_HOST = {"CUDA_HOME": "/opt/cuda", "NCCL_SOCKET_IFNAME": "eth0", "UCX_NET_DEVICES": "mlx5_0:1"}
SECRETS = {
    "VLLM_API_KEY": "1234",
    "VLLM_S3_ACCESS_KEY_ID": "minio",
    "VLLM_APITOKEN": "abc",
    "VLLM_AUTH_HEADER": "X-Key: abc",
    "TRITON_PRIVATE_KEY_PEM": "abc",
    "OLLAMA_TOKEN": "hunter2",
    "LLAMA_ARG_X": "hf_abcdefghijklmnop",
    "VLLM_CACHE_URL": "redis://me:hunter2hunter2@cache",
}
OTHERS = {
    "HF_TOKEN": "hunter2",
    "EDITOR": "vi",
    "TF_VAR_db": "hunter2",
    "CUDA_VERSION": "13.0",
    "CUDA_DEVICE_ORDER": "x",
}
SHELL = TUNING | OF_THIS_HOST | SECRETS | OTHERS | {"CUDA_VISIBLE_DEVICES": "1", "PATH": "/bin"}


@pytest.mark.parametrize("is_local", [True, False])
def test_tuning_travels_and_paths_stay_on_this_host_and_secrets_stay_in_the_shell(is_local):
    carried = shell_variables(SHELL, load_job(["true"]), is_local)
    assert carried.tuning == TUNING | (OF_THIS_HOST if is_local else {})
    assert (carried.search, carried.visibility) == (
        ({"PATH": "/bin"}, {"CUDA_VISIBLE_DEVICES": "1"}) if is_local else ({}, {})
    )
    said = " ".join(carried.notices)
    assert all(name in said for name in TUNING | OF_THIS_HOST | SECRETS) and "hunter2" not in said


def test_the_jobs_own_value_wins_unsaid():
    spec = load_job(["true"], {"env": {"OMP_NUM_THREADS": "2"}})
    assert not any(shell_variables({"OMP_NUM_THREADS": "8"}, spec, True))


def test_only_the_entry_that_is_not_utf8_is_left_out():
    carried = shell_variables({"PATH": "/a:/caf\udce9:/b"}, load_job(["true"]), True)
    assert carried.search == {"PATH": "/a:/b"} and "in PATH" in carried.notices[0]


@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
def test_env_cannot_choose_gpus(name):
    for job in ({"command": "x", "env": {name: "0"}}, {"steps": [{"command": "x", "env": {name: "0"}}]}):
        with pytest.raises(InputError, match=f"{name}.*--gpus"):
            load_job(job)
