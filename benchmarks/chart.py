"""Draw the ratios in the JSON of `python -m benchmarks` as an SVG bar chart, one series per file."""

import argparse
import json
import math
from html import escape
from pathlib import Path

COLOURS = ("#1f6fb2", "#e08a1e", "#3a9a5b")
LEFT, TOP, ROW, DOUBLING = 130, 46, 26, 90  # pixels


def position(ratio: float) -> float:
    """On a logarithmic axis that starts at one half."""
    return LEFT + DOUBLING * max(math.log2(ratio) + 1, 0)


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def draw(runs: list[dict]) -> str:
    series = [{row["name"]: row["ratio"] for row in run["results"] if row["ratio"]} for run in runs]
    names = list(dict.fromkeys(name for ratios in series for name in ratios))
    doublings = math.ceil(math.log2(max(ratio for ratios in series for ratio in ratios.values())))
    width, height, thickness = position(2**doublings) + 50, TOP + ROW * len(names), (ROW - 6) / len(series)
    parts = [
        f'<rect width="{width:.0f}" height="{height}" fill="white"/>',
        text(8, 16, "The faster peer's time over bbrt's"),
    ]
    for ratio in (2**power for power in range(doublings + 1)):
        colour = "black" if ratio == 1 else "#ddd"
        parts.append(f'<path d="M{position(ratio):.0f} {TOP - 6}V{height}" stroke="{colour}"/>')
        parts.append(text(position(ratio), TOP - 10, f"{ratio}x", 'text-anchor="middle"'))
    parts += [text(LEFT - 8, TOP + ROW * row + 14, name, 'text-anchor="end"') for row, name in enumerate(names)]
    for number, (run, ratios, colour) in enumerate(zip(runs, series, COLOURS)):
        parts.append(text(260 + 90 * number, 16, f"{run['threads']} thread(s)", f'fill="{colour}"'))
        for name, ratio in ratios.items():
            top = TOP + ROW * names.index(name) + thickness * number
            parts.append(
                f'<path d="M{LEFT} {top:.0f}H{position(ratio):.0f}v{thickness - 1:.0f}H{LEFT}z" fill="{colour}"/>'
            )
            parts.append(text(position(ratio) + 4, top + thickness - 2, f"{ratio:.2f}", 'font-size="9"'))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height}" width="{width:.0f}"'
    return "\n".join([f'{opening} font-family="sans-serif" font-size="12">', *parts, "</svg>"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    print(draw([json.loads(path.read_text()) for path in parser.parse_args().files]))
