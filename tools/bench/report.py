"""Results as Markdown tables and as a chart."""

import json
from html import escape
from typing import Any

Row = dict[str, Any]
Results = dict[str, dict[str, Any]]  # By group: its title, machine and rows.

START, END = "<!-- results -->", "<!-- end of results -->"


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def table(rows: list[Row]) -> str:
    headings = [heading for heading in rows[0] if heading != "runs"]
    rules = ["---" if isinstance(rows[0][heading], str) else "--:" for heading in headings]
    lines = [headings, rules, *([cell(row[heading]) for heading in headings] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown(results: Results) -> str:
    """Names the machine above the first table, and again wherever it changes."""
    blocks, machine = [], None
    for group in results.values():
        if group["machine"] != machine:
            machine = group["machine"]
            blocks.append(f"Measured on {machine}.")
        blocks += [f"### {group['title']}", table(group["rows"])]
    return "\n\n".join(blocks)


def data_file(results: Results) -> str:
    """JSON with a line for each row, and four digits in each figure."""

    def line(row: Row) -> str:
        short = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()}
        return "  " + json.dumps(short, ensure_ascii=False)

    groups = []
    for name, group in results.items():
        about = json.dumps({"title": group["title"], "machine": group["machine"]}).removesuffix("}")
        rows = ",\n".join(map(line, group["rows"]))
        groups.append(f' "{name}": {about}, "rows": [\n{rows}\n ]}}')
    return "{\n" + ",\n".join(groups) + "\n}\n"


def replace_tables(page: str, results: Results) -> str:
    before, rest = page.split(START)
    return f"{before}{START}\n\n{markdown(results)}\n\n{END}{rest.split(END)[1]}"


def chart(results: Results) -> str:
    """For each format, a bar for the floor, for unquant and for the peer."""
    jobs = [row for row in results["floor"]["rows"] if "70B" not in row["Job"]]
    peers = {row["Job"]: row for row in results.get("peers", {}).get("rows", [])}
    left, top, longest, bar, pitch, width = 190, 48, 440, 14, 58, 780
    unit = longest / max(max(job["Floor GB/s"], job["unquant GB/s"]) for job in jobs)

    shapes = []
    for index, job in enumerate(jobs):
        y = top + index * pitch
        bars = [
            ("copy floor", job["Floor GB/s"], "#b8bec6"),
            ("unquant", job["unquant GB/s"], "#1f6feb"),
        ]
        if peer := peers.get(job["Job"]):
            bars.append((peer["Peer"], peer["Peer GB/s"], "#d9822b"))
        shapes.append(f'<text x="{left - 10}" y="{y + 26}" text-anchor="end">{job["Job"]}</text>')
        for name, rate, colour in bars:
            length = round(rate * unit)
            shapes += [
                f'<rect x="{left}" y="{y}" width="{length}" height="{bar}" fill="{colour}"/>',
                f'<text x="{left + length + 6}" y="{y + 11}">{rate:.2f} {escape(name)}</text>',
            ]
            y += bar + 1

    height = top + len(jobs) * pitch
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            ' font-family="sans-serif" font-size="12" fill="#24292f">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="{left}" y="28" font-size="15" font-weight="bold">'
            "GB/s of output, 2 threads, tmpfs</text>",
            *shapes,
            "</svg>\n",
        ]
    )
