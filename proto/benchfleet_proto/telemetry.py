"""What a record says of the conditions of a measurement. Whatever a host cannot report is None or left out."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_SERIES_POINTS = 120
"""With whole numbers in the columns, the series of 8 GPUs take about 30 KB of JSON."""

DISTURBANCES = ("thermal_throttling", "power_brake", "foreign_process", "narrow_pcie", "swapping", "cpu_contention")
"""The codes in an attempt's `disturbances`."""

ENVIRONMENT_KEYS = {
    "gpu_model": "the model of the GPUs given",
    "driver": "the GPU driver's version",
    "links": "the links between the GPUs given, such as NV12",
    "power_limit": "the GPUs' power limit, in watts",
    "kernel": "the kernel's release",
    "cpu": "the CPU's model",
    "governor": "the CPU's frequency governor",
    "cpus": "the CPUs that the job was given, such as 0-7,64-71",
    "git_commit": "the commit of its `source`, or else of the folder that it ran in or shipped its files from",
    "git_dirty": "whether tracked files there differed from that commit",
    "git_time": "with a `source`: when its commit was made, in seconds since 1970",
    "git_depth": "with a `source`: how many commits lead up to its commit, unless the clone is shallow",
    "git_rev": "with a `source`: its `rev`, as written",
    "job_file": "with a `source`: the job file's path, as the submitter wrote it",
    "job_flags": "with a `source`: the flags that changed how the job file ran, such as `--gpus 4`",
    "image_digest": "the digest of its `image`",
    "setup": "its `setup`, with the cell's parameters filled in",
    "command": "the command, with the cell's parameters filled in; `command.STEP` in a job of several steps",
    "program": "the resolved path, size and time of the command's program; likewise `program.STEP`",
    "file.NAME": "the same for each other program, file or folder that the command names, and each shipped file",
    "env.NAME": "each variable that the job file, a flag or the submitting shell gave",
}
"""A record's `environment` is flat. A tool adds keys such as `<tool>.build`. `compare` names any that differ."""
BOOKKEEPING_KEYS = ("git_time", "git_depth", "git_rev", "job_file", "job_flags")
"""Keys that `history` reads. They say nothing more of what ran, so they are never named as differences."""

Column = Annotated[list[int | None], Meta(max_length=MAX_SERIES_POINTS)]
"""A value for each of `seconds`, None where a reading failed. Empty if the GPU has no such reading."""


class TelemetrySeries(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Columns for plots."""

    seconds: Annotated[list[float], Meta(max_length=MAX_SERIES_POINTS)] = []
    """When each point was taken: seconds from the attempt's start, rounded to a tenth."""
    utilisation: Column = []
    """How busy the GPU was at each point, in percent. Null where a reading failed."""
    power: Column = []
    """The power that it drew at each point, in watts."""
    temperature: Column = []
    """Its temperature at each point, in degrees Celsius."""
    clock: Column = []
    """The cores' clock at each point, in MHz."""
    memory_mib: Column = []
    """Its memory in use at each point, in MiB."""


class GpuTelemetry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One GPU during one attempt. The summary covers every sample, and not only the points of `series`."""

    node: str
    """The name of the GPU's node."""
    gpu: int
    """The GPU's index on that node."""
    simulated: bool = False
    """True if the GPU is simulated, and these figures are made up."""
    samples: int = 0
    """How many times it was read."""
    utilisation: float | None = None
    """How busy it was on average, in percent."""
    peak_memory: int | None = None
    """The most of its memory in use, in bytes."""
    mean_power: float | None = None
    """The mean power that it drew, in watts."""
    peak_power: float | None = None
    """The highest power that it drew, in watts."""
    energy: float | None = None
    """The energy that it used, in joules."""
    peak_temperature: float | None = None
    """Its highest temperature, in degrees Celsius."""
    mean_clock: float | None = None
    """The cores' mean clock, in MHz."""
    min_clock: float | None = None
    """The cores' lowest clock, in MHz."""
    throttle_reasons: dict[str, float] = {}
    """For how many seconds each reason held, routine ones such as the power cap included."""
    series: TelemetrySeries | None = None
    """The readings over time, for plots."""
