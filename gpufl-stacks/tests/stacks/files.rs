//! Finding mapped files again, and surviving what happens to them.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::SystemTime;

use gpufl_stacks::{AddressSpace, End, Error, FileCache, MapRecord, ObjectFile};
use nix::libc;

use crate::harness::{Program, build, copy, first_snapshot, names, run, scratch};

/// A process that is gone, and that had all of `path` mapped at address zero.
pub fn space_with(path: &Path, cache: &FileCache) -> AddressSpace {
    space_with_generation(path, cache, 0)
}

fn space_with_generation(path: &Path, cache: &FileCache, generation: u64) -> AddressSpace {
    let metadata = fs::metadata(path).unwrap();
    let mut space = AddressSpace::new(0, cache);
    let record = MapRecord {
        end: 1 << 30,
        device: (libc::major(metadata.dev()), libc::minor(metadata.dev())),
        inode: metadata.ino(),
        generation,
        path: path.into(),
        ..MapRecord::default()
    };
    space.map(0, record);
    space
}

fn open(space: &AddressSpace) -> Option<Arc<ObjectFile>> {
    space.open(space.find(0, 0).unwrap())
}

#[track_caller]
fn require_root() {
    assert!(nix::unistd::geteuid().is_root(), "this test needs root");
}

#[test]
fn a_file_is_shared_and_closes_with_its_last_user() {
    let (path, cache) = (build("shapes.c", &["-g"]), FileCache::new());
    let (mut first, second) = (space_with(&path, &cache), space_with(&path, &cache));
    assert_eq!(open(&first).unwrap().id(), open(&second).unwrap().id());
    let file = Arc::downgrade(&open(&first).unwrap());
    drop(second);
    first.exec(5);
    first.forget_before(4);
    assert!(file.upgrade().is_some());
    first.forget_before(5);
    assert!(file.upgrade().is_none());
}

#[test]
fn a_file_that_was_opened_outlives_its_process_and_its_name() {
    let directory = scratch();
    let path = directory.path().join("app");
    copy(&build("shapes.c", &["-g"]), &path);
    let (snapshot, space) = first_snapshot(&path, &["inlines"]);
    space.open_all();
    drop(directory);
    assert_eq!(
        names(&snapshot.unwind(&space))[..3],
        ["snapshot", "with_inlines", "main"]
    );
}

#[test]
fn another_file_at_the_same_path_gives_no_names() {
    let directory = scratch();
    let (path, other) = (directory.path().join("app"), directory.path().join("other"));
    copy(&build("shapes.c", &["-g"]), &path);
    copy(&path, &other);
    let (snapshot, space) = first_snapshot(&path, &["inlines"]);
    fs::rename(other, path).unwrap();
    let stack = snapshot.unwind(&space);
    assert_eq!(
        names(&stack)[0],
        format!("app+{:#x}", stack.frames[0].offset)
    );
}

#[test]
fn a_reused_inode_is_told_by_its_generation() {
    let path = build("shapes.c", &["-g"]);
    let listing = run(Command::new("lsattr").arg("-v").arg(&path));
    let generation = listing.split(' ').next().unwrap().parse::<u64>();
    let generation = generation.expect("this file system has no inode generations");
    let opens =
        |generation| open(&space_with_generation(&path, &FileCache::new(), generation)).is_some();
    assert_eq!([generation, generation + 1].map(opens), [true, false]);
}

#[test]
fn a_file_may_be_touched_but_not_rewritten_or_shrunk() {
    let directory = scratch();
    let (path, cache) = (directory.path().join("app"), FileCache::new());
    copy(&build("shapes.c", &["-g"]), &path);
    let file = open(&space_with(&path, &cache)).unwrap();
    File::open(&path)
        .unwrap()
        .set_modified(SystemTime::UNIX_EPOCH)
        .unwrap();
    assert!(file.symbol("main").is_some());

    copy(
        &build("shapes.c", &["-static", "-Wl,--no-eh-frame-hdr"]),
        &path,
    );
    assert!(matches!(file.read_at(4096, &mut [0]), Err(Error::Changed)));
    let rewritten = open(&space_with(&path, &cache)).unwrap();
    assert_ne!(rewritten.build_id(), file.build_id());

    fs::write(&path, "").unwrap();
    assert!(rewritten.read_at(100_000, &mut [0]).is_err());
    assert_eq!(rewritten.symbol("main"), None);
}

#[test]
fn only_regular_elf_files_are_opened() {
    let directory = scratch();
    let (fifo, text) = (directory.path().join("fifo"), directory.path().join("text"));
    run(Command::new("mkfifo").arg(&fifo));
    fs::write(&text, "#!/bin/sh\n".repeat(10)).unwrap();
    for path in [&*fifo, directory.path(), Path::new("/dev/null")] {
        assert!(matches!(ObjectFile::open(path), Err(Error::NotRegular)));
        assert!(open(&space_with(path, &FileCache::new())).is_none());
    }
    assert!(matches!(ObjectFile::open(&text), Err(Error::NotElf)));
}

#[test]
fn a_deleted_file_is_found_through_the_process() {
    require_root();
    let directory = scratch();
    let path = directory.path().join("app");
    copy(&build("shapes.c", &["-g"]), &path);
    let mut program = Program::start(&path, &["inlines"]);
    let snapshot = program.snapshot().unwrap();
    drop(directory);
    let stack = snapshot.unwind(&program.space(&FileCache::new()));
    assert_eq!(names(&stack)[..2], ["snapshot", "with_inlines"]);
    assert_eq!(stack.frames[0].module.as_ref().unwrap().name(), "app");
}

#[test]
fn a_container_on_overlayfs_gets_names_from_its_own_debug_files() {
    require_root();
    let directory = scratch();
    let built = build("shapes.c", &["-static", "-Wl,--no-eh-frame-hdr"]);
    let id = ObjectFile::open(&built)
        .unwrap()
        .build_id()
        .unwrap()
        .to_vec();
    let rest = String::from_iter(id[1..].iter().map(|byte| format!("{byte:02x}")));
    // The link is absolute, so it leads to the debug file only from inside the root.
    let script = format!(
        "set -e; cd {directory:?}; mkdir lower upper root; mount -t tmpfs tmpfs upper
        ids=upper/usr/lib/debug/.build-id/{first:02x}; mkdir -p $ids
        cp {built:?} upper/symbols; ln -s /symbols $ids/{rest}.debug
        objcopy --strip-all {built:?} lower/app
        mount -t overlay overlay -o lowerdir=upper:lower root
        exec chroot root /app inlines",
        directory = directory.path(),
        first = id[0],
    );
    let mut program = Program::start(Path::new("unshare"), &["--mount", "sh", "-c", &script]);
    let snapshot = program
        .snapshot()
        .expect("cannot mount overlayfs in a new mount namespace");
    let space = program.space(&FileCache::new());
    space.open_all();
    let stack = snapshot.unwind(&space);
    assert_eq!(stack.end, End::Root);
    assert_eq!(names(&stack)[..3], ["snapshot", "with_inlines", "main"]);
}
