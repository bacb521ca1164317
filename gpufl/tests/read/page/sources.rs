//! `--source`: which files a page shows, and what it says of them.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::Value;

use super::data;
use crate::support::*;

const CODE: &str = "def work():\n    launch()\n";
const SECRET: &str = "def work():\n    password = 'hunter2'\n";

/// Writes a file as it was before the recording began.
pub fn write_old(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
    let before = UNIX_EPOCH + Duration::from_nanos(START as u64 - SECOND);
    File::open(path).unwrap().set_modified(before).unwrap();
}

/// Records a kernel from line 2 of each of `paths`.
fn record(store: &Store, paths: &[&str]) {
    let mut host = Host::new(&store.path(), "node1");
    let mut job = host.job(100, &[], 0);
    for path in paths {
        let stack = gpufl_store::Stack::new([python("work", path, 2)]);
        job.launch_in(stack, "gemm", MS, |_| {});
    }
    job.exit();
    host.finish();
}

fn file<'a>(page: &'a Value, path: &str) -> &'a Value {
    let mut files = list(&page["files"]).iter();
    files.find(|file| file["path"] == path).unwrap()
}

#[test]
fn only_source_files_under_the_folder_are_shown() {
    let store = Store::empty();
    let (code, secret) = (store.beside("code"), store.beside("secret.py"));
    write_old(&secret, SECRET);
    write_old(&store.beside("code-private/other.py"), SECRET);
    write_old(&code.join(".env"), SECRET);
    write_old(&code.join("real.py"), CODE);
    symlink(&secret, code.join("link.py")).unwrap();
    symlink(store.beside(""), code.join("up")).unwrap();
    symlink(".env", code.join("env.py")).unwrap();
    symlink("real.py", code.join("alias.py")).unwrap();
    nix::unistd::mkfifo(&code.join("pipe.py"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let code = code.to_str().unwrap();
    let refused = [
        secret.to_str().unwrap(),
        "../secret.py",
        &format!("{code}/../secret.py"),
        &format!("{code}-private/other.py"),
        &format!("{code}/link.py"),
        "/app/link.py",
        "/app/up/secret.py",
        "/app/.env",
        "/app/env.py",
        "/app/pipe.py",
    ];
    record(&store, &[&refused[..], &["/app/alias.py"]].concat());

    let page = data(&store, &["--source", "code"]);
    assert_eq!(file(&page, "/app/alias.py")["lines"][1], "    launch()");
    for path in refused {
        assert_mentions(&file(&page, path)["warning"].to_string(), &["No such"]);
    }
    assert!(!page.to_string().contains("hunter2"));
    assert_eq!(data(&store, &[])["files"], Value::Null);
}

#[test]
fn a_path_finds_the_file_with_the_longest_common_end() {
    let store = Store::empty();
    for name in ["utils.py", "data/utils.py", "mine/model.py", "linear.py"] {
        write_old(&store.beside("code").join(name), CODE);
    }
    let expected = [
        ("/job/utils.py", Some("utils.py")),
        ("/job/data/utils.py", Some("data/utils.py")),
        ("/venv/site-packages/mine/model.py", Some("mine/model.py")),
        ("/venv/site-packages/torch/linear.py", None),
    ];
    record(&store, &expected.map(|(path, _)| path));
    let page = data(&store, &["--source", "code"]);
    for (path, found) in expected {
        assert_eq!(file(&page, path)["found"].as_str(), found, "{path}");
    }
}

#[test]
fn a_file_that_may_not_be_what_ran_says_so() {
    let store = Store::empty();
    let code = store.beside("code");
    write_old(&code.join("same.py"), CODE);
    write_old(&code.join("shorter.py"), "def work(): pass\n");
    write_old(&code.join("renamed.py"), "def rest():\n    launch()\n");
    write_old(&code.join("huge.py"), &CODE.repeat(50_000));
    fs::write(code.join("newer.py"), CODE).unwrap();
    let expected = [
        ("same.py", "null"),
        ("shorter.py", "has changed since the run"),
        ("renamed.py", "has changed since the run"),
        ("newer.py", "may have changed"),
        ("huge.py", "left out"),
    ];
    record(&store, &expected.map(|(path, _)| path));
    let page = data(&store, &["--source", "code"]);
    for (path, warning) in expected {
        assert_mentions(&file(&page, path)["warning"].to_string(), &[warning]);
    }
}

#[test]
fn the_flag_needs_a_folder_and_html() {
    let store = Store::of(|job| job.launch(10, "gemm", MS));
    fs::write(store.beside("train.py"), CODE).unwrap();
    for (folder, format, cause, fix) in [
        ("absent", "html", "No such file", "name the folder"),
        ("train.py", "html", "not a directory", "name the folder"),
        (".", "json", "only HTML", "-o report.html"),
    ] {
        let said = store.refusal(&["report", "--source", folder, "--format", format]);
        assert_mentions(&said, &[&format!("--source {folder}"), cause, fix]);
    }
}
