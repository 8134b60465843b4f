"""Draws the table of restart times in docs/benchmarks.md, so that the two cannot differ."""

import math
import re

LEFT, DECADE, ROW = 270, 180, 22
COLOURS = {"inprocess": "#1a7f37", "The floor": "#444"}
TICKS = {10: "10 ms", 100: "100 ms", 1000: "1 s", 10_000: "10 s"}


def place(milliseconds):
    return round(LEFT + DECADE * (math.log10(float(milliseconds)) - 1))


def draw(page):
    rows = re.findall(r"^\| ([^|]+) \|([^|]+)\| (\d+) \| (\d+)\u2013(\d+) \|$", page, re.MULTILINE)
    width, bottom = place(max(TICKS)) + 30, ROW * (len(rows) + 1)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 30}"'
        f' width="{width}" font-family="sans-serif" font-size="12">',
        "<title>Time from a fault to the next collective</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for tick, label in TICKS.items():
        lines.append(f'<path d="M{place(tick)} 8V{bottom}" stroke="#ddd"/>')
        lines.append(
            f'<text x="{place(tick)}" y="{bottom + 16}" text-anchor="middle">{label}</text>'
        )
    for index, (name, fault, median, least, most) in enumerate(rows, 1):
        y, colour = ROW * index, COLOURS.get(name, "#5b6b8c")
        label = ": ".join(filter(None, [name, fault.strip()]))
        lines += [
            f'<g fill="{colour}">',
            f'<text x="{LEFT - 10}" y="{y + 4}" text-anchor="end">{label}</text>',
            f'<path d="M{place(least)} {y}H{place(most)}" stroke="{colour}" stroke-width="2"/>',
            f'<circle cx="{place(median)}" cy="{y}" r="5"/></g>',
        ]
    return "\n".join([*lines, "</svg>\n"])
