"""Add the relay's tables."""

from alembic import op

import relay

revision = "1"
down_revision = None


def upgrade():
    relay.migrate(op.get_bind())


def downgrade():
    pass  # The tables may hold unpublished messages.
