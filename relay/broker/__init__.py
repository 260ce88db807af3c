"""The only code that imports nats: connecting, publishing, streams and consumers."""
