"""The status page at `/`."""

from relay.daemon.active import ActiveRelay
from relay.daemon.http import Response
from relay.daemon.metrics import Metrics
from relay.daemon.settings import Settings
from relay.daemon.vitals import Vitals


class StatusPage:
    def __init__(self, settings: Settings, vitals: Vitals, metrics: Metrics) -> None:
        self._vitals = vitals

    async def run(self, relay: ActiveRelay) -> None:
        """Gathers what the page shows, on the loop, for as long as the relay is active."""

    def respond(self) -> Response:
        """Called in an HTTP thread, on a standby too. It runs no query."""
        return Response(200, f"{self._vitals.summary}\n".encode())
