//! A task's pulls: which images are there already, which the runtime fetches, and which are left to the kubelet.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::path::Path;

use futures::StreamExt;
use tokio::sync::Mutex;

use super::copy::{self, Origin};
use super::credentials::{Keyring, PullSecrets};
use super::cri::{Inspected, Runtime};
use super::guard::Guard;
use super::kubelet_pull::KubeletPulls;
use super::log::{print_line, report, say, warn};
use super::runtime_pull::{Failure, RuntimePulls};
use super::session::{Session, clear_leases};
use super::{kept_layers, provenance, replica};
use crate::image::{Name, PullFailure, Reference};
use crate::protocol::{
    Confirmation, CopyTerms, Fault, Fetch, ImageToPull, Item, Mark, Outcome, PullTask, Reason, Record, Traffic,
};

const AT_ONCE: usize = 6;

/// What became of one image.
enum Fetched {
    Present(Inspected),
    /// The registry has confirmed what the node had.
    Unchanged(Inspected),
    Pulled(Inspected),
    Copied(Inspected, Origin),
    WouldPull,
    /// With the image that the name has now.
    LeftToKubelet(Option<Inspected>),
    /// `bytes` is its compressed size, if the pull got far enough to tell.
    NoRoom {
        fault: Fault,
        bytes: Option<u64>,
        before: Option<Inspected>,
    },
    Failed(Fault),
}

struct Pulls<'a, 's> {
    by_runtime: RuntimePulls<'a, 's>,
    /// The repositories of the node's images.
    repositories: HashSet<String>,
    /// The IDs of the node's images. A second name for one of them downloads nothing.
    held: RefCell<HashSet<String>>,
    /// Registries that have answered 429 to this task.
    rate_limited: RefCell<HashSet<String>>,
    /// The known sizes of the images that have been left to the kubelet, added up.
    promised_bytes: Cell<u64>,
    downloads: Cell<usize>,
    /// Images with a layer in common must not both count it, so they take turns.
    traffic: Mutex<Traffic>,
}

pub async fn pull(
    runtime: &Runtime,
    task: &PullTask,
    secrets: &Path,
    session: &Session<'_>,
    record: &mut Record,
) -> Result<(), Fault> {
    let kubelet = KubeletPulls::new(runtime, task, session);
    clear_leases(runtime, &task.lease_prefix, &task.images).await;
    if task.max_disk_percent.is_some() && runtime.disk().is_none() {
        let message = "the worker cannot measure the filesystem that holds the node's images, so no pull is stopped for lack of room";
        warn(record, "", Fault::new(Reason::DiskNotMeasured, message));
    }
    // The kubelet, too, goes on without a Secret that it cannot use.
    let PullSecrets { keyring, faults } = Keyring::read(secrets, &task.secrets);
    for fault in faults {
        warn(record, "", fault);
    }
    let images = runtime.images().await?;
    let names = images.iter().flat_map(|image| image.repo_tags.iter().chain(&image.repo_digests));
    let pulls = Pulls {
        by_runtime: RuntimePulls { runtime, keyring: &keyring, task, session, is_stopping: Cell::new(false) },
        repositories: names.map(|name| Name::split(name).repository()).collect(),
        held: RefCell::new(images.into_iter().map(|image| image.id).collect()),
        rate_limited: RefCell::default(),
        promised_bytes: Cell::new(0),
        downloads: Cell::new(0),
        traffic: Mutex::default(),
    };
    let mut smallest_first: Vec<_> = task.images.iter().collect();
    smallest_first.sort_by_key(|wanted| wanted.bytes);
    let fetches = smallest_first.into_iter().map(async |wanted| (wanted, pulls.fetch(wanted).await));
    let mut fetches = futures::stream::iter(fetches).buffer_unordered(AT_ONCE);
    let (mut stopped, mut for_kubelet) = (Vec::new(), Vec::new());
    let mut finish = |wanted, fetched| match fetched {
        Fetched::LeftToKubelet(before) if kubelet.is_some() => for_kubelet.push((wanted, before)),
        fetched => pulls.finish(wanted, fetched, record),
    };
    while let Some((wanted, fetched)) = fetches.next().await {
        match fetched {
            Fetched::NoRoom { bytes, .. } => stopped.push((bytes.or(wanted.bytes), wanted, fetched)),
            fetched => finish(wanted, fetched),
        }
    }
    // These may have lacked room only because they ran together, or because of the layers that are kept for peers.
    let ran_together = pulls.downloads.get() > 1;
    stopped.sort_by_key(|(bytes, wanted, _)| (bytes.unwrap_or(u64::MAX), wanted.index));
    for (_, wanted, first_try) in stopped {
        pulls.by_runtime.is_stopping.set(false);
        session.release_kept().await;
        let has_more_room = kept_layers::drop_all(runtime).await;
        finish(wanted, if ran_together || has_more_room { pulls.fetch(wanted).await } else { first_try });
    }
    if let Some(kubelet) = kubelet.filter(|_| !for_kubelet.is_empty()) {
        // The helper has its images in this order.
        for_kubelet.sort_by_key(|(wanted, _)| wanted.index);
        let mut refused = kubelet.before_helper(for_kubelet.iter().map(|(wanted, _)| *wanted)).await;
        for (wanted, before) in for_kubelet {
            let fetched = refused.remove(&wanted.index).map_or(Fetched::LeftToKubelet(before), Fetched::Failed);
            pulls.finish(wanted, fetched, record);
        }
    }
    record.summary.traffic = *pulls.traffic.lock().await;
    if let Some(fault) = sharing_warning(task, session, record) {
        warn(record, "", fault);
    }
    Ok(())
}

