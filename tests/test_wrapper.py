"""The decorator: what it passes through, and where the `CallWrapper` goes."""

import inspect
import os
import subprocess
import sys
from pathlib import Path
from typing import Optional

import pytest
import torch.distributed as dist

import inprocess
from inprocess import CallWrapper, Wrapper

plain = Wrapper(enabled=False)
NO_LAUNCHER = dict.fromkeys(["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])


@pytest.mark.parametrize(
    "annotation",
    [
        CallWrapper, CallWrapper | None, Optional[CallWrapper], Optional["CallWrapper"],  # noqa: UP045
        "CallWrapper", "inprocess.CallWrapper | None", "typing.Optional[ip.CallWrapper]",
        "Optional['CallWrapper']", "None | CallWrapper",
    ],
)  # fmt: skip
def test_annotations(annotation):
    def fn(a, call, b=2):
        return a, type(call), b

    fn.__annotations__ = {"a": "NotImported", "call": annotation, "b": "list[CallWrapper]"}
    assert plain(fn)(1) == plain(fn)(a=1, b=2) == (1, CallWrapper, 2)
    assert plain(fn)(1, 3) == (1, CallWrapper, 3)


def test_every_kind_of_parameter():
    assert plain(
        lambda a=1, inprocess_call_wrapper=None, /: (a, inprocess_call_wrapper.iteration)
    )() == (1, 0)
    assert plain(lambda *a, inprocess_call_wrapper, **k: (a, k))(1, 2, x=3) == ((1, 2), {"x": 3})
    assert plain(lambda inprocess_call_wrapper, *a: a)(1, 2) == (1, 2)
    assert plain(lambda a, b: a - b)(3, b=1) == 2


def test_methods():
    class Trainer:
        @plain
        def method(self, call: CallWrapper, x):
            return self, call.iteration, x

        @plain
        @classmethod
        def of_class(cls, call: CallWrapper):
            return cls

        @staticmethod
        @plain
        def static(x, call: CallWrapper):
            return x

    trainer = Trainer()
    assert trainer.method(5) == Trainer.method(trainer, 5) == (trainer, 0, 5)
    assert (Trainer.of_class(), trainer.static(5)) == (Trainer, 5)


def test_name_docstring_and_signature_are_kept():
    def train(steps: int, call: CallWrapper) -> str:
        """Trains."""

    decorated = Wrapper()(train)
    assert (decorated.__name__, decorated.__doc__) == ("train", "Trains.")
    assert inspect.signature(decorated) == inspect.signature(train)


def test_type_checkers_see_the_signature(tmp_path):
    (tmp_path / "user.py").write_text(
        """
from typing import Any, assert_type
import inprocess
from inprocess import CallWrapper, Wrapper

@Wrapper()
def first(call: CallWrapper, steps: int) -> str: return ""
@Wrapper()
def last(steps: int, lr: float, call: CallWrapper | None = None) -> str: return ""
@Wrapper()
def without(steps: int) -> str: return ""
@Wrapper()
def loose(config: Any) -> str: return ""
class Trainer:
    @Wrapper()
    def fit(self, call: CallWrapper, steps: int) -> str: return ""

for result in first(1), last(1, 0.1), without(1), Trainer().fit(1):
    assert_type(result, str)
loose({})
first("one")  # type: ignore[arg-type]
last("one", 0.1)  # type: ignore[arg-type]
without()  # type: ignore[call-arg]
Trainer().fit("one")  # type: ignore[arg-type]
"""
    )
    mypy = [sys.executable, "-m", "mypy", "--strict", tmp_path / "user.py"]
    done = subprocess.run(mypy, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_wrong_arguments_fail_before_any_meeting():
    with pytest.raises(TypeError, match="missing a required argument: 'steps'"):
        Wrapper()(lambda steps: None)()


def test_generators_are_refused():
    with pytest.raises(TypeError, match="coroutine or a generator"):
        Wrapper()(lambda: (yield))


def test_disabled_it_is_a_plain_call_with_a_working_call_wrapper(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")

    @Wrapper(enabled=False, initialize=lambda state: pytest.fail("a hook ran"))
    def train(call: CallWrapper):
        with call.atomic(), call.disable_hang_protection():
            call.ping(step=1)
            call.store.set("key", "value")
        raise KeyError(call.state.active_rank, call.last_restart, call.store.get("key"))

    with pytest.raises(KeyError) as caught:
        train()
    assert caught.value.args == (2, None, b"value")


def test_without_a_launcher_it_runs_as_one_rank(run):
    def train(me, call):
        me.up(call)
        assert call.iteration, "once"
        return dist.get_world_size(), os.environ["LOCAL_RANK"], call.last_restart.iteration

    assert run(train, size=1, env=NO_LAUNCHER).returned == {0: [1, "0", 0]}


def test_importing_the_package_or_the_protocol_imports_no_torch():
    code = "import sys, inprocess.cli, inprocess._membership.protocol.node"
    code += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert inprocess.store.TCPStore.__name__ == "TCPStore"
