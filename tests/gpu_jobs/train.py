"""A GPU-bound PyTorch job: training steps of a small transformer."""

import argparse
from contextlib import nullcontext

import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--profile", metavar="FILE", help="save what PyTorch's profiler saw of the whole job")
args = parser.parse_args()
width, batch_size, tokens = 1024, 32, 512

with (
    torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) if args.profile else nullcontext() as seen
):
    options = {"device": "cuda", "dtype": torch.bfloat16, "batch_first": True}
    model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(width, 16, 4 * width, **options) for _ in range(6)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(batch_size, tokens, width, device="cuda", dtype=torch.bfloat16)
    for _ in range(args.steps):
        optimizer.zero_grad()
        model(batch).float().square().mean().backward()
        optimizer.step()
    torch.cuda.synchronize()
if args.profile:
    seen.export_chrome_trace(args.profile)
