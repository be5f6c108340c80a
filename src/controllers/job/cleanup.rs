//! Which of a job's pods to delete. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::names::pod_name;
use super::view::View;
use crate::api::{Duration, Kind, NodeTask, Target};
use crate::cluster::{Effect, Requeue};
use crate::pods::{ORDER_MAP_ANNOTATION, Pod, State};

const KEPT_PODS: usize = 50;
/// How long a pod that succeeded stays for its log. One that failed stays as long as its job.
const SUCCESS_KEPT: Duration = Duration::seconds(30 * 60);

/// Deletes the pods that no task needs, except for some that have ended, which stay for their logs.
pub fn delete_spare_pods(view: &View<'_>, tasks: &[NodeTask], requeue: &mut Requeue, now: Timestamp) -> Vec<Effect> {
    let needed: BTreeSet<_> = tasks.iter().map(|task| pod_name(view.job, task)).collect();
    let is_spare = |pod: &&Pod| !needed.contains(&pod.metadata.name) && !pod.metadata.is_deleting();
    let (ended, mut unwanted): (Vec<_>, Vec<_>) =
        view.pods.values().copied().filter(is_spare).partition(|pod| pod.has_ended());
    let (timeout, mut kept) = (view.job.effective_spec().pace.node_timeout, Vec::new());
    for pod in ended {
        if !pod.has_failed() && requeue.reached_or_requeue(SUCCESS_KEPT.after(exit_time(pod, timeout)), now) {
            unwanted.push(pod);
        } else {
            kept.push(pod);
        }
    }
    kept.sort_by_key(|pod| (!pod.has_failed(), pod.metadata.creation_timestamp));
    let mut deletions = Vec::new();
    for pod in unwanted.into_iter().chain(kept.into_iter().skip(KEPT_PODS)) {
        let target = Kind::POD.target(&pod.metadata);
        // The ConfigMap of a large order belongs to the job, and would otherwise stay as long as that.
        if pod.metadata.annotations.get(ORDER_MAP_ANNOTATION).is_some() {
            deletions.push(Effect::Delete(Target { kind: Kind::CONFIG_MAP, uid: String::new(), ..target.clone() }));
        }
        deletions.push(Effect::Delete(target));
    }
    deletions
}

/// The node's clock gives it, so it is kept within what the API server's clock allows.
fn exit_time(pod: &Pod, timeout: Duration) -> Timestamp {
    let created = pod.metadata.creation_timestamp;
    let exits =
        pod.containers.iter().filter_map(|it| if let State::Exited { at, .. } = it.state { Some(at) } else { None });
    exits.max().unwrap_or(created).clamp(created, timeout.after(created))
}