/// Says why a node took from the registry what it was meant to share.
fn sharing_warning(task: &PullTask, session: &Session<'_>, record: &Record) -> Option<Fault> {
    let terms = task.channel.as_ref().filter(|terms| terms.shares)?;
    let has_pulled_much = record.items.iter().any(|it| it.outcome == Outcome::Pulled && it.bytes >= terms.min_bytes);
    let may_be_large = |it: &&ImageToPull| it.bytes.is_none_or(|bytes| bytes >= terms.min_bytes);
    let has_left_much =
        task.images.iter().filter(may_be_large).any(|it| record.summary.for_kubelet.contains(&it.index));
    let message = format!("the node pulls from the registry, and not from other nodes: {}", session.problem()?);
    (has_pulled_much || has_left_much).then(|| Fault::new(Reason::SharingUnavailable, message))
}

impl Pulls<'_, '_> {
    async fn fetch(&self, wanted: &ImageToPull) -> Fetched {
        let RuntimePulls { runtime, task, session, .. } = self.by_runtime;
        let fetched = self.try_fetch(wanted).await.unwrap_or_else(Fetched::Failed);
        if let Fetched::Present(found)
        | Fetched::Unchanged(found)
        | Fetched::Pulled(found)
        | Fetched::Copied(found, _) = &fetched
        {
            let mut traffic = self.traffic.lock().await;
            traffic.add(new_traffic(runtime, wanted, found).await);
        }
        if let Fetched::Present(found) = &fetched {
            replica::make(runtime, task, session, wanted, &found.image).await;
        }
        fetched
    }

    async fn copy(&self, wanted: &ImageToPull, terms: &CopyTerms) -> Result<Fetched, Fault> {
        let RuntimePulls { runtime, task, session, .. } = self.by_runtime;
        let origin = match copy::copy(runtime, task, session, wanted, terms).await {
            Err(fault) if fault.reason == Reason::DiskFull => {
                return Ok(Fetched::NoRoom { fault, bytes: None, before: None });
            }
            outcome => outcome?,
        };
        let unlisted = || Fault::new(Reason::PullFailed, "the runtime does not list the copy");
        Ok(Fetched::Copied(look_up(runtime, &wanted.image).await?.ok_or_else(unlisted)?, origin))
    }

    async fn try_fetch(&self, wanted: &ImageToPull) -> Result<Fetched, Fault> {
        let RuntimePulls { runtime, task, .. } = self.by_runtime;
        let before = match (self.usable_image(&wanted.image).await?, task.fetch) {
            (Some(image), _) if !wanted.always || task.fetch == Fetch::Report => return Ok(Fetched::Present(image)),
            (Some(image), _) if wanted.digest.is_some() && image.digest == wanted.digest => {
                return Ok(Fetched::Present(image));
            }
            (None, Fetch::Report) => return Ok(Fetched::WouldPull),
            _ if let Some(terms) = &wanted.copy => return self.copy(wanted, terms).await,
            (before, Fetch::Leave) => return Ok(self.leave_to_kubelet(wanted, before)),
            (before, _) => before,
        };
        let registry = wanted.image.name().host;
        let downloaded = if wanted.is_rate_limited || self.rate_limited.borrow().contains(registry) {
            let message = format!("not asked for, since {registry} answers 429 Too Many Requests");
            Err(Failure::Error { fault: Fault::new(Reason::PullFailed, message), had_begun: false })
        } else {
            self.downloads.update(|count| count + 1);
            self.by_runtime.pull(wanted, before.is_some()).await
        };
        match (downloaded, before) {
            (Ok(()), before) => {
                let vanished = || Fault::new(Reason::PullFailed, "the runtime reported success, but lacks the image");
                let after = look_up(runtime, &wanted.image).await?.ok_or_else(vanished)?;
                Ok(if is_new(&after, before.as_ref()) { Fetched::Pulled(after) } else { Fetched::Unchanged(after) })
            }
            // A runtime that was nearly done finishes the pull although it was stopped.
            (Err(Failure::NoRoom { fault, bytes }), before) => match self.usable_image(&wanted.image).await? {
                Some(after) if is_new(&after, before.as_ref()) => Ok(Fetched::Pulled(after)),
                _ => Ok(Fetched::NoRoom { fault, bytes, before }),
            },
            (Err(Failure::Error { fault, had_begun }), before) => {
                if PullFailure::is_rate_limit(&fault.message) && !wanted.is_rate_limited {
                    self.rate_limited.borrow_mut().insert(registry.to_owned());
                }
                let is_for_kubelet = task.fetch == Fetch::PullOrLeave
                    && !wanted.is_rate_limited
                    && kubelet_may_succeed(fault.reason, had_begun, task.is_last_attempt);
                if !is_for_kubelet {
                    return Err(fault);
                }
                say(&format!("The runtime cannot pull {} {fault}", wanted.image));
                Ok(self.leave_to_kubelet(wanted, before))
            }
        }
    }

