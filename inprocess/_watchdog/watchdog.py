"""The thread that pushes the kernel timer back while the rank makes progress.

It does nothing that can block: no store call, logging, abort or hook.
"""

import contextlib
import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator

import attrs

from inprocess._watchdog.interrupt import Interrupter
from inprocess._watchdog.timer import Timer, timer
from inprocess.config import FaultToleranceConfig

_CTRL_C_PATIENCE = 0.5


@attrs.define(eq=False)
class Pulse:
    """What one piece of user code says of its progress."""

    pinged: float = 0.0
    step: int | None = None
    excused: int = 0
    """How many `disable_hang_protection()` blocks are open."""
    covered: bool = False
    """It waits for others, under a bound of its own."""


class Watchdog:
    def __init__(
        self,
        config: FaultToleranceConfig,
        interrupter: Interrupter,
        on_stall: Callable[[], None],
        on_ctrl_c: Callable[[], None],
    ) -> None:
        self.soft = config.soft_timeout or math.inf
        self.hard = config.hard_timeout or math.inf
        self._config, self._interrupter = config, interrupter
        self._on_stall, self._on_ctrl_c = on_stall, on_ctrl_c
        self._tick = min(1.0, self.soft / 10, self.hard / 10)
        self._lock = threading.Lock()
        self._pulse = Pulse()
        self._since = time.monotonic()
        self._asked: float | None = None
        self._frozen: float | None = None
        self._ctrl_c_at = math.inf
        self._held = self._closing = False
        self.ring = -1
        """Where Python writes the numbers of signals. A forked child must let go of it."""
        self._timers: list[tuple[Timer, float]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            bell, ring = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            self.ring = ring
            stack.callback(os.close, bell)
            stack.callback(os.close, ring)
            stack.enter_context(self._interrupter.installed(ring))
            self._make_timers(stack)
            thread = threading.Thread(
                target=self._run, args=(bell,), name="inprocess-watchdog", daemon=True
            )
            thread.start()
            try:
                yield
            finally:
                with self._lock:
                    self._closing = True
                os.write(ring, b"\0")
                thread.join()

    def watch(self, pulse: Pulse | None = None, *, thaw: bool = False) -> None:
        """Starts the clock afresh, for `pulse` if given."""
        with self._lock:
            self._pulse, self._since = pulse or self._pulse, time.monotonic()
            self._frozen = None if thaw else self._frozen
            self._push(self._since)

    def hold(self, held: bool) -> None:
        """Another rank is excused, so this one may be waiting for it."""
        if held != self._held:
            with self._lock:
                self._held, self._since = held, time.monotonic()
                self._push(self._since)

    def excuse(self, pulse: Pulse, change: int) -> bool:
        """Returns whether that suspended the timeouts or brought them back."""
        with self._lock:
            before, pulse.excused = pulse.excused, max(0, pulse.excused + change)
            if changed := bool(before) != bool(pulse.excused):
                self._since = time.monotonic()
                self._frozen = None if self._frozen is None else self._since
                self._push(self._since)
            return changed

    def freeze(self) -> float:
        """From now on nothing counts as progress. Returns the time left until the kill."""
        with self._lock:
            now = time.monotonic()
            self._frozen = self._progress(now)
            return self._frozen + self.hard - now

    def fence(self, at: float) -> None:
        with self._lock:
            if not self._closing:
                self._fence.set(at)

    def idle(self) -> float:
        now = time.monotonic()
        return now - self._progress(now)

    def blocked(self) -> float:
        """Seconds without a bytecode, whatever excuses it."""
        running = self._asked is None or self._interrupter.answered
        return 0.0 if running else time.monotonic() - (self._asked or 0.0)

    def _make_timers(self, stack: contextlib.ExitStack) -> None:
        first, grace = self._config.rank_termination_signal, self._config.termination_grace_time
        self._fence = stack.enter_context(timer())
        self._timers = [(stack.enter_context(timer(first)), 0.0)]
        if first != signal.SIGKILL:
            self._timers.append((stack.enter_context(timer()), grace))

    def _progress(self, now: float) -> float:
        pulse = self._pulse
        if pulse.excused:
            return now
        if self._frozen is not None:
            return self._frozen
        if pulse.covered or self._held:
            return now
        answered = self._interrupter.answered and self._interrupter.on_main
        ran = now if self._asked is None or answered else self._asked
        return max(self._since, min(ran, pulse.pinged or now))

    def _push(self, now: float) -> None:
        if self._closing:
            return
        # A tick is added because the rank may go on making progress until just before the next.
        at = math.inf if self._pulse.excused else self._progress(now) + self.hard + self._tick
        for kernel_timer, delay in self._timers:
            kernel_timer.set(at + delay)

    def _run(self, bell: int) -> None:
        poller = select.poll()
        poller.register(bell, select.POLLIN)
        next_tick = 0.0
        while not self._closing:
            if poller.poll(max(0.0, next_tick - time.monotonic()) * 1000):
                self._hear(os.read(bell, 4096))
            if (now := time.monotonic()) >= next_tick:
                next_tick = self._check(now)

    def _hear(self, signals: bytes) -> None:
        if (
            signal.SIGINT in signals
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            self._ctrl_c_at = min(self._ctrl_c_at, time.monotonic() + _CTRL_C_PATIENCE)
            self._interrupter.probe()

    def _check(self, now: float) -> float:
        with self._lock:
            ran = self._interrupter.progressed()
            self._asked = now if ran or self._asked is None else self._asked
            self._interrupter.probe()
            self._push(now)
            stalls_at = self._progress(now) + self.soft
        if ran:
            self._ctrl_c_at = math.inf
        elif now >= self._ctrl_c_at:  # Blocked in C++, where no KeyboardInterrupt reaches it.
            self._ctrl_c_at = math.inf
            self._on_ctrl_c()
        if now >= stalls_at and self._frozen is None:
            self._on_stall()
        return min(now + self._tick, stalls_at if stalls_at > now else math.inf)
