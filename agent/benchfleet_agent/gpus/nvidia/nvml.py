"""Calls to NVML that may have no answer."""

from typing import Any

import pynvml

FATAL = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


def ask(name: str, *arguments: object, vital: bool = False) -> Any:
    """`nvmlDeviceGet<name>`, or None if it has no answer. Raises only if the card itself is gone.

    A lost card may just say Unknown, but so may a healthy one about a feature, so that counts for `vital` calls only.
    """
    try:
        return getattr(pynvml, f"nvmlDeviceGet{name}")(*arguments)
    except UnicodeDecodeError:
        return None
    except pynvml.NVMLError as error:
        if error.value in FATAL or (vital and error.value == pynvml.NVML_ERROR_UNKNOWN):
            raise
        return None


def running(kind: str, handle: Any) -> list[Any]:
    # On an old driver the name without a version raises an error that is not NVML's.
    processes = ask(f"{kind}RunningProcesses_v3", handle)
    if processes is None and hasattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v2"):
        processes = ask(f"{kind}RunningProcesses_v2", handle)  # Drivers before 510 have no later version.
    return processes or []
