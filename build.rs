//! Generates the gRPC clients from `proto/`, and for tests the servers. protox stands in for protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["containers", "content", "cri", "diff", "images", "introspection", "leases", "snapshots"]
        .map(|it| format!("{it}.proto"));
    tonic_prost_build::configure()
        .build_transport(false)
        .server_mod_attribute(".", "#[cfg(test)]")
        // Layers pass through without being copied.
        .bytes(".containerd.services.content.v1")
        .extern_path(".stowage.Time", "crate::worker::messages::Time")
        .extern_path(".containerd.types.Mount", "crate::worker::messages::SnapshotMount")
        // It holds passwords.
        .skip_debug([".runtime.v1.AuthConfig"])
        .compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}
