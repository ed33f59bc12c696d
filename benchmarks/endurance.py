"""python -m benchmarks.endurance [--jobs N]: what a real agent and controller hold as jobs go by."""

import argparse
from pathlib import Path

from benchmarks.rig import MB, Rig, memory, until

SAMPLES = 8
JOBS_PER_SUBMISSION = 2500


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200_000)
    args = parser.parse_args()
    with Rig() as rig:
        rig.start_broker()
        controller, agent = rig.start_controller(), rig.start_agent("--slots=8")
        rig.await_nodes(1)
        done = 0
        print(f"{'jobs':>8} {'controller':>18} {'agent':>18} {'keeper':>18} {'state folder':>22}")
        for sample in range(1, SAMPLES + 1):
            while done < args.jobs * sample // SAMPLES:
                records = rig.client.run(["echo", "::metric speed 1 t/s"], repeat=JOBS_PER_SUBMISSION)
                assert {record.state for record in records} == {"succeeded"}
                done += len(records)
            until(lambda: not list((rig.folder / "agent").rglob("*.record")))
            parts = (
                f"{memory(part):6.1f} MB {part.num_fds():4} fds" for part in (controller, agent, agent.children()[0])
            )
            files = files_in(rig.folder / "agent")
            size = sum(file.stat().st_size for file in files) / MB
            print(f"{done:8} {' '.join(parts)} {size:9.3f} MB {len(files):3} files", flush=True)


if __name__ == "__main__":
    main()
