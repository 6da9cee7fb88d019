"""A run's results, as a page and a chart for docs/."""

import json
import statistics
from dataclasses import astuple, dataclass

from benchmarks import processor
from benchmarks.cases import MEAN_FLOORS, PLAIN_CASES, Case
from benchmarks.environments import MIXED, OURS, PEERS, ROOT
from benchmarks.layered_cases import FIXED, Layered
from benchmarks.race import Timing


@dataclass(frozen=True)
class Row:
    case: Case | Layered
    timings: dict[str, Timing]

    @property
    def fastest_peer(self):
        peers = (label for label in self.timings if label not in (OURS.label, MIXED.label))
        return min(peers, key=lambda label: self.timings[label].seconds)

    def ratio(self, label=OURS.label):
        return self.timings[self.fastest_peer].seconds / self.timings[label].seconds


def page(rows, peak, seed):
    is_fixed, isa = seed is None, processor.instruction_set()
    options = [f"--seed {seed}"] * (not is_fixed) + [f"--isa {isa}"] * processor.is_held()
    command = f'make bench ARGS="{" ".join(options)}"' if options else "make bench"
    everyone = (x.label for x in (OURS, MIXED, *PEERS.values()))
    labels = [label for label in everyone if any(label in row.timings for row in rows)]
    times = [
        [
            row.case.name,
            *(_milliseconds(row.timings.get(x)) for x in labels),
            f"**{row.ratio():.2f}**",
            *[row.case.floor] * is_fixed,
        ]
        for row in rows
    ]
    sections = [
        f"# {'Fixed' if is_fixed else 'Random'} cases, {processor.instruction_set_name()}",
        f"Written by `{command}` on {processor.description()}. Their measured float32 peak is "
        f"{peak / 1e9:.0f} GFLOP/s. See the [method](../benchmarks.md).",
        "Median milliseconds a call, and how many times as fast as the fastest peer Deepity is:",
        _table(["Case", *labels, "Ratio", *["Floor"] * is_fixed], times),
    ]
    if scored := [row for row in rows if not is_fixed or row.case in PLAIN_CASES]:
        means = [
            f"{label}: **{statistics.geometric_mean(row.ratio(label) for row in scored):.2f}**"
            for label in (OURS.label, MIXED.label)
            if all(label in row.timings for row in scored)
        ]
        over = f"the first {len(scored)}" if len(scored) < len(rows) else "these"
        sections.append(f"Geometric mean of the ratio over {over} cases. {', '.join(means)}.")
        if [row.case for row in scored] == PLAIN_CASES and isa in MEAN_FLOORS:
            sections[-1] += f" Its floor in float32 is {MEAN_FLOORS[isa]}."
    if is_fixed:
        headings = ["Case", "Share of peak", "First call, s", "Peak memory, MB", "Fastest peer"]
        sections.append(
            _table(
                [*headings, "Its first call, s", "Its peak memory, MB"],
                [_costs(row, peak) for row in rows],
            )
        )
    return "\n\n".join(sections) + "\n"


def publish(page, rows, drawn):
    isa = processor.instruction_set()
    _page_path("random" if drawn else "fixed").write_text(page)
    if not drawn:
        _chart(rows).savefig(ROOT / "docs" / "images" / f"benchmarks-{isa}.png", dpi=110)
        timings = {row.case.name: {x: astuple(t) for x, t in row.timings.items()} for row in rows}
        saved = {"processor": processor.description(), "timings": timings}
        _page_path("fixed").with_suffix(".json").write_text(json.dumps(saved) + "\n")


def saved_rows():
    """Those on the page of fixed cases, if there is one, by name."""
    path = _page_path("fixed")
    if not path.exists():
        return {}
    data = path.with_suffix(".json")
    saved = json.loads(data.read_text()) if data.exists() else {}
    if saved.get("processor") != processor.description():
        raise SystemExit(f"{path.name} is from another processor. Run every case, or delete it.")
    return {
        name: Row(FIXED[name], {label: Timing(*x) for label, x in timings.items()})
        for name, timings in saved["timings"].items()
        if name in FIXED
    }


def _page_path(kind):
    return ROOT / "docs" / "results" / f"{kind}-{processor.instruction_set()}.md"


def _costs(row, peak):
    ours, peer = row.timings[OURS.label], row.timings[row.fastest_peer]
    is_counted = row.case in PLAIN_CASES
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
    isa = processor.instruction_set_name()
    axes.set_xlabel(f"Times as fast as the fastest peer (float32, {isa})")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _milliseconds(timing):
    return "" if timing is None else f"{float(f'{timing.seconds * 1e3:.3g}'):g}"


def _table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
