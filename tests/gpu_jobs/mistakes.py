"""PyTorch jobs with one common mistake each, and healthy ones: `python mistakes.py NAME [--mended]`.

known.py lists them. They are sized for an H100. Without a GPU they run with tiny sizes.
"""

import gc
import math
import multiprocessing
import os
import random
import socket
import struct
import threading
import time

import numpy
import steps
import torch
from known import JOBS
from torch import nn
from torch.nn import functional as F
from torch_steps import DEVICE, HAS_GPU, as_graph, autocast, repeat, tick, trainer_of


def sized(size, on_cpu):
    return size if HAS_GPU else on_cpu


def pinned(tensor):
    return tensor.pin_memory() if HAS_GPU else tensor


# --- Transformers


def causal_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Block(nn.Module):
    def __init__(self, width, attend=causal_attention, activate=F.gelu):
        super().__init__()
        self.attend, self.activate = attend, activate
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        batch, length, width = x.shape
        qkv = self.qkv(self.norm1(x))
        q, k, v = (part.view(batch, length, -1, 64).transpose(1, 2) for part in qkv.split(width, dim=2))
        attended = self.attend(q, k, v)
        x = x + self.out(attended.transpose(1, 2).reshape(batch, length, width))
        hidden = self.up(self.norm2(x))
        hidden = self.activate(hidden)
        return x + self.down(hidden)


class GPT(nn.Module):
    def __init__(self, width, layers, length, vocabulary, **options):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(Block(width, **options) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1]) + self.positions
        x = self.norm(self.blocks(x))
        logits = self.head(x)  # planted: odd_vocabulary
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def gpt(width=1024, layers=6, batch=8, length=1024, vocabulary=8192, **options):
    """A model and its batch. By default a step takes about 16 ms."""
    with torch.device(DEVICE):
        model = GPT(sized(width, 64), sized(layers, 2), sized(length, 8), vocabulary, **options)
        return model, torch.randint(vocabulary, (sized(batch, 2), sized(length, 8) + 1))


def gpt_step(mixed=True, **options):
    model, tokens = gpt(**options)
    step = trainer_of(model, model, mixed, lr=1e-4)
    return lambda: step(tokens)


def encoder(width=1024, layers=6, batch=8, length=1024):
    with torch.device(DEVICE):
        model = nn.Sequential(*(Block(sized(width, 64)) for _ in range(sized(layers, 2))))
        return model, torch.randn(sized(batch, 2), sized(length, 8), sized(width, 64))


def healthy_transformer():
    repeat(gpt_step(layers=12, batch=16, vocabulary=16384))


def healthy_graph():
    model, data = encoder(batch=16)
    step = trainer_of(model, capturable=True)
    repeat(as_graph(lambda: step(data)))


def healthy_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    width = sized(2048, 128)
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=sized(8, 1),
        num_attention_heads=width // 128,
        use_cache=False,
    )
    with torch.device(DEVICE):
        model = LlamaForCausalLM(config).to(torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, sized((8, 1024), (1, 8)))
    step = trainer_of(model, lambda batch: model(batch, labels=batch).loss, mixed=False, lr=1e-4)
    repeat(lambda: step(tokens))


def empty_cache(mended):
    step = gpt_step()
    while True:
        step()
        if not mended:
            gc.collect()  # planted: empty_cache
            torch.cuda.empty_cache()  # planted: empty_cache
        tick()


def anomaly(mended):
    torch.autograd.set_detect_anomaly(not mended)
    repeat(gpt_step(layers=8))


def launch_blocking(mended):
    if not mended:
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    repeat(gpt_step(width=768, layers=12))


def no_amp(mended):
    repeat(gpt_step(mixed=mended))


def naive_attention(mended):
    def attend(q, k, v):
        return (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).softmax(-1) @ v  # planted: naive_attention

    repeat(gpt_step(batch=4, length=2048, attend=F.scaled_dot_product_attention if mended else attend))


def handmade_gelu(mended):
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))  # planted: handmade_gelu

    repeat(gpt_step(batch=16, activate=nn.GELU("tanh") if mended else gelu))


