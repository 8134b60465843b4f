"""The `inprocess` command. Its Python names are not public."""

import io
import sys

import click

from inprocess.cli.doctor import doctor
from inprocess.cli.drain import drain
from inprocess.cli.report import report
from inprocess.cli.run import run
from inprocess.cli.status import status
from inprocess.cli.verify import verify


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="inprocess")
def main() -> None:
    """Keeps distributed PyTorch jobs alive.

    Example: inprocess run --nproc 4 train.py
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")


for command in run, verify, status, drain, report, doctor:
    main.add_command(command)
