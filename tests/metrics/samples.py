"""Small outputs in each tool's format, with made-up figures."""

import json

from benchfleet.metrics import MetricReader


def read(text, patterns=None, **options):
    reader = MetricReader(patterns or {}, **options)
    reader.feed(text if isinstance(text, bytes) else text.encode())
    return reader.finish()


def values(reading, name, **labels):
    return [m.value for m in reading.metrics if m.name == name and labels.items() <= m.labels.items()]


LLAMA_HEADER = """\
| model            |     size |  params | backend | ngl | n_ubatch | fa |            test |            t/s |
| ---------------- | -------: | ------: | ------- | --: | -------: | -: | --------------: | -------------: |
"""
LLAMA_TABLE = f"""{LLAMA_HEADER}\
| qwen3 8B Q4_K    | 4.68 GiB |  8.19 B | ROCm    |  99 |     1024 |  0 |           pp512 | 1012.40 ± 3.10 |
| qwen3 8B Q4_K    | 4.68 GiB |  8.19 B | ROCm    |  99 |     1024 |  0 |   tg32 @ d32768 |   48.90 ± 0.10 |
| qwen3 8B Q4_K    | 4.68 GiB |  8.19 B | ROCm    |  99 |     1024 |  1 |       pp64+tg16 |  201.25 ± 0.00 |

build: 1a2b3c4 (7001)
"""
LLAMA_ROWS = [
    {
        "build_commit": "1a2b3c4",
        "build_number": 7001,
        "cpu_info": "Zen, 16 cores",
        "backends": "ROCm",
        "model_filename": "q.gguf",
        "model_type": "qwen3 8B Q4_K",
        "n_batch": 2048,
        "n_ubatch": 1024,
        "n_threads": 16,
        "n_gpu_layers": 99,
        "flash_attn": flash,
        "use_mmap": True,
        "n_prompt": prompt,
        "n_gen": generated,
        "n_depth": depth,
        "test_time": "2026-01-05T10:00:00Z",
        "avg_ns": 505729,
        "stddev_ns": 1549,
        "avg_ts": speed,
        "stddev_ts": deviation,
    }
    for flash, prompt, generated, depth, speed, deviation in [
        (False, 512, 0, 0, 1012.4, 3.1),
        (False, 0, 32, 32768, 48.9, 0.1),
        (True, 64, 16, 0, 201.25, 0.0),
    ]
]
LLAMA_JSON = json.dumps([row | {"samples_ts": [1.5, 2.5]} for row in LLAMA_ROWS], indent=2) + "\n"
LLAMA_JSONL = "".join(json.dumps(row) + "\n" for row in LLAMA_ROWS)
LLAMA_CSV = f"{','.join(LLAMA_ROWS[0])}\n" + "".join(
    ",".join(f'"{int(cell) if isinstance(cell, bool) else cell}"' for cell in row.values()) + "\n" for row in LLAMA_ROWS
)

NCCL_HEADER = """\
# Collective test starting: all_reduce_perf
NCCL version 2.27.3+cuda12.9
#                                                 out-of-place                       in-place
#       size       count   type  redop  root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
#        (B)  (elements)                         (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)
"""
NCCL = f"""{NCCL_HEADER}\
           0           0  float    sum    -1     0.21    0.00    0.00      0     0.20    0.00    0.00      0
   134217728    33554432  float    sum    -1    560.1  239.63  419.36      0    558.0  240.53  420.93      0
  8589934592  2147483648  float    sum    -1    36100  237.95  416.41      0  3.6e+04  238.61  417.57    N/A
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 279.045
"""
NCCL_OLD = """\
#                                    out-of-place                       in-place
#   size   count    type     time   algbw   busbw  error     time   algbw   busbw  error
 1048576   32768   float    61.20   17.13   14.99  2e-07    60.10   17.45   15.27  2e-07
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 15.13
"""

VLLM = """\
============ Serving Benchmark Result ============
Successful requests:                     64
Failed requests:                         0
Maximum request concurrency:             8
Request rate configured (RPS):           2.50
Benchmark duration (s):                  26.10
Total generated tokens:                  8192
Output token throughput (tok/s):         313.87
Total Token throughput (tok/s):          2824.80
-----Time per Output Token (excl. 1st token)------
Mean TPOT (ms):                          11.20
P99.9 TPOT (ms):                         14.75
----------------End-to-end Latency----------------
Mean E2EL (ms):                          1500.00
==================================================
"""
SGLANG = """\
============ Serving Benchmark Result ============
Backend:                                 sglang
Traffic request rate:                    inf
Max request concurrency:                 not set
Successful requests:                     20
Total generated tokens (retokenized):    2555
Total token throughput (tok/s):          901.50
Concurrency:                             7.40
Mean E2E Latency (ms):                   1400.00
Max ITL (ms):                            inf
==================================================
"""

NVBANDWIDTH = """\
nvbandwidth Version: v0.8
Running device_to_device_memcpy_read_ce.
memcpy CE GPU(row) -> GPU(column) bandwidth (GB/s)
           0         1         2
 0       N/A    270.10    271.00
 1    270.50       N/A     24.30
 2    269.90    270.20       N/A

SUM device_to_device_memcpy_read_ce 1376.00

Waived:
Running host_device_latency_sm.
memory latency SM CPU(row) <-> GPU(column) (ns)
           0         1
 0    601.00    655.50

SUM host_device_latency_sm 1256.50
"""

