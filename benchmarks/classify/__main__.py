"""python -m benchmarks.classify [--megabytes N]: rates are by CPU time of the whole command, start-up included."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.classify.logs import KINDS, sample

TARGET_MB_PER_SECOND = 300
_SAMPLE_BYTES = 4_000_000
_HARD_LOG_SHARE = 0.1
_CLASSIFY = [sys.executable, "-m", "benchfleet", "classify", "--json"]
_GREP = ["grep", "-aciE", "out of memory|illegal memory access|gpu hang|watchdog caught|segmentation fault"]
_READ = [sys.executable, "-c", "import sys\nfile = open(sys.argv[1], 'rb')\nwhile file.read(1 << 18): pass"]


def measure(command: list[str], log: Path) -> tuple[float, float]:
    """CPU seconds, and peak memory in MB."""
    # grep stops at the first match when its output is /dev/null.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([*command, str(log)], stdout=output, env={**os.environ, "LC_ALL": "C"})
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in ((0, 1) if command is _GREP else (0,)):
        sys.exit(f"{' '.join(command)} ended with {process.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="the realistic log's size; the others get a tenth")
    megabytes = parser.parse_args().megabytes
    print(f"{'log':<22}{'MB':>6}{'classify MB/s':>15}{'peak MB':>9}{'grep, 5 phrases':>17}{'read only':>11}")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "sample.log")
        for kind in KINDS:
            block = sample(kind, _SAMPLE_BYTES)
            wanted = megabytes * 1e6 * (1 if kind == "realistic" else _HARD_LOG_SHARE)
            with log.open("wb") as file:
                file.writelines([block] * max(1, round(wanted / len(block))))
            size = log.stat().st_size / 1e6
            (ours, peak), (grep, _), (read, _) = (measure(command, log) for command in (_CLASSIFY, _GREP, _READ))
            print(f"{kind:<22}{size:>6.0f}{size / ours:>15.0f}{peak:>9.0f}{size / grep:>17.0f}{size / read:>11.0f}")
        log.write_bytes(b"")
        print(
            f"start-up: {measure(_CLASSIFY, log)[0]:.2f} s. Target: {TARGET_MB_PER_SECOND} MB/s on the realistic log."
        )


if __name__ == "__main__":
    main()
