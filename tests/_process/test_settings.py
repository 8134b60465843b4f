"""What an interrupted attempt left switched on reaches neither the next one nor the caller."""

import contextlib
import importlib
import signal
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import module
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.flop_counter import FlopCounterMode

from inprocess._torch import modes
from inprocess.exception import RestartAbort
from tests.harness import throw, wrapped

ENTERED = []


def enter(manager):
    """It is kept, so that no destructor leaves it."""
    ENTERED.append(manager)
    manager.__enter__()


def newer_precision():
    torch.backends.fp32_precision = "tf32"


def warming_up():
    schedule = torch.profiler.schedule(wait=0, warmup=5, active=1)
    torch.profiler.profile(schedule=schedule, on_trace_ready=lambda _: sys.exit(1)).start()


SWITCHES = [
    lambda: signal.signal(signal.SIGTERM, print),
    lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
    lambda: (signal.signal(signal.SIGALRM, print), signal.alarm(100)),
    lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP]),
    lambda: torch.set_default_dtype(torch.float16),
    lambda: torch.set_default_device("meta"),
    lambda: enter(torch.device("meta")),
    lambda: torch.autograd.set_detect_anomaly(True),
    lambda: enter(torch.inference_mode()),
    lambda: enter(torch.autocast("cpu", torch.float16)),
    lambda: enter(torch.autograd.forward_ad.dual_level()),
    lambda: enter(torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda t: t)),
    lambda: enter(FlopCounterMode(display=False)),
    lambda: enter(sdpa_kernel(SDPBackend.MATH)),
    lambda: torch._C._set_deterministic_algorithms(True),
    lambda: torch.set_float32_matmul_precision("medium"),
    newer_precision,
    lambda: setattr(torch.backends.cudnn, "benchmark", True),
    lambda: torch.set_num_threads(2),
    lambda: module.register_module_forward_hook(lambda *given: given[2] * 0),
    lambda: register_optimizer_step_post_hook(print),
    lambda: torch.profiler.profile(on_trace_ready=lambda _: sys.exit(1)).start(),
    lambda: enter(torch.autograd.profiler.profile()),
]


def observed():
    """Through what a user would see, and not through the product's own list."""
    weight = torch.ones(2, requires_grad=True)
    product = torch.nn.Identity()(weight * weight).sum()
    if product.requires_grad:
        product.backward()
    return repr([
        (product, weight.grad, (weight[None] @ weight[:, None]).dtype),
        [signal.getsignal(signum) for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGALRM)],
        (any(signal.getitimer(signal.ITIMER_REAL)), signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        (torch.is_anomaly_enabled(), torch.are_deterministic_algorithms_enabled()),
        (torch.backends.cuda.flash_sdp_enabled(), torch.backends.cudnn.benchmark),
        (torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision),
        (torch.get_num_threads(), torch.autograd.forward_ad._current_level),
        (torch._C._len_torch_dispatch_stack(), torch.autograd._profiler_enabled()),
        print in sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks.values(),
    ])  # fmt: skip


def test_this_torch_has_every_setting():
    assert modes.settings().keys() == modes._all().keys()


def test_each_switch_is_undone_for_the_next_attempt(run):
    def train(me, call):
        me.log("before", seen=observed())
        if call.iteration < len(SWITCHES):
            SWITCHES[call.iteration]()
            me.log("after", seen=observed())
            throw()

    job = run(train, size=1)
    before, after = ([e["seen"] for e in job.events(kind)] for kind in ("before", "after"))
    assert before == before[:1] * (len(SWITCHES) + 1)
    assert len(after) == len(SWITCHES) and before[0] not in after


def test_caller_gets_its_own_settings_back(jobs):
    def train(me, call):
        for switch in SWITCHES[:-1]:
            switch()
        raise RestartAbort

    def main(me):
        signal.signal(signal.SIGTERM, lambda *_: None)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("cpu")
        torch.set_float32_matmul_precision("high")
        module.register_module_forward_hook(lambda *given: given[2] * 2)
        before = observed()
        with contextlib.suppress(RestartAbort):
            wrapped(me, train)
        return before, observed(), torch.get_float32_matmul_precision()

    before, after, precision = jobs.spawn(main, 1).wait().returned[0]
    assert (after, precision) == (before, "high")


def test_function_that_completes_keeps_torchs_settings_but_not_its_handlers(jobs):
    def main(me):
        wrapped(me, lambda me, call: [switch() for switch in SWITCHES[:5]])
        return str(torch.get_default_dtype()), signal.getsignal(signal.SIGTERM)

    assert jobs.spawn(main, 1).wait().returned == {0: ["torch.float16", signal.SIG_DFL]}


def test_what_an_import_set_lasts(run, tmp_path):
    (tmp_path / "sets_things.py").write_text(
        "import signal, torch\n"
        "signal.signal(signal.SIGUSR1, signal.SIG_IGN)\n"
        "torch.set_default_dtype(torch.float64)\n"
        "torch.nn.modules.module.register_module_forward_hook(lambda *given: given[2] * 2)\n"
    )

    def train(me, call):
        if call.iteration < 2:
            sys.path.append(str(tmp_path))
            module.register_module_forward_hook(lambda *given: given[2] * 3)
            torch.autograd.set_detect_anomaly(True)
            importlib.import_module("sets_things")
            signal.signal(signal.SIGUSR1, print)
            torch.set_default_dtype(torch.float16)
            throw()
        result = torch.nn.Identity()(torch.ones(()))
        return str(result), signal.getsignal(signal.SIGUSR1), torch.is_anomaly_enabled()

    expected = [str(torch.tensor(2.0)), signal.SIG_IGN, False]
    assert run(train, size=1).returned == {0: expected}


def test_dataloaders_handler_for_dead_workers_lasts(jobs, monkeypatch):
    monkeypatch.setattr(torch.utils.data._utils.signal_handling, "_SIGCHLD_handler_set", False)

    def train(me, call):
        if not call.iteration:
            list(torch.utils.data.DataLoader([1], num_workers=1))
            throw()
        return callable(signal.getsignal(signal.SIGCHLD))

    def main(me):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        return wrapped(me, train)

    assert jobs.spawn(main, 1).wait().returned == {0: True}


@pytest.mark.parametrize("start", [warming_up, SWITCHES[-2]])
def test_next_attempt_can_profile(run, start):
    def train(me, call):
        if not call.iteration:
            start()
            throw()
        with torch.profiler.profile() as profiler:
            torch.ones(1).cos()
        return "aten::cos" in [event.name for event in profiler.events()]

    assert run(train, size=1).returned == {0: True}


def test_profiler_from_before_the_call_keeps_to_its_schedule(jobs):
    def main(me):
        def train(me, call):
            if not call.iteration:
                profiler.step()
                throw()
            return torch.autograd._profiler_enabled()

        schedule = torch.profiler.schedule(wait=1, warmup=0, active=5)
        with torch.profiler.profile(schedule=schedule) as profiler:
            return wrapped(me, train)

    assert jobs.spawn(main, 1).wait().returned == {0: True}
