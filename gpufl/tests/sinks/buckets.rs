//! Uploads to a real S3 server, and reads back from it. One server serves all, since it starts slowly.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use gpufl_store::{Store, Table, WriterOptions};

use crate::support::recording::{Job, copy_of_fixture};
use crate::support::seaweed::{SECRET, Seaweed};
use crate::support::*;

#[test]
fn seaweedfs_takes_uploads_and_gives_them_back() {
    let server = Seaweed::start();
    other_tools_read_the_upload(&server);
    readers_give_what_they_give_for_the_directory(&server);
    a_filter_fetches_few_files(&server);
    a_ranking_fetches_a_collectors_rollups_and_not_what_they_sum(&server);
    errors_name_the_fix(&server);
}

fn other_tools_read_the_upload(server: &Seaweed) {
    let store = scratch();
    let mut job = Job::start(store.path(), WriterOptions::default());
    job.step(3).step(3);
    job.finish();
    let push = |extra: &str| {
        server.gpufl(
            store.path(),
            &format!("push . --upload s3://fleet/gpufl{extra}"),
        )
    };
    let down = format!(
        " --retry-for 0s --sink-option upload.endpoint=http://127.0.0.1:{}",
        free_port()
    );
    assert!(expect(false, &mut push(&down)).contains("cannot reach the server"));
    assert!(expect(false, push("").env("AWS_SECRET_ACCESS_KEY", "wrong")).contains("403"));

    let docs = source("../docs/backends.md");
    let check = ["check-bucket", docs.to_str().unwrap(), &server.address];
    let check = || stdout(&mut python(store.path(), &check));
    let with_header = " --retry-for 60s --sink-option upload.headers.x-amz-meta-by=gpufl";
    assert!(!expect(true, &mut push(with_header)).contains(SECRET));
    assert_eq!(check(), "aggregates devices processes recordings stacks\n");
    expect(true, &mut push(" --sink-option upload.raw=true"));
    assert_eq!(
        check(),
        "aggregates allocations cpu_samples devices kernels processes recordings stacks syncs transfers\n"
    );
}

/// The recording is from an earlier release.
fn readers_give_what_they_give_for_the_directory(server: &Seaweed) {
    let (store, temporary) = (copy_of_fixture(), scratch());
    let run = |arguments: &str| {
        let mut gpufl = server.gpufl(store.path(), arguments);
        let python = tool("venv/bin/python");
        stdout(
            gpufl
                .env("TMPDIR", temporary.path())
                .env("GPUFL_DUCKDB", python.get_program()),
        )
    };
    run("push . --upload s3://fleet/sums");
    run("push . --upload s3://fleet/old/all --sink-option upload.raw=true");
    for (url, arguments) in [
        ("s3://fleet/old/all", "report {} --format json"),
        (
            "s3://fleet/old/all/",
            "report {} --format json --since +3s --until +5s",
        ),
        ("s3://fleet/sums", "export {} --format folded"),
        ("s3://fleet/sums", "fleet {} --format json"),
    ] {
        let [remote, local] = [url, "."].map(|it| run(&arguments.replace("{}", it)));
        assert!(
            remote == local && local.len() > 1000,
            "{arguments}: {remote}"
        );
    }
    run("diff . s3://fleet/old/all --threshold 0.001");
    assert!(run("top s3://fleet/sums --once --since +0s").contains("python"));
    assert_eq!(std::fs::read_dir(&temporary).unwrap().count(), 0);
}

fn a_filter_fetches_few_files(server: &Seaweed) {
    let (store, cache) = (scratch(), scratch());
    let options = WriterOptions {
        segment_age: Duration::from_secs(1),
        ..WriterOptions::default()
    };
    let mut job = Job::start(store.path(), options);
    for _ in 0..24 {
        job.step(3);
    }
    job.finish();
    let run = |arguments: &str| stdout(&mut server.gpufl(store.path(), arguments));
    run("push . --upload s3://fleet/long");
    let window = "--format folded --since +40s --until +54s";
    let cached = format!(
        "export s3://fleet/long {window} --cache {}",
        cache.path().display()
    );
    assert_eq!(run(&cached), run(&format!("export . {window}")));
    let copy = std::fs::read_dir(&cache)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let aggregates = |root: &Path| {
        Store::unchecked(&[root])
            .scan(Table::Aggregates)
            .parts()
            .unwrap()
    };
    let (all, fetched) = (aggregates(store.path()), aggregates(&copy));
    assert!(
        all.len() >= 12 && fetched.len() <= 4,
        "{} of {}",
        fetched.len(),
        all.len()
    );

    // A copy is used again, unless it has been cut short.
    let files = Vec::from_iter(fetched.iter().map(|part| copy.join(part.relative_path())));
    let modified = || files[0].metadata().unwrap().modified().unwrap();
    let before = modified();
    files[1..]
        .iter()
        .for_each(|file| std::fs::write(file, "junk").unwrap());
    assert_eq!(run(&cached), run(&format!("export . {window}")));
    assert_eq!(modified(), before);
}

