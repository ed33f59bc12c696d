"""A stand-in for as much of PyTorch as tests/gpu/workload.py uses. It computes nothing, and occupies a fake card."""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

__version__ = "0.0+fake"
version = SimpleNamespace(cuda="13.0")
uint8 = "uint8"

_HOST = Path(__file__).parents[1]
_FLAWS = (_HOST / "flaws").read_text().split()
_context = {"memory": 0, "busy": False, "faulted": False}


class OutOfMemoryError(RuntimeError):
    pass


def _answer(card, name):
    return (_HOST / f"nvml/{card}/{name}").read_text()


def _visible():
    cards = range(int(_answer("driver", "count")))
    if "shows_all" in _FLAWS or "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(cards)
    names = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return [card for name in names for card in cards if name in (str(card), _answer(card, "uuid"))]


def _declare(**changes):
    """A process that sees several cards uses the last, as the checks do, so that one flaw fails one check."""
    _context.update(changes, pid=os.getpid(), card=_visible()[-1])
    draft = _HOST / f"contexts/{os.getpid()}"
    draft.write_text(json.dumps(_context))
    draft.rename(draft.with_suffix(".json"))


def _properties(number):
    card = _visible()[number]
    major, minor = divmod(int(_answer(card, "capability")), 10)
    name, uuid, memory = (_answer(card, field) for field in ("name", "uuid", "memory"))
    return SimpleNamespace(
        name=name, uuid=uuid.removeprefix("GPU-"), major=major, minor=minor, total_memory=int(memory)
    )


def _synchronize():
    time.sleep(0.15)
    if _context["faulted"]:
        while not (_HOST / f"contexts/{os.getpid()}.reported").exists():
            time.sleep(0.01)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


cuda = SimpleNamespace(
    is_available=lambda: bool(_visible()),
    device_count=lambda: len(_visible()),
    get_device_properties=_properties,
    synchronize=_synchronize,
)


class Tensor:
    """`data_ptr` gives the number of elements that are really there, in place of an address."""

    def __init__(self, length, allocated):
        self._length, self._allocated = length, allocated

    def __getitem__(self, part):
        start, stop, _ = part.indices(self._length)
        return Tensor(stop - start, self._allocated - start)

    def data_ptr(self):
        return self._allocated

    def fill_(self, value):
        _declare(faulted=self._length > self._allocated and "no_fault" not in _FLAWS)

    def sum(self):
        return SimpleNamespace(item=lambda: float(self._length))


def empty(length, *, dtype=None, device):
    size = length * (1 if dtype == uint8 else 4)
    if size > _properties(0).total_memory:
        if "odd_oom" in _FLAWS:
            raise RuntimeError("the card said no")
        raise OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / 2**30:.2f} GiB.")
    _declare(memory=_context["memory"] + size)
    return Tensor(length, length)


def ones(length, *, device):
    return empty(length, device=device)


def randn(rows, columns, *, device):
    return empty(rows * columns, device=device)


def as_tensor(data, *, device):
    claim = data.__cuda_array_interface__
    return Tensor(claim["shape"][0], claim["data"][0])


def mm(left, right):
    if not _context["busy"]:
        _declare(busy=True)


# `benchfleet check`'s script needs real arithmetic, so here its output is stood in for as well.
if Path(sys.argv[0]).name == "probe.py":
    _figures = {"ready": 1, "matmul": 700, "memory": 2900, "to_gpu": 52, "from_gpu": 54}
    for _name, _value in (_figures | {"wrong_values": int("miscounts" in _FLAWS)}).items():
        print(f"::metric {_name} {_value} gpu={os.environ['BENCHFLEET_GPUS']}")
    sys.exit()
