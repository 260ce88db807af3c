"""Add orders and invoices."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade():
    op.create_table(
        "orders",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("item", sa.String(), nullable=False),
        sa.Column("cents", sa.Integer(), nullable=False),
        sa.Column("cancelled", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "invoices",
        sa.Column("order_id", sa.Integer(), primary_key=True),
        sa.Column("cents", sa.Integer(), nullable=False),
        sa.Column("void", sa.Boolean(), nullable=False),
    )


def downgrade():
    op.drop_table("invoices")
    op.drop_table("orders")