def odd_vocabulary(mended):
    repeat(gpt_step(width=768, layers=4, batch=16, vocabulary=50304 if mended else 50257))


def looped_optimizer(mended):
    model, tokens = gpt(width=768, layers=32)
    options = {"fused": True} if mended else {"foreach": False}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, **options)
    while True:
        optimizer.zero_grad()
        with autocast():
            loss = model(tokens)
        loss.backward()
        optimizer.step()  # planted: looped_optimizer
        tick()


def grad_norms(mended):
    model, tokens = gpt(width=768, layers=32)
    step = trainer_of(model, model, lr=1e-4)
    log = {}
    while True:
        step(tokens)
        if mended:
            log["total"] = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        else:
            for name, parameter in model.named_parameters():
                log[name] = parameter.grad.norm().item()  # planted: grad_norms
        tick()


def made_on_cpu(mended):
    model, data = encoder()
    step = trainer_of(model)
    while True:
        if mended:
            step(data + torch.randn_like(data))
        else:
            noise = torch.randn(data.shape).to(DEVICE)  # planted: made_on_cpu
            step(data + noise)
        tick()


def round_trip(mended):
    frozen, data = encoder(batch=16)
    step = trainer_of(encoder(layers=2)[0])
    while True:
        with torch.no_grad(), autocast():
            features = frozen(data)
        if mended:
            step(features.clamp(-3, 3))
        else:
            features = torch.from_numpy(features.cpu().numpy().clip(-3, 3)).to(DEVICE)  # planted: round_trip
            step(features)
        tick()


# --- Convolutions


def resnet(layout=torch.channels_last):
    from torchvision import models

    with torch.device(DEVICE):
        return sized(models.resnet50, models.resnet18)().to(memory_format=layout)


def images_and_labels(batch, side=224, layout=torch.channels_last):
    batch, side = sized(batch, 2), sized(side, side // 7)
    with torch.device(DEVICE):
        return torch.randn(batch, 3, side, side).contiguous(memory_format=layout), torch.randint(1000, (batch,))


def classifier_step(labels, layout=torch.channels_last):
    model = resnet(layout)
    return trainer_of(model, lambda images: F.cross_entropy(model(images), labels))


def healthy_resnet(layout=torch.channels_last):
    images, labels = images_and_labels(256, layout=layout)
    step = classifier_step(labels, layout)
    repeat(lambda: step(images))


def nchw(mended):
    healthy_resnet(torch.channels_last if mended else torch.contiguous_format)


def item_loop(mended):
    model = resnet()
    images, labels = images_and_labels(128)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    correct = 0
    while True:
        optimizer.zero_grad()
        with autocast():
            scores = model(images)
            loss = F.cross_entropy(scores, labels)
        loss.backward()
        optimizer.step()
        best = scores.topk(20).indices
        if mended:
            correct += (best == labels[:, None]).sum()
        else:
            for row in range(len(labels)):
                for place in range(20):
                    correct += (best[row, place] == labels[row]).item()  # planted: item_loop
        tick()


def cudnn_shapes(mended):
    def loss_of(crops):
        return F.cross_entropy(model(crops), labels)  # planted: cudnn_shapes

    torch.backends.cudnn.benchmark = not mended
    model = resnet()
    images, labels = images_and_labels(80, side=256)
    step = trainer_of(model, loss_of)
    chance = random.Random(0)
    while True:
        height, width = (224, 224) if mended else (chance.randint(192, 256), chance.randint(192, 256))
        step(images[:, :, :height, :width].contiguous(memory_format=torch.channels_last))
        tick()


def pageable(mended):
    photos, labels = images_and_labels(192, side=512, layout=torch.contiguous_format)
    photos = pinned(photos.cpu()) if mended else photos.cpu()
    step = classifier_step(labels)
    while True:
        images = photos.to(DEVICE, non_blocking=mended)  # planted: pageable
        step(F.interpolate(images, sized(224, 32)).contiguous(memory_format=torch.channels_last))
        tick()


def no_workers(mended):
    from slow_jobs import loader_of

    loader = loader_of(workers=sized(14, 1) if mended else 0)
    step = classifier_step(torch.randint(1000, (loader.batch_size,), device=DEVICE))
    for images in loader:
        step(images.to(DEVICE, non_blocking=True).contiguous(memory_format=torch.channels_last) / 255)
        tick()


class ConvBlock(nn.Module):
    def __init__(self, channels, bias):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=bias)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x):
        x = self.conv(x)  # planted: conv_bias
        x = self.norm(x)
        return F.relu(x)


