"""Results, and the Markdown tables that show them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from .rig import Sample


@dataclass(frozen=True)
class Row:
    measure: str
    nodes: int | None
    ours: str = ""
    baseline: str = ""
    ratio: str = ""
    requests: str = ""
    target: str = ""
    more: Mapping[str, str] = field(default_factory=dict)

    def cells(self) -> dict[str, str]:
        return {
            "Measure": self.measure,
            "Nodes": f"{self.nodes:,}" if self.nodes else "",
            "gpuslice": self.ours,
            "gpu-dev": self.baseline,
            "Ratio": self.ratio,
            "Kubernetes + AWS requests": self.requests,
            "Target": self.target,
            **self.more,
        }


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{int(seconds < 0.01)}f} ms"


def megabytes(size: float) -> str:
    return f"{size / 2**20:.0f} MB"


def times(ratio: float) -> str:
    return f"{ratio:.{int(ratio < 100)}f}x"


def verdict(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else '**missed**'}"


def requests(*samples: Sample | None) -> str:
    counts = (f"{one.kubernetes_requests:,} + {len(one.exchanges):,}" for one in samples if one)
    return " against ".join(counts)


def compared(
    measure: str,
    nodes: int | None,
    figures: tuple[float, float | None],
    show: Callable[[float], str],
    wanted: float | None,
    counts: str = "",
) -> Row:
    """For figures of which less is better. `wanted` is the target for their ratio."""
    ours, theirs = figures
    if theirs is None:
        return Row(measure, nodes, show(ours), requests=counts)
    target = verdict(f"{wanted:g}x", theirs / ours >= wanted) if wanted else ""
    return Row(measure, nodes, show(ours), show(theirs), times(theirs / ours), counts, target)


def timed(
    measure: str,
    nodes: int,
    ours: Sample,
    theirs: Sample | None = None,
    wanted: float | None = None,
) -> Row:
    figures = (ours.seconds, theirs.seconds if theirs else None)
    return compared(measure, nodes, figures, duration, wanted, requests(ours, theirs))


def table(rows: Sequence[Row]) -> str:
    """Without the columns that no row fills."""
    lines = [row.cells() for row in rows]
    heads = [head for head in lines[0] if any(line[head] for line in lines)]
    body = (f"| {' | '.join(line[head] for head in heads)} |" for line in lines)
    return "\n".join([f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", *body])
