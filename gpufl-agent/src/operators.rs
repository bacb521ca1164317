//! PyTorch's matrix operators: their symbols, where their arguments are, and how much they compute.

use gpufl_abi::torch::{ABSENT, Operands, OperatorCookie, Tensor};

use crate::arch;

/// How an operator's arguments give its work. Numbers are positions, as in [`OperatorCookie`], but
/// from its own first argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    /// Two matrices or batches of them, from this position on.
    Product(u8),
    /// Query, key and value, with `is_causal` at this position.
    Attention(u8),
    /// The same after the output's gradient.
    AttentionBackward(u8),
    Convolution,
    ConvolutionBackward,
}

/// One overload of an operator.
#[derive(Debug, PartialEq, Eq)]
pub struct Operator {
    /// Its struct in `at::_ops`.
    pub overload: &'static str,
    /// The mangled parameters of that struct's `call`. They are part of the symbol, so a version of
    /// PyTorch that has moved an argument is not probed.
    parameters: &'static str,
    form: Form,
}

macro_rules! operators {
    ($($overload:ident, $form:expr, $parameters:literal;)*) => {
        pub const OPERATORS: &[Operator] = {
            use Form::*;
            &[$(Operator { overload: stringify!($overload), parameters: $parameters, form: $form }),*]
        };
    };
}

operators! {
    addmm, Product(1), "RKNS_6TensorES4_S4_RKN3c106ScalarES8_";
    addmm_, Product(1), "RNS_6TensorERKS2_S5_RKN3c106ScalarES9_";
    _addmm_activation, Product(1), "RKNS_6TensorES4_S4_RKN3c106ScalarES8_b";
    _addmm_activation_out, Product(1), "RKNS_6TensorES4_S4_RKN3c106ScalarES8_bRS2_";
    addmm_dtype, Product(1), "RKNS_6TensorES4_S4_N3c1010ScalarTypeERKNS5_6ScalarES9_";
    addmm_dtype_out, Product(1), "RKNS_6TensorES4_S4_N3c1010ScalarTypeERKNS5_6ScalarES9_RS2_";
    addmm_out, Product(1), "RKNS_6TensorES4_S4_RKN3c106ScalarES8_RS2_";
    baddbmm, Product(1), "RKNS_6TensorES4_S4_RKN3c106ScalarES8_";
    baddbmm_, Product(1), "RNS_6TensorERKS2_S5_RKN3c106ScalarES9_";
    baddbmm_dtype, Product(1), "RKNS_6TensorES4_S4_N3c1010ScalarTypeERKNS5_6ScalarES9_";
    baddbmm_dtype_out, Product(1), "RKNS_6TensorES4_S4_N3c1010ScalarTypeERKNS5_6ScalarES9_RS2_";
    baddbmm_out, Product(1), "RKNS_6TensorES4_S4_RKN3c106ScalarES8_RS2_";
    bmm, Product(0), "RKNS_6TensorES4_";
    bmm_dtype, Product(0), "RKNS_6TensorES4_N3c1010ScalarTypeE";
    bmm_dtype_out, Product(0), "RKNS_6TensorES4_N3c1010ScalarTypeERS2_";
    bmm_out, Product(0), "RKNS_6TensorES4_RS2_";
    _int_mm, Product(0), "RKNS_6TensorES4_";
    _int_mm_out, Product(0), "RKNS_6TensorES4_RS2_";
    mm, Product(0), "RKNS_6TensorES4_";
    mm_dtype, Product(0), "RKNS_6TensorES4_N3c1010ScalarTypeE";
    mm_dtype_out, Product(0), "RKNS_6TensorES4_N3c1010ScalarTypeERS2_";
    mm_out, Product(0), "RKNS_6TensorES4_RS2_";
    _scaled_mm, Product(0), "RKNS_6TensorES4_S4_S4_RKSt8optionalIS2_ES8_S5_IN3c1010ScalarTypeEEb";
    _scaled_mm_out, Product(0),
        "RKNS_6TensorES4_S4_S4_RKSt8optionalIS2_ES8_S5_IN3c1010ScalarTypeEEbRS2_";
    _scaled_mm_v2, Product(0),
        "RKNS_6TensorES4_N3c108ArrayRefIS2_EENS6_IlEES8_S7_S8_S8_RKSt8optionalIS2_ES9_INS5_10ScalarTypeEES8_b";
    _scaled_mm_v2_out, Product(0),
        "RKNS_6TensorES4_N3c108ArrayRefIS2_EENS6_IlEES8_S7_S8_S8_RKSt8optionalIS2_ES9_INS5_10ScalarTypeEES8_bRS2_";
    convolution, Convolution,
        "RKNS_6TensorES4_RKSt8optionalIS2_EN3c108ArrayRefINS9_6SymIntEEESC_SC_bSC_SB_";
    convolution_backward, ConvolutionBackward,
        "RKNS_6TensorES4_S4_N3c1016OptionalArrayRefINS5_6SymIntEEENS5_8ArrayRefIS7_EESA_SA_bSA_S7_St5arrayIbLm3EE";
    _scaled_dot_product_cudnn_attention, Attention(5),
        "RKNS_6TensorES4_S4_RKSt8optionalIS2_EbdbbS5_IdE";
    _scaled_dot_product_cudnn_attention_backward, AttentionBackward(13),
        "RKNS_6TensorES4_S4_S4_S4_S4_S4_S4_S4_S4_S4_N3c106SymIntES6_dbSt8optionalIdE";
    _scaled_dot_product_efficient_attention, Attention(5),
        "RKNS_6TensorES4_S4_RKSt8optionalIS2_EbdbS5_IdE";
    _scaled_dot_product_efficient_attention_backward, AttentionBackward(10),
        "RKNS_6TensorES4_S4_S4_S4_S4_S4_S4_S4_dSt5arrayIbLm4EEbSt8optionalIdE";
    _scaled_dot_product_flash_attention, Attention(3), "RKNS_6TensorES4_S4_dbbSt8optionalIdE";
    _scaled_dot_product_flash_attention_backward, AttentionBackward(10),
        "RKNS_6TensorES4_S4_S4_S4_S4_S4_S4_N3c106SymIntES6_dbS4_S4_St8optionalIdE";
}

