"""A plan's figures as text, and as one HTML page, which has no script, loads nothing, and escapes every value."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tokenloom.tools.common.html import render

SOURCE_COLUMNS = ("source", "tokens", "share", "drawn", "epochs", "lanes", "files")
_WIDTH, _HEIGHT = 800, 220
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>tokenloom plan</title>
<style>
:root { color-scheme: light dark }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 920px; margin: 20px auto; padding: 0 20px }
h1 { font-size: 20px } h2 { font-size: 14px; margin: 18px 0 0 }
.tables { display: flex; flex-wrap: wrap; gap: 20px 50px; align-items: start }
td, th { padding: 1px 8px; text-align: right; font-variant-numeric: tabular-nums }
tr > :first-child { text-align: left }
text { fill: CanvasText; font-size: 11px } line { stroke: #8885 } polyline { fill: none; stroke-width: 2 }
.warning { background: #f59e0b30; padding: 6px 10px; border-radius: 6px }
</style>
<h1>The plan of a run</h1>
<div class="tables"><table><tr>{% for column in columns %}<th>{{ column }}</th>{% endfor %}</tr>
{% for source in sources %}<tr><td><span style="color: {{ source.colour }}">■</span> {{ source.figures[0] }}</td>
{% for cell in source.figures[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table>
<table>{% for what, figure in run %}<tr><td>{{ what }}</td><td>{{ figure }}</td></tr>{% endfor %}</table></div>
{% for warning in warnings %}<p class="warning">{{ warning }}</p>
{% endfor %}
{% for title, levels in charts %}<h2>{{ title }}</h2>
<svg viewBox="-50 -12 {{ width + 80 }} {{ height + 36 }}" role="img" aria-label="{{ title }}">
{% set is_mix = loop.first %}{% for source in sources %}{% if is_mix -%}
<polygon points="{{ source.band }}" fill="{{ source.colour }}"><title>{{ source.figures[0] }}</title></polygon>
{% else -%}
<polyline points="{{ source.line }}" stroke="{{ source.colour }}"><title>{{ source.figures[0] }}</title></polyline>
{% endif %}{% endfor %}
{% for level in levels %}{% set y = height * (1 - loop.index0 / (levels | length - 1)) -%}
<line x2="{{ width }}" y1="{{ y }}" y2="{{ y }}"/><text x="-6" y="{{ y + 4 }}" text-anchor="end">{{ level }}</text>
{% endfor %}{% for tick in ticks -%}
<text x="{{ width * loop.index0 / (ticks | length - 1) }}" y="{{ height + 18 }}" text-anchor="middle">{{ tick }}</text>
{% endfor %}</svg>
{% endfor %}</html>
"""


def short(amount: float) -> str:
    """As in 1.8T."""
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if amount >= size * 0.9995:
            return f"{amount / size:.3g}{letter}" if amount < size * 999.5 else f"{amount / size:,.0f}{letter}"
    return f"{amount:.3g}"


def source_figures(plan: Mapping[str, Any]) -> list[tuple[str, ...]]:
    return [
        (
            name,
            f"{'' if one['exact'] else 'about '}{short(one['tokens'])}",
            f"{one['share']:.1%}",
            short(one["run_tokens"]),
            f"{one['epochs']:,.2f}" + (f" of {one['max_epochs']:g}" if one["max_epochs"] else ""),
            f"{one['lanes']:,}",
            f"{one['files']:,}" + (f" ({one['added_files']:,} added)" if one["added_files"] else ""),
        )
        for name, one in plan["sources"].items()
    ]


def run_figures(plan: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [
        ("tokens", short(plan["tokens"])),
        ("steps, if all were of these sizes" if plan.get("steps_made") else "steps", f"{plan['steps']:,}"),
        *[("optimizer steps", f"{plan['optimizer_steps']:,}")] * (plan["optimizer_steps"] != plan["steps"]),
        *((name.replace("_", " "), f"{plan[name]:,}") for name in ("steps_made", "steps_left") if plan.get(name)),
        *map(_size_figures, plan["batch_sizes"]),
        *((f"validation of {name}", _validation_figure(one)) for name, one in plan["validation"].items()),
        ("ranks", f"{plan['world_size']:,}"),
        ("lanes", f"{plan['lanes']:,}"),
        ("good lanes for these ranks", f"{plan['good_lanes']:,}"),
        ("buffers on each rank", f"{plan['memory_bytes'] / 2**20:,.0f} MiB"),
        ("tokenized for each token used", f"{plan['repeated_work']:.2f}"),
    ]


def _size_figures(stretch: Mapping[str, int]) -> tuple[str, str]:
    batches = f"{stretch['accumulate']:,} x " * (stretch["accumulate"] > 1)
    since = f" from {short(stretch['from_tokens'])} tokens" * (stretch["from_tokens"] > 0)
    return f"rows in a step{since}", f"{batches}{stretch['global_batch']:,}"


def _validation_figure(one: Mapping[str, Any]) -> str:
    what = f"split {one['split']!r}" if one["split"] else f"holdout {one['holdout']:g}"
    return f"{'' if one['exact'] else 'about '}{short(one['tokens'])} tokens ({what})"


def page_of(plan: Mapping[str, Any]) -> str:
    timeline, quarters = plan["timeline"], np.linspace(0, 1, 5)
    end, most = timeline["tokens"][-1], max(1, *(one["epochs"] for one in plan["sources"].values()))
    edges = np.array(timeline["tokens"]) / end
    steps, below, sources = np.repeat(edges, 2)[1:-1], np.zeros(2 * len(edges) - 2), []
    for number, (name, figures) in enumerate(zip(plan["sources"], source_figures(plan), strict=True)):
        above = below + np.repeat(timeline["shares"][name], 2)
        band = _points([*steps, *steps[::-1]], [*above, *below[::-1]])
        line = _points(edges, np.array(timeline["epochs"][name]) / most)
        colour = f"hsl({(210 + 137.5 * number) % 360:.0f} 55% 55%)"
        sources.append({"figures": figures, "colour": colour, "band": band, "line": line})
        below = above
    charts = [
        ("The mix, over the run's tokens", [f"{part:.0%}" for part in quarters]),
        ("Each source's epochs", [short(part * most) for part in quarters]),
    ]
    tables = {"columns": SOURCE_COLUMNS, "sources": sources, "run": run_figures(plan), "warnings": plan["warnings"]}
    ticks = [short(part * end) for part in quarters]
    return render(_PAGE, **tables, charts=charts, ticks=ticks, width=_WIDTH, height=_HEIGHT)


def _points(across: Iterable[float], up: Iterable[float]) -> str:
    return " ".join(f"{x * _WIDTH:.1f},{(1 - y) * _HEIGHT:.1f}" for x, y in zip(across, up, strict=True))
