#!/usr/bin/env python3
"""The tool under test in job.toml. It makes a table of prices, converts it, and sums it in any of its formats."""

import array
import itertools
import json
import math
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

BLOCK_ROWS = 65536


def generate(path: Path, rows: int) -> None:
    chance = random.Random(1)
    prices = (round(chance.lognormvariate(3, 1), 4) for _ in range(rows))
    line = "{},{}\n" if path.suffix == ".csv" else '{{"id": {}, "price": {}}}\n'
    with path.open("w") as file:
        file.writelines(line.format(number, price) for number, price in enumerate(prices))
    sizes = {"rows": rows, "source_bytes": path.stat().st_size}
    Path("summary.json").write_text(json.dumps(sizes))


def read_text(path: Path) -> Iterator[float]:
    with path.open() as file:
        for line in file:
            yield float(line.partition(",")[2] if path.suffix == ".csv" else json.loads(line)["price"])


def verify(path: Path, rows: int) -> None:
    if (sound := sum(price > 0 for price in read_text(path))) != rows:
        sys.exit(f"{path} has {sound} sound rows, not {rows}")


def convert(source: Path, target: Path) -> None:
    prices = read_text(source)
    with target.open("wb") as file:
        while block := array.array("d", itertools.islice(prices, BLOCK_ROWS)):
            block.tofile(file)


def add_up(path: Path) -> None:
    started = time.perf_counter()
    if path.suffix == ".f64":
        with path.open("rb") as file:
            total = math.fsum(sum(array.array("d", block)) for block in iter(lambda: file.read(8 * BLOCK_ROWS), b""))
    else:
        total = sum(read_text(path))
    print(f"::metric scan_time {(time.perf_counter() - started) * 1000:.3f} ms")
    print(f"::metric sum {total!r}")


def main() -> None:
    match sys.argv[1:]:
        case ["generate", path, rows]:
            generate(Path(path), int(rows))
        case ["verify", path, rows]:
            verify(Path(path), int(rows))
        case ["convert", source, target]:
            convert(Path(source), Path(target))
        case ["sum", path]:
            add_up(Path(path))
        case _:
            sys.exit("usage: table.py generate FILE ROWS | verify FILE ROWS | convert FILE FILE.f64 | sum FILE")


if __name__ == "__main__":
    main()
