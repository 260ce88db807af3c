"""Judging a status: one list of problems, for `status`, `doctor`, the page and the metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

from relay.clock import now_ms
from relay.outbox.row import Reason
from relay.outbox.subjects import RESEND_PREFIX, is_subject
from relay.pipeline.state import SourceState
from relay.problems import BLOCKED, NO_STREAM, NOT_SERVED, Code, Command, Problem, Step, Tone
from relay.status.model import IDLE, Database, DatabaseStatus, Health, Standing
from relay.status.stuck import Stuck
from relay.text import counted, sentence, shell, some, span

STALLED = Code("stalled", "The relay is stalled", "bad", public=True, area="relay")
UNREACHABLE = Code("broker_unreachable", "The broker is unreachable", "bad", public=True)
NOT_CREATED = Code("stream_not_created", "The stream cannot be created", "bad", public=True)
SOURCE_STOPPED = Code("source_stopped", "A source is stopped", "bad", area="rows")
PAUSED = Code("paused", "Sending is paused", public=True, area="relay")
DEAD_ROWS = Code("dead_rows", "Some messages are stuck", public=True, area="rows")
FAILING = Code("failing_rows", "Some messages are failing", area="rows")
ALL_FAILING = Code("failing_rows", "Messages are not flowing", "bad", area="rows")
WAITING = Code("backlog_old", "Messages are waiting", public=True)
CATCHING_UP = Code("backlog_old", "Catching up", public=True)
NOT_FLOWING = Code("backlog_old", "Messages are not flowing", "bad", public=True)

#: For how long no row may be published while some are due, before it is a warning and an alarm.
SILENCE_S = (2, 30)
_BEHIND_AFTER_S = 30

#: A change to a stream may let such a row through.
REFUSALS = (Reason.REFUSED, Reason.STREAM_FULL, Reason.INVALID)

_TONES = ("bad", "warn", "quiet", "good")
DOCTOR = Command("doctor", needs_broker=True)


class Case(NamedTuple):
    """A database with problems of its own, gravest first."""

    database: Database
    problems: Sequence[Problem]


class Verdict(NamedTuple):
    #: Gravest first. With none, it has the one thing to say of a relay that is well.
    problems: Sequence[Problem]
    #: Among many databases, those in trouble, worst first.
    cases: Sequence[Case] = ()

    @property
    def counts(self) -> Counter[str | None]:
        every = (self.problems, *(case.problems for case in self.cases))
        return Counter(problem.code.name for problems in every for problem in problems)


def state(title: str, cause: str, tone: Tone = "quiet") -> Problem:
    """What is worth a line of the verdict, and is no fault of a running relay."""
    return Problem(Code(None, title, tone, public=True), cause)


def judge_one(database: Database, health: Health | None) -> Verdict:
    """`health` is None where no daemon answers."""
    found = every_problem(database, health)
    return Verdict(_gravest_first(_joined(found, health)) or [_well([database])])


def every_problem(database: Database, health: Health | None) -> list[Problem]:
    return [*_of_process(health), *problems_of(database, health), *_of_flow([database], health)]


def judge_many(databases: Sequence[Database], health: Health | None) -> Verdict:
    """What several databases have for one cause is one problem, and none of theirs."""
    found = [(d, problems_of(d, health)) for d in databases if d.problem or d.status is not IDLE]
    sharing: dict[object, list[tuple[str, Problem]]] = {}
    for database, problems in found:
        for problem in problems:
            if key := _shared_key(problem):
                sharing.setdefault(key, []).append((database.name, problem))
    of_process = list(_of_process(health))
    sharing = {k: v for k, v in sharing.items() if v[1:] or _is_not_its_own(v[0][1], of_process)}
    cases = [
        Case(database, _gravest_first(_joined(own, health)))
        for database, problems in found
        if (own := [each for each in problems if _shared_key(each) not in sharing])
    ]
    cases.sort(key=_rank)
    is_flowing = any(database.status.live.is_flowing for database, _ in found)
    shared = (_for_all(each, is_flowing) for each in sharing.values())
    overall = _joined([*of_process, *shared], health)
    overall += _of_flow([database for database, _ in found], health)
    if cases:
        overall.append(_in_trouble(cases, len(databases), is_all=not overall))
    elif not databases:
        overall.append(state("No databases", "no file matches the patterns yet"))
    return Verdict(_gravest_first(overall) or [_well(databases)], cases)


def problems_of(database: Database, health: Health | None) -> list[Problem]:
    """All but those of the process, and of a backlog that has no cause in the database."""
    status, at_ms = database.status, now_ms()
    found = [database.problem] if database.problem else []
    if database.name and database.problem and database.problem.code != BLOCKED:
        # A lock has its own alert. One covers each of many that is not served for any other cause.
        found = [replace(each, code=replace(each.code, name=NOT_SERVED.name)) for each in found]
    if cause := status.live.cannot_write:
        space = shell("df", "-h", database.path.parent.absolute())
        remedy = "sending stops until acks can be recorded, so end that, or see the free space"
        found.append(Problem(BLOCKED, cause, remedy, space))
    for name, source in status.sources.items():
        if source.stopped:
            found.append(Problem(SOURCE_STOPPED, f"{name} is stopped: {source.stopped}"))
    if status.total.paused:
        found.append(Problem(PAUSED, "rows wait until you resume", "send again", Command("resume")))
    if status.total.dead:
        found.append(_of_dead(status, health))
    if health and (failing := _failing(status, health)):
        found.append(_of_failing(failing[0], status, health))
    reported = (*status.problems, *status.live.problems)
    return found + [each for each in reported if each.starts_at_ms <= at_ms]


def row_steps(stuck: Stuck, status: DatabaseStatus, health: Health | None) -> list[Step]:
    """What repairs one dead or failing row."""
    row, id_ = stuck.row, str(stuck.row["id"])
    source = ("--source", row["source"]) if len(status.sources) > 1 else ()
    retry, discard = (Command(verb, (*source, "--id", id_)) for verb in ("retry", "discard"))
    give_up = Step(f"Or give up on row {id_}:", discard)
    is_resend = stuck.reason != Reason.INVALID and (row["subject"] or "").startswith(RESEND_PREFIX)
    can_edit = row["source"] == next(iter(status.sources)) and not is_resend
    edit = Command("edit", (*source, "--subject"), (id_,))
    if not stuck.is_dead and not (health and health.connected_to):
        return [Step("It is tried again when the relay reaches the broker.")]
    if stuck.reason == Reason.NO_STREAM and (stuck.is_dead or row["refusals"]):
        rename = [Step("Or give it another subject, which this asks for:", edit)] * can_edit
        return [Step("Give the subject a stream, and then:", retry), *rename, give_up]
    if not stuck.is_dead:
        return [Step("The row is not at fault. Check the broker:", DOCTOR)]
    if is_resend or is_subject(row["subject"] or ""):
        return [Step("Repair the cause, and then:", retry), give_up]
    if can_edit:
        return [Step("Give it a valid subject, which this asks for:", edit), give_up]
    return [Step("Correct the row or the source's subject, and then:", retry), give_up]


def _of_process(health: Health | None) -> Iterator[Problem]:
    if health is None:
        return
    if not health.healthy:
        yield Problem(STALLED, f"it has made no progress for {span(health.quiet_s)}", "restart it")
    elif health.stopping:
        yield state("Stopping", "the relay is waiting for its last acks")
    elif not health.active:
        yield state("Standing by", "another relay is active, and this one takes over if it stops")
    elif health.connected_to is None and health.outage:
        remedy = "rows wait safely until it is back. Check it"
        yield Problem(UNREACHABLE, health.outage, remedy, DOCTOR)
    elif health.connected_to is None and not health.unserved:
        yield state("Connecting", "the broker has not answered yet")
    if health.cannot_create:
        yield Problem(NOT_CREATED, health.cannot_create, "check the broker", DOCTOR)
    yield from health.problems


def _is_sending(status: DatabaseStatus, health: Health | None) -> bool:
    return bool(health and health.connected_to) and not status.total.paused


def _failing(status: DatabaseStatus, health: Health | None) -> list[Stuck]:
    """An outage is charged to one row of each database, and is no fault of either."""
    rows = status.stuck.failing if _is_sending(status, health) else []
    return [each for each in rows if each.reason != Reason.OUTAGE]


def _of_dead(status: DatabaseStatus, health: Health | None) -> Problem:
    stuck, cause = status.stuck, counted(status.total.dead, "dead row")
    if stuck.held:
        cause += f", holding {'at least ' * stuck.is_partial}{counted(stuck.held, 'more row')}"
    if status.live.is_flowing and _is_sending(status, health) and not _failing(status, health):
        cause += ". Other messages are flowing"
    dead = [each for each in stuck.rows if each.is_dead]
    which = ("--status", "dead")
    steps = [
        Step("Repair their causes, and then try them all again:", Command("retry", which)),
        Step("See each one's cause:", Command("list", which)),
        Step("Or give up on them all:", Command("discard", which)),
    ]
    if len(dead) == status.total.dead == 1:
        steps = row_steps(dead[0], status, health)
    return _with_steps(Problem(DEAD_ROWS, cause), [*_stream_steps(dead, health), *steps])


def _stream_steps(rows: Sequence[Stuck], health: Health | None) -> list[Step]:
    """The changes to streams that would let these rows through."""
    reasons = {NO_STREAM if each.reason == Reason.NO_STREAM else each.reason for each in rows}
    return [
        Step(sentence(f"{each.cause}, so {each.remedy}", ":"), each.command)
        for each in (health.stream_repairs if health else ())
        if (NO_STREAM in reasons if each.shared else reasons.intersection(REFUSALS))
    ]


def _of_failing(first: Stuck, status: DatabaseStatus, health: Health) -> Problem:
    cause = first.row["last_error"] or "the broker did not take a row"
    code = FAILING if status.live.is_flowing else ALL_FAILING
    # Any other refusal may be of that one row.
    shared = cause if first.reason == Reason.REFUSED else first.reason
    shared = NO_STREAM if shared == Reason.NO_STREAM else shared
    problem = Problem(code, cause, "check the broker", DOCTOR, shared=shared)
    steps = _stream_steps(_failing(status, health), health)
    retry = Step("Then, not to wait for the next try:", Command("retry", ("--status", "pending")))
    return _with_steps(problem, [*steps, retry]) if steps else problem


def _with_steps(problem: Problem, steps: Sequence[Step]) -> Problem:
    first, *more = steps
    # A capital that starts a name stays.
    word, space, rest = first.advice.rstrip(":.").partition(" ")
    remedy = (word.lower() if word.istitle() else word) + space + rest
    return replace(problem, remedy=remedy, command=first.command, more=more)


def _of_flow(databases: Iterable[Database], health: Health | None) -> list[Problem]:
    """Rows that wait for no cause of their own wait for the relay, in whichever database."""
    waiting = [
        each.status.total
        for each in databases
        if each.status.total.oldest_due_at_ms
        and _is_sending(each.status, health)
        and not (each.problem or each.status.stuck.held or _failing(each.status, health))
        and not each.status.live.cannot_write
        and each.standing is not Standing.STANDBY
    ]
    total = sum(waiting, SourceState())
    if health is None or (age_s := total.oldest_pending_age_s) < SILENCE_S[0]:
        return []
    cause = f"{counted(total.pending, 'row')} pending"
    cause += f" in {len(waiting):,} databases" * (len(waiting) > 1)
    cause += f", the oldest for {span(age_s)}"
    if (silent_s := min(age_s, health.silent_s)) >= SILENCE_S[0]:
        code = NOT_FLOWING if silent_s >= SILENCE_S[1] else WAITING
        cause += ", and none is being published"
        return [Problem(code, cause, "check the broker and the database", DOCTOR)]
    return [Problem(CATCHING_UP, cause)] if age_s > _BEHIND_AFTER_S else []


def _well(databases: Sequence[Database]) -> Problem:
    if waiting := sum(each.standing is Standing.WAITING for each in databases if each.name):
        cause = f"{counted(waiting, 'database')} waiting for a turn"
        return state("Working through the databases", cause, "good")
    statuses = [each.status for each in databases if each.status is not IDLE]
    if any(each.live.is_flowing or each.total.oldest_due_at_ms for each in statuses):
        return state("Messages are flowing", "nothing is dead, held or failing", "good")
    return state("Up to date", "everything that is due has been published", "good")


def _is_not_its_own(problem: Problem, of_process: Sequence[Problem]) -> bool:
    """Mere news, or a broker that is away, puts no database in trouble, not even the last one."""
    # Its steps must be put in order with theirs.
    if any(p.code.name in problem.code.after and p.shared == problem.shared for p in of_process):
        return True
    return problem.code.tone == "quiet" or problem.shared in (Reason.UNAVAILABLE, Reason.TIMEOUT)


def _shared_key(problem: Problem) -> object:
    code = problem.code
    if problem.shared or code.tone == "quiet":
        return code.name or code.title, problem.shared
    return None


def _for_all(sharing: list[tuple[str, Problem]], is_flowing: bool) -> Problem:
    [problem, *_] = _gravest_first(problem for _, problem in sharing)
    names = sorted({name for name, _ in sharing})
    what = "This" if all(each.cause == problem.cause for _, each in sharing) else "This or the like"
    cause = problem.cause
    if problem.summed:
        total = sum(each.summed[1] for _, each in sharing if each.summed)
        cause, what = problem.summed[0].format(f"{total:,}"), "This"
    cause += f". {what} is so in {counted(len(names), 'database')}: {some(names, 3)}"
    code = FAILING if is_flowing and problem.code is ALL_FAILING else problem.code
    return replace(problem, code=replace(code, public=False), cause=cause)


def _joined(problems: list[Problem], health: Health | None) -> list[Problem]:
    """One cause is one problem, whose steps are in the order in which they work."""
    for cause in [each for each in problems if each.code.after]:
        related = (each for each in problems if each.shared in (cause.shared, NO_STREAM))
        effects = [each for each in related if each.code.name in cause.code.after]
        effects.sort(key=lambda each: cause.code.after.index(each.code.name or ""))
        repairs = health.stream_repairs if health else ()
        steps = [each for each in repairs if each.shared == cause.shared]
        # While there is a loss, it explains rows that fail, and `doctor` has nothing to add.
        steps += [each for each in effects if each.command != DOCTOR]
        if steps or effects:
            first, *others = {str(each.command): each for each in (*steps, cause)}.values()
            more = [Step(sentence(f"then {each.remedy}", ":"), each.command) for each in others]
            more += cause.more
            one = replace(cause, remedy=first.remedy, command=first.command, more=more)
            problems = [one if each is cause else each for each in problems if each not in effects]
    return problems


def _in_trouble(cases: Sequence[Case], count: int, *, is_all: bool) -> Problem:
    tone = _gravest_first(case.problems[0] for case in cases)[0].code.tone
    title = f"{len(cases):,} of {counted(count, 'database')} in trouble"
    cause = "the worst are listed with their causes" if cases[1:] else "it has a cause of its own"
    if is_all and len(cases) < count:
        cause = "the others are not held up"
    paused = sum(case.database.status.total.paused for case in cases)
    more = [Step(f"Send again from {paused:,} databases:", Command("resume"))] * (paused > 1)
    return Problem(Code(None, title, tone, public=True), cause, more=more)


def _gravest_first(problems: Iterable[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: _TONES.index(problem.code.tone))


#: Failing rows are "bad" or not by whether others flow, which must not move a database in the list.
#: A pause is somebody's choice.
_PLACES = {"database_failed": 0, "dead_rows": 2, "failing_rows": 3, "paused": 5}


def _rank(case: Case) -> tuple[int, float, int, str]:
    codes, total = (each.code for each in case.problems), case.database.status.total
    place = min(_PLACES.get(code.name or "", 1 if code.tone == "bad" else 4) for code in codes)
    return place, total.oldest_due_at_ms or inf, -total.dead, case.database.name
