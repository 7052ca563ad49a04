"""PyTorch jobs whose limit is known from how they are built: `python real_jobs.py NAME`.

Each prints the time after every step, and ends by itself after ten minutes.
"""

import os
import sys
import time

import torch
from torch import nn


def training(model, make_batch):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(make_batch()).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def train(batch=32, layers=12):
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model, data = nn.TransformerEncoder(layer, layers).cuda(), torch.randn(batch, 512, 1024, device="cuda")
    return training(model, lambda: data)


def starved():
    step = train()
    return lambda: (step(), torch.cuda.synchronize(), time.sleep(0.2))


def bursts():
    """Two seconds of work, then three of loading data."""
    step = train()
    return lambda: ([step() for _ in range(30)], torch.cuda.synchronize(), time.sleep(3))


def convnet():
    blocks = [(nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU()) for _ in range(8)]
    model = nn.Sequential(*sum(blocks, ())).cuda().to(memory_format=torch.channels_last)
    data = torch.randn(128, 128, 56, 56, device="cuda").to(memory_format=torch.channels_last)
    return training(model, lambda: data)


def tiny_mlp():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))).cuda()
    return training(model, lambda: torch.randn(8, 64).cuda())


def decode():
    """One token at a time through large weights, as a language model serves a single user."""
    weights = [torch.randn(16384, 16384, device="cuda", dtype=torch.bfloat16) for _ in range(16)]
    token = torch.randn(1, 16384, device="cuda", dtype=torch.bfloat16)
    return lambda: [nn.functional.linear(token, weight) for weight in weights]


def fp64_matmul():
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float64)
    return lambda: matrix @ matrix


def pageable_copy():
    data = torch.ones(2**27)
    return lambda: data.cuda().sum()


def long_scan():
    """A sum along a long axis of a narrow tensor: few threads, each with much to do."""
    data = torch.randn(2_000_000, 4, device="cuda")
    return lambda: data.cumsum(0)


def hang():
    return lambda: (print(time.monotonic(), flush=True), torch.cuda._sleep(10**12))


def rank():
    """For torchrun: ranks that share one GPU and meet after every step."""
    torch.distributed.init_process_group("gloo")
    step = train(batch=8, layers=4)
    return lambda: (step(), torch.distributed.barrier())


if __name__ == "__main__":
    run_step, deadline = globals()[sys.argv[1]](), time.monotonic() + 600
    while time.monotonic() < deadline:
        run_step()
        torch.cuda.synchronize()
        os.write(1, b"%f\n" % time.monotonic())