fn a_ranking_fetches_a_collectors_rollups_and_not_what_they_sum(server: &Seaweed) {
    let (store, cache) = (scratch(), scratch());
    let mut job = Job::start(store.path(), WriterOptions::default());
    job.step(3).step(3);
    job.finish();
    let run = |arguments: &str| {
        let mut gpufl = server.gpufl(store.path(), arguments);
        stdout(gpufl.env("GPUFL_DUCKDB", tool("venv/bin/python").get_program()))
    };
    let expected = run("fleet . --format json");
    let collect = "collect --listen 127.0.0.1:0 --store .";
    let mut collector = Process::spawn(&mut gpufl(store.path(), collect));
    let count = |root: &Path, table| Store::unchecked(&[root]).scan(table).parts().unwrap().len();
    wait_until(|| count(store.path(), Table::Rollups) > 0);
    collector.address();
    collector.terminate();
    run("push . --upload s3://fleet/rolled");
    let cache = cache.path();
    let remote = "fleet s3://fleet/rolled --format json --cache";
    assert_eq!(run(&format!("{remote} {}", cache.display())), expected);
    let copy = std::fs::read_dir(cache).unwrap().next().unwrap().unwrap();
    let fetched = [Table::Rollups, Table::Aggregates].map(|table| count(&copy.path(), table));
    assert_eq!(fetched, [1, 0]);
}

fn errors_name_the_fix(server: &Seaweed) {
    let directory = scratch();
    let report = |arguments: &str| server.gpufl(directory.path(), &format!("report {arguments}"));
    let fails = |command: &mut Command, words: &str| {
        let stderr = expect(false, command);
        assert!(
            stderr.contains(words) && !stderr.contains(SECRET),
            "{words}: {stderr}"
        );
    };
    fails(
        &mut report("s3://fleet/typo"),
        "s3://fleet/typo holds no gpufl data",
    );
    fails(&mut report("s3://absent/gpufl"), "there is no such bucket");
    fails(
        &mut report("gs://fleet/gpufl"),
        "expected a URL such as s3://",
    );
    fails(
        &mut report("s3://fleet/gpufl --s3-option region"),
        "KEY=VALUE",
    );
    let down = format!(
        "s3://fleet/gpufl --s3-option endpoint=http://127.0.0.1:{}",
        free_port()
    );
    fails(&mut report(&down), "cannot reach the server");
    let mut other = report("s3://fleet/gpufl");
    fails(
        other.env("AWS_SECRET_ACCESS_KEY", "wrong"),
        "refuses the credentials",
    );
    other
        .env_remove("AWS_ACCESS_KEY_ID")
        .env_remove("AWS_SECRET_ACCESS_KEY");
    fails(&mut other, "found no credentials");
    fails(
        other.env("AWS_PROFILE", "work"),
        "a profile but no access key",
    );
}

/// SeaweedFS has no regions. AWS answers so for a bucket in another.
#[test]
fn a_redirect_names_the_region_setting() {
    use std::io::{BufRead, BufReader, Write};
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let server = std::thread::spawn(move || {
        let (stream, _) = listener.accept().unwrap();
        BufReader::new(&stream)
            .lines()
            .find(|line| line.as_ref().unwrap().is_empty());
        (&stream)
            .write_all(b"HTTP/1.1 301 Moved Permanently\r\ncontent-length: 0\r\n\r\n")
            .unwrap();
    });
    let mut report = gpufl(&source("."), "report s3://fleet/gpufl");
    report.env("AWS_ENDPOINT_URL", endpoint);
    report
        .env("AWS_ACCESS_KEY_ID", "ann")
        .env("AWS_SECRET_ACCESS_KEY", SECRET);
    assert!(expect(false, &mut report).contains("another region: set AWS_REGION"));
    server.join().unwrap();
}

#[test]
fn an_interrupted_reader_leaves_no_files() {
    use std::os::unix::process::{CommandExt, ExitStatusExt};

    use nix::sys::signal::{self, SigHandler, Signal, kill};
    for (ignored, signal) in [
        (Signal::SIGHUP, Signal::SIGINT),
        (Signal::SIGINT, Signal::SIGTERM),
    ] {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let (mut report, folder) = (gpufl(&source("."), "report s3://fleet/gpufl"), scratch());
        report.envs([
            ("AWS_ENDPOINT_URL", &*endpoint),
            ("AWS_ACCESS_KEY_ID", "ann"),
            ("AWS_SECRET_ACCESS_KEY", SECRET),
        ]);
        // SAFETY: it only sets what two signals do.
        unsafe {
            report.pre_exec(move || {
                signal::signal(ignored, SigHandler::SigIgn)?;
                signal::signal(signal, SigHandler::SigDfl)?;
                Ok(())
            })
        };
        let mut report = report.env("TMPDIR", folder.path()).spawn().unwrap();
        let _unanswered = listener.accept().unwrap();
        let files = || std::fs::read_dir(folder.path()).unwrap().count();
        assert_eq!(files(), 1);
        for signal in [ignored, signal] {
            kill(nix::unistd::Pid::from_raw(report.id() as i32), signal).unwrap();
        }
        assert_eq!(report.wait().unwrap().signal(), Some(signal as i32));
        assert_eq!(files(), 0);
    }
}
