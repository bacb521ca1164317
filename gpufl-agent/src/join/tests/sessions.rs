//! What holds from one session of CUPTI to the next, and what must not.

use std::ops::Range;

use gpufl_abi::batch::{Governed, State, TracingMode};
use gpufl_abi::control::Tracing;
use gpufl_store::{AggregateColumns, AllocationColumns};

use super::*;
use crate::clock::MILLISECOND;
use crate::join::stacks::CAPTURE_NOT_SEEN;

type Keyed = (ProcessKey, Item);
type StateAt = fn(u64) -> Keyed;

const EXACT: u32 = 0;
const WEIGHT: u16 = 8;

fn call(ms: u32, kind: Kind, correlation: u32, weight: u16, args: [u64; 3]) -> Keyed {
    let mut keyed = launch(1, kind, correlation, ms);
    if let Item::Event { event, .. } = &mut keyed.1 {
        event.header.time_ns = u64::from(ms) * MILLISECOND;
        (event.call.weight, event.call.args) = (weight, args);
    }
    keyed
}

fn graph_launch(ms: u32, correlation: u32, window: u32) -> Keyed {
    let weight = if window == EXACT { 0 } else { WEIGHT };
    call(
        ms,
        Kind::GraphLaunch,
        correlation,
        weight,
        [window.into(), 0, 0],
    )
}

fn sent_at(time: u64, bytes: Vec<u8>) -> Keyed {
    let bytes = bytes.into();
    (ProcessKey(1), Item::Batch { time, bytes })
}

/// A kernel that began at `ms` and is sent at once.
fn node_record(ms: u64, correlation: u32, graph_node: u64) -> Keyed {
    let execution = Execution {
        start_ns: ms * MILLISECOND,
        end_ns: ms * MILLISECOND + ms,
        correlation,
        graph_node,
        ..Execution::default()
    };
    sent_at(execution.end_ns, kernel_batch(execution, execution.end_ns))
}

fn state(ms: u64, tracing: Tracing, mode: TracingMode) -> Keyed {
    let state = State {
        since_ns: ms * MILLISECOND,
        tracing: tracing as u32,
        governed: Governed {
            mode: mode as u8,
            ..Governed::default()
        },
        ..State::default()
    };
    let mut bytes = batch_header(state.since_ns);
    batch::encode(&state, b"", |piece| bytes.extend(piece));
    sent_at(state.since_ns, bytes)
}

fn exact(ms: u64) -> Keyed {
    state(ms, Tracing::Traced, TracingMode::Exact)
}

fn in_windows(ms: u64) -> Keyed {
    state(ms, Tracing::Traced, TracingMode::Windows)
}

fn paused(ms: u64) -> Keyed {
    state(ms, Tracing::Paused, TracingMode::Exact)
}

fn run(limits: Limits, items: impl IntoIterator<Item = Keyed>) -> Stored {
    replay(limits, [started(1)].into_iter().chain(items))
}

#[test]
fn a_free_has_a_size_only_if_no_call_can_have_gone_unseen_since_its_allocation() {
    let alloc = |ms, weight| call(ms, Kind::Alloc, 1, weight, [0x1000, 512, 0]);
    let free = |ms, weight| call(ms, Kind::Free, 1, weight, [0x1000, 0, 0]);
    let cases: [(u16, StateAt, u32, u16, _); 7] = [
        (0, exact, 9000, 0, Some(512)),
        (WEIGHT, in_windows, 1050, WEIGHT, Some(512)),
        (WEIGHT, in_windows, 1100, WEIGHT, None),
        (0, paused, 1050, 0, None),
        (0, in_windows, 9000, 0, None),
        (0, exact, 1050, WEIGHT, None),
        (WEIGHT, exact, 1050, 0, None),
    ];
    for (case, (first, between, ms, second, freed)) in cases.into_iter().enumerate() {
        let stored = run(ROOMY, [alloc(1000, first), between(1010), free(ms, second)]);
        let calls = rows(&stored.folder, Table::Allocations, |batch, row| {
            let columns = AllocationColumns::new(batch);
            (columns.bytes.get(row), columns.weight.get(row))
        });
        let [first, second] = [first, second].map(|weight| f64::from(weight.max(1)));
        assert_eq!(calls, [(Some(512), first), (freed, second)], "case {case}");
    }
}

fn node_created(ms: u32, node: u64) -> Keyed {
    call(ms, Kind::NodeCreated, 0, 0, [node, 0, 0])
}

/// For each kernel, whether it stands under the stack that made its node.
fn has_capture(stored: &Stored) -> Vec<bool> {
    let stacks = Store::open(&[stored.folder.path()])
        .unwrap()
        .stacks()
        .unwrap();
    rows(&stored.folder, Table::Kernels, |batch, row| {
        let stack = &stacks[&KernelColumns::new(batch).stack_id.get(row)];
        !stack
            .frames()
            .iter()
            .any(|frame| *frame.function == *CAPTURE_NOT_SEEN)
    })
}

#[test]
fn a_node_keeps_its_capture_through_windows_and_pauses() {
    let items = [
        node_created(500, 1),
        in_windows(600),
        graph_launch(1000, 5, 1),
        call(1001, Kind::NodeCloned, 0, 0, [2, 1, 0]),
        paused(1500),
        exact(1900),
        graph_launch(2000, 6, EXACT),
        node_record(2001, 6, 2),
        node_record(2002, 6, 3),
    ];
    assert_eq!(has_capture(&run(ROOMY, items)), [true, false]);
}

