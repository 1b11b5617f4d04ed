"""The manual's charts. Each brings its own background, so that it can be read on a light page and on a dark one."""

import statistics
from typing import Any, NamedTuple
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


class Bar(NamedTuple):
    name: str
    values: list[float]
    is_ours: bool
    label: str
    remark: str = ""


def draw(title: str, subtitle: str, bars: list[Bar], notes: list[str]) -> str:
    """A bar shows the median of its values, and a whisker their range."""
    scale = LONGEST_BAR / max(max(bar.values) for bar in bars)
    height = TOP + ROW * len(bars) + 16 + 17 * len(notes)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">',
        f"<title>{escape(title)}</title><style>{STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="8"/>',
        text(MARGIN, 36, "title", title),
        text(MARGIN, 57, "small", subtitle),
    ]
    for row, bar in enumerate(bars):
        kind, y, median = "ours" if bar.is_ours else "peer", TOP + ROW * row, statistics.median(bar.values)
        low, high = BARS_FROM + min(bar.values) * scale, BARS_FROM + max(bar.values) * scale
        parts += [
            text(BARS_FROM - 10, y + 15, kind, bar.name, anchor="end"),
            f'<rect class="{kind}" x="{BARS_FROM}" y="{y}" width="{median * scale:.1f}" height="20" rx="2"/>',
            f'<path d="M{low:.1f} {y + 7}v6m0 -3H{high:.1f}m0 -3v6" fill="none"/>',
            text(high + 8, y + 15, kind, bar.label),
            text(WIDTH - MARGIN, y + 15, kind, bar.remark, anchor="end"),
        ]
    parts += [text(MARGIN, height - 17 * (len(notes) - row), "small", note) for row, note in enumerate(notes)]
    return "\n".join([*parts, "</svg>\n"])


def draw_peers(record: dict[str, Any]) -> str:
    results = record["results"]["training"]
    stock, bars = results["torchvision + Pillow"], []
    for name, rounds in results.items():
        rates, ratio = harness.rates(rounds, "rate"), statistics.median(harness.ratios(rounds, stock, "rate"))
        bars.append(Bar(name, rates, name.startswith("Feedline"), f"{statistics.median(rates):,.0f}", f"{ratio:.1f}×"))
    return draw(
        f"Training images per second on {record['cores']} CPU cores",
        "ImageNet JPEGs, RandomResizedCrop(224), flip, normalise to float32, batch 128",
        sorted(bars, key=lambda bar: -statistics.median(bar.values)),
        [
            f"Median and range of {len(stock)} interleaved rounds, each peer at its best number of workers.",
            "Ratios are taken round by round. FFCV reads copies re-encoded at 500 px and quality 90.",
        ],
    )


def draw_shapes(record: dict[str, Any]) -> str:
    bars = [Bar("torch's DataLoader", [1.0], False, "1×")]
    for shape in record["shapes"].values():
        ratios = harness.ratios(shape["rounds"]["DataLoader"], shape["rounds"]["torch"], "later")
        bars.append(Bar(shape["title"], ratios, True, f"{statistics.median(ratios):.1f}×"))
    return draw(
        "feedline.DataLoader against torch's, with identical batches",
        f"Samples per second from the second epoch on, by the shape of the script; {record['cores']} CPU cores",
        bars,
        [
            f"Median and range of {len(bars[-1].values)} interleaved rounds, with torch at its best number of workers.",
            "The images are ImageNet JPEGs. No model runs, so a job gains only as far as it waits for data.",
        ],
    )
