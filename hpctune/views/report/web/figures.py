"""The page's two interactive figures, as Plotly specifications."""

import html
import math
from collections import defaultdict
from typing import Any

import numpy as np

from hpctune.analysis.job import JobSummary
from hpctune.analysis.job.call_tree import Call, build_tree
from hpctune.analysis.job.nodes import outliers
from hpctune.model.text import plain
from hpctune.phases.table import Phase
from hpctune.store.run_folder.reader import Run
from hpctune.store.run_folder.series import Floats, PowerSeries, read_overview
from hpctune.views import units
from hpctune.views.phases.terminal import label_colours
from hpctune.views.report.power_history import MAX_POINTS, PowerHistory

PACE_SAMPLES = 11  # that show how often power is logged
MAX_OUTLIER_LINES = 3
MAX_PHASES = 10_000
MIN_FLAME_SHARE = 0.0005
MAX_FLAME_DEPTH = 100
FLAME_ROW_PIXELS = 26
CLOCK_COLOURS = {"core": "#0b5394", "uncore": "#b45f06", "gpu": "#38761d"}

Figure = dict[str, Any]
_LAYOUT = {"font": {"family": "system-ui, sans-serif"}, "paper_bgcolor": "#fff", "plot_bgcolor": "#fff"}


def _label(text: str, length: int = 200) -> str:
    """Plotly reads tags and links in any text that it draws."""
    text = plain(text)
    short = text if len(text) <= length else text[: length - 1] + "…"
    return html.escape(short, quote=False)


def timeline(run: Run, job: JobSummary, history: PowerHistory) -> Figure:
    """The typical node's power, any outliers' power, its clocks and its phases, over one axis of time."""
    name = history.node.summary.node
    power = read_overview(run.files_of(name), run.started_unix_s, job.runtime_s)
    total = _line(f"{name}, total", power.total, history.step_s)
    lines = [total | {"line": {"color": "#1b2733", "width": 1.5, "shape": "hv"}}]
    if len(power.domains) > 1:
        for domain, series in power.domains.items():
            lines.append(_line(domain, series, history.step_s) | {"visible": "legendonly"})
    for outlier in list(outliers(job.nodes.values()))[:MAX_OUTLIER_LINES]:
        series = read_overview(run.files_of(outlier), run.started_unix_s, job.runtime_s).total
        lines.append(_line(f"{outlier}, outlier", series, history.step_s))
    if job.power_cap:
        lines.append(_cap_line(job.power_cap.watts, job.nodes[name].offset_w, job.runtime_s))
    clocks = [_clock_line(axis, history.clock_s, mhz) for axis, mhz in history.clocks_mhz.items()]
    by_label: dict[str, list[Phase]] = defaultdict(list)
    for phase in sorted(history.node.phases, key=lambda phase: -phase.duration_s)[:MAX_PHASES]:
        by_label[phase.label].append(phase)
    origin_s = float(power.total.time_s[0] - power.total.interval_s[0])
    colours = label_colours(history.job_phases)
    bands = [
        _band(label, phases, origin_s, colours[label], job.simulated) for label, phases in by_label.items()
    ]
    return {
        "data": lines + clocks + bands,
        "layout": _LAYOUT
        | {
            "height": 620 if clocks else 460,
            "margin": {"t": 30, "r": 10, "b": 50, "l": 60},
            "barmode": "overlay",
            "legend": {"orientation": "h", "y": -0.14},
            "xaxis": {"title": {"text": "seconds"}, "anchor": "y2", "zeroline": False},
            "yaxis": {
                "title": {"text": units.marked("watts", job.simulated)},
                "domain": [0.42 if clocks else 0.12, 1],
                "rangemode": "tozero",
            },
            "yaxis2": {"domain": [0, 0.08], "visible": False, "fixedrange": True},
            "yaxis3": {
                "title": {"text": "clock limit, GHz"},
                "domain": [0.12, 0.37],
                "visible": bool(clocks),
            },
        },
    }


def _line(name: str, series: PowerSeries, least_step_s: float) -> Figure:
    starts_s, watts = series.time_s - series.interval_s, series.watts
    # Rows that were lost must break the line, and not be bridged.
    gaps = np.flatnonzero(starts_s[1:] - series.time_s[:-1] > series.interval_s[1:] / 2) + 1
    edges_s = np.append(np.insert(starts_s, gaps, series.time_s[gaps - 1]), series.time_s[-1:])
    watts = np.insert(watts, gaps, np.nan)
    # Power is logged less often later in a run. Drawn as logged, it would seem to calm down.
    early_s = np.median(series.interval_s[:PACE_SAMPLES])
    step_s = max(least_step_s, np.median(series.interval_s[-PACE_SAMPLES:]))
    if len(watts) > MAX_POINTS or step_s > 2 * early_s:
        points = min(MAX_POINTS, max(1, round((edges_s[-1] - edges_s[0]) / step_s)))
        edges_s = np.linspace(edges_s[0], edges_s[-1], points + 1)
        energy_j, read_s = series.integrate(edges_s)
        watts = energy_j / np.where(read_s > 0, read_s, np.nan)
    return {
        "type": "scatter",
        "mode": "lines",
        "name": _label(name, 60),
        "x": edges_s.round(3).tolist(),
        "y": [None if math.isnan(w) else w for w in np.append(watts, watts[-1:]).round(2).tolist()],
        "line": {"width": 1, "shape": "hv"},
        "hovertemplate": "%{y:.1f} W at %{x:.1f} s",
    }


