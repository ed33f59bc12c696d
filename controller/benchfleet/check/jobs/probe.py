"""Measure a node's hardware with PyTorch, and check every answer: `python3 probe.py gpu|node|network`.

It runs in a benchfleet job, under any Python from 3.8, and imports nothing of benchfleet. With CHECK_DEVICE=cpu, or
with no GPU, one CPU core stands in for each GPU, and the same code runs on less data.
"""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import sys
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from itertools import combinations

warnings.filterwarnings("ignore", "Failed to initialize NumPy")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

GPUS = [gpu for gpu in os.environ.get("BENCHFLEET_GPUS", "").split(",") if gpu]
"""The node's numbers for the job's GPUs. PyTorch counts them from 0."""
ON_CPU = not GPUS or os.environ.get("CHECK_DEVICE") == "cpu"
SIDE = 512 if ON_CPU else 4096
BUFFER_BYTES = (8 if ON_CPU else 256) * 2**20
SECONDS = max(0.25 / (len(GPUS) or 1), 0.05) if ON_CPU else 0.5
"""How long one measurement lasts."""
MATMUL_ROUNDS = 1 if ON_CPU else 6
MAX_TERMS = 256
"""bfloat16, the least precise format that a GPU may multiply in, holds every whole number up to this."""
PIECES = 16
PATIENCE = timedelta(seconds=120)
SIOCGIFADDR = 0x8915


def report(name: str, value: float, unit: str = "", gpu: str = "") -> None:
    print(*filter(None, ["::metric", name, f"{value:.6g}", unit, gpu and f"gpu={gpu}"]), flush=True)


def open_device(position: int) -> torch.device:
    if ON_CPU:
        return torch.device("cpu")
    torch.cuda.set_device(position)
    return torch.device("cuda", position)