/// What one call computes.
#[derive(Debug, PartialEq, Eq)]
pub struct Work {
    /// Such as `[4, 8] x [8, 16]`.
    pub shapes: String,
    pub dtype: &'static str,
    /// Two for each multiply-add.
    pub flops: u64,
}

impl Operator {
    pub fn symbol(&self) -> String {
        let (name, parameters) = (self.overload, self.parameters);
        format!("_ZN2at4_ops{}{name}4callE{parameters}", name.len())
    }

    /// ATen's name, which its overloads share.
    pub fn name(&self) -> &'static str {
        let suffixes = ["_out", "_dtype", "_"];
        (suffixes.iter()).fold(self.overload, |name, suffix| name.trim_end_matches(suffix))
    }

    /// Whether it leaves its own work to the operator `inner`, as `convolution` does to
    /// `cudnn_convolution`. Any other operator inside it copies, casts or adds a bias.
    pub fn delegates_to(&self, inner: &str) -> bool {
        match self.form {
            Form::Product(_) => false,
            Form::Attention(_) | Form::AttentionBackward(_) => inner.contains("attention"),
            Form::Convolution | Form::ConvolutionBackward => inner.contains("conv"),
        }
    }

    /// `operator` is its index in [`OPERATORS`].
    pub fn cookie(&self, operator: u8) -> OperatorCookie {
        // The others return a tensor that they were given.
        let returns_new = !(self.overload.ends_with("_out") || self.overload.ends_with('_'));
        let start = u8::from(returns_new) * arch::RESULT_POSITIONS;
        let (no_lists, (lists, transposed)) = ([ABSENT; 3], arch::CONVOLUTION_POSITIONS);
        // A convolution's flags are `transposed`, and which gradients are wanted.
        let (first_tensor, tensors, lists, flags) = match self.form {
            Form::Product(first) => (start + first, 2, no_lists, [ABSENT; 2]),
            Form::Attention(causal) => (start, 3, no_lists, [start + causal, ABSENT]),
            Form::AttentionBackward(causal) => (start + 1, 3, no_lists, [start + causal, ABSENT]),
            Form::Convolution => (start, 2, lists, [transposed, ABSENT]),
            Form::ConvolutionBackward => (start, 3, no_lists, arch::CONVOLUTION_BACKWARD_POSITIONS),
        };
        OperatorCookie {
            operator,
            first_tensor,
            tensors,
            lists,
            flags,
        }
    }

    /// It is `None` unless the operands were read, and fit each other.
    pub fn work(&self, operands: &Operands) -> Option<Work> {
        let [a, b, c] = operands.tensors.each_ref().map(sizes);
        let [[flag, _], gradients] = operands.flags;
        let (shapes, multiply_adds) = match self.form {
            Form::Product(_) => (format!("{a:?} x {b:?}"), matrix_product(a, b)?),
            Form::Attention(_) | Form::AttentionBackward(_) => {
                let is_causal = boolean(flag)?;
                let is_backward = matches!(self.form, Form::AttentionBackward(_));
                let mask = if is_causal { " causal" } else { "" };
                let work = attention([a, b, c], is_causal, is_backward)?;
                (format!("{a:?} x {b:?}{mask}"), work)
            }
            Form::Convolution => {
                let work = match boolean(flag)? {
                    true => convolution(a, b)?,
                    false => convolution(&convolved(a, b, operands.lists)?, b)?,
                };
                (format!("{a:?} x {b:?}"), work)
            }
            Form::ConvolutionBackward => {
                let once = convolution(if boolean(flag)? { b } else { a }, c)?;
                let passes = u64::from(boolean(gradients[0])?) + u64::from(boolean(gradients[1])?);
                (format!("{b:?} x {c:?}"), once.checked_mul(passes)?)
            }
        };
        Some(Work {
            shapes,
            dtype: dtype(operands.tensors[0].dtype)?,
            // The store's integers are signed.
            flops: i64::try_from(multiply_adds).ok()?.checked_mul(2)? as u64,
        })
    }
}

