"""Writing and reading `relay_outbox` with plain SQL, as a producer in any language would."""

import relay


def insert(conn, subject="orders.created", body="{}", **columns):
    """Commit one row, and return its id."""
    columns = {"subject": subject, "body": body, **columns}
    marks = ", ".join("?" * len(columns))
    sql = f"INSERT INTO relay_outbox ({', '.join(columns)}) VALUES ({marks}) RETURNING id"
    return conn.execute(sql, tuple(columns.values())).fetchall()[0][0]


def fill(conn, count, subject="orders.created", keys=None, size=0, first=0):
    """Commit rows whose bodies are their numbers, padded to `size`, on that many keys in turn."""
    rows = (
        (subject, str(n).ljust(size), None if keys is None else f"key-{n % keys}")
        for n in range(first, first + count)
    )
    with relay.transaction(conn):
        conn.executemany("INSERT INTO relay_outbox (subject, body, key) VALUES (?, ?, ?)", rows)


def row(conn, id_):
    names = [column[1] for column in conn.execute("PRAGMA table_info(relay_outbox)")]
    [values] = conn.execute("SELECT * FROM relay_outbox WHERE id = ?", (id_,)).fetchall()
    return dict(zip(names, values, strict=True))


def count(conn, status):
    sql = f"SELECT count(*) FROM relay_outbox WHERE status = '{status}'"
    return conn.execute(sql).fetchall()[0][0]


def assert_once_and_in_order(messages, count, keys=None):
    """The stream holds exactly what `fill` wrote, with each key's rows in order."""
    numbers = [int(message.data) for message in messages]
    assert sorted(numbers) == list(range(count))
    last = {}
    for number in numbers if keys else ():
        assert last.get(number % keys, -1) < number, f"{number} arrived late"
        last[number % keys] = number
