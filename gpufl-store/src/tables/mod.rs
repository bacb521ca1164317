//! Every table. To add one, declare it with `table!` and give it a line in `catalog!`.

#[macro_use]
pub(crate) mod declare;

mod cpu;
mod gpu;
mod inside;
mod lookups;
mod metrics;
mod nccl;
mod summary;
mod torch;

use std::fmt;
use std::sync::{Arc, LazyLock};

use arrow_schema::{Schema, SchemaRef};

pub use self::cpu::*;
pub use self::declare::{Event, Row};
pub use self::gpu::*;
pub use self::inside::*;
pub use self::lookups::*;
pub use self::metrics::*;
pub use self::nccl::*;
pub use self::summary::*;
pub use self::torch::*;
use crate::column::ColumnSpec;

/// The version of the stored format. A new table or nullable column does not change it.
pub const FORMAT_VERSION: u32 = 1;

/// How long a table's rows are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tier {
    /// Events, which expire first.
    Raw,
    /// What is kept for long.
    Summary,
    /// What other rows refer to. It is kept while any other row of its date is.
    Lookup,
}

struct Definition {
    name: &'static str,
    tier: Tier,
    doc: &'static str,
    columns: Vec<ColumnSpec>,
    schema: SchemaRef,
}

impl Definition {
    fn of<R: Row>(name: &'static str, tier: Tier) -> Self {
        let columns = R::specs();
        let fields: Vec<_> = columns.iter().map(ColumnSpec::field).collect();
        Self {
            name,
            tier,
            doc: R::DOC.trim(),
            columns,
            schema: Arc::new(Schema::new(fields)),
        }
    }
}

macro_rules! catalog {
    ($($table:ident = $name:literal, $row:ty, $tier:ident;)*) => {
        /// A table.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Table { $(#[doc = concat!("`", $name, "`.")] $table,)* }

        impl Table {
            /// Every table, with the lookups first.
            pub const ALL: &[Self] = &[$(Self::$table),*];
        }

        static DEFINITIONS: LazyLock<Vec<Definition>> =
            LazyLock::new(|| vec![$(Definition::of::<$row>($name, Tier::$tier)),*]);
    };
}

catalog! {
    Recordings = "recordings", RecordingRow, Lookup;
    Processes = "processes", ProcessRow, Lookup;
    Devices = "devices", DeviceRow, Lookup;
    Stacks = "stacks", StackRow, Lookup;
    Kernels = "kernels", Kernel, Raw;
    Transfers = "transfers", Transfer, Raw;
    GraphReplays = "graph_replays", GraphReplay, Raw;
    Syncs = "syncs", Wait, Raw;
    Allocations = "allocations", Allocation, Raw;
    UntimedLaunches = "untimed_launches", UntimedLaunch, Raw;
    CpuSamples = "cpu_samples", CpuSample, Raw;
    Ranges = "ranges", Range, Raw;
    PcSamples = "pc_samples", PcSample, Raw;
    Stalls = "stalls", Stall, Raw;
    SassMetrics = "sass_metrics", SassMetric, Raw;
    Counters = "counters", Counter, Raw;
    OperatorKernels = "operator_kernels", OperatorKernel, Raw;
    Collectives = "collectives", Collective, Raw;
    Communicators = "communicators", Communicator, Summary;
    MemorySnapshots = "memory_snapshots", MemorySnapshot, Summary;
    MemoryHolders = "memory_holders", MemoryHolder, Summary;
    EngineStates = "engine_states", EngineState, Summary;
    ResourceNames = "resource_names", ResourceName, Summary;
    Aggregates = "aggregates", AggregateRow, Summary;
    Coverage = "coverage", Coverage, Summary;
    Extrapolations = "extrapolations", Extrapolation, Summary;
    Losses = "losses", Loss, Summary;
    DeviceMetrics = "device_metrics", DeviceMetric, Summary;
    ProcessMetrics = "process_metrics", ProcessMetric, Summary;
    HostMetrics = "host_metrics", HostMetric, Summary;
    Rollups = "rollups", Rollup, Summary;
}

impl Table {
    /// The tables that hold what a GPU ran.
    pub const GPU_WORK: [Self; 3] = [Self::Kernels, Self::Transfers, Self::GraphReplays];

    /// Whether it only repeats other tables, so that whoever has those can make it.
    pub fn is_derived(self) -> bool {
        self == Self::Rollups
    }

    /// Whether a row in a window counts in the time that `extrapolations` gives, and not in its own. A launch
    /// is known to be untimed only long after its window.
    pub fn is_extrapolated(self) -> bool {
        matches!(
            self,
            Self::Kernels | Self::Transfers | Self::Syncs | Self::Allocations
        )
    }

    fn definition(self) -> &'static Definition {
        &DEFINITIONS[self as usize]
    }

    /// The name of its directory.
    pub fn name(self) -> &'static str {
        self.definition().name
    }

    /// The table called `name`.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|table| table.name() == name)
    }

    /// How long its rows are kept.
    pub fn tier(self) -> Tier {
        self.definition().tier
    }

    /// The schema of its batches, in which strings are dictionaries.
    pub fn schema(self) -> SchemaRef {
        self.definition().schema.clone()
    }

    /// What one row is.
    pub fn doc(self) -> &'static str {
        self.definition().doc
    }

    /// Its columns.
    pub fn columns(self) -> &'static [ColumnSpec] {
        &self.definition().columns
    }

    /// The column that decides a row's date. Lookups have none.
    pub fn time_column(self) -> Option<&'static str> {
        (self.tier() != Tier::Lookup).then(|| self.columns()[0].name)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
