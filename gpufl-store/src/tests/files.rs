//! Wrong paths, bad files, other versions, owners and links.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, chown, lchown, symlink};

use parquet::arrow::ArrowWriter;
use parquet::file::metadata::KeyValue;

use super::*;

fn only_file(directory: &Path, table: Table) -> PathBuf {
    let [file] = &files(&directory.join(table.name()))[..] else {
        panic!("not one file")
    };
    file.clone()
}

/// Writes the kernels file again, as another version of gpufl might have.
fn rewrite(directory: &Path, version: Option<&str>, change: impl Fn(&mut RecordBatch)) {
    let mut batch = open(directory)
        .scan(Table::Kernels)
        .batches()
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    change(&mut batch);
    let file = File::create(only_file(directory, Table::Kernels)).unwrap();
    let mut writer = ArrowWriter::try_new(file, batch.schema(), None).unwrap();
    writer.append_key_value_metadata(KeyValue::new("gpufl.table".into(), "kernels".to_owned()));
    writer.append_key_value_metadata(KeyValue::new(
        "gpufl.format_version".into(),
        version.map(String::from),
    ));
    writer.write(&batch).unwrap();
    writer.close().unwrap();
}

fn drop_column(name: &'static str) -> impl Fn(&mut RecordBatch) {
    move |batch| drop(batch.remove_column(batch.schema().index_of(name).unwrap()))
}

#[test]
fn a_wrong_path_is_explained() {
    let directory = scratch();
    let file = directory.path().join("file");
    fs::write(&file, "").unwrap();
    assert!(matches!(
        Store::open(&[directory.path().join("absent")]),
        Err(Error::NotFound(_))
    ));
    assert!(matches!(
        Store::open(&[&directory]),
        Err(Error::NotAStore(_))
    ));
    assert!(matches!(Store::open(&[&file]), Err(Error::NotAStore(_))));
    let error = Writer::open(
        &file,
        Recording::new("h", "record", at(0)),
        WriterOptions::default(),
    );
    assert!(error.err().unwrap().to_string().contains("Not a directory"));
}

#[test]
fn a_missing_nullable_column_reads_as_nulls() {
    let directory = scratch();
    record(directory.path(), at(0), 0..2);
    rewrite(directory.path(), Some("1"), drop_column("range_path"));
    let scan = open(directory.path())
        .scan(Table::Kernels)
        .columns(&["range_path"]);
    assert_eq!(
        each(scan, |batch, row| KernelColumns::new(batch)
            .range_path
            .get(row)
            .is_none()),
        [true; 2]
    );
}

#[test]
fn a_newer_format_is_an_error() {
    let directory = scratch();
    record(directory.path(), at(0), 0..2);
    rewrite(directory.path(), Some("2"), |_| ());
    let error = open(directory.path())
        .scan(Table::Kernels)
        .batches()
        .unwrap()
        .next()
        .unwrap()
        .unwrap_err();
    assert!(
        error
            .to_string()
            .ends_with("has format version 2, and this gpufl reads up to version 1; upgrade gpufl")
    );
}

#[test]
fn damaged_and_foreign_files_are_named_and_skipped() {
    type Damage = fn(&Path);
    let damages: [(Damage, &str); 6] = [
        (|root| rewrite(root, None, |_| ()), "gpufl did not write it"),
        (
            |root| rewrite(root, Some("1"), drop_column("correlation_id")),
            "`correlation_id` is missing",
        ),
        (
            |root| fs::write(only_file(root, Table::Kernels), "text").unwrap(),
            "damaged",
        ),
        (
            |root| {
                drop(fs::copy(
                    only_file(root, Table::Stacks),
                    only_file(root, Table::Kernels),
                ))
            },
            "does not belong",
        ),
        (
            |root| {
                let file = only_file(root, Table::Kernels);
                fs::rename(&file, file.with_file_name("notes.parquet")).unwrap();
            },
            "gpufl did not write it",
        ),
        (
            |root| {
                let file = only_file(root, Table::Kernels);
                fs::remove_file(&file).unwrap();
                nix::unistd::mkfifo(&file, nix::sys::stat::Mode::S_IRWXU).unwrap();
            },
            "not a plain file",
        ),
    ];
    for (damage, reason) in damages {
        let directory = scratch();
        record(directory.path(), at(0), 0..2);
        damage(directory.path());
        let damaged = only_file(directory.path(), Table::Kernels);
        record(directory.path(), at(10), 2..4);
        let store = open(directory.path());
        assert_eq!(numbers(&store), [2, 3]);
        let [skipped] = &store.skipped()[..] else {
            panic!("{:?}", store.skipped())
        };
        assert_eq!(skipped.path, damaged);
        assert!(skipped.reason.contains(reason), "{skipped}");
    }
}

