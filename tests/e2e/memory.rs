//! Copies, memsets, waits and allocations, each with its stack.

use crate::support::{Session, program, totals};

const KIB: u64 = 1024;

#[test]
fn copies_have_exact_bytes_kinds_and_stacks() {
    let recording = Session::new().record(&[&program("memory.c"), "copies"]);
    assert_eq!(recording.run.stdout, "7\ndone\n");
    let copies = [
        ("upload;cuMemcpyHtoD;[copy host_to_device]", 16 * KIB),
        ("upload;cuMemcpyHtoDAsync;[copy host_to_device]", 32 * KIB),
        ("shuffle;cuMemcpyDtoDAsync;[copy device_to_device]", 4 * KIB),
        ("to_peer;cuMemcpyPeerAsync;[copy peer]", 2 * KIB),
        ("download;cuMemcpyDtoH;[copy device_to_host]", KIB),
    ];
    let copies = copies.map(|(stack, bytes)| (format!("main;copies;{stack}"), bytes));
    assert_eq!(recording.profile("transfer-bytes"), totals(copies.clone()));

    let memset = ("main;copies;shuffle;cuMemsetD32;[memset]".into(), 8 * KIB);
    let all = copies.into_iter().chain([memset]);
    let times = all.map(|(stack, bytes)| (stack, 1000 + bytes / 16));
    assert_eq!(recording.profile("gpu-time"), totals(times));

    assert_eq!(
        recording.sql(
            "SELECT direction, source, destination, device_uuid[-1], peer_device_uuid[-1]
             FROM transfers WHERE direction != 'memset' ORDER BY bytes"
        ),
        [
            "device_to_host|device|pageable|0|null",
            "peer|device|device|0|1",
            "device_to_device|device|device|0|null",
            "host_to_device|pageable|device|0|null",
            "host_to_device|pinned|device|0|null",
        ]
    );
    recording.assert_nothing_lost();
}

#[test]
fn each_wait_has_its_stack_and_lasts_until_its_kernel_ends() {
    let recording = Session::new().record(&[&program("memory.c"), "waits"]);
    let waited = recording.profile("sync-wait");
    let sites = [
        "download;cuMemcpyDtoH",
        "on_device;cuCtxSynchronize",
        "on_event;cuEventSynchronize",
        "on_stream;cuStreamSynchronize",
    ];
    assert_eq!(
        Vec::from_iter(waited.keys().cloned()),
        sites.map(|site| format!("main;waits;{site}"))
    );
    assert_eq!(
        recording.sql("SELECT sum(duration_ns) FROM syncs"),
        [waited.values().sum::<u64>().to_string()]
    );
    // The two clocks are related by readings that may be a little apart.
    assert_eq!(
        recording.sql(
            "SELECT count(*) FROM syncs s JOIN kernels k ON k.name = s.api
             WHERE s.start >= k.launched AND s.tid = k.tid AND
                 epoch_ns(s.start) + s.duration_ns + 1e6 >= epoch_ns(k.start) + k.duration_ns"
        ),
        ["4"]
    );
}

#[test]
fn allocations_and_frees_have_sizes_and_stacks() {
    let recording = Session::new().record(&[&program("memory.c"), "allocations"]);
    let sites = [
        ("weights;cuMemAlloc", 3 * 1024 * KIB),
        ("scratch;cuMemAllocAsync", 4 * KIB),
        ("scratch;cuMemAllocManaged", 8 * KIB),
        ("staging;cuMemHostAlloc", 2 * KIB),
    ];
    assert_eq!(
        recording.profile("alloc-bytes"),
        totals(sites.map(|(site, bytes)| (format!("main;allocations;{site}"), bytes)))
    );
    assert_eq!(
        recording.sql(
            "SELECT api, freed, memory, bytes, frames[-2].function
             FROM allocations JOIN stacks USING (stack_id) ORDER BY start OFFSET 2"
        ),
        [
            "cuMemAlloc|false|device|1048576|weights",
            "cuMemFree|true|device|1048576|weights",
            "cuMemAllocAsync|false|device|4096|scratch",
            "cuMemFreeAsync|true|device|4096|scratch",
            "cuMemAllocManaged|false|managed|8192|scratch",
            "cuMemHostAlloc|false|pinned|2048|staging",
            "cuMemFreeHost|true|pinned|2048|staging",
        ]
    );
}

#[test]
fn allocation_tracking_can_be_switched_off() {
    let job = [&program("memory.c"), "allocations"];
    let recording = Session::new().record_with(&["--no-allocations"], &job);
    assert!(!recording.has_table("allocations"));
    assert_eq!(recording.kernel_counts(), totals([("use", 1)]));
}
