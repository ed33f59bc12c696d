"""A small real benchmark: how fast and how well a codec compresses Python's own library."""

import importlib
import os
import sys
import time
from pathlib import Path

codec, level = sys.argv[1], int(sys.argv[2])

if (os.environ.get("BENCHFLEET_JOB_ID"), os.environ.get("BENCHFLEET_ATTEMPT")) == ("2", "1"):
    print("The next line is staged, to show a retry. No GPU has hung.")
    print("HW Exception by GPU node-1 (staged for the demo) reason :GPU Hang")
    sys.exit(134)

data = b"".join(path.read_bytes() for path in sorted(Path(os.__file__).parent.glob("*.py")))[:1_000_000]
compress = importlib.import_module(codec).compress
started = time.process_time()
packed = compress(data, preset=level) if codec == "lzma" else compress(data, level)
seconds = time.process_time() - started
print(f"::metric speed {len(data) / seconds / 1e6:.2f} MB/s")
print(f"::metric ratio {len(data) / len(packed):.2f} x better=higher")
