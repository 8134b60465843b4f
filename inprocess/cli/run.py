"""`inprocess run`: starts ranks, and lets the rest live when one dies."""

import contextlib
import math
import os
import re
import secrets
import shlex
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import click

from inprocess._launch import schedulers, variables
from inprocess._launch.variables import Launch
from inprocess._saves import records
from inprocess._text import values
from inprocess.cli._arguments import command, module_option, path, wrap_option
from inprocess.cli._child import Logs, end_descendants
from inprocess.cli._supervisor import Supervisor
from inprocess.config import FIELDS, from_environment
from inprocess.rank_assignment._groups import ReplicaGroups, check_size

_MOST_REPLACEMENTS = FIELDS["max_replacements"].default
_MOST_PROCESSES = 1024
_OWN_FLAGS = {"--inject", "--respawn", "--resume-args", "--wrap"}


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--nproc", metavar="N", help="Ranks to start on this host, or gpu for one on each GPU."
)
@click.option(
    "--nnodes", type=click.IntRange(1), help="Hosts that each run this command. 1 by default."
)
@click.option(
    "--node-rank", type=click.IntRange(0), help="This host's number, unless a scheduler gives it."
)
@click.option(
    "--respawn/--no-respawn",
    default=None,
    help="Starts a new process for one that is lost. With --wrap, that is the default.",
)
@click.option(
    "--resume-args",
    metavar="ARGUMENTS",
    help="With --wrap, added in restarts. {checkpoint} is the newest that the script has saved.",
)
@click.option(
    "--shutdown-timeout",
    metavar="DURATION",
    default="30",
    help="How long ranks have to save and exit once the job ends, before they are killed.",
)
@click.option(
    "--inject", metavar="PLAN", multiple=True, help="Faults to rehearse; may be repeated."
)
@click.option(
    "--log-dir", type=path, metavar="PATH", help="Writes each launch rank's output to a file there."
)
@click.option(
    "--tee",
    metavar="STREAMS",
    default="0",
    help="Shows 1 (stdout), 2 (stderr) or 3 (both) on the console too, each line with its rank. "
    "0:3,1:2 chooses by local rank.",
)
@wrap_option
@module_option
@click.argument("script", type=click.Path())
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    nproc: str | None,
    nnodes: int | None,
    node_rank: int | None,
    respawn: bool | None,
    resume_args: str | None,
    shutdown_timeout: str,
    inject: tuple[str, ...],
    log_dir: Path | None,
    tee: str,
    wrap: bool,
    module: bool,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Runs SCRIPT, and exits 0 if the job completed.

    With --nproc, the whole job runs on this host, or with --nnodes one host's part of it.
    Without either, this is one rank of torchrun, srun or mpirun, and hides the rank's death
    from them.

    \b
    Examples:
      inprocess run --nproc 4 --wrap -m package.train
      inprocess run --nproc 4 --wrap --resume-args "--resume {checkpoint}" train.py
      inprocess run --nproc 4 --respawn train.py --epochs 3
      inprocess run --nproc 4 --inject "kill:rank=1,step=20" train.py
      inprocess run --nproc gpu --nnodes 4 --node-rank 0 --respawn train.py
      torchrun --nproc-per-node 8 -m inprocess run train.py
    """
    _check_script(script, module, arguments)
    if inject:
        os.environ["INPROCESS_INJECT"] = ";".join(inject)
    stack = click.get_current_context().with_resource(contextlib.ExitStack())
    port = stack.enter_context(reserved_port())
    try:
        flags = schedulers.torchrun_flags(os.environ)
        nnodes = nnodes or values.whole_number(flags, "PET_NNODES") or 1
        count = _count(nproc or flags.get("PET_NPROC_PER_NODE"))
        environs = _environs(count, nnodes, node_rank, port)
        ours = {variables.RESPAWN: {None: "default", True: "on", False: "off"}[respawn]}
        if resume_args is not None:
            ours[variables.RESUME_ARGUMENTS] = _checked(resume_args, wrap)
        options, grace = from_environment(os.environ)[0], _seconds(shutdown_timeout)
        _check_options(options, environs[0])
        logs = Logs(log_dir, tee, stack)
        for environ in environs:
            logs.open(environ)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    words = command(script, arguments, wrap=wrap, module=module)
    with tempfile.TemporaryDirectory(prefix="inprocess-") as folder:
        if is_whole := bool(count) and nnodes == 1:
            ours |= new_secret(Path(folder))
        supervisor = Supervisor(
            words,
            Path(folder),
            logs,
            whole_job=is_whole,
            respawn=respawn,
            wrap=wrap,
            most_relaunches=int(str(options.get("max_replacements", _MOST_REPLACEMENTS))),
            shutdown_timeout=grace,
            # Once one pod has succeeded, a Job's successPolicy deletes the others.
            lets_finish=nnodes > 1 and "JOB_COMPLETION_INDEX" in os.environ,
        )
        try:
            for environ in environs:
                supervisor.start(environ | ours)
            code = supervisor.supervise()
        finally:
            end_descendants()
            records.remove_drafts(records.read_all(Path(folder)))
        if options.get("inject") and not code and not supervisor.met_a_wrapper:
            raise click.ClickException(
                "No fault was injected, since the script never entered a wrapper. "
                "Add --wrap to run an unmodified script."
            )
    if code and log_dir:
        click.echo(f"inprocess run: exits with code {code}. The logs are in {log_dir}.", err=True)
    sys.exit(code)


def _check_script(script: str, is_module: bool, arguments: tuple[str, ...]) -> None:
    """A script that reads no arguments would ignore a misplaced option of ours."""
    if not is_module and not os.path.exists(script):
        raise click.ClickException(f"The script {script!r} does not exist.")
    for flag in sorted({word.partition("=")[0] for word in arguments} & _OWN_FLAGS):
        text = f"{flag} comes after the script, so it goes to the script. Ours go ahead of it."
        click.echo(f"inprocess run: {text}", err=True)


def _check_options(options: Mapping[str, object], environ: Mapping[str, str]) -> None:
    """Refuses here, once, what each rank would refuse after importing torch."""
    if groups := options.get("replica_groups"):
        spares = int(str(options.get("spares", 0)))
        check_size(ReplicaGroups(str(groups)), spares, Launch.read(environ).world_size)
    if plan := options.get("inject"):
        from inprocess._text.fault_plan import parse

        parse(str(plan), Launch.read(environ).world_size)


def _environs(count: int | None, nnodes: int, node: int | None, port: int) -> list[dict[str, str]]:
    """The environment of each rank that this command starts."""
    if nnodes > 1:
        return _one_host(count or 1, nnodes, node)
    if node:
        raise ValueError("--node-rank needs --nnodes, the number of hosts.")
    return whole_job(count, port) if count else [_one_rank()]


def _count(nproc: str | None) -> int | None:
    """The words mean what they do for torchrun."""
    if nproc is None:
        return None
    word = nproc.strip().lower()
    if word in ("gpu", "auto") and (gpus := _gpus()):
        return gpus
    if word in ("cpu", "auto"):
        return len(os.sched_getaffinity(0))
    if word == "gpu":
        raise ValueError("--nproc gpu finds no GPU on this host. Give a number.")
    if not word.isdecimal() or not 1 <= int(word) <= _MOST_PROCESSES:
        raise ValueError(f"--nproc {nproc!r} is not 'gpu' or a number from 1 to {_MOST_PROCESSES}.")
    return int(word)


def _gpus() -> int:
    """Asks NVML, since a launcher imports no torch."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [*visible.replace(",", " ").split(), "-1"].index("-1")  # CUDA stops at that.
    import pynvml

    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        return int(pynvml.nvmlDeviceGetCount())
    return 0


