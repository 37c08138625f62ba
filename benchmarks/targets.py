"""The results beside the project's targets for speed. A target whose results are missing is left out."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from cases import COUNTS, MAIN, Case
from results import Measure, Result

SERVED, IN_PROCESS, SECOND = "served", "in process", "second repository"
GRAPH = "CUDA graph"
# What was measured, what it must reach, and whether it did.
Verdict = tuple[str, str, bool]


class NotMeasured(Exception):
    pass


class Results:
    def __init__(self, results: Sequence[Result]) -> None:
        self._results = results

    def every(self, who: str, measure: Measure, case: Case = MAIN) -> list[Result]:
        return _some([one for one in self._results if (one.who, one.measure, one.case) == (who, measure, case)])

    def best(
        self, who: str, measure: Measure, case: Case = MAIN, where: Callable[[Result], bool] = lambda _: True
    ) -> Result:
        chosen = _some(list(filter(where, self.every(who, measure, case))))
        return max(chosen, key=lambda one: one.pairs_per_s or 1000 / one.median_ms)


def _some(results: list[Result]) -> list[Result]:
    if not results:
        raise NotMeasured
    return results


def _faster(ours: Result, theirs: Result, times: float) -> Verdict:
    ratio = theirs.median_ms / ours.median_ms
    peer = f"{theirs.who} ({'; '.join(filter(None, (theirs.detail, theirs.accuracy)))})"
    measured = (
        f"{ours.median_ms:.2f} ms ({ours.accuracy}), {ratio:.1f} times as fast as {peer} at {theirs.median_ms:.2f}"
    )
    return measured, f"{times} times" if times > 1 else "faster", ratio >= times and ours.correct


def one_at_a_time(peer: str, times: float, results: Results) -> Verdict:
    return _faster(results.best(SERVED, Measure.FILES), results.best(peer, Measure.FILES), times)


def images_under_load(results: Results) -> Verdict:
    ours, theirs = results.best(SERVED, Measure.IMAGE_LOAD), results.best("A", Measure.MODEL)
    ratio = ours.pairs_per_s / theirs.pairs_per_s
    measured = f"{ours.pairs_per_s:.0f} pairs/s, {ratio:.1f} times A's {theirs.pairs_per_s:.0f} ({theirs.detail})"
    return measured, "6 times", ratio >= 6


def matcher_alone(measure: Measure, peer: str, graph: bool, times: float, results: Results) -> Verdict:
    theirs = results.best(peer, measure, where=lambda one: one.correct and (GRAPH in one.detail) == graph)
    return _faster(results.best(IN_PROCESS, measure), theirs, times)


def features_under_load(results: Results) -> Verdict:
    ours = results.best(SERVED, Measure.FEATURE_LOAD)
    return f"{ours.pairs_per_s:.0f} pairs/s ({ours.detail})", "1,200 pairs/s", ours.pairs_per_s >= 1200


def serving_overhead(results: Results) -> Verdict:
    served, alone = results.best(SERVED, Measure.FEATURE_LOAD), results.best(IN_PROCESS, Measure.BATCH_FROM_HOST)
    share = served.pairs_per_s / alone.pairs_per_s
    measured = f"{share:.0%} of {alone.pairs_per_s:.0f} pairs/s, host to host"
    with contextlib.suppress(NotMeasured):
        kept = results.best(IN_PROCESS, Measure.BATCH_ON_DEVICE).pairs_per_s
        measured += f" ({served.pairs_per_s / kept:.0%} of {kept:.0f} with the inputs on the GPU)"
    return measured, "85%", share >= 0.85


def mixed_counts(results: Results) -> Verdict:
    mixed = results.best(SERVED, Measure.MIXED_LOAD)
    full = results.best(SERVED, Measure.FEATURE_LOAD, where=lambda one: one.detail == mixed.detail)
    measured = f"{mixed.pairs_per_s:.0f} pairs/s, and {full.pairs_per_s:.0f} with all at 1024"
    return measured, "no slower", mixed.pairs_per_s >= full.pairs_per_s


def tail(results: Results) -> Verdict:
    row = results.best(SERVED, Measure.ARRIVALS)
    ratio = row.p99_ms / row.median_ms
    return f"{row.p99_ms:.1f} ms, {ratio:.1f} times the median of {row.median_ms:.1f}", "under 3 times", ratio < 3


def first_seen(results: Results) -> Verdict:
    worst = max(results.every(SERVED, Measure.FIRST_SEEN), key=lambda one: one.first_ms / one.median_ms)
    measured = f"{worst.first_ms:.1f} ms, and later {worst.median_ms:.1f} ({worst.detail})"
    return measured, "under 3 times", worst.first_ms < 3 * worst.median_ms


def memory(who: str, most: int, results: Results) -> Verdict:
    (row,) = results.every(who, Measure.MEMORY)
    return f"{row.gigabytes:.2f} GB", f"under {most} GB", row.gigabytes < most


def growth(measure: Measure, figure: str, results: Results) -> Verdict:
    small, large = (getattr(results.every(IN_PROCESS, measure, case)[0], figure) for case in (MAIN, COUNTS[-1]))
    return f"{large:.2f} beside {small:.2f}", "at most 16 times", large <= 16 * small


def _targets(on_gpu: bool) -> Iterator[tuple[str, Callable[[Results], Verdict]]]:
    yield "Files to matches, served", partial(one_at_a_time, "A", 8 if on_gpu else 1)
    yield "Files to matches, served", partial(one_at_a_time, "kornia", 4 if on_gpu else 1)
    if not on_gpu:
        return
    yield "The same under load", images_under_load
    for measure in Measure.ON_DEVICE, Measure.FROM_HOST:
        for peer, graph, times in ("B", False, 3), ("B", True, 1), ("C", True, 1):
            yield f"One pair: {measure.value}", partial(matcher_alone, measure, peer, graph, times)
    yield "Features under load", features_under_load
    yield "The same beside the rate in process", serving_overhead
    yield "Mixed counts under load", mixed_counts
    yield "p99 at 70% of the peak rate", tail
    yield "Slowest first-seen count or batch size", first_seen
    yield "GPU memory", partial(memory, SERVED, 6)
    yield "GPU memory, second repository", partial(memory, SECOND, 4)
    yield "Matcher's ms at 4096 and 1024 keypoints", partial(growth, Measure.ON_DEVICE, "median_ms")
    yield "Matcher's GB at 4096 and 1024 keypoints", partial(growth, Measure.MATCHER_MEMORY, "gigabytes")


def table(results: Sequence[Result], on_gpu: bool) -> Iterator[str]:
    yield "| Measure | Result | Target | Met |\n|---|---|---|---|"
    for name, judge in _targets(on_gpu):
        with contextlib.suppress(NotMeasured):
            measured, target, met = judge(Results(results))
            yield f"| {name} | {measured} | {target} | {'yes' if met else 'NO'} |"
