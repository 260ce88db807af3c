"""`relay reconcile` for databases that have sent the same ids."""

import pytest

from tests.support.processes import cli, cli_json

TEMPLATE = ("--subject-template", "orders.{database}.{subject}")


def remake(client):
    client.delete_stream("ORDERS")
    client.add_stream("ORDERS", ["orders.>"])


def sent(client):
    return sorted(
        (each.subject, each.headers.get("Relay-Database"), each.message_id, each.data)
        for each in client.messages("ORDERS")
    )


def counts(report):
    return report["present"], report["resent"]


@pytest.mark.parametrize("first", ["original", "copy"])
def test_a_copy_resends_what_it_inherited_as_the_original_would(tenants, flags, new_client, first):
    tenants.add("original", "inherited")
    cli("run", *flags, *TEMPLATE, "--once")
    tenants.add("copy", "its own", like=tenants.path("original"))
    cli("run", *flags, *TEMPLATE, "--once")
    before = sent(new_client)
    remake(new_client)
    assert counts(cli_json("reconcile", *flags[:4])) == (0, 3)
    cli("pause", "--databases", tenants.pattern)
    cli("resume", "--db", tenants.path(first))
    cli("run", *flags, *TEMPLATE, "--once")
    cli("resume", "--databases", tenants.pattern)
    cli("run", *flags, *TEMPLATE, "--once")
    assert sent(new_client) == before


def test_a_renamed_database_resends_under_its_new_name(tenants, flags, new_client):
    tenants.add("old", "1")
    cli("run", *flags, *TEMPLATE, "--once")
    [(_, _, message_id, _)] = sent(new_client)
    tenants.path("old").rename(tenants.path("new"))
    remake(new_client)
    cli("reconcile", *flags[:4])
    cli("run", *flags, *TEMPLATE, "--once")
    assert sent(new_client) == [("orders.new.orders.created", "new", message_id, b"1")]
