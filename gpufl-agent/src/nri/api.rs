//! The messages of NRI and ttRPC, with only the fields that gpufl uses.

use std::collections::BTreeMap;

use prost::Message;

pub const RUNTIME_SERVICE: &str = "nri.pkg.api.v1alpha1.Runtime";
/// Values of NRI's `Event`.
pub const CREATE_CONTAINER: i32 = 4;
pub const POST_CREATE_CONTAINER: i32 = 5;
pub const REMOVE_CONTAINER: i32 = 11;

#[derive(Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub service: String,
    #[prost(string, tag = "2")]
    pub method: String,
    #[prost(bytes, tag = "3")]
    pub payload: Vec<u8>,
}

#[derive(Message)]
pub struct Response {
    #[prost(message, required, tag = "1")]
    pub status: Status,
    #[prost(bytes, tag = "2")]
    pub payload: Vec<u8>,
}

/// The default is success.
#[derive(Message)]
pub struct Status {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

#[derive(Message)]
pub struct RegisterPluginRequest {
    #[prost(string, tag = "1")]
    pub plugin_name: String,
    #[prost(string, tag = "2")]
    pub plugin_idx: String,
}

#[derive(Message)]
pub struct ConfigureResponse {
    /// Event N is bit N - 1.
    #[prost(int32, tag = "2")]
    pub events: i32,
}

#[derive(Message)]
pub struct SynchronizeRequest {
    #[prost(message, repeated, tag = "1")]
    pub pods: Vec<PodSandbox>,
    #[prost(message, repeated, tag = "2")]
    pub containers: Vec<Container>,
    /// Whether the lists go on in another request.
    #[prost(bool, tag = "3")]
    pub more: bool,
}

#[derive(Message)]
pub struct SynchronizeResponse {
    #[prost(bool, tag = "2")]
    pub more: bool,
}

/// The request of `CreateContainer`, `PostCreateContainer` and `RemoveContainer`.
#[derive(Message)]
pub struct ContainerRequest {
    #[prost(message, required, tag = "1")]
    pub pod: PodSandbox,
    #[prost(message, required, tag = "2")]
    pub container: Container,
}

/// How older runtimes tell of the last two.
#[derive(Message)]
pub struct StateChangeEvent {
    #[prost(int32, tag = "1")]
    pub event: i32,
    #[prost(message, required, tag = "3")]
    pub container: Container,
}

#[derive(Message)]
pub struct CreateContainerResponse {
    #[prost(message, optional, tag = "1")]
    pub adjust: Option<ContainerAdjustment>,
}

#[derive(Message)]
pub struct PodSandbox {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub namespace: String,
    #[prost(btree_map = "string, string", tag = "5")]
    pub labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
    #[prost(string, tag = "7")]
    pub runtime_handler: String,
}

#[derive(Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub pod_sandbox_id: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
    /// Each is `NAME=VALUE`.
    #[prost(bytes, repeated, tag = "8")]
    pub env: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "9")]
    pub mounts: Vec<Mount>,
    #[prost(message, required, tag = "11")]
    pub linux: LinuxContainer,
    /// Only newer runtimes give these.
    #[prost(message, repeated, tag = "20")]
    pub cdi_devices: Vec<Device>,
}

#[derive(Message)]
pub struct LinuxContainer {
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<Device>,
}

#[derive(Message)]
pub struct Device {
    /// The path of a `LinuxDevice`, or the name of a `CDIDevice`.
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Message)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub destination: String,
    #[prost(string, tag = "2")]
    pub r#type: String,
    #[prost(string, tag = "3")]
    pub source: String,
    #[prost(string, repeated, tag = "4")]
    pub options: Vec<String>,
}

#[derive(Message)]
pub struct ContainerAdjustment {
    #[prost(message, repeated, tag = "3")]
    pub mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "4")]
    pub env: Vec<KeyValue>,
}

#[derive(Message)]
pub struct KeyValue {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}
