//! What admission makes of workloads' pod templates, as dry runs have shown it.

use jiff::Timestamp;
use serde_json::Value;

use super::workload::Workload;
use crate::api::{Duration, Kind, Owner};
use crate::cluster::ApiClient;
use crate::image::Fingerprint;
use crate::tenants::{Admission, PodSet, pod_from};

/// A dry run that was refused is repeated after this, if the workload still waits.
const ASK_AGAIN: Duration = Duration::seconds(10);

/// The dry runs of one workload's pod sets.
#[derive(Clone, Debug, Default)]
pub struct DryRuns {
    uid: String,
    generation: i64,
    /// Set if any of them was refused.
    refused: Option<Timestamp>,
    /// Only those whose pods differ from their template.
    pod_sets: Vec<AdmittedPodSet>,
}

#[derive(Clone, Debug)]
struct AdmittedPodSet {
    name: Box<str>,
    /// The template's images.
    written: Box<[Fingerprint]>,
    admission: Admission,
}

fn fingerprints(pod_set: &PodSet) -> Box<[Fingerprint]> {
    pod_set.images().map(Fingerprint::of).collect()
}

impl DryRuns {
    /// `admissions` has one for each of the workload's pod sets, which is `None` if its dry run was refused.
    pub fn new(
        workload: &Workload,
        admissions: Vec<Option<Admission>>,
        earlier: Option<&Self>,
        now: Timestamp,
    ) -> Self {
        let meta = &workload.metadata;
        let refused = admissions.iter().any(Option::is_none).then_some(now);
        let earlier = earlier.filter(|earlier| earlier.uid == meta.uid).map_or(&[][..], |earlier| &earlier.pod_sets);
        let admitted = |(pod_set, admission): (&PodSet, Option<Admission>)| match admission {
            Some(admission) if admission == Admission::default() => None,
            Some(admission) => {
                Some(AdmittedPodSet { name: pod_set.name.clone(), written: fingerprints(pod_set), admission })
            }
            None => earlier.iter().find(|it| it.name == pod_set.name).cloned(),
        };
        let pod_sets = workload.pod_sets.iter().zip(admissions).filter_map(admitted).collect();
        Self { uid: meta.uid.clone(), generation: meta.generation, refused, pod_sets }
    }

    /// The cache keeps too little of a template for webhooks to go by, so the workload is read whole.
    pub async fn admit(
        api: &ApiClient,
        kind: Kind,
        workload: &Workload,
        owner: Option<&Owner>,
    ) -> Vec<Option<Admission>> {
        let meta = &workload.metadata;
        let stored = api.get_raw(kind, &meta.namespace, &meta.name).await.ok().flatten();
        let stored: Value = stored.and_then(|stored| stored.decode().ok()).unwrap_or_default();
        let mut admissions = Vec::new();
        for (index, pod_set) in workload.pod_sets.iter().enumerate() {
            admissions.push(match stored["spec"]["podSets"].get(index).filter(|it| it["name"] == *pod_set.name) {
                _ if pod_set.opted_out => Some(Admission::default()),
                Some(stored) => {
                    Admission::of_dry_run(api, &pod_from(&stored["template"], &meta.namespace, owner)).await
                }
                None => None,
            });
        }
        admissions
    }

    /// All images that admission has given the workload's pods.
    pub fn images(&self) -> impl Iterator<Item = &str> {
        self.pod_sets.iter().flat_map(|it| it.admission.images.iter().flatten()).map(String::as_str)
    }

    pub fn is_of(&self, workload: &Workload) -> bool {
        self.uid == workload.metadata.uid
    }

    pub fn is_current(&self, workload: &Workload, now: Timestamp) -> bool {
        self.generation == workload.metadata.generation && self.refused.is_none_or(|time| now < ASK_AGAIN.after(time))
    }

    /// What admission makes of `spec`, which is the present form of the pod set of this name.
    pub fn admission_of(&self, name: &str, spec: &PodSet) -> Option<&Admission> {
        self.pod_sets.iter().find(|it| *it.name == *name && it.written == fingerprints(spec)).map(|it| &it.admission)
    }
}
