//! Shorthands that give every record and enum the same guarantees.

/// Declares a C struct with no padding, and pins its size.
macro_rules! record {
    ($(#[$attribute:meta])* pub struct $name:ident: $size:literal { $($fields:tt)* }) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        pub struct $name { $($fields)* }

        const _: () = assert!(size_of::<$name>() == $size);

        impl Default for $name {
            fn default() -> Self {
                bytemuck::Zeroable::zeroed()
            }
        }
    };
}

/// Declares an enum that travels as an integer, with a stable name for each value.
macro_rules! wire_enum {
    ($(#[$attribute:meta])* pub enum $name:ident: $raw:ident {
        $($(#[$variant_attribute:meta])* $variant:ident = $value:literal, $text:literal;)*
    }) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr($raw)]
        pub enum $name { $($(#[$variant_attribute])* $variant = $value,)* }

        impl $name {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The value that `raw` stands for, if this version knows it.
            pub const fn from_raw(raw: $raw) -> Option<Self> {
                match raw {
                    $($value => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The name under which the value is stored and shown.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }
    };
}

/// Ties records to the tags of the same names.
macro_rules! bodies {
    ($($name:ident),*) => {
        $(impl Body for $name {
            const TAG: Tag = Tag::$name;
        })*
    };
}
