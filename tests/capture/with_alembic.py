"""Alembic's own operations on `shop_order`, in batch mode, with writes after each."""

import sys

import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

MIGRATIONS = [
    lambda batch: None,
    lambda batch: batch.add_column(sa.Column("note", sa.Text, server_default="none")),
    lambda batch: batch.alter_column("total", type_=sa.Float),
    lambda batch: batch.create_index("codes", ["code"], unique=True),
    lambda batch: batch.alter_column("note", new_column_name="remark"),
    lambda batch: (batch.drop_index("codes"), batch.drop_column("code")),
]

engine = sa.create_engine(f"sqlite:///{sys.argv[1]}")
for number, migrate in enumerate(MIGRATIONS):
    with engine.begin() as conn:
        op = Operations(MigrationContext.configure(conn))
        if number == 0:
            key = sa.Column("id", sa.Integer, primary_key=True)
            others = sa.Column("code", sa.Text), sa.Column("total", sa.Integer)
            op.create_table("shop_order", key, *others)
        with op.batch_alter_table("shop_order") as batch:
            migrate(batch)
        op.execute("INSERT INTO shop_order (total) VALUES (1), (2), (3)")
        op.execute("DELETE FROM shop_order WHERE id = (SELECT min(id) FROM shop_order)")
        op.execute("UPDATE shop_order SET total = total + 1 WHERE id % 2")
    input("migrated\n")
