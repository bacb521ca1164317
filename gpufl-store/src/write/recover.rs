//! Finishes what dead writers left: a stream whose lock can be taken has no writer.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use arrow_array::RecordBatch;

use super::aggregate::Aggregator;
use super::buffer::{Origin, RowBuffer};
use super::coverage::derive_coverage;
use super::extrapolations::derive_extrapolations;
use super::measure::MEASURED;
use super::roll::Roller;
use super::segment::{OpenSegment, Sealed};
use crate::directory::Directory;
use crate::layout::{FileId, Listing};
use crate::{
    Date, Error, ExtrapolationColumns, Part, RecordingId, Result, SegmentId, Store, Table, Tier,
    Timestamp,
};

/// A window's last kernel has begun by this long after its start.
const LONGEST_WINDOW: Duration = Duration::from_secs(120);

/// The caller holds the store's lock, so that only one process repairs. Streams that no retry can roll are
/// added to `given_up`, and left alone from then on. It returns how many files the store has.
pub(crate) fn recover(root: &Directory, given_up: &mut BTreeSet<FileId>) -> Result<usize> {
    let mut orphans = BTreeMap::<RecordingId, Vec<FileId>>::new();
    let mut count = 0;
    for &table in Table::ALL {
        let files = Listing::of(root.path(), table, |_| true)?.files;
        count += files.len();
        for (id, _) in files
            .into_iter()
            .filter(|(id, forms)| forms.stream && !given_up.contains(id))
        {
            orphans.entry(id.segment.recording).or_default().push(id);
        }
    }
    for (recording, files) in orphans {
        let streams: Vec<_> = files.iter().filter_map(|&id| claim(root, id)).collect();
        // Repair first and roll the streams last, so that an interrupted recovery finds them and
        // starts again. An empty stream does not prove that its writer is dead, since the writer
        // may be about to lock it. A replica's streams need no repair, since the sender provides
        // the aggregates.
        let proves_writer_dead = |stream: &Sealed| {
            stream.id.first_row.is_none() && stream.file.metadata().is_ok_and(|file| file.len() > 0)
        };
        if streams.len() == files.len() && streams.iter().any(proves_writer_dead) {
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
        given_up.extend(roller.given_up);
    }
    Ok(count)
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

/// The finished files of killed writers whose rows may be in no aggregate yet, with their numbers of rows.
pub(super) fn unsummed(root: &Directory) -> Result<Vec<(Part, u64)>> {
    let (store, mut found) = (Store::unchecked(&[root.path()]), Vec::new());
    for recording in store.killed()? {
        let since = store.repair_start(recording)?;
        for table in MEASURED {
            for part in store.parts_of(recording, table, since)? {
                let time = part.outline().ok().flatten().and_then(|it| it.time);
                let rows = part.finished_rows().ok().flatten();
                if let Some(rows) = rows.filter(|_| time.is_some_and(|(_, last)| last >= since)) {
                    found.push((part, rows));
                }
            }
        }
    }
    Ok(found)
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

/// Sums are held in memory for an interval, so a killed writer has stored raw rows that no
/// aggregate counts. This stores the missing coverage, sums and extrapolations. Running it again
/// adds nothing.
fn repair(root: &Directory, recording: RecordingId) -> Result<()> {
    let store = Store::unchecked(&[root.path()]);
    let since = store.repair_start(recording)?;
    let coverage = derive_coverage(&store, recording, since)?;
    append(root, recording, Table::Coverage, coverage)?;
    let (unstored, since) = derive_extrapolations(&store, recording, since)?;
    let recordings = store.recordings()?;
    let own = recordings.into_iter().find(|it| it.id == recording);
    let origin = Origin {
        host: own.map(|it| it.host).unwrap_or_default(),
        recording_id: recording.to_string(),
    };
    let unstored = unstored.into_iter();
    let unstored =
        Vec::from_iter(unstored.filter_map(|(date, mut it)| Some((date, it.take(&origin)?))));

    let mut missing = Aggregator::default();
    let earlier = since.before(crate::AGGREGATE_INTERVAL);
    let extrapolations = store.parts_of(recording, Table::Extrapolations, earlier)?;
    // The windows that stand for that time may lie hours before it.
    let mut starts = BTreeSet::from([since]);
    let stored = extrapolations.iter().flat_map(Part::batches);
    for batch in stored.chain(unstored.iter().map(|(_, batch)| Ok(batch.clone()))) {
        let batch = batch?;
        missing.accumulate(Table::Extrapolations, &batch);
        let column = ExtrapolationColumns::new(&batch).window_start;
        starts.extend((0..batch.num_rows()).map(|row| column.get(row).min(since)));
    }
    let is_needed = |part: &Part| {
        let time = part.outline().ok().flatten().and_then(|it| it.time);
        time.is_none_or(|(first, last)| {
            last >= since
                || starts
                    .range(first.before(LONGEST_WINDOW)..=last)
                    .next()
                    .is_some()
        })
    };
    for table in MEASURED {
        let from = starts.first().filter(|_| table.is_extrapolated());
        let mut parts = store.parts_of(recording, table, *from.unwrap_or(&since))?;
        parts.retain(is_needed);
        for batch in parts.iter().flat_map(Part::batches) {
            missing.accumulate(table, &batch?);
            missing.take(|start| start < since);
        }
    }
    let stored = store.parts_of(recording, Table::Aggregates, since)?;
    for batch in stored.iter().flat_map(Part::batches) {
        missing.subtract(&batch?);
    }

    let sums = missing.take(|_| true);
    let by_date = sums.chunk_by(|a, b| a.0.start.date() == b.0.start.date());
    let aggregates = by_date.filter_map(|sums| {
        let date = sums[0].0.start.date();
        let mut buffer = RowBuffer::new(Table::Aggregates, date);
        sums.iter()
            .for_each(|(key, sum)| buffer.push(&key.row(*sum, None)));
        Some((date, buffer.take(&origin)?))
    });
    append(root, recording, Table::Aggregates, aggregates)?;
    // These come last, since a repair that finds them does not look as far back.
    append(root, recording, Table::Extrapolations, unstored)
}

/// Adds a file for each batch to those of a dead writer.
fn append(
    root: &Directory,
    recording: RecordingId,
    table: Table,
    batches: impl IntoIterator<Item = (Date, RecordBatch)>,
) -> Result<()> {
    let stored =
        Store::unchecked(&[root.path()]).parts_of(recording, table, Timestamp(i64::MIN))?;
    let next = stored.last().map_or(0, |part| part.segment().sequence + 1);
    let mut roller = Roller::default();
    for ((date, batch), sequence) in batches.into_iter().zip(next..) {
        let id = SegmentId {
            table,
            date,
            recording,
            sequence,
        };
        let mut segment = OpenSegment::create(root, id.into(), date.start())?;
        segment.append(&batch)?;
        roller.push(segment.seal());
    }
    roller.work(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_that_is_damaged_from_its_start_is_kept_and_tried_once() {
        let folder = tempfile::tempdir().unwrap();
        let root = Directory::create_all(folder.path(), crate::Access::default()).unwrap();
        let id = FileId::from(SegmentId {
            table: Table::Kernels,
            date: Timestamp(0).date(),
            recording: RecordingId::new(Timestamp(0)),
            sequence: 0,
        });
        let partition = root.partition(Table::Kernels, id.segment.date).unwrap();
        let path = partition.path().join(id.stream_name());
        std::fs::write(&path, [0x55; 4096]).unwrap();
        let mut given_up = BTreeSet::new();
        recover(&root, &mut given_up).unwrap();
        assert_eq!(given_up, [id].into());

        // A second try would remove an empty stream.
        std::fs::write(&path, []).unwrap();
        recover(&root, &mut given_up).unwrap();
        assert!(path.exists());
    }
}
