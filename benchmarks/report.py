"""A run's results, as a page and a chart for docs/."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cases import CASES, Case
from benchmarks.environments import MIXED, OURS, ROOT
from benchmarks.race import Timing
from deepity.backends.cpu import Target
from deepity.backends.cpu.threads import default_threads


@dataclass(frozen=True)
class Row:
    case: Case
    timings: dict[str, Timing]

    @property
    def fastest_peer(self):
        peers = (label for label in self.timings if label not in (OURS.label, MIXED.label))
        return min(peers, key=lambda label: self.timings[label].seconds)

    def ratio(self, label=OURS.label):
        return self.timings[self.fastest_peer].seconds / self.timings[label].seconds


def page(rows, labels, peak, seed):
    command = "make bench" if seed is None else f'make bench ARGS="--seed {seed}"'
    scored = [
        row for row in rows if seed is not None or (row.case.name in CASES and row.case.floor)
    ]
    means = [
        f"{label}: **{statistics.geometric_mean(row.ratio(label) for row in scored):.2f}**"
        for label in (OURS.label, MIXED.label)
        if label in labels and scored
    ]
    times = [
        [
            row.case.name,
            *(_milliseconds(row.timings.get(x)) for x in labels),
            f"**{row.ratio():.2f}**",
        ]
        + ([row.case.floor or ""] if seed is None else [])
        for row in rows
    ]
    sections = [
        f"# {'Fixed' if seed is None else 'Random'} cases",
        f"Written by `{command}` on {default_threads()} cores of {_processor()}, whose measured "
        f"float32 peak is {peak / 1e9:.0f} GFLOP/s. See the [method](../benchmarks.md).",
        "Median milliseconds a call, and how many times as fast as the fastest peer Deepity is:",
        _table(["Case", *labels, "Ratio", *(["Floor"] if seed is None else [])], times),
        f"Geometric mean of the ratio over {'these' if seed is not None else 'the PCN floors:'} "
        f"{len(scored)} cases. {', '.join(means)}.",
    ]
    if seed is None:
        headings = ["Case", "Share of peak", "First call, s", "Peak memory, MB", "Fastest peer"]
        sections.append(
            _table(
                [*headings, "Its first call, s", "Its peak memory, MB"],
                [_costs(row, peak) for row in rows],
            )
        )
    return "\n\n".join(sections) + "\n"


def publish(page, rows, drawn):
    folder = ROOT / "docs" / "results"
    folder.mkdir(exist_ok=True)
    (folder / ("random.md" if drawn else "fixed.md")).write_text(page)
    if not drawn:
        _chart(rows).savefig(ROOT / "docs" / "images" / "benchmarks.png", dpi=110)


def _costs(row, peak):
    ours, peer = row.timings[OURS.label], row.timings[row.fastest_peer]
    is_counted = row.case.rule == "pc"
    share = f"{row.case.flops() / ours.seconds / peak:.0%}" if is_counted else ""
    ours, peer = ([f"{x.first:.2f}", f"{x.memory / 1e6:.0f}"] for x in (ours, peer))
    return [row.case.name, share, *ours, row.fastest_peer, *peer]


def _chart(rows):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.33 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [row.case.name for row in rows], [row.ratio() for row in rows], color="#2b6cb0"
    )
    axes.bar_label(bars, [f"{row.ratio():.2f} ({row.fastest_peer})" for row in rows], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.22)
    axes.set_xlabel("Training step: times as fast as the fastest peer (float32, CPU)")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _milliseconds(timing):
    return "" if timing is None else f"{float(f'{timing.seconds * 1e3:.3g}'):g}"


def _table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else 'this processor'} ({Target.host().cpu})"
