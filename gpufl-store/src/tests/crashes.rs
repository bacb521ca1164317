//! The writer dies, or the disk fails, before each change to the file system in turn.

use std::cell::Cell;
use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use super::*;
use crate::fault::with_hook;

/// Writes twelve kernels across midnight, with rolls by size and by age. Tells `flushed` how many
/// each successful flush has covered.
fn scenario(directory: &Path, flushed: impl Fn(u32), before_finish: impl Fn()) -> Result<()> {
    let fixture = Fixture::new();
    let options = WriterOptions {
        segment_bytes: 9000,
        segment_age: Duration::from_secs(20),
        ..Default::default()
    };
    let mut writer = Writer::open(
        directory,
        Recording::new("node-1", "agent", at(-20)),
        options,
    )?;
    for n in 0..12 {
        let now = at(-20 + 4 * i64::from(n));
        writer.push(&fixture.kernel(n, now));
        if n % 2 == 1 && writer.flush(now).is_ok() {
            flushed(n + 1);
        }
    }
    before_finish();
    writer.finish(at(30))
}

fn copy(from: &Path) -> tempfile::TempDir {
    let to = scratch();
    for file in files(from) {
        let target = to.path().join(file.strip_prefix(from).unwrap());
        std::fs::create_dir_all(target.parent().unwrap()).unwrap();
        std::fs::copy(file, target).unwrap();
    }
    to
}

/// Restarts on a copy of `directory`, which is what a kill at this moment would leave.
fn assert_recovers(directory: &Path, expected: &[u32]) {
    let crashed = copy(directory);
    writer(crashed.path(), at(40)).finish(at(40)).unwrap();
    let store = open(crashed.path());
    assert_eq!(numbers(&store), expected);
    assert_aggregates_match(&store, expected);
    assert_joinable(&store);
    assert_only_parquet(crashed.path());
    assert_eq!(store.skipped(), []);
}

#[test]
fn a_kill_at_any_step_loses_nothing_flushed_and_doubles_nothing() {
    let directory = scratch();
    let (flushed, steps) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(0)));
    let hook = {
        let (path, flushed, steps) = (directory.path().to_owned(), flushed.clone(), steps.clone());
        move || {
            // This is also what a concurrent reader sees.
            let store = open(&path);
            let live = numbers(&store);
            assert!(live.iter().copied().eq(0..live.len() as u32), "{live:?}");
            assert!(live.len() as u32 >= flushed.get());
            assert_joinable(&store);
            assert_eq!(store.skipped(), []);
            assert_recovers(&path, &live);
            steps.set(steps.get() + 1);
            Ok(())
        }
    };
    with_hook(hook, || {
        scenario(directory.path(), |count| flushed.set(count), || ())
    })
    .unwrap();
    assert_eq!(flushed.get(), 12);
    assert!(steps.get() > 150, "only {} steps", steps.get());
}

#[test]
fn a_kill_at_any_step_of_recovery_is_recovered() {
    let _lock = fork_lock();
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut dead = writer(directory.path(), at(0));
    for n in 0..4 {
        dead.push(&fixture.kernel(n, at(5 * i64::from(n))));
        dead.flush(at(5 * i64::from(n))).unwrap();
    }
    drop(dead);
    assert_aggregates_match(&open(directory.path()), &[0, 1]);
    let path = directory.path().to_owned();
    let hook = move || {
        assert_recovers(&path, &[0, 1, 2, 3]);
        Ok(())
    };
    with_hook(hook, || drop(writer(directory.path(), at(30))));
    assert_aggregates_match(&open(directory.path()), &[0, 1, 2, 3]);
}

#[test]
fn a_killed_writer_s_coverage_reaches_its_last_kernel() {
    let _lock = fork_lock();
    for (weight, state, start) in [(1.0, "traced", at(1)), (8.0, "sampled", at(2))] {
        let (directory, fixture) = (scratch(), Fixture::new());
        let mut dead = writer(directory.path(), at(0));
        dead.push(&Coverage {
            start: at(0),
            duration_ns: SECOND as u64,
            state: "traced",
            detail: None,
            process: &fixture.process,
        });
        dead.push(&fixture.kernel(0, at(0)));
        for n in 2..5 {
            let kernel = fixture.kernel(n, at(n.into()));
            dead.push(&Kernel { weight, ..kernel });
        }
        dead.flush(at(5)).unwrap();
        drop(dead);
        let assert_restored = move |directory: &Path| {
            writer(directory, at(40)).finish(at(40)).unwrap();
            let rows = each(open(directory).scan(Table::Coverage), |batch, row| {
                let c = CoverageColumns::new(batch);
                let (start, state) = (c.start.get(row), c.state.get(row).to_owned());
                let is_noted = c
                    .detail
                    .get(row)
                    .is_some_and(|text| text.contains("cut short"));
                (
                    start,
                    start.0 + c.duration_ns.get(row) as i64,
                    state,
                    is_noted,
                )
            });
            let stored = (at(0), at(1).0, "traced".into(), false);
            assert_eq!(rows, [stored, (start, at(4).0 + 1004, state.into(), true)]);
        };
        // The same however often recovery is itself cut short.
        let path = directory.path().to_owned();
        let hook = move || {
            assert_restored(copy(&path).path());
            Ok(())
        };
        with_hook(hook, || assert_restored(directory.path()));
    }
}

