"""What the features need retention to keep. `relay prune` and a worker heed it too."""

from relay.capture import groups
from relay.channels import holds

#: By table, an SQL condition on its rows.
HOLDS = {
    "relay_outbox": f"({holds.ROW_IS_HELD}) OR ({groups.IS_HELD})",
    "relay_executions": f"({holds.EXECUTION_IS_HELD})",
}