GPU_BURN = (
    "\r10.0%  proc'd: 40 (7000 Gflop/s) - 0 (0 Gflop/s)   errors: 0 - 0   temps: 41 C - -- "
    "\r50.0%  proc'd: 80 (19000 Gflop/s) - 40 (17000 Gflop/s)   errors: 0 - 0   temps: 72 C - -- "
    "\n\tSummary at:   Mon Jan  5 10:00:00 UTC 2026\n"
    "\r100.0%  proc'd: 120 (19100 Gflop/s) - 80 (17200 Gflop/s)   errors: 0 - 0   temps: 70 C - -- "
    "\nTested 2 GPUs:\n\tGPU 0: OK\n\tGPU 1: OK\n"
)

MLPERF = """\
================================================
MLPerf Results Summary
================================================
SUT name : Demo
Scenario : Server
Mode     : PerformanceOnly
Completed samples per second    : 41.50
99.0th percentile latency (ns) : 9100000
Result is : VALID
  Min duration satisfied : Yes
Additional Stats
Completed tokens per second                 : 5200.25
99.00 percentile latency (ns)   : 9100000
99.90 percentile first token latency (ns)   : 700000
Test Parameters Used
target_latency (ns): 15000000
"""

GBENCH_HEADER = "Benchmark                Time             CPU   Iterations UserCounters...\n"
GBENCH = f"""{GBENCH_HEADER}\
BM_Map<int, 2>/8      12.5 us         12.0 us        50000 bytes_per_second=2G/s items_per_second=1.5M/s
BM_Fill_mean           300 ns          290 ns            3
BM_Fill_median         301 ns          291 ns            3
BM_Fill_stddev        4.00 ns         3.00 ns            3
BM_Fill_cv            1.33 %          1.03 %             3
BM_Fill_BigO          1.10 N          1.00 N
BM_Gpu          ERROR OCCURRED: 'no device'
"""
GBENCH_JSON = json.dumps(
    {
        "context": {"num_cpus": 8, "mhz_per_cpu": 3000, "caches": [{"level": 1}], "library_version": "v1.9.1"},
        "benchmarks": [
            {"name": "BM_Map<int, 2>/8", "iterations": 50000, "real_time": 12.5, "cpu_time": 12.0, "time_unit": "us"}
            | {"bytes_per_second": 2.0**31, "items_per_second": 1.5e6},
            {"name": "BM_Fill_mean", "real_time": 300, "cpu_time": 290, "time_unit": "ns"},
            {"name": "BM_Fill_median", "real_time": 301, "cpu_time": 291, "time_unit": "ns"},
            {"name": "BM_Fill_stddev", "real_time": 4, "cpu_time": 3, "time_unit": "ns"},
            {"name": "BM_Fill_cv", "aggregate_unit": "percentage", "real_time": 0.0133, "time_unit": "ns"},
            {"name": "BM_Fill_BigO", "real_coefficient": 1.1, "big_o": "N", "time_unit": "ns"},
            {"name": "BM_Gpu", "error_occurred": True, "error_message": "no device", "real_time": 0},
        ],
    },
    indent=2,
)

HYPERFINE = """\
Benchmark 1: sort big.txt
  Time (mean ± \u03c3):      1.250 s ±  0.020 s    [User: 900.0 ms, System: 350.0 \u00b5s]
  Range (min … max):    1.200 s …  1.300 s    10 runs
"""
HYPERFINE_JSON = json.dumps(
    {
        "results": [
            {"command": "sort big.txt", "mean": 1.25, "stddev": 0.02, "min": 1.2, "max": 1.3, "user": 0.9}
            | {"system": 0.00035, "times": [1.2, 1.3], "exit_codes": [0, 0]}
        ]
    },
    indent=2,
)

PYTEST = """\
------------------------------- benchmark: 1 tests -------------------------------
Name (time in us)       Min              Max           Mean       StdDev         Median  Outliers  OPS (Kops/s)
----------------------------------------------------------------------------------
test_load[a b]    900.0 (1.0)  1,500.0 (>1000.0)  1,000.0 (1.0)  50.0 (1.0)  950.0 (1.0)       1;2     1.0 (1.0)
----------------------------------------------------------------------------------
"""
PYTEST_JSON = json.dumps(
    {
        "machine_info": {"python_version": "3.12.1", "cpu": {"flags": ["avx2"]}},
        "commit_info": {"id": "abc"},
        "benchmarks": [
            {
                "name": "test_load[a b]",
                "params": {"text": "a } b"},
                "stats": {"min": 9e-4, "max": 15e-4, "mean": 1e-3, "stddev": 5e-5, "median": 95e-5, "data": [9e-4, 1]},
            }
        ],
        "version": "5.1.0",
    },
    indent=4,
)

METRIC_LINES = '::metric load 1.5 s\n::metric rate 20 GB/s disk="nvme 0"\n'

SAMPLES = {
    name: globals()[name]
    for name in [
        *("LLAMA_TABLE", "LLAMA_JSON", "LLAMA_JSONL", "LLAMA_CSV", "NCCL", "NCCL_OLD", "VLLM", "SGLANG"),
        *("NVBANDWIDTH", "GPU_BURN", "MLPERF", "GBENCH", "GBENCH_JSON", "HYPERFINE", "HYPERFINE_JSON"),
        *("PYTEST", "PYTEST_JSON", "METRIC_LINES"),
    ]
}
