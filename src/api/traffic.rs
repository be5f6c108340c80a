//! Where the layers that reached nodes have come from.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ImageJob, is_default, text};

/// Each layer counts once for each node on which it became a part of an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(description = "")]
pub struct Traffic {
    /// The compressed layers that nodes took from each other and used, and that registries were spared.
    #[serde(skip_serializing_if = "is_default")]
    pub bytes_from_peers: u64,
    /// Those that they downloaded from registries, also where a pod's own pull did that meanwhile.
    #[serde(skip_serializing_if = "is_default")]
    pub bytes_from_registry: u64,
}

impl Traffic {
    pub fn add(&mut self, more: Self) {
        // The API server stores signed numbers.
        let sum = |total: u64, more: u64| total.saturating_add(more).min(i64::MAX.cast_unsigned());
        self.bytes_from_peers = sum(self.bytes_from_peers, more.bytes_from_peers);
        self.bytes_from_registry = sum(self.bytes_from_registry, more.bytes_from_registry);
    }
}

/// What an owner's total includes of each of its jobs that still exists. It is written together with that total, so a
/// restart counts nothing twice.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CountedJobs(BTreeMap<String, Traffic>);

impl CountedJobs {
    /// Adds to `total` what these jobs, which are all of the owner's, have done since the last call.
    pub fn update<'a>(&mut self, total: &mut Traffic, jobs: impl Iterator<Item = &'a ImageJob>) {
        let earlier = std::mem::take(&mut self.0);
        for job in jobs {
            let Some(now) = job.status.as_ref().map(|it| it.traffic).filter(|it| !is_default(it)) else { continue };
            let key = text::digest(&[&job.metadata.uid, &job.metadata.name], 8);
            let before = earlier.get(&key).copied().unwrap_or_default();
            total.add(Traffic {
                bytes_from_peers: now.bytes_from_peers.saturating_sub(before.bytes_from_peers),
                bytes_from_registry: now.bytes_from_registry.saturating_sub(before.bytes_from_registry),
            });
            self.0.insert(key, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from_json;

    #[test]
    fn each_byte_counts_once_however_often_its_job_is_seen_and_after_that_has_gone() {
        let (mut counted, mut total) = (CountedJobs::default(), Traffic::default());
        for (jobs, expected) in [
            (&[("a", 5)][..], 5),
            (&[("a", 5), ("b", 0)], 5),
            (&[("a", 7), ("b", 1)], 8),
            (&[("b", 1)], 8),
            (&[], 8),
            (&[("c", 2)], 10),
        ] {
            let job = |(uid, bytes): &(&str, u64)| {
                from_json(
                    json!({"metadata": {"uid": uid}, "status": {"bytesFromPeers": bytes, "bytesFromRegistry": 2 * bytes}}),
                )
            };
            counted.update(&mut total, jobs.iter().map(job).collect::<Vec<ImageJob>>().iter());
            counted = from_json(json!(counted));
            assert_eq!(total, Traffic { bytes_from_peers: expected, bytes_from_registry: 2 * expected }, "{jobs:?}");
        }
        assert_eq!(counted.0.len(), 1);
    }
}
