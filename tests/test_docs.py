"""The docs against the code. Run as a module, it rewrites the reference and the chart."""

import enum
import importlib
import inspect
import pkgutil
import re
import signal
from pathlib import Path

import pytest

import inprocess
from inprocess._text.values import delay, duration, period
from inprocess.config import FIELDS
from inprocess.rank_assignment import LayerFlag
from tests.benchmarks import chart
from tests.rank_assignment.job import Job

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs/reference.md"
BENCHMARKS, CHART = ROOT / "docs/benchmarks.md", ROOT / "docs/restarts.svg"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PRIVATE_FIELDS = "planned_restarts", "speaks", "speaker_was_lost"
MADE_BY_THE_WRAPPER = "CallWrapper", "Memory", "Timeouts"


def options_table():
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
    return f"\n| Option | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"


def public_modules():
    found = pkgutil.walk_packages(inprocess.__path__, "inprocess.")
    # Ray is installed only for `make soak`, and has a page of its own.
    names = [name for _, name, _ in found if not re.search(r"\._|\.cli|\.ray$", name)]
    return [importlib.import_module(name) for name in ["inprocess", *names]]


def signature(thing):
    try:
        given = inspect.signature(thing)
    except (TypeError, ValueError):
        return ""
    kept = [p.replace(annotation=p.empty) for p in given.parameters.values() if p.name != "self"]
    text = str(inspect.Signature([p for p in kept if p.name not in PRIVATE_FIELDS]))
    return re.sub(r"<(Mode.\w+): \d>", r"\1", text).replace("NOTHING", "{}")


def members(owner):
    fields = getattr(owner, "__attrs_attrs__", ())
    for name, member in vars(owner).items():
        if name.startswith("_") or owner.__module__.startswith("inprocess.integrations"):
            continue
        if any(name in vars(base) for base in owner.__mro__[1:]):
            continue
        if isinstance(member, classmethod) or inspect.isfunction(member):
            yield name, getattr(owner, name), signature(getattr(owner, name))
        elif isinstance(member, property) and name not in [field.name for field in fields]:
            yield name, member, ""


def api_rows(name, thing):
    def row(name, thing, arguments):
        summary = " ".join((thing.__doc__ or "").split("\n\n")[0].split()).replace("|", "\\|")
        return f"| `{name}{arguments}` | {summary} |\n"

    if isinstance(thing, enum.EnumType):
        yield f"| `{name}` | {', '.join(f'`{member}`' for member in thing.__members__)} |\n"
        return
    yield row(name, thing, "" if name in MADE_BY_THE_WRAPPER else signature(thing))
    for member in members(thing) if inspect.isclass(thing) else ():
        yield row(f"{name}.{member[0]}", *member[1:])


def reference_page():
    head, marker, _ = REFERENCE.read_text().partition("-->\n")
    parts, listed = [head, marker, options_table(), "\n## API\n"], set()
    for module in public_modules():
        things = {name: getattr(module, name) for name in getattr(module, "__all__", ())}
        new = {n: t for n, t in things.items() if not inspect.ismodule(t) and t not in listed}
        if new:
            parts.append(f"\n### {module.__name__}\n\n| Name | Meaning |\n|---|---|\n")
        for name, thing in new.items():
            alias = f"| `{name}` | The same as `{thing.__name__}`. |\n"
            parts += api_rows(name, thing) if name == thing.__name__ else [alias]
        listed.update(new.values())
    return "".join(parts)


def test_reference_is_current(jobs):
    job = jobs.spawn(lambda me: reference_page(), 1).wait()  # It imports the frameworks.
    assert REFERENCE.read_text() == job.returned[0], "run `make docs`"


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, (page.name, file, anchor)


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in ROOT.glob("inprocess/**/*.py"))
    quoted = re.findall(r"^\| `(.*?)`", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quoted
    assert [message for message in quoted if message not in source] == []


def test_chart_is_current():
    assert CHART.read_text() == chart.draw(BENCHMARKS.read_text()), "run `make docs`"


def test_batch_script_is_the_one_that_is_tested():
    assert (ROOT / "examples/train.sbatch").read_text() in (ROOT / "docs/launchers.md").read_text()


def pictures():
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("policies", "migration"))
    text = re.sub(r"  NVIDIA's: .*\n", "", text)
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


if __name__ == "__main__":
    REFERENCE.write_text(reference_page())
    CHART.write_text(chart.draw(BENCHMARKS.read_text()))