fn sizes(tensor: &Tensor) -> &[u32] {
    tensor.sizes.get(..tensor.rank.into()).unwrap_or_default()
}

fn boolean(byte: u8) -> Option<bool> {
    (byte <= 1).then_some(byte == 1)
}

/// The name of a `c10::ScalarType`. Complex and packed types would need another count of their work.
fn dtype(scalar_type: u16) -> Option<&'static str> {
    Some(match scalar_type {
        1 => "int8",
        5 => "float16",
        6 => "float32",
        7 => "float64",
        15 => "bfloat16",
        23 => "float8_e5m2",
        24 => "float8_e4m3fn",
        _ => return None,
    })
}

fn product<'a>(sizes: impl IntoIterator<Item = &'a u32>) -> Option<u64> {
    (sizes.into_iter()).try_fold(1u64, |all, &size| all.checked_mul(size.into()))
}

fn matrix_product(left: &[u32], right: &[u32]) -> Option<u64> {
    let ([batch @ .., _, inner], [other_batch @ .., other_inner, columns]) = (left, right) else {
        return None;
    };
    (batch == other_batch && inner == other_inner).then(|| product(left.iter().chain([columns])))?
}

/// Counted as FlashAttention's authors do: a causal mask halves a square, and the backward pass has
/// five products where the forward pass has two.
fn attention(tensors: [&[u32]; 3], is_causal: bool, is_backward: bool) -> Option<u64> {
    let [
        &[batch, heads, queries, width],
        &[_, _, keys, key_width],
        &[.., value_width],
    ] = tensors
    else {
        return None;
    };
    // The backends differ on where the diagonal of a mask that is not square lies.
    (width == key_width && (!is_causal || queries == keys)).then_some(())?;
    let (of_keys, of_values) = if is_backward { (3, 2) } else { (1, 1) };
    let per_pair = of_keys * u64::from(width) + of_values * u64::from(value_width);
    let whole = product(&[batch, heads, queries, keys])?.checked_mul(per_pair)?;
    Some(if is_causal { whole / 2 } else { whole })
}

