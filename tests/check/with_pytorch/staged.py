"""Run the probe with something wrong: `staged.py probe.py STAGE`. $STAGED says what and where, as in `slow-n2`."""

import atexit
import os
import runpy
import signal
import sys
import time

import torch


def stall_most_of_the_time():
    signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.035))
    signal.setitimer(signal.ITIMER_REAL, 0.04, 0.04)
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)


def with_one_wrong_element(left, right, multiply=torch.mm, **options):
    product = multiply(left, right, **options)
    product[3, 5] += 1
    return product


def pretend_to_have_gpus(probe):
    """Take the probe's branches for GPUs, with its formats, on the CPU and on less data."""
    cpu, join = torch.device("cpu"), torch.distributed.init_process_group
    probe.update(ON_CPU=False, SIDE=256, BUFFER_BYTES=2**20, SECONDS=0.02, MATMUL_ROUNDS=2, open_device=lambda _: cpu)
    torch.backends.cuda.is_built = lambda: "no-cuda" not in faults
    torch.distributed.is_nccl_available = lambda: "no-nccl" not in faults
    torch.cuda.synchronize = lambda device: None
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.distributed.init_process_group = lambda backend, **options: join({"nccl": "gloo"}[backend], **options)


faults, node = os.environ.get("STAGED", "").split(), os.environ.get("BENCHFLEET_NODE")
main = runpy.run_path(sys.argv[1])["main"]
if f"slow-{node}" in faults:
    stall_most_of_the_time()
    os.register_at_fork(after_in_child=stall_most_of_the_time)
if f"wrong-{node}" in faults:
    torch.mm = with_one_wrong_element
if "lost-copies" in faults:
    torch.Tensor.copy_ = lambda target, source, **options: target
if "bfloat16" in faults:
    torch.float16 = torch.bfloat16
if "gpus" in faults:
    pretend_to_have_gpus(main.__globals__)
main(sys.argv[2])
