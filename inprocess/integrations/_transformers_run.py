"""One `train()` of the transformers `Trainer`, under `remember`.

A step is committed before any callback hears of its end, which keeps logging, evaluation and saving
out of the update window. So a resumed run begins with what follows the commit.
"""

import functools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers.trainer_callback import ExportableState

from inprocess.data._position import Position
from inprocess.exception import RestartError
from inprocess.integrations._state import TrainerState, hook

_SAME_ON_ALL_RANKS = "epoch", "global_step", "num_input_tokens_seen"
_RESULTS = "total_flos", "best_metric", "best_global_step", "best_model_checkpoint"
_TOTALS = (
    *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),
)


class Run:
    """Hooks the methods of one trainer."""

    def __init__(self, trainer: Any, keywords: Mapping[str, Any]) -> None:
        if "_run_epoch" in vars(trainer):
            raise RestartError("remember() was called twice for one Trainer.")
        if trainer.args.auto_find_batch_size:
            raise ValueError("With auto_find_batch_size, a restart could choose another batch.")
        self._trainer, self._state = trainer, TrainerState(keywords)
        self.call, self._position = self._state.call, Position(self._state.call.ping)
        self._step: dict[str, Any] = {}
        """The epoch's number, and what is logged of the latest update."""
        self._history, self._history_length = b"", -1
        self._epochs_begun, self._is_repeating = 0, False
        hook(trainer.callback_handler, "call_event", self._call_event)
        hook(trainer, "_run_epoch", self._run_epoch)
        hook(trainer, "_init_training_state", self._note_first_epoch)
        hook(trainer, "_evaluate", self._unless_resuming)
        hook(trainer, "_get_grad_norm", self._note_norm)
        hook(trainer, "_maybe_log_save_evaluate", self._log_save_evaluate)
        hook(trainer, "_load_rng_state", lambda load, folder: folder and load(folder))
        hook(trainer, "get_resumed_dataloader", lambda get, loader, count: loader)

    def _note_first_epoch(self, begin: Any, *args: Any, **kwargs: Any) -> Any:
        found = begin(*args, **kwargs)
        self._epochs_begun = found[0]
        return found

    def _call_event(
        self, send: Any, event: str, args: Any, state: Any, *rest: Any, **more: Any
    ) -> Any:
        if event == "on_step_end" and not self._is_repeating:
            self._state.memory.commit()
        if event == "on_epoch_begin":
            self._epochs_begun += 1
            if self._state.is_resuming and self._epochs_begun <= self._step["epoch"]:
                return self._trainer.control
        if event == "on_step_end" and self.call.should_stop:
            rest[0].should_save = rest[0].should_training_stop = True
        control = send(event, args, state, *rest, **more)
        if event == "on_optimizer_step":
            self._step["learning_rate"] = self._trainer._get_learning_rate()
        if event == "on_train_begin":
            self._remember()
        return control

    def _remember(self) -> None:
        trainer, state = self._trainer, self._state
        state.add("model", trainer.model)
        state.add("optimizer", getattr(trainer.optimizer, "optimizer", trainer.optimizer))
        state.add("scheduler", trainer.lr_scheduler)
        if trainer.accelerator.scaler is not None:
            state.add("scaler", trainer.accelerator.scaler)
        state.add_part("position", self._position.state_dict, self._position.load_state_dict)
        state.add_part("step", self._step.copy, self._step.update)
        state.add_part("history", self._read_history, self._write_history)
        self._add_attributes("counters", lambda: trainer.state, _SAME_ON_ALL_RANKS)
        self._add_attributes("results", lambda: trainer.state, _RESULTS)
        self._add_attributes("totals", lambda: trainer, _TOTALS)
        self._add_attributes("control", lambda: trainer.control, tuple(vars(trainer.control)))
        for callback in trainer.callback_handler.callbacks:
            state.add_modules_of(callback, trainer.model)
            if isinstance(callback, ExportableState):
                write = functools.partial(_write_callback, callback)
                state.add_part(type(callback).__name__, callback.state, write)
        state.remember()

    def _add_attributes(self, name: str, owner: Callable[[], Any], keys: tuple[str, ...]) -> None:
        self._state.add_part(
            name,
            lambda: {key: getattr(owner(), key) for key in keys},
            lambda values: vars(owner()).update(values),
        )

    def _read_history(self) -> bytes:
        """It grows with the run, so it is packed only when it has changed."""
        history = self._trainer.state.log_history
        if len(history) != self._history_length:
            self._history = zlib.compress(json.dumps(history, default=_plain).encode(), 1)
            self._history_length = len(history)
        return self._history

    def _write_history(self, packed: bytes) -> None:
        self._trainer.state.log_history = json.loads(zlib.decompress(packed))

    def _unless_resuming(self, evaluate: Any, *args: Any, **kwargs: Any) -> Any:
        """`eval_on_start` has had its turn."""
        return None if self._state.is_resuming else evaluate(*args, **kwargs)

    def _note_norm(self, get: Any, *args: Any, **kwargs: Any) -> Any:
        norm = get(*args, **kwargs)
        self._step["grad_norm"] = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        return norm

    def _log_save_evaluate(self, act: Any, loss: Any, norm: Any, *args: Any, **kwargs: Any) -> None:
        """A resumed epoch may have made no update of its own."""
        if kwargs.get("learning_rate") is None:
            norm, kwargs["learning_rate"] = map(self._step.get, ("grad_norm", "learning_rate"))
        act(loss, norm, *args, **kwargs)

    def _run_epoch(self, run: Any, /, **given: Any) -> None:
        loader, epoch, args = given["train_dataloader"], given["epoch"], self._trainer.args
        self._position.follow([loader])
        if not self._state.is_resuming:
            self._step["epoch"] = epoch
            skip = given["steps_trained_in_current_epoch"] * (epoch == given["epochs_trained"])
            start = functools.partial(self._position.begin, loader.__iter__, skip)
            run(**given | {"train_dataloader": _Pass(loader, start, self._position)})
        elif epoch == self._step["epoch"]:
            given |= {"epochs_trained": epoch, "resume_from_checkpoint": ""}
            given["steps_trained_in_current_epoch"] = self._position.taken
            start = functools.partial(self._resume, given)
            ignores, args.ignore_data_skip = args.ignore_data_skip, False
            try:
                run(**given | {"train_dataloader": _Pass(loader, start, self._position)})
            finally:
                args.ignore_data_skip = ignores

    def _resume(self, given: Mapping[str, Any]) -> None:
        """Finds the place in the data, and ends the committed step."""
        trainer = self._trainer
        self._position.resume(given["train_dataloader"].__iter__)
        self._state.resume()
        self._is_repeating = True
        handler = trainer.callback_handler
        trainer.control = handler.on_step_end(trainer.args, trainer.state, trainer.control)
        self._is_repeating = False
        names = "model", "trial", "epoch", "ignore_keys_for_eval", "start_time"
        trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *(given[name] for name in names))
        if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
            self._position.end()


class _Pass:
    """A loader for one epoch, whose batches come through its position."""

    def __init__(self, loader: Any, start: Callable[[], None], position: Position) -> None:
        self._loader, self._start, self._position = loader, start, position

    def __iter__(self) -> Iterator[Any]:
        self._start()
        return self._position

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _write_callback(callback: Any, state: dict[str, Any]) -> None:
    """The `Trainer` would make a new one, but the script may hold this one."""
    arguments = {
        key: value for key, value in state.get("args", {}).items() if key in vars(callback)
    }
    for key, value in (arguments | state.get("attributes", {})).items():
        setattr(callback, key, value)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
