//! Steps and phases, in programs that are shaped like PyTorch's.

mod comparing;
mod loops;
mod phases;
mod random;
mod serving;

use gpufl_store::{Frame, FrameKind};
use serde_json::Value;

use crate::support::*;

const LAYERS: u32 = 8;

fn library(function: &str, file: &str) -> Frame {
    python(
        function,
        &format!("/venv/lib/python3.12/site-packages/{file}"),
        1,
    )
}

/// A model of equal layers between an embedding and a head. A pass runs 18 kernels.
#[derive(Clone, Copy)]
struct Model {
    kernel_ns: u64,
    gemm: &'static str,
    /// Whether stacks name the module, and a gradient's stack has its forward frames.
    has_modules: bool,
    /// The thread that launches, if it is not the main one.
    tid: Option<u32>,
}

const MODEL: Model = Model {
    kernel_ns: 200 * US,
    gemm: "gemm",
    has_modules: false,
    tid: None,
};

impl Model {
    /// The frames and the kernel of each launch of a forward pass.
    fn kernels(self) -> Vec<(Vec<Frame>, &'static str)> {
        let kernel = |line, module: String, inner: Option<u32>, name| {
            let mut frames = vec![python("Net.forward", "/app/model.py", line)];
            frames.extend(
                self.has_modules
                    .then(|| Frame::new(FrameKind::Module, module)),
            );
            frames.extend(inner.map(|line| python("Block.forward", "/app/model.py", line)));
            (frames, name)
        };
        let layers = (0..LAYERS).flat_map(|layer| {
            [(11, self.gemm), (12, "gelu")]
                .map(|(line, name)| kernel(22, format!("Net.layers.{layer}"), Some(line), name))
        });
        let embedding = kernel(20, "Net.embed".into(), None, "embedding");
        let head = kernel(23, "Net.head".into(), None, self.gemm);
        [embedding]
            .into_iter()
            .chain(layers)
            .chain([head])
            .collect()
    }

    fn launch(self, job: &mut Job, line: u32, frames: &[Frame], name: &str) {
        job.under(frames, |job| {
            job.launch_as(line, name, self.kernel_ns, |it| {
                it.tid = self.tid.or(it.tid)
            });
        });
    }

    fn forward(self, job: &mut Job, line: u32) {
        for (frames, name) in self.kernels() {
            self.launch(job, line, &frames, name);
        }
    }

    fn backward(self, job: &mut Job, line: u32) {
        let marker = |name| Frame::new(FrameKind::Marker, name);
        let autograd = Self {
            tid: Some(7),
            ..self
        };
        for (forward, name) in self.kernels().into_iter().rev() {
            let mut frames = vec![marker("[backward]")];
            if self.has_modules {
                frames.extend(forward.into_iter().chain([marker("[gradient]")]));
            }
            frames.push(Frame::new(FrameKind::Native, format!("{name}_backward")));
            autograd.launch(job, line, &frames, name);
        }
    }

    /// Lines 30 to 32: a batch, and both passes.
    fn gradients(self, job: &mut Job) {
        (0..2).for_each(|_| job.upload(30, 1 << 20, "pinned"));
        self.forward(job, 31);
        self.backward(job, 32);
    }

    /// A training step of 39 operations, at lines 30 to 35.
    fn step(self, job: &mut Job) {
        self.gradients(job);
        optimize(job);
    }
}

fn optimize(job: &mut Job) {
    job.call(library("Adam.step", "torch/optim/adam.py"), |job| {
        job.launch(34, "update", 300 * US)
    });
    job.wait(35);
}

/// A pass of an `nn.Sequential`, which has no launch besides those of its equal layers.
fn sequential(job: &mut Job, line: u32, kernel_ns: u64) {
    for layer in 0..2 * LAYERS {
        let (class, name) =
            [("Linear.forward", "gemm"), ("GELU.forward", "gelu")][layer as usize % 2];
        let frames = [
            Frame::new(FrameKind::Module, "Sequential"),
            library("Sequential.forward", "torch/nn/modules/container.py"),
            Frame::new(FrameKind::Module, format!("Sequential.{layer}")),
            library(class, "torch/nn/modules/layers.py"),
        ];
        job.sleep(15 * US);
        Model { kernel_ns, ..MODEL }.launch(job, line, &frames, name);
    }
}

/// A second of imports, and a loop that moves 75 parameters to the GPU.
fn start_up(job: &mut Job) {
    job.call(
        python("_find_and_load", "<frozen importlib._bootstrap>", 1),
        |job| job.compute(1, SECOND),
    );
    job.call(
        library("Module._apply", "torch/nn/modules/module.py"),
        |job| {
            (0..75).for_each(|_| job.upload(5, 4 << 20, "pageable"));
        },
    );
}

/// A program that starts up, runs `step` with each number below `count`, and takes a second to exit.
fn script(count: u64, mut step: impl FnMut(&mut Job, u64)) -> Store {
    Store::of(|job| {
        start_up(job);
        (0..count).for_each(|index| step(job, index));
        job.sleep(SECOND);
    })
}

fn compile(job: &mut Job, line: u32, ns: u64) {
    job.call(
        library("_compile", "torch/_dynamo/convert_frame.py"),
        |job| job.compute(line, ns),
    );
}

/// Each loop of a report, as its kind and count.
fn loops(report: &Value) -> Vec<(&str, u64)> {
    let loops = list(&report["steps"]).iter();
    loops
        .map(|it| (it["kind"].as_str().unwrap(), number(&it["count"])))
        .collect()
}

#[track_caller]
fn assert_near(value: &Value, expected_ns: u64) {
    let ns = number(value);
    assert!(
        ns.abs_diff(expected_ns) <= expected_ns / 20,
        "{ns} is not near {expected_ns}"
    );
}
