//! What goes in comes out, and is summed rightly.

use super::*;

#[test]
fn rows_and_lookups_read_the_same_live_and_finished() {
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut writer = writer(directory.path(), at(0));
    let recording = writer.recording().clone();
    writer.push(&fixture.kernel(0, at(1)));
    let invalid = Kernel {
        duration_ns: None,
        launched: None,
        graph_id: Some(9),
        ..fixture.kernel(5, at(2))
    };
    writer.push(&invalid);
    writer.flush(at(2)).unwrap();

    let check = || {
        let store = Store::open(&[&directory]).unwrap();
        let rows = each(store.scan(Table::Kernels), |batch, row| {
            let c = KernelColumns::new(batch);
            assert_eq!(c.host.get(row), "node-1");
            assert_eq!(c.recording_id.get(row), recording.id.to_string());
            assert_eq!((c.pid.get(row), c.device_uuid.get(row)), (42, "GPU-1"));
            let texts = (
                c.name.get(row).to_owned(),
                c.range_path.get(row).map(str::to_owned),
            );
            (
                c.start.get(row),
                c.duration_ns.get(row),
                c.graph_id.get(row),
                c.stack_id.get(row),
                texts,
            )
        });
        let (first, second) = (&fixture.stacks[0], &fixture.stacks[5]);
        assert_eq!(
            rows,
            [
                (
                    at(1),
                    Some(1000),
                    None,
                    first.id(),
                    (NAMES[0].into(), Some("step > forward".into()))
                ),
                (at(2), None, Some(9), second.id(), (NAMES[2].into(), None)),
            ]
        );
        assert_eq!(
            store.stacks().unwrap(),
            [first, second]
                .map(|stack| (stack.id(), stack.clone()))
                .into()
        );
        assert_eq!(
            store.processes().unwrap()[&fixture.process.id],
            (fixture.process.clone(), "node-1".into())
        );
        assert_eq!(store.devices().unwrap()["GPU-1"], fixture.device);
        assert_eq!(
            store.recordings().unwrap(),
            std::slice::from_ref(&recording)
        );
        assert_eq!(store.skipped(), []);
    };
    check();
    writer.finish(at(3)).unwrap();
    check();
    assert_only_parquet(directory.path());
}

#[test]
fn ids_never_change() {
    let fixture = Fixture::new();
    assert_eq!(
        (fixture.stacks[0].id(), fixture.process.id),
        (
            StackId(1034443712922977043),
            ProcessId(-6689743506233021615)
        )
    );
}

