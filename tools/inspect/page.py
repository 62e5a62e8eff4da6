"""A view as one HTML page. It has no script and loads nothing, and every value in it is escaped."""

from tokenloom.tools.common.html import render
from tokenloom.tools.inspect.view import View

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --faint: #8881; --bar: #3b82c4 }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 20px auto; padding: 0 20px }
h1 { font-size: 20px; margin: 0 0 12px } h2 { font-size: 14px; margin: 0 0 6px }
small, .fields, .places, .name, .padding, .omitted { color: light-dark(#667, #99a) }
small { font-weight: normal }
.panels { display: flex; flex-wrap: wrap; gap: 12px; margin-bottom: 14px }
.panels section { flex: 1 1 260px; border: 1px solid var(--line); border-radius: 6px; padding: 10px 12px }
pre, .part, .fields, .legend { font: 12px/1.7 ui-monospace, monospace; margin: 0 }
pre { line-height: 14px; font-size: 11px; overflow: auto; max-height: 238px }
table { width: 100%; border-spacing: 0; font-size: 12px; font-variant-numeric: tabular-nums }
td { padding: 1px 4px; white-space: nowrap; text-align: right } td.track { width: 100% }
.bar { height: 12px; background: var(--bar); border-radius: 2px }
.legend { margin-bottom: 12px } .legend span { margin-right: 8px }
.batch { margin-bottom: 20px } .row { border-top: 1px solid var(--line); margin-top: 6px; padding-top: 6px }
.places { font-size: 12px } .places span { margin-left: 12px; overflow-wrap: anywhere } .places b { color: CanvasText }
.part { white-space: pre-wrap; overflow-wrap: anywhere } .part span { unicode-bidi: isolate }
.loss { background: #22c55e30; border-bottom: 2px solid #16a34a }
.mark { border: 1px solid var(--line); border-radius: 4px; padding: 0 4px; margin: 0 2px; background: var(--faint);
        white-space: pre }
.document, .context { background: #3b82f630; font-weight: bold } .placeholder, .label, .item { background: #a855f730 }
.slice { border: 0; padding: 0; margin: 0 1px; color: #ea580c; background: none; font-weight: bold }
.part img { vertical-align: bottom; margin: 4px 2px 0; border: 1px solid var(--line); border-radius: 4px }
.warning { background: #f59e0b30; padding: 6px 10px; border-radius: 6px }
"""

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>tokenloom inspect {{ view.name }}</title>
<style>STYLE</style>
{% macro spelt(spans) %}{% for span in spans -%}
{% if span.picture %}<img src="{{ span.picture }}" alt="">{% endif -%}
<span class="{{ span.kind }}{{ '' if span.kind in ('text', 'loss') else ' mark' }}">{{ span.text }}</span>
{%- endfor %}{% endmacro %}
{% macro bar(label, share, figure) -%}
<tr><td>{{ label }}<td class="track"><div class="bar" style="width: {{ (100 * share) | round(1) }}%"></div>
<td>{{ figure }}
{%- endmacro %}
<h1>tokenloom inspect {{ view.name }}</h1>
{% for warning in view.warnings %}<p class="warning">{{ warning }}</p>{% endfor %}
<div class="panels">
<section><h2>Graph <small>last node first, with what each gives</small></h2>
<pre>{% for line in view.tree %}{{ line }}
{% endfor %}</pre></section>
{% if view.charts %}{% set rows = "{:,}".format(view.charts.rows) %}
<section><h2>Lengths <small>tokens per row or piece, in {{ rows }} rows</small></h2><table>
{% set most = view.charts.lengths | map(attribute="count") | max %}
{% for bin in view.charts.lengths %}{{ bar(bin.label, bin.count / most, "{:,}".format(bin.count)) }}{% endfor %}
</table></section>
<section><h2>Mix <small>share of tokens, in {{ rows }} rows</small></h2><table>
{% for name, source in view.charts.mix.items() %}{{ bar(name, source.share, "{:.1%}".format(source.share)) }}
{% if source.weight is not none %}<small>(weight {{ "{:.1%}".format(source.weight) }})</small>{% endif %}{% endfor %}
</table></section>
{% endif %}
</div>
<p class="legend">{{ spelt(view.legend) }}</p>
{% for batch in view.batches %}
<section class="batch"><h2>{{ batch.title }}</h2>
<p class="fields">{{ batch.fields.items() | map("join", ": ") | join(", ") }}</p>
{% for row in batch.rows %}
<div class="row"><div class="places"><b>Row {{ loop.index0 }}</b> ({{ row.title }})
{% for place in row.places %}<span>{{ place }}</span> {% endfor %}</div>
{% for part in row.parts %}<p class="part">
{%- if part.name %}<span class="name">{{ part.name }}: </span>{% endif %}{{ spelt(part.spans) }}</p>
{% endfor %}</div>
{% endfor %}</section>
{% endfor %}
</html>
"""


def page_of(view: View) -> str:
    return render(_PAGE.replace("STYLE", _STYLE), view=view)
