//! The HTML report: what it holds, and how it works in a browser.

mod browser;
mod sources;
mod timeline;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::read::GzDecoder;
use serde_json::Value;

use crate::support::*;

/// The data that the script of a report draws.
fn data(store: &Store, options: &[&str]) -> Value {
    let page = store.run(&[&["report", "--format", "html"], options].concat());
    let (_, rest) = page.split_once(r#"type="text/plain">"#).unwrap();
    let zipped = STANDARD.decode(rest.split('<').next().unwrap()).unwrap();
    serde_json::from_reader(GzDecoder::new(&zipped[..])).unwrap()
}

/// Four ranks, of which rank 2 computes for 10 ms longer while the others wait for it.
fn straggling() -> Store {
    Store::of_host(|host| {
        for rank in 0..4 {
            let mut job = host.job(100 + rank, &[("rank", &rank.to_string())], rank);
            let own_ns = if rank == 2 { 10 * MS } else { 0 };
            for _ in 0..20 {
                job.range("step", |job| {
                    job.launch(10, "gemm", 20 * MS + own_ns);
                    job.launch(12, sample::ALL_REDUCE, 12 * MS - own_ns);
                    job.wait(13);
                });
            }
            job.exit();
        }
    })
}

/// A loop whose step number `slow` saves a checkpoint.
fn long_run(steps: u64, kernels: u32, slow: u64) -> Store {
    Store::of(|job| {
        for step in 0..steps {
            job.range("step", |job| {
                job.compute(9, if step == slow { 200 * MS } else { MS });
                (0..kernels).for_each(|at| job.launch(100 + at, "gemm", 100 * US + step % 7));
                job.wait(99);
            });
        }
    })
}
