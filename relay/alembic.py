"""Keeping Alembic's autogenerate away from the relay's tables, which no model describes."""

from collections.abc import Mapping
from typing import Any

__all__ = ["include_name"]


def include_name(name: str | None, type_: str, parent_names: Mapping[Any, str | None]) -> bool:
    """For `context.configure(include_name=...)`. It hides each table and index named `relay_*`.

    The prefix decides, because a later daemon adds tables that this library does not know.
    """
    return not (type_ in ("table", "index") and (name or "").startswith("relay_"))
