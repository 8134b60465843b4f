"""The decorator."""

import functools
import inspect
import logging
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import attrs
import wrapt

from inprocess._launch import schedulers, variables
from inprocess._launch.variables import Launch
from inprocess._membership.protocol.rules import Rules
from inprocess._os.environment import Environment
from inprocess._restart import registry
from inprocess._restart.setup import Setup
from inprocess._saves import early
from inprocess.call import CallWrapper, bind
from inprocess.compose import Step, Steps, flatten
from inprocess.config import PREFIX, FaultToleranceConfig, from_environment, shown
from inprocess.exception import RestartError
from inprocess.health_check._monitor import thresholds
from inprocess.initialize import RetryController
from inprocess.rank_assignment import _groups, _spares
from inprocess.rank_assignment._roster import Chain

__all__ = ["Wrapper"]

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")

_log = logging.getLogger("inprocess")
_calls: dict[int, Setup] = {}
early.guard()


class _Unrelated:
    """Matches a parameter only if that takes anything, and so is not the `CallWrapper`'s."""


class Wrapper:
    """Calls the decorated function again, in the same processes, after a fault on any rank.

    Each hook, and `rank_assignment`, is a callable or a list of them. Other keywords are the
    options of `FaultToleranceConfig`: they override `config`, and `INPROCESS_<OPTION>` variables
    override both. `store_factory(**store_kwargs)` makes the store for the rendezvous.
    """

    _is_script = False

    def __init__(
        self,
        *,
        initialize: Steps = None,
        abort: Steps = None,
        finalize: Steps = None,
        health_check: Steps = None,
        completion: Steps = None,
        terminate: Steps = None,
        rank_assignment: Steps = None,
        store_factory: Callable[..., Any] | None = None,
        store_kwargs: Mapping[str, Any] | None = None,
        journal_callback: Callable[[dict[str, Any]], object] | None = None,
        config: FaultToleranceConfig | None = None,
        **options: Any,
    ) -> None:
        self._hooks = {
            "initialize": flatten(initialize),
            "abort": flatten(abort),
            "finalize": flatten(finalize),
            "health_check": flatten(health_check),
            "completion": flatten(completion),
            "terminate": flatten(terminate),
        }
        if journal_callback is not None and not callable(journal_callback):
            raise TypeError(f"journal_callback={journal_callback!r} is not callable.")
        self._policies, self._callback = flatten(rank_assignment), journal_callback
        self._store_factory, self._store_kwargs = store_factory, dict(store_kwargs or {})
        self._options = (attrs.asdict(config, recurse=False) if config else {}) | options
        self._rules(FaultToleranceConfig(**self._options | from_environment(os.environ)[0]))

    @overload
    def __call__(self, fn: Callable[Concatenate[_Unrelated, P], R]) -> Callable[..., R]: ...
    @overload
    def __call__(self, fn: Callable[Concatenate[CallWrapper, P], R]) -> Callable[P, R]: ...
    @overload
    def __call__(self, fn: Callable[Concatenate[S, _Unrelated, P], R]) -> Callable[..., R]: ...
    @overload
    def __call__(
        self, fn: Callable[Concatenate[S, CallWrapper, P], R]
    ) -> Callable[Concatenate[S, P], R]: ...
    @overload
    def __call__(self, fn: Callable[P, R]) -> Callable[P, R]: ...
    def __call__(self, fn: Any) -> Any:
        lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(check(fn) for check in lazy):
            raise TypeError(
                f"{fn.__qualname__} is a coroutine or a generator, so its body would run after the "
                "wrapper has returned. Wrap a plain function that drives it."
            )
        return wrapt.FunctionWrapper(fn, self._call)

    def _call(self, fn: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        function, environment = bind(fn, args, kwargs), Environment()
        if (outer := _calls.get(os.getpid())) and outer.is_script:
            return _call_within_script(function)
        environment.set(schedulers.variables(os.environ))
        try:
            return self._run(functools.partial(registry.serve, function))
        finally:
            environment.restore()

    def _run(self, function: Callable[[CallWrapper], Any]) -> Any:
        config = self._configure()
        early.end()
        from inprocess._restart import loop, plain  # They import torch, as a launcher must not.

        setup = Setup(
            config=config,
            launch=Launch.read(os.environ),
            hooks=self._hooks,
            rules=self._rules(config),
            store_factory=self._store_factory,
            store_kwargs=self._store_kwargs,
            journal_callback=self._callback,
            is_script=self._is_script,
        )
        if not config.enabled:
            if config.inject:
                _log.warning("inprocess: no injected fault fires, since enabled is off.")
            return plain.run(setup, function)
        if groups := setup.rules.groups:
            _groups.check_size(groups, config.spares, setup.launch.world_size)
        if config.spares >= setup.launch.world_size:
            raise ValueError(
                f"spares={config.spares} leaves none of the {setup.launch.world_size} processes "
                "to train. Launch the spares in addition to the ranks."
            )
        pid = os.getpid()
        if _calls.setdefault(pid, setup) is not setup:
            raise RestartError(
                "A wrapped call is running in this process. Wrap only the outermost."
            )
        try:
            return loop.run(setup, function)
        finally:
            del _calls[pid]

    def _rules(self, config: FaultToleranceConfig) -> Rules:
        limits = [hook for hook in self._hooks["initialize"] if isinstance(hook, RetryController)]
        groups, policies = _groups.choose(self._policies, config), tuple[Step, ...]()
        fixed = bool(groups) or _spares.keeps_size(config, self._is_script)
        if not groups:
            policies = _spares.with_hot_spares(self._policies, config)
            policies = _spares.with_spares(policies, config, fixed)
        attempts = [limit.max_iterations for limit in limits if limit.max_iterations and groups]
        asked = os.environ.get(variables.RESPAWN)
        return Rules(
            Chain(policies),
            end_on_same_exception=not limits,
            most_without_progress=config.max_no_progress_cycles,
            least_gain=config.min_progress_iterations,
            steps_from_file=bool(config.checkpoint_iteration_file),
            census=bool(config.cycle_info_dir or config.journal_dir or self._callback),
            thresholds=thresholds(config),
            grow=config.grow,
            warm_spares=config.warm_spares,
            replacement_wait=config.replacement_timeout,
            respawns=fixed and (asked == "on" or (asked == "default" and self._is_script)),
            least_ranks=max((limit.min_world_size for limit in limits), default=1),
            least_active=max((limit.min_active_world_size for limit in limits), default=1),
            evicts_stragglers=config.evict_stragglers,
            groups=groups,
            most_attempts=min(attempts, default=math.inf),
        )

    def _configure(self) -> FaultToleranceConfig:
        overrides, warnings = from_environment(os.environ)
        config = FaultToleranceConfig(**self._options | overrides)
        if (os.environ.get("LOCAL_RANK") or os.environ.get("RANK") or "0").strip() == "0":
            for warning in warnings:
                _log.warning("inprocess: %s", warning)
            if overrides:
                names = [PREFIX + name.upper() for name in overrides]
                given = ", ".join(f"{name}={shown(name)!r}" for name in names)
                does = "overrides the code:" if overrides.keys() & self._options else "sets"
                _log.warning("inprocess: the environment %s %s.", does, given)
        return config


class ScriptWrapper(Wrapper):
    """The wrapper of `inprocess run --wrap`."""

    _is_script = True


def _call_within_script(function: Callable[[CallWrapper], Any]) -> Any:
    """Calls a wrapped function that `--wrap` did not see, since the script imports it."""
    if not (call := registry.current()).state.rank and not call.iteration:
        _log.warning(
            "inprocess: --wrap restarts the whole script, so the options and hooks of the Wrapper "
            "inside it are not in force. Leave --wrap out to use them."
        )
    return function(call)
