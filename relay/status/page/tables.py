"""The tables of the page: of databases, of rows, and of what the features count."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup

from relay.clock import now_ms
from relay.features import FEATURES
from relay.figures import Cell, Column, Table
from relay.outbox.report import RowReport
from relay.problems import Command, Problem, Step
from relay.sources.store import Store
from relay.status.model import Database, DatabaseStatus, Standing
from relay.status.page.html import command, count, join, lines, name, pill, steps, table, tag
from relay.status.page.view import View
from relay.status.stuck import MOST_ROWS, Stuck
from relay.status.verdict import DEAD_ROWS, problems_of, row_steps
from relay.text import counted, sentence, span

_MOST_DATABASES = 25
_MOST_FIGURES = 50


def found(view: View) -> Markup:
    wanted = view.search.strip().casefold()
    matches = [each for each in view.snapshot.databases if wanted in each.name.casefold()]
    matches.sort(key=lambda each: (each.name.casefold() != wanted, each.name))
    rows = {}
    for each in matches[:_MOST_DATABASES]:
        total, problems = each.status.total, problems_of(each, view.snapshot.health)
        states = [join(pill(p.code.tone, p.code.title), " ") for p in problems]
        rows[str(each.path)] = [
            tag("td", _link(view, each)),
            tag("td", *states or [pill("good", "No problems")]),
            count("Pending", total.pending),
            count("Dead", total.dead, alarming=True),
        ]
    note = f"These are the first of {len(matches):,}." if len(rows) < len(matches) else None
    title = f"Databases with “{view.search}” in their names"
    nothing = tag("section.list", tag("h2", title), tag("div.remark", "There is none."), id="found")
    return table("found", title, ["Database", "State", "#Pending", "#Dead"], rows, note) or nothing


def in_trouble(view: View) -> Markup | None:
    cases = view.verdict.cases
    rows = {str(case.database.path): _problems(view, *case) for case in cases[:_MOST_DATABASES]}
    worst = f"These are the worst of {len(cases):,}. Search for any other."
    note = worst if len(rows) < len(cases) else None
    return table("troubled", "Databases in trouble", ["Database", "Problems"], rows, note)


def by_state(view: View) -> Markup | None:
    counts = view.snapshot.standings
    cells = [count(s.capitalize(), counts[s], alarming=s is Standing.FAILED) for s in Standing]
    heads = ["All", *(f"#{standing.capitalize()}" for standing in Standing)]
    rows = {"all": [tag("td", f"{counts.total():,}"), *cells]}
    return table("databases", "Databases", heads, rows)


def _link(view: View, database: Database) -> Markup:
    # A file that no pattern gives a name has no page.
    if not database.name:
        return tag("b", database.path.name)
    return tag("a", tag("b", database.name), href=view.link(database=database.name))


def _problems(view: View, database: Database, problems: Sequence[Problem]) -> list[Markup]:
    status, commands = database.status, view.commands.on(Store(database.path))
    dead = next((each.row for each in status.stuck.rows if each.is_dead), None)

    def shown(problem: Problem) -> Markup:
        code, example = problem.code, None
        if code == DEAD_ROWS and dead:
            example = tag("small", lines(f"Row {dead['id']}: {dead['last_error']}"))
        said = lines(sentence(problem.cause))
        cause = tag("div", pill(code.tone, code.title), " ", said, example)
        repair = tag("div", steps(commands.steps(problem)))
        return tag("div.problem", cause, repair, data_key=code.name)

    waiting = None
    if age_s := status.total.oldest_pending_age_s:
        waiting = tag("small", f"{counted(status.total.pending, 'row')} pending, for {span(age_s)}")
    return [tag("td", _link(view, database), waiting), tag("td", *map(shown, problems))]


def of_features(view: View) -> list[Markup | None]:
    shows_rows = bool(view.secret and view.database)
    tables = (each for feature in FEATURES for each in feature.tables if each.label)
    return [_figures(view, each) for each in tables if each.public or shows_rows]


def stuck_rows(view: View, status: DatabaseStatus) -> Markup | None:
    rows = {}
    for stuck in status.stuck.rows:
        state = pill("bad", "dead") if stuck.is_dead else pill("warn", "failing")
        rows[_key(stuck.row)] = [
            tag("td", state, _row_name(status, stuck.row)),
            _message(stuck.row),
            tag("td", lines(stuck.row["last_error"] or ""), _tries(stuck.row)),
            tag("td", _steps(view, *row_steps(stuck, status, view.snapshot.health))),
        ]
    failing, note = len(status.stuck.failing), None
    if status.total.dead > len(rows) - failing or failing >= MOST_ROWS:
        every = Command("list", ("--status", "dead", "--status", "pending"))
        note = _steps(view, Step("These are the oldest. For the others:", every))
    heads = ["Row", "Subject", "Cause", "Repair"]
    return table("stuck", "Dead and failing rows", heads, rows, note)


def held_rows(status: DatabaseStatus) -> Markup | None:
    rows = {}
    for stuck in status.stuck.rows:
        if first := stuck.first_held:
            more = f"and {'at least ' * stuck.is_partial}{stuck.held - 1:,} more"
            others = tag("small", more) if stuck.held > 1 else None
            rows[_key(stuck.row)] = [
                tag("td", pill("quiet", "held"), _row_name(status, first), others),
                _message(first),
                _why_held(stuck, first),
            ]
    return table("held", "Held rows", ["Row", "Subject", "Cause"], rows)


def _steps(view: View, *found: Step) -> Markup:
    return steps(view.commands.lines(found))


def _key(row: RowReport) -> str:
    return f"{row['source']} {row['id']}"


def _row_name(status: DatabaseStatus, row: RowReport) -> Markup:
    return join(" ", row["id"], tag("small", row["source"]) if len(status.sources) > 1 else None)


def _message(row: RowReport) -> Markup:
    key = tag("small", "key ", name(row["key"])) if row["key"] else None
    return tag("td", name(row["subject"] or "(none)"), key)


def _tries(row: RowReport) -> Markup:
    words = [counted(row["attempts"], "attempt")] if isinstance(row["attempts"], int) else []
    if isinstance(row["failed_at_ms"], int):
        words.append(f"last failed {_ago(row['failed_at_ms'])}")
    return tag("small", ", ".join(words))


def _why_held(blocker: Stuck, row: RowReport) -> Markup:
    state, created = "dead" if blocker.is_dead else "failing", row["created_at_ms"]
    shared = "key" if row["key"] and row["key"] == blocker.row["key"] else "subject"
    waited = tag("small", f"created {_ago(created)}") if isinstance(created, int) else None
    return tag("td", f"behind {state} row {blocker.row['id']}, which has the same {shared}", waited)


def _figures(view: View, kind: Table) -> Markup | None:
    columns = {key: column for key, column in kind.columns.items() if column.title}
    used = {n: row for n, row in view.snapshot.figures.get(kind, {}).items() if any(row.values())}

    def need(row: Mapping[str, Cell]) -> tuple[float, ...]:
        cells = ((column, row.get(key)) for key, column in columns.items() if column.is_count)
        counts = [(column, n) for column, n in cells if isinstance(n, int)]
        return sum(n for column, n in counts if column.alarming), *(n for _, n in counts)

    shown = set(sorted(used, key=lambda each: need(used[each]), reverse=True)[:_MOST_FIGURES])
    # Counts change, and so must not order the rows.
    order = sorted(shown) if kind.public else [each for each in used if each in shown]
    rows = {}
    for each in order:
        cells = (_cell(view, column, used[each].get(key)) for key, column in columns.items())
        rows[each] = [tag("td", name(each)), *cells]
    note = f"Of {len(used):,}, these have the most failures or work." * (len(rows) < len(used))
    heads = [kind.label.capitalize(), *("#" * c.is_count + c.title for c in columns.values())]
    return table(kind.title.split()[0].lower(), kind.title, heads, rows, note)


def _cell(view: View, column: Column, cell: Cell) -> Markup:
    if isinstance(cell, Command):
        return tag("td", command(view.commands.line(cell)))
    if column.is_count:
        return count(column.title, cell if isinstance(cell, int) else 0, alarming=column.alarming)
    text = _ago(cell) if isinstance(cell, int) else cell or ""
    return tag("td", lines(text), data_label=column.title)


def stream_advice(view: View) -> Markup | None:
    rows = {}
    for change in view.stream_advice:
        step = Step(sentence(change.remedy, ":"), change.command)
        rows[change.cause] = [tag("td", change.cause, "."), tag("td", steps([step]))]
    note = "The relay never alters a stream. Run these as a NATS user who may."
    return table("streams", "Stream settings", ["Finding", "Change"], rows, note)


def _ago(unix_ms: int) -> str:
    return f"{span(max(0, now_ms() - unix_ms) / 1000)} ago"
