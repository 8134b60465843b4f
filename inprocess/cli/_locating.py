"""Which running job a command is meant for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from inprocess._membership.transport.job_address import JobAddress, of_local_ranks, read_address
from inprocess.cli._paths import path

F = TypeVar("F", bound=Callable[..., Any])


def job_options(command: F) -> F:
    by_file = click.option(
        "--rendezvous-file",
        type=path,
        metavar="PATH",
        envvar="INPROCESS_RENDEZVOUS_FILE",
        help="The job's rendezvous_file. Not needed on a host where it runs.",
    )
    by_pid = click.option("--pid", type=int, help="One of its ranks, if several jobs run here.")
    return by_file(by_pid(command))


def find(rendezvous_file: Path | None, pid: int | None) -> JobAddress:
    if rendezvous_file and pid is None:
        try:
            job_address = read_address(rendezvous_file)
        except ValueError as error:
            raise click.ClickException(str(error)) from None
        if job_address is None:
            raise click.ClickException(
                f"{rendezvous_file} is missing or empty: no job has written it."
            )
        return job_address
    ranks = [
        (owner, job_address) for owner, job_address in of_local_ranks() if pid in (None, owner)
    ]
    jobs = {
        job_address.job: (owner, job_address)
        for owner, job_address in sorted(ranks, key=lambda r: r[1].call)
    }
    if len(jobs) > 1:
        choices = ", ".join(f"--pid {owner}" for owner, _ in jobs.values())
        raise click.ClickException(f"{len(jobs)} jobs run on this host. Choose one: {choices}.")
    if not jobs and pid is not None:
        raise click.ClickException(f"Process {pid} is not a rank of yours in a wrapped call.")
    if not jobs:
        raise click.ClickException("No job of yours runs on this host. Give its --rendezvous-file.")
    return jobs.popitem()[1][1]
