//! The gRPC messages and clients that `build.rs` generates from `proto/`: CRI's here, and containerd's own below.

#![allow(clippy::all, reason = "the code is generated")]

tonic::include_proto!("runtime.v1");

impl std::fmt::Debug for AuthConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("AuthConfig(hidden)")
    }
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
