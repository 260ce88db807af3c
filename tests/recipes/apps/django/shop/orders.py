from django.db import connection, transaction

import relay

from .models import Order


@transaction.atomic
def place_order(total):
    order = Order.objects.create(total=total)
    relay.enqueue(connection, "orders.created", {"id": order.id}, key=f"order-{order.id}")
    if total > 100:
        raise ValueError("card declined")


def demo():
    place_order(30)  # The order and its message are committed.
    try:
        place_order(500)  # Both are rolled back.
    except ValueError as error:
        print(error)
