"""Serves the job's figures to Prometheus. One process of each host holds the port."""

import contextlib
import hashlib
import logging
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric

from inprocess._membership.protocol import accounts
from inprocess._membership.protocol import messages as m
from inprocess._os import addresses
from inprocess._os.threads import Task

_RETRY, _LONGEST_REQUEST, _MOST_SCRAPERS = 0.05, 5.0, 16
_FAILURES_TO_WARN = 20
"""A dying process may free the lock ahead of the port."""
_CAUSES = "exception", "hang", "loss", "planned", "numerics"


class MetricsServer:
    """Takes the port when no other process of the job has it. `figures` asks the coordinator."""

    def __init__(
        self, address: str, port: int, job: str, figures: Callable[[], m.Figures | None]
    ) -> None:
        self._at, self._figures, self._failures = (address, port), figures, 0
        self._name = "\0inprocess-" + hashlib.sha256(f"{job} {address} {port}".encode()).hexdigest()
        self._sockets: list[socket.socket] = []
        self._closing, self._task = threading.Event(), Task("metrics")
        self._task.submit(self._run)

    def descriptors(self) -> list[int]:
        return [sock.fileno() for sock in self._sockets]

    def close(self) -> None:
        self._closing.set()
        self._task.wait(_LONGEST_REQUEST)

    def collect(self) -> Iterator[Metric]:
        if figures := self._figures():
            yield from render(figures)

    def _run(self) -> None:
        """The name is a lock that the kernel frees at a death. It tells a mate from a stranger."""
        with socket.socket(socket.AF_UNIX) as lock:
            self._sockets = [lock]
            while not _binds(lock, self._name):
                if self._closing.wait(_RETRY):
                    return
            while not self._serve(lock) and not self._closing.wait(_RETRY):
                pass

    def _serve(self, lock: socket.socket) -> bool:
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        handler = MetricsHandler.factory(registry)
        try:
            server = _Server(self._at, handler)
        except OSError as error:
            self._failures += 1
            if self._failures == _FAILURES_TO_WARN:
                text = "inprocess: no metrics are served until port %d of %s can be used: %s."
                logging.getLogger("inprocess").warning(text, *self._at[::-1], error.strerror)
            return False
        with server:
            self._sockets = [lock, server.socket]
            while not self._closing.is_set():
                server.handle_request()
        self._sockets = []
        return True


class _Server(socketserver.ThreadingTCPServer):
    """Bounds what scrapers can take. The oldest connection makes way for a new one."""

    allow_reuse_address, timeout, request_queue_size = True, 0.2, 64

    def __init__(self, at: tuple[str, int], handler: Any) -> None:
        self.address_family = addresses.family(at[0])
        self._open: list[socket.socket] = []
        super().__init__(at, handler)

    def verify_request(self, request: Any, client_address: object) -> bool:
        request.settimeout(_LONGEST_REQUEST)
        self._open = [*(sock for sock in self._open if sock.fileno() >= 0), request]
        self._hang_up(self._open[:-_MOST_SCRAPERS])
        return True

    def handle_error(self, request: object, client_address: object) -> None:
        logging.getLogger("inprocess").debug("inprocess: a scrape failed.", exc_info=True)

    def server_close(self) -> None:
        self._hang_up(self._open)
        super().server_close()

    def _hang_up(self, requests: Iterable[socket.socket]) -> None:
        for request in requests:
            with contextlib.suppress(OSError):
                request.shutdown(socket.SHUT_RDWR)


def _binds(sock: socket.socket, name: str) -> bool:
    try:
        sock.bind(name)
    except OSError:
        return False
    return True


class _Series(NamedTuple):
    """One metric of a replica group. With `labels`, `read` gives a value for each set of them."""

    kind: Any
    name: str
    text: str
    read: Callable[[m.GroupFigures], Any]
    labels: tuple[str, ...] = ()


def _last_progress(group: m.GroupFigures) -> float | None:
    account = group.account
    return account.stepped_at or account.at - accounts.elapsed(account.seconds) or None


_SERIES = [
    _Series(
        Counter,
        "restarts",
        "Restarts, by the cause of each.",
        lambda g: {(cause,): g.restarts.get(cause, 0) for cause in _CAUSES},
        ("cause",),
    ),
    _Series(
        Counter,
        "goodput_seconds",
        "Time in steps that have ended.",
        lambda g: g.account.seconds.get("steps", 0.0),
    ),
    _Series(
        Counter,
        "lost_seconds",
        "The part of the goodput that a restart has since thrown away.",
        lambda g: g.account.seconds.get("lost_steps", 0.0),
    ),
    _Series(
        Counter,
        "badput_seconds",
        "Time outside steps, by its cause.",
        lambda g: {(cause,): g.account.seconds.get(cause, 0.0) for cause in accounts.BADPUT},
        ("cause",),
    ),
    _Series(Gauge, "step", "The last step that has ended.", lambda g: g.account.step),
    _Series(
        Gauge,
        "last_progress_timestamp_seconds",
        "When the last step ended or, before the first, when the job began.",
        _last_progress,
    ),
    _Series(
        Gauge,
        "checkpoint_age_seconds",
        "Since the last checkpoint was written.",
        lambda g: max(time.time() - g.account.saved_at, 0) if g.account.saved_at else None,
    ),
    _Series(
        HistogramMetricFamily,
        "step_duration_seconds",
        "The time of each step.",
        lambda g: (g.account.step_times, accounts.STEP_BOUNDS),
    ),
    _Series(
        HistogramMetricFamily,
        "outage_duration_seconds",
        "From the last step before a fault to the end of the first after it.",
        lambda g: (g.account.outages, accounts.OUTAGE_BOUNDS),
    ),
    _Series(
        Gauge,
        "straggler_slowdown_ratio",
        "How many times as long a slow rank works as its peers.",
        lambda g: {(str(one.rank), one.host): one.slowness.factor for one in g.stragglers},
        ("rank", "host"),
    ),
    _Series(
        Gauge,
        "straggler_cost_ratio",
        "The share of each step that the job waits for a slow rank.",
        lambda g: {(str(one.rank), one.host): one.slowness.cost for one in g.stragglers},
        ("rank", "host"),
    ),
]


def render(figures: m.Figures) -> Iterator[Metric]:
    """The series of a job with replica groups have the label `group`."""
    is_named = any(group.name for group in figures.groups)
    for kind, name, text, read, labels in _SERIES:
        family = kind(f"inprocess_{name}", text, labels=["group"] * is_named + list(labels))
        for group in figures.groups:
            for key, value in read(group).items() if labels else [((), read(group))]:
                if value is not None:
                    _add(family, [group.name] * is_named + list(key), value)
        yield family
    ranks = Gauge("inprocess_ranks", "Launch ranks, by role and health.", labels=["role", "health"])
    for role, health, count in figures.ranks:
        ranks.add_metric([role, health.lower()], count)
    yield ranks
    spares = sum(count for role, _, count in figures.ranks if role == "spare")
    yield Gauge("inprocess_spares", "The spares that are left.", spares)


def _add(family: Any, labels: list[str], value: Any) -> None:
    if not isinstance(family, HistogramMetricFamily):
        family.add_metric(labels, value)
        return
    histogram, bounds = value
    edges = [*map(str, map(float, bounds)), "+Inf"]
    counts = [sum(n for i, n in histogram.buckets.items() if i <= at) for at in range(len(edges))]
    family.add_metric(labels, list(zip(edges, counts, strict=True)), histogram.total)
