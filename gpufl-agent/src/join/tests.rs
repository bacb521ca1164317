//! Joining, replayed from made-up steps and read back from the store.

mod overload;
mod sessions;
mod tensors;

use gpufl_abi::batch::{self, Execution};
use gpufl_abi::call::{Call, Kind};
use gpufl_abi::ring::{Event, Header, Source};
use gpufl_stacks::{End, Frame};
use gpufl_store::{
    CommunicatorColumns, KernelColumns, LossColumns, ProcessId, RecordBatch, Recording, Store,
    Table, Timestamp, WriterOptions,
};
use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::step::{Identity, NativeStack};

const ROOMY: Limits = Limits {
    waiting: 64 << 20,
    stacks: 1 << 20,
};
const NOW: u64 = 100 * SECOND;

fn started(key: u64) -> (ProcessKey, Item) {
    // They all have one pid.
    let identity = Identity {
        id: ProcessId(key as i64),
        pid: 7,
        name: "job".into(),
        start: 0,
        labels: Default::default(),
    };
    (ProcessKey(key), Item::Started(Box::new(identity)))
}

/// A launch on thread `tid`, which tells the tests which launch a record was given.
fn launch(key: u64, kind: Kind, correlation: u32, tid: u32) -> (ProcessKey, Item) {
    let event = Event {
        header: Header {
            tid,
            time_ns: SECOND,
            ..Header::default()
        },
        call: Call {
            kind: kind as u8,
            correlation,
            api: 1,
            ..Call::default()
        },
        source: Source::Shim as u8,
        ..Event::default()
    };
    let frame = Frame {
        address: 1,
        module: None,
        offset: 1,
        is_return: false,
        stack: 0..8,
    };
    let native = Some(Arc::new(NativeStack {
        id: 1,
        frames: vec![frame],
        end: End::Root,
    }));
    (
        ProcessKey(key),
        Item::Event {
            event,
            native,
            kernel_name: None,
        },
    )
}

fn batch_header(sent: u64) -> Vec<u8> {
    let header = batch::Header {
        version: gpufl_abi::VERSION,
        clock_ns: sent,
        monotonic_ns: sent,
        ..Default::default()
    };
    bytemuck::bytes_of(&header).to_vec()
}

fn batch_of(correlation: u32, duration: u64) -> Vec<u8> {
    let execution = Execution {
        start_ns: 2 * SECOND,
        end_ns: 2 * SECOND + duration,
        correlation,
        ..Execution::default()
    };
    kernel_batch(execution, NOW)
}

fn kernel_batch(execution: Execution, sent: u64) -> Vec<u8> {
    let mut bytes = batch_header(sent);
    batch::encode(&batch::Device::default(), b"GPU", |piece| {
        bytes.extend(piece)
    });
    batch::encode(
        &batch::Name {
            index: 1,
            reserved: 0,
        },
        b"add",
        |piece| bytes.extend(piece),
    );
    batch::encode(
        &batch::Kernel {
            execution,
            name: 1,
            ..Default::default()
        },
        b"",
        |piece| bytes.extend(piece),
    );
    bytes
}

fn record(key: u64, correlation: u32, duration: u64) -> (ProcessKey, Item) {
    (
        ProcessKey(key),
        Item::Batch {
            time: NOW,
            bytes: batch_of(correlation, duration).into(),
        },
    )
}

struct Stored {
    /// Each kernel's process, duration and launching thread, sorted.
    kernels: Vec<(i64, Option<u64>, Option<u32>)>,
    losses: BTreeMap<String, u64>,
    folder: TempDir,
}

/// A joiner that leaves out what comes before `from`.
fn joiner(limits: Limits, from: u64) -> (Joiner, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let recording = Recording::new("host", "record", Timestamp(0));
    let writer = Writer::open(folder.path(), recording, WriterOptions::default()).unwrap();
    let joiner = Joiner::new(writer, limits, from, Default::default());
    (joiner, folder)
}

fn replay(limits: Limits, items: impl IntoIterator<Item = (ProcessKey, Item)>) -> Stored {
    let (mut joiner, folder) = joiner(limits, 0);
    for item in items {
        joiner.join(Step {
            now: NOW,
            watermark: NOW,
            items: vec![item],
            ..Step::default()
        });
        assert!(
            joiner
                .processes
                .values()
                .map(Process::waiting_bytes)
                .sum::<usize>()
                <= limits.waiting
        );
    }
    joiner.finish().unwrap();

    let mut kernels = rows(&folder, Table::Kernels, |batch, row| {
        let columns = KernelColumns::new(batch);
        let process = columns.process_id.get(row).0;
        (process, columns.duration_ns.get(row), columns.tid.get(row))
    });
    kernels.sort();
    let mut losses = BTreeMap::new();
    for (reason, count) in rows(&folder, Table::Losses, |batch, row| {
        let columns = LossColumns::new(batch);
        (columns.reason.get(row).to_owned(), columns.count.get(row))
    }) {
        *losses.entry(reason).or_default() += count;
    }
    Stored {
        kernels,
        losses,
        folder,
    }
}

