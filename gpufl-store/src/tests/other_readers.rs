//! pyarrow, pandas and DuckDB read what we write.

use super::*;

#[test]
fn python_tools_read_a_store_that_is_partly_live() {
    let _lock = fork_lock();
    let crate_root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let python = crate_root.join("../target/tools/venv/bin/python");
    assert!(
        python.exists(),
        "pyarrow and DuckDB are missing; run `cargo xtask setup`"
    );
    let (directory, fixture) = (scratch(), Fixture::new());
    record(directory.path(), Timestamp(at(-3).0 + 123_456_789), 0..6);
    record(directory.path(), at(100), 6..9);
    let mut live = writer(directory.path(), at(200));
    for n in 9..11 {
        live.push(&fixture.kernel(n, at(200)));
        live.flush(at(200)).unwrap();
    }
    let output = std::process::Command::new(python)
        .arg(crate_root.join("src/tests/other_readers.py"))
        .arg(crate_root.join("../docs/schema.md"))
        .current_dir(&directory)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
