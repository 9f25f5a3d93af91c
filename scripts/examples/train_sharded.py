"""Trains an attention layer to denoise one long signal that is spread over the ranks.

    torchrun --standalone --nproc-per-node 2 scripts/examples/train_sharded.py

It uses NCCL if every local rank has a GPU, and gloo on the CPU otherwise. No rank builds the whole pattern.
"""

import argparse
import datetime
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from csr_attention import distributed, patterns

HEADS, DIM, CHANNELS = 2, 16, 4


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(CHANNELS, 3 * HEADS * DIM)
        self.output = nn.Linear(HEADS * DIM, CHANNELS)

    def forward(self, x: Tensor, sharded: distributed.ShardedPattern) -> Tensor:
        q, k, v = self.qkv(x).view(1, len(x), 3, HEADS, DIM).permute(2, 0, 3, 1, 4)
        out = distributed.sparse_attention(q, k, v, sharded)
        return self.output(out[0].transpose(0, 1).flatten(1))


def train(tokens: int, reach: int, steps: int, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    start, stop = tokens * rank // ranks, tokens * (rank + 1) // ranks
    rows = patterns.window(stop - start, reach, reach, num_keys=tokens, query_start=start, device=device)
    sharded = distributed.ShardedPattern(rows)
    print(f"rank {rank}: {sharded}\n", end="", flush=True)  # one write, so that the ranks' lines do not mingle

    position = torch.arange(start, stop, device=device)[:, None]
    clean = torch.sin(position * torch.arange(1, CHANNELS + 1, device=device) / 200)
    torch.manual_seed(rank)
    model = DistributedDataParallel(Denoiser().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(steps + 1):
        noisy = clean + torch.randn_like(clean)
        loss = (model(noisy, sharded) - clean).square().sum() / (tokens * CHANNELS)
        optimizer.zero_grad()
        (loss * ranks).backward()  # DDP averages over the ranks, but their losses are parts of one sum
        optimizer.step()
        if step % 10 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step}: mean squared error {total:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192, help="the length of the signal, over all ranks")
    parser.add_argument("--reach", type=int, default=16, help="how far each token looks to either side")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--init-method", default="env://", help="passed to init_process_group, as file:///path")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=args.init_method,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=datetime.timedelta(minutes=2),
    )
    try:
        train(args.tokens, args.reach, args.steps, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
