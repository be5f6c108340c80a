//! Talks to a custom scanner through named pipes: candidates out, condemned images back, then `complete`.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, Mode, mkfifoat};
use serde::{Deserialize, Serialize};

use super::choose::choose;
use super::cri::Runtime;
use super::log::say;
use super::remove::node_images;
use super::usage::Usage;
use crate::protocol::{Fault, PIPES_DIR, Reason, Record, Scanned, Selection, Verdict};

#[derive(Default, Serialize, Deserialize)]
struct Offered {
    image_id: String,
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    names: Vec<String>,
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    digests: Vec<String>,
}

pub async fn relay(
    runtime: &Runtime,
    usage: &mut Usage,
    selection: &Selection,
    record: &mut Record,
) -> Result<(), Fault> {
    let node = node_images(runtime, usage, selection).await?;
    let choice = choose(&node, selection, None);
    let candidates = [choice.to_remove, choice.last_resort].concat();
    let offer = candidates.iter().map(|(image, _)| Offered {
        image_id: image.id.clone(),
        names: image.tags.clone(),
        digests: image
            .bare_digests()
            .map(str::to_owned)
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .collect(),
    });
    let offer: Vec<_> = offer.collect();
    // Opening a pipe blocks, and the pod must still answer SIGTERM.
    let talk = tokio::task::spawn_blocking(move || converse(PathBuf::from(PIPES_DIR), &offer)).await;
    let failed = |error| Fault::new(Reason::ScannerFailed, format!("the scanner broke the pipe protocol: {error}"));
    let condemned = talk.map_err(io::Error::other).flatten().map_err(failed)?;
    // Only what was offered can be condemned.
    for (image, _) in candidates {
        let is_condemned = condemned.iter().any(|reply| reply.image_id == image.id);
        let verdict = if is_condemned {
            Verdict::Condemned("the custom scanner condemned it".to_owned())
        } else {
            Verdict::Clean
        };
        say(&format!("Scanned {} {verdict:?}", image.title()));
        record.scanned.push(Scanned { id: image.id.clone(), image: image.title().to_owned(), verdict });
    }
    Ok(())
}

fn converse(folder: PathBuf, offer: &[Offered]) -> io::Result<Vec<Offered>> {
    let outbound = folder.join("collectScan");
    // A scanner of any user may open it as soon as it exists; the second call only undoes a strict umask.
    mkfifoat(CWD, &outbound, Mode::from_raw_mode(0o644))?;
    std::fs::set_permissions(&outbound, PermissionsExt::from_mode(0o644))?;
    send(&outbound, &serde_json::to_vec(offer)?)?;
    // The scanner makes this pipe and the next itself, and fails if they exist.
    let inbound = folder.join("scanErase");
    while !inbound.exists() {
        std::thread::sleep(Duration::from_millis(50));
    }
    let reply: Option<Vec<Offered>> = serde_json::from_slice(&std::fs::read(inbound)?)?;
    let farewell = folder.join("eraseCompleteScan");
    if farewell.exists() {
        send(&farewell, b"complete")?;
    }
    Ok(reply.unwrap_or_default())
}

fn send(pipe: &Path, message: &[u8]) -> io::Result<()> {
    std::fs::OpenOptions::new().write(true).open(pipe)?.write_all(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays a scanner that gives this reply, and returns the IDs that the worker took from it.
    fn answered(reply: &str) -> io::Result<Vec<String>> {
        let folder = tempfile::tempdir().unwrap();
        let (path, pipe) = (folder.path().to_owned(), |name| folder.path().join(name));
        mkfifoat(CWD, pipe("eraseCompleteScan"), Mode::RWXU).unwrap();
        let offer = [Offered { image_id: "a".into(), names: vec!["app:1".into()], digests: Vec::new() }];
        let worker = std::thread::spawn(move || converse(path, &offer));
        while !pipe("collectScan").exists() {
            std::thread::yield_now();
        }
        assert_eq!(std::fs::read_to_string(pipe("collectScan")).unwrap(), r#"[{"image_id":"a","names":["app:1"]}]"#);
        mkfifoat(CWD, pipe("scanErase"), Mode::RWXU).unwrap();
        send(&pipe("scanErase"), reply.as_bytes()).unwrap();
        let farewell = pipe("eraseCompleteScan");
        let farewell = std::thread::spawn(move || std::fs::read_to_string(farewell).unwrap());
        let condemned = worker.join().unwrap()?;
        assert_eq!(farewell.join().unwrap(), "complete");
        Ok(condemned.into_iter().map(|image| image.image_id).collect())
    }

    #[test]
    fn reads_each_form_of_reply() {
        assert_eq!(answered(r#"[{"image_id": "a", "names": null, "score": 9}]"#).unwrap(), ["a"]);
        assert_eq!(answered("null\n").unwrap(), [""; 0]);
        for broken in ["", r#"[{"image_id": "a"}"#, r#"["a"]"#] {
            assert!(answered(broken).is_err(), "{broken}");
        }
    }
}
