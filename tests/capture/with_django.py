"""Django's own migration operations on `shop_order`, with writes after each."""

import sys

import django
from django.conf import settings
from django.db import connection, migrations, models
from django.db.migrations.state import ProjectState

settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[1]}}
)
django.setup()

FIELDS = [
    ("id", models.AutoField(primary_key=True)),
    ("code", models.TextField(null=True)),
    ("total", models.IntegerField(default=0)),
]
MIGRATIONS = [
    [migrations.CreateModel("Order", FIELDS)],
    [migrations.AddField("Order", "note", models.TextField(null=True))],
    [migrations.AlterField("Order", "total", models.FloatField(default=0))],
    [migrations.RenameField("Order", "note", "remark")],
    [migrations.AlterUniqueTogether("Order", {("code", "total")})],
    [migrations.AlterUniqueTogether("Order", set()), migrations.RemoveField("Order", "code")],
    [migrations.AddField("Order", "paid", models.BooleanField(default=False))],
]

state = ProjectState()
for operations in MIGRATIONS:
    migration = migrations.Migration("step", "shop")
    migration.operations = operations
    with connection.schema_editor() as editor:
        state = migration.apply(state, editor)
    orders = state.apps.get_model("shop", "Order").objects
    orders.bulk_create([orders.model() for _ in range(3)])
    orders.first().delete()
    orders.filter(id__gt=orders.first().id).update(total=models.F("total") + 1)
    input("migrated\n")