/// Each weight is used once at each position of `image`. That is the output, or the input of a
/// transposed convolution.
fn convolution(image: &[u32], weight: &[u32]) -> Option<u64> {
    let [batch, channels, positions @ ..] = image else {
        return None;
    };
    (image.len() == weight.len() && *channels == weight[0])
        .then(|| product(weight.iter().chain(positions).chain([batch])))?
}

/// The sizes of a convolution's output.
fn convolved(input: &[u32], weight: &[u32], lists: [[u16; 3]; 3]) -> Option<Vec<u32>> {
    let mut output = vec![*input.first()?, *weight.first()?];
    for (axis, (&size, &taps)) in input.iter().zip(weight).skip(2).enumerate() {
        let [stride, padding, dilation] = lists.map(|list| u64::from(list[axis]));
        let reach = dilation * u64::from(taps.checked_sub(1)?) + 1;
        let steps = (u64::from(size) + 2 * padding).checked_sub(reach)?;
        output.push((steps.checked_div(stride)? + 1).try_into().ok()?);
    }
    Some(output)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn flops(overload: &str, tensors: &[&[u32]], flag: u8) -> Option<u64> {
        let mut operands = Operands::default();
        operands.flags[0][0] = flag;
        for (tensor, sizes) in operands.tensors.iter_mut().zip(tensors) {
            tensor.sizes[..sizes.len()].copy_from_slice(sizes);
            (tensor.rank, tensor.dtype) = (sizes.len() as u16, 15);
        }
        let operator = OPERATORS.iter().find(|it| it.overload == overload);
        Some(operator.unwrap().work(&operands)?.flops)
    }

    #[test]
    fn operands_that_do_not_fit_each_other_have_no_work() {
        assert_eq!(flops("mm", &[&[2, 3], &[3, 5]], 0), Some(60));
        assert_eq!(flops("mm", &[&[2, 3], &[4, 5]], 0), None);
        assert_eq!(flops("bmm", &[&[7, 2, 3], &[6, 3, 5]], 0), None);
        assert_eq!(flops("mm", &[&[2, 3], &[]], 0), None);
    }

    #[test]
    fn attention_is_halved_by_a_causal_mask_and_dearer_backward() {
        let all: [&[u32]; 3] = [&[2, 8, 128, 64]; 3];
        let forward = 4 * 2 * 8 * 128 * 128 * 64;
        let name = "_scaled_dot_product_flash_attention";
        assert_eq!(flops(name, &all, 0), Some(forward));
        assert_eq!(flops(name, &all, 1), Some(forward / 2));
        assert_eq!(flops(name, &all, 2), None);
        let backward = flops(&format!("{name}_backward"), &all, 0);
        assert_eq!(backward, Some(forward * 5 / 2));
    }

    proptest! {
        #[test]
        fn any_operands_give_a_count_that_can_be_stored(
            words in prop::collection::vec(prop_oneof![0..6u32, Just(0x6_0004), any::<u32>()], 26),
        ) {
            let operands = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words));
            for work in OPERATORS.iter().filter_map(|it| it.work(&operands)) {
                prop_assert!(i64::try_from(work.flops).is_ok());
            }
        }
    }
}
