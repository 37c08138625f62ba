"""Draws latency against throughput, with a panel for each kind of input."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from matchserve.files import replacing
from matchserve.plot import DOTS_PER_INCH, plot_format
from matchserve_bench.trial import Row

# Without and with shared memory: the name, colour and marker, and where a point's number goes, in points.
STYLES = {False: ("gRPC", "#0072b2", "o", (-7, 4)), True: ("shared memory", "#d55e00", "s", (7, -10))}


def plot_rows(rows: Sequence[Row], title: str, path: Path) -> None:
    """Draw `rows` under `title`, in the format that the suffix of `path` names."""
    kinds = list(dict.fromkeys(row.input for row in rows))
    figure = Figure(figsize=(3 + 4.5 * len(kinds), 4.8), dpi=DOTS_PER_INCH, layout="constrained")
    figure.suptitle(title, size=11, parse_math=False)
    for index, kind in enumerate(kinds):
        axes = figure.add_subplot(1, len(kinds), index + 1)
        for shared in STYLES:
            if curve := [row for row in rows if (row.input, row.shared_memory) == (kind, shared)]:
                _draw(axes, curve)
        load = "concurrency" if rows[0].concurrency else "request rate"
        hollow = "" if all(row.steady for row in rows if row.input == kind) else "\nHollow points had a wide spread"
        axes.set_title(f"From {kind}; numbers give the {load}{hollow}", size=10)
        axes.set(
            xlabel=f"Throughput ({'requests' if kind == 'tensors' else 'pairs'}/s)",
            ylabel="Latency (ms): median, with a bar up to p99",
        )
        # From zero, so that noise does not look like a trend.
        axes.set(xlim=(0, axes.get_xlim()[1] * 1.08), ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, loc="upper left")
    with replacing(path) as file:
        figure.savefig(file, format=plot_format(path))


def _draw(axes: Axes, curve: Sequence[Row]) -> None:
    label, colour, marker, offset = STYLES[curve[0].shared_memory]
    throughputs, medians = [row.throughput for row in curve], [row.p50_ms for row in curve]
    axes.plot(throughputs, medians, color=colour, marker=marker, markersize=5, label=label)
    axes.vlines(throughputs, medians, [row.p99_ms for row in curve], color=colour, alpha=0.3, linewidth=3)
    for row in curve:
        point = row.throughput, row.p50_ms
        if not row.steady:
            axes.hlines(row.p50_ms, min(row.window_throughputs), max(row.window_throughputs), colour, "dotted")
            axes.plot(*point, color=colour, marker=marker, markersize=7, markerfacecolor="white")
        axes.annotate(
            f"{row.concurrency or row.request_rate:g}",
            point,
            offset,
            textcoords="offset points",
            ha="center",
            color=colour,
            size=9,
        )
