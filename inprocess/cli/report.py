"""`inprocess report`: what a journal says."""

from pathlib import Path

import click

from inprocess import _text
from inprocess._reporting.history import History, histories
from inprocess._reporting.records import Reader
from inprocess.cli import _wording
from inprocess.cli._paths import path

_MOST_RESTARTS, _MOST_HOSTS = 20, 10


@click.command()
@click.argument("folder", metavar="DIR", type=path)
@click.option("--html", type=path, metavar="FILE", help="Also writes a page.")
@click.option("--all", "everything", is_flag=True, help="Lists every restart and every host.")
def report(folder: Path, html: Path | None, everything: bool) -> None:
    """Prints the restarts in the journal_dir DIR, and the hosts that fail most.

    Example: inprocess report journal --html report.html
    """
    found = _read(folder)
    for history in found:
        _print(history, everything)
    if html:
        from inprocess.cli import _page

        try:
            html.write_text(_page.render(found), encoding="utf-8")
        except OSError as error:
            raise click.ClickException(f"Cannot write {html}: {error.strerror}.") from None
        click.echo(f"Wrote {html}.")


def _read(folder: Path) -> list[History]:
    if not folder.is_dir():
        problem = "is not a directory" if folder.exists() else "does not exist"
        raise click.ClickException(f"{folder} {problem}. Give the job's journal_dir.")
    reader = Reader(folder)
    try:
        found = histories(reader)
    except (OSError, ValueError) as error:
        raise click.ClickException(_text.one_line(str(error))) from None
    if reader.damaged:
        count, first = _wording.counted(len(reader.damaged), "damaged line"), reader.damaged[0]
        click.echo(f"Passed over {count}, the first at {_text.one_line(first)}.", err=True)
    if not reader.files:
        raise click.ClickException(f"{folder} holds no journal. Run the job with journal_dir set.")
    if not found:
        raise click.ClickException(f"The journal in {folder} holds no whole record of a job.")
    return found


def _print(history: History, everything: bool) -> None:
    from inprocess.cli._terminal import table

    for say in _wording.title, _wording.outcome, _wording.summary:
        click.echo(_text.one_line(say(history), 2000))
    if restarts := history.restarts[0 if everything else -_MOST_RESTARTS :]:
        hidden = len(history.restarts) - len(restarts)
        click.echo(f"\nThe last {len(restarts)}; --all lists {hidden} more." if hidden else "")
        table(
            ["Attempt", "Ended (UTC)", "Cause", "Took", "Steps lost", "What happened"],
            (
                [
                    *(restart.ending.attempt, _wording.moment(restart.time), restart.ending.cause),
                    *(_wording.span(restart.seconds), restart.steps_lost, _wording.story(restart)),
                ]
                for restart in restarts
            ),
        )
    if verdicts := history.verdicts[0 if everything else -_MOST_RESTARTS :]:
        click.echo()
        found = ([v.attempt, v.step, v.verdict, v.description] for v in verdicts)
        table(["Attempt", "Step", "Verdict", "Bad numbers"], found)
    if hosts := history.hosts()[: None if everything else _MOST_HOSTS]:
        click.echo()
        rows = ([host, causes.total(), _wording.causes(causes)] for host, causes in hosts)
        table(["Host", "Restarts", "Causes"], rows)
    click.echo()
