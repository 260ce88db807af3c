import relay

conn = relay.connect("app.db")
relay.migrate(conn)
conn.execute("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, total INTEGER)")


def place_order(order_id, total):
    with relay.transaction(conn):
        conn.execute("INSERT INTO orders VALUES (?, ?)", (order_id, total))
        relay.enqueue(conn, "orders.created", {"id": order_id}, key=f"order-{order_id}")
        if total > 100:
            raise ValueError("card declined")


place_order(1, 30)  # The order and its message are committed.
try:
    place_order(2, 500)  # Both are rolled back.
except ValueError as error:
    print(error)
