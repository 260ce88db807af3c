"""The parts of the page, top to bottom."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from relay.clock import now_ms
from relay.executions.model import State
from relay.monitor.page.facts import Facts
from relay.monitor.page.html import Markup, join, tag
from relay.monitor.page.plot import plot
from relay.monitor.page.verdict import Verdict
from relay.monitor.stuck import MOST_ROWS, Stuck
from relay.outbox.report import RowReport
from relay.text import counted, span
from relay.version import __version__

_NOW_S = 10
_LONGEST_NAME = 120
_MOST_LANES = 50


def body(facts: Facts, verdicts: list[Verdict]) -> Markup:
    parts = [_plots, _stuck_rows, _held_rows, _channels, _lanes] if facts.health.active else []
    shown_at = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC"
    footer = tag("footer", f"relay {__version__} · as of {shown_at} · ", _link("metrics"))
    return join(_header(facts), _banner(verdicts), *(part(facts) for part in parts), footer)


def _link(route: str) -> Markup:
    return tag("a", route, href=route)


def _header(facts: Facts) -> Markup:
    broker = facts.health.connected_to or facts.servers[0]
    return tag("header", tag("b", "relay"), tag("span", facts.store.db, " → ", broker))


def _banner(verdicts: list[Verdict]) -> Markup:
    first, *others = verdicts
    notes = [tag("li", tag("b", v.headline, ". "), v.detail, _command(v.command)) for v in others]
    return tag(
        f"section.verdict.{first.tone}",
        tag("h1", first.headline),
        tag("p", first.detail, _command(first.command)),
        tag("ul", *notes) if notes else None,
        id="verdict",
    )


def _plots(facts: Facts) -> Markup:
    database, now = facts.database, facts.history.last(_NOW_S)
    window_s, points = facts.history.intervals()
    times_s = [point.end_s for point in points]
    rates: dict[str, list[float | None]] = {
        "failed": [point.failures_per_s or None for point in points],
        "main": [point.published_per_s for point in points],
    }
    backlog = {"main": [point.most_pending for point in points]}
    latencies = {"tail": [p.p99_s for p in points], "main": [p.median_s for p in points]}
    median_s, p99_s = (now.median_s, now.p99_s) if now else (None, None)
    age_s = database.total.oldest_pending_age_s
    delayed = database.total.delayed
    return tag(
        "section.plots",
        _card(
            "Rate",
            _short(now.published_per_s if now else 0),
            "published a second",
            [
                _legend("main", f"{facts.counters.events['published']:,} published"),
                _legend("failed", f"{facts.counters.failures.total():,} failed"),
            ],
            plot("Rate", window_s, times_s, rates, _short, least_top=2),
        ),
        _card(
            "Backlog",
            f"{database.total.pending:,}",
            "pending",
            [
                tag("span", f"oldest due {span(age_s)} ago" if age_s else "none is due"),
                tag("span", f"{delayed:,} delayed") if delayed else None,
            ],
            plot("Backlog", window_s, times_s, backlog, _short, least_top=10),
        ),
        _card(
            "Latency",
            "" if median_s is None else _duration(median_s),
            "nothing sent just now" if median_s is None else "from due to ack",
            [
                _legend("main", "median"),
                _legend("tail", f"99% within {_duration(p99_s)}" if p99_s else "99th percentile"),
            ],
            plot("Latency", window_s, times_s, latencies, _duration, least_top=0.002),
        ),
    )


def _card(title: str, value: str, unit: str, notes: list[Markup | None], drawing: Markup) -> Markup:
    figure = tag("p.figure", tag("b", value), " ", unit)
    return tag(
        "article", tag("h2", title), figure, tag("p.notes", *notes), drawing, id=title.lower()
    )


def _legend(line: str, text: str) -> Markup:
    return tag(f"span.legend.{line}", text)


def _stuck_rows(facts: Facts) -> Markup | None:
    if not facts.database.stuck:
        return None
    rows = [
        [
            tag("td", _state(stuck.row), " ", _row_name(facts, stuck.row)),
            _message(stuck.row),
            tag("td", stuck.row["last_error"], _tries(stuck.row)),
            _repairs(facts, stuck.row),
        ]
        for stuck in facts.database.stuck
    ]
    statuses = [stuck.row["status"] for stuck in facts.database.stuck]
    note = None
    if facts.database.total.dead > statuses.count("dead") or statuses.count("pending") >= MOST_ROWS:
        command = facts.command("list", "--status", "dead", "--status", "pending")
        note = join("These are the oldest. For the others:", _command(command))
    return _table(
        "stuck", "Dead and failing rows", ["Row", "Subject", "Cause", "Repair"], rows, note
    )


def _held_rows(facts: Facts) -> Markup | None:
    rows = [
        [
            tag("td", tag("span.pill.quiet", "held"), " ", _row_name(facts, first), _more(s)),
            _message(first),
            tag("td", _why_held(s.row, first), _waited(first)),
            _repairs(facts, s.row),
        ]
        for s in facts.database.stuck
        if (first := s.first_held)
    ]
    return _table("held", "Held rows", ["Row", "Subject", "Cause", "Repair"], rows)


def _state(row: RowReport) -> Markup:
    dead = row["status"] == "dead"
    return tag("span.pill.bad", "dead") if dead else tag("span.pill.warn", "failing")


def _row_name(facts: Facts, row: RowReport) -> Markup:
    return join(row["id"], tag("small", row["source"]) if len(facts.database.sources) > 1 else None)


def _more(stuck: Stuck) -> Markup | None:
    return tag("small", f"and {stuck.held - 1:,} more") if stuck.held > 1 else None


def _message(row: RowReport) -> Markup:
    key = tag("small", "key ", _cut(row["key"])) if row["key"] else None
    return tag("td", _cut(row["subject"] or "(none)"), key)


def _tries(row: RowReport) -> Markup:
    words = [counted(row["attempts"], "attempt")] if isinstance(row["attempts"], int) else []
    if isinstance(row["failed_at_ms"], int):
        words.append(f"last failed {_ago(row['failed_at_ms'])} ago")
    return tag("small", ", ".join(words))


def _why_held(blocker: RowReport, row: RowReport) -> str:
    state = "dead" if blocker["status"] == "dead" else "failing"
    shared = "key" if row["key"] and row["key"] == blocker["key"] else "subject"
    return f"behind {state} row {blocker['id']}, which has the same {shared}"


def _waited(row: RowReport) -> Markup | None:
    created = row["created_at_ms"]
    return tag("small", f"created {_ago(created)} ago") if isinstance(created, int) else None


def _repairs(facts: Facts, row: RowReport) -> Markup:
    if row["status"] == "pending" and facts.health.connected_to is None:
        return tag("td", "Bring the broker back first.")
    source = ["--source", row["source"]] if len(facts.database.sources) > 1 else []
    commands = [facts.command(verb, *source, "--id", row["id"]) for verb in ("retry", "discard")]
    return tag("td", *map(_command, commands))


def _channels(facts: Facts) -> Markup | None:
    rows = []
    for channel in facts.database.channels:
        commands = [
            facts.command("delivery list", "--channel", channel.name, "--status", "error"),
            facts.command("delivery redo", "--channel", channel.name),
        ]
        rows.append(
            [
                tag("td", channel.name),
                tag("td", channel.stream),
                _count(channel.lag),
                _count(channel.unacknowledged),
                _count(channel.errors, alarming=True),
                tag("td", channel.problem, *map(_command, commands if channel.errors else [])),
            ]
        )
    heads = ["Channel", "Stream", "#Lag", "#Unacknowledged", "#Errors", ""]
    return _table("channels", "Channels", heads, rows)


def _lanes(facts: Facts) -> Markup | None:
    def unfinished(lane: str) -> int:
        return sum(
            count for state, count in facts.database.lanes[lane].items() if not state.is_terminal
        )

    used = sorted(lane for lane, counts in facts.database.lanes.items() if any(counts.values()))
    shown = sorted(sorted(used, key=unfinished, reverse=True)[:_MOST_LANES])
    rows = [
        [
            tag("td", lane),
            *(_count(facts.database.lanes[lane][s], alarming=s is State.FAILED) for s in State),
        ]
        for lane in shown
    ]
    note = f"These are the busiest of {len(used):,} lanes." if shown != used else None
    heads = ["Lane", *(f"#{state.capitalize()}" for state in State)]
    return _table("executions", "Executions", heads, rows, note)


def _table(
    id_: str, title: str, heads: Iterable[str], rows: Sequence[list[Markup]], note: object = None
) -> Markup | None:
    """Nothing where there are no rows. A head that starts with # is over numbers."""
    if not rows:
        return None
    cells = (tag("th.count" if h.startswith("#") else "th", h.lstrip("#")) for h in heads)
    table = tag(
        "table", tag("thead", tag("tr", *cells)), tag("tbody", *(tag("tr", *row) for row in rows))
    )
    remark = tag("p.remark", note) if note else None
    return tag("section.list", tag("h2", title), tag("div.scroll", table), remark, id=id_)


def _count(value: int, *, alarming: bool = False) -> Markup:
    kind = ".zero" if not value else ".alarming" if alarming else ""
    return tag(f"td.count{kind}", f"{value:,}")


def _command(command: str | None) -> Markup | None:
    return tag("code", command) if command else None


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_NAME else text[:_LONGEST_NAME] + "…"


def _ago(unix_ms: int) -> str:
    return span(max(0, now_ms() - unix_ms) / 1000)


def _short(value: float) -> str:
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{unit}"
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def _duration(seconds: float) -> str:
    return f"{_short(seconds * 1000)} ms" if seconds < 0.9995 else f"{_short(seconds)} s"
