//! What a workload's own pods are doing about an ImagePull's images. Pure.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;

use crate::api::Duration;
use crate::cluster::Requeue;
use crate::image::{Fingerprint, Reference};
use crate::protocol::Fault;
use crate::tenants::{AppPod, ImageOfPod, Scheduling};

/// How long a rollout has to bring its first pod to a node. An old pod may take 30 s to stop before that.
const FIRST_POD: Duration = Duration::seconds(45);

/// Why an ImagePull's helpers wait.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hold {
    /// The rollout is about to bring a pod to a node.
    FirstPod,
    /// That pod is pulling, and the other nodes take the layers from it.
    Download,
    /// The rollout has pods to create, and a helper could take their quota.
    Quota,
}

impl Hold {
    pub fn cause(self) -> &'static str {
        match self {
            Self::FirstPod | Self::Download => "the workload's own first pod downloads the images for all nodes",
            Self::Quota => "the rollout's pods go before any helper, since the namespace has a ResourceQuota",
        }
    }
}

/// The pods of one workload, seen for one list of images.
pub struct Rollout<'a> {
    pods: &'a [Arc<AppPod>],
    images: Vec<Fingerprint>,
    /// How many pods with these images the workload's controller is to make by itself.
    expected: usize,
}

impl<'a> Rollout<'a> {
    pub fn new(pods: &'a [Arc<AppPod>], images: &[Reference], expected: usize) -> Self {
        Self { pods, images: images.iter().map(Reference::fingerprint).collect(), expected }
    }

    /// The pods that name all of the images.
    fn new_pods(&self) -> impl Iterator<Item = &'a AppPod> {
        self.pods.iter().map(|pod| &**pod).filter(|pod| pod.is_for(&self.images))
    }

    fn has_images(&self, pod: &AppPod) -> bool {
        self.images.iter().all(|image| matches!(pod.image(*image), Some(ImageOfPod::Pulled { .. })))
    }

    pub fn pods_with_images(&self) -> impl Iterator<Item = &'a AppPod> {
        self.new_pods().filter(|pod| self.has_images(pod))
    }

    /// The nodes that have any of the workload's pods, whatever its images.
    pub fn nodes(&self) -> BTreeSet<&'a str> {
        self.pods.iter().filter_map(|pod| pod.node()).collect()
    }

    /// The nodes whose kubelets are downloading the images for a pod, or are about to.
    pub fn pulling_nodes(&self) -> BTreeSet<&'a str> {
        self.new_pods().filter(|pod| !self.has_images(pod) && !pod.runs_a_container).filter_map(AppPod::node).collect()
    }

    /// The pods that cannot pull one of the images, each with the kubelet's words.
    pub fn failures(&self) -> impl Iterator<Item = (&'a AppPod, &'a Fault)> {
        self.pods.iter().filter(|pod| !pod.is_deleting).filter_map(|pod| {
            self.images.iter().find_map(|image| match pod.image(*image)? {
                ImageOfPod::Failed(fault) => Some((&**pod, &**fault)),
                ImageOfPod::Awaited | ImageOfPod::Pulled { .. } => None,
            })
        })
    }

    pub fn lacks_nodes(&self) -> bool {
        self.pods.iter().any(|pod| pod.waits_for_a_node())
    }

    /// Why helpers have to wait, for a pull that `began` then. After `patience` they go ahead whatever the pods do.
    pub fn hold(
        &self,
        has_quota: bool,
        began: Timestamp,
        patience: Duration,
        requeue: &mut Requeue,
        now: Timestamp,
    ) -> Option<Hold> {
        if self.expected == 0 || self.failures().next().is_some() {
            return None;
        }
        let is_on_its_way = |pod: &AppPod| pod.scheduling == Scheduling::Queued;
        let is_pod_coming = self.new_pods().next().is_none() || self.new_pods().any(is_on_its_way);
        let for_pod = match self.pods_with_images().next() {
            Some(_) => None,
            None if !self.pulling_nodes().is_empty() => Some(Hold::Download),
            None if is_pod_coming && !requeue.reached_or_requeue(FIRST_POD.after(began), now) => Some(Hold::FirstPod),
            None => None,
        };
        let for_quota = (has_quota && self.new_pods().count() < self.expected).then_some(Hold::Quota);
        for_pod.or(for_quota).filter(|_| !requeue.reached_or_requeue(patience.after(began), now))
    }
}
