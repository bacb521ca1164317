"""Short PyTorch jobs, each with one fault. The arguments are its name, and `planted` or `mended`.

A comment `fix: NAME` marks the line that the advice should point at.
"""

import sys
import tempfile
import time

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, Dataset

ROWS = 16384
WIDTH = 2048
ODD_STEP = 60


def mlp(layers, dtype=torch.bfloat16):
    """With ROWS rows, each layer keeps the GPU busy for longer than it takes to launch."""
    with torch.device("cuda"):
        blocks = [m for _ in range(layers) for m in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
        return nn.Sequential(*blocks).to(dtype), torch.randn(ROWS, WIDTH, dtype=dtype)


def trainer(model):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step(batch):
        optimizer.zero_grad()
        loss = model(batch).square().mean()  # fix: fp32 nchw new_shape
        loss.backward()
        optimizer.step()
        return loss

    return step


def fp32(planted):
    torch.set_float32_matmul_precision("highest" if planted else "high")
    model, batch = mlp(8, torch.float32)
    step = trainer(model)
    for _ in range(60):
        step(batch)


def item(planted):
    model, batch = mlp(48)
    step = trainer(model)
    for _ in range(80):
        step(batch)
        gradients = [parameter.grad for parameter in model.parameters()]
        if planted:
            sum(gradient.norm().item() for gradient in gradients)  # fix: item
        else:
            nn.utils.get_total_norm(gradients)


class Rows(Dataset):
    """Each item is a batch of row numbers, which takes `seconds` of CPU time to make."""

    def __init__(self, batches, seconds):
        self.batches, self.seconds = batches, seconds

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        end = time.perf_counter() + self.seconds
        while time.perf_counter() < end:
            sum(range(1000))
        return torch.randint(ROWS, (ROWS,))


def train_from(rows, epochs, **options):
    model, table = mlp(32)
    step = trainer(model)
    loader = DataLoader(rows, batch_size=None, pin_memory=True, **options)
    for _ in range(epochs):
        for numbers in loader:  # fix: no_workers restarts
            loss = step(table[numbers.cuda(non_blocking=True)])
        loss.item()


def no_workers(planted):
    train_from(Rows(80, 0.035), 1, num_workers=0 if planted else 6)


def restarts(planted):
    train_from(Rows(15, 0), 6, num_workers=6, persistent_workers=not planted)


def nchw(planted):
    layout = torch.contiguous_format if planted else torch.channels_last
    blocks = [m for _ in range(8) for m in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())]
    step = trainer(nn.Sequential(*blocks).to("cuda", torch.bfloat16, memory_format=layout))
    images = torch.randn(64, 64, 112, 112, device="cuda").to(torch.bfloat16, memory_format=layout)
    for _ in range(150):
        step(images)


def checkpoint(planted):
    model, batch = mlp(64)
    step = trainer(model)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(100):
            step(batch)
            if planted and number == ODD_STEP:
                torch.save(model.state_dict(), f"{folder}/model.pt")  # fix: checkpoint


def new_shape(planted):
    model, batch = mlp(8)
    step = trainer(torch.compile(model, dynamic=False))
    for number in range(120):
        step(batch[: ROWS - 512] if planted and number >= ODD_STEP else batch)


@torch.no_grad()
def new_lengths(planted):
    for number in range(100):
        length = 4096 + 8 * (number // 4) * planted
        x = torch.randn(8, 16, length, 128, device="cuda", dtype=torch.bfloat16)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            functional.scaled_dot_product_attention(x, x, x)  # fix: new_lengths


@torch.no_grad()
def decode(planted):
    """A server that rests between requests, which is no fault."""
    model, prompt = mlp(48)
    token = prompt[:1].clone()
    model(token)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        token.copy_(model(token))

    def generate():
        token.copy_(model(prompt)[-1:])
        for _ in range(40):
            if planted:
                token.copy_(model(token))  # fix: decode
            else:
                graph.replay()
        return token.cpu()

    for _ in range(12):
        generate()
        time.sleep(0.05)


def healthy(_):
    """What a sound training script does besides its steps: it accumulates, logs and evaluates."""
    layer = nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, batch_first=True, norm_first=True)
    model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    table = torch.randn(ROWS, WIDTH, device="cuda")
    options = {"batch_size": None, "pin_memory": True, "persistent_workers": True}
    loader = DataLoader(Rows(30, 0.005), num_workers=2, **options)

    def loss_of(numbers):
        with torch.autocast("cuda", torch.bfloat16):
            batch = table[numbers.cuda(non_blocking=True)].view(16, -1, WIDTH)
            return model(batch).float().square().mean()

    for _ in range(3):
        for number, numbers in enumerate(loader):
            loss = loss_of(numbers)
            loss.backward()
            if number % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if number % 10 == 9:
                print("loss", loss.item())
        with torch.no_grad():
            print("validation", sum(loss_of(numbers) for numbers in loader).item())


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2] == "planted")
    torch.cuda.synchronize()
