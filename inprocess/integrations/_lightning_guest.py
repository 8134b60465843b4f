"""An unedited `fit()` of Lightning's."""

import inspect
import os
from typing import TYPE_CHECKING, Any

from inprocess.exception import RestartAbort
from inprocess.integrations._lightning_directories import keep_directories
from inprocess.integrations._state import Hooks

if TYPE_CHECKING:
    from inprocess.integrations._attaching import Guest

_REFUSED = {"StochasticWeightAveraging", "LearningRateFinder", "BatchSizeFinder"}


def fit_as_guest(trainer: Any, guest: "Guest", fit: Any, bound: inspect.BoundArguments) -> Any:
    def save(
        write: Any, filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        write(filepath, weights_only, *args, **kwargs)
        if not weights_only:
            guest.saved(trainer.global_step, filepath)

    keep_directories(trainer, guest.notes, guest.call.iteration > 0)
    hooks = Hooks()
    try:
        hooks.add(trainer, "save_checkpoint", save)
        if not guest.is_refused:
            _attach(trainer, guest, hooks)
        if guest.is_refused and guest.call.iteration and (path := guest.newest(os.path.isfile)):
            bound.arguments["ckpt_path"] = path
        return fit(*bound.args, **bound.kwargs)
    finally:
        hooks.remove()


def _attach(trainer: Any, guest: "Guest", hooks: Hooks) -> None:
    kinds = {kind.__name__ for each in trainer.callbacks for kind in type(each).__mro__}
    if not any(kind.__module__.startswith("lightning.") for kind in type(trainer).__mro__):
        guest.refuse("remember() takes a Trainer of lightning.pytorch")
    elif refused := kinds & _REFUSED:
        guest.refuse(f"{min(refused)} cannot be remembered")
    else:
        from inprocess.integrations._lightning_run import Run

        own = hooks.nested()
        try:
            Run(trainer, {}, own, guest)
        except (TypeError, RestartAbort) as error:
            own.remove()
            guest.refuse(error)
