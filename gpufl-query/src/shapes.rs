//! The shapes of PyTorch's matrix operators, and the FLOP/s that each reached.

mod peak;

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use gpufl_store::{DeviceMetricColumns, OperatorKernelColumns, StackId, Table};
use serde::Serialize;

use crate::Error;
use crate::frames::{SourceLine, not_stored};
use crate::kernel_name::rounds_fp32;
use crate::math::intervals::Span;
use crate::math::sums::{ranked, total};
use crate::source::columns::CachedColumn;
use crate::source::rows::Row;
use crate::source::{Name, Source};

/// The calls of one operator with the same operands, from one line and on one GPU.
#[derive(Clone, Debug, Serialize)]
pub struct Shape {
    /// ATen's name for the operator.
    pub operator: Arc<str>,
    /// The sizes of its two main operands. It is `None` for calls whose operands are not known.
    pub shapes: Option<Arc<str>>,
    /// Their type.
    pub dtype: Option<Arc<str>>,
    /// What it was computed in: that type, or `tf32`.
    pub precision: Option<Arc<str>>,
    /// The line.
    pub source: SourceLine,
    /// The GPU's UUID.
    pub device_uuid: Option<Arc<str>>,
    /// How many calls, if their operands are known.
    pub count: Option<u64>,
    /// The duration of their kernels, without those that only copy or cast.
    pub total_ns: u64,
    /// Two for each multiply-add.
    pub flops: Option<f64>,
    /// The rate while those kernels ran.
    pub flops_per_second: Option<f64>,
    /// The GPU's highest rate in this precision, if it is known.
    pub peak_flops_per_second: Option<f64>,
    /// The one as a share of the other.
    pub peak_share: Option<f64>,
}

/// Operator, shapes, dtype and GPU.
type Operands = [Option<Name>; 4];

#[derive(Default)]
struct Sums {
    calls: u64,
    ns: u64,
    flops: f64,
    has_tf32_kernel: bool,
}

impl Sums {
    fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.ns = total([self.ns, other.ns]);
        self.flops += other.flops;
        self.has_tf32_kernel |= other.has_tf32_kernel;
    }
}

pub fn read(source: &Source) -> Result<Vec<Shape>, Error> {
    // A part of a call's kernels has no rate.
    if source.selection.kernel.is_some() {
        return Ok(Vec::new());
    }
    let by_stack = by_stack(source)?;
    if by_stack.is_empty() {
        return Ok(Vec::new());
    }
    let stacks = source.stacks(Some(&HashSet::from_iter(by_stack.keys().map(|key| key.1))))?;
    let (clocks, missing) = (highest_clocks(source)?, not_stored());
    let mut by_line = BTreeMap::<_, Sums>::new();
    for ((operands, stack), sums) in &by_stack {
        let line = SourceLine::of(stacks.get(stack).unwrap_or(&missing).frames());
        let texts = operands.map(|name| name.map(|name| source.text(name)));
        by_line.entry((texts, line)).or_default().add(sums);
    }
    let rows = by_line.into_iter().map(|((texts, line), sums)| {
        let [operator, shapes, dtype, device_uuid] = texts;
        let peak = |precision: &str| {
            let uuid = device_uuid.as_deref()?;
            peak::flops_per_second(
                source.catalog.devices.get(uuid)?,
                *clocks.get(uuid)?,
                precision,
            )
        };
        let flops = shapes.is_some().then_some(sums.flops);
        let rate = flops
            .filter(|_| sums.ns > 0)
            .map(|it| it * 1e9 / sums.ns as f64);
        // Only tensor cores can pass the peak of `float32`, whatever their kernel is called. But
        // some algorithms for convolutions need fewer multiplications than are counted.
        let is_too_fast = rate.zip(peak("float32")).is_some_and(|(a, b)| a > b)
            && !operator.as_ref().is_some_and(|name| name.contains("conv"));
        let is_tf32 = sums.has_tf32_kernel || is_too_fast;
        let precision = match dtype.as_deref() {
            Some("float32") if is_tf32 => Some("tf32".into()),
            _ => dtype.clone(),
        };
        let peak = precision.as_deref().and_then(peak);
        Shape {
            operator: operator.unwrap_or_default(),
            shapes,
            dtype,
            precision,
            source: line,
            device_uuid,
            count: flops.map(|_| sums.calls),
            total_ns: sums.ns,
            flops,
            flops_per_second: rate,
            peak_flops_per_second: peak,
            peak_share: rate.zip(peak).map(|(rate, peak)| rate / peak),
        }
    });
    Ok(ranked(rows, |row| row.total_ns))
}

fn by_stack(source: &Source) -> Result<HashMap<(Operands, StackId), Sums>, Error> {
    let mut all = HashMap::<_, Sums>::default();
    source.effective_rows(Table::OperatorKernels, |batch, rows| {
        let columns = OperatorKernelColumns::new(batch);
        let mut texts = ["operator", "shapes", "dtype"].map(|name| CachedColumn::new(batch, name));
        let mut names = CachedColumn::new(batch, "name");
        for Row {
            index: row, origin, ..
        } in rows
        {
            let intern = |text: Option<&str>| text.map(|text| source.names.intern(text));
            let [operator, shapes, dtype] = texts.each_mut().map(|texts| texts.get(row, intern));
            let key = (
                [operator, shapes, dtype, origin.device],
                columns.stack_id.get(row),
            );
            let flops = columns.flops.get(row).unwrap_or(0);
            all.entry(key).or_default().add(&Sums {
                calls: (flops > 0).into(),
                ns: columns.duration_ns.get(row),
                flops: flops as f64,
                has_tf32_kernel: names.get(row, |name| name.is_some_and(rounds_fp32)),
            });
        }
        Ok::<_, Error>(())
    })?;
    Ok(all)
}

/// The highest SM clock that each GPU has, by UUID. The selected time may be too short for a reading.
fn highest_clocks(source: &Source) -> Result<HashMap<String, u32>, Error> {
    const NEARBY_NS: i64 = 600_000_000_000;
    let mut clocks = HashMap::default();
    let Span { start, end } = source.time_range;
    let around = Span::new(
        start.saturating_sub(NEARBY_NS),
        end.saturating_add(NEARBY_NS),
    );
    source.each_batch(Table::DeviceMetrics, around, |batch| {
        let columns = DeviceMetricColumns::new(batch);
        for row in 0..batch.num_rows() {
            let uuid = columns.device_uuid.get(row);
            if let Some(mhz) = columns.max_sm_clock_mhz.get(row)
                && !clocks.contains_key(uuid)
            {
                clocks.insert(uuid.to_owned(), mhz);
            }
        }
        Ok::<_, Error>(())
    })?;
    Ok(clocks)
}
