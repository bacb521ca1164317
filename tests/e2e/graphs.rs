//! A replayed kernel stands under the replay's stack, then the stack that captured its node.

use std::collections::BTreeMap;

use crate::sessions::CUPTI_12_8;
use crate::support::{Session, program, totals};

const ATTENTION: &str = "attention;cuLaunchKernel;gemm";
const PROJECTION: &str = "projection;cuLaunchKernel;gemm";

/// GPU time by `replay stack => capture stack`, without the frames that every stack has.
fn gpu_time(session: &Session, scenario: &str) -> BTreeMap<String, u64> {
    let recording = session.record(&[&program("graphs.c"), scenario]);
    recording.assert_nothing_lost();
    let root = format!("main;{scenario};");
    totals(
        recording
            .profile("gpu-time")
            .into_iter()
            .map(|(stack, ns)| {
                let sides = stack.split_once(";cuGraphLaunch;[graph];").expect(&stack);
                let own = |side: &str| side.strip_prefix(&root).expect(&stack).to_owned();
                (format!("{} => {}", own(sides.0), own(sides.1)), ns)
            }),
    )
}

#[test]
fn replay_time_splits_between_the_functions_that_captured_it() {
    let session = Session::new();
    let expected = totals([
        (format!("replay => capture;both;{ATTENTION}"), 20 * 3000),
        (format!("replay => capture;both;{PROJECTION}"), 20 * 1000),
        (
            format!("evaluate;replay => capture;both;{ATTENTION}"),
            5 * 3000,
        ),
        (
            format!("evaluate;replay => capture;both;{PROJECTION}"),
            5 * 1000,
        ),
    ]);
    assert_eq!(gpu_time(&session, "split"), expected);
    let cupti12 = session.driver("cupti12");
    assert_eq!(
        gpu_time(&session.with("GPUFL_CUPTI_PATH", cupti12), "split"),
        expected
    );
}

#[test]
fn rows_name_their_graph_and_node() {
    let recording = Session::new().record(&[&program("graphs.c"), "split"]);
    assert_eq!(
        recording.sql(
            "SELECT count(*), count(DISTINCT graph_id), count(DISTINCT graph_node_id),
                 count(DISTINCT correlation_id) FROM kernels"
        ),
        ["50|1|2|25"]
    );
}

#[test]
fn a_graph_that_is_built_again_has_no_stack_from_the_old_one() {
    for reuse_ids in [0, 1] {
        assert_eq!(
            gpu_time(
                &Session::new().with("CUDA_SIM_REUSE_IDS", reuse_ids),
                "rebuilt"
            ),
            totals([
                (format!("replay => capture;{ATTENTION}"), 5 * 7 * 3000),
                (format!("replay => capture;{PROJECTION}"), 5 * 7 * 1000),
            ])
        );
    }
}

#[test]
fn a_clone_of_a_clone_keeps_the_capture_stacks() {
    assert_eq!(
        gpu_time(&Session::new().with("CUDA_SIM_REUSE_IDS", 1), "cloned"),
        totals([
            (format!("replay => capture;both;{ATTENTION}"), 4 * 3000),
            (format!("replay => capture;both;{PROJECTION}"), 4 * 1000),
        ])
    );
}

#[test]
fn an_update_changes_the_stacks_of_later_replays_only() {
    let session = Session::new();
    let expected = totals([
        (format!("replay => capture;{ATTENTION}"), 2 * 3000),
        (format!("replay => capture;{PROJECTION}"), 7 * 1000),
    ]);
    assert_eq!(gpu_time(&session, "updated"), expected);
    // CUPTI 12 has no callback for an updated node.
    let cupti12 = session.driver("cupti12");
    assert_eq!(
        gpu_time(&session.with("GPUFL_CUPTI_PATH", cupti12), "updated"),
        expected
    );
}

#[test]
fn explicit_nodes_child_graphs_and_conditional_bodies_have_stacks() {
    for conditional in [0, 1] {
        let session = Session::new().with("CUDA_SIM_CONDITIONAL_CHILDREN", conditional);
        assert_eq!(
            gpu_time(&session, "nested"),
            totals([
                (
                    "replay => add_by_hand;cuGraphAddKernelNode;by_hand".into(),
                    6 * 1000
                ),
                (format!("replay => capture;{ATTENTION}"), 6 * 3000),
            ])
        );
    }
}

#[test]
fn a_child_graph_that_is_replaced_changes_only_its_own_stacks() {
    let by_hand = "add_by_hand;cuGraphAddKernelNode;by_hand";
    let captured = |replay, stack: &str| format!("{replay};replay => capture;{stack}");
    let mut expected = totals([
        (captured("first", ATTENTION), 3 * 3000),
        (captured("second", ATTENTION), 2 * 3000),
        (captured("second", PROJECTION), 1000),
        (captured("third", ATTENTION), 3000),
        (captured("third", PROJECTION), 1000),
        (captured("third", &format!("twin;{ATTENTION}")), 3000),
    ]);
    let replays = ["first", "second", "third"];
    expected.extend(replays.map(|replay| (format!("{replay};replay => {by_hand}"), 1000)));
    for session in [
        Session::new(),
        Session::new().with("NEWER_CALL", 1),
        Session::new().with_cupti(CUPTI_12_8),
    ] {
        assert_eq!(gpu_time(&session, "children"), expected);
    }
}

#[test]
fn captured_copies_and_memsets_have_stacks() {
    let from = |call| format!("replay => capture;move_memory;{call}");
    assert_eq!(
        gpu_time(&Session::new(), "transfers"),
        totals([
            (from("cuMemsetD8Async;[memset]"), 10 * 1100),
            (from("cuMemcpyDtoDAsync;[copy device_to_device]"), 10 * 1200),
        ])
    );
}
