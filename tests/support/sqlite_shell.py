"""Stands in for `sqlite3 FILE SQL`. Unlike apsw's own shell, it closes the file, as that does."""

import sys
from contextlib import closing

import apsw

FLAGS = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_URI

if __name__ == "__main__":
    with closing(apsw.Connection(sys.argv[1], FLAGS)) as conn:
        conn.execute(sys.argv[2]).fetchall()
