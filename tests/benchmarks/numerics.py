"""What `check_numerics` adds to a step of about 100 ms."""

import argparse
import os
import statistics
import time

import torch

from tests.benchmarks.memory import RANKS, backward, build, describe, run, weight_bytes

SHAPES = [("ddp", 2, 1024), ("fsdp", 2, 768), ("ddp", 8, 128)]
"""The kind, the layers, and the rows of a batch."""


def overhead(kind, layers, rows, pairs):
    """Steps with the check and without take turns in one job, since a machine's speed drifts.

    Returns the step without, the median share that is added, and the standard error of that.
    """

    def train(me, call):
        model, optimizer = build(kind, layers)
        memory = call.remember(model=model, optimizer=optimizer)
        recorder = memory._recorder
        checker = recorder._checker

        def step(checked):
            recorder._checker = checker if checked else None
            checker._hooks.remove()
            checker._hooks.watch(watched if checked else ())
            began = time.perf_counter()
            backward(model, rows)
            optimizer.step()
            memory.commit()
            return time.perf_counter() - began

        backward(model, rows)
        watched = [parameter for parameter, _ in checker._hooks._watched.values()]
        turns = [(True, False) if pair % 2 else (False, True) for pair in range(pairs + 2)]
        times = [{checked: step(checked) for checked in turn} for turn in turns][2:]
        without = statistics.median(pair[False] for pair in times)
        added = [(pair[True] - pair[False]) / without for pair in times]
        low, middle, high = statistics.quantiles(added)
        return without, middle, 0.93 * (high - low) / len(added) ** 0.5

    return run(train, check_numerics=True)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=200)
    pairs = parser.parse_args().pairs
    print(f"{RANKS} ranks on {os.cpu_count()} cores, torch {torch.__version__}, AdamW")
    print("\n| Model | Rows in a batch | Step | Added |\n|---|---|---|---|")
    for kind, layers, rows in SHAPES:
        step, added, error = overhead(kind, layers, rows, pairs)
        model = f"{describe(kind, {})}, {weight_bytes(layers) / 2**20:.1f} MiB of weights"
        print(f"| {model} | {rows} | {step * 1e3:.0f} ms | {added:.1%} ± {error:.1%} |", flush=True)


if __name__ == "__main__":
    main()
