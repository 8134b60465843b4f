"""Fine-tunes distilgpt2 with the transformers Trainer, and lives through a killed rank.

    pip install '.[transformers]'
    inprocess run --nproc 3 examples/finetune_gpt2.py --output runs/gpt2 --kill-at 6

It downloads the model (350 MB). The text is the language reference that ships with Python.
"""

import argparse
import os
import pydoc_data.topics
import signal
from pathlib import Path

import torch
import transformers

import inprocess
from inprocess.integrations.transformers import ProgressCallback, last_checkpoint

MODEL, CONTEXT, GLOBAL_BATCH = "distilbert/distilgpt2", 32, 6


class KillRankZero(transformers.TrainerCallback):
    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs) -> None:
        if state.global_step == self.step and args.process_index == 0:
            os.kill(os.getpid(), signal.SIGKILL)


@inprocess.Wrapper(initial_rank_heartbeat_timeout="10m", rank_section_timeouts={"checkpoint": "5m"})
def train(call: inprocess.CallWrapper, samples: list, args: argparse.Namespace) -> None:
    # The same global batch at any world size, so that a step always means the same samples.
    share, rest = divmod(GLOBAL_BATCH, call.state.active_world_size)
    if rest:
        raise inprocess.exception.RestartAbort(f"the ranks cannot share a batch of {GLOBAL_BATCH}")
    settings = transformers.TrainingArguments(  # Inside the function: it holds the rank.
        args.output,
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=share,
        max_steps=args.steps,
        save_steps=5,
        save_total_limit=2,
        logging_steps=1,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}  # So that runs compare.
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, **no_dropout),
        settings,
        train_dataset=samples,
        callbacks=[ProgressCallback(call), KillRankZero(None if call.iteration else args.kill_at)],
    )
    trainer.train(resume_from_checkpoint=last_checkpoint(args.output))
    if trainer.is_world_process_zero():
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        print("losses:", *(f"{loss:.3f}" for loss in losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, required=True, help="where to save and resume from")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--kill-at", type=int, help="kill rank 0 after this many steps")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = "\n".join(pydoc_data.topics.topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    train([{"input_ids": row, "labels": row} for row in rows], args)


if __name__ == "__main__":
    main()
