"""The page as one response, which needs no other and allows none."""

import base64
import hashlib
from datetime import UTC, datetime
from importlib.resources import files
from urllib.parse import quote

from markupsafe import Markup

from relay.problems import Problem
from relay.status.http import Response
from relay.status.page import tables
from relay.status.page.html import join, lines, steps, tag
from relay.status.page.plots import plots
from relay.status.page.view import View
from relay.text import sentence
from relay.version import __version__

_STYLE = Markup(files(__package__).joinpath("page.css").read_text("utf-8"))
_SCRIPT = Markup(files(__package__).joinpath("page.js").read_text("utf-8"))


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src {_hash(_STYLE)}; script-src {_hash(_SCRIPT)};"
        " connect-src 'self'; img-src data:; base-uri 'none'; form-action 'self';"
        " frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
}

_ICON_COLOURS = {"good": "#1f9d62", "quiet": "#7d8794", "warn": "#d99114", "bad": "#dc4446"}

_DOCUMENT = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<noscript><meta http-equiv="refresh" content="5"></noscript>
<link rel="icon" href="data:image/svg+xml,{icon}">
{title}
{style}
</head>
<body>
<p id="offline" role="alert" hidden>The relay is not answering. This is the last that it showed.</p>
{main}
{script}
</body>
</html>
"""


def render(view: View) -> Response:
    code = view.verdict.problems[0].code
    dot = tag("circle", cx=8, cy=8, r=6, fill=_ICON_COLOURS[code.tone])
    text = _DOCUMENT.format(
        icon=quote(tag("svg", dot, xmlns="http://www.w3.org/2000/svg", viewBox="0 0 16 16")),
        title=tag("title", code.title, " · relay · ", view.title.rpartition("/")[2]),
        style=tag("style", _STYLE),
        main=tag("main", _body(view), tabindex=-1),
        script=tag("script", _SCRIPT),
    )
    return Response(200, text.encode(), "text/html; charset=utf-8", _HEADERS)


def _body(view: View) -> Markup:
    """Without the secret it has what the metrics have, and what is `public` of each problem."""
    parts: list[Markup | None] = [_header(view), _banner(view)]
    if not view.secret:
        hint = "This link's secret is not the relay's. " * view.gave_a_secret
        hint += "For rows, causes and commands, open the link that "
        parts.append(tag("p.locked", hint, tag("code", "relay status"), " prints."))
    if view.database is None:
        if view.secret:
            parts += [tables.found(view) if view.search else None, tables.in_trouble(view)]
        parts.append(tables.by_state(view))
    if view.snapshot.health.active:
        parts.append(plots(view))
        if view.secret and view.database:
            status = view.database.status
            parts += [tables.stuck_rows(view, status), tables.held_rows(status)]
        parts += [*tables.of_features(view), tables.stream_advice(view)]
    about = f"relay {__version__} · as of {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC · "
    return join(*parts, tag("footer", about, tag("a", "metrics", href="metrics")))


def _header(view: View) -> Markup:
    broker = view.snapshot.health.connected_to or view.servers[0]
    is_many = bool(view.secret and (view.commands.databases or view.commands.among))
    home = join(tag("a", "All databases", href=view.link()), " / ") if view.commands.among else None
    where = tag("span", home, view.title, " → ", broker)
    return tag("header", tag("b", "relay"), where, _search_box(view) if is_many else None)


def _search_box(view: View) -> Markup:
    labels = dict.fromkeys(("placeholder", "aria_label"), "Find a database")
    box = tag("input", type="search", name="search", value=view.search, **labels)
    secret = tag("input", type="hidden", name="secret", value=view.secret)
    return tag("form", secret, box, tag("button", "Search"), role="search")


def _banner(view: View) -> Markup:
    def told(problem: Problem) -> Markup:
        cause = lines(sentence(problem.cause)) if view.secret or problem.code.public else None
        return join(cause, steps(view.commands.steps(problem)) if view.secret else None)

    first, *others = view.verdict.problems
    notes = [
        tag("li", tag("b", p.code.title, ". "), told(p), data_key=p.code.title) for p in others
    ]
    return tag(
        f"section.verdict.{first.code.tone}",
        tag("h1", first.code.title),
        tag("div", told(first)),
        tag("ul", *notes) if notes else None,
        id="verdict",
    )
