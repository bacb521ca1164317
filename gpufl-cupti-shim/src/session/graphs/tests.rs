//! The sequences are those of driver 580 with CUPTI 13.0.

use super::*;

fn id(graph: u64, index: u64) -> NodeId {
    NodeId(graph << 32 | index)
}

fn handle(number: usize) -> Handle {
    std::ptr::without_provenance_mut(number)
}

fn clone(number: usize, node: NodeId, original: NodeId) -> [Event; 2] {
    let handle = handle(number);
    [
        Event::Created(node),
        Event::Cloned {
            handle,
            node,
            original,
        },
    ]
}

#[test]
fn nodes_are_linked_under_the_ids_that_they_end_with() {
    // A kernel, then a child graph of a kernel and a copy.
    let events = [
        clone(1, id(10, 0), id(8, 0)),
        clone(2, id(11, 0), id(9, 0)),
        clone(3, id(11, 1), id(9, 1)),
        clone(4, id(10, 1), id(8, 1)),
        // The child's own node goes, after a helper graph gets one.
        [
            Event::Created(id(12, 1)),
            Event::Destroyed(handle(4), id(10, 1)),
        ],
        // The copy is replaced.
        [
            Event::Created(id(10, 4)),
            Event::Destroyed(handle(3), id(10, 3)),
        ],
    ];
    let outcome = Outcome::settle(events.as_flattened(), |handle| match handle.addr() {
        1 => id(10, 0),
        2 => id(10, 2),
        _ => panic!("a destroyed node was read"),
    });
    let expected = [
        (id(10, 0), id(8, 0)),
        (id(10, 2), id(9, 0)),
        (id(10, 3), id(9, 1)),
        (NO_NODE, id(8, 1)),
    ];
    assert_eq!(outcome.clones, expected);
    assert_eq!(outcome.destroyed, []);
    outcome.send();
    assert_eq!(crate::transport::sent::CALLS.take().len(), 3);
}

#[test]
fn an_update_relinks_unchanged_nodes_unless_cupti_pairs_them_otherwise() {
    let (nodes, sources) = ([id(2, 0), id(2, 1)], [id(7, 0), id(7, 1)]);
    let updated = |named: &[(NodeId, NodeId)], sources: &[NodeId]| {
        let mut outcome = Outcome {
            updates: named.to_vec(),
            ..Outcome::default()
        };
        outcome.pair(&nodes, sources);
        outcome.updates
    };
    let in_order = [(nodes[0], sources[0]), (nodes[1], sources[1])];
    assert_eq!(updated(&[], &sources), in_order);
    assert_eq!(updated(&in_order[1..], &sources), in_order);
    let crossed = [(nodes[0], sources[1])];
    assert_eq!(updated(&crossed, &sources), crossed);
    assert_eq!(updated(&[], &sources[..1]), []);
}
