"""Checks of the database, and what it asks of the broker."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import apsw
from msgspec import structs

from relay.errors import InvalidMessage, RelayError
from relay.features import FEATURES
from relay.files.access import beside, user_name
from relay.files.names import OpenUnderAnotherName
from relay.outbox import eras, streams
from relay.outbox.envelope import added_bytes
from relay.outbox.eras import Era
from relay.outbox.selection import Selection
from relay.outbox.source import Outbox
from relay.outbox.subjects import check_subject, family
from relay.outbox.view import View
from relay.problems import Command
from relay.schema import drift
from relay.schema.schema import parts_of
from relay.sources.store import Store
from relay.sqlite.transaction import snapshot
from relay.status.commands import Commands
from relay.status.doctor.findings import Finding, Needs, Waiting, failure, of_problem
from relay.status.report import Found, find
from relay.status.verdict import DOCTOR, every_problem

_MOST_SUBJECTS = _LAST_SENT_ROWS = 10_000

_PENDING_SUBJECTS = f"""
SELECT CAST(subject AS BLOB), count(*),
       max(coalesce(octet_length(body), 0) + coalesce(octet_length(headers), 0)
           + coalesce(octet_length(message_id), 0))
FROM ({{part}}) WHERE octet_length(subject) <= 1024 GROUP BY 1 LIMIT {_MOST_SUBJECTS}
"""


def examine_database(
    name: str, commands: Commands, needs: Needs, subject_template: str | None
) -> list[Finding]:
    """It adds to `needs` what the database asks of the broker. Only one of many has a name."""
    findings: list[Finding] = []
    try:
        with commands.store.connect() as (conn, sources):
            findings += [*_check_files(commands.store), *_check_schema(conn, commands)]
            with snapshot(conn):
                found = find(name, conn, sources, commands)
                findings += _check_status(conn, sources, found, commands)
                features = [each for each in FEATURES if each.part in {None, *parts_of(conn)}]
                needs.checks |= {check: None for each in features for check in each.checks(conn)}
            for lost in (each for each in found.database.status.problems if each.subjects):
                needs.lost.setdefault(str(lost.shared), set()).update(lost.subjects)
            era = eras.foreseen(conn, name, subject_template)
            needs.waiting += _waiting_rows(conn, sources, name, era)
            needs.sent |= {each for source in sources for each in _last_sent(conn, source, era)}
            needs.streams |= set(streams.checkpoints(conn))
    except OpenUnderAnotherName:
        raise
    except apsw.SQLError as error:
        repair = "run `relay init`", commands.line(Command("init"))
        findings.append(Finding("fail", "rows", f"cannot be read: {error}", *repair))
    except RelayError as error:
        findings.append(failure("database", error, "then run `relay doctor` again", commands))
    return findings


def _check_files(store: Store) -> Iterator[Finding]:
    yield Finding("ok", "database", f"{store.db} is in WAL mode, and this version can serve it")
    for path in filter(Path.exists, store.databases):
        owner = path.stat().st_uid
        files = [beside(path, suffix) for suffix in ("-wal", "-shm")]
        strays = [f for f in files if f.exists() and f.stat().st_uid != owner]
        for stray in strays:
            yield Finding(
                "warn" if stray.stat().st_mode & 0o022 or owner == 0 else "fail",
                "ownership",
                f"{stray} belongs to {user_name(stray.stat().st_uid)}, so the database's owner"
                " may be unable to write",
                f"chown it to {user_name(owner)}, and run every program as that user",
            )
        if not strays:
            yield Finding("ok", "ownership", f"{path} and its WAL belong to {user_name(owner)}")


def _check_schema(conn: apsw.Connection, commands: Commands) -> Iterator[Finding]:
    if not (drifts := drift.find(conn)):
        yield Finding("ok", "schema", "the relay's tables, indexes and triggers are sound")
    for each in drifts:
        repair = "repair it in place", commands.line(Command("init"))
        yield Finding("fail" if each.harmful else "warn", "schema", str(each), *repair)


def _check_status(
    conn: apsw.Connection, sources: list[Outbox], found: Found, commands: Commands
) -> Iterator[Finding]:
    """The problems that `relay status` has too. The relay may fail where this command does not."""
    database, health = found.database, found.health
    # What features learn from the broker gets checks of its own.
    learned = [*database.status.live.problems, *(health.problems if health else ())]
    if found.is_served:
        yield Finding("ok", "relay", "one is running")
    else:
        yield Finding("warn", "relay", "no relay is running", "start `relay run`")
    for problem in every_problem(structs.replace(database, problem=None), health):
        is_of_broker = isinstance(problem.command, Command) and problem.command.needs_broker
        if not problem.code.name or (is_of_broker and problem in learned):
            continue
        finding = of_problem(problem, found.commands)
        if finding.command == commands.line(DOCTOR):
            finding = replace(finding, remedy="see the checks of the broker, below", command=None)
        elif problem.subjects:
            remedy = f"create the stream if a check below finds it gone, and then {finding.remedy}"
            finding = replace(finding, remedy=remedy)
        yield finding
    for warning in (each for source in sources for each in source.warnings(conn)):
        yield Finding("warn", "rows", warning)
    for part, feature in ((each.part, each) for each in FEATURES if each.part):
        if part in parts_of(conn) and not feature.read(conn).problems:
            lines = feature.summary(conn).lines
            yield from (Finding("ok", part.removesuffix("s"), line.rstrip(".")) for line in lines)


def _waiting_rows(
    conn: apsw.Connection, sources: list[Outbox], name: str, era: Era
) -> Iterator[Waiting]:
    for part in (part for source in sources for part in source.pending):
        for subject, rows, largest in list(conn.execute(_PENDING_SUBJECTS.replace("{part}", part))):
            try:
                text = check_subject(subject.decode(errors="surrogateescape"), resend=True)
            except InvalidMessage:
                continue
            sent_as = era.subject(text), family(text, era.subject_template)
            yield Waiting(*sent_as, rows, largest + added_bytes(era), name)


def _last_sent(conn: apsw.Connection, source: View, era: Era) -> set[str]:
    query = Selection(["published"]).query(conn, source, "id, CAST(subject AS BLOB)")
    rows = query.page(_LAST_SENT_ROWS, newest=True)
    return {era.subject(subject.decode(errors="replace")) for _, subject in rows if subject}
