//! What a worker reports: a [`Summary`] in its termination message, and the whole [`Record`] in its log.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Disk, HeldLayers, ImageIndexes, Mark, Outcome, Reason, Traffic, VERSION, Verdict, clip};
use crate::api::{MAX_PULL_IMAGES, is_default};
use crate::image::{Reference, StoredImage};

/// The kubelet cuts a termination message at 4096 bytes.
const SUMMARY_LIMIT: usize = 4000;
const RECORD_PREFIX: &str = "record: ";
const PARTIAL_PREFIX: &str = "partial record: ";

/// Something that went wrong, as a reason and a message for users.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}: {message}")]
pub struct Fault {
    pub reason: Reason,
    pub message: String,
}

impl Fault {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason, message: clip(message.as_ref(), 600) }
    }
}

/// A fault that concerns one image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageFault {
    /// For a pull, the image's position in the job's list.
    pub index: Option<usize>,
    pub image: String,
    pub fault: Fault,
}

/// All that a job's counts depend on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Summary {
    /// What stopped the whole task.
    pub fault: Option<Fault>,
    /// In a termination message, as many as fit, and at least one.
    pub image_faults: Vec<ImageFault>,
    /// A warning about the node as a whole.
    pub warning: Option<Fault>,
    /// Warnings about single images and Secrets. In a termination message, as many as fit.
    #[serde(skip_serializing_if = "is_default")]
    pub warnings: Vec<ImageFault>,
    pub bytes_pulled: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub traffic: Traffic,
    pub bytes_freed: u64,
    pub removed: u64,
    /// Pulls that failed for good.
    pub failed: ImageIndexes,
    /// Pulls that failed, and may work later.
    pub retry: ImageIndexes,
    /// Pulls that are left to the kubelet.
    pub for_kubelet: ImageIndexes,
    /// By position, the IDs that those names have now, and those in `present`.
    pub earlier_ids: BTreeMap<usize, Mark>,
    /// Images that the node had, and that were not pulled.
    #[serde(skip_serializing_if = "is_default")]
    pub present: ImageIndexes,
    /// By position, the digests that the tags stand for on the node. It has room for those of an ImagePull.
    #[serde(skip_serializing_if = "is_default")]
    pub digests: BTreeMap<usize, String>,
    /// Pulls that have ended, one way or another.
    #[serde(skip_serializing_if = "is_default")]
    pub finished: ImageIndexes,
    /// Pulls that failed, or are left to the kubelet, because their registry answered 429.
    #[serde(skip_serializing_if = "is_default")]
    pub rate_limited: ImageIndexes,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    result: T,
}

fn encode<T: Serialize>(result: T) -> String {
    serde_json::to_string(&Versioned { version: VERSION, result }).unwrap_or_default()
}

fn decode<T: serde::de::DeserializeOwned>(json: &str) -> Option<T> {
    let message: Versioned<T> = serde_json::from_str(json).ok()?;
    (message.version == VERSION).then_some(message.result)
}

impl Summary {
    pub fn to_message(&self) -> String {
        let mut short = self.clone();
        short.image_faults.truncate(8);
        short.warnings.truncate(4);
        let mut room = 600;
        while encode(&short).len() > SUMMARY_LIMIT && room > 0 {
            if short.warnings.pop().is_some() {
                continue;
            }
            if short.image_faults.len() > 1 {
                short.image_faults.pop();
                continue;
            }
            room /= 2;
            short.earlier_ids = short.earlier_ids.into_iter().take(room / 10).collect();
            short.digests.retain(|_, digest| digest.len() <= room);
            let texts = short.image_faults.iter_mut().flat_map(|each| [&mut each.image, &mut each.fault.message]);
            let faults = short.fault.iter_mut().chain(&mut short.warning).map(|fault| &mut fault.message);
            texts.chain(faults).for_each(|text| *text = clip(text, room));
        }
        encode(&short)
    }

    pub fn from_message(message: &str) -> Option<Self> {
        decode(message)
    }

    /// `index` is the image's position in the job's list.
    pub fn note_failed_pull(&mut self, index: usize, image: &str, fault: Fault) {
        if fault.reason.is_transient() { &mut self.retry } else { &mut self.failed }.insert(index);
        self.image_faults.push(ImageFault { index: Some(index), image: image.to_owned(), fault });
    }

    /// `index` is the image's position in the job's list.
    pub fn note_digest(&mut self, index: usize, digest: String) {
        if index < MAX_PULL_IMAGES {
            self.digests.insert(index, digest);
        }
    }

    pub fn is_clean(&self) -> bool {
        self.fault.is_none() && self.image_faults.is_empty()
    }
}

/// All that a worker reports. It is the last line of its log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub summary: Summary,
    pub items: Vec<Item>,
    /// A survey's result: short IDs.
    pub candidates: Vec<String>,
    pub scanned: Vec<Scanned>,
    pub node: Option<Snapshot>,
    /// It was put together from partial lines.
    #[serde(skip)]
    pub is_partial: bool,
}

impl Record {
    /// That of a task which could not begin.
    pub fn stopped_by(fault: Fault) -> Self {
        Self { summary: Summary { fault: Some(fault), ..Summary::default() }, ..Self::default() }
    }

    /// Adds the results of some more pulls.
    pub fn absorb(&mut self, part: Self) {
        let (all, more) = (&mut self.summary, part.summary);
        all.bytes_pulled = all.bytes_pulled.saturating_add(more.bytes_pulled);
        all.traffic.add(more.traffic);
        all.image_faults.extend(more.image_faults);
        all.warnings.extend(more.warnings);
        all.earlier_ids.extend(more.earlier_ids);
        all.present.extend(more.present.iter());
        all.digests.extend(more.digests);
        all.failed.extend(more.failed.iter());
        all.retry.extend(more.retry.iter());
        all.for_kubelet.extend(more.for_kubelet.iter());
        all.finished.extend(more.finished.iter());
        all.rate_limited.extend(more.rate_limited.iter());
        self.items.extend(part.items);
    }

