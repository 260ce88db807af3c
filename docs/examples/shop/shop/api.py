from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request
from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from relay import aio

from .database import Invoice, Order, open_database
from .events import OrderCancelled, OrderPlaced


@asynccontextmanager
async def lifespan(_app: FastAPI):
    async with open_database() as sessions:
        yield {"sessions": sessions}


async def new_session(request: Request):
    async with request.state.sessions() as session:
        yield session


app = FastAPI(lifespan=lifespan)
Session = Annotated[AsyncSession, Depends(new_session)]


class NewOrder(BaseModel):
    item: str
    total: Decimal = Field(gt=0, max_digits=12, decimal_places=2)


@app.post("/orders", status_code=201)
async def place_order(new: NewOrder, session: Session):
    async with aio.transaction(session):
        order = Order(item=new.item, cents=int(new.total * 100))
        session.add(order)
        await session.flush()  # This gives the order its id.
        placed = OrderPlaced(id=order.id, total=new.total)
        await aio.enqueue(session, "orders.placed", placed, key=order.id)
    return {"id": order.id}


@app.post("/orders/{order_id}/cancel", status_code=204)
async def cancel_order(order_id: int, session: Session):
    async with aio.transaction(session):
        order = await session.get(Order, order_id)
        if order is None or order.cancelled:
            raise HTTPException(404, "there is no such open order")
        order.cancelled = True
        await aio.enqueue(session, "orders.cancelled", OrderCancelled(id=order.id), key=order.id)


@app.get("/invoices")
async def list_invoices(session: Session):
    invoices = await session.scalars(select(Invoice).order_by(Invoice.order_id))
    return [{"order": one.order_id, "cents": one.cents, "void": one.void} for one in invoices]
