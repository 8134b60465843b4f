"""Keeps the directories of a `fit()` of Lightning's the same across attempts."""

import csv
import os
from pathlib import Path
from typing import Any

from inprocess.integrations._notes import Notes

_PLACE = "_root_dir", "_save_dir", "_name", "_version"


def keep_directories(trainer: Any, notes: Notes, has_restarted: bool) -> None:
    """A logger would take the next free version, and the checkpoints' directory follows that."""
    loggers = [logger for logger in trainer.loggers if hasattr(logger, "_get_next_version")]
    savers = [saver for saver in trainer.checkpoint_callbacks if getattr(saver, "dirpath", None)]
    for logger in loggers if trainer.is_global_zero and not notes.get("directories") else ():
        logger._version = logger.version
    owners = [(trainer, ["_default_root_dir"]), *((logger, _PLACE) for logger in loggers)]
    owners += [(saver, ["dirpath"]) for saver in savers]
    now = [{k: _plain(vars(owner)[k]) for k in keys if k in vars(owner)} for owner, keys in owners]
    first = notes.pin("directories", now)
    if has_restarted and len(first) == len(owners):
        for (owner, _), then in zip(owners, first, strict=True):
            vars(owner).update(then)
        for logger in loggers if trainer.is_global_zero else ():
            _reopen(logger)


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _reopen(logger: Any) -> None:
    """A `CSVLogger` deletes the table that it finds, so that is out of its sight meanwhile."""
    logger._experiment = None
    if not (table := Path(logger.log_dir, "metrics.csv")).is_file():
        return
    aside = table.rename(table.with_suffix(".aside"))
    try:
        writer = logger.experiment
    finally:
        aside.rename(table)
    with table.open(newline="") as file:
        writer.metrics_keys = next(csv.reader(file), [])
