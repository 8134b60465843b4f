import argparse
import signal
from datetime import timedelta

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from inprocess import FaultToleranceConfig, TimeoutDumpConfig, Wrapper
from inprocess._launch.variables import Launch
from inprocess.config import FIELDS, from_environment


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (90, 90), (timedelta(minutes=1.5), 90), ("90", 90), ("90s", 90), (" 1.5m\r\n", 90),
        ("2 Minutes", 120), ("'2m'", 120), ("500ms", 0.5), ("1e3", 1000), (".5h", 1800),
        (None, None), ("None", None), ("null", None), (float("inf"), None), (timedelta.max, None),
    ],
)  # fmt: skip
def test_durations(value, seconds):
    assert FaultToleranceConfig(barrier_timeout=value).barrier_timeout == seconds


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("soft_timeout", bad) for bad in ("2 minuts", 0, -1, "1,5", True, float("nan"), [1], "")),
        ("enabled", "maybe"),
        ("termination_grace_time", None),
        ("rank_termination_signal", "SIGNOPE"),
        ("rank_termination_signal", "SIGSTOP"),
        ("port_range", "9-8"),
        ("port_range", "1-70000"),
        ("interface", 3),
        *(
            ("rank_section_timeouts", bad)
            for bad in ("step", "a:1 b:2x", "a:1,a:2", ":3", 5, {1: 2})
        ),
        *(("log_level", bad) for bad in ("notset", 9, "loud")),
        ("safety_factor", "0.5"),
        ("attribution_endpoint", "file:///etc/passwd"),
        ("attribution_stop_action", "stop"),
        ("timeout_dump_capture_timeout", 0),
    ],
)
def test_bad_value_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name}="):
        Wrapper(**{name: value})


@pytest.mark.parametrize("ports", ["5-9", "5:9", " 5 - 9 ", (5, 9), [5, 9], range(5, 10)])
def test_port_ranges(ports):
    assert FaultToleranceConfig(port_range=ports).port_range == (5, 9)


@pytest.mark.parametrize("value", ["sigterm", "TERM", "15", 15, signal.SIGTERM])
def test_signals(value):
    config = FaultToleranceConfig(rank_termination_signal=value)
    assert config.rank_termination_signal is signal.SIGTERM


@settings(derandomize=True, database=None, deadline=None, max_examples=1500)
@given(
    st.sampled_from([name.upper() for name in FIELDS]),
    st.text() | st.text("0123456789.-e ms:,", max_size=8),
)
@example("INTERFACE", "0 '")
def test_any_text_is_read_stably_or_refused_by_name(name, text):
    try:
        options, _ = from_environment({f"INPROCESS_{name}": text})
    except ValueError as error:
        assert str(error).startswith(f"INPROCESS_{name}={text!r} ")
    else:
        assert {
            key: FIELDS[key].metadata["parse"](value) for key, value in options.items()
        } == options


def test_hard_timeout_must_be_above_soft_timeout():
    with pytest.raises(ValueError, match=r"hard_timeout \(90 s\) must be above soft_timeout \(100"):
        Wrapper(soft_timeout=100)


def test_unknown_keyword_suggests_the_nearest():
    with pytest.raises(TypeError, match="Did you mean soft_timeout"):
        Wrapper(soft_timout=1)


def test_keywords_of_nvidias_wrapper_are_accepted():
    second = timedelta(seconds=1)
    config = FaultToleranceConfig(
        monitor_thread_interval=second,
        monitor_process_interval=second,
        heartbeat_interval=second,
        progress_watchdog_interval=second,
        last_call_wait=timedelta(0),
        monitor_process_logfile="monitor_{rank}.log",
        monitor_process_pidfile=None,
        restart_check_interval=60,
    )
    assert config.last_call_wait == 0


