"""`inprocess verify`: shows that faults do not change what a script computes."""

import math
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import attrs
import click
import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from inprocess import _text
from inprocess._verification.records import Committed, Plan, PlannedFault, Remembered
from inprocess.cli import _verdict
from inprocess.cli._arguments import command, module_option, wrap_option
from inprocess.cli._child import adopt_orphans
from inprocess.cli._verdict import FEWEST_COMMITS, Failure, VerifiedRun
from inprocess.cli._wording import counted

_WARNING = """\
The script runs three times. remember() gets a temporary checkpoint_dir, but whatever the script
writes by itself, such as logs and its own checkpoints, is really written."""


def _finite(context: click.Context, parameter: click.Parameter, value: float) -> float:
    if not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.option(
    "--nproc", type=click.IntRange(1, 1023), required=True, help="Ranks, without the added spare."
)
@click.option(
    "--commits", type=click.IntRange(FEWEST_COMMITS), default=12, help="Steps in each run, at most."
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1, max_open=True),
    default=1e-5,
    callback=_finite,
    help="The rounding allowed in one step, relative to a tensor's largest value.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=120,
    callback=_finite,
    help="The seconds that the start, or one step, may take.",
)
@wrap_option
@module_option
@click.argument("script", type=click.Path())
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def verify(
    nproc: int,
    commits: int,
    tolerance: float,
    timeout: float,
    wrap: bool,
    module: bool,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Checks that faults do not change what SCRIPT remembers.

    It runs a few steps twice without faults and once with them, and compares the state at each
    commit. It exits 0 if that is the same, 1 if it differs, and 2 if it cannot judge.

    Example: inprocess verify --nproc 2 train.py --epochs 3
    """
    if not module and not os.path.exists(script):
        raise click.BadParameter(f"Path {script!r} does not exist.", param_hint="'SCRIPT'")
    words = command(script, arguments, wrap=wrap, module=module)
    click.echo(_WARNING, err=True)
    adopt_orphans()
    for signum in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT:
        if signal.getsignal(signum) is not signal.SIG_IGN:
            signal.signal(signum, lambda signum, frame: sys.exit(128 + signum))
    try:
        with tempfile.TemporaryDirectory(prefix="inprocess-") as folder:
            os.mkdir(states := os.path.join(folder, "states"))
            plan = Plan(folder, states, False, nproc, commits, tolerance)
            click.echo(_Verification(plan, words, timeout).run())
    except OSError as error:
        click.echo(_verdict.cannot_judge(_text.exception(error)))
        sys.exit(2)
    except Failure as failure:
        click.echo(failure)
        sys.exit(failure.code)


@attrs.define
class _Verification:
    """The three runs."""

    _plan: Plan
    _command: Sequence[str]
    _timeout: float

    def run(self) -> str:
        """Returns the words for a pass, or raises `Failure`."""
        first = self._run(1, "with no fault", is_reference=True)
        _verdict.check_reference(first, self._timeout)
        commits, size = first.step, first.events(Remembered)[0].size
        second = self._run(2, "with no fault, again", commits=commits)
        unseeded = _verdict.check_repeat(second, self._timeout)
        third = self._run(3, "with faults", commits=commits, faults=_faults(commits, size))
        _verdict.check_faults(third, self._timeout, unseeded)
        return _passed(third, size)

    def _run(self, number: int, title: str, **changes: object) -> VerifiedRun:
        folder = str(Path(self._plan.folder, f"run{number}"))
        run = VerifiedRun(msgspec.structs.replace(self._plan, folder=folder, **changes))
        title, console = f"Run {number} of 3, {title}", Console(stderr=True)
        columns = TextColumn(f"{title:<32}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        if not console.is_terminal:
            click.echo(f"{title}: up to {run.plan.commits} steps ...", err=True)
        # With no thread of its own, since the ranks are forked meanwhile.
        bar = Progress(
            *columns, console=console, auto_refresh=False, disable=not console.is_terminal
        )
        with bar:
            task = bar.add_task("", total=run.plan.commits)
            run.execute(
                self._command,
                self._timeout,
                lambda step: bar.update(task, completed=step, refresh=True),
            )
        return run


def _faults(commits: int, size: int) -> tuple[PlannedFault, ...]:
    """Spread over the run. A single rank has no other that could keep its state."""
    steps = [min(max(commits * quarter // 4, 2), commits - 1) for quarter in (1, 2, 3)]
    faults = (
        PlannedFault("exception", steps[0]),
        PlannedFault("kill", steps[1]),
        PlannedFault("update", steps[2]),
    )
    return faults if size > 1 else faults[:1]


def _passed(run: VerifiedRun, size: int) -> str:
    plan, rounding = run.plan, max(event.rounding for event in run.events(Committed))
    closeness = f"to within {rounding:.1e}" if rounding else "bit for bit"
    more = ", and more for sums in 16 bits" if rounding > plan.tolerance else ""
    lines = [
        f"Exact: {plan.commits} steps on {counted(size, 'rank')} equal a run with no fault, "
        f"{closeness} (tolerance {plan.tolerance:g}{more}), through",
        *(f"  - {_verdict.describe(fault)}" for fault in plan.faults),
    ]
    if size == 1:
        lines.append("A kill and a fault inside the update were not tried: they take two ranks.")
    return "\n".join(lines)
