//! A replica keeps each row once.

use std::time::Duration;

use super::*;
use crate::layout::FileId;

#[test]
fn repeats_and_overlaps_are_ignored_across_rolls_and_restarts() {
    let _lock = fork_lock();
    let (source, target) = (scratch(), scratch());
    record(source.path(), at(0), 0..10);
    let (segment, batch) = only_segment(source.path(), Table::Kernels);
    let start = || Replica::open(&target, WriterOptions::default(), at(0));
    let send = |replica: &mut Replica, from: usize, to: usize| {
        replica
            .append(segment, from as u64, &batch.slice(from, to - from), at(0))
            .unwrap()
    };
    let mut replica = start().unwrap();
    assert!(
        start()
            .err()
            .unwrap()
            .to_string()
            .contains("another collector")
    );
    assert_eq!(
        [
            send(&mut replica, 0, 2),
            send(&mut replica, 0, 2),
            send(&mut replica, 1, 3)
        ],
        [2, 0, 1]
    );
    replica.seal(segment);
    assert_eq!(send(&mut replica, 2, 4), 1);
    drop(replica);
    let mut replica = start().unwrap();
    assert_eq!(
        [
            send(&mut replica, 0, 5),
            send(&mut replica, 7, 9),
            send(&mut replica, 0, 10)
        ],
        [1, 2, 1]
    );
    let wrong = SegmentId {
        table: Table::Stacks,
        ..segment
    };
    assert!(matches!(
        replica.append(wrong, 0, &batch, at(0)),
        Err(Error::Mismatch { .. })
    ));
    assert!(matches!(
        replica.append(segment, u64::MAX, &batch, at(0)),
        Err(Error::Mismatch { .. })
    ));
    replica.finish().unwrap();

    let store = open(target.path());
    assert_eq!(numbers(&store), [0, 1, 2, 3, 4, 7, 8, 9]);
    assert!(
        totals(&store).is_empty(),
        "the sender's own aggregates are still to come"
    );
    assert_only_parquet(target.path());
    assert_eq!(
        numbers(&Store::open(&[&source, &target]).unwrap()).len(),
        10
    );
}

/// The one file of a table, with its rows.
fn only_segment(store: &Path, table: Table) -> (SegmentId, RecordBatch) {
    let part = open(store).scan(table).parts().unwrap().remove(0);
    (part.segment(), part.batches().next().unwrap().unwrap())
}

#[test]
fn a_backlog_s_lookups_wait_for_its_rows() {
    let _lock = fork_lock();
    let (source, target) = (scratch(), scratch());
    let days = |days: u64| Duration::from_secs(days * 86_400);
    let now = Timestamp::now();
    record(source.path(), now.before(days(5)), 0..2);
    let options = WriterOptions {
        retention: Some(Retention::default()),
        ..Default::default()
    };
    let mut replica = Replica::open(&target, options, now).unwrap();
    let (segment, batch) = only_segment(source.path(), Table::Stacks);
    replica.append(segment, 0, &batch, now).unwrap();
    replica.seal(segment);
    replica.tick(now).unwrap();
    let has_stacks = [1, 8].map(|later| {
        replica.tick(now.after(days(later))).unwrap();
        !open(target.path())
            .scan(Table::Stacks)
            .parts()
            .unwrap()
            .is_empty()
    });
    assert_eq!(has_stacks, [true, false]);
}

#[test]
fn a_backlog_s_lookups_crowd_out_no_summaries() {
    let _lock = fork_lock();
    let (old, new, target) = (scratch(), scratch(), scratch());
    let (now, day) = (Timestamp::now(), Duration::from_secs(86_400));
    record(old.path(), now.before(5 * day), 0..2);
    record(new.path(), now, 0..2);
    let start = |bytes| {
        let mut retention = Retention::default();
        retention.summary.bytes = bytes;
        let options = WriterOptions {
            retention: Some(retention),
            ..Default::default()
        };
        Replica::open(&target, options, now).unwrap()
    };
    for (source, table) in [(&old, Table::Stacks), (&new, Table::Aggregates)] {
        let (mut replica, (segment, batch)) = (start(None), only_segment(source.path(), table));
        replica.append(segment, 0, &batch, now).unwrap();
        replica.seal(segment);
        replica.tick(now).unwrap();
    }
    let folder = target
        .path()
        .join(format!("aggregates/date={}", now.date()));
    let file = std::fs::read_dir(folder).unwrap().next().unwrap().unwrap();
    let bytes = file.metadata().unwrap().len();
    let is_kept = [bytes, bytes - 1].map(|limit| {
        drop(start(Some(limit)));
        file.path().exists()
    });
    assert_eq!(is_kept, [true, false]);
}

#[test]
fn rows_come_again_after_a_loss_of_power_has_spoiled_their_stream() {
    let _lock = fork_lock();
    let (source, target) = (scratch(), scratch());
    record(source.path(), at(0), 0..2);
    let (segment, batch) = only_segment(source.path(), Table::Kernels);
    let start = || Replica::open(&target, WriterOptions::default(), at(0)).unwrap();
    start().append(segment, 0, &batch, at(0)).unwrap();
    let id = FileId {
        segment,
        first_row: Some(0),
    };
    let stream = id.directory(target.path()).join(id.stream_name());
    assert!(stream.exists());
    std::fs::write(stream, [0x55; 4096]).unwrap();

    let mut replica = start();
    assert_eq!(replica.append(segment, 0, &batch, at(0)).unwrap(), 2);
    replica.finish().unwrap();
    assert_eq!(numbers(&open(target.path())), [0, 1]);
}

#[test]
fn columns_of_a_later_version_are_kept() {
    use std::sync::Arc;

    use arrow_array::{ArrayRef, Int32Array, UnionArray};
    use arrow_schema::{DataType, Field};
    use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

    let (source, target) = (scratch(), scratch());
    record(source.path(), at(0), 0..4);
    let part = &open(source.path()).scan(Table::Kernels).parts().unwrap()[0];
    let batch = part.batches().next().unwrap().unwrap();
    let with = |added: ArrayRef| {
        let names = batch
            .schema_ref()
            .fields()
            .iter()
            .map(|field| field.name().as_str());
        let columns = names.zip(batch.columns().to_vec());
        RecordBatch::try_from_iter(columns.chain([("added", added)])).unwrap()
    };
    let added: ArrayRef = Arc::new(Int32Array::from(vec![5, 6, 7, 8]));
    let fields = [(0, Arc::new(Field::new("n", DataType::Int32, false)))];
    let union = UnionArray::try_new(
        fields.into_iter().collect(),
        vec![0; 4].into(),
        None,
        vec![added.clone()],
    );

    let mut replica = Replica::open(&target, WriterOptions::default(), at(0)).unwrap();
    let mut send = |batch: &RecordBatch| replica.append(part.segment(), 0, batch, at(0));
    assert_eq!(send(&batch.slice(0, 2)).unwrap(), 2);
    let refused = send(&with(Arc::new(union.unwrap())));
    assert!(matches!(refused, Err(Error::Mismatch { .. })));
    assert_eq!(send(&with(added.clone())).unwrap(), 2);
    replica.finish().unwrap();

    assert_eq!(numbers(&open(target.path())), [0, 1, 2, 3]);
    let file = std::fs::File::open(&files(target.path())[1]).unwrap();
    let stored = ParquetRecordBatchReader::try_new(file, 8).unwrap().next();
    assert_eq!(&stored.unwrap().unwrap()["added"], &added.slice(2, 2));
}