def conv_bias(mended):
    with torch.device(DEVICE):
        blocks = [ConvBlock(64, bias=not mended) for _ in range(12)]
        model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1)).to(memory_format=torch.channels_last)
        data = torch.randn(sized((128, 64, 112, 112), (2, 64, 8, 8))).contiguous(memory_format=torch.channels_last)
    step = trainer_of(model)
    repeat(lambda: step(data))


# --- Other models


def mlp(layers):
    width = sized(4096, 64)
    with torch.device(DEVICE):
        return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU()))), width


def float64(mended):
    def loss_of(batch):
        predicted = model(batch)  # planted: float64
        return F.mse_loss(predicted, batch)

    model, width = mlp(layers=5)
    table = numpy.random.default_rng(0).random((2 * width, width))
    features = torch.from_numpy(table.astype(numpy.float32) if mended else table).to(DEVICE)
    step = trainer_of(model.to(features.dtype), loss_of)
    repeat(lambda: step(features))


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.read, self.recur = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, sequence):
        state = torch.zeros_like(sequence[0])
        for x in sequence:
            state = torch.tanh(self.read(x) + self.recur(state))  # planted: tiny_kernels
        return state


def tiny_kernels(mended):
    with torch.device(DEVICE):
        model, sequence = Recurrent(128), torch.randn(50, 32, 128)
    step = trainer_of(model, capturable=mended and HAS_GPU)
    repeat(as_graph(lambda: step(sequence)) if mended else lambda: step(sequence))


# --- Inference


def weights(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) / math.sqrt(shape[-2])


def prefetched(batch):
    """Copies the next batch on a side stream while the last one is in use."""
    while not HAS_GPU:
        yield batch
    side, coming = torch.cuda.Stream(), None
    while True:
        torch.cuda.current_stream().wait_stream(side)
        ready = coming
        with torch.cuda.stream(side):
            coming = batch.to(DEVICE, non_blocking=True)
        if ready is not None:
            ready.record_stream(torch.cuda.current_stream())
            yield ready


@torch.no_grad()
def healthy_inference():
    model = resnet().eval()
    for images in prefetched(pinned(images_and_labels(256)[0].cpu())):
        with autocast():
            model(images.contiguous(memory_format=torch.channels_last)).argmax(1)
        tick()


@torch.no_grad()
def pinned_serial(mended):
    def copied(batch):
        while True:
            yield batch.to(DEVICE, non_blocking=True)  # planted: pinned_serial

    model, width = mlp(layers=4)
    rows = pinned(torch.randn(16 * width, width, device=DEVICE, dtype=torch.bfloat16).cpu())
    for batch in prefetched(rows) if mended else copied(rows):
        with autocast():
            model(batch if HAS_GPU else batch.float())
        tick()


def masked_select(mended):
    """Every expert gets as many tokens, as with a fixed capacity."""
    experts, tokens, width = sized((64, 32768, 1024), (4, 32, 16))
    up, down = weights(experts, width, 4 * width), weights(experts, 4 * width, width)
    data = torch.randn(tokens, width, device=DEVICE, dtype=torch.bfloat16)
    routes = torch.randperm(tokens, device=DEVICE) % experts

    def mix(x):
        mixed = torch.empty_like(x)
        if mended:
            rows = routes.argsort()
            mixed[rows] = (F.gelu(x[rows].view(experts, -1, width) @ up) @ down).flatten(0, 1)
        else:
            for expert in range(experts):
                rows = (routes == expert).nonzero().squeeze(1)  # planted: masked_select
                mixed[rows] = F.gelu(x[rows] @ up[expert]) @ down[expert]
        return x + mixed

    repeat(lambda: mix(mix(mix(mix(data)))))


