"""The job that `inprocess doctor` runs on two ranks."""

import os

import torch
import torch.distributed as dist

import inprocess


@inprocess.Wrapper(soft_timeout=60, hard_timeout=90)
def _train(call: inprocess.CallWrapper) -> None:
    on_gpus = dist.is_nccl_available() and torch.cuda.device_count() >= 2
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    for step in range(3):
        dist.all_reduce(total := torch.full((1,), call.iteration + step, device=device))
        if total.item() != 2 * (call.iteration + step):
            raise inprocess.exception.RestartAbort(f"a collective gave {total.item()}")
        call.ping(step)
    if call.state.rank == 0:
        print(f"backend={dist.get_backend()}")


if __name__ == "__main__":
    _train()
