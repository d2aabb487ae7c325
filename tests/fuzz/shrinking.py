"""Makes a failing case smaller, by dropping calls and statements for as long as it fails in the same way."""

import re
import time

_NAME = re.compile(r"\b(?:tv|s)\d+\b")


def _parts(line):
    """The names that a statement defines, and those that it uses."""
    left, _, right = line.rpartition(" = ")
    return _NAME.findall(left), _NAME.findall(right)


def _pruned(case, lines):
    """The case with these lines, less those that nothing uses. Inputs keep their order."""
    declares = [line for line in case.lines if re.search(r"= fd\.define_(tensor|scalar)\(", line)]
    kept, used = [], set()
    for line in reversed(lines):
        defined, operands = _parts(line)
        if not defined or used.intersection(defined):
            kept.insert(0, line)
            used.update(operands)
    calls = tuple(tuple(x for x, line in zip(call, declares) if line in kept) for call in case.calls)
    return case._replace(lines=tuple(kept), calls=calls)


def simpler_cases(case):
    lines = case.lines
    if len(case.calls) > 1:
        yield from (case._replace(calls=(call,)) for call in case.calls)
        yield from (case._replace(calls=case.calls[:i] + case.calls[i + 1 :]) for i in range(len(case.calls)))
    effects = [i for i, line in enumerate(lines) if not _parts(line)[0]]
    if len(effects) > 1:
        for keep in effects:
            yield _pruned(case, [line for i, line in enumerate(lines) if i == keep or i not in effects])
        yield from (_pruned(case, lines[:i] + lines[i + 1 :]) for i in effects)
    if case.schedules:
        yield case._replace(schedules=0)
    for i in reversed(range(len(lines))):
        defined, operands = _parts(lines[i])
        for operand in dict.fromkeys(operands) if len(defined) == 1 else ():
            renamed = [re.sub(rf"\b{defined[0]}\b", operand, line) for line in lines[i + 1 :]]
            yield _pruned(case, [*lines[:i], *renamed])


def shrink(case, simpler, fails, seconds):
    deadline = time.monotonic() + seconds
    while True:
        for candidate in simpler(case):
            if time.monotonic() > deadline:
                return case
            if fails(candidate):
                case = candidate
                break
        else:
            return case
