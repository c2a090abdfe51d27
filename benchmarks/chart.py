"""`scripts/benchmark chart`: the chart of docs/performance.md."""

from __future__ import annotations

import json
import math
from html import escape
from pathlib import Path
from statistics import median

PANELS = {"op": ("Loading cpu_adam", -3.5, 2), "ranks 1": ("From import deepspeed to the first step", 0, 2.2)}
LABELS, WIDTH, GAP, ROW = 240, 250, 70, 20


def seconds(value: float) -> str:
    return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def chart(files: list[Path]) -> None:
    """Print the chart as SVG, from the start.json that each `scripts/benchmark start --keep` leaves."""
    shapes, y = [], 6

    def text(x: float, words: str, more: str = "") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y + 13}" {more}>{escape(words)}</text>')

    for result in (json.loads(file.read_text()) for file in files):
        text(6, result["title"], 'font-weight="bold"')
        for index, (title, _, _) in enumerate(PANELS.values()):
            text(LABELS + index * (WIDTH + GAP), f"{title} (log scale)", 'fill="#555"')
        for name, columns in result["sides"].items():
            y += ROW
            text(LABELS - 8, name, 'text-anchor="end"')
            for index, (column, (_, low, high)) in enumerate(PANELS.items()):
                left, values = LABELS + index * (WIDTH + GAP), columns[column]
                least, middle, most = (
                    max(math.log10(value) - low, 0) / (high - low) * WIDTH
                    for value in (min(values), median(values), max(values))
                )
                colour = "#2563eb" if name.startswith("opcache") else "#9ca3af"
                shapes.append(f'<rect x="{left}" y="{y + 2}" width="{middle:.0f}" height="14" fill="{colour}"/>')
                shapes.append(f'<path d="M{left + least:.0f} {y + 9}H{left + most:.0f}" stroke="#111"/>')
                text(left + most + 5, seconds(median(values)))
        y += 2 * ROW
    size = f'width="{LABELS + 2 * (WIDTH + GAP)}" height="{y - 10}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">')
    print(f'<rect {size} fill="white"/>', *shapes, "</svg>", sep="\n")
