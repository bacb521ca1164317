//! A plugin for the Node Resource Interface (NRI) of containerd and CRI-O. It gives new GPU containers
//! the shim, and learns each container's pod.
//!
//! The runtime skips a plugin that is gone or slow, but fails a container over an error. So every call
//! is answered with success, and whatever goes wrong leaves the container as it is.

mod adjustment;
mod api;
mod connection;

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use foldhash::{HashMap, HashSet};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use prost::Message;

use self::api::*;
use self::connection::Connection;
use crate::pods::Pod;
pub use crate::pods::Pods;
use crate::{procfs, shim};

/// Plugins run in the order of their indices. The last one sees what the others have claimed.
const INDEX: &str = "99";
/// A container that is never created again stays among the unconfirmed ones, so their number is bounded.
const MAX_UNCONFIRMED: usize = 1024;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long the agent's start waits for the runtime's list of containers.
const START_TIMEOUT: Duration = Duration::from_secs(10);

/// What the plugin needs.
pub struct Settings {
    /// The runtime's socket.
    pub socket: PathBuf,
    /// The shim's folder, which must have the same path on the host.
    pub shim_folder: PathBuf,
    /// The namespaces whose pods are not traced.
    pub opted_out_namespaces: Vec<String>,
}

/// Keeps the plugin connected, on a thread of its own, and `pods` up to date.
///
/// It returns once the first attempt has succeeded or failed, so that running containers have their pods.
pub fn start(settings: Settings, pods: Pods) -> Result<()> {
    let (attempted, first_attempt) = mpsc::channel();
    let mut plugin = Plugin {
        settings,
        pods,
        runtime_pid: 0,
        listed: SynchronizeRequest::default(),
        unconfirmed: HashSet::default(),
        problem: None,
        attempted: Some(attempted),
    };
    std::thread::Builder::new().name("nri".into()).spawn(move || {
        loop {
            let Err(error) = plugin.serve();
            plugin.warn(format!(
                "no connection to the container runtime at {}: {error:#}. New containers get no shim until \
                 there is one. NRI must be enabled in the runtime",
                plugin.settings.socket.display()
            ));
            plugin.attempted = None;
            std::thread::sleep(RETRY_INTERVAL);
        }
    })?;
    let _ = first_attempt.recv_timeout(START_TIMEOUT);
    Ok(())
}

struct Plugin {
    settings: Settings,
    pods: Pods,
    /// It is zero if the runtime is outside our PID namespace.
    runtime_pid: u32,
    /// The parts of the runtime's list that have come.
    listed: SynchronizeRequest,
    /// The pod's id and the name of each container that was given the shim, until the runtime has created it.
    unconfirmed: HashSet<(String, String)>,
    /// The last warning, which is not repeated.
    problem: Option<String>,
    /// Dropping it ends the wait in [`start`].
    attempted: Option<mpsc::Sender<()>>,
}

