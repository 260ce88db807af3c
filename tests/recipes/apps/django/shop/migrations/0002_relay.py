from django.db import migrations

import relay


def add_relay_tables(apps, schema_editor):
    relay.migrate(schema_editor.connection)


class Migration(migrations.Migration):
    dependencies = (("shop", "0001_initial"),)
    operations = (migrations.RunPython(add_relay_tables, migrations.RunPython.noop),)
