from sqlalchemy import create_engine, event
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import relay

engine = create_engine("sqlite:///app.db", connect_args={"timeout": 30})


@event.listens_for(engine, "connect")
def set_up(driver_connection, _record):
    driver_connection.execute("PRAGMA journal_mode = WAL")
    driver_connection.execute("PRAGMA synchronous = FULL")


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[int]


with engine.begin() as conn:
    relay.migrate(conn)
    Base.metadata.create_all(conn)


def place_order(order_id, total):
    with Session(engine) as session, relay.transaction(session):
        session.add(Order(id=order_id, total=total))
        relay.enqueue(session, "orders.created", {"id": order_id}, key=f"order-{order_id}")
        if total > 100:
            raise ValueError("card declined")


place_order(1, 30)  # The order and its message are committed.
try:
    place_order(2, 500)  # Both are rolled back.
except ValueError as error:
    print(error)
