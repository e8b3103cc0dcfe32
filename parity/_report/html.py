"""Reports as one HTML page with no script and no outside resource. All text is escaped here."""

import math
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from parity._report.findings import Measurement
from twinspec.files import replace_atomically

_STYLE = """
:root { color-scheme: light dark; --ok: #1f8a54; --bad: #d23f31; --rule: #8884; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; } h3 { font-size: 1rem; margin: 1.4rem 0 .3rem; }
details { border-top: 1px solid var(--rule); padding: .5rem 0; }
details[open] { padding-bottom: 1.5rem; }
summary { cursor: pointer; font-weight: 600; overflow-wrap: anywhere; }
.verdict { color: #fff; background: var(--bad); border-radius: 4px; padding: 0 .5em; margin-right: .5em; }
.verdict.agree { background: var(--ok); }
.hint { border-left: 4px solid #d99a00; background: #d99a0018; padding: .5rem .8rem; }
.quiet { opacity: .7; font-weight: 400; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: .15rem .8rem .15rem 0; overflow-wrap: anywhere; }
th { border-bottom: 1px solid var(--rule); white-space: nowrap; }
td.number { white-space: nowrap; font-variant-numeric: tabular-nums; }
tr.first td { font-weight: 700; }
.track { position: relative; height: .8rem; min-width: 8rem; background: #8881; }
.track div { position: absolute; height: 100%; background: var(--ok); }
.track div.bad { background: var(--bad); }
.track div.limit { width: 2px; background: currentColor; top: -.2rem; height: 1.2rem; }
svg { width: 100%; font-size: 12px; } svg text { fill: currentColor; }
"""
_MOST_FINDINGS = 12


def save_page(path: Path, reports: Sequence[Any]) -> None:
    agreeing = sum(report.ok for report in reports)
    headline = f"{agreeing} of {len(reports)} checks agree" if len(reports) > 1 else "Parity report"
    failures_first = sorted(reports, key=lambda report: report.ok)
    body = "".join(
        _section(report, len(reports) == 1 or not report.ok) for report in failures_first
    )
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{headline}</title><style>{_STYLE}</style><h1>{headline}</h1>{body}</html>\n"
    )
    with replace_atomically(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")


def _section(report: Any, unfolded: bool) -> str:
    parts = [
        f'<summary><span class="verdict {report.verdict}">{report.verdict}</span>{escape(report.title)} '
        f'<span class="quiet">judged at {escape(report.judged_at)}</span></summary>'
    ]
    if report.first_divergence is not None:
        parts.append(
            f"<p>First divergence: <b>{escape(report.first_divergence or 'the top module')}</b></p>"
        )
    if report.first_step is not None:
        parts.append(f"<p>First step that differs: <b>{report.first_step}</b></p>")
    parts += [f'<p class="hint">{_with_code(hint)}</p>' for hint in report.hints]
    parts += [f"<p>{escape(note)}</p>" for note in report.notes]
    if report.findings:
        items = [f"<li>{escape(str(finding))}</li>" for finding in report.findings]
        parts.append(f"<h3>Findings</h3><ul>{''.join(items[:_MOST_FINDINGS])}</ul>")
        if rest := items[_MOST_FINDINGS:]:
            parts.append(
                f"<details><summary>{len(rest)} more</summary><ul>{''.join(rest)}</ul></details>"
            )
    if report.layers:
        parts.append("<h3>Error by layer</h3>" + _table(report.layers, report.first_divergence))
    if report.steps:
        parts.append("<h3>Error by step</h3>" + _curve(report.steps))
    if report.measurements:
        parts.append("<h3>Error by tensor</h3>" + _table(report.measurements, None))
    return f"<details{' open' if unfolded else ''}>{''.join(parts)}</details>\n"


def _with_code(text: str) -> str:
    pieces = escape(text).split("`")
    return "".join(
        f"<code>{piece}</code>" if index % 2 else piece for index, piece in enumerate(pieces)
    )


class _LogScale:
    """Whole decades that span the errors and tolerances, but for any more than 20 below the top."""

    def __init__(self, measurements: Sequence[Measurement]) -> None:
        values = [value for m in measurements for value in (m.error, m.tolerance)]
        decades = [math.log10(value) for value in values if 0 < value < math.inf] or [0]
        self.high = math.floor(max(decades)) + 1
        self.low = max(math.floor(min(decades)) - 1, self.high - 20)

    def share(self, value: float) -> float:
        decade = math.log10(value) if value > 0 else -math.inf
        return min(max((decade - self.low) / (self.high - self.low), 0), 1)


def _table(measurements: Sequence[Measurement], highlighted: str | None) -> str:
    scale = _LogScale(measurements)
    rows = [
        f"<tr{' class=first' if m.where == highlighted else ''}>"
        f"<td>{escape(m.where)}</td><td class=number>{m.kind}</td>"
        f"<td class=number>{m.error:.1e}</td><td class=number>{m.tolerance:.1e}</td>"
        f'<td style="width:35%"><div class="track">'
        f'<div class="{"bad" if m.excess > 1 else "ok"}" style="width:{scale.share(m.error):.1%}"></div>'
        f'<div class="limit" style="left:{scale.share(m.tolerance):.1%}"></div></div></td></tr>'
        for m in measurements
    ]
    legend = f"1e{scale.low} to 1e{scale.high}; the mark is the tolerance"
    header = f"<tr><th>where<th>what<th>error<th>tolerance<th class=quiet>{legend}</tr>"
    return f'<div style="overflow-x:auto"><table>{header}{"".join(rows)}</table></div>'


def _curve(steps: Sequence[Measurement]) -> str:
    scale = _LogScale(steps)
    left = 50
    width = 780
    top = 10
    height = 220

    def x(step: int) -> float:
        return left + width * step / max(len(steps) - 1, 1)

    def y(value: float) -> float:
        return top + height * (1 - scale.share(value))

    def line(values: list[float], label: str, style: str) -> str:
        points = " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in enumerate(values))
        return (
            f'<polyline points="{points}" fill="none" stroke-width="2" style="{style}"/>'
            f'<text x="{left + width + 8}" y="{y(values[-1]) + 4:.1f}">{label}</text>'
        )

    colour = "var(--bad)" if any(step.excess > 1 for step in steps) else "var(--ok)"
    parts = [
        f'<line x1="{left}" x2="{left + width}" y1="{y(10.0**d):.1f}" y2="{y(10.0**d):.1f}" '
        'style="stroke:var(--rule)"/>'
        f'<text x="{left - 6}" y="{y(10.0**d) + 4:.1f}" text-anchor="end">1e{d}</text>'
        for d in range(scale.low, min(scale.high, 308) + 1, math.ceil((scale.high - scale.low) / 6))
    ]
    parts += [
        f'<text x="{x(step):.1f}" y="{top + height + 18}" text-anchor="middle">step {step + 1}</text>'
        for step in sorted({round(share * (len(steps) - 1) / 4) for share in range(5)})
    ]
    parts.append(
        line([step.tolerance for step in steps], "tolerance", "stroke:gray;stroke-dasharray:5")
    )
    parts.append(line([step.error for step in steps], "error", f"stroke:{colour}"))
    return (
        f'<svg viewBox="0 0 910 260" role="img" aria-label="Error by step">{"".join(parts)}</svg>'
    )