def rate(
    work: Callable[[], object],
    devices: list[torch.device],
    seconds: float = SECONDS,
    agree: Callable[[float], float] = float,
) -> float:
    """Calls a second. It is the mean, so that stalls count. `agree` gives every rank of a collective the same time."""

    def timed(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            work()
        for device in [] if ON_CPU else devices:
            torch.cuda.synchronize(device)
        return agree(time.perf_counter() - began)

    timed(1)  # The first call loads kernels, maps pages and connects.
    calls = 1
    while (taken := timed(calls)) < seconds / 2:
        calls = max(calls + 1, min(int(calls * seconds / taken), calls * 100))
    return calls / taken


def count_wrong_rows(left: torch.Tensor, right: torch.Tensor, product: torch.Tensor) -> int:
    """Freivalds' test, on the CPU: both sides times one random vector. Whole numbers of this size are exact there."""
    weights = torch.randint(1, 2**20, (SIDE,)).double()
    return int((product.cpu().double() @ weights != left.double() @ (right.double() @ weights)).sum())


def measure_matmul(device: torch.device, gpu: str) -> int:
    """Time a product of random numbers, and between rounds, while the GPU is hot, check one that must be exact.

    Its factors hold -1, 0 and 1, with at most MAX_TERMS non-zeros in a column. So every partial sum is exact, in any
    order and in float16, bfloat16 or TF32. No tolerance is needed, and one wrong element is found.
    """
    kinds = [torch.float32] if ON_CPU else [torch.float16, torch.float32]
    one, other = (torch.randn(SIDE, SIDE).to(device, kinds[0]) for _ in range(2))
    output, positions = torch.empty_like(one), torch.arange(SIDE)
    left, right = (torch.randint(-1, 2, (SIDE, SIDE)).float() for _ in range(2))
    right *= (positions[:, None] + positions) % (SIDE // MAX_TERMS) == 0
    factors = [(left.to(device, kind), right.to(device, kind)) for kind in kinds]
    rates, wrong = [], 0
    for _ in range(MATMUL_ROUNDS):
        rates.append(rate(lambda: torch.mm(one, other, out=output), [device]))
        wrong += sum(count_wrong_rows(left, right, product) for product in [torch.mm(*pair) for pair in factors])
    report("matmul", 2 * SIDE**3 * sum(rates) / len(rates) / 1e12, "TFLOP/s", gpu)
    return wrong


def count_differences(one: torch.Tensor, other: torch.Tensor) -> int:
    """In pieces, as PyTorch counts in a tensor of 64-bit integers, for which a small card may have no room."""
    return sum(int(piece.sum()) for piece in (one != other).chunk(PIECES))


def random_words() -> torch.Tensor:
    return torch.randint(1, 2**31 - 1, (BUFFER_BYTES // 4,), dtype=torch.int32)


def measure_copy(source: torch.Tensor, target: torch.Tensor, seconds: float = SECONDS) -> float:
    """GB/s from one buffer to another, which is emptied first so that a copy that does nothing is seen."""
    target.zero_()
    devices = [buffer.device for buffer in (source, target) if buffer.is_cuda]
    return rate(lambda: target.copy_(source, non_blocking=True), devices, seconds) * BUFFER_BYTES / 1e9


def check_gpus() -> None:
    words = random_words()
    for position, gpu in enumerate(GPUS or [""]):
        device = open_device(position)
        host = words.clone() if ON_CPU else words.pin_memory()
        first, second = (torch.zeros_like(words, device=device) for _ in range(2))
        report("ready", 1)
        wrong = measure_matmul(device, gpu)
        # The words go to the GPU, across its memory and back, and must still be the same.
        if ON_CPU:
            first.copy_(host)
        else:
            report("to_gpu", measure_copy(host, first), "GB/s", gpu)
        report("memory", 2 * measure_copy(first, second), "GB/s", gpu)
        if ON_CPU:
            host.copy_(second)
        else:
            report("from_gpu", measure_copy(second, host), "GB/s", gpu)
        report("wrong_values", wrong + count_differences(host, words), gpu=gpu)


def check_links(_: int) -> None:
    """Copy both ways between each two GPUs. The slower way counts."""
    words, devices = random_words(), [open_device(position) for position in range(len(GPUS))]
    sources = [words.to(device) for device in devices]
    targets = [torch.empty_like(source) for source in sources]
    for pair in combinations(range(len(GPUS)), 2):
        speeds, wrong = [], 0
        for sender, receiver in (pair, pair[::-1]):
            speeds.append(measure_copy(sources[sender], targets[receiver], SECONDS / 3))
            wrong += count_differences(targets[receiver], sources[receiver])
        link = ",".join(GPUS[position] for position in pair)
        report("copy", min(speeds), "GB/s", link)
        report("wrong_values", wrong, gpu=link)


def interface_towards(host: str) -> str | None:
    """The network interface that leads to a host, if that is by IPv4. It sends no packet."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                probe.connect((host, 1))
                address = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24]
            except OSError:
                continue
            if socket.inet_ntoa(address) == probe.getsockname()[0]:
                return name
    return None


def join_ranks(rank: int, size: int) -> None:
    hosts = os.environ.get("BENCHFLEET_HOSTS", "127.0.0.1").split(",")
    # Left to itself, gloo listens where the host's name resolves to, which other hosts often cannot reach.
    if interface := interface_towards(hosts[int(os.environ.get("NODE_RANK", 0)) - 1]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if len(hosts) == 1:
        store = dist.FileStore(os.path.join(os.environ["BENCHFLEET_SCRATCH"], "ranks"), size)
    else:
        port, options = int(os.environ["MASTER_PORT"]), {}
        # The store would listen on every interface. Only its older backend takes a socket in every release.
        if rank == 0 and interface == "lo" and tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 2):
            options = {"master_listen_fd": socket.create_server((hosts[0], port)).detach(), "use_libuv": False}
        store = dist.TCPStore(hosts[0], port, size, rank == 0, PATIENCE, **options)
    dist.init_process_group("gloo" if ON_CPU else "nccl", store=store, rank=rank, world_size=size, timeout=PATIENCE)


def check_all_reduce(position: int, ranks_per_node: int) -> None:
    rank = int(os.environ.get("NODE_RANK", 0)) * ranks_per_node + position
    size = int(os.environ.get("NNODES", 1)) * ranks_per_node
    device = open_device(position)
    join_ranks(rank, size)

    def largest(value: float) -> float:
        shared = torch.tensor([value], dtype=torch.float32, device=device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return float(shared.item())

    pattern = torch.arange(BUFFER_BYTES // 4, dtype=torch.int32, device=device).remainder_(251).float()
    values = pattern * (rank + 1)
    dist.all_reduce(values)
    wrong = largest(count_differences(values, pattern.mul_(size * (size + 1) // 2)))
    values.zero_()
    calls = rate(lambda: dist.all_reduce(values), [device], 0.4 if ON_CPU else 2, largest)
    if rank == 0:
        # The bus bandwidth of nccl-tests, which does not depend on the number of ranks.
        report("all_reduce", calls * BUFFER_BYTES * 2 * (size - 1) / size / 1e9, "GB/s")
        report("wrong_values", wrong)
    dist.destroy_process_group()


def main(stage: str) -> None:
    print(f"PyTorch {torch.__version__}, on {'one CPU core' if ON_CPU else 'GPU ' + ','.join(GPUS)}", flush=True)
    if not (ON_CPU or torch.backends.cuda.is_built()):
        sys.exit(f"error: PyTorch {torch.__version__} was built for neither CUDA nor ROCm")
    if stage != "gpu" and not dist.is_available():
        sys.exit(f"error: PyTorch {torch.__version__} was built without torch.distributed")
    if stage != "gpu" and not (ON_CPU or dist.is_nccl_available()):
        sys.exit(f"error: PyTorch {torch.__version__} was built without NCCL")
    torch.set_num_threads(1)
    if stage == "gpu":
        check_gpus()
        return
    report("ready", 1)
    # Forked, so that PyTorch is imported once. That is safe because this process has not touched a GPU.
    if stage == "node":
        torch.multiprocessing.start_processes(check_links, start_method="fork")
    ranks = (2 if stage == "node" else 1) if ON_CPU else len(GPUS)
    torch.multiprocessing.start_processes(check_all_reduce, (ranks,), ranks, start_method="fork")


if __name__ == "__main__":
    main(sys.argv[1])