#[test]
fn a_graph_loses_its_captures_in_a_gap_unless_updates_are_watched() {
    for is_watched in [false, true] {
        let watched = is_watched.then_some((ProcessKey(1), Item::GraphsWatched));
        let items = [
            node_created(500, 1),
            call(501, Kind::NodeCloned, 0, 0, [2, 1, 0x1000]),
            graph_launch(1000, 5, EXACT),
            paused(1500),
            node_record(1001, 5, 2),
            exact(1900),
            graph_launch(2000, 6, EXACT),
            node_record(2001, 6, 2),
        ];
        let stored = run(ROOMY, watched.into_iter().chain(items));
        assert_eq!(has_capture(&stored), [true, is_watched]);
    }
}

#[test]
fn nodes_whose_end_goes_unseen_give_way_to_one_that_still_runs() {
    let windows = (1..=20).flat_map(|window| {
        let ms = window * 1000;
        let leaked = (0..100).map(move |node| node_created(ms, (ms + node).into()));
        let replay = [
            graph_launch(ms + 1, window, window),
            node_record(u64::from(ms) + 2, window, 1),
        ];
        leaked.chain(replay)
    });
    let limits = Limits {
        waiting: 100_000,
        ..ROOMY
    };
    let items = [node_created(500, 1)].into_iter().chain(windows);
    let stored = run(limits, items.chain([node_record(20_003, 20, 1000)]));
    assert_eq!(
        has_capture(&stored),
        [[true; 20].as_slice(), &[false]].concat()
    );
}

/// A window of 100 ms at `second`, whose `launches` are planned to stand for the 30 s around it.
fn window(second: u64, launches: u32) -> Vec<Keyed> {
    let (start_ns, ms) = (second * SECOND, second as u32 * 1000);
    let window = batch::Window {
        start_ns,
        end_ns: start_ns + 100 * MILLISECOND,
        stands_from_ns: start_ns - 15 * SECOND,
        stands_until_ns: start_ns + 15 * SECOND,
    };
    let mut bytes = batch_header(start_ns);
    batch::encode(&window, b"", |piece| bytes.extend(piece));
    let kernel = |ms| {
        [
            call(ms, Kind::Launch, ms, 300, [1, 0, 0]),
            node_record(ms.into(), ms, 0),
        ]
    };
    let kernels = (ms..ms + launches).flat_map(kernel);
    [sent_at(start_ns, bytes)]
        .into_iter()
        .chain(kernels)
        .collect()
}

/// What the shim says of its state, once a second.
fn heard(seconds: Range<u64>) -> Vec<Keyed> {
    Vec::from_iter(seconds.map(|second| in_windows(second * 1000)))
}

fn launches_by_interval(items: impl IntoIterator<Item = Vec<Keyed>>) -> [u64; 8] {
    let stored = run(ROOMY, items.into_iter().flatten());
    let mut counts = [0; 8];
    for (start, count) in rows(&stored.folder, Table::Aggregates, |batch, row| {
        let c = AggregateColumns::new(batch);
        let is_launch = c.profile_type.get(row) == "launches";
        (
            c.start.get(row).0 as u64,
            c.count.get(row) * u64::from(is_launch),
        )
    }) {
        counts[(start / (10 * SECOND)) as usize] += count;
    }
    counts
}

#[test]
fn windows_stand_for_the_time_around_them_up_to_the_end_of_their_stretch() {
    let ending = |last_state, seconds, launches| {
        let (first, second) = (window(15, 1), window(45, launches));
        launches_by_interval([
            heard(0..15),
            first,
            heard(16..45),
            second,
            heard(46..seconds),
            vec![last_state],
        ])
    };
    assert_eq!(
        ending(paused(55_000), 55, 2),
        [100, 100, 100, 200, 200, 100, 0, 0]
    );
    assert_eq!(
        ending(paused(70_000), 70, 2),
        [100, 100, 100, 200, 200, 200, 200, 0]
    );
    // The shim falls silent, as in a job that hangs in a wait for the GPU.
    assert_eq!(
        ending(in_windows(55_000), 55, 2),
        [100, 100, 100, 200, 200, 100, 0, 0]
    );
    assert_eq!(
        ending(paused(79_000), 56, 2),
        [100, 100, 100, 200, 200, 100, 0, 0]
    );
    // Half of the last window went by, or too little of it to tell.
    assert_eq!(
        ending(paused(45_050), 45, 1),
        [100, 100, 100, 200, 101, 0, 0, 0]
    );
    assert_eq!(
        ending(paused(45_010), 45, 9),
        [100, 100, 100, 100, 50, 0, 0, 0]
    );
}

#[test]
fn no_window_stands_for_the_time_in_which_a_job_was_stopped() {
    let (before, after) = (window(15, 1), window(65, 2));
    let items = [
        heard(0..15),
        before,
        heard(16..21),
        heard(60..65),
        after,
        heard(66..80),
        vec![paused(80_000)],
    ];
    assert_eq!(
        launches_by_interval(items),
        [100, 100, 0, 0, 0, 0, 200, 200]
    );
}

#[test]
fn the_next_window_stands_for_the_time_from_when_a_job_goes_on() {
    let items = [
        heard(0..15),
        window(15, 1),
        heard(16..21),
        heard(40..75),
        window(75, 2),
        heard(76..80),
        vec![paused(80_000)],
    ];
    assert_eq!(
        launches_by_interval(items),
        [100, 100, 0, 0, 200, 200, 200, 200]
    );
}
