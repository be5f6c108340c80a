//! A layer may have a file in a folder that it does not list. The folder then gets its owner and its mode from the
//! layers below, so such a layer cannot be unpacked without them.
//!
//! Finding those layers by reading them would inflate each a second time. So containerd is made to refuse them, with
//! [`NO_LOWER_LAYERS`]. No interface promises that it does, and so each worker first tries it on a layer of its own.

use sha2::{Digest, Sha256};
use tonic::Status;

use super::content::Content;
use super::snapshots::{NO_LOWER_LAYERS, Snapshots};
use crate::protocol::Layer;
use crate::worker::store::{Claim, Writer};

/// Whether this containerd refuses a layer that implies a folder, and for no other reason.
pub async fn are_refused(content: &Content, snapshots: &Snapshots, lease: &str) -> Result<bool, Status> {
    let mut header = tar::Header::new_ustar();
    header.set_mode(0o644);
    header.set_size(0);
    let mut archive = tar::Builder::new(Vec::new());
    // With the lease in its name, no other worker writes the same blob.
    archive.append_data(&mut header, format!("implied/{lease}"), std::io::empty())?;
    let bytes = archive.into_inner()?;
    let digest = format!("sha256:{:x}", Sha256::digest(&bytes));
    let layer = Layer {
        media_type: "application/vnd.oci.image.layer.v1.tar".to_owned(),
        size: bytes.len() as u64,
        diff_id: digest.clone(),
        chain_id: digest.clone(),
        digest,
    };
    match content.claim(lease, &layer).await? {
        Claim::Open(mut writer) => {
            writer.truncate().await?;
            writer.write(bytes.into()).await?;
            writer.commit("stowage.invalid/probe").await?;
        }
        Claim::Held => {}
        Claim::Busy => return Err(Status::unavailable("the trial layer is being written")),
    }
    let outcome = snapshots.apply_alone(lease, &layer).await;
    Ok(outcome.is_err_and(|status| is_refusal(&status)))
}

pub fn is_refusal(status: &Status) -> bool {
    status.message().contains(&format!("{NO_LOWER_LAYERS}/"))
}
