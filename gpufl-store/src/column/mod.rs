//! How a Rust value becomes an Arrow column, and is read back.

mod build;
mod kind;
mod nested;
mod view;

use arrow_array::ArrayRef;
use arrow_schema::Field;

#[doc(hidden)]
pub use self::build::Column;
pub use self::kind::Kind;
pub use self::nested::{FrameLists, LabelMaps};
pub use self::view::{Flags, Nullable, Texts, Values, View};
use crate::{Attribution, Bits, Frame, Labels, ProcessId, ProfileType, StackId, Timestamp};

/// A column's name, type and documentation.
#[derive(Clone, Copy, Debug)]
pub struct ColumnSpec {
    /// Its name.
    pub name: &'static str,
    /// Its type.
    pub kind: Kind,
    /// Whether it may hold nulls.
    pub nullable: bool,
    /// Its meaning.
    pub doc: &'static str,
}

impl ColumnSpec {
    pub(crate) fn of<'a, C: Cell<'a>>(name: &'static str, doc: &'static str) -> Self {
        Self {
            name,
            kind: C::KIND,
            nullable: C::NULLABLE,
            doc: doc.trim(),
        }
    }

    pub(crate) fn field(&self) -> Field {
        Field::new(self.name, self.kind.data_type(), self.nullable)
    }
}

/// A Rust type that a row's field can have.
#[doc(hidden)]
pub trait Cell<'a> {
    type View: View;
    const KIND: Kind;
    const NULLABLE: bool = false;
    fn append(self, column: &mut Column);
    /// Views `array`, which is `None` if the column was not selected.
    fn view(array: Option<&'a ArrayRef>) -> Self::View;
}

impl<'a, C: Cell<'a>> Cell<'a> for Option<C> {
    type View = Nullable<'a, C::View>;
    const KIND: Kind = C::KIND;
    const NULLABLE: bool = true;

    #[inline]
    fn append(self, column: &mut Column) {
        match self {
            Some(value) => value.append(column),
            None => column.push_null(),
        }
    }

    fn view(array: Option<&'a ArrayRef>) -> Self::View {
        Nullable::new(array, C::view(array))
    }
}

macro_rules! cells {
    ($($type:ty => $kind:ident, $view:ty, |$value:ident| $push:ident($stored:expr);)*) => {
        $(impl<'a> Cell<'a> for $type {
            type View = $view;
            const KIND: Kind = Kind::$kind;

            #[inline]
            fn append(self, column: &mut Column) {
                let $value = self;
                column.$push($stored);
            }

            fn view(array: Option<&'a ArrayRef>) -> Self::View {
                <$view>::new(array)
            }
        })*
    };
}

cells! {
    Timestamp => Timestamp, Values<'a, Timestamp>, |time| push_i64(time.0);
    StackId => Int64, Values<'a, StackId>, |id| push_i64(id.0);
    ProcessId => Int64, Values<'a, ProcessId>, |id| push_i64(id.0);
    i64 => Int64, Values<'a, i64>, |value| push_i64(value);
    // Spark and Trino have no unsigned 64-bit type, and DuckDB's refuses to subtract past zero.
    u64 => Int64, Values<'a, u64>, |value| push_i64(i64::try_from(value).unwrap_or(i64::MAX));
    u32 => UInt32, Values<'a, u32>, |value| push_u32(value);
    Bits => UInt64, Values<'a, Bits>, |bits| push_i64(bits.0 as i64);
    f64 => Float64, Values<'a, f64>, |value| push_i64(value.to_bits() as i64);
    bool => Boolean, Flags<'a>, |value| push_u32(value.into());
    &'a str => Text, Texts<'a>, |text| push_text(text);
    Attribution => Text, Texts<'a>, |value| push_text(value.name());
    ProfileType => Text, Texts<'a>, |value| push_text(value.name());
    &'a [Frame] => Frames, FrameLists<'a>, |frames| push_frames(frames);
    &'a Labels => Labels, LabelMaps<'a>, |labels| push_labels(labels);
}
