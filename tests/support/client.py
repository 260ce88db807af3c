"""A synchronous NATS client for tests, which shares no code with the relay."""

import asyncio
import json
import threading
from dataclasses import dataclass

import nats
import nats.errors

from tests.support.waiting import until


@dataclass
class Stored:
    seq: int
    subject: str
    data: bytes
    headers: dict
    at_s: float

    @property
    def message_id(self):
        return self.headers.get("Nats-Msg-Id")


async def _ignore(_error):
    pass


class Client:
    """It follows a server through restarts. `options` go to `nats.connect`."""

    def __init__(self, url, **options):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        options = {"max_reconnect_attempts": -1, "reconnect_time_wait": 0.05, **options}
        self.nc = self.run(nats.connect(url.split(","), error_cb=_ignore, **options), timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def run(self, coroutine, timeout=None):
        """Run a coroutine that uses `self.nc`."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout)

    def close(self):
        async def close():
            await asyncio.wait([asyncio.create_task(self.nc.close())], timeout=1)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        self.run(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def api(self, operation, request=None):
        """The reply to a JetStream API call, tried until the server or cluster can answer."""

        def answered():
            body = b"" if request is None else json.dumps(request).encode()
            try:
                reply = json.loads(self.run(self.nc.request(f"$JS.API.{operation}", body, 2)).data)
            except nats.errors.Error:
                return None
            error = reply.get("error", {})
            is_electing = error.get("err_code") in (10005, 10008, 10118)
            # The server removes an account's folder after it has answered the deletion of its
            # last stream, which can be just as it makes the folder of the next.
            lost_folder = error.get("description") == "error creating store for stream"
            return None if is_electing or lost_folder else reply

        return until(answered)

    def add_stream(self, name, subjects, **config):
        reply = self.api(f"STREAM.CREATE.{name}", {"name": name, "subjects": subjects, **config})
        assert "error" not in reply, reply

    def update_stream(self, name, **changes):
        reply = self.api(f"STREAM.UPDATE.{name}", {**self.info(name)["config"], **changes})
        assert "error" not in reply, reply

    def drop_repeats_for_an_hour(self, name):
        """A slow machine can outlast the default window of two minutes."""
        self.update_stream(name, duplicate_window=3600 * 10**9)

    def delete_stream(self, name):
        assert self.api(f"STREAM.DELETE.{name}").get("success")

    def remake_stream(self, name, subjects, **config):
        self.delete_stream(name)
        self.add_stream(name, subjects, **config)

    def snapshot(self, stream):
        """With its consumers, as `nats stream backup` takes it."""
        chunks = self.listen(inbox := self.nc.new_inbox(), reply=b"")
        described = self.api(f"STREAM.SNAPSHOT.{stream}", {"deliver_subject": inbox})
        until(lambda: chunks and not chunks[-1].data)
        return {key: described[key] for key in ("config", "state")}, [each.data for each in chunks]

    def restore(self, stream, snapshot):
        described, chunks = snapshot
        subject = self.api(f"STREAM.RESTORE.{stream}", described)["deliver_subject"]
        replies = [self.run(self.nc.request(subject, chunk, 30)) for chunk in chunks]
        assert "error" not in json.loads(replies[-1].data)

    def info(self, stream):
        return self.api(f"STREAM.INFO.{stream}")

    def count(self, stream):
        """How many messages the stream holds: 0 while there is no such stream."""
        return self.info(stream).get("state", {}).get("messages", 0)

    def messages(self, stream):
        """Everything in the stream, in order."""
        found = []
        self.scan(stream, found.append)
        return found

    def scan(self, stream, visit):
        """Call `visit` with each stored message, in order, holding few in memory."""
        if (state := (info := self.info(stream))["state"])["messages"]:
            made = until(lambda: self._whole_reader(stream))
            end = made["num_pending"], state["last_seq"], info["config"]["num_replicas"] == 1
            self.run(self._pull(stream, made["name"], *end, visit))
            self.api(f"CONSUMER.DELETE.{stream}.{made['name']}")

    def _whole_reader(self, stream):
        """A consumer, or None if a cluster has put it on a replica that is still catching up."""
        info = self.info(stream)
        config = {"ack_policy": "explicit", "inactive_threshold": 30 * 10**9, "max_ack_pending": -1}
        config |= {"ack_wait": 3600 * 10**9, "mem_storage": True, "num_replicas": 1}
        if info["config"]["retention"] == "limits":
            config["ack_policy"] = "none"
            del config["max_ack_pending"]
        made = self.api(f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": config})
        assert "error" not in made, made
        if info["config"]["num_replicas"] == 1 or made["num_pending"] >= info["state"]["messages"]:
            return made
        self.api(f"CONSUMER.DELETE.{stream}.{made['name']}")
        return None

    async def _pull(self, stream, consumer, count, last_seq, is_alone, visit):
        """A damaged store counts messages that it cannot deliver."""
        inbox = self.nc.new_inbox()
        subscription = await self.nc.subscribe(inbox)
        while count:
            batch = min(count, 500)
            request = json.dumps({"batch": batch}).encode()
            await self.nc.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}", request, inbox)
            for _ in range(batch):
                queued = subscription.pending_msgs
                message = await subscription.next_msg(None if queued else 30)
                seq, at_s = message.metadata.sequence.stream, message.metadata.timestamp.timestamp()
                visit(Stored(seq, message.subject, message.data, message.headers or {}, at_s))
                count -= 1
                if seq >= last_seq and (is_alone or not message.metadata.num_pending):
                    count = 0
                    break
        await subscription.unsubscribe()

    def listen(self, subject, reply=None):
        """A list that fills with what a plain subscriber gets. It may answer each with `reply`."""
        heard = []

        async def hear(message):
            heard.append(message)
            if reply is not None and message.reply:
                await self.nc.publish(message.reply, reply)

        self.run(self.nc.subscribe(subject, cb=hear))
        self.run(self.nc.flush())
        self.run(self.nc.flush())
        return heard
