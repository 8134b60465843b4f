"""The options that say what each rank runs, which `run` and `verify` share."""

import os
import sys
from collections.abc import Sequence

import click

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