def _cap_line(cap_w: float, offset_w: float, end_s: float) -> Figure:
    """The plot shows metered power, so the part of the cap that no meter sees is taken off."""
    name = f"cap, less {offset_w:.0f} W unmetered" if offset_w else "cap"
    line = {"color": "#c0392b", "dash": "dash", "width": 1.5}
    return {"mode": "lines", "name": name, "x": [0, end_s], "y": [cap_w - offset_w] * 2, "line": line}


def _clock_line(axis: str, time_s: Floats, mhz: Floats) -> Figure:
    corners = np.append(np.flatnonzero(np.diff(mhz, prepend=0)), len(mhz) - 1)
    return {
        "mode": "lines",
        "name": _label(f"{axis} clock", 60),
        "yaxis": "y3",
        "x": time_s[corners].round(3).tolist(),
        "y": (mhz[corners] / 1000).tolist(),
        "line": {"width": 1.5, "shape": "hv", "color": CLOCK_COLOURS.get(axis)},
        "hovertemplate": "%{y:.2f} GHz from %{x:.1f} s",
    }


def _band(label: str, phases: list[Phase], origin_s: float, colour: str, simulated: bool) -> Figure:
    def describe(phase: Phase) -> str:
        figures = (
            f"{units.duration(phase.duration_s)}, {units.watts(phase.mean_w)}, {units.joules(phase.energy_j)}"
        )
        return f"{_label(label)}<br>{units.marked(figures, simulated)}"

    return {
        "type": "bar",
        "orientation": "h",
        "yaxis": "y2",
        "name": _label(label, 60),
        "base": [round(origin_s + phase.start_s, 3) for phase in phases],
        "x": [round(phase.duration_s, 3) for phase in phases],
        "y": [0] * len(phases),
        "marker": {"color": colour},
        "hovertext": list(map(describe, phases)),
        "hoverinfo": "text",
    }


def flame_graph(job: JobSummary) -> Figure | None:
    """Widths are energy where it was metered, and time where it was not."""
    root = build_tree(job)

    def weight(call: Call) -> float:
        return call.energy_j if root.energy_j else call.time_s

    if not weight(root):
        return None
    rows: list[tuple[Call, str, int]] = [(root, "", 1)]  # each call, its caller's id, and its depth
    own = []
    for position, (call, _, depth) in enumerate(rows):  # The list grows, so the walk is breadth first.
        wide = [c for c in call.callees.values() if weight(c) >= MIN_FLAME_SHARE * weight(root)]
        shown = wide if depth < MAX_FLAME_DEPTH else []
        rows += [(callee, str(position), depth + 1) for callee in shown]
        own.append(max(0.0, weight(call) - sum(map(weight, shown))))

    def describe(call: Call) -> str:
        time_s = (job.runtime_s - job.suspended_s) * call.time_s / (root.time_s or 1.0)  # of the average rank
        figures = f"{units.duration(time_s)}, {units.share(weight(call), weight(root))}"
        figures = f"{units.joules(call.energy_j)}, {figures}" if root.energy_j else figures
        region = (
            f"<br>region, at {_label(units.clocks(call.region.chosen))}"
            if call.region and call.region.votes
            else ""
        )
        return f"{_label(call.name)}<br>{units.marked(figures, job.simulated)}{region}"

    icicle = {
        "type": "icicle",
        "ids": [str(position) for position in range(len(rows))],
        "parents": [caller for _, caller, _ in rows],
        "labels": [_label(call.name, 60) for call, _, _ in rows],
        "values": own,
        "hovertext": [describe(call) for call, _, _ in rows],
        "hoverinfo": "text",
        "marker": {"colors": [_flame_colour(call) for call, _, _ in rows]},
        "leaf": {"opacity": 1},
        "textposition": "middle left",
        "tiling": {"orientation": "v", "flip": "y"},
        "pathbar": {"side": "bottom"},
    }
    layout = {
        "height": 60 + FLAME_ROW_PIXELS * max(4, rows[-1][2]),
        "margin": {"t": 24, "r": 0, "b": 36, "l": 0},
        "uniformtext": {"minsize": 11, "mode": "hide"},
    }
    return {"data": [icicle], "layout": _LAYOUT | layout}


def _flame_colour(call: Call) -> str:
    return "#f2a444" if call.region else "#d5d9dd" if call.name.startswith("[") else "#fbe0b3"
