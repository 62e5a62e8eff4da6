"""The headline chart, as an SVG that needs nothing outside itself."""

from html import escape
from typing import Any

from tokenloom.tools.benchmarks.measure import BATCH_SIZE, SEQ_LEN, per_cpu_second
from tokenloom.tools.benchmarks.report import millions
from tokenloom.tools.benchmarks.results import medians

_PANELS = {
    "From raw .jsonl.zst": {
        "raw": "tokenloom",
        "worker": "the same in its worker",
        "floor": "floor: a bare loop",
        "zephon_fast": "Zephon with gigatoken",
        "zephon": "Zephon",
        "datasets": "datasets streaming",
    },
    "From ready tokens": {"ready": "tokenloom", "litdata": "litdata", "grain": "grain", "mosaic": "mosaicml-streaming"},
}
_WIDTH, _LEFT, _LONGEST, _LINE = 680, 170, 440, 26


def chart(results: dict[str, Any]) -> str:
    """A bar for each job that ran. Each panel has its own linear scale, from zero."""
    shapes, y = [_text(16, 28, "Million tokens per CPU-second", 'font-size="16" font-weight="bold"')], 32
    for title, labels in _PANELS.items():
        rates = {name: per_cpu_second(medians(results["jobs"][name])) for name in labels if name in results["jobs"]}
        if rates:
            y += _LINE + 6
            shapes.append(_text(16, y, title, 'font-weight="bold"'))
        for name, rate in sorted(rates.items(), key=lambda entry: -entry[1]):
            y, length = y + _LINE, _LONGEST * rate / max(rates.values())
            colour = "#0969da" if labels[name] == "tokenloom" else "#afb8c1"
            shapes += [
                _text(_LEFT - 10, y, labels[name], 'text-anchor="end"'),
                f'<rect x="{_LEFT}" y="{y - 14}" width="{length:.1f}" height="19" rx="2" fill="{colour}"/>',
                _text(_LEFT + round(length) + 8, y, millions(rate)),
            ]
    setting = f"{results['tokenizer']}, {BATCH_SIZE} × {SEQ_LEN}, one pass, {results['machine']['cpu']}"
    note = f"{setting}. Each panel has its own scale."
    shapes.append(_text(16, y + 32, note, 'font-size="11" fill="#59636e"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 46}" viewBox="0 0 {_WIDTH} {y + 46}" '
        'role="img" font-family="sans-serif" font-size="13" fill="#1f2328">\n'
        "<title>Tokens per CPU-second of tokenloom and its peers</title>\n"
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _text(x: int, y: int, content: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(content)}</text>'
