"""CloudEvents 1.0 in the NATS binding's binary mode: attributes in `ce-` headers, data in the body.

event = cloudevents.Event("com.example.order.created", "/shop", {"id": 1})
cloudevents.enqueue(conn, "orders.created", event, key="order-1")

event = cloudevents.decode(message.headers, message.data)
"""

import base64
import json
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, unquote

from relay.errors import InvalidMessage
from relay.outbox import enqueue as outbox
from relay.outbox import wire
from relay.sqlite.handle import Connection

__all__ = ["Event", "decode", "encode", "enqueue"]

_BYTES = bytes | bytearray | memoryview
_PREFIX = "ce-"
_VERSION = "1.0"
_STRUCTURED_TYPE = "application/cloudevents"
_REQUIRED = ("id", "source", "type")
_OPTIONAL = ("subject", "datacontenttype", "dataschema")
_RESERVED = {*_REQUIRED, *_OPTIONAL, "specversion", "time", "data"}
# Printable ASCII goes as it is, but for the two characters that the encoding itself uses.
_PLAIN = bytes(range(0x21, 0x7F)).decode().replace('"', "").replace("%", "")
_NOT_IN_A_STRING = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_JSON_TYPE = re.compile(r"\s*[^/;]+/([^;]+\+)?json\s*(;.*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Event:
    """One event. The fields have the names that the specification gives its attributes.

    `data` is bytes, which are sent as they are, or else a JSON value. Text is a JSON string unless
    `datacontenttype` names a type that is not JSON. Extensions travel, and arrive, as text.
    """

    type: str
    source: str
    data: Any = None
    _: KW_ONLY
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    time: datetime | None = field(default_factory=lambda: datetime.now(UTC))
    subject: str | None = None
    datacontenttype: str | None = None
    dataschema: str | None = None
    extensions: Mapping[str, str | int | bool | bytes | datetime] = field(default_factory=dict)


def enqueue(
    conn: Connection,
    subject: str,
    event: Event,
    *,
    key: outbox.Key | None = None,
    headers: outbox.Headers | None = None,
    message_id: outbox.MessageId | None = None,
    deliver_at: datetime | None = None,
    standalone: bool = False,
) -> str:
    """`relay.enqueue` for an event. `subject` is the NATS subject, and not the event's own.

    The event's id is unique only within its source, so it is not the message id unless you pass
    it as that.
    """
    attributes, body = encode(event)
    others = {} if headers is None else wire.check_headers(headers)
    if any(name.lower().startswith(_PREFIX) for name in others):
        raise InvalidMessage("headers has a ce-* name; put attributes in the event's extensions")
    return outbox.enqueue(
        conn,
        subject,
        body,
        key=key,
        headers=attributes | others,
        message_id=message_id,
        deliver_at=deliver_at,
        standalone=standalone,
    )


def encode(event: Event) -> tuple[dict[str, str], bytes]:
    """The headers and the body of the event's message."""
    if not isinstance(event, Event):
        raise InvalidMessage(f"event is a {type(event).__name__}; pass a relay.cloudevents.Event")
    attributes = {"specversion": _VERSION}
    for name in (*_REQUIRED, *_OPTIONAL):
        value = getattr(event, name)
        if value is not None or name in _REQUIRED:
            if not isinstance(value, str) or not value:
                raise InvalidMessage(f"the event's {name} is empty or not text; give it some")
            attributes[name] = _text(name, value)
    if event.time is not None:
        attributes["time"] = _timestamp("time", event.time)
    if not isinstance(event.extensions, Mapping):
        raise InvalidMessage('extensions is no mapping; pass one such as {"tenant": "acme"}')
    for name, value in event.extensions.items():
        if not isinstance(name, str) or not re.fullmatch("[a-z0-9]+", name) or name in _RESERVED:
            raise InvalidMessage(
                f"an extension is named {str(name)[:60]!a}; use lower-case letters and digits,"
                " and no name of the specification's own"
            )
        attributes[name] = _text(name, value)
    body = _body(event.data, event.datacontenttype)
    if event.data is not None and not isinstance(event.data, _BYTES):
        attributes.setdefault("datacontenttype", "application/json")
    return {_PREFIX + name: quote(text, _PLAIN) for name, text in attributes.items()}, body


def decode(headers: Mapping[str, str] | None, body: bytes) -> Event:
    """The event in a message, in binary or structured mode.

    Its data is parsed where its type is JSON, and else stays bytes.
    """
    given = {name.lower(): value for name, value in (headers or {}).items()}
    is_labelled = given.get("content-type", "").strip().lower().startswith(_STRUCTURED_TYPE)
    # Producers that were written before NATS had headers send the structured mode with no label.
    if is_labelled or _PREFIX + "specversion" not in given:
        return _from_document(body)
    attributes = {
        name.removeprefix(_PREFIX): _unescaped(name, value)
        for name, value in given.items()
        if name.startswith(_PREFIX)
    }
    return _event(attributes, _data(body, attributes.get("datacontenttype")), _PREFIX)


def _from_document(body: bytes) -> Event:
    members = None
    with suppress(ValueError, RecursionError):
        members = json.loads(bytes(body))
    if not isinstance(members, dict):
        raise InvalidMessage(
            "the message is no CloudEvent; send ce-* headers, or one event as a JSON object"
        )
    data, encoded = members.pop("data", None), members.pop("data_base64", None)
    attributes = {
        name: _attribute(name, value) for name, value in members.items() if value is not None
    }
    content_type = attributes.get("datacontenttype")
    if encoded is not None:
        if data is not None:
            raise InvalidMessage("the event has both data and data_base64; send only one")
        data = _data(_from_base64(encoded), content_type)
    elif isinstance(data, str) and content_type and not _JSON_TYPE.fullmatch(content_type):
        data = _body(data, content_type)
    return _event(attributes, data)


def _from_base64(encoded: Any) -> bytes:
    try:
        return base64.b64decode(encoded, validate=True)
    except (TypeError, ValueError):
        raise InvalidMessage("the event's data_base64 is not Base64; mend its producer") from None


def _attribute(name: str, value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int) and name not in _RESERVED:
        return wire.to_json(value)
    raise InvalidMessage(
        f"the event's {name[:60]!a} is a {type(value).__name__}; its producer must send text"
    )


def _event(attributes: dict[str, str], data: Any, prefix: str = "") -> Event:
    if attributes.pop("specversion", None) != _VERSION:
        raise InvalidMessage(
            f"the message has no {prefix}specversion of 1.0; send it as a CloudEvent of 1.0"
        )
    for name in _REQUIRED:
        if not attributes.get(name):
            raise InvalidMessage(f"the message has no {prefix}{name}; its producer must send one")
    time = attributes.pop("time", None)
    named = {name: attributes.pop(name) for name in (*_REQUIRED, *_OPTIONAL) if name in attributes}
    return Event(
        **named, data=data, time=None if time is None else _instant(time), extensions=attributes
    )


def _body(data: Any, content_type: str | None) -> bytes:
    if data is None:
        return b""
    if content_type is None or _JSON_TYPE.fullmatch(content_type):
        data = wire.to_json(data) if isinstance(data, str) else data
    elif not isinstance(data, _BYTES | str):
        raise InvalidMessage(f"data is not {content_type[:60]}; encode it, and pass bytes or text")
    body = wire.encode_body(data)
    return body.encode() if isinstance(body, str) else body


def _data(body: bytes, content_type: str | None) -> Any:
    if not body or content_type is None or not _JSON_TYPE.fullmatch(content_type):
        return bytes(body) or None
    try:
        return json.loads(bytes(body))
    except (ValueError, RecursionError):
        raise InvalidMessage(
            "the data is not the JSON that its datacontenttype promises; mend its producer"
        ) from None


def _text(name: str, value: object) -> str:
    if isinstance(value, str) and not _NOT_IN_A_STRING.search(value):
        return value
    if isinstance(value, int) and -(2**31) <= value < 2**31:
        return wire.to_json(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime):
        return _timestamp(name, value)
    raise InvalidMessage(
        f"CloudEvents cannot carry the value of {name[:60]}; use text without control characters,"
        " a 32-bit integer, a boolean, bytes or a datetime"
    )


def _timestamp(name: str, value: object) -> str:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidMessage(f"{name[:60]} is no datetime with a time zone; use datetime.now(UTC)")
    return value.astimezone(UTC).isoformat().replace("+00:00", "Z")


def _instant(text: str) -> datetime:
    with suppress(ValueError):
        if (instant := datetime.fromisoformat(text.upper())).tzinfo:
            return instant
    raise InvalidMessage("the event's time is not RFC 3339; send it as 2026-01-31T09:00:00Z")


def _unescaped(name: str, value: str) -> str:
    # The binding lets older producers send a quoted string.
    if len(value) > 1 and value[0] == value[-1] == '"':
        value = re.sub(r"\\(.)", r"\1", value[1:-1])
    try:
        return unquote(value, errors="strict")
    except UnicodeDecodeError:
        raise InvalidMessage(
            f"{name[:60]!a} is not percent-encoded UTF-8; mend its producer"
        ) from None
