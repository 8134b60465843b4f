"""The docs against the code. Run as a module, it rewrites the table of options."""

import re
import signal
from pathlib import Path

import pytest

import inprocess
from inprocess._values import delay, duration, period
from inprocess.config import FIELDS
from inprocess.rank_assignment import LayerFlag
from tests.rank_assignment.job import Job

ROOT = Path(__file__).parents[1]
OPTIONS = ROOT / "docs/options.md"


def options_page():
    def show(field):
        value, timed = field.default, field.metadata["parse"] in (duration, delay, period)
        if isinstance(value, bool):
            return "on" if value else "off"
        if isinstance(value, str) and "/" in value:
            return f"`{value}`"
        if isinstance(value, signal.Signals):
            return value.name
        return "" if value is None else f"{value} s" if timed else value

    rows = [
        f"| `{name}` | {show(field)} | {field.metadata['doc']} |\n"
        for name, field in FIELDS.items()
    ]
    head, marker, _ = OPTIONS.read_text().partition("-->\n")
    return f"{head}{marker}\n| Option | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"


def test_table_of_options_is_current():
    assert OPTIONS.read_text() == options_page(), "run `make docs`"


def test_batch_script_is_the_one_that_is_tested():
    assert (ROOT / "examples/train.sbatch").read_text() in (ROOT / "docs/launchers.md").read_text()


def pictures():
    text = (ROOT / "docs/policies.md").read_text()
    for policy, lines in re.findall(r"^(\S.*)\n((?:  .*  ->  .*\n)+)", text, re.MULTILINE):
        for line in lines.splitlines():
            yield policy, *line.strip().split("  ->  ")


@pytest.mark.parametrize(("policy", "before", "after"), list(pictures()))
def test_pictures_of_policies(policy, before, after):
    def draw(job, lost=()):
        words = [*job.active, *["|"] * bool(job.spares), *job.spares]
        return " ".join("X" if word in lost else str(word) for word in words)

    names = vars(inprocess.rank_assignment) | vars(inprocess) | dict(LayerFlag.__members__)
    size = len(before.replace("|", "").split())
    job = Job(eval(policy, names), [f"node{rank}" for rank in range(size)])
    lost = [rank for rank in range(size) if str(rank) not in before.split()]
    assert draw(job, lost) == before
    job.lose(*lost)
    assert draw(job) == after


def test_first_example_of_the_readme(jobs):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert jobs.spawn(lambda me: exec(code, {})).wait().codes == {0: 0, 1: 0, 2: 0}


if __name__ == "__main__":
    OPTIONS.write_text(options_page())