    /// The image of this name, unless containerd shows that parts of it are gone.
    async fn usable_image(&self, name: &Reference) -> Result<Option<Inspected>, Fault> {
        let runtime = self.by_runtime.runtime;
        let Some(found) = look_up(runtime, name).await? else { return Ok(None) };
        if let Some(containerd) = &runtime.containerd
            && !found.is_artifact
            && matches!(containerd.is_complete(&found.image.id).await, Ok(false))
        {
            say(&format!("Incomplete {name}"));
            self.held.borrow_mut().remove(&found.image.id);
            return Ok(None);
        }
        Ok(Some(found))
    }

    /// A kubelet's download cannot be stopped, so one that is known not to fit is kept from starting.
    fn leave_to_kubelet(&self, wanted: &ImageToPull, before: Option<Inspected>) -> Fetched {
        let RuntimePulls { runtime, task, session, .. } = self.by_runtime;
        // Another version may hold most of its layers. The worker then weighs those that are missing, once it knows them.
        let may_lack_little = session.peers.is_some() && self.repositories.contains(&wanted.image.name().repository());
        let bytes = wanted.bytes.filter(|_| before.is_none() && !may_lack_little).unwrap_or(0);
        let bytes = bytes.saturating_add(self.promised_bytes.get());
        match Guard::start(runtime, task).map_or(Ok(()), |guard| guard.check(bytes)) {
            Ok(()) => {
                self.promised_bytes.set(bytes);
                Fetched::LeftToKubelet(before)
            }
            Err(fault) => Fetched::NoRoom { fault, bytes: None, before },
        }
    }

    /// Each image's result also goes to the log at once, in case this worker never ends.
    fn finish(&self, wanted: &ImageToPull, fetched: Fetched, record: &mut Record) {
        let mut part = Record::default();
        part.summary.finished.insert(wanted.index);
        let was_refused = matches!(fetched, Fetched::LeftToKubelet(_) | Fetched::Failed(_));
        if was_refused && self.rate_limited.borrow().contains(wanted.image.name().host) {
            part.summary.rate_limited.insert(wanted.index);
        }
        match fetched {
            Fetched::Present(found) => report_image(&mut part, wanted, Outcome::Present, &found, None),
            Fetched::Unchanged(found) => report_image(&mut part, wanted, Outcome::Present, &found, confirmed(&found)),
            Fetched::Copied(found, origin) => {
                part.summary.bytes_pulled = found.image.bytes;
                let confirmation = (origin == Origin::Registry).then_some(Confirmation::Pending);
                report_image(&mut part, wanted, Outcome::Copied, &found, confirmation);
            }
            // Nothing shows that the tag has moved, and an image that the node has needs no room.
            Fetched::NoRoom { fault, bytes: None, before: Some(found) } => {
                let message = format!("the node has it, but its tag may have moved: {}", fault.message);
                warn(&mut part, wanted.image.as_str(), Fault::new(fault.reason, message));
                report_image(&mut part, wanted, Outcome::Present, &found, None);
            }
            Fetched::Pulled(found) => {
                if self.held.borrow_mut().insert(found.image.id.clone()) {
                    part.summary.bytes_pulled = found.image.bytes;
                }
                report_image(&mut part, wanted, Outcome::Pulled, &found, confirmed(&found));
            }
            Fetched::WouldPull => report(&mut part, Item::new(wanted.image.as_str(), Outcome::WouldPull)),
            Fetched::LeftToKubelet(before) => {
                say(&format!("Left to the kubelet {}", wanted.image));
                part.summary.for_kubelet.insert(wanted.index);
                part.summary
                    .earlier_ids
                    .extend(before.and_then(|found| Some((wanted.index, Mark::of(&found.image.id)?))));
            }
            Fetched::NoRoom { fault, .. } | Fetched::Failed(fault) => fail(&mut part, wanted, fault),
        }
        print_line(&part.to_partial_line());
        record.absorb(part);
    }
}

