//! The macro that turns one declaration into a row, its columns, their docs and a typed view.

use crate::column::{Cell, Column, ColumnSpec};
use crate::{Device, Process, Stack, Table, Timestamp};

/// A row of some table.
pub trait Row {
    /// That table.
    const TABLE: Table;
    #[doc(hidden)]
    const DOC: &'static str;
    #[doc(hidden)]
    fn specs() -> Vec<ColumnSpec>;
    /// Appends one value to each column but the last two, which the writer fills.
    #[doc(hidden)]
    fn append(&self, columns: &mut [Column]);
    #[doc(hidden)]
    fn references(&self) -> References<'_>;
}

/// A row with a time, which [`crate::Writer::push`] takes.
pub trait Event: Row {
    /// The time that decides its date.
    fn time(&self) -> Timestamp;
}

/// The lookups that a row needs.
#[derive(Default)]
pub struct References<'a> {
    pub process: Option<&'a Process>,
    pub stack: Option<&'a Stack>,
    pub device: Option<&'a Device>,
    pub peer: Option<&'a Device>,
}

/// A required or optional reference to a lookup, whose columns are required or optional likewise.
pub trait Reference<'a>: Copy {
    type Target: 'a;
    type Column<C: Cell<'a>>: Cell<'a>;
    fn column<C: Cell<'a>>(self, value: impl Fn(&'a Self::Target) -> C) -> Self::Column<C>;
}

impl<'a, T> Reference<'a> for &'a T {
    type Target = T;
    type Column<C: Cell<'a>> = C;
    fn column<C: Cell<'a>>(self, value: impl Fn(&'a T) -> C) -> C {
        value(self)
    }
}

impl<'a, T> Reference<'a> for Option<&'a T> {
    type Target = T;
    type Column<C: Cell<'a>> = Option<C>;
    fn column<C: Cell<'a>>(self, value: impl Fn(&'a T) -> C) -> Option<C> {
        self.map(value)
    }
}

/// Declares a table: its own fields, then the lookups that it refers to. `by FIELD` makes the row
/// an [`Event`].
macro_rules! table {
    (
        $(#[doc = $doc:literal])+
        $table:ident: $vis:vis struct $row:ident $(<$lifetime:lifetime>)?, $view:ident $(by $time:ident)? {
            $($(#[doc = $field_doc:literal])+ $field:ident: $type:ty,)*
        }
        $(process: $process:ty;)? $(stack: $stack:ty;)? $(device: $device:ty;)? $(peer: $peer:ty;)?
    ) => {
        $(#[doc = $doc])+
        #[derive(Clone, Copy, Debug)]
        $vis struct $row $(<$lifetime>)? {
            $($(#[doc = $field_doc])+ pub $field: $type,)*
            $(#[doc = "The process."] pub process: $process,)?
            $(#[doc = "The CPU stack."] pub stack: $stack,)?
            $(#[doc = "The GPU."] pub device: $device,)?
            $(#[doc = "The other GPU of a peer copy."] pub peer: $peer,)?
        }

        table!(@event $row $(<$lifetime>)?, $($time)?);

        table! {
            @columns $table, $row $(<$lifetime>)?, $view, concat!($($doc),+), this,
            $crate::tables::declare::References {
                $(process: <$process>::into(this.process),)?
                $(stack: <$stack>::into(this.stack),)?
                $(device: <$device>::into(this.device),)?
                $(peer: <$peer>::into(this.peer),)?
                ..Default::default()
            },
            $(concat!($($field_doc),+) => $field: $type = this.$field;)*
            $(
                "The process, in `processes`." => process_id: table!(@via $process, $crate::ProcessId)
                    = this.process.column(|process| process.id);
                "Its pid." => pid: table!(@via $process, u32)
                    = this.process.column(|process| process.pid);
            )?
            $("The CPU stack, in `stacks`." => stack_id: table!(@via $stack, $crate::StackId)
                = this.stack.column(|stack| stack.id());)?
            $("The GPU, in `devices`." => device_uuid: table!(@via $device, &'a str)
                = this.device.column(|device| device.uuid.as_str());)?
            $("The other GPU of a peer copy." => peer_device_uuid: table!(@via $peer, &'a str)
                = this.peer.column(|device| device.uuid.as_str());)?
        }
    };
    (@event $row:ty,) => {};
    (@event $row:ty, $time:ident) => {
        #[allow(clippy::extra_unused_lifetimes)]
        impl<'a> $crate::tables::Event for $row {
            fn time(&self) -> $crate::Timestamp {
                self.$time
            }
        }
    };
    (@via $reference:ty, $cell:ty) => {
        <$reference as $crate::tables::declare::Reference<'a>>::Column<$cell>
    };
    (
        @columns $table:ident, $row:ty, $view:ident, $doc:expr, $this:ident, $references:expr,
        $($column_doc:expr => $column:ident: $type:ty = $value:expr;)*
    ) => {
        #[allow(clippy::needless_update, clippy::extra_unused_lifetimes, unused_variables)]
        impl<'a> $crate::tables::Row for $row {
            const TABLE: $crate::Table = $crate::Table::$table;
            const DOC: &'static str = $doc;

            fn specs() -> Vec<$crate::column::ColumnSpec> {
                use $crate::column::ColumnSpec;
                vec![
                    $(ColumnSpec::of::<$type>(stringify!($column), $column_doc),)*
                    ColumnSpec::of::<&str>("host", "The host's name."),
                    ColumnSpec::of::<&str>("recording_id", "The recording, in `recordings`."),
                ]
            }

            fn append(&self, columns: &mut [$crate::column::Column]) {
                #[allow(unused_imports)]
                use $crate::tables::declare::Reference;
                let $this = self;
                let [$($column,)* _, _] = columns else {
                    unreachable!("the columns were made from this table's specs")
                };
                $($crate::column::Cell::append($value, $column);)*
            }

            fn references(&self) -> $crate::tables::declare::References<'_> {
                let $this = self;
                $references
            }
        }

        #[doc = concat!("The columns of a batch of [`Table::", stringify!($table), "`](crate::Table).")]
        ///
        /// Reading from a column that the scan did not select panics.
        #[derive(Clone, Copy)]
        pub struct $view<'a> {
            $(#[doc = $column_doc] pub $column: <$type as $crate::column::Cell<'a>>::View,)*
            /// The host's name.
            pub host: $crate::column::Texts<'a>,
            /// The recording.
            pub recording_id: $crate::column::Texts<'a>,
        }

        impl<'a> $view<'a> {
            /// Views a batch that a [`crate::Scan`] of this table gave.
            pub fn new(batch: &'a $crate::RecordBatch) -> Self {
                use $crate::column::Cell;
                Self {
                    $($column: <$type as Cell<'a>>::view(batch.column_by_name(stringify!($column))),)*
                    host: <&str>::view(batch.column_by_name("host")),
                    recording_id: <&str>::view(batch.column_by_name("recording_id")),
                }
            }
        }
    };
}
