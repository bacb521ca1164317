//! The pod of each container on this node, as its container runtime tells it.

use std::sync::{Arc, Mutex, MutexGuard};

use foldhash::HashMap;

use crate::mutex::lock;

#[derive(Clone, Debug)]
pub(crate) struct Pod {
    pub name: String,
    pub namespace: String,
    pub opted_out: bool,
}

/// Pods by the ids of their containers. Its clones share one table.
#[derive(Clone, Debug, Default)]
pub struct Pods(Arc<Mutex<HashMap<String, Pod>>>);

impl Pods {
    pub(crate) fn by_container(&self) -> MutexGuard<'_, HashMap<String, Pod>> {
        lock(&self.0)
    }
}
