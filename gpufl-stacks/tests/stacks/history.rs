//! Which mapping holds an address at a time.

use std::path::Path;

use gpufl_stacks::{AddressSpace, FileCache, MAX_MAPPINGS, MapRecord, parse_maps};
use proptest::prelude::*;

use crate::fuzz::config;

/// A mapping of the file called `inode`, or anonymous memory for zero.
fn record(start: u64, end: u64, inode: u64) -> MapRecord {
    MapRecord {
        start,
        end,
        offset: start,
        inode,
        path: format!("/missing/{inode}").into(),
        ..MapRecord::default()
    }
}

fn space() -> AddressSpace {
    AddressSpace::new(0, &FileCache::new())
}

fn inode_at(space: &AddressSpace, time: u64, address: u64) -> Option<u64> {
    let module = space.find(time, address)?.module.as_ref();
    Some(module.map_or(0, |module| module.name().parse().unwrap()))
}

#[test]
fn only_different_code_counts_as_a_replacement() {
    let mut space = space();
    assert!(!space.map(1, record(100, 200, 1)));
    assert!(!space.map(2, record(200, 300, 2)));
    assert!(!space.map(3, record(120, 150, 1)));
    assert!(space.map(4, record(120, 150, 0)));
    assert!(space.map(5, record(200, 300, 3)));
    assert!(!space.map(6, record(200, 300, 3)));
    space.exec(7);
    assert!(!space.map(8, record(100, 300, 4)));
}

#[test]
fn a_fork_shares_the_past_and_not_the_future() {
    let mut parent = space();
    parent.map(1, record(100, 200, 1));
    let mut child = parent.fork(1);
    child.exec(5);
    parent.map(6, record(100, 200, 2));
    assert_eq!(
        [4, 7].map(|time| inode_at(&child, time, 100)),
        [Some(1), None]
    );
    assert_eq!(
        [4, 7].map(|time| inode_at(&parent, time, 100)),
        [Some(1), Some(2)]
    );
}

#[test]
fn a_flood_is_bounded_spares_the_program_and_revives_nothing() {
    for inode in [0, 7] {
        let mut space = space();
        space.map(1, record(0, 10, 1));
        space.map(2, record(10, 100, 2));
        for index in 1..2 * MAX_MAPPINGS as u64 {
            space.map(2 + index, record(index * 20, index * 20 + 10, inode));
        }
        assert!(space.mappings(u64::MAX).count() <= MAX_MAPPINGS);
        assert_eq!(inode_at(&space, u64::MAX, 0), Some(1));
        assert_ne!(inode_at(&space, u64::MAX, 20), Some(2));
    }
}

#[test]
fn proc_maps_lines_are_parsed() {
    let text = b"1000-2000 r--p 00000000 fe:01 7    /data\n\
        2000-3000 r-xp 00001000 103:0a 42       /opt/my lib\xff.so (deleted)\n\
        nonsense\n\
        4000-5000 rwxp 00000000 00:00 0 \n";
    let records = Vec::from_iter(parse_maps(text));
    assert_eq!(records.len(), 2);
    let MapRecord {
        start,
        end,
        offset,
        device,
        inode,
        ..
    } = records[0];
    assert_eq!(
        (start, end, offset, device, inode),
        (0x2000, 0x3000, 0x1000, (0x103, 10), 42)
    );
    assert_eq!(records[1].path, Path::new(""));
    let mut space = space();
    space.map(0, records[0].clone());
    assert_eq!(
        space
            .find(0, 0x2000)
            .unwrap()
            .module
            .as_ref()
            .unwrap()
            .name(),
        "my lib\u{fffd}.so"
    );
}

/// Events with distinct times, in any order: a mapping of a file, or an exec.
fn events() -> impl Strategy<Value = Vec<(u64, Option<MapRecord>)>> {
    let mapping = (0..24u64, 1..12u64, 0..4u64)
        .prop_map(|(start, len, inode)| record(start, start + len, inode));
    prop::collection::vec(prop::option::weighted(0.9, mapping), 0..16)
        .prop_map(|events| Vec::from_iter((1..).zip(events)))
        .prop_shuffle()
}

proptest! {
    #![proptest_config(config(500))]

    #[test]
    fn the_latest_mapping_wins_in_any_order_of_arrival(events in events(), horizon in 0..18u64) {
        let mut space = space();
        for (time, event) in events.clone() {
            match event {
                Some(record) => drop(space.map(time, record)),
                None => space.exec(time),
            }
        }
        space.forget_before(horizon);
        for (time, address) in (horizon..18).flat_map(|time| (0..36).map(move |address| (time, address))) {
            let latest = events
                .iter()
                .filter(|(since, _)| *since <= time)
                .filter(|(_, event)| event.as_ref().is_none_or(|map| (map.start..map.end).contains(&address)))
                .max_by_key(|(since, _)| *since);
            let expected = latest.and_then(|(_, event)| Some(event.as_ref()?.inode));
            prop_assert_eq!(inode_at(&space, time, address), expected);
        }
    }
}
