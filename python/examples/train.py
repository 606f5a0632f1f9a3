"""Trains a small transformer to predict the next byte of Python's own library, with DDP.

torchrun --standalone --nproc-per-node 2 python/examples/train.py
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import weftlink  # noqa: F401
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

CONTEXT, WIDTH, BATCH = 32, 64, 16


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, 256)

    def forward(self, text: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.layers(self.bytes(text) + self.positions.weight, mask, is_causal=True))


def train(steps: int) -> list[float]:
    """Gives each step's loss, over all ranks."""
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
    # Each rank draws other samples. DDP gives all of them rank 0's weights.
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(Model())
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for step in range(1, steps + 1):
        samples = text[torch.randint(len(text) - CONTEXT, [BATCH, 1]) + torch.arange(CONTEXT + 1)]
        loss = nn.functional.cross_entropy(model(samples[:, :-1]).transpose(1, 2), samples[:, 1:])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
        losses.append(mean.item())
        if dist.get_rank() == 0 and (step % 20 == 0 or step == steps):
            print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    dist.init_process_group("weftlink")
    train(arguments.steps)
    dist.destroy_process_group()
