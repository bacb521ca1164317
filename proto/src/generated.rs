//! The messages that are generated from `protos/`, and the methods that take them.

#![allow(missing_docs, reason = "the .proto files are the documentation")]

pub mod perfetto {
    include!(concat!(env!("OUT_DIR"), "/perfetto.rs"));
}

pub mod pprof {
    include!(concat!(env!("OUT_DIR"), "/perftools.profiles.rs"));
}

pub mod parca {
    include!(concat!(env!("OUT_DIR"), "/parca.profilestore.v1alpha1.rs"));

    /// The gRPC method.
    pub const WRITE_RAW: &str = "/parca.profilestore.v1alpha1.ProfileStoreService/WriteRaw";
}

pub mod pyroscope {
    include!(concat!(env!("OUT_DIR"), "/push.v1.rs"));

    /// The Connect method.
    pub const PUSH: &str = "/push.v1.PusherService/Push";
}

pub mod otlp {
    include!(concat!(env!("OUT_DIR"), "/otlp.rs"));

    /// The gRPC method.
    pub const EXPORT: &str =
        "/opentelemetry.proto.collector.profiles.v1development.ProfilesService/Export";
    /// The path for HTTP.
    pub const HTTP_PATH: &str = "/v1development/profiles";
}

pub mod rpc {
    include!(concat!(env!("OUT_DIR"), "/rpc.rs"));
}
