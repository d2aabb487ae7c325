"""Runs random definitions, or random torch programs, and prints a script that repeats each failure.

python -m tests.fuzz --seeds 0:2000 --minutes 30 --workers 4
python -m tests.fuzz --backend cuda --torch --seeds 0:500
"""

import argparse
import multiprocessing
import random
import sys
import time
import traceback
from collections import Counter
from multiprocessing.connection import wait

import torch

from tests.fuzz import checking, definitions, programs, running, shrinking


def _root(error):
    while error.__cause__:
        error = error.__cause__
    return error


def _symptom(error):
    """Equal for failures that probably have one cause."""
    error = _root(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return type(error), place.filename, place.lineno


def _case(seed, options):
    rng = random.Random(seed)
    return programs.random_program(rng) if options.torch else definitions.random_case(rng, options.start)


def _try(seed, options):
    """What the seed's case covered, and a report if it failed."""
    case = _case(seed, options)
    check = running.check if options.torch else checking.check
    simpler = programs.Program.simpler if options.torch else shrinking.simpler_cases
    try:
        return check(case, options.backend), None
    except Exception as first:
        errors = [first]

    def fails(candidate):
        try:
            check(candidate, options.backend)
        except Exception as error:
            errors.extend([error] * (_symptom(error) == _symptom(errors[0])))
            return errors[-1] is error
        return False

    case = shrinking.shrink(case, simpler, fails, options.shrink)
    text = "".join(traceback.format_exception(_root(errors[-1]), limit=-4, chain=False))
    return Counter(), "".join(f"# {line}\n" for line in text.splitlines()[-60:]) + case.script(
        options.backend
    )


def _work(connection, options):
    torch.set_num_threads(1)
    while (seed := connection.recv()) is not None:
        seen, report = _try(seed, options)
        connection.send((seen, report))


def _start(options):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_work, args=(theirs, options), daemon=True)
    process.start()
    theirs.close()
    return ours, process


def _campaign(options):
    """Yields (seed, counts, report). A worker that crashes or hangs fails its seed, and is replaced."""
    seeds = iter(range(*map(int, options.seeds.split(":"))))
    deadline = time.monotonic() + 60 * options.minutes
    busy = {}

    def assign(connection, process):
        seed = next(seeds, None) if time.monotonic() < deadline else None
        connection.send(seed)
        if seed is not None:
            busy[connection] = process, seed, time.monotonic() + options.patience + options.shrink

    for _ in range(options.workers):
        assign(*_start(options))
    while busy:
        ready = wait(list(busy), timeout=1)
        for connection, (process, seed, limit) in list(busy.items()):
            if connection not in ready and time.monotonic() < limit:
                continue
            del busy[connection]
            try:
                if connection not in ready:
                    process.kill()
                seen, report = connection.recv()
                is_lost = bool(report) and options.backend == "cuda"  # A fault may have ruined the context.
            except (EOFError, OSError):
                script = _case(seed, options).script(options.backend)
                seen, report, is_lost = Counter(), f"# The worker crashed or hung.\n{script}", True
            yield seed, seen, report
            if is_lost:
                process.kill()
            assign(*(_start(options) if is_lost else (connection, process)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", choices=["emulator", "cuda", "reference"], default="emulator")
    parser.add_argument(
        "--torch", action="store_true", help="torch programs, through torch.compile and the prims executor"
    )
    parser.add_argument("--start", help="the function that starts each definition, such as large_product")
    parser.add_argument("--seeds", default="0:1000", help="first:end")
    parser.add_argument("--minutes", type=float, default=60, help="no case starts after this time")
    parser.add_argument("--workers", type=int, default=1, help="processes")
    parser.add_argument("--shrink", type=float, default=30, help="seconds to spend on shrinking a failure")
    parser.add_argument("--patience", type=float, default=300, help="seconds after which a case has hung")
    parser.add_argument("--failures", type=int, default=10, help="stop after so many")
    options = parser.parse_args()
    if options.backend == "reference" and not options.torch:
        parser.error("the reference evaluator is the oracle for definitions; use it with --torch")
    total = Counter(cases=0, failures=0)
    for seed, seen, report in _campaign(options):
        total.update(seen, cases=1, failures=int(report is not None))
        if report:
            print(f"# ---- seed {seed}\n{report}", flush=True)
        if total["failures"] == options.failures:
            break
        if total["cases"] % 100 == 0:
            print(f"# {total['cases']} cases, {total['failures']} failures", flush=True)
    print("# " + ", ".join(f"{name} {count}" for name, count in total.items()))
    return int(total["failures"] > 0)


if __name__ == "__main__":
    from tests.fuzz.__main__ import main  # Workers must be able to import their function by name.

    sys.exit(main())
