"""The training step that the PyTorch jobs share. Importing it doesn't start CUDA."""

import steps
import torch

HAS_GPU = torch.cuda.device_count() > 0  # which asks NVML
DEVICE = "cuda" if HAS_GPU else "cpu"
if not HAS_GPU:
    torch.set_num_threads(1)


def tick():
    if HAS_GPU:
        torch.cuda.synchronize()
    steps.tick()


def repeat(step):
    while True:
        step()
        tick()


def autocast(enabled=True):
    return torch.autocast(DEVICE, torch.bfloat16, enabled=enabled and HAS_GPU, cache_enabled=False)


def trainer_of(model, loss_of=None, mixed=True, **options):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **options)

    def step(batch):
        optimizer.zero_grad()
        with autocast(mixed):
            loss = loss_of(batch) if loss_of else model(batch).float().square().mean()
        loss.backward()
        optimizer.step()

    return step


def as_graph(step):
    """Returns a function that replays the step, whose optimizer must be `capturable`."""
    if not HAS_GPU:
        return step
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # a capture needs its warm-up on another stream
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda step=step: graph.replay()  # the step keeps alive the tensors that the graph uses