def _seconds(text: str) -> float:
    try:
        return values.duration(text) or math.inf
    except ValueError as error:
        raise ValueError(f"--shutdown-timeout {text!r} {error}") from None


def _checked(resume_args: str, wrap: bool) -> str:
    if not wrap:
        raise ValueError("--resume-args needs --wrap. A decorated function resumes by itself.")
    try:
        shlex.split(resume_args)
    except ValueError as error:
        raise ValueError(f"--resume-args {resume_args!r} cannot be split: {error}.") from None
    for name in re.findall(r"(?<!\$)\{(\w*)\}", resume_args):
        if name != "checkpoint":
            raise ValueError(f"--resume-args has {{{name}}}, but only {{checkpoint}} is filled in.")
    return resume_args


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A port that the kernel hands to no other socket, but on which rank 0 can listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def new_secret(folder: Path) -> dict[str, str]:
    """Returns the variable that gives the ranks one secret. No other user may enter `folder`."""
    (file := folder / "secret").touch(0o600)
    file.write_text(secrets.token_hex())
    return {variables.SECRET_FILE: str(file)}


def whole_job(nproc: int, port: int) -> list[dict[str, str]]:
    """The environment of each rank of a job on this host."""
    defaults = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    defaults |= {"GLOO_SOCKET_IFNAME": "lo"} | ({"OMP_NUM_THREADS": "1"} if nproc > 1 else {})
    given = {name: value for name, value in _inherited().items() if value or name not in defaults}
    shared = defaults | given | {"WORLD_SIZE": str(nproc), "LOCAL_WORLD_SIZE": str(nproc)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nproc)]


def _one_host(nproc: int, nnodes: int, node: int | None) -> list[dict[str, str]]:
    """The environment of each of this host's ranks, in a job on several."""
    if (node := schedulers.node_rank(os.environ, nnodes) if node is None else node) is None:
        raise ValueError(f"--nnodes {nnodes} needs --node-rank, this host's number from 0.")
    if node >= nnodes:
        raise ValueError(f"Node rank {node} is outside --nnodes {nnodes}. Hosts count from 0.")
    shared = ({"OMP_NUM_THREADS": "1"} if nproc > 1 else {}) | _inherited()
    shared |= schedulers.master(os.environ) | {variables.KEPT: "1", "GROUP_RANK": str(node)}
    shared |= {"WORLD_SIZE": str(nnodes * nproc), "LOCAL_WORLD_SIZE": str(nproc)}
    ranks = [{"RANK": str(node * nproc + i), "LOCAL_RANK": str(i)} for i in range(nproc)]
    Launch.read(shared | ranks[0]).require_master()
    return [shared | rank for rank in ranks]


def _one_rank() -> dict[str, str]:
    environ = _inherited() | schedulers.variables(os.environ) | {variables.KEPT: "1"}
    Launch.read(environ)
    return environ


def _inherited() -> dict[str, str]:
    """This command may itself run inside a rank of another job."""
    return {name: value for name, value in os.environ.items() if not name.startswith("_INPROCESS_")}
