"""The findings of PyTorch jobs: each planted fault is named, and each mended job has none."""

import re
from typing import Any

from harness.context import WORKLOADS, Context, python
from harness.registry import check

from checks.report import report_of

SCRIPT = "faults.py"
ODD_STEP = 60


def line_to_fix(fault: str) -> str:
    lines = (WORKLOADS / SCRIPT).read_text().splitlines()
    marked = (n for n, line in enumerate(lines, 1) if fault in line.partition("# fix:")[2].split())
    return f"{SCRIPT}:{next(marked)})"


def findings_of(context: Context, fault: str, variant: str) -> list[Any]:
    name = f"{fault}-{variant}"
    # A warm cache would hide the compiler. This one is also outside Inductor's usual folder.
    cache = f"TORCHINDUCTOR_CACHE_DIR={context.folder / f'{name}-cache'}"
    run = context.record(["env", cache, *python(SCRIPT, fault, variant)], name=name)
    found = report_of(context, name, run)["findings"]
    for finding in found:
        label = f"{variant}: {finding['kind']}, {finding['share']:.0%}"
        context.result.note(label, f"{finding['evidence']}\n{finding['advice']}")
    # Dense matrix products reach the power limit of some GPUs, which no program can help.
    return [finding for finding in found if finding["kind"] != "throttling"]


def planted(context: Context, fault: str, kind: str, evidence: str, advice: str) -> Any:
    """Expects only this finding, whose texts match the two patterns. Returns it."""
    found = findings_of(context, fault, "planted")
    context.result.equal("planted", [finding["kind"] for finding in found], [kind])
    finding: Any = next((it for it in found if it["kind"] == kind), {})
    line = re.escape(line_to_fix(fault))
    for field, pattern in [("evidence", evidence), ("advice", advice), ("advice", line)]:
        has_it = re.search(pattern, finding.get(field, "")) is not None
        context.result.expect(f"  its {field} has", has_it, pattern)
    return finding


def mended(context: Context, fault: str) -> None:
    found = findings_of(context, fault, "mended")
    context.result.equal("mended", [finding["kind"] for finding in found], [])


@check("torch", alone=True, timeout=60)
def finds_fp32(context: Context) -> None:
    """Matrix products in fp32 use no tensor cores, and those in TF32 do."""
    planted(context, "fp32", "no_tensor_cores", r"Linear\.forward", "autocast")
    mended(context, "fp32")


@check("torch", alone=True, timeout=60)
def finds_item(context: Context) -> None:
    """Reading each gradient's norm is a wait in a loop."""
    planted(context, "item", "wait_in_loop", "aten::item", "on the GPU")
    mended(context, "item")


@check("torch", alone=True, timeout=60)
def finds_no_workers(context: Context) -> None:
    """A loader that runs in the training thread needs workers."""
    planted(context, "no_workers", "starved_input", "__getitem__", "num_workers")
    mended(context, "no_workers")


@check("torch", alone=True, timeout=60)
def finds_restarts(context: Context) -> None:
    """Workers that start again in each epoch need to persist."""
    planted(context, "restarts", "loader_restarts", "5 times", "persistent_workers")
    mended(context, "restarts")


@check("torch", alone=True, timeout=60)
def finds_nchw(context: Context) -> None:
    """Convolutions on NCHW tensors are transposed, and those on channels_last are not."""
    planted(context, "nchw", "layout_transposes", "nchwToNhwc|nhwcToNchw", "channels_last")
    mended(context, "nchw")


@check("torch", alone=True, timeout=60)
def finds_checkpoint(context: Context) -> None:
    """A checkpoint is one stall, and its copies and waits are not findings of their own."""
    finding = planted(context, "checkpoint", "stall", "serialization.py", "async_save")
    context.result.equal("  stalls", len(finding.get("steps", [])), 1)
    mended(context, "checkpoint")


@check("torch", "triton", alone=True, timeout=150)
def finds_new_shape(context: Context) -> None:
    """torch.compile compiles again at the step with a new shape. Compiling once is no fault."""
    finding = planted(context, "new_shape", "compiling", "torch.compile", "dynamic")
    context.result.equal("  recompiles", finding.get("steps"), [ODD_STEP])
    mended(context, "new_shape")


@check("torch", alone=True, timeout=60)
def finds_new_lengths(context: Context) -> None:
    """cuDNN compiles its attention for each new length."""
    planted(context, "new_lengths", "compiling", "cuDNN", "sdpa_kernel")
    mended(context, "new_lengths")


@check("torch", alone=True, timeout=60)
def finds_decode(context: Context) -> None:
    """Eager decoding is launch-bound. A graph is not, and neither is a rest between requests."""
    planted(context, "decode", "launch_bound", "token", "CUDA graph")
    mended(context, "decode")


@check("torch", alone=True, timeout=60)
def finds_nothing(context: Context) -> None:
    """A sound transformer job, which accumulates gradients, logs and evaluates, has no finding."""
    mended(context, "healthy")
