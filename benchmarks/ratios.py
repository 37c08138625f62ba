"""Our results beside the peers' of the same run. A row whose results are missing is left out."""

from collections.abc import Callable, Iterator, Sequence

from cases import DRONE, MAIN, Case
from results import Measure, Result

SERVED, IN_PROCESS = "served", "in process"
GRAPH, TORCHVISION = "CUDA graph", "torchvision"

Condition = Callable[[Result], bool]


def _any(_: Result) -> bool:
    return True


def _correct(*, graph: bool) -> Condition:
    return lambda one: one.correct and (GRAPH in one.detail) == graph


def _rate(result: Result) -> float:
    return result.pairs_per_s or 1000 / result.median_ms


# The case, who of ours in what, and the peer in what and on what condition.
ROWS: list[tuple[Case, str, Measure, str, Measure, Condition]] = [
    *(
        (case, SERVED, Measure.FILES, peer, Measure.FILES, condition)
        for case in (DRONE, MAIN)
        for peer, condition in (
            ("A", _any),
            ("kornia", lambda one: TORCHVISION not in one.detail),
            ("kornia", lambda one: TORCHVISION in one.detail),
        )
    ),
    (MAIN, SERVED, Measure.CLIENT_LOAD, "A", Measure.MODEL, _any),
    (MAIN, SERVED, Measure.IMAGE_LOAD, "A", Measure.MODEL, _any),
    *(
        (MAIN, IN_PROCESS, measure, peer, measure, _correct(graph=graph))
        for measure in (Measure.ON_DEVICE, Measure.FROM_HOST)
        for peer, graph in (("B", False), ("B", True), ("C", True))
    ),
]


def table(results: Sequence[Result]) -> Iterator[str]:
    def best(case: Case, who: str, measure: Measure, condition: Condition) -> Result | None:
        chosen = [one for one in results if (one.case, one.who, one.measure) == (case, who, measure) and condition(one)]
        return max(chosen, key=_rate, default=None)

    def described(one: Result) -> str:
        figure = f"{one.pairs_per_s:.0f} pairs/s" if one.pairs_per_s else f"{one.median_ms:.2f} ms"
        notes = "; ".join(filter(None, (one.detail, one.accuracy)))
        return f"{one.who}, {figure}" + (f" ({notes})" if notes else "")

    yield "| Image, keypoints | What | Ours | Peer | Times as fast |\n|---|---|---|---|---|"
    for case, who, measure, *peer in ROWS:
        if (ours := best(case, who, measure, _any)) and (theirs := best(case, *peer)):
            ratio = _rate(ours) / _rate(theirs)
            yield f"| {case} | {measure.value} | {described(ours)} | {described(theirs)} | {ratio:.1f} |"
