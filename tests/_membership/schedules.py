"""Runs many seeds of every family: python -m tests._membership.schedules COUNT [FIRST SEED]"""

import sys
import time

from tests._membership import scenarios
from tests._membership.test_simulation import SEEDS


def main(count, first=0):
    began, ran, failed = time.process_time(), 0, 0
    for family, weight in SEEDS.items():
        for seed in range(first, first + -(-count * weight // sum(SEEDS.values()))):
            ran += 1
            try:
                getattr(scenarios, family)(seed)
            except AssertionError as error:
                failed += 1
                print(family, seed, error, flush=True)
    print(f"{failed} of {ran} failed, at {ran / (time.process_time() - began):.0f} a CPU-second")
    return min(failed, 1)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
