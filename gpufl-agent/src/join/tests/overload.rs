//! Joining while the rings always hold more than a round takes.

use gpufl_abi::nccl::Communicator;
use gpufl_abi::ring::Loss;
use gpufl_store::CommunicatorColumns;
use gpufl_store::communicator_state::{OPEN, SILENT};

use super::*;

const LAG: u64 = 20 * SECOND;

fn heartbeat(time: u64) -> Item {
    let mut bytes = batch_header(time);
    batch::encode(&Communicator::default(), b"", |piece| bytes.extend(piece));
    let bytes = bytes.into();
    Item::Batch { time, bytes }
}

/// The states that are stored for a rank in half a minute of overload. It has spoken once before, and
/// `each_second` gives what comes from it then.
fn states(each_second: impl Fn(u64) -> Option<Item>) -> Vec<String> {
    let ((mut joiner, folder), key) = (joiner(ROOMY, 0), ProcessKey(1));
    let mut items = vec![started(1), (key, heartbeat(NOW))];
    for watermark in (0..30).map(|second| NOW + second * SECOND) {
        items.extend(each_second(watermark).map(|item| (key, item)));
        joiner.join(Step {
            now: watermark + LAG,
            watermark,
            items: std::mem::take(&mut items),
            ..Step::default()
        });
    }
    joiner.finish().unwrap();
    rows(&folder, Table::Communicators, |batch, row| {
        let columns = CommunicatorColumns::new(batch);
        assert!(columns.quiet_ns.get(row) < 30 * SECOND);
        columns.state.get(row).to_owned()
    })
}

#[test]
fn a_rank_whose_messages_come_late_is_stored_as_running() {
    assert_eq!(states(|time| Some(heartbeat(time))), [OPEN; 7]);
}

#[test]
fn a_rank_that_stops_is_found_under_overload_too() {
    let expected = [OPEN, OPEN, SILENT, SILENT, SILENT, SILENT, SILENT];
    assert_eq!(states(|_| None), expected);
}

#[test]
fn a_rank_is_not_taken_for_stopped_while_the_ring_has_no_room_for_it() {
    let (reason, count) = (Loss::ActivityRingFull.name(), 1);
    assert_eq!(states(|_| Some(Item::Lost { reason, count })), [OPEN; 7]);
}
