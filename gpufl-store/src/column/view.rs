//! Typed, borrowed views of a batch's columns.

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int32Type, Int64Type, TimestampNanosecondType};
use arrow_array::types::{UInt32Type, UInt64Type};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, BooleanArray, StringArray};
use arrow_buffer::NullBuffer;

use crate::{Bits, ProcessId, StackId, Timestamp};

pub(super) const NOT_SELECTED: &str = "the scan did not select this column";

/// Any view. Each also has its own `get`, so this trait need not be in scope.
pub trait View: Copy {
    /// What a row holds.
    type Item;
    /// The value in `row`.
    fn at(&self, row: usize) -> Self::Item;
}

/// A type that is stored as one number.
pub trait Scalar: Copy {
    type Stored: arrow_buffer::ArrowNativeType;
    type Arrow: ArrowPrimitiveType<Native = Self::Stored>;
    fn from_stored(stored: Self::Stored) -> Self;
}

macro_rules! scalars {
    ($($type:ty: $arrow:ty, |$stored:ident| $value:expr;)*) => {
        $(impl Scalar for $type {
            type Stored = <$arrow as ArrowPrimitiveType>::Native;
            type Arrow = $arrow;

            #[inline]
            fn from_stored($stored: Self::Stored) -> Self {
                $value
            }
        })*
    };
}

scalars! {
    Timestamp: TimestampNanosecondType, |ns| Timestamp(ns);
    StackId: Int64Type, |id| StackId(id);
    ProcessId: Int64Type, |id| ProcessId(id);
    i64: Int64Type, |value| value;
    u64: Int64Type, |value| value.max(0) as u64;
    u32: UInt32Type, |value| value;
    Bits: UInt64Type, |bits| Bits(bits);
    f64: Float64Type, |value| value;
}

/// A column of numbers, times or ids.
#[derive(Clone, Copy)]
pub struct Values<'a, T: Scalar>(&'a [T::Stored]);

impl<'a, T: Scalar> Values<'a, T> {
    pub(super) fn new(array: Option<&'a ArrayRef>) -> Self {
        Self(array.map_or(&[], |array| array.as_primitive::<T::Arrow>().values()))
    }

    /// The value in `row`.
    #[inline]
    pub fn get(&self, row: usize) -> T {
        T::from_stored(*self.0.get(row).expect(NOT_SELECTED))
    }
}

impl<T: Scalar> View for Values<'_, T> {
    type Item = T;

    #[inline]
    fn at(&self, row: usize) -> T {
        self.get(row)
    }
}

/// A column of booleans.
#[derive(Clone, Copy)]
pub struct Flags<'a>(Option<&'a BooleanArray>);

impl<'a> Flags<'a> {
    pub(super) fn new(array: Option<&'a ArrayRef>) -> Self {
        Self(array.map(|array| array.as_boolean()))
    }

    /// The value in `row`.
    #[inline]
    pub fn get(&self, row: usize) -> bool {
        self.0.expect(NOT_SELECTED).value(row)
    }
}

impl View for Flags<'_> {
    type Item = bool;

    fn at(&self, row: usize) -> bool {
        self.get(row)
    }
}

/// A column of strings, as keys into a dictionary. Work on a string once per key, not per row.
/// Keys mean nothing outside their batch, and two may stand for the same string.
#[derive(Clone, Copy)]
pub struct Texts<'a> {
    keys: &'a [i32],
    dictionary: Option<&'a StringArray>,
}

impl<'a> Texts<'a> {
    pub(super) fn new(array: Option<&'a ArrayRef>) -> Self {
        let array = array.map(|array| array.as_dictionary::<Int32Type>());
        Self {
            keys: array.map_or(&[], |array| array.keys().values()),
            dictionary: array.map(|array| array.values().as_string()),
        }
    }

    /// The string in `row`.
    #[inline]
    pub fn get(&self, row: usize) -> &'a str {
        self.text(self.key(row))
    }

    /// The key in `row`.
    #[inline]
    pub fn key(&self, row: usize) -> usize {
        *self.keys.get(row).expect(NOT_SELECTED) as usize
    }

    /// Every key is less than this.
    pub fn key_count(&self) -> usize {
        self.dictionary.map_or(0, Array::len)
    }

    /// The string that `key` stands for.
    #[inline]
    pub fn text(&self, key: usize) -> &'a str {
        self.dictionary.expect(NOT_SELECTED).value(key)
    }
}

impl<'a> View for Texts<'a> {
    type Item = &'a str;

    #[inline]
    fn at(&self, row: usize) -> &'a str {
        self.get(row)
    }
}

/// A column that may hold nulls.
#[derive(Clone, Copy)]
pub struct Nullable<'a, V> {
    nulls: Option<&'a NullBuffer>,
    values: V,
}

impl<'a, V: View> Nullable<'a, V> {
    pub(super) fn new(array: Option<&'a ArrayRef>, values: V) -> Self {
        Self {
            nulls: array.and_then(|array| array.nulls()),
            values,
        }
    }

    #[inline]
    fn has(&self, row: usize) -> bool {
        self.nulls.is_none_or(|nulls| nulls.is_valid(row))
    }

    /// The value in `row`.
    #[inline]
    pub fn get(&self, row: usize) -> Option<V::Item> {
        self.has(row).then(|| self.values.at(row))
    }
}

impl<'a> Nullable<'a, Texts<'a>> {
    /// The key in `row`.
    #[inline]
    pub fn key(&self, row: usize) -> Option<usize> {
        self.has(row).then(|| self.values.key(row))
    }

    /// Every key is less than this.
    pub fn key_count(&self) -> usize {
        self.values.key_count()
    }

    /// The string that `key` stands for.
    #[inline]
    pub fn text(&self, key: usize) -> &'a str {
        self.values.text(key)
    }
}

impl<V: View> View for Nullable<'_, V> {
    type Item = Option<V::Item>;

    fn at(&self, row: usize) -> Self::Item {
        self.get(row)
    }
}
