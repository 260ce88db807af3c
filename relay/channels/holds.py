"""What retention must keep: whatever has a delivery that is not settled."""

#: Spelled as in the partial indexes, which SQLite uses only for the same words.
UNSETTLED = "(status = 'created' OR status = 'error')"
RESENT = "resend_id IS NOT NULL AND status <> 'acked'"

#: An SQL condition on a row of `relay_outbox`.
ROW_IS_HELD = f"""
EXISTS (SELECT 1 FROM main.relay_deliveries WHERE outbox_id = relay_outbox.id AND {UNSETTLED})
"""


def execution_is_held(id_column: str) -> str:
    """An SQL condition: the execution has an unsettled delivery.

    Name the column with its table, as in `execution_is_held("relay_executions.id")`.
    """
    return (
        "EXISTS (SELECT 1 FROM relay_deliveries INDEXED BY relay_deliveries_execution"
        f" WHERE execution_id = {id_column} AND {UNSETTLED})"
    )
