//! Generates the gRPC clients from `proto/`, and for tests the servers. protox stands in for protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["cri.proto", "containers.proto", "content.proto", "images.proto", "leases.proto", "snapshots.proto"];
    tonic_prost_build::configure()
        .build_transport(false)
        .server_mod_attribute(".", "#[cfg(test)]")
        // Layers pass through without being copied.
        .bytes(".containerd.services.content.v1")
        // It holds passwords.
        .skip_debug([".runtime.v1.AuthConfig"])
        .compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}
