"""The variables that decide how a benchmark runs. They go with a submission, and into an attempt's script."""

import re

from benchfleet_proto.visible_devices import VISIBILITY_VARIABLES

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


def is_carried(name: str) -> bool:
    """Whether a variable of this name may go with a submission."""
    if name in SEARCH_VARIABLES or name in VISIBILITY_VARIABLES:
        return True
    return bool(_TUNING.fullmatch(name)) and not _NOT_TUNING.fullmatch(name)
