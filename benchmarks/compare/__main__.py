"""Prints how often `compare` calls a false regression and finds a true one. Exits 1 if a target is missed."""

import argparse
import math

from benchfleet.terminal import format_table
from benchmarks.compare.simulation import CELLS, NOISES, Case, rates

MAX_FALSE_RATE, MIN_POWER = 0.05, 0.90


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="comparisons for each row")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    # At 1% noise the threshold alone stops most false alarms, so the test is also tried without its help.
    cases = [Case(noise, 0.01) for noise in NOISES]
    cases += [
        Case(noise, 0.05, repeats, threshold=0) for noise in NOISES for repeats in ((5, 5), (3, 3), (10, 3), (3, 10))
    ]
    cases += [Case(noise, 0.01, drop=0.05) for noise in NOISES]
    rows, all_met = [], True
    for case in cases:
        rate, plain = rates(case, args.trials, args.seed)
        is_met = rate >= MIN_POWER if case.drop else rate <= MAX_FALSE_RATE
        all_met &= is_met
        target = f"at least {MIN_POWER:.0%}" if case.drop else f"at most {MAX_FALSE_RATE:.0%}"
        rows.append(
            [
                f"{case.drop:.0%} drop in one cell" if case.drop else "no change",
                f"{case.size:.0%} {case.noise}",
                "{} and {}".format(*case.repeats),
                f"{case.threshold:.0%}",
                f"{rate:.1%} ± {math.sqrt(rate * (1 - rate) / args.trials):.1%}",
                f"{target}: {'met' if is_met else 'MISSED'}",
                f"{plain:.1%}",
            ]
        )
    print(f"{args.trials} comparisons of {CELLS} cells for each row, seed {args.seed}; ± is one standard error")
    print(format_table(["TRUTH", "NOISE", "REPEATS", "THRESHOLD", "CALLED", "TARGET", "BY THRESHOLD ALONE"], rows))
    return int(not all_met)


if __name__ == "__main__":
    raise SystemExit(main())
