//! A training run with something in every table.

use gpufl_store::{Frame, FrameKind, Loss, Timestamp};

use super::*;

pub const GEMM: &str = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x256x64";
const GELU: &str = "void at::native::vectorized_elementwise_kernel<4, at::native::GeluCUDAKernelImpl(at::TensorIteratorBase&)::{lambda(c10::BFloat16)#1}, std::array<char*, 2ul> >(int)";
const ATTENTION: &str = "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, 128, 128, 4, cutlass::bfloat16_t>, true>(Flash_fwd_params)";
const ADAM: &str = "void at::native::multi_tensor_apply_kernel<at::native::FusedAdamMathFunctor<float, 4> >(float)";
pub const ALL_REDUCE: &str =
    "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)";
pub const STEPS: u64 = 40;

/// Two ranks whose input comes late.
pub fn training(host: &mut Host) {
    for rank in 0..2 {
        let mut job = host.job(
            100 + rank,
            &[("rank", &rank.to_string()), ("job_id", "4711")],
            rank,
        );
        job.allocate(12, 3 << 30);
        for step in 0..STEPS {
            job.range("step", |job| one_step(job, step + u64::from(rank)));
            job.measure(
                380.0 + ((step + 3 * u64::from(rank)) * 7 % 11) as f64 * 9.0,
                (20 + step.min(6) * 4) << 30,
                "",
            );
        }
        let time = Timestamp(job.now);
        job.host.writer.push(&Loss {
            time,
            reason: "stack_lost",
            count: 2,
            detail: None,
            process: Some(&job.process),
        });
        job.exit();
    }
}

fn one_step(job: &mut Job, step: u64) {
    job.range("load", |job| {
        job.call(python("collate", "/app/data.py", 58), |job| {
            job.compute(31, (3 + step % 5) * MS)
        });
        job.upload(32, 32 << 20, "pinned");
    });
    job.range("forward", |job| {
        for _ in 0..6 {
            job.call(python("Block.forward", "/app/model.py", 44), |job| {
                job.call(python("Attention.forward", "/app/model.py", 21), |job| {
                    job.launch(33, GEMM, 310 * US + step);
                    job.launch(33, ATTENTION, 420 * US);
                });
            });
            job.call(python("Block.forward", "/app/model.py", 45), |job| {
                job.launch(33, GEMM, 540 * US + step * US);
                job.launch(33, GELU, 90 * US);
            });
        }
    });
    job.range("backward", |job| {
        job.call(Frame::new(FrameKind::Marker, "[backward]"), |job| {
            (0..12).for_each(|_| job.launch(34, GEMM, 800 * US));
            job.stream = 1;
            job.launch(34, ALL_REDUCE, 2 * MS);
            job.stream = 0;
        });
    });
    job.range("optimizer", |job| job.launch(35, ADAM, 1500 * US));
    job.wait(36);
}
