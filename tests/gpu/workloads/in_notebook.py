"""Runs a notebook that starts CUDA, records one cell twice, and then uses torch.profiler."""

import json
import sys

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
notebook = nbformat.v4.new_notebook(cells=cells)
NotebookClient(notebook, allow_errors=True).execute()
outputs = [output for cell in notebook.cells for output in cell.outputs]
for output in outputs:
    print(output.get("text", ""), *output.get("traceback", []), sep="\n", file=sys.stderr)
printed = "".join(it.text for it in notebook.cells[-1].outputs if it.get("name") == "stdout")
tell(
    **json.loads(printed or "{}"),
    reports=sum("<iframe" in it.get("data", {}).get("text/html", "") for it in outputs),
    errors=[f"{it.ename}: {it.evalue}" for it in outputs if it.output_type == "error"],
)
