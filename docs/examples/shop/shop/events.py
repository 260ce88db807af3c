"""The bodies of the messages, which the producer and the consumer share."""

from decimal import Decimal

from pydantic import BaseModel


class OrderPlaced(BaseModel):
    id: int
    total: Decimal


class OrderCancelled(BaseModel):
    id: int
