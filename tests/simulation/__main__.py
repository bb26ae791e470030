"""Runs many seeds on every core, or tells the story of one."""

import argparse
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.run import simulate


def outcome(seed):
    failure, _ = simulate(seed)
    return failure and f"seed {seed}: {failure!r}"[:400]


def failures(seeds, jobs=None):
    with ProcessPoolExecutor(jobs) as pool:
        yield from filter(None, pool.map(outcome, seeds, chunksize=10))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.replay is not None:
        failure, story = simulate(options.replay)
        print(*story, *(traceback.format_exception(failure) if failure else ["no promise was broken"]), sep="\n")
        return bool(failure)
    broken = 0
    for line in failures(range(options.first, options.first + options.seeds), options.jobs):
        print(line, flush=True)
        broken += 1
    print(f"{options.seeds} seeds from {options.first}: {broken} broke a promise")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
