"""Trains a small character-level language model with DDP, and loses no step to faults.

    inprocess run --nproc 4 examples/char_lm.py            # train
    inprocess run --nproc 4 examples/char_lm.py --faults   # with an exception, a kill and a hang
    inprocess verify --nproc 4 examples/char_lm.py         # check that faults change nothing

The text is the Python language reference that ships with Python, or your own with --text.
"""

import argparse
import os
import pydoc_data.topics
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import inprocess

CONTEXT, GLOBAL_BATCH = 48, 48
history: list[str] = []  # Outside the function, so it lasts as long as this process does.


class CharLM(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 32)
        self.rnn = nn.GRU(32, width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.head(self.rnn(self.embed(text))[0])


def my_share(text: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """A step's global batch is the same at any world size; each rank takes its part."""
    starts = torch.randint(len(text) - CONTEXT, (GLOBAL_BATCH, 1), generator=generator)
    return text[starts[dist.get_rank() :: dist.get_world_size()] + torch.arange(CONTEXT + 1)]


# Steps take milliseconds here, so five seconds without one is a hang.
@inprocess.Wrapper(soft_timeout=5, hard_timeout=30)
def train(call: inprocess.CallWrapper, text: torch.Tensor, args: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = CharLM()
    with call.disable_hang_protection():  # The first optimizer takes seconds to import.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model = nn.parallel.DistributedDataParallel(model)
    generator = torch.Generator().manual_seed(0)
    memory = call.remember(
        model=model, optimizer=optimizer, generator=generator, checkpoint_dir=args.checkpoints
    )
    history.append(describe_attempt(call, memory.step))

    for step in range(memory.step, args.steps):
        if args.faults:
            misbehave(call, step, args.steps)
        batch = my_share(text, generator)
        logits = model(batch[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        (loss * len(batch) * dist.get_world_size() / GLOBAL_BATCH).backward()
        optimizer.step()
        memory.commit()
        if dist.get_rank() == 0 and (step % 50 == 0 or step + 1 == args.steps):
            print(f"step {step:4}  loss {loss.item():.3f}", flush=True)
    if dist.get_rank() == 0:
        print("", *history, sep="\n")


def describe_attempt(call: inprocess.CallWrapper, step: int) -> str:
    pids = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    pids[dist.get_rank()] = os.getpid()
    dist.all_reduce(pids)
    line = f"attempt {call.iteration}: from step {step}, in pids {pids.tolist()}"
    if restart := call.last_restart:
        line = f"  restart in {restart.duration * 1000:.0f} ms: {restart.description}\n{line}"
    return line


def misbehave(call: inprocess.CallWrapper, step: int, steps: int) -> None:
    now = call.iteration, call.state.initial_rank, step
    if now == (0, 1, steps // 4):
        print(f"step {step:4}  rank 1 raises", flush=True)
        raise RuntimeError("a bad batch")
    if now == (1, 0, steps // 2):
        print(f"step {step:4}  rank 0 is killed", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if now == (2, 3, 3 * steps // 4):
        print(f"step {step:4}  rank 3 hangs", flush=True)
        time.sleep(3600)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a text file to learn from")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoints", type=Path, help="a directory to save to and resume from")
    parser.add_argument("--faults", action="store_true", help="inject three faults")
    args = parser.parse_args()
    reference = "\n".join(pydoc_data.topics.topics.values()).encode()
    text = torch.tensor(list(args.text.read_bytes() if args.text else reference))
    if len(text) <= CONTEXT:
        parser.error(f"the text must be longer than {CONTEXT} bytes")
    train(text, args)


if __name__ == "__main__":
    main()
