//! Shortens C++ template names to what tells one kernel from another.

/// The most bytes of template arguments that a short name keeps.
const MAX_ARGUMENT_BYTES: usize = 56;

/// Words that nearly every instantiation has.
const COMMON: &[&str] = &[
    "array",
    "Array",
    "bool",
    "char",
    "const",
    "false",
    "int",
    "lambda",
    "long",
    "operator",
    "signed",
    "true",
    "unsigned",
    "void",
    "tuple",
    "C",
    "ReduceOp",
    "func_wrapper_t",
    "TensorIterator",
    "TensorIteratorBase",
    "TrivialOffsetCalculator",
    "OffsetCalculator",
    "LoadWithoutCast",
    "StoreWithoutCast",
    "LoadWithCast",
    "StoreWithCast",
    "gpu_kernel_impl",
    "gpu_kernel_impl_nocast",
    "AUnaryFunctor",
    "BUnaryFunctor",
    "BinaryFunctor",
    "TensorListMetadata",
    "FusedOptimizerTensorListMetadata",
    "integral_constant",
];

/// A demangled name without its return type, parameters and namespaces, and with only the
/// distinctive words of long template arguments. Several kernels can share the result, so what users
/// see comes from `ShortNames`.
pub fn shorten(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "");
    let function = without_parameters(name.strip_prefix("void ").unwrap_or(&name));
    let function = without_return_type(function);
    let (path, arguments) = match function.split_once('<') {
        Some((path, rest)) if is_path(path) && rest.ends_with('>') => {
            (path, Some(rest[..rest.len() - 1].trim_end()))
        }
        None if is_path(function) => (function, None),
        _ => return name,
    };
    let mut parts = path.rsplit("::");
    let last = parts.next().unwrap_or(path);
    // `kernel` alone says nothing, so its namespace stays.
    let is_generic = last
        .trim_end_matches(char::is_numeric)
        .eq_ignore_ascii_case("kernel");
    let base = match parts.next() {
        Some(parent) if is_generic => format!("{parent}::{last}"),
        _ => last.into(),
    };
    match arguments {
        None => base,
        Some(text) if text.len() <= MAX_ARGUMENT_BYTES / 2 && !text.contains("::") => {
            format!("{base}<{text}>")
        }
        Some(text) => format!("{base}<{}>", distinctive_words(text)),
    }
}

/// A function's name without its template arguments and parameters, for a native frame.
pub fn bare_function(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "");
    let function = without_parameters(name.trim_end_matches(" const"));
    if function.contains("operator") && !function.contains("operator()") {
        return function.into();
    }
    let mut out = String::new();
    let mut depth = 0usize;
    for c in function.chars() {
        match c {
            '<' if !out.is_empty() => depth += 1,
            '>' if depth > 0 => depth -= 1,
            c if depth == 0 => out.push(c),
            _ => {}
        }
    }
    if depth > 0 {
        name
    } else {
        out.trim_start_matches("void ").into()
    }
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// The identifiers and numbers in a name. A lambda's number keeps its `#`.
pub fn words(name: &str) -> impl Iterator<Item = &str> {
    let words = name.split(|c| !is_word(c) && c != '#');
    words.filter(|word| !word.is_empty())
}

fn is_path(text: &str) -> bool {
    !text.is_empty() && !text.ends_with(':') && text.chars().all(|c| is_word(c) || c == ':')
}

fn without_parameters(name: &str) -> &str {
    if !name.ends_with(')') {
        return name;
    }
    let mut depth = 0;
    for (index, c) in name.char_indices().rev() {
        match c {
            ')' => depth += 1,
            '(' if depth == 1 && index > 0 => return &name[..index],
            '(' => depth -= 1,
            _ => {}
        }
    }
    name
}

/// Only a template's name holds its return type, which in cuBLAS is a `std::enable_if`.
fn without_return_type(function: &str) -> &str {
    let mut depth = 0;
    let space = function.rfind(|c| {
        depth += i32::from(c == '>') - i32::from(c == '<');
        depth == 0 && c == ' '
    });
    match space {
        Some(at) if function[..at].ends_with("::type") => &function[at + 1..],
        _ => function,
    }
}

