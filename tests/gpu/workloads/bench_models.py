"""The benchmark's PyTorch workloads. Each gives a function that takes one step."""

import torch
from model import capture
from torch import nn


def encoder(width, layers, batch, length):
    torch.manual_seed(0)
    with torch.device("cuda"):
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True)
        model = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).bfloat16()
        return model, torch.randn(batch, length, width, dtype=torch.bfloat16)


def training(**shape):
    model, inputs = encoder(**shape)
    # Every step must do the same arithmetic: the optimizer's kernel slows as real training goes on.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, betas=(0.0, 0.0), fused=True)

    def step():
        optimizer.zero_grad()
        loss = model(inputs).float().square().mean()
        loss.backward()
        optimizer.step()
        torch.cuda.synchronize()

    return step


def gpu_bound():
    return training(width=1024, layers=12, batch=16, length=1024)


def launch_bound():
    return training(width=256, layers=6, batch=4, length=64)


def graph():
    model, inputs = encoder(width=512, layers=12, batch=1, length=16)
    with torch.no_grad():
        captured, _ = capture(lambda: model.eval()(inputs))

    def step():
        for _ in range(40):
            captured.replay()
        torch.cuda.synchronize()

    step.weights = model, inputs
    return step


def decoder():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=8, num_attention_heads=16
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).bfloat16().eval()
        prompt = torch.randint(10, 1000, (1, 32))

    def step():
        model.generate(prompt, min_new_tokens=4, max_new_tokens=4, do_sample=False, pad_token_id=0)
        torch.cuda.synchronize()

    return step
