from functools import cache

from benchfleet.diagnosis import RuleBook

HANG = "HW Exception by GPU node-1 (Agent handle: 0x1) reason :GPU Hang\n"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
WATCHDOG = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)\n"
TRACEBACK = "Traceback (most recent call last):\n"
TABLE = "| model | size | backend | ngl | test | t/s |\n| --- | --: | --- | --: | --: | --: |\n"
ROW = "| tiny 1B Q4_0 | 0.60 GiB | ROCm | 99 | pp512 | 900.10 ± 2.20 |\n"
BUILD = "\nbuild: 0123abcd (1000)\n"


@cache
def plain_book():
    return RuleBook.load()


def scanned(log, book=None):
    scanner = (book or plain_book()).scanner()
    scanner.feed(log.encode() if isinstance(log, str) else log)
    return scanner


def diagnose(log, exit_code=None, book=None):
    return (book or plain_book()).diagnose([scanned(log, book)], exit_code)[0]
