//! What events must have in common to be summed, and how it is read from a row.

use std::hash::{Hash, Hasher};

use gpufl_store::column::{Flags, Nullable, Values};
use gpufl_store::{Attribution, KernelColumns, ProfileType, RecordBatch, Table};

use crate::source::columns::{CachedColumn, column};
use crate::source::{Name, Origin, Source};

pub const SHAPE_COLUMNS: [&str; 10] = [
    "grid_x",
    "grid_y",
    "grid_z",
    "block_x",
    "block_y",
    "block_z",
    "registers",
    "static_shared_bytes",
    "dynamic_shared_bytes",
    "local_bytes",
];

/// How a kernel was launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub registers: u32,
    pub static_shared_bytes: u32,
    pub dynamic_shared_bytes: u32,
    pub local_bytes: u32,
}

fn volume(sides: [u32; 3]) -> u64 {
    sides
        .into_iter()
        .map(u64::from)
        .fold(1, u64::saturating_mul)
}

impl Shape {
    #[inline]
    fn read(columns: &KernelColumns, row: usize) -> Self {
        Self {
            grid: [
                columns.grid_x.get(row),
                columns.grid_y.get(row),
                columns.grid_z.get(row),
            ],
            block: [
                columns.block_x.get(row),
                columns.block_y.get(row),
                columns.block_z.get(row),
            ],
            registers: columns.registers.get(row),
            static_shared_bytes: columns.static_shared_bytes.get(row),
            dynamic_shared_bytes: columns.dynamic_shared_bytes.get(row),
            local_bytes: columns.local_bytes.get(row),
        }
    }

    pub fn blocks(&self) -> u64 {
        volume(self.grid)
    }

    pub fn threads_per_block(&self) -> u64 {
        volume(self.block)
    }
}

/// A kind of allocation or free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryCall {
    pub memory: Option<Name>,
    pub freed: bool,
    /// A free has a size only if its allocation was seen.
    pub size_known: bool,
}

/// What an event is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Detail {
    Kernel(Option<Shape>),
    Transfer {
        source: Option<Name>,
        destination: Option<Name>,
    },
    GraphReplay,
    UntimedLaunch,
    Wait,
    Allocation(MemoryCall),
    CpuSample,
    Stall,
    Range {
        name: Option<Name>,
        domain: Option<Name>,
    },
    /// A type that this version does not know is `None`.
    Aggregate(Option<ProfileType>),
}

/// What events must share to be summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub origin: Origin,
    pub detail: Detail,
    /// Events that are not selected are not summed, but still keep their GPU busy.
    pub selected: bool,
    pub weighted: bool,
    pub attribution: Attribution,
}

/// Hashing may run for every row, so the fields are packed into a few words and the flags left out.
impl Hash for Key {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let origin = &self.origin;
        let number = |name: Option<Name>| name.map_or(u32::MAX, |name| name.index() as u32);
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        state.write_i64(origin.process.0);
        state.write_i64(origin.stack.map_or(0, |stack| stack.0));
        state.write_u64(pair(number(origin.device), number(origin.operation)));
        state.write_u64(number(origin.range).into());
        let Detail::Kernel(Some(shape)) = self.detail else {
            return self.detail.hash(state);
        };
        for axis in 0..3 {
            state.write_u64(pair(shape.grid[axis], shape.block[axis]));
        }
        state.write_u64(pair(shape.registers, shape.local_bytes));
        state.write_u64(pair(shape.static_shared_bytes, shape.dynamic_shared_bytes));
    }
}

impl Key {
    pub fn is_estimated(&self) -> bool {
        self.weighted || self.attribution == Attribution::Inferred
    }
}

/// Reads each row's [`Detail`].
pub struct Details<'a> {
    source: &'a Source,
    table: Table,
    kernels: Option<KernelColumns<'a>>,
    freed: Option<Flags<'a>>,
    bytes: Option<Nullable<'a, Values<'a, u64>>>,
    names: [CachedColumn<'a, Option<Name>>; 2],
    profile_types: CachedColumn<'a, Option<ProfileType>>,
}

impl<'a> Details<'a> {
    pub fn new(
        source: &'a Source,
        table: Table,
        batch: &'a RecordBatch,
        with_shapes: bool,
    ) -> Self {
        let names = match table {
            Table::Transfers => ["source", "destination"],
            Table::Ranges => ["name", "domain"],
            _ => ["memory", ""],
        };
        Self {
            source,
            table,
            kernels: (table == Table::Kernels && with_shapes).then(|| KernelColumns::new(batch)),
            freed: column::<bool>(batch, "freed"),
            bytes: column::<Option<u64>>(batch, "bytes"),
            names: names.map(|name| CachedColumn::new(batch, name)),
            profile_types: CachedColumn::new(batch, "profile_type"),
        }
    }

    #[inline]
    pub fn get(&mut self, row: usize) -> Detail {
        let (names, is_range) = (&self.source.names, self.table == Table::Ranges);
        let intern = |text| {
            if is_range {
                names.intern_range(text)
            } else {
                names.intern(text)
            }
        };
        let mut name = |which: usize| self.names[which].get(row, |text| text.map(intern));
        match self.table {
            Table::Kernels => Detail::Kernel(
                self.kernels
                    .as_ref()
                    .map(|columns| Shape::read(columns, row)),
            ),
            Table::Transfers => Detail::Transfer {
                source: name(0),
                destination: name(1),
            },
            Table::GraphReplays => Detail::GraphReplay,
            Table::UntimedLaunches => Detail::UntimedLaunch,
            Table::Syncs => Detail::Wait,
            Table::Allocations => Detail::Allocation(MemoryCall {
                memory: name(0),
                freed: self.freed.is_some_and(|freed| freed.get(row)),
                size_known: self.bytes.and_then(|bytes| bytes.get(row)).is_some(),
            }),
            Table::CpuSamples => Detail::CpuSample,
            Table::Stalls => Detail::Stall,
            Table::Ranges => Detail::Range {
                name: name(0),
                domain: name(1),
            },
            _ => Detail::Aggregate(
                self.profile_types
                    .get(row, |text| text.and_then(ProfileType::from_name)),
            ),
        }
    }
}
