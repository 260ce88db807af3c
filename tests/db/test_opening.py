"""Files that cannot be opened as a database."""

from contextlib import closing

import apsw
import pytest

import relay
from relay.files.process_locks import descriptors
from relay.schema.opening import open_outbox


def of_another_kind(path):
    path.write_text("These are notes. " * 100)


def with_a_broken_schema(path):
    with closing(apsw.Connection(str(path))) as conn:
        conn.execute("CREATE TABLE t (a); PRAGMA writable_schema = ON")
        conn.execute("UPDATE sqlite_master SET sql = 'CREATE TABLE t ('")


@pytest.mark.parametrize("open_", [relay.connect, open_outbox])
@pytest.mark.parametrize("make", [of_another_kind, with_a_broken_schema])
def test_a_damaged_file_is_refused_with_its_remedy(tmp_path, open_, make):
    make(path := tmp_path / "bad.db")
    with pytest.raises(relay.ConfigError, match="is damaged; restore it from a backup"):
        open_(path)


def in_utf16(path):
    with closing(apsw.Connection(str(path))) as conn:
        conn.execute("PRAGMA encoding = 'UTF-16'; CREATE TABLE t (a)")


def with_a_journal(path):
    with closing(apsw.Connection(str(path))) as conn:
        conn.execute("CREATE TABLE t (a)")


def with_no_relay_tables(path):
    relay.connect(path).close()


@pytest.mark.parametrize(
    "make", [of_another_kind, with_a_broken_schema, in_utf16, with_a_journal, with_no_relay_tables]
)
def test_a_refused_file_is_closed_even_while_its_error_is_kept(tmp_path, make):
    make(path := tmp_path / "bad.db")
    with pytest.raises(relay.ConfigError) as kept:
        open_outbox(path)
    assert not descriptors()[str(path)], kept.value
