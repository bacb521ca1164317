//! The store is emptied or removed under its writer.

use std::fs;

use super::*;

fn empty(store: &Path) {
    for entry in fs::read_dir(store).unwrap() {
        fs::remove_dir_all(entry.unwrap().path()).unwrap();
    }
}

fn remove(store: &Path) {
    fs::remove_dir_all(store).unwrap();
}

#[test]
fn new_files_have_their_lookups_and_the_loss_is_counted() {
    for removal in [empty, remove] {
        let (directory, fixture) = (scratch(), Fixture::new());
        let path = directory.path().join("store");
        let mut writer = writer(&path, at(0));
        (0..4).for_each(|n| writer.push(&fixture.kernel(n, at(0))));
        writer.flush(at(1)).unwrap();
        removal(&path);
        // Its stack was stored before, and the writer has yet to notice.
        writer.push(&fixture.kernel(7, at(1)));
        writer.flush(at(2)).unwrap();
        let store = Store::open(&[&path]).unwrap();
        assert_eq!(numbers(&store), [7]);
        assert_joinable(&store);
        assert_eq!(writer.dropped_rows(), 4);

        writer.finish(at(3)).unwrap();
        assert_eq!(lost(&store, Table::Kernels), 4);
        assert_aggregates_match(&store, &[0, 1, 2, 3, 7]);
        assert_joinable(&store);
        assert_eq!(store.recordings().unwrap().len(), 1);
        assert_only_parquet(&path);
    }
}

#[test]
fn lookups_that_were_long_finished_are_stored_again() {
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut writer = writer_with(directory.path(), at(0), tiny_segments());
    writer.push(&fixture.kernel(0, at(0)));
    (1..5).for_each(|minute| writer.flush(at(60 * minute)).unwrap());
    assert_only_parquet(directory.path());
    empty(directory.path());
    writer.flush(at(300)).unwrap();
    let store = open(directory.path());
    assert!(store.stacks().unwrap().is_empty(), "old copies are dropped");
    writer.push(&fixture.kernel(7, at(300)));
    writer.finish(at(301)).unwrap();
    assert_eq!(numbers(&store), [7]);
    assert_joinable(&store);
}

#[test]
fn a_replica_acknowledges_no_row_into_a_removed_file() {
    let _lock = fork_lock();
    let source = scratch();
    record(source.path(), at(0), 0..4);
    let part = &open(source.path()).scan(Table::Kernels).parts().unwrap()[0];
    let batch = part.batches().next().unwrap().unwrap();
    for removal in [empty, remove, |store: &Path| remove(&store.join("kernels"))] {
        let directory = scratch();
        let path = directory.path().join("store");
        let mut replica = Replica::open(&path, WriterOptions::default(), at(0)).unwrap();
        let mut send =
            |from| replica.append(part.segment(), from, &batch.slice(from as usize, 2), at(0));
        send(0).unwrap();
        removal(&path);
        send(2).unwrap();
        assert_eq!(numbers(&open(&path)), [2, 3]);
    }
}
