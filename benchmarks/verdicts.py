"""The speed criteria, judged on the results of a run."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from .implementations import OURS, PEERS
from .measure import Json
from .workloads import MAIN, QUANTIZATION, SECOND, SETS, SWEEPS, THIRD

MEAN_OF_FLOOR = 0.85
BEHIND_BEST_PEER = 1.03
MEAN_SPEEDUP = 1.2
CLIFF_RATIO, CLIFF_SLACK_US = 1.15, 1.0
SWEEP_RATIO = 1.05
QUANTIZATION_OF_FLOOR, QUANTIZATION_RATIO = 0.8, 1.05
# The peers that the second set is judged against.
CLIFF_PEERS = ("eager", "inductor")


@dataclass(frozen=True)
class Verdict:
    criterion: str
    # "FAIL" if what was measured misses it, else "PASS" if all that it needs was measured, else "PARTIAL".
    state: str
    detail: str


def split(results: Json) -> list[list[Json]]:
    """The cases of the main set, of the second, of the third, of the sweeps, and of the quantization set."""
    groups = ["main"], ["second"], ["third"], SWEEPS, ["quantization"]
    return [[c for c in results["cases"] if _set_of(c) in names] for names in groups]


def _set_of(case: Json) -> str:
    """Files from before the third set do not say."""
    return case.get("set") or ("second" if case["target"] is None else "main")


def time_us(case: Json, name: str) -> float | None:
    return case["cells"].get(name, {}).get("us")


def best_us(case: Json, peers: Sequence[str] = PEERS) -> float | None:
    return min((us for name in peers if (us := time_us(case, name))), default=None)


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def of_floor(case: Json, name: str) -> float | None:
    return ratio(case.get("floor_us"), time_us(case, name))


def speedup(case: Json, peers: Sequence[str] = PEERS) -> float | None:
    """How many times as fast fusionfe is as the fastest of `peers`."""
    return ratio(best_us(case, peers), time_us(case, OURS))


def geometric_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def ours_failed(case: Json) -> bool:
    return "error" in case["cells"].get(OURS, {})


def misses_target(case: Json) -> bool:
    if case.get("target_us"):
        return (time_us(case, OURS) or 0) > case["target_us"]
    reached = of_floor(case, OURS)
    return bool(reached and case["target"] and reached < case["target"])


def behind_peer(case: Json) -> bool:
    """Whether fusionfe is further behind the fastest peer than the case's set allows."""
    strict = _set_of(case) != "second"
    ours, best = time_us(case, OURS), best_us(case, PEERS if strict else CLIFF_PEERS)
    if ours is None or best is None:
        return False
    if _set_of(case) in SWEEPS:
        return ours > best * SWEEP_RATIO + 1
    if _set_of(case) == "quantization":
        return ours > best * QUANTIZATION_RATIO
    return ours > (best * BEHIND_BEST_PEER if strict else best * CLIFF_RATIO + CLIFF_SLACK_US)


def _calls_library(case: Json) -> bool:
    return case["cells"].get(OURS, {}).get("library_calls", 0) > 0


def _launches_too_often(case: Json) -> bool:
    limit = case["max_launches"]
    return limit is not None and case["cells"].get(OURS, {}).get("launches", 0) > limit


def judge(results: Json) -> list[Verdict]:
    main, second, third, swept, quantization = split(results)
    verdicts = []
    if main:
        mean = geometric_mean(of_floor(case, OURS) for case in main) or 0
        criterion = f"main: geometric mean at least {MEAN_OF_FLOOR:.0%} of the floor"
        verdicts += [
            _verdict(criterion, main, len(MAIN), (), mean < MEAN_OF_FLOOR, f"{mean:.1%}"),
            _each("main: each row meets its target", main, len(MAIN), (), misses_target),
            _each(
                f"main: none {BEHIND_BEST_PEER - 1:.0%} behind its best peer",
                main,
                len(MAIN),
                PEERS,
                behind_peer,
            ),
            _each("main: no library call", main, len(MAIN), (), _calls_library),
            _each(
                "main: batch norm and layer norm backward in 2 launches",
                main,
                len(MAIN),
                (),
                _launches_too_often,
            ),
        ]
    if second:
        speed = geometric_mean(speedup(case, ["inductor"]) for case in second)
        criterion = f"second: geometric mean at least {MEAN_SPEEDUP}x Inductor's speed"
        slow, figure = (speed < MEAN_SPEEDUP, f"{speed:.2f}x") if speed else (False, "no figure")
        cliff = f"second: none over {CLIFF_RATIO}x the faster of eager and Inductor + {CLIFF_SLACK_US:g} us"
        verdicts += [
            _verdict(criterion, second, len(SECOND), ["inductor"], slow, figure),
            _each(cliff, second, len(SECOND), CLIFF_PEERS, behind_peer),
        ]
    if third:
        verdicts.append(_each("third: each row meets its target", third, len(THIRD), (), misses_target))
    for name in SWEEPS:
        if cases := [case for case in swept if _set_of(case) == name]:
            criterion = f"{name}: none over {SWEEP_RATIO}x the faster of eager and Inductor + 1 us"
            verdicts.append(_each(criterion, cases, len(SETS[name]), CLIFF_PEERS, behind_peer))
    if quantization:
        mean, total = geometric_mean(of_floor(case, OURS) for case in quantization) or 0, len(QUANTIZATION)
        criterion = f"quantization: geometric mean at least {QUANTIZATION_OF_FLOOR:.0%} of the floor"
        cliff = f"quantization: none over {QUANTIZATION_RATIO}x Inductor"
        verdicts += [
            _verdict(criterion, quantization, total, (), mean < QUANTIZATION_OF_FLOOR, f"{mean:.1%}"),
            _each(cliff, quantization, total, ["inductor"], behind_peer),
        ]
    return verdicts


def _each(
    criterion: str, cases: list[Json], total: int, peers: Sequence[str], misses: Callable[[Json], bool]
) -> Verdict:
    missed = sum(map(misses, cases))
    return _verdict(criterion, cases, total, peers, missed > 0, f"{missed} miss")


def _verdict(
    criterion: str, cases: list[Json], total: int, peers: Sequence[str], missed: bool, detail: str
) -> Verdict:
    failed = sum(map(ours_failed, cases))
    complete = sum(all(time_us(case, name) for name in (OURS, *peers)) for case in cases)
    if failed:
        detail += f", {failed} failed"
    if complete < total:
        detail += f", {complete} of {total} measured in full"
    state = "FAIL" if missed or failed else "PASS" if complete == total else "PARTIAL"
    return Verdict(criterion, state, detail)
