//! A store on a file system of 6 MiB.

use std::process::Command;

use nix::sched::{CloneFlags, unshare};

use super::*;

/// Only this thread and its children can see it.
struct SmallDisk(tempfile::TempDir);

impl SmallDisk {
    fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNS).expect("mounting a small disk needs root");
        let disk = Self(scratch());
        disk.shell("mount --make-rprivate / && mount -t tmpfs -o size=6m tmpfs $0");
        disk
    }

    fn shell(&self, script: &str) {
        let mut shell = Command::new("sh");
        let output = shell.args(["-c", script]).arg(self.0.path()).output();
        assert!(output.unwrap().status.success(), "{script}");
    }

    fn fill(&self) {
        self.shell("! cat /dev/zero > $0/filler");
    }

    fn agent(&self, now: Timestamp) -> Writer {
        let options = WriterOptions {
            retention: Some(Retention::default()),
            ..Default::default()
        };
        writer_with(self.0.path(), now, options)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        self.shell("umount --lazy $0");
    }
}

#[test]
fn the_oldest_raw_files_make_room_before_any_row_is_dropped() {
    let _lock = fork_lock();
    let disk = SmallDisk::new();
    let (fixture, mut writer) = (Fixture::new(), disk.agent(at(0)));
    let hash = |n: u32| xxhash_rust::xxh3::xxh3_128(&n.to_le_bytes());
    // Each has 800 bytes that cannot be compressed.
    for n in 0..10_000 {
        let name: String = (50 * n..50 * n + 50)
            .map(|n| format!("{:x}", hash(n)))
            .collect();
        let now = at(i64::from(n / 200));
        writer.push(&Kernel {
            mangled_name: &name,
            ..fixture.kernel(n, now)
        });
        if n % 200 == 199 {
            writer.flush(now).unwrap();
        }
    }
    assert_eq!(writer.dropped_rows(), 0);
    writer.finish(at(50)).unwrap();
    let store = open(disk.0.path());
    let kept = numbers(&store);
    assert!((1000..9000).contains(&kept[0]), "{}", kept[0]);
    assert_eq!(kept, Vec::from_iter(kept[0]..10_000));
    assert!(store.raw_since().unwrap().is_some());
    assert_aggregates_match(&store, &Vec::from_iter(0..10_000));
    assert_joinable(&store);
}

#[test]
fn an_open_segment_that_cannot_roll_makes_room_and_is_counted() {
    let _lock = fork_lock();
    for restart in [false, true] {
        let disk = SmallDisk::new();
        let (fixture, mut writer) = (Fixture::new(), disk.agent(at(0)));
        (0..3000).for_each(|n| writer.push(&fixture.kernel(n, at(0))));
        writer.flush(at(1)).unwrap();
        disk.fill();
        if restart {
            drop(writer);
            writer = disk.agent(at(20));
        } else {
            assert!(writer.flush(at(20)).unwrap_err().is_full());
        }
        writer.push(&fixture.kernel(3000, at(20)));
        writer.flush(at(21)).unwrap();
        writer.finish(at(22)).unwrap();
        let store = open(disk.0.path());
        assert_eq!(numbers(&store), [3000]);
        assert_eq!(lost(&store, Table::Kernels), 3000);
        assert_joinable(&store);
    }
}

#[test]
fn a_killed_writer_s_last_files_are_summed_or_counted_before_they_make_room() {
    let _lock = fork_lock();
    let disk = SmallDisk::new();
    let (fixture, mut writer) = (Fixture::new(), disk.agent(at(0)));
    // On so small a disk they roll at once, while their sums wait for the interval's end.
    for n in 0..100_000 {
        writer.push(&fixture.kernel(n, at(0)));
        if n % 5000 == 4999 {
            writer.flush(at(1)).unwrap();
        }
    }
    writer.push(&fixture.kernel(100_000, at(0)));
    writer.flush(at(1)).unwrap();
    drop(writer);
    disk.fill();
    disk.agent(at(20)).finish(at(21)).unwrap();
    let store = open(disk.0.path());
    let lost = lost(&store, Table::Kernels) as u32;
    assert!((1..50_000).contains(&lost), "{lost}");
    assert_aggregates_match(&store, &Vec::from_iter(lost..=100_000));
}
