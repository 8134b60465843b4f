"""What the commands take: paths, a script to run, and the way to a running job."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import click
import psutil

from inprocess import _text
from inprocess._membership.transport.job_address import JobAddress, of_local_ranks, read_address
from inprocess._membership.transport.key import Refused, read_token
from inprocess.config import FaultToleranceConfig, from_environment


def path(text: str) -> Path:
    """No shell expands the `~` in `--html=~/page.html`, nor in a variable that a file sets."""
    return Path(os.path.expanduser(text))


wrap_option = click.option(
    "--wrap", is_flag=True, help="Runs an unmodified script as the wrapped function."
)
module_option = click.option(
    "-m", "--module", is_flag=True, help="SCRIPT names a module, as with python -m."
)


def command(script: str, arguments: Sequence[str], *, wrap: bool, module: bool) -> list[str]:
    script = os.path.join(".", script) if script.startswith("-") else script
    # With -P, no file in the current folder can stand in for a module that the wrapper needs.
    wrapper = ["-P", "-m", "inprocess._script"] if wrap else []
    return [sys.executable, "-u", *wrapper, *["-m"] * module, script, *arguments]


F = TypeVar("F", bound=Callable[..., Any])


def job_options(command: F) -> F:
    by_file = click.option(
        "--rendezvous-file",
        type=path,
        metavar="PATH",
        envvar="INPROCESS_RENDEZVOUS_FILE",
        help="The job's rendezvous_file. Not needed on a host where it runs.",
    )
    by_pid = click.option("--pid", type=int, help="A rank or launcher, if several jobs run here.")

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return command(*args, **kwargs)
        except Refused as error:
            raise click.ClickException(str(error)) from None

    return cast(F, by_file(by_pid(run)))


def find(rendezvous_file: Path | None, pid: int | None) -> JobAddress:
    """The job's address, with the key that this user can show for it."""
    given = {
        name: value for name, value in os.environ.items() if name.startswith("INPROCESS_TOKEN")
    }
    try:
        config = FaultToleranceConfig(**from_environment(given)[0])
        return _locate(rendezvous_file, pid).keyed(read_token(config.token, config.token_file))
    except ValueError as error:
        raise click.ClickException(str(error)) from None


def _locate(rendezvous_file: Path | None, pid: int | None) -> JobAddress:
    if rendezvous_file and pid is None:
        if (job_address := read_address(rendezvous_file)) is None:
            raise click.ClickException(
                f"{rendezvous_file} is missing or empty: no job has written it."
            )
        return job_address
    ranks = [rank for rank in of_local_ranks() if pid is None or pid in _lineage(rank[0])]
    jobs = {
        job_address.job: (owner, job_address)
        for owner, job_address in sorted(ranks, key=lambda r: r[1].call)
    }
    if len(jobs) > 1:
        choices = "".join(f"\n  --pid {owner}  {_command(owner)}" for owner, _ in jobs.values())
        raise click.ClickException(f"{len(jobs)} jobs run on this host. Choose one:{choices}")
    if not jobs and pid is not None:
        raise click.ClickException(f"Process {pid} is no running rank or launcher of yours.")
    if not jobs:
        raise click.ClickException("No job of yours runs on this host. Give its --rendezvous-file.")
    return jobs.popitem()[1][1]


def _lineage(pid: int) -> list[int]:
    with contextlib.suppress(psutil.Error):
        return [pid, *(parent.pid for parent in psutil.Process(pid).parents())]
    return []


def _command(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return _text.one_line(" ".join(psutil.Process(pid).cmdline()[1:]), 120)
    return ""
