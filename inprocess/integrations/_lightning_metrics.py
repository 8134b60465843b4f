"""What Lightning has gathered of an epoch's metrics. Schedulers and callbacks act on them."""

from typing import Any

from lightning.pytorch.trainer.connectors.logger_connector import result
from torchmetrics import Metric

_TOTALS = "value", "cumulated_batch_size", "_forward_cache", "_update_count", "has_reset"


def read(trainer: Any) -> dict[str, Any]:
    logged = trainer.fit_loop.epoch_loop._results
    return {
        "latest": dict(trainer.callback_metrics),
        "logged": {key: _read_logged(entry) for key, entry in logged.items() if _can_sync(entry)},
    }


def write(trainer: Any, state: dict[str, Any]) -> None:
    metrics = _metrics(trainer)
    for name, values in state.get("metrics", {}).items():  # As format 2 stored them.
        vars(metrics[name]).update(values, _computed=None)
    for key, entry in state["logged"].items():
        meta = result._Metadata(**entry["meta"])
        meta.sync = result._Sync(fn=trainer.strategy.reduce, **entry["sync"])
        made = result._ResultMetric(meta, is_tensor="value" in entry["totals"])
        if not made.is_tensor:
            made.value = metrics[meta.metric_attribute]
        vars(made).update(entry["totals"])
        trainer.fit_loop.epoch_loop._results[key] = made
    trainer._logger_connector._callback_metrics.update(state["latest"])


def _metrics(trainer: Any) -> dict[str, Any]:
    return {n: m for n, m in trainer.lightning_module.named_modules() if isinstance(m, Metric)}


def _can_sync(entry: Any) -> bool:
    """A group of the user's cannot be named in another attempt."""
    return entry.meta.sync.group is None


def _read_logged(entry: Any) -> dict[str, Any]:
    meta, sync = entry.meta, entry.meta.sync
    fields = {key: value for key, value in vars(meta).items() if key != "_sync"}
    totals = {key: value for key, value in vars(entry).items() if key in _TOTALS}
    return {
        "meta": fields | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "totals": {key: value for key, value in totals.items() if not isinstance(value, Metric)},
    }