def test_environment_overrides_keywords_which_override_the_config(monkeypatch, caplog):
    monkeypatch.setenv("INPROCESS_SOFT_TIMEOUT", "3s")
    monkeypatch.setenv("INPROCESS_HARD_TIMEOUT", " ")
    monkeypatch.setenv("INPROCESS_BARIER_TIMEOUT", "1")
    base = FaultToleranceConfig(soft_timeout=1, hard_timeout=10, barrier_timeout=100)
    config = Wrapper(config=base, soft_timeout=2, hard_timeout=20)._configure()
    assert (config.soft_timeout, config.hard_timeout, config.barrier_timeout) == (3, 20, 100)
    unknown, override = caplog.messages
    assert unknown.endswith("Did you mean INPROCESS_BARRIER_TIMEOUT?")
    assert override.endswith("overrides the code: INPROCESS_SOFT_TIMEOUT='3s'.")
    Wrapper()._configure()
    assert caplog.messages[-1].endswith("the environment sets INPROCESS_SOFT_TIMEOUT='3s'.")


@pytest.mark.parametrize(
    ("environ", "problem"),
    [
        ({"RANK": "4", "WORLD_SIZE": "4"}, "RANK=4 is outside WORLD_SIZE=4"),
        ({"RANK": "-1", "WORLD_SIZE": "4"}, "RANK='-1' is not a whole number"),
        ({"RANK": "1"}, "RANK is set and WORLD_SIZE is not"),
        ({"RANK": "", "WORLD_SIZE": "4"}, "WORLD_SIZE is set and RANK is not"),
        ({"RANK": "0", "WORLD_SIZE": "99999999"}, "above the limit"),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "70000"}, "MASTER_PORT=70000"),
    ],
)
def test_bad_launch_variables(environ, problem):
    with pytest.raises(ValueError, match=problem):
        Launch.read(environ)


def test_empty_launch_variables_are_unset():
    assert Launch.read({"RANK": "", "WORLD_SIZE": " ", "MASTER_ADDR": ""}) == Launch(0, 1, None)


def parse(*flags):
    parser = argparse.ArgumentParser(exit_on_error=False)
    FaultToleranceConfig.add_arguments(parser)
    assert "--ft-soft-timeout" in parser.format_help()
    return FaultToleranceConfig.from_args(parser.parse_args(flags))


def test_flags():
    assert parse() == FaultToleranceConfig()
    config = parse(
        *("--ft-soft-timeout=", "--ft-rank-heartbeat-timeout", "1.5m", "--ft-log-level=WARN"),
        *(
            "--ft-rank-section-timeouts",
            "step:30, checkpoint:none",
            "--ft-max-no-progress-cycles=0",
        ),
        *("--ft-timeout-dump-sections=a, b", "--ft-timeout-dump-enabled"),
    )
    assert (config.soft_timeout, config.rank_heartbeat_timeout, config.log_level) == (None, 90, 30)
    assert config.rank_section_timeouts == {"step": 30, "checkpoint": None}
    assert config.timeout_dump == TimeoutDumpConfig(enabled=True, sections=["a", "b"])
    assert not config.is_progress_tracking_enabled
    with pytest.raises(argparse.ArgumentError, match=r"--ft-log-level: '51' .* 10 to 50"):
        parse("--ft-log-level=51")


def test_from_kwargs():
    assert FaultToleranceConfig.from_kwargs(lr=1, safety_factor="2.5").safety_factor == 2.5
    with pytest.raises(TypeError, match="'lr' is not an option"):
        FaultToleranceConfig.from_kwargs(ignore_not_recognized=False, lr=1)


def test_variable_changes_one_field_of_the_dump(monkeypatch):
    monkeypatch.setenv("INPROCESS_TIMEOUT_DUMP_ENABLED", "on")
    config = FaultToleranceConfig(timeout_dump=TimeoutDumpConfig(local_root="here"))
    dump = Wrapper(config=config)._configure().timeout_dump
    assert dump == TimeoutDumpConfig(local_root="here", enabled=True)


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.dictionaries(
        st.from_regex(r"[A-Za-z][\w/:]{0,6}", fullmatch=True), st.none() | st.integers(1, 999)
    ),
    st.sampled_from([",", ", ", " , "]),
    st.sampled_from([("", 1), ("s", 1), (" min", 60), ("M", 60)]),
)
def test_section_limits_read_back(limits, comma, unit):
    text = comma.join(f"{name}: {f'{n}{unit[0]}' if n else 'NULL'}" for name, n in limits.items())
    read = FaultToleranceConfig(rank_section_timeouts=text).rank_section_timeouts
    assert read == {name: n and n * unit[1] for name, n in limits.items()}
