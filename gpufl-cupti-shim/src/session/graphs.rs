//! The lineage of graph nodes, from the one that a record names back to the one that was captured.
//!
//! The driver changes ids in the middle of instantiation: it moves the nodes of child graphs into
//! the parent, and swaps some nodes for new ones that take over their ids. So during such a call the
//! nodes are followed by handle, and their ids are read as it returns.

use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::Mutex;

use cupti_sys::callback::{self as sys, GraphData};
use cupti_sys::driver::{
    ChildParams, ExecParams, InstantiateParams, NODE_TYPE_GRAPH, NodeParams, UpdateParams,
};
use gpufl_abi::api::UNNAMED;
use gpufl_abi::call::{AUTOGRAD_ARGUMENT, Call, IN_CHILD, Kind, flags};

use super::traced_graphs;
use crate::cupti::Client;
use crate::routes::GraphCall;
use crate::{Map, autograd, driver, guard, new_map, nvtx, stacks};

/// The most nodes remembered for updates, over all executable graphs.
const MAX_REMEMBERED: usize = 4 << 20;

/// CUPTI's id of a node: its graph's id, then its number there. Zero is no node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(u64);

const NO_NODE: NodeId = NodeId(0);

impl NodeId {
    fn graph(self) -> u64 {
        self.0 >> 32
    }
}

/// A `CUgraphNode`. The driver reuses handles at once.
type Handle = *mut c_void;

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Created(NodeId),
    Cloned {
        handle: Handle,
        node: NodeId,
        original: NodeId,
    },
    Updated {
        node: NodeId,
        source: NodeId,
    },
    Destroyed(Handle, NodeId),
}

impl Event {
    /// # Safety
    /// `data` must belong to the node callback `id`.
    pub unsafe fn read(client: &Client, id: u32, data: &GraphData) -> Self {
        // SAFETY: the nodes that a callback defines are alive during it.
        let id_of = |node| NodeId(unsafe { client.node_id(node) });
        let (handle, node) = (data.node, id_of(data.node));
        match id {
            sys::NODE_CREATED => Self::Created(node),
            sys::NODE_CLONED => Self::Cloned {
                handle,
                node,
                original: id_of(data.original_node),
            },
            // Here the "original" is the executable graph's node.
            sys::NODE_UPDATED => Self::Updated {
                node: id_of(data.original_node),
                source: node,
            },
            _ => Self::Destroyed(handle, node),
        }
    }

    pub fn send(self, api: u16) {
        self.send_in(0, api);
    }

    /// `exec` is the executable graph that the node belongs to, or zero.
    fn send_in(self, exec: usize, api: u16) {
        let (kind, node, other) = match self {
            Self::Created(node) => (Kind::NodeCreated, node, NO_NODE),
            Self::Cloned { node, original, .. } => (Kind::NodeCloned, node, original),
            Self::Updated { node, source } => (Kind::NodeCloned, node, source),
            Self::Destroyed(_, node) => (Kind::NodeDestroyed, node, NO_NODE),
        };
        let mut call = Call {
            api,
            args: [node.0, other.0, exec as u64],
            ..stacks::new_call(kind)
        };
        match kind {
            Kind::NodeCreated => {
                call.ranges = nvtx::path_address();
                call.args[AUTOGRAD_ARGUMENT] = autograd::position(0);
            }
            _ => call.flags = flags::NO_STACK,
        }
        if node != NO_NODE {
            stacks::report_by_probe(call);
        }
    }
}

thread_local! {
    /// The events of the [`GraphCall`] that the thread is in.
    static DEFERRED: RefCell<Vec<Event>> = const { RefCell::new(Vec::new()) };
}

/// The nodes of each executable graph, each with its original, in the order that they were cloned.
struct Execs {
    nodes: Map<usize, Vec<(NodeId, NodeId)>>,
    total: usize,
}

/// It outlasts sessions, as node ids do. A graph that is destroyed between them stays until room is short, or
/// its handle is seen to be another's.
static EXECS: Mutex<Execs> = Mutex::new(Execs {
    nodes: new_map(),
    total: 0,
});

/// A thread that exits from a signal handler may hold the lock already.
fn with_execs<T>(call: impl FnOnce(&mut Execs) -> T) -> Option<T> {
    guard::lock_with_timeout(&EXECS).map(|mut execs| call(&mut execs))
}