#[test]
fn every_profile_type_is_derived() {
    let (directory, fixture) = (scratch(), Fixture::new());
    let (process, stack, device) = (&fixture.process, &fixture.stacks[0], &fixture.device);
    let (start, range_path, weight, attribution) = (at(1), None, 1.0, Attribution::Exact);
    let mut writer = writer(directory.path(), at(0));
    writer.push(&fixture.kernel(0, start));
    writer.push(&Kernel {
        duration_ns: None,
        ..fixture.kernel(0, start)
    });
    let copy = Transfer {
        start,
        duration_ns: Some(200),
        direction: "host_to_device",
        bytes: 4096,
        source: "pageable",
        destination: "device",
        stream: 7,
        attribution,
        weight,
        launched: None,
        tid: None,
        correlation_id: 1,
        range_path,
        graph_id: None,
        graph_node_id: None,
        process,
        stack,
        device,
        peer: None,
    };
    writer.push(&copy);
    writer.push(&Transfer {
        direction: MEMSET,
        duration_ns: Some(30),
        ..copy
    });
    writer.push(&GraphReplay {
        start,
        duration_ns: Some(4),
        graph_id: 1,
        stream: 7,
        attribution,
        weight,
        launched: None,
        tid: None,
        correlation_id: 2,
        range_path,
        process,
        stack,
        device,
    });
    let (api, tid) = ("cu", 43);
    writer.push(&Wait {
        start,
        duration_ns: 77,
        api,
        tid,
        correlation_id: None,
        range_path,
        weight,
        process,
        stack,
    });
    let allocation = Allocation {
        start,
        duration_ns: 1,
        api,
        freed: false,
        address: Bits(u64::MAX),
        bytes: Some(512),
        memory: "device",
        tid,
        range_path,
        weight,
        process,
        stack,
    };
    writer.push(&allocation);
    writer.push(&Allocation {
        freed: true,
        ..allocation
    });
    writer.push(&UntimedLaunch {
        start,
        api,
        name: None,
        grid_x: None,
        grid_y: None,
        grid_z: None,
        block_x: None,
        block_y: None,
        block_z: None,
        dynamic_shared_bytes: None,
        tid,
        range_path,
        weight: 10.0,
        process,
        stack,
    });
    writer.push(&CpuSample {
        time: start,
        period_ns: 9,
        tid,
        range_path,
        weight,
        process,
        stack,
    });
    writer.aggregate(&Contribution {
        time: start,
        profile_type: ProfileType::GpuIdle,
        operation: None,
        range_path,
        count: 2,
        value: 6,
        estimated: false,
        process,
        stack,
        device: Some(device),
    });
    writer.finish(at(2)).unwrap();

    let store = open(directory.path());
    let expected = [
        ("alloc-bytes", (1, 512)),
        ("cpu-time", (1, 9)),
        ("gpu-idle", (2, 6)),
        ("gpu-time", (5, 1234)),
        ("launches", (13, 13)),
        ("sync-wait", (1, 77)),
        ("transfer-bytes", (1, 4096)),
    ];
    assert_eq!(
        totals(&store),
        expected
            .map(|(name, total)| (name.to_owned(), total))
            .into()
    );
    let operation = |batch: &RecordBatch, row| {
        AggregateColumns::new(batch)
            .operation
            .get(row)
            .map(str::to_owned)
    };
    let operations: HashSet<_> = each(store.scan(Table::Aggregates), operation)
        .into_iter()
        .flatten()
        .collect();
    assert_eq!(
        operations,
        [NAMES[0], "[copy host_to_device]", "[memset]", GRAPH_REPLAY]
            .map(String::from)
            .into()
    );
    let address = |batch: &RecordBatch, row| AllocationColumns::new(batch).address.get(row);
    assert_eq!(
        each(store.scan(Table::Allocations), address),
        [Bits(u64::MAX); 2]
    );
}

#[test]
fn estimates_stand_apart_and_are_rounded_once() {
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut writer = writer(directory.path(), at(0));
    let exact = fixture.kernel(0, at(1));
    writer.push(&exact);
    writer.push(&Kernel {
        attribution: Attribution::Inferred,
        ..exact
    });
    (0..10).for_each(|_| {
        writer.push(&Kernel {
            weight: 1.4,
            ..exact
        })
    });
    writer.finish(at(2)).unwrap();
    let rows = each(
        open(directory.path()).scan(Table::Aggregates),
        |batch, row| {
            let c = AggregateColumns::new(batch);
            (c.estimated.get(row), c.count.get(row), c.value.get(row))
        },
    );
    assert_eq!(
        rows,
        [
            (false, 1, 1000),
            (true, 15, 15_000),
            (false, 1, 1),
            (true, 15, 15)
        ]
    );
}

#[test]
fn an_interval_is_stored_soon_after_it_ends_and_late_rows_follow() {
    let (directory, fixture) = (scratch(), Fixture::new());
    let store = open(directory.path());
    let mut writer = writer(directory.path(), at(0));
    writer.push(&fixture.kernel(0, at(9)));
    writer.push(&fixture.kernel(1, at(10)));
    writer.flush(at(11)).unwrap();
    assert_aggregates_match(&store, &[]);
    writer.flush(at(12)).unwrap();
    assert_aggregates_match(&store, &[0]);
    writer.push(&fixture.kernel(2, at(3)));
    writer.flush(at(13)).unwrap();
    assert_aggregates_match(&store, &[0, 2]);
    // The clock is stepped back an hour.
    writer.flush(at(-3600)).unwrap();
    assert_aggregates_match(&store, &[0, 1, 2]);
}

#[test]
fn each_date_has_its_rows_and_its_own_lookups_once() {
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut writer = writer(directory.path(), at(-2));
    for (n, second) in [(0, -1), (7, 0), (14, -1), (21, 1)] {
        writer.push(&fixture.kernel(n, at(second)));
        writer.flush(at(1)).unwrap();
    }
    writer.finish(at(2)).unwrap();
    let store = open(directory.path());
    for (table, rows) in [
        (Table::Kernels, 2),
        (Table::Stacks, 1),
        (Table::Recordings, 1),
    ] {
        let mut by_date = BTreeMap::new();
        for part in store.scan(table).parts().unwrap() {
            *by_date.entry(part.segment().date.to_string()).or_default() +=
                part.finished_rows().unwrap().unwrap();
        }
        assert_eq!(
            by_date,
            [
                ("2025-12-31".to_owned(), rows),
                ("2026-01-01".to_owned(), rows)
            ]
            .into()
        );
    }
    assert_joinable(&store);
}

