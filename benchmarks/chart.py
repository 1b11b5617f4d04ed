"""The README's chart. It brings its own background, so that it can be read on a light page and on a dark one."""

import statistics
from typing import Any
from xml.sax.saxutils import escape

import harness

WIDTH, MARGIN, BARS_FROM, LONGEST_BAR, TOP, ROW = 760, 24, 232, 400, 80, 30
STYLE = """
text { font: 14px -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.card { fill: #fff; stroke: #d1d9e0 } .title { font-size: 18px } .title, text.ours { font-weight: 600 }
.small { font-size: 12px; fill: #59636e } rect.ours { fill: #0969da } rect.peer { fill: #afb8c1 }
path { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .card { fill: #0d1117; stroke: #3d444d } .small { fill: #9198a1 }
  rect.ours { fill: #4493f8 } rect.peer { fill: #656c76 } path { stroke: #f0f6fc }
}
"""


def text(x: float, y: float, kind: str, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{kind}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(record: dict[str, Any]) -> str:
    rates = {name: harness.rates(rounds, "rate") for name, rounds in record["results"]["training"].items()}
    scale = LONGEST_BAR / max(max(values) for values in rates.values())
    stock = rates["torchvision + Pillow"]
    height = TOP + ROW * len(rates) + 50
    title = f"Training images per second on {record['cores']} CPU cores"
    work = "ImageNet JPEGs, RandomResizedCrop(224), flip, normalise to float32, batch 128"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="8"/>',
        text(MARGIN, 36, "title", title),
        text(MARGIN, 57, "small", work),
    ]
    for row, (name, values) in enumerate(sorted(rates.items(), key=lambda item: -statistics.median(item[1]))):
        kind, y, median = "ours" if name.startswith("Feedline") else "peer", TOP + ROW * row, statistics.median(values)
        low, high = BARS_FROM + min(values) * scale, BARS_FROM + max(values) * scale
        ratio = statistics.median(own / other for own, other in zip(values, stock, strict=True))
        parts += [
            text(BARS_FROM - 10, y + 15, kind, name, anchor="end"),
            f'<rect class="{kind}" x="{BARS_FROM}" y="{y}" width="{median * scale:.1f}" height="20" rx="2"/>',
            f'<path d="M{low:.1f} {y + 7}v6m0 -3H{high:.1f}m0 -3v6" fill="none"/>',
            text(high + 8, y + 15, kind, f"{median:,.0f}"),
            text(WIDTH - MARGIN, y + 15, kind, f"{ratio:.1f}×", anchor="end"),
        ]
    method = f"Median and range of {len(stock)} interleaved rounds, each peer at its best number of workers."
    caveats = "Ratios are taken round by round. FFCV reads copies re-encoded at 500 px and quality 90."
    parts += [
        text(MARGIN, height - 34, "small", method),
        text(MARGIN, height - 17, "small", caveats),
    ]
    return "\n".join([*parts, "</svg>\n"])
