"""A DDP script that knows nothing of restarts. It resumes from its own checkpoint, if it has one.

inprocess run --nproc 2 --wrap --inject kill:rank=0,step=5 examples/plain_ddp.py
"""

import argparse
import os

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--checkpoint", help="A file to save to every fourth step.")
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
first = 0
if args.checkpoint and os.path.exists(args.checkpoint):
    first, weights = torch.load(args.checkpoint)
    model.load_state_dict(weights)

for step in range(first, args.steps):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(4, 8)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if args.checkpoint and step % 4 == 3 and dist.get_rank() == 0:
        torch.save((step + 1, model.state_dict()), f"{args.checkpoint}.new")
        os.replace(f"{args.checkpoint}.new", args.checkpoint)

if dist.get_rank() == 0:
    total = model.module.weight.sum().item()
    print(f"Trained on {dist.get_world_size()} ranks; the weights add up to {total:.6f}.")
dist.destroy_process_group()
