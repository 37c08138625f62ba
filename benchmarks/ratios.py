"""Our results beside the peers' of the same run. A row whose results are missing is left out."""

from collections.abc import Iterator, Sequence
from itertools import product

from results import Measure, Result

OURS = SERVED, IN_PROCESS = "served", "in process"
TORCHVISION = "torchvision"


def _rate(result: Result) -> float:
    return result.pairs_per_s or 1000 / result.median_ms


# What of a peer's is set beside each of our measures, where it is not the same one.
COUNTERPARTS = {Measure.CLIENT_LOAD: Measure.MODEL, Measure.IMAGE_LOAD: Measure.MODEL}


def table(results: Sequence[Result]) -> Iterator[str]:
    """Each side counts at its fastest setting. A matcher alone must also give the authors' matches there."""
    best = {
        (one.case, one.measure, one.who, TORCHVISION in one.detail): one
        for one in sorted((one for one in results if one.median_ms), key=_rate)
        if one.correct or one.measure not in (Measure.ON_DEVICE, Measure.FROM_HOST)
    }
    yield "| Image, keypoints | What | Ours | Peer | Times as fast |\n|---|---|---|---|---|"
    for ours, peer in product(best.values(), repeat=2):
        alike = (ours.case, COUNTERPARTS.get(ours.measure, ours.measure)) == (peer.case, peer.measure)
        if alike and ours.who in OURS and peer.who not in OURS:
            ratio = _rate(ours) / _rate(peer)
            yield f"| {ours.case} | {ours.measure.value} | {_described(ours)} | {_described(peer)} | {ratio:.1f} |"


def _described(one: Result) -> str:
    figure = f"{one.pairs_per_s:.0f} pairs/s" if one.pairs_per_s else f"{one.median_ms:.2f} ms"
    notes = "; ".join(filter(None, (one.detail, one.accuracy)))
    return f"{one.who}, {figure}" + (f" ({notes})" if notes else "")
