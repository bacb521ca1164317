//! Names the operator that launched a kernel.

use gpufl_store::{Frame, FrameKind};

use crate::frames::without_compiled;

/// The generated C++ joins an operator and its overload with `_`. Most overloads start with a capital,
/// and these are the common others.
const OVERLOADS: &[&str] = &[
    "_out",
    "_grad_input",
    "_layout",
    "_dtype",
    "_dim",
    "_int",
    "_vec",
    "_device",
    "_other",
    "_self",
    "_correction",
    "_stable",
    "_src",
    "_value",
    "_generator",
    "_start_step",
    "_start",
    "_tensor_lr",
];
/// Operators with `_` in their names, which Inductor's kernel names also put between operators. The
/// longer of two that start alike comes first.
const COMPOUND_NAMES: &[&str] = &[
    "_native_batch_norm_legit_no_training",
    "_native_batch_norm_legit",
    "native_batch_norm",
    "native_layer_norm",
    "native_group_norm",
    "native_dropout",
    "_fused_rms_norm",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_flash_attention",
    "flex_attention",
    "_to_copy",
    "_log_softmax",
    "_safe_softmax",
    "_unsafe_view",
    "_unsafe_index",
    "_scaled_mm",
    "_adaptive_avg_pool2d",
    "avg_pool2d",
    "max_pool2d_with_indices",
    "constant_pad_nd",
    "embedding_dense",
    "index_put",
    "index_select",
    "leaky_relu",
    "linalg_vector_norm",
    "masked_fill",
    "mse_loss",
    "nll_loss",
    "scalar_tensor",
    "split_with_sizes",
    "var_mean",
    "clamp_min",
    "clamp_max",
];
/// Words that only ever end an operator's name.
const ENDINGS: &[&str] = &["backward", "forward", "data", "like", "functional"];

/// What a stack says of the operator that was running.
#[derive(Debug, Default)]
pub struct Call<'a> {
    /// The autograd node, such as `AddmmBackward0`.
    node: Option<&'a str>,
    /// The ATen operators, outermost first, with their overloads.
    pub aten: Vec<&'a str>,
    /// The method of the process group, such as `allreduce`.
    collective: Option<&'a str>,
}

impl<'a> Call<'a> {
    /// An operator that calls back into Python only wraps others, so this looks below the last Python.
    pub fn of(frames: &'a [Frame]) -> Self {
        let is_boundary =
            |frame: &Frame| matches!(frame.kind, FrameKind::Python | FrameKind::Marker);
        let native = without_compiled(frames)
            .rsplit(is_boundary)
            .next()
            .unwrap_or_default();
        let functions = native.iter().map(|frame| {
            let function: &str = &frame.function;
            function.split('(').next().unwrap_or(function)
        });
        let aten = |name: &'a str| name.strip_prefix("at::_ops::")?.strip_suffix("::call");
        Self {
            node: functions.clone().find_map(autograd_node),
            aten: functions.clone().filter_map(aten).collect(),
            collective: (functions.clone())
                .find_map(|name| name.strip_prefix("c10d::ProcessGroupNCCL::")),
        }
    }

    /// The name that `torch.profiler` would give, or the operators that `kernel` fuses.
    pub fn name(&self, kernel: &str) -> Option<String> {
        let aten = self.aten.first().map(|name| without_overload(name));
        (fused(kernel).map(|list| format!("fused: {}", split_fused(list).join(", "))))
            .or(self.collective.map(|name| format!("c10d::{name}")))
            .or(self.node.map(String::from))
            .or(aten.map(|name| format!("aten::{name}")))
    }
}

/// The PyTorch operator that launched `kernel` from these frames.
pub fn operator_name(frames: &[Frame], kernel: &str) -> Option<String> {
    Call::of(frames).name(kernel)
}

fn autograd_node(function: &str) -> Option<&str> {
    let path = function.strip_prefix("torch::autograd::")?;
    let node = path.strip_suffix("::apply")?;
    let node = node.strip_prefix("generated::").unwrap_or(node);
    let is_node = node.contains("Backward") || matches!(node, "AccumulateGrad" | "CopySlices");
    is_node.then_some(node)
}

pub fn without_overload(name: &str) -> &str {
    let capital = name.find(char::is_uppercase);
    let name = capital.map_or(name, |at| name[..at].strip_suffix('_').unwrap_or(name));
    OVERLOADS.iter().fold(name, |name, overload| {
        name.strip_suffix(overload).unwrap_or(name)
    })
}

/// The operators in a name such as `triton_poi_fused_add_gelu_3`.
pub fn fused(kernel: &str) -> Option<&str> {
    let (_, rest) = kernel.strip_prefix("triton_")?.split_once("_fused_")?;
    let (list, number) = rest.rsplit_once('_')?;
    number.bytes().all(|c| c.is_ascii_digit()).then_some(list)
}

fn split_fused(list: &str) -> Vec<&str> {
    // Where the word at `at` ends. It may begin with `_`.
    let word_end = |at: usize| {
        let rest = list[at..].trim_start_matches('_');
        list.len() - rest.len() + rest.find('_').unwrap_or(rest.len())
    };
    let (mut names, mut start) = (Vec::new(), 0);
    while start < list.len() {
        let is_next = |name: &&&str| {
            let rest = list[start..].strip_prefix(**name);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('_'))
        };
        let compound = COMPOUND_NAMES.iter().find(is_next);
        let mut end = compound.map_or_else(|| word_end(start), |name| start + name.len());
        while end < list.len() && ENDINGS.contains(&&list[end + 1..word_end(end)]) {
            end = word_end(end);
        }
        names.push(&list[start..end]);
        start = end + 1;
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overloads_are_left_out() {
        for (symbol, operator) in [
            ("add_Tensor", "add"),
            ("add__Tensor", "add_"),
            ("sum_dim_IntList", "sum"),
            ("to_dtype_layout", "to"),
            ("softmax_int", "softmax"),
            ("mm_out", "mm"),
            ("_foreach_add__Scalar", "_foreach_add_"),
            ("native_layer_norm", "native_layer_norm"),
            ("dropout", "dropout"),
        ] {
            assert_eq!(without_overload(symbol), operator);
        }
    }

    #[test]
    fn a_compiled_kernel_lists_its_operators() {
        let name = |kernel| Call::default().name(kernel);
        assert_eq!(
            name("triton_red_fused__to_copy_add_gelu_backward_native_layer_norm_backward_12"),
            Some("fused: _to_copy, add, gelu_backward, native_layer_norm_backward".into())
        );
        assert_eq!(
            name("triton_per_fused__softmax_backward_data_zeros_like_0"),
            Some("fused: _softmax_backward_data, zeros_like".into())
        );
        assert_eq!(name("triton_poi_fused_7"), None);
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn splitting_loses_no_word(list in "(_|a|é|data|nll_loss){0,8}") {
            let joined = split_fused(&list).join("_");
            proptest::prop_assert_eq!(joined.trim_end_matches('_'), list.trim_end_matches('_'));
        }
    }
}
