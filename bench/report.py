"""Results as Markdown tables, and the latencies as a chart."""

from html import escape
from typing import Any

from setting import Row

ENGINES = {"Millrace": "#0b6bcb", "ONNX Runtime": "#7d8794", "OpenVINO": "#c3c9d1"}


def figure(number: float) -> str:
    """Three significant digits, or a whole number."""
    return f"{number:,.{sum(number < limit for limit in (1, 10, 100))}f}"


def cell(heading: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if heading.startswith("ratio") else figure(value)
    return "fails" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def table_head(headings: list[str]) -> str:
    return f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|"


def table_row(headings: list[str], row: Row) -> str:
    return f"| {' | '.join(cell(heading, row.get(heading, '')) for heading in headings)} |"


def chart(rows: list[Row]) -> str:
    """A group of bars for each case on the most threads. Each group has its own scale, from zero."""
    threads = max(row.get("threads", 0) for row in rows)
    rows = [row for row in rows if row.get("threads") == threads]
    width, left, longest, top, bar, group = 640, 150, 370, 62, 11, 43

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'

    def box(x: float, y: float, length: float, colour: str) -> str:
        return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{bar - 1}" fill="{colour}"/>'

    title = f"Time for one request on {threads} thread{'s' if threads > 1 else ''}; shorter is better"
    shapes = [
        text(12, 22, title, 'font-size="14" font-weight="bold"'),
        text(width - 12, 45, "speed-up", 'text-anchor="end"'),
    ]
    for index, (engine, colour) in enumerate(ENGINES.items()):
        x, how = 12 + 180 * index, "through HTTP" if engine == "Millrace" else "in process"
        shapes += [box(x, 36, bar - 1, colour), text(x + 14, 45, f"{engine}, {how}")]
    for index, row in enumerate(rows):
        y, times = top + group * index, [row[f"{engine} ms"] for engine in ENGINES]
        shapes += [text(12, y + 14, row["model"], 'font-size="12" font-weight="bold"'), text(12, y + 28, row["shape"])]
        for place, (colour, ms) in enumerate(zip(ENGINES.values(), times, strict=True)):
            length = longest * (ms or 0) / max(filter(None, times))
            label = text(
                left + length + 5, y + bar * place + 9, f"{figure(ms)} ms" if ms else "fails", 'font-size="10"'
            )
            shapes += [box(left, y + bar * place, length, colour), label]
        shapes.append(
            text(width - 12, y + 20, f"{row['ratio']:.2f}×", 'text-anchor="end" font-size="12" font-weight="bold"')
        )
    height = top + group * len(rows)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"',
            f' role="img" font-family="sans-serif" font-size="11" fill="#1f2328"><title>{title}</title>',
            f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )
