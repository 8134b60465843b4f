"""Trains a policy on rollouts from generators that come and go.

    inprocess run --nproc 5 \
        --inject 'kill:group=generator-0,step=50; exception:group=trainer,rank=1,step=150' \
        examples/reinforce.py

A trainer of two ranks learns which of eight actions pays in each of eight situations. In each
round it sends its weights to the generators, and takes their rollouts. It keeps stepping while a
generator is away, and when it restarts itself, it resumes from memory. One process is a spare.
"""

import time

import torch
import torch.distributed as dist
from torch import nn

import inprocess

SIZE, ROLLOUTS, STEPS = 8, 64, 300
TRAINER = "trainer", 0


def roll_out(weights: torch.Tensor) -> torch.Tensor:
    """Rows of a situation, an action, its probability and its reward."""
    situations = torch.randint(SIZE, (ROLLOUTS,))
    policy = torch.distributions.Categorical(logits=weights[situations])
    actions = policy.sample()
    rewards = actions == (situations + 1) % SIZE
    return torch.stack([situations, actions, policy.log_prob(actions).exp(), rewards], dim=1)


def exchange(
    peers: inprocess.groups.Peers, weights: torch.Tensor, own: torch.Tensor
) -> torch.Tensor:
    """Runs on the rank 0 of each group, and returns the generators' rollouts."""
    if peers.members[0] == TRAINER:
        inprocess.groups.broadcast(weights, 0, peers.group)
    gathered = [torch.empty_like(own) for _ in peers.members]
    dist.all_gather(gathered, own, group=peers.group)
    return torch.cat(gathered)[ROLLOUTS:]


def generate(call: inprocess.CallWrapper) -> None:
    weights = torch.zeros(SIZE, SIZE)
    while True:
        received = weights.clone()  # A round that fails may leave garbage in it.
        rollouts = roll_out(weights)
        try:
            with call.peers(backend="gloo") as peers:
                exchange(peers, received, rollouts)
        except inprocess.exception.PeerLost:
            continue
        if TRAINER in peers.returned:
            return
        weights = received
        time.sleep(0.005)  # Real rollouts would take longer.
        call.ping()


def train(call: inprocess.CallWrapper) -> None:
    policy = nn.Embedding.from_pretrained(torch.zeros(SIZE, SIZE), freeze=False)
    model = nn.parallel.DistributedDataParallel(policy)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    memory = call.remember(model=model, optimizer=optimizer)
    leads, batch = dist.get_rank() == 0, [torch.empty(0, 4)]
    if leads:
        print(f"the trainer begins at step {memory.step}", flush=True)
    while memory.step < STEPS:
        try:
            with call.peers(backend="gloo") as peers:
                if leads:
                    fresh = exchange(peers, policy.weight.detach(), torch.zeros(ROLLOUTS, 4))
            if leads and len(fresh):
                batch[0] = fresh
            if leads and peers.joined:
                print(f"step {memory.step}: {', '.join(map(str, peers.joined))} joined", flush=True)
        except inprocess.exception.PeerLost as lost:
            if leads:
                print(f"step {memory.step} uses the last rollouts again. {lost}", flush=True)
        dist.broadcast_object_list(batch, src=0)
        if not len(batch[0]):
            continue
        situations, actions, chances, rewards = batch[0].chunk(2)[dist.get_rank()].T
        now = model(situations.long()).softmax(1).gather(1, actions.long()[:, None]).flatten()
        optimizer.zero_grad()
        ((now / chances).clamp(max=2) * (rewards.mean() - rewards)).mean().backward()
        optimizer.step()
        memory.commit()
    if leads:
        print(f"the reward is {roll_out(policy.weight.detach())[:, 3].mean():.2f}")


@inprocess.Wrapper(replica_groups="trainer:2, generator:2x1")
def main(call: inprocess.CallWrapper) -> None:
    dist.init_process_group("gloo")
    train(call) if call.replica_group == TRAINER else generate(call)


if __name__ == "__main__":
    main()