#[test]
fn what_a_full_disk_drops_is_counted() {
    let mut most_lost = 0;
    for (first_failure, failures) in (0..150)
        .step_by(2)
        .flat_map(|first| [(first + 1, 1), (first, 4)])
    {
        let directory = scratch();
        let (mut step, healed) = (0, Rc::new(Cell::new(false)));
        let is_healed = healed.clone();
        let hook = move || {
            step += 1;
            let full =
                (first_failure..first_failure + failures).contains(&step) && !is_healed.get();
            if full {
                Err(ErrorKind::StorageFull.into())
            } else {
                Ok(())
            }
        };
        with_hook(hook, || {
            scenario(directory.path(), |_| (), || healed.set(true))
        })
        .unwrap();

        let store = open(directory.path());
        let lost: u64 = each(store.scan(Table::Losses), |batch, row| {
            let c = LossColumns::new(batch);
            assert_eq!(
                (c.reason.get(row), c.detail.get(row)),
                (STORE_WRITE_FAILED, Some("kernels"))
            );
            c.count.get(row)
        })
        .iter()
        .sum();
        let stored = numbers(&store);
        assert_eq!(
            stored.len() as u64 + lost,
            12,
            "failing from step {first_failure}"
        );
        assert!(stored.is_sorted_by(|a, b| a < b));
        assert_aggregates_match(&store, &Vec::from_iter(0..12));
        assert_joinable(&store);
        assert_only_parquet(directory.path());
        most_lost = most_lost.max(lost);
    }
    assert!(most_lost > 2);
}

#[test]
fn a_long_outage_fills_the_backlog_and_still_adds_up() {
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut writer = writer(directory.path(), at(0));
    let hook = || Err(ErrorKind::ReadOnlyFilesystem.into());
    with_hook(hook, || {
        for n in 0..400 {
            let name = format!("{n:0>60000}");
            writer.push(&Kernel {
                name: &name,
                ..fixture.kernel(n, at(0))
            });
            assert!(
                writer
                    .flush(at(20))
                    .unwrap_err()
                    .is(ErrorKind::ReadOnlyFilesystem)
            );
        }
    });
    writer.finish(at(20)).unwrap();
    let store = open(directory.path());
    let lost: BTreeMap<_, _> = each(store.scan(Table::Losses), |batch, row| {
        let c = LossColumns::new(batch);
        (c.detail.get(row).unwrap().to_owned(), c.count.get(row))
    })
    .into_iter()
    .collect();
    assert_eq!(lost["kernels"], 400);
    assert_eq!(lost["aggregates"] + 2 * totals(&store)["gpu-time"].0, 800);
    assert_joinable(&store);
}

#[test]
fn a_killed_writer_s_windows_count_once_in_the_time_that_they_stand_for() {
    let _lock = fork_lock();
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut killed = writer(directory.path(), at(0));
    for start in [0, 10, 20] {
        killed.push(&Extrapolation {
            start: at(start),
            duration_ns: 10 * SECOND as u64,
            window_start: at(15),
            window_duration_ns: SECOND as u64,
            factor: 0.25,
            is_last: false,
            process: &fixture.process,
        });
    }
    killed.push(&Kernel {
        weight: 400.0,
        ..fixture.kernel(0, at(16))
    });
    killed.flush(at(17)).unwrap();
    drop(killed);
    writer(directory.path(), at(60)).finish(at(61)).unwrap();

    let mut launches = each(
        open(directory.path()).scan(Table::Aggregates),
        |batch, row| {
            let c = AggregateColumns::new(batch);
            (c.profile_type.get(row) == "launches").then(|| (c.start.get(row), c.count.get(row)))
        },
    );
    launches.retain(Option::is_some);
    launches.sort();
    assert_eq!(launches, [0, 10, 20].map(|start| Some((at(start), 100))));
}

/// Lets a window at the recording's start stand for 100 launches in the ten seconds from `start`.
fn extrapolate(writer: &mut Writer, fixture: &Fixture, start: i64) {
    writer.push(&Extrapolation {
        start: at(start),
        duration_ns: 10 * SECOND as u64,
        window_start: at(4),
        window_duration_ns: 2 * SECOND as u64,
        factor: 0.25,
        is_last: false,
        process: &fixture.process,
    });
    if start == 0 {
        writer.push(&Kernel {
            weight: 400.0,
            ..fixture.kernel(0, at(5))
        });
    }
}