#[test]
fn segments_roll_by_age() {
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut writer = writer(directory.path(), at(0));
    writer.push(&fixture.kernel(0, at(595)));
    writer.flush(at(599)).unwrap();
    assert!(
        files(directory.path())
            .iter()
            .all(|file| file.extension().unwrap() == "arrows")
    );
    writer.flush(at(600)).unwrap();
    writer.flush(at(660)).unwrap();
    assert_only_parquet(directory.path());
    assert_aggregates_match(&open(directory.path()), &[0]);
}

#[test]
fn a_busy_writer_rolls_as_soon_as_its_next_rows_are_stored() {
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut writer = writer(directory.path(), at(0));
    for second in [600, 601] {
        writer.push(&fixture.kernel(0, at(second)));
        writer.flush(at(second)).unwrap();
    }
    let store = open(directory.path());
    let finished = |table| {
        Vec::from_iter(
            store
                .scan(table)
                .parts()
                .unwrap()
                .iter()
                .map(Part::is_finished),
        )
    };
    assert_eq!(finished(Table::Kernels), [true, false]);
    assert_eq!(finished(Table::Recordings), [true]);
}

#[test]
fn a_scan_prunes_by_time_but_keeps_what_overlaps() {
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut writer = writer_with(directory.path(), at(0), tiny_segments());
    for n in 0..5 {
        let kernel = fixture.kernel(n, at(100 * i64::from(n)));
        writer.push(&if n == 0 {
            Kernel {
                duration_ns: Some(250 * SECOND as u64),
                ..kernel
            }
        } else {
            kernel
        });
        writer.flush(kernel.start).unwrap();
    }
    writer.finish(at(500)).unwrap();
    let scan = open(directory.path()).scan(Table::Kernels);
    assert_eq!(
        scan_numbers(scan.clone().since(at(150)).until(at(350))),
        [0, 2, 3]
    );
    assert!(scan.clone().until(at(-1)).parts().unwrap().is_empty());
    assert_eq!(each(scan.clone().columns(&[]), |_, _| ()).len(), 5);
    let error = scan.columns(&["nmae"]).parts().unwrap_err();
    assert_eq!(error.to_string(), "the table kernels has no column `nmae`");
}

#[test]
fn a_follower_sees_each_row_once_across_the_roll() {
    let (directory, fixture) = (scratch(), Fixture::new());
    let mut writer = writer(directory.path(), at(0));
    let mut add = |numbers: std::ops::Range<u32>| {
        numbers.for_each(|n| writer.push(&fixture.kernel(n, at(1))));
        writer.flush(at(1)).unwrap();
    };
    let drain = |batches: &mut Batches| -> Vec<u32> {
        let numbers = |batch: RecordBatch| -> Vec<u32> {
            (0..batch.num_rows())
                .map(|row| KernelColumns::new(&batch).correlation_id.get(row))
                .collect()
        };
        batches.map(Result::unwrap).flat_map(numbers).collect()
    };
    add(0..3);
    let part = open(directory.path())
        .scan(Table::Kernels)
        .parts()
        .unwrap()
        .remove(0);
    let mut follower = part.batches_from(1);
    assert_eq!(drain(&mut follower), [1, 2]);
    add(3..5);
    assert_eq!(drain(&mut follower), [3, 4]);
    add(5..6);
    writer.finish(at(2)).unwrap();
    assert_eq!(drain(&mut follower), [5]);
    assert_eq!(drain(&mut part.batches_from(4)), [4, 5]);
    assert_eq!(
        SegmentId::parse(&part.segment().to_string()),
        Some(part.segment())
    );
}

#[test]
fn a_range_path_splits_back_into_its_ranges() {
    let path = range_path([("", "a > b"), ("", "c >"), ("NCCL", "all_reduce")]);
    assert_eq!(
        path.split(RANGE_SEPARATOR).collect::<Vec<_>>(),
        ["a \u{203a} b", "c \u{203a}", "all_reduce@NCCL"]
    );
}
