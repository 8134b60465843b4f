import signal
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inprocess import FaultToleranceConfig, Wrapper
from inprocess._launch import Launch
from inprocess.config import from_environment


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


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from(["SOFT_TIMEOUT", "ENABLED", "PORT_RANGE", "RANK_TERMINATION_SIGNAL"]),
    st.text() | st.text("0123456789.-e ms", max_size=8),
)
def test_any_text_is_read_stably_or_refused_by_name(name, text):
    try:
        options, _ = from_environment({f"INPROCESS_{name}": text})
    except ValueError as error:
        assert str(error).startswith(f"INPROCESS_{name}={text!r} ")
    else:
        config = FaultToleranceConfig(hard_timeout=None, **options)
        assert {key: getattr(config, key) for key in options} == options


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
