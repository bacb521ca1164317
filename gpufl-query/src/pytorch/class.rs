//! Sorts kernels into classes, by their names and their operators.

use gpufl_store::is_collective;
use serde::Serialize;

use super::operator::{fused, without_overload};
use crate::kernel_name::shorten;

/// What kind of work a GPU operation does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum KernelClass {
    /// Matrix products.
    Matrix,
    /// Fused attention, and all that an attention operator launches.
    Attention,
    /// Convolutions.
    Convolution,
    /// Layer, batch, group and RMS normalization.
    Norm,
    /// Arithmetic on each element, including that of optimizers.
    Elementwise,
    /// Collectives.
    Communication,
    /// Copies, memsets, casts, concatenation and changes of layout.
    Copy,
    /// Reductions, softmax, pooling, indexing and whatever is not recognized.
    Other,
}

// These are parts of names, in lower case.
const COMMUNICATION: &[&str] = &["allreduce", "all_reduce", "cross_device_reduce"];
const COPY: &[&str] = &[
    "[copy ",
    "[memset",
    "copy_kernel",
    "catarraybatchedcopy",
    "nchwtonhwc",
    "nhwctonchw",
    "tensortransform",
];
const ATTENTION: &[&str] = &["attention", "attn", "flash", "fmha", "sdpa"];
const NORM: &[&str] = &[
    "layer_norm",
    "layernorm",
    "batch_norm",
    "batchnorm",
    "group_norm",
    "groupnorm",
    "instance_norm",
    "rms_norm",
    "rmsnorm",
    "bn_fw",
    "bn_bw",
];
const ELEMENTWISE: &[&str] = &[
    "elementwise",
    "multi_tensor_apply",
    "fused_dropout",
    "triton_poi_",
    "triton_for_",
];
const CONVOLUTION: &[&str] = &[
    "convol", "conv1d", "conv2d", "conv3d", "fprop", "dgrad", "wgrad", "winograd",
];
const MATRIX: &[&str] = &["gemm", "gemv", "nvjet", "matmul", "splitkreduce"];
const MATRIX_OPERATORS: &[&str] = &[
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "addbmm",
    "addmv",
    "dot",
    "_addmm_activation",
    "_scaled_mm",
    "_grouped_mm",
    "_int_mm",
];

/// Whether a kernel is a collective, of NCCL or of any other library.
pub fn is_communication(kernel: &str) -> bool {
    KernelClass::of(kernel, &[]) == KernelClass::Communication
}

impl KernelClass {
    /// The class of `kernel`, which the nested ATen operators in `aten` launched.
    pub(crate) fn of(kernel: &str, aten: &[&str]) -> Self {
        // Parameters name types that say nothing of the work.
        let name = shorten(kernel).to_lowercase();
        let named = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let under = |parts: &[&str]| {
            (aten.iter()).any(|operator| parts.iter().any(|part| operator.contains(part)))
        };
        let multiplies = |operator: &&str| MATRIX_OPERATORS.contains(&without_overload(operator));
        // Inductor's names also list the neighbours whose inputs or bias a kernel handles. Only a
        // template does the heavy work itself.
        let is_template = name.starts_with("triton_tem_");
        let is_light = fused(kernel).is_some() && !is_template;
        if is_collective(kernel) || !is_light && named(COMMUNICATION) {
            Self::Communication
        } else if named(COPY) {
            Self::Copy
        } else if !is_light && named(ATTENTION) || under(ATTENTION) {
            Self::Attention
        } else if !is_template && named(NORM) || under(NORM) {
            Self::Norm
        } else if named(ELEMENTWISE) {
            Self::Elementwise
        } else if !is_light && named(CONVOLUTION) || under(CONVOLUTION) {
            Self::Convolution
        } else if !is_light && named(MATRIX) || is_template || aten.last().is_some_and(multiplies) {
            Self::Matrix
        } else {
            Self::Other
        }
    }

    /// Its name, as in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Matrix => "matrix",
            Self::Attention => "attention",
            Self::Convolution => "convolution",
            Self::Norm => "norm",
            Self::Elementwise => "elementwise",
            Self::Communication => "communication",
            Self::Copy => "copy",
            Self::Other => "other",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_classed_by_name_and_by_operator() {
        // Each line has a class, a kernel and its operators.
        let cases = "\
            matrix nvjet_sm90_tst_128x128_64x6_2x1_v_bz_NNT
            matrix unheard_of linear addmm
            matrix triton_tem_fused_addmm_native_layer_norm_2
            convolution nvjet_tst_64x8_64x16_1x1_v_bz_TNT conv2d cudnn_convolution
            convolution sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc
            attention fmha_cutlassF_f32_aligned_64x64_rf_sm80
            attention ampere_sgemm_128x128_nn scaled_dot_product_attention bmm
            attention triton_tem_fused_flex_attention_0
            norm GammaBetaBackwardCUDAKernelTemplate native_layer_norm_backward
            norm triton_red_fused_addmm_native_layer_norm_1
            elementwise elementwise_kernel<CUDAFunctor_add> conv2d add__Tensor
            elementwise triton_poi_fused__scaled_dot_product_flash_attention_convolution_1
            communication ncclDevKernel_AllReduce_Sum_f32_RING_LL
            copy cudnn::engines_precompiled::nchwToNhwcKernel<float> conv2d
            copy elementwise_kernel<at::native::direct_copy_kernel_cuda> matmul copy_
            other reduce_kernel<NormTwoOps> linalg_vector_norm
            other triton_red_fused_convolution_backward_sum_4";
        for case in cases.lines() {
            let words = Vec::from_iter(case.split_whitespace());
            let class = KernelClass::of(words[1], &words[2..]);
            assert_eq!(class.name(), words[0], "{case}");
        }
    }
}