def small_batch(mended):
    """A norm over a whole clip gets one block for each clip of the batch. A step has 128 clips either way."""
    clips = torch.randn(128, *sized((2048, 1024), (4, 8)), device=DEVICE, dtype=torch.bfloat16)
    layers = [weights(clips.size(2), clips.size(2)) for _ in range(4)]
    while True:
        for x in clips.split(128 if mended else 4):
            for layer in layers:
                x = F.layer_norm(x, x.shape[1:])  # planted: small_batch
                x = F.gelu(x @ layer)
        tick()


def feed_forward(x, up, down):
    return x + F.gelu(x @ up) @ down


def feed_forward_inputs():
    width = sized(2048, 16)
    x = torch.randn(sized(32768, 4096), width, device=DEVICE, dtype=torch.bfloat16)
    return x, weights(width, 4 * width), weights(4 * width, width)


def healthy_compiled():
    block, inputs = torch.compile(feed_forward), feed_forward_inputs()
    while True:
        for _ in range(8):
            block(*inputs)
        tick()


def recompiles(mended):
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    block = torch.compile(feed_forward, dynamic=mended)
    data, up, down = feed_forward_inputs()
    while True:
        x = data[: random.randrange(len(data) // 2, len(data), 8)].clone()
        for _ in range(4):
            x = block(x, up, down)  # planted: recompiles
        tick()


# --- Jobs that wait for the host


def serve_rewards(connection):
    """Answers each request 120 ms after it was sent, however many are under way."""
    while request := connection.recv(8):
        time.sleep(max(struct.unpack("d", request)[0] + 0.12 - time.monotonic(), 0))
        connection.sendall(b"+")


def remote_reward(mended):
    client, server = socket.socketpair()
    threading.Thread(target=serve_rewards, args=[server], daemon=True).start()
    step = gpt_step()
    under_way = 0
    while True:
        step()
        client.sendall(struct.pack("d", time.monotonic()))
        under_way += 1
        if under_way > (12 if mended else 0):  # mended, it trains on while the rewards of earlier steps are due
            under_way -= len(client.recv(1))  # planted: remote_reward
        tick()


def simulate(pipe):
    angle, speed = 1.0, 0.0
    while True:
        force = pipe.recv()
        for _ in range(25_000):
            speed += (force - math.sin(angle) - speed) * 1e-4
            angle += speed * 1e-4
        pipe.send([math.sin(angle), speed] * 4)


@torch.no_grad()
def simulators(mended):
    pipes = []
    for _ in range(8):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=simulate, args=[theirs], daemon=True).start()
        pipes.append(ours)
    policy = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8), nn.Tanh()).to(DEVICE)
    states = pinned(torch.zeros(8, 8))
    while True:
        with autocast():
            forces = policy(states.to(DEVICE, non_blocking=True)).mean(1).tolist()
        seen = []
        for pipe, force in zip(pipes, forces, strict=True):
            pipe.send(force)
            if not mended:
                seen.append(pipe.recv())  # planted: simulators
        states.copy_(torch.tensor([pipe.recv() for pipe in pipes] if mended else seen))
        steps.tick()  # tolist has synchronized


def oversubscribed(mended):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])
    torch.set_num_threads(2 if mended else 32)
    model, data = encoder(width=768, batch=128, length=256)
    clips = torch.rand(128, 256, 768)
    batch = pinned(torch.empty_like(clips))
    step = trainer_of(model)
    while True:
        for clip, row in zip(clips, batch, strict=True):
            row.copy_(clip).sub_(clip.mean()).mul_(2).clamp_(-1, 1)
        step(batch.to(DEVICE, non_blocking=True) if HAS_GPU else data)
        tick()


if __name__ == "__main__":
    steps.main(globals(), lambda name: ("torch._dynamo", *JOBS[name].imports))  # an optimizer imports Dynamo