    /// The log line for the result of one pull.
    pub fn to_partial_line(&self) -> String {
        format!("{PARTIAL_PREFIX}{}", encode(self))
    }

    /// The pulls that have ended, from the log of a worker that has not.
    pub fn from_partial_lines(log: &str) -> Self {
        let mut all = Self { is_partial: true, ..Self::default() };
        for part in log.lines().filter_map(|line| decode(line.strip_prefix(PARTIAL_PREFIX)?)) {
            all.absorb(part);
        }
        all
    }

    pub fn to_line(&self) -> String {
        format!("{RECORD_PREFIX}{}", encode(self))
    }

    pub fn from_log(log: &str) -> Option<Self> {
        log.lines().rev().find_map(|line| line.strip_prefix(RECORD_PREFIX)).and_then(decode)
    }
}

/// What became of one image on the worker's node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub image: String,
    pub id: String,
    pub outcome: Outcome,
    pub bytes: u64,
    pub why: String,
    /// The tags besides `image` that go with it when it is removed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub other_tags: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub confirmation: Option<Confirmation>,
}

/// The registry's word on a name that a node has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Confirmation {
    /// It has just given this digest.
    Digest(String),
    /// The name was copied without it.
    Pending,
}

impl Item {
    /// With no ID, size or reason.
    pub fn new(image: &str, outcome: Outcome) -> Self {
        Self {
            image: image.to_owned(),
            id: String::new(),
            outcome,
            bytes: 0,
            why: String::new(),
            other_tags: Vec::new(),
            confirmation: None,
        }
    }
}

/// The result of one image's scan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scanned {
    pub id: String,
    pub image: String,
    pub verdict: Verdict,
}

/// The node when the work was done.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    /// When the work began, by the node's clock.
    #[serde(default)]
    pub began: Option<jiff::Timestamp>,
    /// Just before the images were listed, by the node's clock. It orders the lists of jobs that run together.
    #[serde(default)]
    pub taken: Option<jiff::Timestamp>,
    pub in_use: Vec<StoredImage>,
    pub unused: Vec<StoredImage>,
    pub disk: Option<Disk>,
    /// The names with both a tag and a digest that the node's containers were started from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pinned_tags: Vec<Reference>,
    /// By ID, the images that the kubelet will not collect, each with the policies that pin it. `None` if unknown.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pins: Option<BTreeMap<String, Vec<String>>>,
    /// The policy whose pins this worker has set, or taken away, before it listed them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pins_set_for: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cannot_pin: bool,
    /// By ID, the images of which the node has compressed layers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub layers: BTreeMap<String, HeldLayers>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub discards_layers: bool,
    /// The folder in which containerd says that it keeps its data.
    #[serde(default, skip_serializing_if = "is_default")]
    pub containerd_root: Option<String>,
}

impl Snapshot {
    /// Every image of the node, in use or not.
    pub fn images(&self) -> impl Iterator<Item = &StoredImage> {
        self.in_use.iter().chain(&self.unused)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_a_message_of_this_version_and_no_other() {
        let summary =
            Summary::from_message(r#"{"version":2,"result":{"bytesPulled":7,"failed":"2","later":true}}"#).unwrap();
        assert_eq!((summary.bytes_pulled, summary.failed.first()), (7, Some(&1)));
        for garbage in ["", "{}", "null", r#"{"version":1,"result":{}}"#, r#"{"version":2,"result":{"removed":-1}}"#] {
            assert_eq!(Summary::from_message(garbage), None, "{garbage}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_totals_always_fit(text in r#"["\\é<a]{0,700}"#, faults in 0..30usize, bytes in any::<u64>()) {
            let fault = Fault::new(Reason::PullFailed, &text);
            let all: ImageIndexes = (0..500).collect();
            let summary = Summary {
                fault: Some(fault.clone()),
                warning: Some(fault.clone()),
                warnings: vec![ImageFault { index: None, image: text.clone(), fault: fault.clone() }; faults],
                image_faults: vec![ImageFault { index: Some(499), image: text, fault }; faults],
                finished: all.clone(),
                rate_limited: all.clone(),
                bytes_pulled: bytes,
                traffic: Traffic { bytes_from_peers: bytes, bytes_from_registry: bytes },
                bytes_freed: bytes,
                removed: bytes,
                failed: all.clone(),
                retry: all.clone(),
                for_kubelet: all.clone(),
                present: all.clone(),
                earlier_ids: (0..500).map(|index| (index, Mark::of("ffffffff").unwrap())).collect(),
                digests: (0..MAX_PULL_IMAGES).map(|index| (index, format!("sha512:{:0128}", 0))).collect(),
            };
            let message = summary.to_message();
            let read = Summary::from_message(&message).unwrap();
            prop_assert!(message.len() <= SUMMARY_LIMIT);
            prop_assert_eq!((read.bytes_freed, read.failed, read.image_faults.is_empty()), (bytes, all, faults == 0));
        }

        #[test]
        fn a_record_is_found_in_any_log_and_a_cut_one_is_not(noise in "[a-z :{}\n]{0,200}", cut in 1..40usize) {
            let record = Record { candidates: vec![noise.clone()], ..Record::default() };
            let log = format!("{noise}\n{}", record.to_line());
            prop_assert_eq!(Record::from_log(&log[..log.len() - cut]), None);
            prop_assert_eq!(Record::from_log(&log), Some(record));
        }
    }
}