/// Whether a pull brought a new image: the name was not on the node before, or pointed to a different image.
fn is_new(after: &Inspected, before: Option<&Inspected>) -> bool {
    before.is_none_or(|before| before.image.id != after.image.id)
}

/// Whether a pod might pull what the runtime could not, given the node's own credentials.
///
/// No answer from a registry rules that out: some hide a private image behind `not found`, and a mirror's error can
/// hide the registry's refusal. But a download that broke off is first tried again here, where the disk is watched.
fn kubelet_may_succeed(reason: Reason, had_begun: bool, is_last_attempt: bool) -> bool {
    match reason {
        Reason::PullDenied | Reason::ImageNotFound => true,
        Reason::PullFailed => !had_begun || is_last_attempt,
        _ => false,
    }
}

/// Reports what the kubelet has pulled.
pub async fn measure(runtime: &Runtime, images: &[ImageToPull], record: &mut Record) -> Result<(), Fault> {
    let mut counted = HashSet::new();
    for wanted in images {
        let on_node = look_up(runtime, &wanted.image).await?;
        if let Some(found) = &on_node {
            record.summary.traffic.add(new_traffic(runtime, wanted, found).await);
        }
        match on_node {
            Some(found) if wanted.earlier_id.is_some() && wanted.earlier_id == Mark::of(&found.image.id) => {
                report_image(record, wanted, Outcome::Present, &found, confirmed(&found).filter(|_| wanted.always));
            }
            Some(found) => {
                // A second name for one image downloads nothing.
                let bytes = if counted.insert(found.image.id.clone()) { found.image.bytes } else { 0 };
                record.summary.bytes_pulled = record.summary.bytes_pulled.saturating_add(bytes);
                report_image(record, wanted, Outcome::Pulled, &found, confirmed(&found).filter(|_| wanted.always));
            }
            None => {
                let message =
                    "the node lacks it after the kubelet's pull: it was removed again, or a webhook renamed it";
                fail(record, wanted, Fault::new(Reason::PullFailed, message));
            }
        }
    }
    Ok(())
}

/// Only containerd tells. A count that fails is no reason to fail a pull.
async fn new_traffic(runtime: &Runtime, wanted: &ImageToPull, found: &Inspected) -> Traffic {
    let Some((containerd, since)) = runtime.containerd.as_ref().zip(wanted.counts_since) else {
        return Traffic::default();
    };
    containerd.count_new_layers(&found.image.id, since).await.unwrap_or_default()
}

/// CRI-O may have found a short name in another registry than Docker Hub. containerd would take it for an ID's start.
async fn look_up(runtime: &Runtime, name: &Reference) -> Result<Option<Inspected>, Fault> {
    let found = match runtime.image(name.as_str()).await? {
        None if runtime.containerd.is_none() && name.as_written() != name.as_str() => {
            runtime.image(name.as_written()).await?
        }
        found => found,
    };
    let Some(found) = found else { return Ok(None) };
    Ok(Some(Inspected { digest: provenance::digest_of(runtime, name, &found.image).await, ..found }))
}

fn confirmed(found: &Inspected) -> Option<Confirmation> {
    found.digest.clone().map(Confirmation::Digest)
}

fn report_image(
    record: &mut Record,
    wanted: &ImageToPull,
    outcome: Outcome,
    found: &Inspected,
    confirmation: Option<Confirmation>,
) {
    let name = wanted.image.as_str();
    // A runtime checks the platform only where an index gives it a choice.
    if let Some((built_for, node)) = found.architecture.as_deref().zip(node_architecture())
        && ![node, "unknown"].contains(&built_for)
    {
        let message = format!("it is built for {built_for}, and the node is {node}: its programs will not run there");
        warn(record, name, Fault::new(Reason::NoPlatformMatch, message));
    }
    if let Some(digest) = &found.digest {
        record.summary.note_digest(wanted.index, digest.clone());
    }
    if outcome == Outcome::Present {
        record.summary.present.insert(wanted.index);
        record.summary.earlier_ids.extend(Mark::of(&found.image.id).map(|id| (wanted.index, id)));
    }
    report(
        record,
        Item { id: found.image.id.clone(), bytes: found.image.bytes, confirmation, ..Item::new(name, outcome) },
    );
}

/// In Go's words, which images use.
fn node_architecture() -> Option<&'static str> {
    match std::env::consts::ARCH {
        "x86_64" => Some("amd64"),
        "aarch64" => Some("arm64"),
        _ => None,
    }
}

fn fail(record: &mut Record, wanted: &ImageToPull, fault: Fault) {
    say(&format!("Failed {} {fault}", wanted.image));
    record.summary.note_failed_pull(wanted.index, wanted.image.as_str(), fault);
}
