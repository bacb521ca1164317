//! A replica keeps each row once.

use super::*;

#[test]
fn repeats_and_overlaps_are_ignored_across_rolls_and_restarts() {
    let _lock = fork_lock();
    let (source, target) = (scratch(), scratch());
    record(source.path(), at(0), 0..10);
    let part = open(source.path())
        .scan(Table::Kernels)
        .parts()
        .unwrap()
        .remove(0);
    let (segment, batch) = (part.segment(), part.batches().next().unwrap().unwrap());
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
