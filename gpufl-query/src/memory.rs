//! What held the GPU memory of PyTorch's allocator, at its peak and at out-of-memory errors.

mod model;

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use gpufl_store::{
    ALLOCATION_NOT_SEEN, Frame, MemoryHolderColumns, MemorySnapshotColumns, ProcessId, Stack,
    StackId, Table,
};

pub use self::model::{Held, Memory, MemoryLine, MemoryModule, MemorySnapshot, OutOfMemory};
use crate::Error;
use crate::frames::{SourceLine, innermost_module, is_backward, not_stored};
use crate::math::sums::{ranked, total};
use crate::metrics::Metrics;
use crate::scan::Scan;
use crate::source::rows::Row;
use crate::source::{Name, Source};
use crate::time::rfc3339;
use crate::units::{bytes, percent, share};

/// A GPU with this share of its memory in use is nearly full.
const NEARLY_FULL: f64 = 0.9;
const HOW: &str = "record the job with `gpufl record --memory`";

/// A process, and a GPU's number in it.
type Allocator = (ProcessId, u32);
/// What a snapshot and its holders share.
type Key = (Allocator, i64);

/// A row of `memory_snapshots`.
#[derive(Clone, Copy)]
struct Stored {
    key: Key,
    device: Option<Name>,
    stack: StackId,
    allocated: u64,
    reserved: u64,
    requested: Option<u64>,
    interrupted: bool,
}

/// A row of `memory_holders`.
struct Holder {
    stack: StackId,
    bytes: u64,
    estimated: u64,
}

pub fn read(
    source: &Source,
    scanned: &Scan,
    metrics: &HashMap<Name, Metrics>,
) -> Result<Memory, Error> {
    let (peaks, errors, interrupted) = snapshots(source)?;
    let holders = holders(source, peaks.iter().chain(&errors))?;
    let ids = (holders.values().flatten().map(|holder| holder.stack))
        .chain(peaks.iter().chain(&errors).map(|stored| stored.stack));
    let ids = HashSet::from_iter(ids);
    let stacks = match ids.is_empty() {
        true => HashMap::default(),
        false => source.stacks(Some(&ids))?,
    };
    let missing = not_stored();
    let stack = |id: StackId| stacks.get(&id).unwrap_or(&missing);
    let describe = |stored: &Stored| {
        let holders = holders.get(&stored.key).map_or(&[][..], Vec::as_slice);
        describe(source, stored, holders, &stack)
    };

    let by_place = crate::group_by(errors.iter().map(|error| {
        let line = SourceLine::of(stack(error.stack).frames());
        ((error.key.0, line), error)
    }));
    let mut out_of_memory = Vec::from_iter(by_place.values().filter_map(|errors| {
        let rank = |error: &&&Stored| (holders.contains_key(&error.key), error.key.1);
        let last = errors.iter().max_by_key(rank)?;
        Some(OutOfMemory {
            count: errors.len() as u64,
            requested_bytes: last.requested?,
            snapshot: describe(last),
        })
    }));
    out_of_memory.sort_by_key(|error| std::cmp::Reverse(error.snapshot.time_ns));
    let mut memory = Memory {
        peaks: ranked(peaks.iter().map(describe), |peak| peak.allocated_bytes),
        out_of_memory,
        notes: Vec::new(),
    };
    let origins = scanned.totals.profiles.keys();
    let busy = HashSet::from_iter(origins.filter_map(|(_, origin)| origin.device));
    let busy = busy
        .into_iter()
        .filter_map(|uuid| Some((uuid, metrics.get(&uuid)?)));
    let lost_calls = scanned.losses.by_reason.contains_key("call_ring_full");
    memory.notes = notes(source, &memory, busy, interrupted || lost_calls);
    Ok(memory)
}

/// Each allocator's first highest peak, every error, and whether any allocator was interrupted.
fn snapshots(source: &Source) -> Result<(Vec<Stored>, Vec<Stored>, bool), Error> {
    let mut peaks = BTreeMap::<Allocator, Stored>::new();
    let (mut errors, mut interrupted) = (Vec::new(), false);
    // A GPU has a UUID here only once the process has run something on it.
    let mut devices = HashMap::default();
    source.effective_rows(Table::MemorySnapshots, |batch, rows| {
        let columns = MemorySnapshotColumns::new(batch);
        for Row {
            index: row,
            origin,
            span,
        } in rows
        {
            let allocator = (origin.process, columns.device_index.get(row));
            let stored = Stored {
                key: (allocator, span.start),
                device: origin.device,
                stack: columns.stack_id.get(row),
                allocated: columns.allocated_bytes.get(row),
                reserved: columns.reserved_bytes.get(row),
                requested: columns.requested_bytes.get(row),
                interrupted: columns.interrupted.get(row),
            };
            interrupted |= stored.interrupted;
            devices.extend(origin.device.map(|device| (allocator, device)));
            let height = |it: &Stored| (it.allocated, std::cmp::Reverse(it.key.1));
            if stored.requested.is_some() {
                errors.push(stored);
            } else if (peaks.get(&allocator)).is_none_or(|peak| height(&stored) > height(peak)) {
                peaks.insert(allocator, stored);
            }
        }
        Ok::<_, Error>(())
    })?;
    let mut peaks = Vec::from_iter(peaks.into_values());
    for stored in peaks.iter_mut().chain(&mut errors) {
        stored.device = devices.get(&stored.key.0).copied();
    }
    Ok((peaks, errors, interrupted))
}

