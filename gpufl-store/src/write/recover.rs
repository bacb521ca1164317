//! Finishes what dead writers left: a stream whose lock can be taken has no writer.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use super::aggregate::{Aggregator, interval_start};
use super::buffer::{Origin, RowBuffer};
use super::coverage::repair_coverage;
use super::measure::MEASURED;
use super::roll::Roller;
use super::segment::{OpenSegment, Sealed};
use crate::column::Cell;
use crate::directory::Directory;
use crate::layout::{FileId, Listing};
use crate::{
    AggregateColumns, Error, Part, RecordingId, Result, SegmentId, Store, Table, Tier, Timestamp,
};

/// How far before a dead writer's last aggregate its unwritten sums are looked for.
const REPAIR_WINDOW: Duration = Duration::from_secs(120);

/// The caller holds the store's lock, so that only one process repairs.
pub(crate) fn recover(root: &Directory) -> Result<()> {
    let mut orphans = BTreeMap::<RecordingId, Vec<FileId>>::new();
    for &table in Table::ALL {
        let files = Listing::of(root.path(), table, |_| true)?.files;
        for (id, _) in files.into_iter().filter(|(_, forms)| forms.stream) {
            orphans.entry(id.segment.recording).or_default().push(id);
        }
    }
    for (recording, files) in orphans {
        let streams: Vec<_> = files.iter().filter_map(|&id| claim(root, id)).collect();
        // The streams go last: while they exist, a recovery that is cut short starts over. An empty
        // one may be a live writer's, made a moment ago, and a replica's sums are not ours to derive.
        let proves_death = |stream: &Sealed| {
            stream.id.first_row.is_none() && stream.file.metadata().is_ok_and(|file| file.len() > 0)
        };
        if streams.len() == files.len() && streams.iter().any(proves_death) {
            match repair(root, recording) {
                Err(error @ Error::NewerFormat { .. }) => tracing::warn!("not recovered: {error}"),
                repaired => repaired?,
            }
        }
        let mut roller = Roller::default();
        for stream in streams {
            tracing::info!("recovering {}", stream.id.segment);
            roller.push(stream);
        }
        roller.work(usize::MAX)?;
    }
    Ok(())
}

/// The raw streams that have no writer. The caller holds the store's lock.
pub(super) fn raw_orphans(root: &Directory) -> Result<Roller> {
    let mut orphans = Roller::default();
    for &table in Table::ALL.iter().filter(|table| table.tier() == Tier::Raw) {
        let files = Listing::of(root.path(), table, |_| true)?.files.into_iter();
        files
            .filter(|(_, forms)| forms.stream)
            .filter_map(|(id, _)| claim(root, id))
            .for_each(|stream| orphans.push(stream));
    }
    Ok(orphans)
}

fn claim(root: &Directory, id: FileId) -> Option<Sealed> {
    let open = || {
        let directory = root.existing_partition(id.segment.table, id.segment.date)?;
        let file = directory.open_file(&id.stream_name(), true)?;
        Ok::<_, Error>(Sealed {
            id,
            directory,
            file,
        })
    };
    match open() {
        Ok(stream) => {
            let linked = || {
                stream
                    .file
                    .metadata()
                    .is_ok_and(|metadata| metadata.nlink() > 0)
            };
            (stream.file.try_lock().is_ok() && linked()).then_some(stream)
        }
        Err(error) if error.is(ErrorKind::NotFound) => None,
        Err(error) => {
            tracing::warn!("not recovered: {error}");
            None
        }
    }
}

/// The files of one writer and table, in the order of their writing.
pub(super) fn parts(
    root: &Directory,
    recording: RecordingId,
    table: Table,
    since: Timestamp,
) -> Result<Vec<Part>> {
    let scan = Store::unchecked(&[root.path()]).scan(table);
    let mut parts = scan.since(since).parts()?;
    parts.retain(|part| part.segment().recording == recording);
    parts.sort_by_key(|part| part.segment().sequence);
    Ok(parts)
}

/// Sums are held in memory for an interval, so a killed writer has stored raw rows that no aggregate
/// counts. This stores the difference, which is nothing the second time, and then mends the coverage.
fn repair(root: &Directory, recording: RecordingId) -> Result<()> {
    let parts = |table, since| parts(root, recording, table, since);
    let mut since = Timestamp(i64::MIN);
    let stored = parts(Table::Aggregates, since)?;
    let mut sequence = stored.last().map_or(0, |part| part.segment().sequence + 1);
    for part in stored.iter().rev() {
        let mut last = None;
        for batch in part.batches() {
            let batch = batch?;
            last = (batch.num_rows() > 0).then(|| AggregateColumns::new(&batch).start.get(0));
        }
        if let Some(start) = last {
            since = interval_start(start.before(REPAIR_WINDOW));
            break;
        }
    }

    let mut missing = Aggregator::default();
    let mut host = String::new();
    for table in MEASURED {
        for batch in parts(table, since)?.iter().flat_map(Part::batches) {
            let batch = batch?;
            missing.absorb(table, &batch);
            missing.take(|start| start < since);
            if batch.num_rows() > 0 {
                host = <&str>::view(batch.column_by_name("host")).get(0).into();
            }
        }
    }
    for batch in parts(Table::Aggregates, since)?
        .iter()
        .flat_map(Part::batches)
    {
        missing.subtract(&batch?);
    }

    let origin = Origin {
        host,
        recording_id: recording.to_string(),
    };
    let mut roller = Roller::default();
    for sums in missing
        .take(|_| true)
        .chunk_by(|a, b| a.0.start.date() == b.0.start.date())
    {
        let (table, start) = (Table::Aggregates, sums[0].0.start);
        let id = SegmentId {
            table,
            date: start.date(),
            recording,
            sequence,
        };
        let mut segment = OpenSegment::create(root, id.into(), start)?;
        let mut buffer = RowBuffer::new(table, id.date);
        sums.iter()
            .for_each(|(key, sum)| buffer.push(&key.row(*sum)));
        buffer
            .take(&origin)
            .map_or(Ok(()), |batch| segment.append(&batch))?;
        roller.push(segment.seal());
        sequence += 1;
    }
    roller.work(usize::MAX)?;
    repair_coverage(root, recording, &origin, since)
}
