//! Declarations that name their C counterparts, so that none can escape the header tests.

/// Declares a module's constants and structs, and `CLAIMS`: what they assume of the C headers.
macro_rules! mirror {
    (
        $(const $constant:ident: $type:ty = $value:literal as $c_constant:literal;)*
        $(struct $name:ident as $c_name:literal {
            $($field:ident: $field_type:ty as $c_field:literal,)*
        })*
    ) => {
        $(
            #[doc = concat!("`", $c_constant, "`.")]
            pub const $constant: $type = $value;
        )*
        $(
            #[doc = concat!("The leading fields of `", $c_name, "`.")]
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub struct $name {
                $(#[doc = concat!("`", $c_field, "`.")] pub $field: $field_type,)*
            }
        )*
        pub(crate) const CLAIMS: &[(&str, u64)] = &[
            $(($c_constant, $constant as u64),)*
            $($(
                (
                    concat!("offsetof(", $c_name, ", ", $c_field, ")"),
                    std::mem::offset_of!($name, $field) as u64,
                ),
                (
                    concat!("sizeof(((", $c_name, " *)0)->", $c_field, ")"),
                    size_of::<$field_type>() as u64,
                ),
            )*)*
        ];
    };
}

/// Declares a table of C functions that all return a status.
macro_rules! functions {
    (
        $(#[$attribute:meta])* pub struct $table:ident;
        required { $($name:ident = $symbol:literal ($($argument:ty),*);)* }
        optional { $($optional:ident = $optional_symbol:literal ($($optional_argument:ty),*);)* }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug)]
        pub struct $table {
            $(
                #[doc = concat!("`", $symbol, "`.")]
                pub $name: unsafe extern "C" fn($($argument),*) -> u32,
            )*
            $(
                #[doc = concat!("`", $optional_symbol, "`, if the library has it.")]
                pub $optional: Option<unsafe extern "C" fn($($optional_argument),*) -> u32>,
            )*
        }

        impl $table {
            /// Resolves the functions, or names the first required one that is missing.
            ///
            /// # Safety
            /// The library's symbols must have NVIDIA's signatures, and it must stay loaded for as
            /// long as the table is used.
            pub unsafe fn resolve(library: &$crate::Library) -> Result<Self, &'static str> {
                // SAFETY: the caller vouches for the signatures.
                unsafe {
                    Ok(Self {
                        $($name: library.function($symbol).ok_or($symbol)?,)*
                        $($optional: library.function($optional_symbol),)*
                    })
                }
            }
        }
    };
}
