"""The three plots, each as SVG that stretches to its box, with its labels in HTML beside it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from math import floor, log10

from markupsafe import Markup

from relay.status.page.html import join, tag
from relay.status.page.view import View
from relay.text import span

_WIDTH, _HEIGHT = 600, 100
_NOW_S = 10


def plots(view: View) -> Markup:
    total, counters, now = view.snapshot.total, view.snapshot.counters, view.history.last(_NOW_S)
    window_s, points = view.history.intervals()
    plot = partial(_plot, window_s, [point.end_s for point in points])

    rate = _short(now.published_per_s if now else 0)
    notes = [_legend("main", f"{counters.events['published']:,} published")]
    # Failed tries are counted only for all the databases together.
    if not view.commands.among:
        notes.append(_legend("failed", f"{counters.failures.total():,} failed"))
    lines: dict[str, list[float | None]] = {
        "failed": [point.failures_per_s or None for point in points],
        "main": [point.published_per_s for point in points],
    }
    cards = [_card("Rate", rate, "published a second", notes, plot("Rate", lines, _short, 2))]

    age_s = total.oldest_pending_age_s
    notes = [tag("span", f"oldest due {span(age_s)} ago" if age_s else "none is due")]
    if total.delayed:
        notes.append(tag("span", f"{total.delayed:,} delayed"))
    drawing = plot("Backlog", {"main": [point.most_pending for point in points]}, _short, 10)
    cards.append(_card("Backlog", f"{total.pending:,}", "pending", notes, drawing))

    median, unit, tail = "", "nothing sent just now", "99th percentile"
    if now and now.median_s and now.p99_s:
        median, unit = _duration(now.median_s), "from due to ack"
        tail = f"99% within {_duration(now.p99_s)}"
    notes = [_legend("main", "median"), _legend("tail", tail)]
    lines = {"tail": [p.p99_s for p in points], "main": [p.median_s for p in points]}
    cards.append(_card("Latency", median, unit, notes, plot("Latency", lines, _duration, 0.002)))
    return tag("section.plots", *cards, id="plots")


def _card(title: str, value: str, unit: str, notes: list[Markup], drawing: Markup) -> Markup:
    figure = tag("p.figure", tag("b", value), " ", unit)
    parts = tag("h2", title), figure, tag("p.notes", *notes), drawing
    return tag("article", *parts, id=title.lower())


def _legend(line: str, text: str) -> Markup:
    return tag(f"span.legend.{line}", text)


def _short(value: float) -> str:
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{unit}"
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def _duration(seconds: float) -> str:
    if seconds >= 120:
        return span(seconds)
    return f"{_short(seconds * 1000)} ms" if seconds < 0.9995 else f"{_short(seconds)} s"


def _plot(
    window_s: int,
    times_s: Sequence[float],
    title: str,
    lines: Mapping[str, Sequence[float | None]],
    label: Callable[[float], str],
    least_top: float,
) -> Markup:
    """`lines` has the values of each line by its class, back to front. None is a gap."""
    top = _round_up(max([least_top, *(value or 0 for line in lines.values() for value in line)]))
    xs = [round(_WIDTH * (1 + (time_s - times_s[-1]) / window_s), 1) for time_s in times_s]
    rules = "".join(f"M0 {y}H{_WIDTH}" for y in (0, _HEIGHT // 2, _HEIGHT))
    drawing = tag(
        "svg",
        tag("path.rule", d=rules),
        *(_line(name, xs, values, top) for name, values in lines.items()),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"{title} over the last {window_s // 60} min",
    )
    return tag(
        "div.plot",
        tag("div.y", *(tag("span", text) for text in (label(top), label(top / 2), "0"))),
        drawing,
        tag("div.x", tag("span", f"{window_s // 60} min ago"), tag("span", "now")),
    )


def _line(name: str, xs: list[float], values: Sequence[float | None], top: float) -> Markup:
    stroke = area = ""
    for is_gap, group in groupby(zip(xs, values, strict=True), lambda point: point[1] is None):
        if not is_gap:
            run = [(x, round(_HEIGHT * (1 - (value or 0) / top), 1)) for x, value in group]
            points = "L".join(f"{x} {y}" for x, y in run)
            # With its round cap, the stroke of no length shows a point that stands alone.
            stroke += f"M{points}h0"
            area += f"M{run[0][0]} {_HEIGHT}L{points}V{_HEIGHT}Z"
    return join(tag(f"path.area.{name}", d=area), tag(f"path.line.{name}", d=stroke))


def _round_up(value: float) -> float:
    """To a number whose half is a round one too."""
    unit = 10.0 ** floor(log10(value))
    return next(step * unit for step in (1, 2, 4, 6, 8, 10) if step * unit >= value * 0.9999)
