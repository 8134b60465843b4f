"""One `fit()` of Lightning's `Trainer`, under `remember`.

A step is committed after the hooks of its batch's end, which need the batch. `ModelCheckpoint` does
not, and is put off until after the commit. So a resumed run begins with that, and with validation.
Lightning's own resumption is not used: it leaves out parts of an epoch's end.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, callbacks
from lightning.pytorch.loops.progress import _BaseProgress
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from inprocess.exception import RestartAbort, RestartError
from inprocess.integrations import _lightning_metrics as metrics
from inprocess.integrations._lightning_data import Data
from inprocess.integrations._lightning_directories import keep_directories
from inprocess.integrations._notes import Notes
from inprocess.integrations._state import Hooks, TrainerState

if TYPE_CHECKING:
    from inprocess.integrations._attaching import Guest

_SAVE = callbacks.ModelCheckpoint.on_train_batch_end
_HARMLESS = "lightning.pytorch.callbacks.progress.", "inprocess."


class Run:
    """Hooks the loops of one trainer."""

    def __init__(
        self, trainer: Any, keywords: Mapping[str, Any], hooks: Hooks, guest: "Guest | None" = None
    ) -> None:
        self._trainer, self._fit, self._epoch = (
            trainer,
            trainer.fit_loop,
            trainer.fit_loop.epoch_loop,
        )
        if "on_run_start" in vars(self._fit):
            raise RestartError("remember() was called twice for one Trainer.")
        self._state = TrainerState(keywords, hooks, guest)
        self.call, self._data = self._state.call, Data(self._state.ping)
        self._savers: list[Any] = []
        self._stepped: set[int] = set()
        self._loader_epoch = 0
        hooks.add(self._fit, "_load_combined_loader_states", self._follow_data)
        hooks.add(self._fit, "on_run_start", self._remember)
        hooks.add(self._fit, "run", self._run)
        hooks.add(self._epoch, "on_run_start", self._start_epoch)
        hooks.add(trainer._logger_connector, "on_batch_end", self._end_batch)
        hooks.add(trainer.strategy, "optimizer_step", self._note_update)
        hooks.add(self._fit, "on_run_end", self._end)
        if not guest:
            hooks.add(trainer, "_fit_impl", self._begin)

    def _begin(self, fit: Any, *args: Any, **kwargs: Any) -> Any:
        keep_directories(self._trainer, Notes(self.call, "trainer"), self.call.iteration > 0)
        return fit(*args, **kwargs)

    def _end(self, end: Any) -> None:
        self._state.retire()
        end()

    def _run(self, run: Any) -> None:
        try:
            run()
        finally:
            for saver in self._savers:
                vars(saver).pop("on_train_batch_end", None)

    def _follow_data(self, load: Any) -> None:
        """Lightning calls this between making the loaders and their first iterator."""
        load()
        step = self._trainer.lightning_module.training_step
        fetches_itself = is_param_in_hook_signature(step, "dataloader_iter", explicit=True)
        self._data.follow(self._fit._combined_loader, prefetches=not fetches_itself)

    def _remember(self, start: Any) -> None:
        start()
        trainer, state, module = self._trainer, self._state, self._trainer.lightning_module
        self._check_callbacks()
        self._schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._optimizers = list(trainer.optimizers)
        state.add("model", module)
        for optimizer in self._optimizers:
            state.add("optimizer", optimizer)
        for scheduler in self._schedulers:
            state.add("scheduler", scheduler)
        for holder in filter(
            None, [trainer.precision_plugin, trainer.datamodule, *trainer.callbacks]
        ):
            varies = isinstance(holder, callbacks.ModelCheckpoint | callbacks.Timer)
            state.add_part(type(holder).__name__, *_accessors(holder), varies=varies)
        for callback in trainer.callbacks:
            state.add_modules_of(callback, module)
        state.add_part("position", self._data.state_dict, self._data.load_state_dict, varies=True)
        state.add_part("loops", self._read_loops, self._write_loops)
        state.add_part(
            "metrics", lambda: metrics.read(trainer), lambda s: metrics.write(trainer, s)
        )
        state.add("callbacks", [trainer.datamodule, *trainer.callbacks])
        if not state.remember(snapshot=self._may_write_late()):
            return
        self._savers = [c for c in trainer.callbacks if type(c).on_train_batch_end is _SAVE]
        for saver in self._savers:
            vars(saver)["on_train_batch_end"] = _nothing
        if state.is_resuming:
            self._enter_epoch()

    def _may_write_late(self) -> bool:
        """Whether code that we do not know runs between the update and the commit."""
        module = self._trainer.lightning_module
        hooks = [type(c).on_train_batch_end for c in [module, *self._trainer.callbacks]]
        known = _SAVE, Callback.on_train_batch_end, LightningModule.on_train_batch_end
        foreign = any(h not in known and not h.__module__.startswith(_HARMLESS) for h in hooks)
        stepping = type(module).optimizer_step is not LightningModule.optimizer_step
        pruning = any(isinstance(c, callbacks.ModelPruning) for c in self._trainer.callbacks)
        return foreign or stepping or pruning or not module.automatic_optimization

    def _check_callbacks(self) -> None:
        trainer = self._trainer
        for holder in trainer.callbacks:
            if isinstance(holder, callbacks.StochasticWeightAveraging):
                raise RestartAbort(
                    "StochasticWeightAveraging replaces the schedulers, and cannot be remembered. "
                    "Use WeightAveraging."
                )

    def _counters(self) -> dict[str, Any]:
        epoch = self._epoch
        loops = (
            self._fit,
            epoch,
            epoch.automatic_optimization,
            epoch.manual_optimization,
            epoch.val_loop,
        )
        return {
            f"{number}.{name}": value
            for number, loop in enumerate(loops)
            for name, value in vars(loop).items()
            if isinstance(value, _BaseProgress)
        }

    def _read_loops(self) -> dict[str, Any]:
        trainer = self._trainer
        now = [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
        return {
            "counters": {name: counter.state_dict() for name, counter in self._counters().items()},
            "batches_that_stepped": self._epoch._batches_that_stepped,
            "loader_epoch": self._fit._last_train_dl_reload_epoch,
            "should_stop": trainer.should_stop,
            "replaced": now != [*self._optimizers, *self._schedulers],
        }

    def _write_loops(self, state: dict[str, Any]) -> None:
        if state["replaced"]:
            raise RestartAbort(
                "An optimizer or a scheduler that fit() replaced cannot be restored."
            )
        for name, counter in self._counters().items():
            counter.load_state_dict(state["counters"][name])
        self._epoch._batches_that_stepped = state["batches_that_stepped"]
        self._loader_epoch, self._trainer.should_stop = state["loader_epoch"], state["should_stop"]

    def _enter_epoch(self) -> None:
        """Leads the loop into the remembered epoch, with the loaders that it had."""
        fit, epochs = self._fit, self._fit.epoch_progress.current
        for loop in fit, self._epoch, self._epoch.val_loop:
            loop.on_iteration_done()  # Forgets that a checkpoint was loaded.
        reloads = self._trainer.reload_dataloaders_every_n_epochs
        if reloads and self._loader_epoch != fit._last_train_dl_reload_epoch:
            epoch, epochs.processed = epochs.processed, self._loader_epoch
            fit._combined_loader = None
            fit.setup_data()
            epochs.processed = epoch
        self._max_steps, self._trainer.should_stop = self._epoch.max_steps, False
        if self._epoch.max_steps != -1:  # Even the last step has an end to run.
            self._epoch.max_steps = max(self._max_steps, self._epoch.global_step + 1)

    def _start_epoch(self, start: Any, fetcher: Any) -> None:
        if not self._state.is_resuming:
            start(fetcher)
            return
        self._epoch.max_steps, self._data.resumes = self._max_steps, True
        iter(fetcher)
        self._state.resume()
        self._fit._resuming_from_checkpoint = True  # Or it would make another iterator.
        start(fetcher)
        self._end_committed_batch(fetcher)

    def _end_committed_batch(self, fetcher: Any) -> None:
        connector = self._trainer._logger_connector
        connector._first_loop_iter = False
        self._save(None)
        type(connector).on_batch_end(connector)
        self._epoch.batch_progress.increment_completed()
        connector.update_train_step_metrics()
        self._epoch.on_advance_end(fetcher)

    def _note_update(self, step: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._stepped.add(id(optimizer))
        return step(optimizer, *args, **kwargs)

    def _end_batch(self, end: Any) -> None:
        if self._trainer.training:
            if self._is_between_steps():
                self._state.memory.commit()
                self._trainer.should_stop |= self.call.should_stop
            self._stepped.clear()
            self._save(self._epoch._results.batch)
        end()

    def _is_between_steps(self) -> bool:
        """Gradients are not kept, so no optimizer may be waiting for more of them."""
        waiting = [o for o in self._trainer.optimizers if id(o) not in self._stepped]
        groups = (group for optimizer in waiting for group in optimizer.param_groups)
        has_gradients = any(p.grad is not None for group in groups for p in group["params"])
        return bool(self._stepped) and not has_gradients

    def _save(self, batch: Any) -> None:
        trainer = self._trainer
        for saver in self._savers:
            _SAVE(saver, trainer, trainer.lightning_module, None, batch, self._epoch.batch_idx)


def _accessors(holder: Any) -> tuple[Any, Any]:
    """As in Lightning's checkpoints, an empty state is not loaded."""

    def load(state: Any) -> None:
        if isinstance(holder, callbacks.ModelCheckpoint) and state.get("dirpath"):
            holder.dirpath = state["dirpath"]  # In another directory it would forget its best.
        if state:
            holder.load_state_dict(state)

    return holder.state_dict, load


def _nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a hook that is called later."""
