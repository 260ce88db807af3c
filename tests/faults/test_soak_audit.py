from tests.soak import audit


def test_audit_finds_each_kind_of_damage(new_client):
    new_client.add_stream("SOAK", ["soak.>"])
    for body in (b"0 1", b"0 3", b"0 2", b"0 3", b"0 -4", b"1 1"):
        new_client.run(new_client.nc.jetstream().publish("soak.event", body))
    found = audit(new_client, {0: 5, 1: 1})
    assert found == {"stored": 6, "invented": 1, "repeated": 1, "out of order": 1, "lost": 2}
