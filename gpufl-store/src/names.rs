//! The closed sets of names that the store gives meaning to, and the texts that it composes.

use std::borrow::Cow;

macro_rules! names {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The text that is stored.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }

            /// The value that is stored as `name`, if this version knows it.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($text => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

names! {
    /// How an operation got its stack.
    Attribution {
        /// It was taken at this very launch.
        Exact = "exact",
        /// It is a best guess among several, or was taken at another launch of the same kernel.
        Inferred = "inferred",
        /// There is none, and the stack's marker frame says why.
        None = "none",
    }
}

names! {
    /// What a frame is.
    FrameKind {
        /// Machine code.
        Native = "native",
        /// Python code.
        Python = "python",
        /// A PyTorch module that is being called, named by its path from the outermost one.
        Module = "module",
        /// CPython's own C code, which views hide by default.
        Interpreter = "interpreter",
        /// Made up by gpufl. Its name stands in brackets.
        Marker = "marker",
        /// On the GPU: a kernel, a line of a device function, or a stall reason in brackets.
        Device = "device",
    }
}

names! {
    /// What a profile measures.
    ProfileType {
        /// Time in kernels, copies, memsets and graphs that were traced whole.
        GpuTime = "gpu-time",
        /// Time in which a GPU ran nothing.
        GpuIdle = "gpu-idle",
        /// Time on a CPU.
        CpuTime = "cpu-time",
        /// Time in which a thread was blocked on a GPU.
        SyncWait = "sync-wait",
        /// Kernels, graphs that were traced whole, and launches with no GPU record.
        Launches = "launches",
        /// PC samples.
        Stalls = "stalls",
        /// Bytes copied.
        TransferBytes = "transfer-bytes",
        /// Bytes allocated.
        AllocBytes = "alloc-bytes",
    }
}

impl ProfileType {
    /// Whether its stacks come from CPU samples, and not from calls.
    pub const fn is_sampled(self) -> bool {
        matches!(self, Self::GpuIdle | Self::CpuTime)
    }

    /// The unit of its values, as pprof spells it.
    pub const fn unit(self) -> &'static str {
        match self {
            Self::GpuTime | Self::GpuIdle | Self::CpuTime | Self::SyncWait => "nanoseconds",
            Self::Launches | Self::Stalls => "count",
            Self::TransferBytes | Self::AllocBytes => "bytes",
        }
    }
}

/// What stands between the ranges of a `range_path`.
pub const RANGE_SEPARATOR: &str = " > ";

/// The `range_path` of these `(domain, name)` pairs, outermost first. A range reads `name`, or
/// `name@domain` outside the default domain, which is empty.
pub fn range_path<'a>(ranges: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let parts = ranges.into_iter().map(|(domain, name)| {
        let part = if domain.is_empty() {
            name.to_owned()
        } else {
            format!("{name}@{domain}")
        };
        // A look-alike, so that splitting a path gives its ranges back.
        part.replace(" >", " \u{203a}")
    });
    parts.collect::<Vec<_>>().join(RANGE_SEPARATOR)
}

/// The `direction` of a transfer that is a memset.
pub const MEMSET: &str = "memset";
/// The `operation` of a graph that was traced whole.
pub const GRAPH_REPLAY: &str = "[graph replay]";

/// The `operation` of a transfer in this `direction`.
pub fn transfer_operation(direction: &str) -> Cow<'static, str> {
    match direction {
        MEMSET => "[memset]".into(),
        _ => format!("[copy {direction}]").into(),
    }
}

/// The markers at which stacks are joined. Each is named for the frames that follow it.
pub mod joins {
    /// The stack that captured a graph's node.
    pub const GRAPH: &str = "[graph]";
    /// The backward pass: its forward operator's frames if those are known, and else the engine's.
    pub const BACKWARD: &str = "[backward]";
    /// The autograd engine's frames, after those of the forward operator.
    pub const GRADIENT: &str = "[gradient]";
    /// The model's frames that a compiler made the kernel from.
    pub const COMPILED: &str = "[compiled]";
}