impl Execs {
    fn replace(&mut self, exec: usize, nodes: Vec<(NodeId, NodeId)>) {
        self.total -= self.nodes.remove(&exec).map_or(0, |old| old.len());
        if (1..=MAX_REMEMBERED).contains(&nodes.len()) {
            if self.total + nodes.len() > MAX_REMEMBERED {
                (self.nodes, self.total) = (new_map(), 0);
            }
            self.total += nodes.len();
            self.nodes.insert(exec, nodes);
        }
    }

    /// The nodes that an update replaces: all, or the `count` of the child graph that `holder` held.
    fn replaced(&self, exec: usize, holder: Option<NodeId>, count: usize) -> Option<Vec<NodeId>> {
        let mut nodes = &self.nodes.get(&exec)?[..];
        if let Some(holder) = holder {
            let end = nodes.iter().position(|&(_, original)| original == holder)?;
            nodes = &nodes[end.checked_sub(count)?..end];
        }
        Some(nodes.iter().map(|&(node, _)| node).collect())
    }
}

pub fn begin() {
    let _ = DEFERRED.try_with(RefCell::take);
}

pub fn defer(event: Event) {
    // A graph that a thread's last destructors free comes after the list is gone.
    if DEFERRED
        .try_with(|events| events.borrow_mut().push(event))
        .is_err()
    {
        event.send(UNNAMED);
    }
}

/// An executable graph's handle as the agent gets it. Zero is no graph, and stays so.
fn marked(exec: usize, is_in_child: bool) -> usize {
    match is_in_child && exec != 0 {
        true => exec | IN_CHILD as usize,
        false => exec,
    }
}

/// `is_complete` says that every node which the update has changed will be reported.
fn report_update(exec: usize, is_complete: bool) {
    stacks::report_by_probe(Call {
        flags: flags::NO_STACK,
        args: [exec as u64, is_complete.into(), 0],
        ..stacks::new_call(Kind::GraphUpdate)
    });
}

/// Reports that an update has changed nothing.
///
/// # Safety
/// `params` must be null, or the parameters of a [`GraphCall::Update`].
pub unsafe fn refused(params: *const c_void) {
    // SAFETY: by the caller's promise.
    if let Some(params) = unsafe { params.cast::<UpdateParams>().as_ref() } {
        report_update(params.exec, true);
    }
}

/// Reports what a [`GraphCall`] did.
///
/// # Safety
/// `params` must be null, or the parameters of the call, which has just succeeded.
pub unsafe fn end(client: &Client, call: GraphCall, params: *const c_void) {
    let events = DEFERRED.try_with(RefCell::take).unwrap_or_default();
    // SAFETY: it is given only nodes that were not destroyed, of graphs that this call is using.
    let id_of = |handle| NodeId(unsafe { client.node_id(handle) });
    let mut outcome = Outcome::settle(&events, id_of);
    let nodes_of = |graph| {
        let mut handles = Vec::new();
        // SAFETY: the call has just read this graph.
        unsafe { driver::graph_nodes(graph, &mut handles) }?;
        Some(Vec::from_iter(handles.into_iter().map(id_of)))
    };
    // SAFETY: `call` says how the parameters begin, and the driver has written their outputs.
    unsafe {
        match call {
            _ if params.is_null() => {}
            GraphCall::Instantiate => {
                if let Some(&exec) = (*params.cast::<InstantiateParams>()).exec.as_ref() {
                    with_execs(|all| all.replace(exec, outcome.clones.clone()));
                    traced_graphs::forget(exec);
                    outcome.exec = exec;
                    outcome.parent_graph = outcome.clones.last().map(|(_, it)| it.graph());
                }
            }
            GraphCall::Update => {
                let params = &*params.cast::<UpdateParams>();
                outcome.update(params.exec, None, nodes_of(params.graph));
            }
            GraphCall::SetChild => {
                let params = &*params.cast::<ChildParams>();
                outcome.update(
                    params.exec,
                    Some(id_of(params.node)),
                    nodes_of(params.graph),
                );
            }
            GraphCall::SetNode => {
                let params = &*params.cast::<NodeParams>();
                outcome.exec = params.exec;
                let contents = params.contents.as_ref();
                if let Some(it) = contents.filter(|it| it.node_type == NODE_TYPE_GRAPH) {
                    outcome.update(params.exec, Some(id_of(params.node)), nodes_of(it.child));
                }
            }
            GraphCall::DestroyExec => {
                let exec = (*params.cast::<ExecParams>()).exec;
                with_execs(|all| all.replace(exec, Vec::new()));
                traced_graphs::forget(exec);
            }
            GraphCall::Other => {}
        }
    }
    outcome.send();
}

