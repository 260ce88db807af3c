"""Tables of every awkward kind, and seeded writes to them as plain SQL."""

KEYS = ["1", "2", "3", "1.0", "2.5", "'1'", "'a'", "'A'", "'a '", "'b'", "x'00'", "NULL"]
KEYS += ["4", "5", "6", "CAST(x'ff' AS TEXT)", "9223372036854775807"]
UNIQUES = ["'p'", "'P'", "'q'", "'r'", "1", "'1'", "NULL"]
VALUES = ["0", "1", "1", "0.1 + 0.2", "9e999", "-9e999", "x'00'", "''", "'é' || char(0) || '\"'"]
VALUES += ["CAST(x'c328' AS TEXT)", "-9223372036854775808", "NULL"]

#: Each is a table `t` with the columns k, j, u and v.
TABLES = {
    "rowid": "CREATE TABLE t (k INTEGER PRIMARY KEY, j, u TEXT UNIQUE, v)",
    "no_type": "CREATE TABLE t (k PRIMARY KEY, j, u UNIQUE, v)",
    "real": "CREATE TABLE t (k REAL PRIMARY KEY, j, u NUMERIC UNIQUE, v REAL)",
    "nocase": "CREATE TABLE t (k TEXT COLLATE NOCASE PRIMARY KEY, j, u UNIQUE COLLATE NOCASE, v)",
    "composite": "CREATE TABLE t (k, j TEXT, u, v, PRIMARY KEY (j DESC, k), UNIQUE (u, j))",
    "without_rowid": """
        CREATE TABLE t (k COLLATE NOCASE, j, u UNIQUE ON CONFLICT REPLACE, v,
                        PRIMARY KEY (k COLLATE BINARY DESC, j COLLATE RTRIM)) WITHOUT ROWID""",
    "default_for_null": "CREATE TABLE t (k INT PRIMARY KEY, j, u NOT NULL DEFAULT 'p' UNIQUE, v)",
    "expression": """
        CREATE TABLE t (k INTEGER PRIMARY KEY, j, u, v);
        CREATE UNIQUE INDEX "by (u"
        ON t (lower([u]) || '),' DESC /* , */, typeof(j) COLLATE NOCASE)""",
    "partial": """
        CREATE TABLE t (k INTEGER PRIMARY KEY, j, u, v);
        CREATE UNIQUE INDEX live ON t (u) WHERE "t"."v">=0.5 -- the others are archived
        """,
    "generated": """
        CREATE TABLE t (k INTEGER PRIMARY KEY, j, u, v, g AS (lower(u) || typeof(j)) UNIQUE,
                        s AS (typeof(v)) STORED)""",
    "own_triggers": """
        CREATE TABLE t (k INTEGER PRIMARY KEY, j, u UNIQUE, v, touched DEFAULT 0);
        CREATE TRIGGER added AFTER INSERT ON t BEGIN UPDATE t SET touched = 1 WHERE k = NEW.k; END;
        CREATE TRIGGER changed AFTER UPDATE OF v ON t
        BEGIN UPDATE t SET touched = touched + 1 WHERE k = NEW.k; END""",
    "cascade": """
        CREATE TABLE t (k INTEGER PRIMARY KEY, u UNIQUE, v,
                        j REFERENCES t ON DELETE CASCADE ON UPDATE CASCADE)""",
}


def write(random):
    """One statement. It may break one of the table's own constraints."""
    pick = random.choice
    k, j, u, v = pick(KEYS), pick([*KEYS[:3], "'a'", "'a '", "NULL"]), pick(UNIQUES), pick(VALUES)
    row = f"t (k, j, u, v) VALUES ({k}, {j}, {u}, {v})"
    clause = pick(
        ["", "OR REPLACE", "OR REPLACE", "OR REPLACE", "OR IGNORE", "OR FAIL", "OR ABORT"]
    )
    where = pick([f"k IS {pick(KEYS)}", f"u IS {pick(UNIQUES)}", f"j IS {j}"])
    change = pick([f"k = {k}", f"u = {u}", f"v = {v}", f"j = {j}", f"u = {u}, v = {v}"])
    return pick(
        [f"INSERT {clause} INTO {row}"] * 4
        + [f"UPDATE {clause} t SET {change} WHERE {where}"] * 4
        + [
            f"INSERT INTO {row} ON CONFLICT DO UPDATE SET {change}",
            f"UPDATE {clause} t SET {change}",
            f"DELETE FROM t WHERE {where}",
        ]
    )
