"""An exception is a fault during its clean-up only if it is sure to leave the function."""

import contextlib
import sys
import time

import pytest
import torch
import torch.distributed as dist

from inprocess._diagnostics.propagation import will_escape
from inprocess._os.introspection import callers
from tests.harness import throw


class Passes:
    def __enter__(self):
        pass

    def __exit__(self, *exception):
        return False


class Swallows(Passes):
    def __exit__(self, kind, *rest):
        return kind is RuntimeError


@contextlib.contextmanager
def cleaning_up(clean_up):
    try:
        yield
    finally:
        clean_up()


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except RuntimeError:
        pass


def plain(clean_up):
    try:
        throw()
    finally:
        clean_up()


def in_a_manager(clean_up):
    with cleaning_up(clean_up):
        throw()


def under_managers(clean_up):
    manager = Passes()
    with torch.no_grad(), manager, Passes(), cleaning_up(list), open(__file__):
        plain(clean_up)


def under_other_handlers(clean_up):
    try:
        plain(clean_up)
    except (KeyboardInterrupt, dist.DistError):
        pass
    except Exception:
        time.sleep(0)
        raise


def in_a_handler_that_raises_again(clean_up):
    try:
        throw()
    except RuntimeError:
        with contextlib.suppress(ValueError):
            clean_up()
        raise


def in_a_handler_that_raises_on_every_path(clean_up):
    try:
        throw()
    except RuntimeError as error:
        for callback in None, clean_up:
            if not callback:
                continue
            callback()
        if clean_up:
            with Passes():
                raise error
        else:
            raise


def in_a_handler_that_raises_in_the_end(clean_up):
    try:
        try:
            throw()
        except RuntimeError as error:
            try:
                clean_up()
            finally:
                raise error
    except KeyError:
        pass


def exiting(clean_up):
    try:
        throw()
    except RuntimeError:
        clean_up()
        sys.exit(1)


def exiting_with_success(clean_up):
    try:
        throw()
    except RuntimeError:
        clean_up()
        raise SystemExit(0) from None


def exit_that_is_caught(clean_up):
    try:  # noqa: SIM105
        exiting(clean_up)
    except SystemExit:
        pass


def raised_again_on_one_path(clean_up):
    try:
        throw()
    except RuntimeError:
        clean_up()
        if not clean_up:
            raise


def raised_again_and_caught_in_the_handler(clean_up):
    try:
        throw()
    except RuntimeError:
        clean_up()
        with Swallows():
            raise


def retried(clean_up):
    for last in (False,):
        try:
            throw()
        except RuntimeError:
            for _ in ():
                pass
            else:
                if not last:
                    clean_up()
                    continue
            raise


def in_a_handler(clean_up):
    try:
        throw()
    except RuntimeError:
        clean_up()


def caught_further_out(clean_up):
    for _ in range(1):
        try:
            plain(clean_up)
        except Exception:
            continue


def converted_and_caught(clean_up):
    try:
        try:
            plain(clean_up)
        except RuntimeError as error:
            raise KeyError from error
    except KeyError:
        pass


def raised_again_only_sometimes(clean_up):
    try:
        plain(clean_up)
    except RuntimeError:
        if clean_up:
            return
        raise


def returning_from_finally(clean_up):
    try:
        throw()
    finally:
        return clean_up()  # noqa: B012


def under(manager):
    def run(clean_up):
        with manager():
            plain(clean_up)

    return run


def under_suppress(clean_up):
    with contextlib.suppress(RuntimeError):
        plain(clean_up)


def past_an_unknown_manager(clean_up):
    try:
        with Passes() if clean_up else Swallows():
            throw()
    finally:
        clean_up()


ESCAPE = plain, in_a_manager, under_managers, under_other_handlers, in_a_handler_that_raises_again
ESCAPE += past_an_unknown_manager, in_a_handler_that_raises_on_every_path
ESCAPE += in_a_handler_that_raises_in_the_end, exiting
HANDLED = (
    forgiving()(plain),
    in_a_handler,
    caught_further_out,
    converted_and_caught,
    raised_again_only_sometimes,
)
HANDLED += returning_from_finally, under_suppress, under(Swallows), under(forgiving)
HANDLED += exiting_with_success, exit_that_is_caught, raised_again_on_one_path, retried
HANDLED += (raised_again_and_caught_in_the_handler,)


@pytest.mark.parametrize("function", [*ESCAPE, *HANDLED])
def test_foresight_agrees_with_what_then_happens(function):
    def clean_up():
        stack = callers(sys._getframe())
        foreseen.append(will_escape(sys.exception(), stack[: stack.index(top)]))

    foreseen, top, escaped = [], sys._getframe(), False
    try:
        function(clean_up)
    except RuntimeError:
        escaped = True
    except SystemExit as exit:
        escaped = bool(exit.code)
    assert foreseen == [escaped] == [function in ESCAPE]


def test_culprit_whose_finally_blocks_ends_the_attempt(run):
    def train(me, call):
        me.up(call)
        other = dist.new_group()
        try:
            me.strike(call, throw)
            dist.barrier()
        finally:
            dist.barrier(other)

    hooks = lambda me: {"finalize": lambda state: me.log("final", own=bool(state.fn_exception))}  # noqa: E731
    job = run(train, hooks=hooks, soft_timeout=100, hard_timeout=120)
    assert job.completed([0, 1, 2])
    assert job.last["cause"] == ["exception", [1]]
    assert job.by_rank("final", "own") == {0: False, 1: True, 2: False}


def polling(me):
    while not me.events("aborting"):
        time.sleep(0.01)


@pytest.mark.soak
@pytest.mark.parametrize("polls", [False, True])
def test_culprit_whose_lightning_callback_blocks_ends_the_attempt(run, polls):
    from lightning import pytorch

    from inprocess.integrations.lightning import DDPStrategy

    def train(me, call):
        class Net(pytorch.LightningModule):
            def training_step(self, batch):
                me.strike(call, throw)
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        class Reports(pytorch.Callback):
            def on_exception(self, *args):
                polling(me) if polls else dist.barrier(other)

        me.up(call)
        net, other = Net(), dist.new_group()
        net.layer = torch.nn.Linear(1, 1)
        options = {"accelerator": "cpu", "devices": 2, "max_steps": 1, "barebones": True}
        trainer = pytorch.Trainer(strategy=DDPStrategy(), callbacks=[Reports()], **options)
        trainer.fit(net, torch.utils.data.DataLoader(torch.ones(4, 1)))

    hooks = lambda me: {"abort": lambda state: me.log("aborting")}  # noqa: E731
    job = run(train, size=2, hooks=hooks, soft_timeout=100, hard_timeout=120)
    assert job.completed([0, 1])
    assert job.last["cause"] == ["exception", [1]]


def test_exception_that_is_handled_after_a_slow_clean_up_is_no_fault(run):
    def train(me, call):
        me.up(call)
        caught_further_out(lambda: time.sleep(1.6))

    assert run(train, size=1, soft_timeout=3).completed([0], restarts=0)
