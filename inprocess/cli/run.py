"""`inprocess run`: starts local ranks, and lets the rest live when one dies."""

import contextlib
import ctypes
import functools
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
import psutil

from inprocess._launch import OUTCOME_FILE
from inprocess.config import from_environment

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_HANDLED = {*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}
_GRACE = 30.0
_libc = ctypes.CDLL(None)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--nproc", type=click.IntRange(1, 1024), required=True, help="Ranks to start.")
@click.argument("script", type=click.Path(exists=True))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(nproc: int, script: str, arguments: tuple[str, ...]) -> None:
    """Runs SCRIPT as NPROC ranks on this host. Exits 0 if the job completed.

    Example: inprocess run --nproc 4 train.py --epochs 3
    """
    try:
        from_environment(os.environ)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    with tempfile.NamedTemporaryFile(prefix="inprocess-") as outcome:
        ranks = _Ranks(Path(outcome.name))
        try:
            ranks.start([sys.executable, "-u", script, *arguments], nproc)
            ranks.supervise()
        finally:
            _end_descendants()
        sys.exit(ranks.exit_code())


class _Ranks:
    def __init__(self, outcome: Path) -> None:
        self._outcome = outcome
        self._running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        self._codes: dict[int, int] = {}
        self._ended_by: int | None = None
        self._kill_at = self._sweep_at = math.inf

    def start(self, command: list[str], nproc: int) -> None:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # A signal that we were started ignoring, as under nohup, stays ignored.
        self._signals = {s for s in _HANDLED if signal.getsignal(s) is not signal.SIG_IGN}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        shared = _environment(nproc) | {OUTCOME_FILE: str(self._outcome)}
        for rank in range(nproc):
            process = subprocess.Popen(
                command,
                env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                start_new_session=True,  # Or a terminal's Ctrl-C would reach it twice.
                preexec_fn=functools.partial(_follow_parent, os.getpid(), mask),
            )
            self._running[process.pid] = rank, process

    def supervise(self) -> None:
        while self._running:
            info = signal.sigtimedwait(
                self._signals,
                min(max(min(self._kill_at, self._sweep_at) - time.monotonic(), 0), 60),
            )
            if info and info.si_signo != signal.SIGCHLD:
                self._pass_on(info.si_signo)
            self._reap()
            if (now := time.monotonic()) >= self._kill_at:
                self._kill_at = math.inf
                self._signal(signal.SIGKILL)
            if now >= self._sweep_at:
                self._sweep_at = math.inf
                if self._only_outcasts_run():
                    self._signal(signal.SIGKILL)

    def exit_code(self) -> int:
        """Ranks that the job went on without do not count. All that finished it must exit 0."""
        finishers = self._finishers()
        judged = self._codes if not finishers else {rank: self._codes[rank] for rank in finishers}
        failed = [code for code in judged.values() if code]
        if not failed and finishers != set():
            return 0
        if self._ended_by:
            return 128 + self._ended_by
        return next((code for code in reversed(failed) if code > 0), 1)

    def _finishers(self) -> set[int] | None:
        """Who completed the last wrapped call that any rank entered; `None` if none entered one."""
        lines = [line.split() for line in self._outcome.read_text().splitlines()]
        calls = Counter(int(rank) for rank, word in lines if word == "entered")
        if not calls:
            return None
        last, words = max(calls.values()), {int(rank): word for rank, word in lines}
        return {rank for rank, n in calls.items() if n == last and words[rank] == "completed"}

    def _pass_on(self, signum: int) -> None:
        again = signum == self._ended_by == signal.SIGINT
        self._signal(signal.SIGKILL if again else signum)
        if signum in _ENDING:
            self._ended_by = signum
            self._kill_at = min(self._kill_at, time.monotonic() + _GRACE)

    def _signal(self, signum: int) -> None:
        for pid in self._running:
            os.kill(pid, signum)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._running:
                    rank, process = self._running.pop(ended[0])
                    process.returncode = self._codes[rank] = os.waitstatus_to_exitcode(ended[1])
                    self._note_exit(rank, process)

    def _note_exit(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        if process.returncode < 0 and not self._ended_by:
            why = signal.strsignal(-process.returncode)
            click.echo(f"inprocess run: rank {rank} (pid {process.pid}) ended: {why}.", err=True)
        if self._only_outcasts_run():
            self._sweep_at = time.monotonic() + _GRACE

    def _only_outcasts_run(self) -> bool:
        finishers = self._finishers()
        return bool(finishers and finishers <= self._codes.keys())


def _environment(nproc: int) -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        defaults = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    defaults |= {"GLOO_SOCKET_IFNAME": "lo"} | ({"OMP_NUM_THREADS": "1"} if nproc > 1 else {})
    given = {name: value for name, value in os.environ.items() if value or name not in defaults}
    return defaults | given | {"WORLD_SIZE": str(nproc), "LOCAL_WORLD_SIZE": str(nproc)}


def _follow_parent(parent: int, mask: set[int | signal.Signals]) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _end_descendants() -> None:
    """As a subreaper, this process is the parent of whatever its ranks left behind."""
    deadline = time.monotonic() + 10
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=1)
