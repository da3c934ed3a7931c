"""Collects the measurements, and shows them as Markdown tables and as a chart."""

from dataclasses import dataclass, field
from html import escape
from statistics import median

from .contenders import Cost

RATE = "per second"
SECONDS = "seconds"
CPU = "own CPU µs"
MEMORY = "peak MB"


def figure(value: float) -> str:
    """To three significant digits."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


@dataclass
class Section:
    title: str
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """By contender, then by metric."""
    ratios: list[str] = field(default_factory=list)
    charted: bool = False

    def add(self, label: str, metric: str, value: float | None) -> None:
        if value is not None:
            self.samples.setdefault(label, {}).setdefault(metric, []).append(value)

    def add_cost(self, label: str, rows: int, cost: Cost) -> None:
        self.add(label, RATE, rows / cost.seconds)
        self.add(label, SECONDS, cost.seconds)
        self.add(label, "seconds to exit", cost.seconds_to_exit)
        self.add(label, CPU, cost.cpu_seconds and cost.cpu_seconds * 1e6 / rows)
        self.add(label, MEMORY, cost.megabytes)

    def compare(self, label: str, other: str, metric: str = RATE) -> None:
        if label in self.samples and other in self.samples:
            ratio = median(self.samples[label][metric]) / median(self.samples[other][metric])
            self.ratios.append(f"{label} / {other}, {metric}: {figure(ratio)}×")

    def markdown(self) -> str:
        def cell(values: list[float] | None) -> str:
            if not values:
                return ""
            spread = f" ({figure(min(values))}–{figure(max(values))})" if len(values) > 1 else ""
            return figure(median(values)) + spread

        metrics = list(dict.fromkeys(metric for row in self.samples.values() for metric in row))
        rows = [
            ["", *metrics],
            *([label, *(cell(row.get(metric)) for metric in metrics)] for label, row in self.samples.items()),
        ]
        widths = [max(len(text) for text in column) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        table = [
            "| " + " | ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)) + " |" for row in rows
        ]
        return "\n".join([f"### {self.title}", "", *table, "", *(f"- {ratio}" for ratio in self.ratios), ""])


def chart(sections: list[Section]) -> str:
    """A bar for each median rate, with a line from the slowest run to the fastest."""
    left, span, line = 230, 440, 22
    parts, y = [], 0
    for section in (section for section in sections if section.charted):
        rates = {label: row[RATE] for label, row in section.samples.items() if RATE in row}
        scale = span / max(max(values) for values in rates.values())
        y += line + 10
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(section.title)}</text>')
        for label, values in rates.items():
            y += line
            colour = "#2f6fde" if label.startswith("graphtap") else "#a8b0ba"
            low, high = (left + value * scale for value in (min(values), max(values)))
            parts += [
                f'<text x="{left - 8}" y="{y}" text-anchor="end">{escape(label)}</text>',
                f'<rect x="{left}" y="{y - 12}" width="{median(values) * scale:.0f}" height="15" fill="{colour}"/>',
                f'<path d="M{low:.0f} {y - 4.5}H{high:.0f}" stroke="#1f2328"/>',
                f'<text x="{high + 6:.0f}" y="{y}">{figure(median(values))}/s</text>',
            ]
    size = f'width="{left + span + 100}" height="{y + line}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>", ""])
