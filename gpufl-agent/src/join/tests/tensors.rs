//! Shapes and memory when events come late, are lost, or are too many.

use gpufl_abi::call::flags::NO_STACK;
use gpufl_abi::torch::{AllocatorCall, Operands};
use gpufl_store::{
    Attribution, FrameKind, MemoryHolderColumns, MemorySnapshotColumns, OperatorKernelColumns,
    Stack,
};

use super::*;
use crate::join::launches::Site;
use crate::join::operation::{Operation, Work};
use crate::join::shapes::Shapes;
use crate::operators::OPERATORS;

const MIB: u64 = 1 << 20;

/// What reaches [`Shapes`]. The first field is a time.
enum Arrival {
    /// `mm` of a matrix with this many rows and one column, after this many losses.
    Call(u64, u32, u32),
    Kernel(u64),
    Loss,
    State(u64, &'static str),
}
use Arrival::{Call as Mm, Kernel, Loss, State};

/// The rows of the product that each kernel is given.
fn joined(arrivals: &[Arrival]) -> Vec<Option<u64>> {
    let ((mut joiner, folder), mut shapes) = (joiner(ROOMY, 0), Shapes::default());
    let frame = gpufl_store::Frame::new(FrameKind::Native, "at::_ops::mm::call");
    let stack = Stack::new([frame]);
    for arrival in arrivals {
        match *arrival {
            Mm(time, rows, refused) => {
                let mut operands = Operands {
                    refused,
                    operator: OPERATORS.iter().position(|it| it.overload == "mm").unwrap() as u32,
                    ..Operands::default()
                };
                for (tensor, rows) in operands.tensors.iter_mut().zip([rows, 1]) {
                    (tensor.sizes, tensor.rank, tensor.dtype) = ([rows, 1, 0, 0, 0], 2, 6);
                }
                shapes.enter(1, time, &operands);
            }
            Kernel(time) => {
                let site = Site {
                    time,
                    tid: 1,
                    stack: stack.clone(),
                    attribution: Attribution::Exact,
                    ranges: None,
                    weight: 1,
                    window: 0,
                    autograd_node: 0,
                };
                let name = joiner.shared.catalog.kernel_name(b"gemm");
                let operation = Operation {
                    work: Work::Kernel(Default::default(), name),
                    device: Default::default(),
                    clock_offset: 0,
                };
                shapes.add(&operation, (time, 1), &site, &stack, None);
            }
            Loss => shapes.has_losses = true,
            State(time, state) => shapes.note_state(state, time),
        }
    }
    let process = gpufl_store::Process {
        id: ProcessId(1),
        pid: 7,
        name: "job".into(),
        start: Timestamp(0),
        labels: Default::default(),
    };
    shapes.flush(u64::MAX, &process, &mut joiner.shared);
    joiner.finish().unwrap();
    rows(&folder, Table::OperatorKernels, |batch, row| {
        let flops = OperatorKernelColumns::new(batch).flops.get(row);
        flops.map(|flops| flops / 2)
    })
}

#[test]
fn a_kernel_that_overtakes_its_operands_still_gets_them() {
    let arrivals = [Mm(10, 3, 0), Kernel(11), Kernel(21), Mm(20, 4, 0)];
    assert_eq!(joined(&arrivals), [Some(3), Some(4)]);
}

#[test]
fn a_kernel_whose_operands_may_be_lost_does_not_get_those_before() {
    let between = [
        Mm(10, 3, 0),
        Kernel(21),
        Mm(30, 5, 1),
        Kernel(31),
        Mm(40, 6, 1),
        Loss,
    ];
    assert_eq!(joined(&between), [None, Some(5)]);
    assert_eq!(joined(&[Mm(10, 3, 0), Kernel(21), Loss]), [None]);
    let (paused, resumed) = (State(12, "paused"), State(20, "traced"));
    let arrivals = [Mm(10, 3, 0), Kernel(11), paused, resumed, Kernel(21)];
    assert_eq!(joined(&arrivals), [Some(3), None]);
}

/// The allocator gives out `bytes` at `address`, or takes them back, and then has `allocated`.
fn block(time: u64, address: u64, bytes: i64, allocated: u64) -> (ProcessKey, Item) {
    let mut keyed = launch(1, Kind::Block, 0, 1);
    if let Item::Event { event, .. } = &mut keyed.1 {
        event.call = bytemuck::cast(AllocatorCall {
            address,
            bytes,
            allocated,
            ..AllocatorCall::default()
        });
        (event.source, event.header.time_ns) = (Source::Symbol as u8, time);
        event.call.kind = Kind::Block as u8;
        event.call.flags = if bytes < 0 { NO_STACK } else { 0 };
    }
    keyed
}

/// Each peak's size, and whether it was interrupted.
fn peaks(folder: &TempDir) -> Vec<(u64, bool)> {
    rows(folder, Table::MemorySnapshots, |batch, row| {
        let columns = MemorySnapshotColumns::new(batch);
        (
            columns.allocated_bytes.get(row),
            columns.interrupted.get(row),
        )
    })
}

#[test]
fn what_is_held_when_a_delay_ends_is_a_peak_and_earlier_peaks_are_not() {
    let (mut joiner, folder) = joiner(ROOMY, 50 * SECOND);
    let size = MIB as i64;
    joiner.join(Step {
        now: NOW,
        watermark: NOW,
        items: vec![
            started(1),
            block(SECOND, 1, 2 * size, 2 * MIB),
            block(2 * SECOND, 2, 9 * size, 11 * MIB),
            block(3 * SECOND, 2, -9 * size, 2 * MIB),
        ],
        ..Step::default()
    });
    joiner.finish().unwrap();
    assert_eq!(peaks(&folder), [(2 * MIB, false)]);
    let holders = rows(&folder, Table::MemoryHolders, |batch, row| {
        MemoryHolderColumns::new(batch).bytes.get(row)
    });
    assert_eq!(holders, [2 * MIB]);
}

#[test]
fn a_flood_of_blocks_stays_within_the_limit_and_keeps_its_total() {
    const COUNT: u64 = 5000;
    let limits = Limits {
        waiting: 64 << 10,
        ..ROOMY
    };
    let blocks = (1..=COUNT).map(|n| block(NOW + n, n, MIB as i64, n * MIB));
    let stored = replay(limits, [started(1)].into_iter().chain(blocks));
    assert_eq!(peaks(&stored.folder).last(), Some(&(COUNT * MIB, true)));
    assert!(stored.losses["pending_limit"] > COUNT / 2);
}
