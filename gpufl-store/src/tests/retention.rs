//! What expires, and what must not.

use std::time::Duration;

use super::*;

fn day(days: i64) -> Timestamp {
    Timestamp(NEW_YEAR + days * DAY)
}

fn expire(directory: &Path, now: Timestamp, raw: Limits, summary: Limits) {
    let options = WriterOptions {
        retention: Some(Retention { raw, summary }),
        ..Default::default()
    };
    writer_with(directory, now, options).finish(now).unwrap();
}

fn days(days: u64) -> Limits {
    Limits {
        age: Some(Duration::from_secs(days * 86_400)),
        bytes: None,
    }
}

fn bytes(bytes: u64) -> Limits {
    Limits {
        age: None,
        bytes: Some(bytes),
    }
}

#[test]
fn the_tiers_expire_by_age_and_lookups_go_last() {
    let directory = scratch();
    let (path, store) = (directory.path(), open(directory.path()));
    (0..4).for_each(|n| record(path, day(3 * i64::from(n)), 2 * n..2 * n + 2));
    expire(path, day(10), days(20), days(20));
    assert_eq!(
        (numbers(&store).len(), store.raw_since().unwrap()),
        (8, None)
    );

    expire(path, day(10), days(2), days(8));
    assert_eq!(numbers(&store), [6, 7]);
    assert_aggregates_match(&store, &[2, 3, 4, 5, 6, 7]);
    assert_eq!(
        store.raw_since().unwrap(),
        Some(day(6).after(AGGREGATE_INTERVAL))
    );
    assert_joinable(&store);
    assert!(!path.join("stacks/date=2026-01-01").exists());

    // Raw events keep their lookups too, where they outlive the aggregates.
    expire(path, day(14), days(9), days(1));
    assert_eq!(numbers(&store), [6, 7]);
    assert_aggregates_match(&store, &[]);
    assert_joinable(&store);
}

#[test]
fn a_rollup_with_no_rows_expires_too() {
    let directory = scratch();
    let (path, store) = (directory.path(), open(directory.path()));
    record(path, day(0), 0..2);
    let sources = store.scan(Table::Aggregates).parts().unwrap();
    let empty = RollupFile::new(&sources, "host", std::iter::empty());
    let mut rollups = Rollups::lock(path, Access::default()).unwrap().unwrap();
    rollups.add(&empty).unwrap();
    let kept = || ["rollups", "stacks"].map(|it| path.join(it).join("date=2026-01-01").exists());

    expire(path, day(5), days(1), days(5));
    assert_eq!(kept(), [true; 2]);
    expire(path, day(10), days(1), days(5));
    assert_eq!(kept(), [false; 2]);
}

#[test]
fn a_store_of_very_many_files_has_its_summaries_looked_at_less_often() {
    let directory = scratch();
    let path = directory.path();
    record(path, day(0), 0..2);
    let segment = open(path).scan(Table::Aggregates).parts().unwrap()[0].segment();
    let file = |segment| path.join(crate::layout::FileId::from(segment).parquet_path());
    for sequence in 100..20_100 {
        let segment = SegmentId {
            sequence,
            date: day(9).date(),
            ..segment
        };
        std::fs::create_dir_all(file(segment).parent().unwrap()).unwrap();
        std::fs::write(file(segment), []).unwrap();
    }
    let (raw, summary) = (days(2), days(2));
    let options = WriterOptions {
        retention: Some(Retention { raw, summary }),
        ..Default::default()
    };
    let mut writer = writer_with(path, day(1), options);
    writer.flush(day(1)).unwrap();
    let kept = [3, 4].map(|now| {
        writer.flush(day(now)).unwrap();
        ["kernels", "aggregates"].map(|it| {
            std::fs::read_dir(path.join(it).join("date=2026-01-01")).is_ok_and(|it| it.count() > 0)
        })
    });
    assert_eq!(kept, [[false, true], [false, false]]);
}

#[test]
fn the_oldest_go_until_the_rest_fit() {
    let directory = scratch();
    let (path, store) = (directory.path(), open(directory.path()));
    (0..4).for_each(|n| record(path, at(100 * i64::from(n)), n..n + 1));
    let sizes: Vec<_> = store
        .scan(Table::Kernels)
        .parts()
        .unwrap()
        .iter()
        .map(Part::bytes)
        .collect();
    expire(path, at(500), bytes(sizes[2] + sizes[3]), Limits::default());
    assert_eq!(numbers(&store), [2, 3]);
    assert_eq!(store.raw_since().unwrap(), Some(at(110)));
    assert_aggregates_match(&store, &[0, 1, 2, 3]);
}

#[test]
fn only_finished_files_of_ours_are_deleted() {
    let (directory, elsewhere, fixture) = (scratch(), scratch(), Fixture::new());
    let path = directory.path();
    record(elsewhere.path(), day(0), 9..10);
    (0..3).for_each(|n| record(path, day(0), n..n + 1));
    let ours = files(&path.join("kernels"));
    let target = files(&elsewhere.path().join("kernels")).remove(0);
    let copy = ours[0].with_file_name("kept.parquet");
    std::fs::copy(&ours[0], &copy).unwrap();
    std::fs::write(&ours[1], "a foreign file under one of our names").unwrap();
    std::fs::remove_file(&ours[2]).unwrap();
    std::os::unix::fs::symlink(&target, &ours[2]).unwrap();
    let mut live = writer(path, day(0));
    live.push(&fixture.kernel(5, day(0)));
    live.flush(day(0)).unwrap();

    expire(path, day(30), bytes(0), bytes(0));
    assert!(!ours[0].exists());
    assert!(
        [&copy, &ours[1], &ours[2], &target]
            .iter()
            .all(|file| file.exists())
    );
    assert_eq!(numbers(&open(path)), [5, 9]);
}
