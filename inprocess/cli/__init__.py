"""The `inprocess` command. Its Python names are not public."""

import click

from inprocess.cli.drain import drain
from inprocess.cli.run import run


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="inprocess")
def main() -> None:
    """Keeps distributed PyTorch jobs alive.

    Example: inprocess run --nproc 4 train.py
    """


main.add_command(run)
main.add_command(drain)
