//! The types that a column can have, and their Arrow types.

use arrow_schema::{DataType, TimeUnit};

use super::nested;

pub(super) const UTC: &str = "UTC";

/// The type of a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Nanoseconds, UTC.
    Timestamp,
    /// A signed 64-bit integer.
    Int64,
    /// An unsigned 32-bit integer.
    UInt32,
    /// An unsigned 64-bit integer.
    UInt64,
    /// A double.
    Float64,
    /// True or false.
    Boolean,
    /// A string.
    Text,
    /// A list of [`crate::Frame`]s.
    Frames,
    /// A map from strings to strings.
    Labels,
}

impl Kind {
    pub(super) fn data_type(self) -> DataType {
        match self {
            Self::Timestamp => DataType::Timestamp(TimeUnit::Nanosecond, Some(UTC.into())),
            Self::Int64 => DataType::Int64,
            Self::UInt32 => DataType::UInt32,
            Self::UInt64 => DataType::UInt64,
            Self::Float64 => DataType::Float64,
            Self::Boolean => DataType::Boolean,
            Self::Text => DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into()),
            Self::Frames => nested::frames_type(),
            Self::Labels => nested::labels_type(),
        }
    }
}
