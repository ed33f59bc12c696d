"""Which of the submitting shell's variables go with a submission."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from benchfleet.text.job_text import shortened
from benchfleet.text.wording import first_few
from benchfleet_proto.errors import InputError
from benchfleet_proto.secrecy import is_kept_back
from benchfleet_proto.spec import JobSpec
from benchfleet_proto.text import as_text
from benchfleet_proto.units import KIB
from benchfleet_proto.visible_devices import VISIBILITY_VARIABLES

MAX_TUNING_BYTES = 64 * KIB
MAX_NAMED = 20
MAX_SHOWN_CHARACTERS = 60
SEARCH_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_VERSION")

_FAMILIES = {
    "threads and maths": "OMP GOMP KMP MKL OPENBLAS GOTO BLIS VECLIB NUMEXPR NUMBA DNNL ONEDNN TBB MALLOC TCMALLOC",
    "NVIDIA": "CUDA CUBLAS CUBLASLT CUDNN CUFFT CUSPARSE CUSOLVER CUTLASS CUPY NVTE NVSHMEM TRT TRTLLM TLLM",
    "AMD": "HSA HIP ROCM ROCR ROC ROCBLAS HIPBLASLT ROCFFT MIOPEN TENSILE AITER AMD AMDVLK RADV",
    "other GPUs": "VK SYCL ZE ZES ONEAPI",
    "communication": "NCCL RCCL GLOO UCX UCC FI OMPI_MCA I_MPI MPICH HOROVOD",
    "frameworks": "PYTORCH TORCH TORCHINDUCTOR TORCHDYNAMO ATEN TRITON XLA JAX TF ORT FLASH_ATTENTION FLASHINFER",
    "inference": "GGML LLAMA OLLAMA VLLM SGLANG SGL",
}
_SINGLE = (
    "NVIDIA_TF32_OVERRIDE GPU_MAX_HW_QUEUES GPU_MAX_HEAP_SIZE GPU_MAX_ALLOC_PERCENT GOMAXPROCS TOKENIZERS_PARALLELISM "
    "LD_PRELOAD GLIBC_TUNABLES PYTHONHASHSEED PYTHONOPTIMIZE PYTHONMALLOC PYTHON_GIL PYTHON_JIT "
    "HF_HOME HF_HUB_CACHE HF_HUB_OFFLINE TRANSFORMERS_OFFLINE"
)
_TUNING = re.compile(
    "|".join(rf"{prefix}_\w+" for prefixes in _FAMILIES.values() for prefix in prefixes.split())
    + rf"|[A-Z]\w*_(?:NUM|MAX)_THREADS|{'|'.join(_SINGLE.split())}",
    re.ASCII,
)
_NOT_TUNING = re.compile(
    r"\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER"  # The node sets these.
    r"|(?!HSA_OVERRIDE)\w+_(?:VERSION|BUILD_NUMBER)"  # A container image describes itself with these.
    r"|TF_(?:VAR|CLI|TOKEN|LOG|CLOUD|WORKSPACE|IN_AUTOMATION|BUILD)(?:_\w+)?|LLAMA_CLOUD_\w+"  # Other tools' own.
)
_NAMES_A_PLACE = re.compile(
    r"(?:PATH|DIR|HOME|ROOT|FILE|FILENAMES|PRELOAD|IFNAME|IFACE|INTERFACE|HCA|NETDEV|NET_DEVICES|IF_(?:IN|EX)CLUDE"
    r"|_HOST|_IP|ADDR|COMM_ID)$",
    re.IGNORECASE,
)


class ShellVariables(NamedTuple):
    search: dict[str, str]
    tuning: dict[str, str]
    visibility: dict[str, str]
    notices: list[str]


def shell_variables(
    shell: Mapping[str, str], spec: JobSpec, is_local: bool, has_guests: bool = False
) -> ShellVariables:
    """Choose the shell's variables that go with a job. Paths and interface names go only to the local cluster.

    If that has guests, on other hosts, only the search paths still go, and the guests' agents ignore those.
    """
    carried = ShellVariables({}, {}, {}, [])
    secret, local_only, not_text = [], [], []
    for name in sorted(filter(is_carried, shell)):
        value = shell[name]
        if name in spec.env or name in spec.secrets or (name in SEARCH_VARIABLES and not is_local):
            continue
        if as_text(value) != value:
            entries = value.split(":") if name.endswith("PATH") else [value]
            not_text += [f"{as_text(entry)} in {name}" for entry in entries if as_text(entry) != entry]
            if not (value := ":".join(entry for entry in entries if as_text(entry) == entry)):
                continue
        if name in SEARCH_VARIABLES:
            carried.search[name] = value
        elif is_kept_back(name, value):
            secret.append(name)
        elif (has_guests or not is_local) and (name in VISIBILITY_VARIABLES or _names_a_place(name, value)):
            local_only.append(name)
        else:
            (carried.visibility if name in VISIBILITY_VARIABLES else carried.tuning)[name] = value
    if sum(map(len, carried.tuning.values())) > MAX_TUNING_BYTES:
        longest = max(carried.tuning, key=lambda name: len(carried.tuning[name]))
        raise InputError(f"this shell's tuning variables take over {MAX_TUNING_BYTES // KIB} KiB; unset {longest}")
    taken = [
        f"{name}={shortened(value, MAX_SHOWN_CHARACTERS)}"
        for name, value in (carried.visibility | carried.tuning).items()
    ]
    for text, names in (
        ("taken from this shell", taken),
        ("not sent, as secrets (name them in `secrets`)", secret),
        ("not sent, as they are about this host", local_only),
        ("left out, as it is not UTF-8", not_text),
    ):
        if names:
            carried.notices.append(f"{text}: {first_few(names, MAX_NAMED)}")
    return carried


def is_carried(name: str) -> bool:
    """Whether a variable of this name may go with a submission."""
    if name in SEARCH_VARIABLES or name in VISIBILITY_VARIABLES:
        return True
    return bool(_TUNING.fullmatch(name)) and not _NOT_TUNING.fullmatch(name)


def _names_a_place(name: str, value: str) -> bool:
    return "/" in value or value.startswith("~") or bool(_NAMES_A_PLACE.search(name) and not value.isdigit())