impl Plugin {
    fn warn(&mut self, problem: String) {
        if self.problem.as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
            self.problem = Some(problem);
        }
    }

    fn serve(&mut self) -> Result<std::convert::Infallible> {
        let socket = UnixStream::connect(&self.settings.socket)?;
        self.runtime_pid = getsockopt(&socket, PeerCredentials)?.pid() as u32;
        self.listed.clear();
        self.unconfirmed.clear();
        let mut connection = Connection::new(socket);
        let registration = RegisterPluginRequest {
            plugin_name: "gpufl".into(),
            plugin_idx: INDEX.into(),
        };
        connection.call(&Request {
            service: RUNTIME_SERVICE.into(),
            method: "RegisterPlugin".into(),
            payload: registration.encode_to_vec(),
        })?;
        loop {
            let (stream, request) = connection.next_request()?;
            let answer = self.answer(&request).unwrap_or_else(|error| {
                self.warn(format!(
                    "ignored the runtime's {}: {error:#}",
                    request.method
                ));
                Vec::new()
            });
            connection.respond(stream, answer)?;
        }
    }

    /// An empty answer changes nothing, whatever the method.
    fn answer(&mut self, request: &Request) -> Result<Vec<u8>> {
        let payload = &*request.payload;
        let container = || ContainerRequest::decode(payload).map(|it| it.container);
        let (event, container) = match &*request.method {
            "Configure" => {
                let events = [CREATE_CONTAINER, POST_CREATE_CONTAINER, REMOVE_CONTAINER];
                let events = events.iter().map(|event| 1 << (event - 1)).sum();
                return Ok(ConfigureResponse { events }.encode_to_vec());
            }
            "Synchronize" => {
                return Ok(self.synchronize(Message::decode(payload)?).encode_to_vec());
            }
            "CreateContainer" => {
                let adjust = self.create(Message::decode(payload)?)?;
                return Ok(CreateContainerResponse { adjust }.encode_to_vec());
            }
            "PostCreateContainer" => (POST_CREATE_CONTAINER, container()?),
            "RemoveContainer" => (REMOVE_CONTAINER, container()?),
            "StateChange" => {
                let change = StateChangeEvent::decode(payload)?;
                (change.event, change.container)
            }
            _ => return Ok(Vec::new()),
        };
        match event {
            POST_CREATE_CONTAINER => {
                (self.unconfirmed).remove(&(container.pod_sandbox_id, container.name));
            }
            REMOVE_CONTAINER => drop(self.pods.by_container().remove(&container.id)),
            _ => {}
        }
        Ok(Vec::new())
    }

    fn describe(&self, pod: &PodSandbox) -> Pod {
        Pod {
            name: pod.name.clone(),
            namespace: pod.namespace.clone(),
            opted_out: adjustment::wish(pod) == Some(false)
                || self.settings.opted_out_namespaces.contains(&pod.namespace),
        }
    }

    fn synchronize(&mut self, part: SynchronizeRequest) -> SynchronizeResponse {
        self.listed.pods.extend(part.pods);
        self.listed.containers.extend(part.containers);
        if !part.more {
            let all = std::mem::take(&mut self.listed);
            let pods = HashMap::from_iter(all.pods.iter().map(|pod| (&pod.id, self.describe(pod))));
            let containers = all.containers.into_iter();
            let known =
                containers.filter_map(|it| Some((it.id, pods.get(&it.pod_sandbox_id)?.clone())));
            *self.pods.by_container() = known.collect();
            tracing::info!("connected to the container runtime: new GPU containers get the shim");
            (self.problem, self.attempted) = (None, None);
        }
        SynchronizeResponse { more: part.more }
    }

    fn create(&mut self, request: ContainerRequest) -> Result<Option<ContainerAdjustment>> {
        let ContainerRequest { pod, container } = request;
        let known = self.describe(&pod);
        let opted_out = known.opted_out;
        self.pods.by_container().insert(container.id.clone(), known);

        // A later plugin may claim the same variable, which fails the container. The kubelet then tries again.
        let key = (pod.id.clone(), container.name.clone());
        ensure!(
            !self.unconfirmed.contains(&key),
            "the container {:?} of {:?} gets no shim, since the runtime could not create it with one. If another \
             NRI plugin sets CUDA_INJECTION64_PATH or NVTX_INJECTION64_PATH, give that an index below {INDEX}",
            container.name,
            format!("{}/{}", pod.namespace, pod.name),
        );
        let folder = std::path::absolute(&self.settings.shim_folder)?;
        let source = folder.to_str().context("--shim-dir is not UTF-8")?;
        let adjustment = match opted_out {
            true => Err("it has opted out"),
            false => adjustment::adjust(&pod, &container, source),
        };
        match adjustment {
            Ok(adjustment) => {
                check_shim(&folder, self.runtime_pid)?;
                if self.unconfirmed.len() >= MAX_UNCONFIRMED {
                    self.unconfirmed.clear();
                }
                self.unconfirmed.insert(key);
                Ok(Some(adjustment))
            }
            Err(reason) => {
                let name = format!("{}/{}", pod.namespace, pod.name);
                tracing::debug!("a container of {name:?} gets no shim: {reason}");
                Ok(None)
            }
        }
    }
}

/// A container whose mount has no source does not start. So the runtime must find our very shim at this path.
fn check_shim(folder: &Path, runtime_pid: u32) -> Result<()> {
    ensure!(
        runtime_pid != 0,
        "containers get no shim, since the agent cannot see the host's processes. Give its pod hostPID"
    );
    let path = folder.join(shim::FILE_NAME);
    let identity = |file: std::fs::Metadata| (file.dev(), file.ino());
    let ours = path.metadata().ok().map(identity);
    let theirs = procfs::find_in_root(runtime_pid, &path).and_then(|it| it.metadata().ok());
    ensure!(
        ours.is_some() && ours == theirs.map(identity),
        "containers get no shim, since the runtime does not find the agent's at {}. Restart the agent, \
         with that folder of the host mounted at the same path",
        path.display()
    );
    Ok(())
}
