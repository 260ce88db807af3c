"""Migration operations."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django.db import router
from django.db.migrations.operations.base import Operation

from relay import capture
from relay.django.apps import has_outbox
from relay.errors import NotFound

# Django ignores a model's option whose name starts so.
_IS_CAPTURED = "_relay_captured"


class Capture(Operation):  # type: ignore[misc]
    """`relay.capture.add` for a model, such as `"shop.Order"`, and the names of its fields.

    Reversing a model's first one stops its capture. Reversing a later one keeps out what that one
    included, and uncovers nothing.
    """

    reduces_to_sql = False

    def __init__(
        self,
        model: str,
        *,
        backfill: bool = False,
        columns: Sequence[str] = (),
        exclude: Sequence[str] = (),
        include: Sequence[str] = (),
        prefix: str | None = None,
    ) -> None:
        self.model, self.backfill, self.prefix = model, backfill, prefix
        self.fields = {"columns": columns, "exclude": exclude, "include": include}

    def describe(self) -> str:
        return f"Capture the changes of {self.model}"

    def state_forwards(self, app_label: str, state: Any) -> None:
        self._options(app_label, state)[_IS_CAPTURED] = True

    def database_forwards(self, app_label: str, editor: Any, _from: Any, to_state: Any) -> None:
        if meta := self._meta(app_label, editor, to_state):
            lists = {option: _columns(meta, names) for option, names in self.fields.items()}
            table = meta.db_table
            capture.add(
                editor.connection, table, backfill=self.backfill, prefix=self.prefix, **lists
            )

    def database_backwards(self, app_label: str, editor: Any, _from: Any, to_state: Any) -> None:
        if not (meta := self._meta(app_label, editor, to_state)):
            return
        if _IS_CAPTURED in self._options(app_label, to_state):
            included = _columns(meta, self.fields["include"])
            capture.add(editor.connection, meta.db_table, exclude=included)
        else:
            with suppress(NotFound):
                capture.remove(editor.connection, meta.db_table)

    def _key(self, app_label: str) -> tuple[str, str]:
        label, _, name = self.model.rpartition(".")
        return label or app_label, name.lower()

    def _options(self, app_label: str, state: Any) -> Any:
        if self._key(app_label) not in state.models:
            raise NotFound(
                f"there is no model {self.model} at this point of the migrations; check its name,"
                " and depend on the migration that creates it"
            )
        return state.models[self._key(app_label)].options

    def _meta(self, app_label: str, editor: Any, state: Any) -> Any:
        """None for a database that lacks the model's table or an outbox."""
        model, alias = state.apps.get_model(*self._key(app_label)), editor.connection.alias
        is_here = has_outbox(alias) and router.allow_migrate_model(alias, model)
        return model._meta if is_here else None


def _columns(meta: Any, names: Sequence[str]) -> list[str]:
    columns = {field.name: field.column for field in meta.concrete_fields}
    return [columns.get(name, name) for name in ([names] if isinstance(names, str) else names)]
