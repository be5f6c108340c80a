//! Pins, which are labels on containerd's image records. CRI reports them, and the kubelet then spares the image.

use std::collections::{BTreeMap, BTreeSet};

use tonic::Status;

use super::client::Containerd;
use crate::worker::grpc::{call, found, request};
use crate::worker::messages::images::images_client::ImagesClient;
use crate::worker::messages::images::{Descriptor, FieldMask, ImageRecord, ListRequest, UpdateRequest};

/// The label that containerd reads.
const PIN_LABEL: &str = "io.cri-containerd.pinned";
const PINNED: &str = "pinned";
/// On every record that a policy pins. Its value says who set [`PIN_LABEL`], which only that party may remove.
const OWNER_LABEL: &str = "stowage.dev/pin-owner";
const STOWAGE: &str = "stowage";
const SOMEONE_ELSE: &str = "other";
/// Followed by a policy's name. With a label each, two policies' workers cannot undo each other's change.
const POLICY_LABEL: &str = "stowage.dev/pinned-by.";

/// Labels to set. `None` deletes one.
type Changes = Vec<(String, Option<&'static str>)>;

impl Containerd {
    /// The policies that pin each record, by the record's name.
    pub async fn pins(&self) -> Result<BTreeMap<String, Vec<String>>, Status> {
        Ok(self.pinned_records().await?.into_iter().map(|record| (record.name.clone(), policies(&record))).collect())
    }

    /// Makes the records with these names the only ones that `policy` pins. Returns whether each record that it has
    /// changed is pinned now.
    pub async fn set_pins(&self, policy: &str, names: &BTreeSet<String>) -> Result<BTreeMap<String, bool>, Status> {
        let (own_label, mut is_pinned) = (format!("{POLICY_LABEL}{policy}"), BTreeMap::new());
        for name in names {
            let Some(record) = self.record(name).await? else { continue };
            let mut changes = vec![(own_label.clone(), Some("true"))];
            changes.retain(|(label, _)| !record.labels.contains_key(label));
            changes.extend(corrections(&record, true));
            is_pinned.extend(self.relabel(name, changes).await?.map(|record| (record.name, true)));
        }
        for record in self.pinned_records().await? {
            let is_stale = record.labels.contains_key(&own_label) && !names.contains(&record.name);
            let changes = is_stale.then(|| (own_label.clone(), None));
            let mut record = self.relabel(&record.name, changes.into_iter().collect()).await?.unwrap_or(record);
            // Another policy's worker may label the record in between, so each reply is checked in turn.
            for _ in 0..3 {
                let changes = corrections(&record, !policies(&record).is_empty());
                let Some(changed) = self.relabel(&record.name, changes).await? else { break };
                is_pinned.insert(changed.name.clone(), changed.labels.contains_key(PIN_LABEL));
                record = changed;
            }
        }
        Ok(is_pinned)
    }

    async fn pinned_records(&self) -> Result<Vec<ImageRecord>, Status> {
        let list = request(ListRequest { filters: vec![format!("labels.{OWNER_LABEL:?}")] });
        Ok(call(ImagesClient::new(self.channel.clone()).list(list)).await?.images)
    }

    /// Returns the record as it is now, unless there was nothing to change or it has gone.
    async fn relabel(&self, name: &str, changes: Changes) -> Result<Option<ImageRecord>, Status> {
        if changes.is_empty() {
            return Ok(None);
        }
        let paths = changes.iter().map(|(label, _)| format!("labels.{label}")).collect();
        let labels = changes.into_iter().filter_map(|(label, value)| Some((label, value?.to_owned()))).collect();
        // containerd crashes on a record with no target. The mask keeps this empty one from being stored.
        let image = Some(ImageRecord { name: name.to_owned(), labels, target: Some(Descriptor::default()) });
        let update = request(UpdateRequest { image, update_mask: Some(FieldMask { paths }) });
        Ok(found(call(ImagesClient::new(self.channel.clone()).update(update)).await)?.and_then(|reply| reply.image))
    }
}

fn policies(record: &ImageRecord) -> Vec<String> {
    let sorted: BTreeSet<_> = record.labels.keys().filter_map(|label| label.strip_prefix(POLICY_LABEL)).collect();
    sorted.into_iter().map(str::to_owned).collect()
}

/// What makes the record's pin agree with whether any policy wants it.
fn corrections(record: &ImageRecord, is_wanted: bool) -> Changes {
    let label = |key| record.labels.get(key).map(String::as_str);
    let changes: &[_] = match (is_wanted, label(PIN_LABEL) == Some(PINNED), label(OWNER_LABEL)) {
        (true, false, _) => &[(PIN_LABEL, Some(PINNED)), (OWNER_LABEL, Some(STOWAGE))],
        (true, true, None) => &[(OWNER_LABEL, Some(SOMEONE_ELSE))],
        (false, _, Some(STOWAGE)) => &[(PIN_LABEL, None), (OWNER_LABEL, None)],
        (false, _, Some(_)) => &[(OWNER_LABEL, None)],
        (true, true, Some(_)) | (false, _, None) => &[],
    };
    changes.iter().map(|(key, value)| ((*key).to_owned(), *value)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_that_was_there_before_stays_and_one_of_stowages_goes() {
        for was_pinned in [false, true] {
            let before = was_pinned.then(|| (PIN_LABEL.to_owned(), PINNED.to_owned()));
            let mut record = ImageRecord { labels: before.into_iter().collect(), ..ImageRecord::default() };
            let untouched = record.clone();
            for is_wanted in [true, true, false, false] {
                for (label, value) in corrections(&record, is_wanted) {
                    record.labels.remove(&label);
                    record.labels.extend(value.map(|value| (label, value.to_owned())));
                }
                assert_eq!(record.labels.contains_key(PIN_LABEL), is_wanted || was_pinned);
            }
            assert_eq!(record, untouched);
        }
    }
}
