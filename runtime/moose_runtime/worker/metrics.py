"""Counts of a worker's runs, for Prometheus."""

from __future__ import annotations

from socketserver import BaseServer

from moose_runtime.errors import ConfigurationError
from moose_runtime.transport.addresses import listen_on_all, split_address
from moose_runtime.worker.admission import Admission

_SECONDS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)


class Metrics:
    """An HTTP server that answers /metrics from its creation until `stop`."""

    def __init__(self, listen: str, admission: Admission) -> None:
        import prometheus_client as prometheus  # only for workers that serve metrics

        registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._runs = prometheus.Counter("moose_runs", "Runs that have ended.", ["outcome"], registry=registry)
        self._bytes = prometheus.Counter("moose_sent_bytes", "Payload of runs that are done.", registry=registry)
        self._seconds = prometheus.Histogram("moose_run_seconds", "Of those runs.", buckets=_SECONDS, registry=registry)
        for name, places in (("running", admission.running), ("waiting", admission.waiting)):
            prometheus.Gauge(f"moose_runs_{name}", f"Runs {name} now.", registry=registry).set_function(places.__len__)
        for outcome in ("done", "failed", "refused"):
            self._runs.labels(outcome)

        def serve(address: str, port: int) -> tuple[BaseServer, int]:
            server, _ = prometheus.start_http_server(port, address, registry)
            return server, server.server_port

        host, port = split_address(listen)
        try:
            self._servers, port = listen_on_all(host, port, serve)
        except OSError as error:
            raise ConfigurationError(f"Cannot serve metrics on {listen}: {error.strerror}.") from None
        self.address = f"{host}:{port}"

    def count(self, outcome: str, seconds: float, payload_bytes: int) -> None:
        """Count a run that has ended. Only those that are done add to the time and the bytes."""
        self._runs.labels(outcome).inc()
        if outcome == "done":
            self._seconds.observe(seconds)
            self._bytes.inc(payload_bytes)

    def stop(self) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()