fn rows<T>(folder: &TempDir, table: Table, row: impl Fn(&RecordBatch, usize) -> T) -> Vec<T> {
    let store = Store::open(&[folder.path()]).unwrap();
    let mut rows = Vec::new();
    for batch in store.scan(table).batches().unwrap().map(Result::unwrap) {
        rows.extend((0..batch.num_rows()).map(|index| row(&batch, index)));
    }
    rows
}

#[test]
fn an_id_that_comes_round_again_does_not_find_the_old_launch() {
    let laps = [5, 1 << 30, 2 << 30, 3 << 30].map(|id| launch(1, Kind::Launch, id, 1));
    let again = [
        launch(1, Kind::Launch, 4, 1),
        record(1, 5, 9),
        launch(1, Kind::Launch, 5, 2),
    ];
    let stored = replay(ROOMY, [started(1)].into_iter().chain(laps).chain(again));
    assert_eq!(stored.kernels, [(1, Some(9), Some(2))]);
    assert_eq!(stored.losses, [("launch_without_record".into(), 5)].into());
}

#[test]
fn a_heartbeat_that_was_overtaken_does_not_reopen_a_closed_communicator() {
    let messages = [0, 1, 0].map(|is_closed| {
        let mut bytes = batch_header(NOW);
        let communicator = gpufl_abi::nccl::Communicator {
            id: 5,
            is_closed,
            ..Default::default()
        };
        batch::encode(&communicator, b"", |piece| bytes.extend(piece));
        let bytes = bytes.into();
        (ProcessKey(1), Item::Batch { time: NOW, bytes })
    });
    let stored = replay(ROOMY, [started(1)].into_iter().chain(messages));
    let states = rows(&stored.folder, Table::Communicators, |batch, row| {
        CommunicatorColumns::new(batch).state.get(row).to_owned()
    });
    assert_eq!(states.last().unwrap(), "closed", "{states:?}");
}

#[test]
fn a_flood_costs_only_its_sender() {
    let flood = (10..5000).map(|id| launch(2, Kind::Launch, id, 2));
    let items = [started(1), started(2), launch(1, Kind::Launch, 1, 1)]
        .into_iter()
        .chain(flood)
        .chain([record(1, 1, 9)]);
    let stored = replay(
        Limits {
            waiting: 50_000,
            ..ROOMY
        },
        items,
    );
    assert_eq!(stored.kernels, [(1, Some(9), Some(1))]);
    assert!(stored.losses["pending_limit"] > 4000);
    assert_eq!(
        stored.losses["pending_limit"] + stored.losses["launch_without_record"],
        4990
    );
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    /// Each launch is a graph's or not, is seen or not, and has some records. Two processes use the
    /// same pid and the same ids, which wrap.
    #[test]
    fn every_record_is_stored_once_with_its_own_launch_in_any_order(
        launches in prop::collection::vec((1..3u64, any::<bool>(), prop::bool::weighted(0.9), 0..4u64), 1..40),
        order in prop::collection::vec(any::<u16>(), 200),
    ) {
        let (mut items, mut kernels, mut losses) = (Vec::new(), Vec::new(), BTreeMap::<String, u64>::new());
        let mut ids = [u32::MAX - 8; 3];
        for (tid, &(key, is_graph, seen, records)) in (1u32..).zip(&launches) {
            ids[key as usize] = ids[key as usize].wrapping_add(1);
            let (id, records) = (ids[key as usize], if is_graph { records } else { records.min(1) });
            items.extend(seen.then(|| launch(key, if is_graph { Kind::GraphLaunch } else { Kind::Launch }, id, tid)));
            items.extend((0..records).map(|_| record(key, id, tid.into())));
            kernels.extend((0..records).map(|_| (key as i64, Some(tid.into()), seen.then_some(tid))));
            *losses.entry("launch_without_record".into()).or_default() += u64::from(seen && records == 0);
            *losses.entry("record_without_launch".into()).or_default() += if seen { 0 } else { records };
        }
        let mut shuffled: Vec<_> = order.into_iter().zip(items).collect();
        shuffled.sort_by_key(|(position, _)| *position);
        let stored = replay(ROOMY, [started(1), started(2)].into_iter().chain(shuffled.into_iter().map(|(_, item)| item)));
        kernels.sort();
        losses.retain(|_, count| *count > 0);
        prop_assert_eq!((stored.kernels, stored.losses), (kernels, losses));
    }

    #[test]
    fn damaged_batches_leave_another_process_alone(damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..200)) {
        let damaged = damage.chunks(3).map(|changes| {
            let mut bytes = batch_of(1, 1);
            changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            (ProcessKey(2), Item::Batch { time: NOW, bytes: bytes.into() })
        });
        let items = [started(1), started(2), launch(1, Kind::Launch, 1, 1)].into_iter().chain(damaged).chain([record(1, 1, 9)]);
        let mut kernels = replay(ROOMY, items).kernels;
        kernels.retain(|(process, ..)| *process == 1);
        prop_assert_eq!(kernels, [(1, Some(9), Some(1))]);
    }
}