fn holders<'a>(
    source: &Source,
    snapshots: impl Iterator<Item = &'a Stored>,
) -> Result<HashMap<Key, Vec<Holder>>, Error> {
    let wanted = HashSet::from_iter(snapshots.map(|stored| stored.key));
    let mut holders = HashMap::<Key, Vec<Holder>>::default();
    source.effective_rows(Table::MemoryHolders, |batch, rows| {
        let columns = MemoryHolderColumns::new(batch);
        for Row {
            index: row,
            origin,
            span,
        } in rows
        {
            let key = ((origin.process, columns.device_index.get(row)), span.start);
            if wanted.contains(&key) {
                holders.entry(key).or_default().push(Holder {
                    stack: columns.stack_id.get(row),
                    bytes: columns.bytes.get(row),
                    estimated: columns.estimated_bytes.get(row),
                });
            }
        }
        Ok::<_, Error>(())
    })?;
    Ok(holders)
}

fn module_of(frames: &[Frame]) -> Option<Arc<str>> {
    innermost_module(frames).map(|frame| frame.function.clone())
}

fn describe<'a>(
    source: &Source,
    stored: &Stored,
    holders: &[Holder],
    stack: &impl Fn(StackId) -> &'a Stack,
) -> MemorySnapshot {
    let mut lines = BTreeMap::<SourceLine, Held>::new();
    let mut modules = BTreeMap::<Option<Arc<str>>, Held>::new();
    for holder in holders {
        let frames = stack(holder.stack).frames();
        for held in [
            lines.entry(SourceLine::of(frames)).or_default(),
            modules.entry(module_of(frames)).or_default(),
        ] {
            held.bytes = total([held.bytes, holder.bytes]);
            held.estimated_bytes = total([held.estimated_bytes, holder.estimated]);
            if is_backward(frames) {
                held.backward_bytes = total([held.backward_bytes, holder.bytes]);
            }
        }
    }
    if modules.keys().all(Option::is_none) {
        modules.clear();
    }
    let lines = lines
        .into_iter()
        .map(|(source, held)| MemoryLine { source, held });
    let modules = modules
        .into_iter()
        .map(|(path, held)| MemoryModule { path, held });
    let ((process, device_index), time_ns) = stored.key;
    let frames = stack(stored.stack).frames();
    MemorySnapshot {
        process_ref: source.process_ref(process),
        device_index,
        device_uuid: stored.device.map(|uuid| source.text(uuid)),
        device_bytes: stored.device.and_then(|uuid| capacity(source, uuid)),
        time: rfc3339(time_ns),
        time_ns,
        allocated_bytes: stored.allocated,
        reserved_bytes: stored.reserved,
        source: SourceLine::of(frames),
        module: module_of(frames),
        lines: ranked(lines, |line| line.held.bytes),
        modules: ranked(modules, |module| module.held.bytes),
    }
}

fn capacity(source: &Source, uuid: Name) -> Option<u64> {
    source
        .catalog
        .devices
        .get(&*source.text(uuid))?
        .memory_bytes
}

/// `busy` gives the readings of each GPU that ran selected work.
fn notes<'a>(
    source: &Source,
    memory: &Memory,
    busy: impl Iterator<Item = (Name, &'a Metrics)>,
    interrupted: bool,
) -> Vec<String> {
    let mut recordings = source.catalog.recordings.iter();
    let was_asked = recordings.any(|recording| recording.settings.contains_key("memory"));
    let fullest = busy
        .filter_map(|(uuid, metrics)| {
            let used = metrics.readings().max_memory_used_bytes?;
            Some((share(used, capacity(source, uuid)?), used))
        })
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .filter(|(share, _)| *share >= NEARLY_FULL);
    let errors = memory.out_of_memory.iter().map(|error| &error.snapshot);
    let mut lines = memory.peaks.iter().chain(errors).flat_map(|it| &it.lines);

    let mut notes = Vec::new();
    if !memory.peaks.is_empty() {
        if interrupted {
            notes.push("Some allocations or frees may have been missed, in a pause or with lost events. The true peak may be higher.".into());
        }
        if lines.any(|line| &*line.source.function == ALLOCATION_NOT_SEEN) {
            notes.push(format!("{ALLOCATION_NOT_SEEN} was allocated before gpufl attached, or before it missed a call. To see it, start the job under `gpufl record --memory`."));
        }
    } else if was_asked {
        notes.push("PyTorch's allocator was not seen to allocate or free in the selected time. `--memory` needs its default caching allocator, and not `backend:cudaMallocAsync` or a plug-in.".into());
    } else if !memory.out_of_memory.is_empty() {
        notes.push(format!(
            "To see which lines and modules held the memory, {HOW}."
        ));
    } else if let Some((share, used)) = fullest {
        notes.push(format!(
            "A GPU was nearly full, with {} ({}) in use. To see which lines and modules of a PyTorch job hold it, {HOW}.",
            bytes(used as f64),
            percent(share)
        ));
    }
    notes
}