/// The net effect of a call.
#[derive(Debug, Default)]
struct Outcome {
    /// The executable graph that it made or changed, or zero.
    exec: usize,
    /// The id of the graph that all of `exec` was made from. Sources in any other graph are in a child. A
    /// child's nodes come before the node that holds it, so the last source is always in the parent.
    parent_graph: Option<u64>,
    /// Each new node and its original. A clone that did not survive keeps its place as [`NO_NODE`].
    clones: Vec<(NodeId, NodeId)>,
    /// Each updated node and its source.
    updates: Vec<(NodeId, NodeId)>,
    destroyed: Vec<NodeId>,
}

impl Outcome {
    fn settle(events: &[Event], id_of: impl Fn(Handle) -> NodeId) -> Self {
        let mut outcome = Self::default();
        let mut alive: Map<Handle, usize> = new_map();
        let mut just_created = None;
        for &event in events {
            let replacement = just_created.take();
            match event {
                Event::Created(node) => just_created = Some(node),
                Event::Cloned {
                    handle, original, ..
                } => {
                    alive.insert(handle, outcome.clones.len());
                    outcome.clones.push((NO_NODE, original));
                }
                Event::Updated { node, source } => outcome.updates.push((node, source)),
                Event::Destroyed(handle, node) => {
                    let is_replaced = replacement.is_some_and(|new| new.graph() == node.graph());
                    match (alive.remove(&handle), is_replaced) {
                        (Some(index), true) => outcome.clones[index].0 = node,
                        (None, false) => outcome.destroyed.push(node),
                        _ => {}
                    }
                }
            }
        }
        for (handle, index) in alive {
            outcome.clones[index].0 = id_of(handle);
        }
        outcome
    }

    /// Reports that `sources` have replaced all of `exec`'s nodes, or those of the child graph in the node
    /// `holder`. They are `None` if the driver would not list them.
    fn update(&mut self, exec: usize, holder: Option<NodeId>, sources: Option<Vec<NodeId>>) {
        let is_paired = sources.as_ref().is_some_and(|sources| {
            let nodes = with_execs(|all| all.replaced(exec, holder, sources.len())).flatten();
            nodes.is_some_and(|nodes| self.pair(&nodes, sources))
        });
        if !is_paired {
            // A later update that names no node must not be paired with those of a graph that has gone.
            with_execs(|all| all.replace(exec, Vec::new()));
        }
        self.exec = exec;
        if holder.is_none() {
            self.parent_graph = sources.and_then(|it| Some(it.last()?.graph()));
        }
        report_update(marked(exec, holder.is_some()), is_paired);
    }

    /// Pairs an updated graph's nodes with their sources by position. CUPTI 13 names the pairs only
    /// of nodes whose parameters changed, and CUPTI 12 names none; where it does, it must agree.
    /// It returns whether it could.
    fn pair(&mut self, nodes: &[NodeId], sources: &[NodeId]) -> bool {
        let pairs = || nodes.iter().copied().zip(sources.iter().copied());
        let by_position: Map<NodeId, NodeId> = pairs().collect();
        let agrees = |(node, source): &(NodeId, NodeId)| by_position.get(node) == Some(source);
        let fits = nodes.len() == sources.len() && self.updates.iter().all(agrees);
        if fits {
            self.updates = pairs().collect();
        }
        fits
    }

    fn send(self) {
        for node in self.destroyed {
            Event::Destroyed(std::ptr::null_mut(), node).send(UNNAMED);
        }
        for (node, source) in self.clones.into_iter().chain(self.updates) {
            let is_in_child = self.parent_graph != Some(source.graph());
            Event::Updated { node, source }.send_in(marked(self.exec, is_in_child), UNNAMED);
        }
    }
}

#[cfg(test)]
mod tests;
