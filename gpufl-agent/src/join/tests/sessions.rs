//! What holds from one session of CUPTI to the next, and what must not.

use gpufl_abi::batch::{Governed, State, Thinning};
use gpufl_abi::control::Tracing;
use gpufl_store::{AllocationColumns, RecordBatch};

use super::*;
use crate::clock::MILLISECOND;
use crate::join::stacks::CAPTURE_NOT_SEEN;

type Keyed = (ProcessKey, Item);
type StateAt = fn(u64) -> Keyed;

const EXACT: u32 = 0;
const WEIGHT: u16 = 8;

/// A call at `ms`. Its thread's id is `ms` too, which tells the tests which launch a record was given.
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

/// A kernel that began at `ms` and is sent at once. Its duration is `ms` too, in nanoseconds.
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

fn kernel(ms: u64, correlation: u32) -> Keyed {
    node_record(ms, correlation, 0)
}

fn state(ms: u64, tracing: Tracing, thinning: Thinning) -> Keyed {
    let state = State {
        since_ns: ms * MILLISECOND,
        tracing: tracing as u32,
        governed: Governed {
            thinning: thinning as u8,
            ..Governed::default()
        },
        ..State::default()
    };
    let mut bytes = batch_header(state.since_ns);
    batch::encode(&state, b"", |piece| bytes.extend(piece));
    sent_at(state.since_ns, bytes)
}

fn exact(ms: u64) -> Keyed {
    state(ms, Tracing::Traced, Thinning::None)
}

fn in_windows(ms: u64) -> Keyed {
    state(ms, Tracing::Traced, Thinning::Windows)
}

fn paused(ms: u64) -> Keyed {
    state(ms, Tracing::Paused, Thinning::None)
}

fn run(limits: Limits, items: impl IntoIterator<Item = Keyed>) -> Stored {
    replay(limits, [started(1)].into_iter().chain(items))
}

fn rows<T>(stored: &Stored, table: Table, row: impl Fn(&RecordBatch, usize) -> T) -> Vec<T> {
    let store = Store::open(&[stored.folder.path()]).unwrap();
    let mut rows = Vec::new();
    for batch in store.scan(table).batches().unwrap().map(Result::unwrap) {
        rows.extend((0..batch.num_rows()).map(|index| row(&batch, index)));
    }
    rows
}

/// The time of each kernel, and that of the launch that it was given.
fn joins(items: impl IntoIterator<Item = Keyed>) -> Vec<(u64, Option<u32>)> {
    let kernels = run(ROOMY, items).kernels.into_iter();
    kernels.map(|(_, ms, tid)| (ms.unwrap(), tid)).collect()
}

#[test]
fn two_windows_with_the_same_ids_are_told_apart_in_any_order() {
    // Each arrangement of the two calls and the two records.
    for order in (0..256).map(|bits: usize| [0, 2, 4, 6].map(|shift| bits >> shift & 3)) {
        if (0..4).all(|item| order.contains(&item)) {
            let items = order.map(|item| match item {
                0 => graph_launch(1000, 5, 1),
                1 => kernel(1001, 5),
                2 => graph_launch(2000, 5, 2),
                _ => kernel(2001, 5),
            });
            assert_eq!(
                joins(items),
                [(1001, Some(1000)), (2001, Some(2000))],
                "{order:?}"
            );
        }
    }
}

#[test]
fn ids_may_start_again_after_any_kind_of_break() {
    let breaks: [(u32, StateAt, u32); 5] = [
        (EXACT, paused, EXACT),
        (EXACT, in_windows, 1),
        (EXACT, in_windows, EXACT),
        (1, exact, EXACT),
        (1, paused, 1),
    ];
    for (case, (before, between, after)) in breaks.into_iter().enumerate() {
        for record_comes_first in [false, true] {
            let mut later = [graph_launch(2000, 5, after), kernel(2001, 5)];
            later.rotate_left(record_comes_first.into());
            let earlier = [
                graph_launch(1000, 5, before),
                kernel(1001, 5),
                between(1500),
            ];
            let joined = joins(earlier.into_iter().chain(later));
            assert_eq!(
                joined,
                [(1001, Some(1000)), (2001, Some(2000))],
                "case {case}"
            );
        }
    }
}

#[test]
fn a_launch_or_record_that_was_left_over_finds_nothing_in_the_next_window() {
    let first = [graph_launch(1000, 5, 1), kernel(1001, 6)];
    let second = [graph_launch(2000, 6, 2), kernel(2001, 5)];
    let stored = run(ROOMY, first.into_iter().chain(second));
    assert_eq!(
        stored.kernels,
        [(1, Some(1001), None), (1, Some(2001), None)]
    );
    assert_eq!(stored.losses["launch_without_record"], 2);
}

#[test]
fn work_that_is_queued_for_long_keeps_its_launch() {
    let items = [
        graph_launch(1000, 5, EXACT),
        in_windows(1100),
        kernel(1300, 5),
        graph_launch(1400, 6, EXACT),
        kernel(1500, 5),
        kernel(1600, 6),
        graph_launch(3000, 5, 1),
        kernel(4000, 5),
    ];
    let expected = [(1300, 1000), (1500, 1000), (1600, 1400), (4000, 3000)];
    assert_eq!(
        joins(items),
        expected.map(|(ms, launch)| (ms, Some(launch)))
    );
}

#[test]
fn a_window_that_turns_exact_keeps_its_launches() {
    let calls = [graph_launch(1000, 5, 1), graph_launch(4000, 90, EXACT)];
    let joined = joins(calls.into_iter().chain([kernel(4001, 5), kernel(4002, 90)]));
    assert_eq!(joined, [(4001, Some(1000)), (4002, Some(4000))]);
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
        let calls = rows(&stored, Table::Allocations, |batch, row| {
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
    rows(stored, Table::Kernels, |batch, row| {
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
        graph_launch(2000, 5, EXACT),
        node_record(2001, 5, 2),
        node_record(2002, 5, 3),
    ];
    assert_eq!(has_capture(&run(ROOMY, items)), [true, false]);
}

#[test]
fn nodes_whose_end_goes_unseen_give_way_to_one_that_still_runs() {
    let windows = (1..=20).flat_map(|window| {
        let ms = window * 1000;
        let leaked = (0..100).map(move |node| node_created(ms, (ms + node).into()));
        let replay = [
            graph_launch(ms + 1, 5, window),
            node_record(u64::from(ms) + 2, 5, 1),
        ];
        leaked.chain(replay)
    });
    let limits = Limits {
        waiting: 100_000,
        ..ROOMY
    };
    let items = [node_created(500, 1)].into_iter().chain(windows);
    let stored = run(limits, items.chain([node_record(20_003, 5, 1000)]));
    assert_eq!(
        has_capture(&stored),
        [[true; 20].as_slice(), &[false]].concat()
    );
}