fn distinctive_words(arguments: &str) -> String {
    let mut kept: Vec<&str> = Vec::new();
    let mut used = 0;
    for path in arguments.split(|c| !is_word(c) && c != ':') {
        let word = path.rsplit(':').next().unwrap_or(path);
        let is_name = word.starts_with(|c: char| c.is_alphabetic() || c == '_');
        if !is_name || COMMON.contains(&word) || kept.contains(&word) {
            continue;
        }
        used += word.len() + 2;
        if used > MAX_ARGUMENT_BYTES && !kept.is_empty() {
            kept.push("…");
            break;
        }
        kept.push(word);
    }
    if kept.is_empty() {
        "…".into()
    } else {
        kept.join(", ")
    }
}

/// Whether a matrix kernel multiplies with less precision than fp32, as it must to use tensor cores.
pub(crate) fn rounds_fp32(name: &str) -> bool {
    const PARTS: [&str; 7] = ["tf32", "tensorop", "s1688", "nvjet", "fp16", "bf16", "half"];
    PARTS.iter().any(|part| name.contains(part))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn template_names_keep_what_tells_them_apart() {
        for (long, short) in [
            ("saxpy(float*, int)", "saxpy"),
            (
                "void reduce<float, 256>(float const*)",
                "reduce<float, 256>",
            ),
            (
                "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<c10::BFloat16>, std::array<char*, 3ul> >(int, at::native::CUDAFunctor_add<c10::BFloat16>, std::array<char*, 3ul>)",
                "vectorized_elementwise_kernel<CUDAFunctor_add, BFloat16>",
            ),
            (
                "void at::native::elementwise_kernel<128, 2, at::native::gpu_kernel_impl_nocast<at::native::direct_copy_kernel_cuda(at::TensorIteratorBase&)::{lambda()#3}::operator()() const::{lambda(float)#1}>(at::TensorIteratorBase&)::{lambda(int)#1}>(int)",
                "elementwise_kernel<direct_copy_kernel_cuda, float>",
            ),
            (
                "void cutlass::Kernel2<cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_64x64_32x6_tn_align8>(Params)",
                "cutlass::Kernel2<cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_64x64_32x6_tn_align8>",
            ),
            ("void at::native::(anonymous namespace)::cat(int)", "cat"),
            (
                "std::enable_if<!(false), void>::type internal::gemvx::kernel<int, int, float, cublasGemvParamsEx<int, float> >(cublasGemvParamsEx<int, float>)",
                "gemvx::kernel<float, cublasGemvParamsEx>",
            ),
            ("triton_poi_fused_add_0", "triton_poi_fused_add_0"),
            ("<script>a(1)</script>", "<script>a(1)</script>"),
        ] {
            assert_eq!(shorten(long), short);
        }
    }

    #[test]
    fn a_native_frame_keeps_its_namespaces() {
        assert_eq!(
            bare_function("void at::run<std::pair<a, b> >(int) const"),
            "at::run"
        );
        assert_eq!(bare_function("ns::operator<<(int)"), "ns::operator<<");
    }

    #[test]
    fn only_products_on_tensor_cores_round_fp32() {
        for (name, rounds) in [
            ("sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n", true),
            ("cutlass_80_tensorop_s1688gemm_128x128_32x3_nn_align4", true),
            ("ampere_s1688gemm_128x128_ldg8_nn", true),
            ("volta_fp16_s884gemm_fp16_128x128_ldg8_f2f_nn", true),
            ("nvjet_sm90_tst_128x128_64x6_2x1_v_bz_NNT", true),
            ("sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_ffma", false),
            ("cutlass_80_simt_sgemm_256x128_8x4_nn_align1", false),
            ("ampere_sgemm_128x64_nn", false),
        ] {
            assert_eq!(rounds_fp32(name), rounds, "{name}");
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_name_is_shortened_to_nothing(name in "[a-c<>():, é]{1,24}") {
            proptest::prop_assert!(!shorten(&name).is_empty());
            proptest::prop_assert!(!bare_function(&name).is_empty());
        }
    }
}
