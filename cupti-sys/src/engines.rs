//! PC sampling, SASS metrics and the range profiler.

/// Declares parameter blocks, and `PARAMETER_CLAIMS`. Each begins with its size and a null pointer.
/// CUPTI refuses a size that includes the padding at the end, so it is that of the fields alone.
/// `without` gives the type of a last field that NVIDIA's own size leaves out.
macro_rules! parameters {
    ($($name:ident as $c_name:literal + $size:literal $(without $uncounted:ty)? {
        $($field:ident: $type:ty as $c_field:literal,)*
    })*) => {
        $(
            #[doc = concat!("`", $c_name, "`.")]
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub struct $name {
                /// What `default` gives.
                pub header: super::Header,
                $(#[doc = concat!("`", $c_field, "`.")] pub $field: $type,)*
            }

            impl $name {
                const SIZE: usize = *[
                    size_of::<super::Header>(),
                    $(std::mem::offset_of!($name, $field) + size_of::<$type>()),*
                ].last().unwrap() $(- size_of::<$uncounted>())?;
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: the fields are integers and raw pointers.
                    let mut block: Self = unsafe { std::mem::zeroed() };
                    block.header.size = Self::SIZE;
                    block
                }
            }
        )*
        pub(super) const PARAMETER_CLAIMS: &[(&str, u64)] = &[$(
            (concat!($c_name, $size), $name::SIZE as u64),
            $(
                (concat!("offsetof(", $c_name, ", ", $c_field, ")"), std::mem::offset_of!($name, $field) as u64),
                (concat!("sizeof(", $c_name, "::", $c_field, ")"), size_of::<$type>() as u64),
            )*
        )*];
    };
}

pub mod common;
pub mod counters;
pub mod sampling;
pub mod sass;

/// The start of a parameter block.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Header {
    size: usize,
    private: usize,
}

/// As [`crate::header_claims`], in C++, which one of these headers needs.
#[doc(hidden)]
pub fn header_claims() -> Vec<(&'static str, u64)> {
    [
        common::CLAIMS,
        common::PARAMETER_CLAIMS,
        counters::CLAIMS,
        counters::PARAMETER_CLAIMS,
        sampling::CLAIMS,
        sampling::PARAMETER_CLAIMS,
        sass::CLAIMS,
        sass::PARAMETER_CLAIMS,
        // These stand in arrays, so they must be whole.
        &[
            (
                "sizeof(CUpti_PCSamplingPCData)",
                size_of::<sampling::Pc>() as u64,
            ),
            (
                "sizeof(CUpti_PCSamplingData)",
                size_of::<sampling::Data>() as u64,
            ),
            (
                "sizeof(CUpti_PCSamplingConfigurationInfo)",
                size_of::<sampling::Attribute>() as u64,
            ),
            (
                "sizeof(CUpti_SassMetrics_Config)",
                size_of::<sass::Config>() as u64,
            ),
            (
                "sizeof(CUpti_SassMetrics_Data)",
                size_of::<sass::Data>() as u64,
            ),
        ],
    ]
    .concat()
}
