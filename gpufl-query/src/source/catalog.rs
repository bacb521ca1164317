//! The processes, devices and recordings that rows refer to, and their labels.

use std::collections::BTreeSet;

use foldhash::HashMap;
use gpufl_store::{Device, Labels, Process, ProcessId, Recording, Store};
use serde::Serialize;

use crate::Error;

/// The labels that belong to a GPU.
pub const DEVICE_KEYS: [&str; 2] = ["gpu_uuid", "gpu_model"];
/// The key that groups by NVTX range path.
pub const RANGE_KEY: &str = "range";
const PROCESS_KEYS: [&str; 9] = [
    "host",
    "pid",
    "process",
    "service_name",
    "container_id",
    "pod",
    "namespace",
    "job_id",
    "rank",
];

/// Which process something is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ProcessRef {
    /// The host's name.
    pub host: String,
    /// Its pid on that host.
    pub pid: u32,
    /// Its name.
    pub process: String,
}

pub struct Catalog {
    /// Each with its host.
    pub processes: HashMap<ProcessId, (Process, String)>,
    pub devices: HashMap<String, Device>,
    pub recordings: Vec<Recording>,
}

impl Catalog {
    pub fn load(store: &Store) -> Result<Self, Error> {
        Ok(Self {
            processes: store.processes()?.into_iter().collect(),
            devices: store.devices()?.into_iter().collect(),
            recordings: store.recordings()?,
        })
    }

    pub fn process_name(&self, id: ProcessId) -> &str {
        self.processes
            .get(&id)
            .map_or("[unknown process]", |(process, _)| &process.name)
    }

    pub fn process_label(&self, id: ProcessId, key: &str) -> Option<String> {
        let (process, host) = self.processes.get(&id)?;
        match key {
            "host" => Some(host.clone()),
            "pid" => Some(process.pid.to_string()),
            "process" => Some(process.name.clone()),
            _ => process.labels.get(key).cloned(),
        }
    }

    /// The labels that the processes of one job share.
    pub fn job(&self, id: ProcessId) -> Labels {
        let label = |key: &str| Some((key.to_owned(), self.process_label(id, key)?));
        let name = ["job_id", "service_name", "process"]
            .into_iter()
            .find_map(label);
        name.into_iter().chain(label("namespace")).collect()
    }

    pub fn device_label(&self, uuid: &str, key: &str) -> Option<String> {
        match key {
            "gpu_uuid" => Some(uuid.into()),
            "gpu_model" => self.devices.get(uuid).map(|device| device.model.clone()),
            _ => None,
        }
    }

    /// Every label key that is built in, or that some process has.
    pub fn keys(&self) -> BTreeSet<&str> {
        let own = self
            .processes
            .values()
            .flat_map(|(process, _)| process.labels.keys());
        own.map(String::as_str)
            .chain(PROCESS_KEYS)
            .chain(DEVICE_KEYS)
            .collect()
    }

    /// Every value that the label `key` has.
    pub fn values(&self, key: &str) -> BTreeSet<String> {
        let of_processes = self
            .processes
            .keys()
            .filter_map(|id| self.process_label(*id, key));
        let of_devices = self
            .devices
            .keys()
            .filter_map(|uuid| self.device_label(uuid, key));
        of_processes.chain(of_devices).collect()
    }
}
