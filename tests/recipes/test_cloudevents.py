"""The `cloudevents` package has no NATS binding. Its HTTP binding is the check, which has the same
headers but for the content type."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import pytest
from cloudevents.core.bindings import http
from cloudevents.core.v1.event import CloudEvent
from hypothesis import given
from hypothesis import strategies as st

import relay
from relay import cloudevents
from relay.cloudevents import Event
from relay.outbox import wire
from tests.support import outbox

NOON = datetime(2026, 1, 31, 13, tzinfo=timezone(timedelta(hours=1)))
EVENT = Event(
    "com.example.order.created",
    "/shops/köln",
    {"id": 1, "total": "9 €"},
    id="order-1",
    time=NOON,
    subject='100% "new" 😀',
    datacontenttype="application/json",
    dataschema="https://example.com/order.json",
    extensions={"tenant": "acme inc"},
)
HEADERS = cloudevents.encode(EVENT)[0]


def test_the_package_reads_the_event_that_reaches_the_stream(conn, relayed):
    with relay.transaction(conn):
        message_id = cloudevents.enqueue(
            conn, "orders.created", EVENT, key="order-1", headers={"Region": "eu"}
        )
    [message] = relayed()
    assert (message.message_id, message.headers["Region"]) == (message_id, "eu")
    assert outbox.row(conn, 1)["key"] == "order-1"
    assert cloudevents.decode(message.headers, message.data) == EVENT

    headers = dict(message.headers)
    headers["content-type"] = headers.pop("ce-datacontenttype")
    theirs = http.from_binary_event(http.HTTPMessage(headers, message.data))
    assert theirs.get_data() == EVENT.data
    assert theirs.get_attributes() == {
        "specversion": "1.0",
        "id": "order-1",
        "source": "/shops/köln",
        "type": "com.example.order.created",
        "subject": '100% "new" 😀',
        "time": NOON,
        "datacontenttype": "application/json",
        "dataschema": "https://example.com/order.json",
        "tenant": "acme inc",
    }


def test_an_event_that_the_package_wrote_is_read():
    names = ("id", "source", "type", "time", "subject", "datacontenttype", "dataschema")
    attributes = {name: getattr(EVENT, name) for name in names} | {"specversion": "1.0"}
    message = http.to_binary_event(CloudEvent(attributes | {"tenant": "acme inc"}, EVENT.data))
    message.headers["ce-datacontenttype"] = message.headers.pop("content-type")
    assert cloudevents.decode(message.headers, message.body) == EVENT


@pytest.mark.parametrize(
    "headers", [None, {"content-type": "Application/CloudEvents+JSON; charset=utf-8"}, {"A": "b"}]
)
@pytest.mark.parametrize(
    ("content_type", "data", "read"),
    [
        ("application/json", EVENT.data, EVENT.data),
        ("image/png", b"\xff\0", b"\xff\0"),
        ("text/plain", "é", "é".encode()),
        ("application/json", None, None),
    ],
)
def test_a_structured_event_that_the_package_wrote_is_read(headers, content_type, data, read):
    names = ("id", "source", "type", "time", "subject", "dataschema")
    attributes = {name: getattr(EVENT, name) for name in names}
    attributes |= {"specversion": "1.0", "datacontenttype": content_type, "n": 1, "ok": True}
    body = http.to_structured_event(CloudEvent(attributes, data)).body
    expected = replace(
        EVENT, datacontenttype=content_type, data=read, extensions={"n": "1", "ok": "true"}
    )
    assert cloudevents.decode(headers, body) == expected


def structured(**changes):
    members = {"specversion": "1.0", "id": "1", "source": "/a", "type": "t"}
    return json.dumps(members | changes).encode()


def test_a_structured_event_may_have_nulls_and_no_content_type():
    event = cloudevents.decode({}, structured(subject=None, data="text"))
    assert event == Event("t", "/a", "text", id="1", time=None)


def test_events_of_two_sources_with_one_id_both_arrive(conn, relayed):
    for source in ("/a", "/b"):
        cloudevents.enqueue(conn, "orders.x", replace(EVENT, source=source), standalone=True)
    assert [message.headers["ce-source"] for message in relayed()] == ["/a", "/b"]


def test_values_are_written_as_the_binding_says():
    extensions = {"n": -7, "flag": True, "raw": b"\xff\x00", "at": NOON}
    headers, _ = cloudevents.encode(replace(EVENT, extensions=extensions))
    assert headers["ce-subject"] == "100%25%20%22new%22%20%F0%9F%98%80"
    written = [headers[f"ce-{name}"] for name in extensions]
    assert written == ["-7", "true", "/wA=", "2026-01-31T12:00:00Z"]


@pytest.mark.parametrize(
    ("data", "declared", "body", "sent_type", "read"),
    [
        (None, None, b"", None, None),
        ("é", None, '"é"'.encode(), "application/json", "é"),
        (0, None, b"0", "application/json", 0),
        ("é", "text/plain", "é".encode(), "text/plain", "é".encode()),
        (b"\xff", None, b"\xff", None, b"\xff"),
        (b"[1]", "application/json", b"[1]", "application/json", [1]),
        ([1], "application/ld+json; v=1", b"[1]", "application/ld+json; v=1", [1]),
    ],
)
def test_data_is_sent_as_its_type_says(data, declared, body, sent_type, read):
    headers, sent = cloudevents.encode(Event("t", "/s", data, datacontenttype=declared))
    event = cloudevents.decode(headers, sent)
    assert (sent, event.datacontenttype, event.data) == (body, sent_type, read)


@given(st.text(st.characters(exclude_categories=["Cc", "Cs"]), min_size=1))
def test_any_text_survives_the_headers(text):
    headers, body = cloudevents.encode(replace(EVENT, subject=text))
    assert wire.check_headers(headers) == headers
    assert cloudevents.decode(headers, body).subject == text


def test_other_producers_spellings_are_read():
    headers = {name.title(): value for name, value in HEADERS.items()}
    headers |= {"Ce-Subject": r'"a \"b\" %c3%a9"', "Ce-Time": "2026-01-31t12:00:00.000000001z"}
    event = cloudevents.decode(headers, b"")
    assert (event.subject, event.time) == ('a "b" é', datetime(2026, 1, 31, 12, tzinfo=UTC))


@pytest.mark.parametrize(
    "change",
    [
        {"type": ""},
        {"source": None},
        {"id": 7},
        {"subject": "a\nb"},
        {"time": NOON.replace(tzinfo=None)},
        {"data": float("nan")},
        {"data": "\ud800"},
        {"datacontenttype": "text/xml"},
        {"extensions": ["a"]},
        {"extensions": {"Not-Lower": 1}},
        {"extensions": {"id": "other"}},
        {"extensions": {"n": 2**31}},
        {"extensions": {"n": 1.5}},
    ],
    ids=ascii,
)
def test_an_event_that_breaks_the_specification_is_refused(change, conn):
    with pytest.raises(relay.InvalidMessage, match="; "):
        cloudevents.enqueue(conn, "orders.x", replace(EVENT, **change), standalone=True)
    assert outbox.count(conn, "pending") == 0


def test_a_header_cannot_replace_an_attribute(conn):
    with pytest.raises(relay.InvalidMessage, match="extensions"):
        cloudevents.enqueue(conn, "orders.x", EVENT, headers={"CE-id": "2"}, standalone=True)


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (None, b""),
        ({"Content-Type": "application/cloudevents+json"}, b"{}"),
        (HEADERS | {"ce-specversion": "0.3"}, b""),
        (HEADERS | {"ce-id": ""}, b""),
        (HEADERS | {"ce-time": "yesterday"}, b""),
        (HEADERS | {"ce-subject": "%C0%A0"}, b""),
        (HEADERS, b"{"),
        ({"Content-Type": "application/cloudevents-batch+json"}, b"[]"),
        (None, structured(id=1)),
        (None, structured(tenant={})),
        (None, structured(data_base64="!")),
        (None, structured(data_base64="", data=1)),
    ],
)
def test_a_message_that_is_no_event_is_refused(headers, body):
    with pytest.raises(relay.InvalidMessage, match="; "):
        cloudevents.decode(headers, body)


def test_the_helper_loads_no_other_library(python):
    code = "import json, sys, relay.cloudevents; print(json.dumps(list(sys.modules)))"
    loaded = set(json.loads(python("-c", code)))
    assert not loaded & {"nats", "cloudevents", "click", "opentelemetry", "prometheus_client"}
