"""Measures how long this rank works in each step, outside its waits for other ranks."""

import collections
import math
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch

from inprocess._interfaces.participant import Context, Participant
from inprocess._membership.protocol import messages as m
from inprocess._os import marks
from inprocess._torch import cuda, patch_table
from inprocess._torch.patches import Patches, uncompiled
from inprocess._torch.steps import StepListener

_STEPS, _RANKS_FOR_A_STEP, _SHORTEST_WINDOW = 10, 64, 0.05
"""A window has that many steps. In a large job or a fast loop it has more, to spare messages."""
_MOST_EVENTS, _MOST_UNREAD = 128, 256
"""A step may record that many events, and twice as many more for each second that it lasts."""

Stamp = Any
"""A time on the host, or an event on the GPU's stream."""


class PaceMeter(Participant, StepListener):
    """Stamps the ends of each step and of each wait, and reports on every window of steps.

    A GPU runs behind the host, so there the stamps are events, which are read once they have
    passed.
    """

    def __init__(self, patches: Patches, say: Callable[[m.Pace], None]) -> None:
        self._say, self._thread = say, 0
        self._stamps: list[Stamp] = []
        """The start of this step, and both ends of each wait in it. Empty while none is timed."""
        self._hooks: list[Any] = []
        self._kind: int | None = None
        self._device: int | None = None
        self._stream: torch.cuda.Stream | None = None
        """The one on which steps end. Only its waits hold the rank up."""
        self._most_events, self._stepped_at = _MOST_EVENTS, math.inf
        self._is_on = self._is_waiting = self._has_side_collectives = False
        patches.add(patch_table.PACE, wait=self._wait, ddp=self._watch_ddp)
        if torch.backends.cuda.is_built():
            patches.add(patch_table.GPU_PACE, collective=self._collective, join=self._join)

    def begin(self, context: Context) -> None:
        self._is_on = bool(context.plan and context.plan.local and context.store.world_size > 1)
        if self._is_on:
            self._context, self._thread, self._kind = context, threading.get_ident(), None
            self._unread: collections.deque[list[Stamp]] = collections.deque(maxlen=_MOST_UNREAD)
            self._window: list[tuple[float, float]] = []
            self._length = max(_STEPS, context.store.world_size // _RANKS_FOR_A_STEP)
            self._opened_at, self._device = time.monotonic(), None
            context.steps.listen(self)

    def release(self, aborted: bool) -> None:
        self._is_on, self._stamps, self._is_waiting = False, [], False
        self._stream, self._has_side_collectives, self._stepped_at = None, False, math.inf
        vars(self).pop("_context", None)
        vars(self).pop("_unread", None)
        while self._hooks:
            self._hooks.pop().remove()

    def committing(self) -> None:
        """The commit is not the rank's own work."""
        self._enter()

    def stepped(self) -> None:
        if not self._is_on or threading.get_ident() != self._thread:
            return  # Any thread may ping, also once the attempt is over.
        if self._kind is None:
            self._kind, self._device = self._work(), cuda.own_device()
        if self._device is not None:
            self._prepare_device()
        stamps, self._is_waiting = self._stamps, False
        self._stamps = [] if (now := self._stamp()) is None else [now]
        if stamps and now is not None:
            self._unread.append([*stamps, *[now] * (1 + (len(stamps) % 2 == 0))])
        while (
            self._unread
            and now is not None
            and (self._device is None or self._unread[0][-1].query())
        ):
            self._read(self._unread.popleft())

    @uncompiled
    def _prepare_device(self) -> None:
        before, self._stepped_at = self._stepped_at, time.monotonic()
        self._most_events = int(_MOST_EVENTS * (1 + 2 * max(self._stepped_at - before, 0)))
        self._stream = torch.cuda.current_stream(self._device)

    def _work(self) -> int:
        """Equal for ranks that should take equally long: those of one stage and the same shapes."""
        layout, shapes = self._context.setup.layout, sorted(self._context.steps.shapes())
        stage = layout.coordinates(self._context.state.rank).pp if layout else 0
        return zlib.crc32(repr((stage, shapes)).encode())

    def _read(self, stamps: list[Stamp]) -> None:
        if self._device is not None:
            stamps = [stamps[0].elapsed_time(event) / 1000 for event in stamps]
        self._window.append((sum(stamps[1::2]) - sum(stamps[::2]), stamps[-1] - stamps[0]))
        if (
            len(self._window) >= self._length
            and time.monotonic() > self._opened_at + _SHORTEST_WINDOW
        ):
            work, steps = map(sorted, zip(*self._window, strict=True))
            self._window, self._opened_at, count = [], time.monotonic(), len(work)
            self._say(
                m.Pace(self._kind or 0, work[count // 4], work[count // 2], steps[count // 2])
            )

    @uncompiled
    def _stamp(self) -> Stamp:
        """`None` while a CUDA graph is being captured."""
        if self._device is None:
            return time.perf_counter()
        if torch.cuda.is_current_stream_capturing():
            return None
        (event := torch.cuda.Event(enable_timing=True)).record(self._stream)
        return event

    def _enter(self) -> bool:
        """Returns whether a wait is now being timed, which is not inside another."""
        if not self._stamps or self._is_waiting:
            return False
        self._is_waiting = True
        self._add_stamp()
        return True

    def _leave(self) -> None:
        self._is_waiting = False
        if self._stamps:
            self._add_stamp()

    def _add_stamp(self) -> None:
        is_costly = self._device is not None and len(self._stamps) > self._most_events
        if is_costly or (now := self._stamp()) is None:
            self._stamps = []  # This step is not measured.
        else:
            self._stamps.append(now)

    @uncompiled
    @marks.waiting
    def _wait(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        is_timed = self._holds_step_up() and self._enter()
        result = wrapped(*args, **kwargs)
        if is_timed:
            self._leave()
        return result

    @uncompiled
    def _holds_step_up(self) -> bool:
        """Whether a wait here is the step's. On a GPU, the backward pass has its own thread."""
        if not self._stamps:
            return False
        if threading.get_ident() != self._thread and torch._C._current_graph_task_id() < 0:
            return False
        is_aside = self._stream is not None and (
            torch.cuda.current_stream(self._device) != self._stream
        )
        self._has_side_collectives |= is_aside
        return not is_aside

    @uncompiled
    def _collective(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        """One that blocks is queued on the current stream, and has no `wait`."""
        if self._stream is None or kwargs.get("async_op"):
            return wrapped(*args, **kwargs)
        return self._wait(wrapped, instance, args, kwargs)

    @uncompiled
    def _join(self, wrapped: Any, stream: Any, args: Any, kwargs: Any) -> Any:
        """FSDP runs its collectives on other streams, and waits for their events.

        Where there are none, a wait for another stream is for the rank's own work, such as a copy.
        """
        if self._has_side_collectives and stream == self._stream:
            return self._wait(wrapped, stream, args, kwargs)
        return wrapped(*args, **kwargs)

    def _watch_ddp(self, wrapped: Any, ddp: Any, args: Any, kwargs: Any) -> Any:
        """DDP waits in C++, in a callback that it queues for the end of the backward pass."""
        result, parameters = wrapped(*args, **kwargs), args[0] if args else kwargs["parameters"]
        if self._is_on and parameters and not getattr(ddp, "_use_python_reducer", False):
            with torch.enable_grad():
                node = torch.autograd.graph.get_gradient_edge(parameters[-1]).node
            self._hooks.append(node.register_prehook(self._before_gradient))
        return result

    def _before_gradient(self, gradients: object) -> None:
        """This comes ahead of DDP's queueing, and what `first` queues runs after all the others."""
        if torch.compiler.is_compiling() or not self._stamps:
            return
        queue = torch.autograd.Variable._execution_engine.queue_callback

        def first() -> None:
            if self._enter():
                queue(self._leave)

        queue(first)
