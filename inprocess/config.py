"""The options. A field here is a `Wrapper` keyword, a variable and a row of the docs' table."""

import difflib
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from inprocess import _values as values

__all__ = ["FaultToleranceConfig"]

PREFIX = "INPROCESS_"


def _option(default: object, parse: Callable[[Any], object], doc: str) -> Any:
    def convert(value: object, field: "attrs.Attribute[Any]") -> object:
        return values.named(field.name, value, parse)

    converter: Any = attrs.Converter(convert, takes_field=True)
    return attrs.field(default=default, converter=converter, metadata={"parse": parse, "doc": doc})


def _unused(parse: Callable[[Any], object], why: str) -> Any:
    return _option(None, values.optional(parse), f"Accepted and unused: {why}.")


# The constructor is untyped on purpose: a duration may be a number, a timedelta or text.
@attrs.frozen(kw_only=True, init=False)
class FaultToleranceConfig:
    """Every option of the wrapper. Durations read back as seconds, and `None` means never."""

    enabled: bool = _option(
        True, values.flag, "Off, the function is called once, with no watchdog, hooks or restart."
    )
    soft_timeout: float | None = _option(
        60, values.duration, "A rank that makes no progress for this long ends the attempt."
    )
    hard_timeout: float | None = _option(
        90,
        values.duration,
        "A rank that is still stuck this long after its last progress is killed.",
    )
    heartbeat_timeout: float | None = _option(
        30, values.duration, "A host whose kernel does not answer for this long is lost."
    )
    barrier_timeout: float | None = _option(
        120,
        values.duration,
        "How long ranks wait for one another at the start and at a restart, "
        "and for a coordinator that does not answer.",
    )
    completion_timeout: float | None = _option(
        120,
        values.duration,
        "Once one rank has returned, another that makes no progress for this long is left out.",
    )
    termination_grace_time: float = _option(
        5,
        values.delay,
        "The time to SIGKILL for a rank that was left out, or sent `rank_termination_signal`.",
    )
    rank_termination_signal: signal.Signals = _option(
        signal.SIGKILL, values.fatal_signal, "The signal that ends a rank at `hard_timeout`."
    )
    interface: str | None = _option(
        None,
        values.optional(values.text),
        "The interface (`eth0`) or address to listen on. "
        "Unset, the one that leads to `MASTER_ADDR`.",
    )
    port_range: tuple[int, int] | None = _option(
        None,
        values.optional(values.ports),
        "The ports to listen on, as `29600-29700`: allow one for each rank of a host, "
        "and three more. Unset, any free ones.",
    )
    node_name: str | None = _option(
        None, values.optional(values.text), "Stands in for the host name, in policies and messages."
    )
    min_nodes: int | None = _option(
        None, values.optional(values.count), "Selects `HotSpares`, with this many nodes active."
    )
    segment: int | None = _option(
        None, values.optional(values.count), "For `HotSpares`: nodes that must share a domain."
    )
    rack_id_prefix: str | None = _option(
        None,
        values.optional(values.text),
        "For `HotSpares`: what comes before the rack number in a host name. Unset, `nvl72`.",
    )
    rack_id_from_node_name: bool | None = _option(
        None,
        values.optional(values.flag),
        "For `HotSpares`: forces or forbids the host name as the source of a node's domain.",
    )
    prefer_healthy_racks: bool | None = _option(
        None,
        values.optional(values.flag),
        "For `HotSpares`: takes domains with fewer failed nodes first. Unset, on.",
    )
    monitor_thread_interval: float | None = _unused(values.delay, "faults arrive as events")
    monitor_process_interval: float | None = _unused(values.delay, "there is no monitor process")
    heartbeat_interval: float | None = _unused(values.delay, "the kernel probes once a second")
    progress_watchdog_interval: float | None = _unused(values.delay, "it follows the timeouts")
    last_call_wait: float | None = _unused(values.delay, "each rank reports as it arrives")
    monitor_process_logfile: str | None = _unused(values.text, "there is no monitor process")
    monitor_process_pidfile: str | None = _unused(values.text, "there is no monitor process")

    def __init__(self, **options: Any) -> None:
        for name in options.keys() - _FIELDS.keys():
            raise TypeError(f"{name!r} is not an option.{_suggestion(name, _FIELDS)}")
        self.__attrs_init__(**options)

    def __attrs_post_init__(self) -> None:
        soft, hard = self.soft_timeout, self.hard_timeout
        if soft is not None and hard is not None and hard <= soft:
            raise ValueError(
                f"hard_timeout ({hard:g} s) must be above soft_timeout ({soft:g} s), or a rank "
                "is killed before it can be interrupted. Raise hard_timeout."
            )


_FIELDS = attrs.fields_dict(FaultToleranceConfig)


def _suggestion(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def from_environment(environ: Mapping[str, str]) -> tuple[dict[str, object], list[str]]:
    """Returns the options that `environ` sets, and a warning for each unknown variable."""
    options, warnings = {}, []
    known = {name.upper(): field for name, field in _FIELDS.items()}
    for variable, value in sorted(environ.items()):
        if not variable.startswith(PREFIX) or not value.strip():
            continue
        name = variable.removeprefix(PREFIX)
        if field := known.get(name):
            options[field.name] = values.named(variable, value, field.metadata["parse"])
        else:
            hint = _suggestion(name.upper(), known).replace("mean ", f"mean {PREFIX}")
            warnings.append(f"{variable} is not an option, and is ignored.{hint}")
    return options, warnings