#[test]
fn many_directories_read_as_one_and_a_copy_counts_once() {
    let (first, second) = (scratch(), scratch());
    record(first.path(), at(0), 0..2);
    record(second.path(), at(0), 2..4);
    let again = first.path().join("kernels/..");
    assert_eq!(
        numbers(&Store::open(&[first.path(), second.path(), &again]).unwrap()),
        [0, 1, 2, 3]
    );
}

fn create(path: &Path, access: Access) -> Result<Writer> {
    let options = WriterOptions {
        create_new: true,
        access,
        ..WriterOptions::default()
    };
    Writer::open(path, Recording::new("node-1", "record", at(0)), options)
}

#[test]
fn a_new_recording_never_mixes_with_what_is_there() {
    let directory = scratch();
    let path = directory.path().join("runs/first");
    create(&path, Access::default())
        .unwrap()
        .finish(at(0))
        .unwrap();
    assert_eq!(
        Store::open(&[&path]).unwrap().recordings().unwrap().len(),
        1
    );
    assert!(matches!(
        create(&path, Access::default()),
        Err(Error::Exists(_))
    ));
    for file in files(directory.path()) {
        let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
        assert_eq!((mode(&file), mode(file.parent().unwrap())), (0o640, 0o750));
    }
    create(scratch().path(), Access::default()).unwrap();
}

#[test]
fn the_owner_gets_what_is_made_and_nothing_else() {
    assert!(
        nix::unistd::geteuid().is_root(),
        "changing owners needs root"
    );
    let (home, elsewhere, fixture) = (scratch(), scratch(), Fixture::new());
    let access = Access {
        owner: Some(4242),
        group: Some(4243),
        file_mode: 0o600,
    };
    chown(&home, Some(4242), None).unwrap();
    let link = |name, target: &Path| {
        let link = home.path().join(name);
        symlink(target, &link).unwrap();
        lchown(&link, Some(4242), None).unwrap();
        link
    };
    let to_root = link("trap", elsewhere.path());
    assert!(matches!(
        create(&to_root, access),
        Err(Error::UnsafeLink(_))
    ));
    assert!(matches!(
        create(&to_root.join("out"), access),
        Err(Error::UnsafeLink(_))
    ));

    let mut writer = create(&link("own", home.path()).join("out"), access).unwrap();
    let planted = link("out/kernels", elsewhere.path());
    writer.push(&fixture.kernel(0, at(0)));
    writer.flush(at(1)).unwrap_err();
    fs::remove_file(planted).unwrap();
    writer.finish(at(1)).unwrap();
    assert_eq!(fs::read_dir(&elsewhere).unwrap().count(), 0);
    assert_eq!(elsewhere.path().metadata().unwrap().uid(), 0);
    let out = home.path().join("out");
    for file in files(&out) {
        for path in file.ancestors().take_while(|path| path.starts_with(&out)) {
            let metadata = path.metadata().unwrap();
            assert_eq!(
                (metadata.uid(), metadata.gid(), metadata.mode() & 0o077),
                (4242, 4243, 0)
            );
        }
    }
}

#[test]
fn a_writer_that_is_behind_lets_a_few_segments_wait_and_no_more() {
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut writer = writer_with(directory.path(), at(0), tiny_segments());
    let unrolled = || {
        let kernels = files(&directory.path().join(Table::Kernels.name()));
        let is_parquet = |file: &&PathBuf| file.extension().is_some_and(|end| end == "parquet");
        kernels.len() - kernels.iter().filter(is_parquet).count()
    };
    writer.set_behind(true);
    let mut most = 0;
    for second in 0..20 {
        (0..1000).for_each(|n| writer.push(&fixture.kernel(n, at(second))));
        writer.flush(at(second)).unwrap();
        most = most.max(unrolled());
    }
    assert!((2..=8).contains(&most), "{most}");
    writer.set_behind(false);
    writer.flush(at(20)).unwrap();
    assert_eq!(unrolled(), 0);
}