fn launch_total(store: &Store) -> u64 {
    let launches = each(store.scan(Table::Aggregates), |batch, row| {
        let c = AggregateColumns::new(batch);
        u64::from(c.profile_type.get(row) == "launches") * c.count.get(row)
    });
    launches.iter().sum()
}

#[test]
fn a_killed_writer_s_last_sums_are_made_from_a_window_that_lies_long_before() {
    let _lock = fork_lock();
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut killed = writer(directory.path(), at(0));
    for start in (0..2000).step_by(10) {
        extrapolate(&mut killed, &fixture, start);
        killed.flush(at(start + 10)).unwrap();
    }
    drop(killed);
    writer(directory.path(), at(2060)).finish(at(2061)).unwrap();

    let aggregates = open(directory.path());
    assert_eq!(launch_total(&aggregates), 200 * 100);
}

#[test]
fn a_killed_writer_s_last_window_stands_for_the_time_that_waited_for_the_next() {
    let _lock = fork_lock();
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut killed = writer(directory.path(), at(0));
    // Another process keeps the aggregates going meanwhile.
    let other = Process {
        id: ProcessId(2),
        ..fixture.process.clone()
    };
    for start in (0..500).step_by(10) {
        if start < 100 {
            extrapolate(&mut killed, &fixture, start);
        }
        killed.push(&Kernel {
            process: &other,
            ..fixture.kernel(1, at(start))
        });
        killed.push(&Coverage {
            start: at(start),
            duration_ns: (if start == 490 { 5 } else { 10 }) * SECOND as u64,
            state: coverage_state::SAMPLED,
            detail: None,
            process: &fixture.process,
        });
        killed.flush(at(start + 10)).unwrap();
    }
    drop(killed);

    let assert_whole = |directory: &Path| {
        writer(directory, at(660)).finish(at(661)).unwrap();
        let store = open(directory);
        assert_eq!(launch_total(&store), 4950 + 50);
        let times = each(store.scan(Table::Extrapolations), |batch, row| {
            ExtrapolationColumns::new(batch).duration_ns.get(row)
        });
        assert_eq!(times.iter().sum::<u64>(), 495 * SECOND as u64);
    };
    let path = directory.path().to_owned();
    let kill_here = move || {
        assert_whole(copy(&path).path());
        Ok(())
    };
    with_hook(kill_here, || assert_whole(directory.path()));
}

#[test]
fn a_writer_that_is_killed_just_after_a_roll_is_known_to_be_cut_short() {
    let _lock = fork_lock();
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut killed = writer(directory.path(), at(0));
    for start in [0, 610] {
        killed.push(&fixture.kernel(0, at(start)));
        killed.flush(at(start + 1)).unwrap();
    }
    drop(killed);
    assert_eq!(open(directory.path()).unstored_coverage().unwrap().len(), 1);
    writer(directory.path(), at(660)).finish(at(661)).unwrap();
    let details = each(
        open(directory.path()).scan(Table::Coverage),
        |batch, row| CoverageColumns::new(batch).detail.get(row) == Some(CUT_SHORT),
    );
    assert_eq!(details, [true]);
}

#[test]
fn a_live_writer_is_left_alone_and_a_dead_one_is_recovered_later() {
    let _lock = fork_lock();
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut first = writer(directory.path(), at(0));
    first.push(&fixture.kernel(0, at(0)));
    first.flush(at(1)).unwrap();
    let mut second = writer(directory.path(), at(1));
    assert!(
        files(directory.path())
            .iter()
            .all(|file| file.extension().unwrap() == "arrows")
    );
    first.push(&fixture.kernel(1, at(1)));
    first.flush(at(2)).unwrap();
    drop(first);
    second.push(&fixture.kernel(2, at(2)));
    second.flush(at(60)).unwrap();
    second.finish(at(61)).unwrap();
    assert_eq!(numbers(&open(directory.path())), [0, 1, 2]);
    assert_aggregates_match(&open(directory.path()), &[0, 1, 2]);
    assert_only_parquet(directory.path());
}

#[test]
fn a_reader_racing_the_rolls_sees_no_row_twice_and_misses_none() {
    use std::sync::atomic::{AtomicU32, Ordering};
    let (directory, flushed) = (scratch(), AtomicU32::new(0));
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| {
            let fixture = Fixture::new();
            let mut writer = writer_with(directory.path(), at(0), tiny_segments());
            for n in 0..150 {
                writer.push(&fixture.kernel(n, at(0)));
                writer.flush(at(0)).unwrap();
                flushed.store(n + 1, Ordering::SeqCst);
            }
        });
        while !writing.is_finished() {
            let least = flushed.load(Ordering::SeqCst);
            let seen = numbers(&open(directory.path()));
            assert!(seen.is_sorted_by(|a, b| a < b));
            assert!(seen.iter().copied().take(least as usize).eq(0..least));
        }
    });
    assert_eq!(numbers(&open(directory.path())).len(), 150);
}
