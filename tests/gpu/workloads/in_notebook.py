"""Runs a notebook that starts CUDA, records one cell twice, and then uses torch.profiler."""

import json

import nbformat
from facts import tell
from nbclient import NotebookClient

START = """
import json
import torch
from gpufl_profiler import profile, scope
from model import build
from torch_tools import profiled

model, inputs = build(width=256, layers=2, batch=4, length=64)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
runs = []

@scope("step")
def step():
    loss = model(inputs).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

step()
torch.cuda.synchronize()
"""
RECORD = """
with profile(f"cell{len(runs)}") as run:
    for _ in range(10):
        step()
runs.append(run)
run
"""
COUNT = """
with profiled() as kernels:
    for _ in range(10):
        step()
tables = [len(run.table("kernels").to_pandas()) for run in runs]
print(json.dumps({"torch_profiler": kernels.total(), "tables": tables}))
"""

cells = [nbformat.v4.new_code_cell(code) for code in (START, RECORD, RECORD, COUNT)]
_, *recorded, counted = NotebookClient(nbformat.v4.new_notebook(cells=cells)).execute().cells
printed = "".join(output.text for output in counted.outputs if output.get("name") == "stdout")
pages = [cell.outputs[-1].get("data", {}).get("text/html", "") for cell in recorded]
tell(**json.loads(printed), reports=sum("<iframe" in page for page in pages))
