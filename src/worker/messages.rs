//! The gRPC messages and clients that `build.rs` generates from `proto/`: CRI's here, and containerd's own below.

#![allow(clippy::all, reason = "the code is generated")]

tonic::include_proto!("runtime.v1");

impl std::fmt::Debug for AuthConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("AuthConfig(hidden)")
    }
}

/// Protobuf's `Timestamp`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
pub struct Time {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

impl From<Time> for jiff::Timestamp {
    fn from(time: Time) -> Self {
        Self::new(time.seconds, time.nanos).unwrap_or_default()
    }
}

/// containerd's `Mount`.
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct SnapshotMount {
    #[prost(string, tag = "1")]
    pub r#type: String,
    #[prost(string, tag = "2")]
    pub source: String,
    #[prost(string, tag = "3")]
    pub target: String,
    #[prost(string, repeated, tag = "4")]
    pub options: Vec<String>,
}

pub mod introspection {
    tonic::include_proto!("containerd.services.introspection.v1");
}

pub mod diff {
    tonic::include_proto!("containerd.services.diff.v1");
}

pub mod containers {
    tonic::include_proto!("containerd.services.containers.v1");
}

pub mod content {
    tonic::include_proto!("containerd.services.content.v1");
}

pub mod images {
    tonic::include_proto!("containerd.services.images.v1");
}

pub mod leases {
    tonic::include_proto!("containerd.services.leases.v1");
}

pub mod snapshots {
    tonic::include_proto!("containerd.services.snapshots.v1");
}
