//! Which of a job's pods to delete, and which to let run on. Pure.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::json;

use super::names::{companion_name, pod_name};
use super::view::View;
use crate::api::{Duration, ImageJob, Kind, NodeTask, Target};
use crate::cluster::{Effect, Requeue};
use crate::context::ClusterState;
use crate::limits::Work;
use crate::pods::{HELPER, MANAGER_ANNOTATION, ORDER_MAP_ANNOTATION, Pod, State};

const KEPT_PODS: usize = 50;
/// How long a pod that succeeded stays for its log. One that failed stays as long as its job.
const SUCCESS_KEPT: Duration = Duration::seconds(30 * 60);
/// How long after its job's end a worker that served has to free its layers and exit.
const LEAVING: Duration = Duration::seconds(15);

/// `job_end` is when the job finished, if it has.
pub fn tidy_pods(
    view: &View<'_>,
    tasks: &[NodeTask],
    job_end: Option<Timestamp>,
    requeue: &mut Requeue,
    now: Timestamp,
) -> Vec<Effect> {
    let names = |task| [Some(pod_name(view.job, task)), companion_name(view.job, task)];
    let needed: BTreeSet<_> = tasks.iter().flat_map(names).flatten().collect();
    let (mut effects, mut spare) = (Vec::new(), Vec::new());
    for pod in view.pods.values().copied().filter(|pod| !pod.metadata.is_deleting()) {
        let is_labelled = Work::of_worker(&pod.metadata) == Work::Serve;
        let may_serve = pod.is_live() && (is_labelled || view.reports.workers.landed.contains_key(&pod.metadata.uid));
        if pod.role() == HELPER {
            // It may hold a part of the team's ResourceQuota, and its log says nothing.
            effects.extend((!needed.contains(&pod.metadata.name)).then(|| force_delete(pod)));
        } else if needed.contains(&pod.metadata.name) {
            effects.extend(point_at_this_manager(view, pod));
        } else if may_serve && !job_end.is_some_and(|end| requeue.reached_or_requeue(LEAVING.after(end), now)) {
            effects.extend(point_at_this_manager(view, pod));
            effects.extend((!is_labelled).then(|| label_as_serving(pod)));
        } else {
            spare.push(pod);
        }
    }
    effects.extend(delete_spare_pods(view, spare, requeue, now));
    effects
}

/// Deletes the helpers that name a job of this name, and that no such job has made. A helper belongs to its job's
/// requester, so the garbage collector does not take it with the job.
pub fn stray_helpers(state: &ClusterState, name: &str) -> Vec<Effect> {
    let job = state.jobs.get(name).filter(|job| !job.metadata.is_deleting());
    let is_stray = |pod: &&Arc<Pod>| {
        let meta = &pod.metadata;
        let is_its_own = |job: &Arc<ImageJob>| {
            pod.works_for(&job.metadata) && job.request().is_some_and(|it| it.namespace == meta.namespace)
        };
        pod.job().is_some_and(|job| job.name == name)
            && pod.role() == HELPER
            && !meta.is_deleting()
            && !job.is_some_and(is_its_own)
    };
    let may_delete = state.settings.makes_helpers() && !state.jobs.is_stale();
    state.pods.values().filter(|_| may_delete).filter(is_stray).map(|pod| force_delete(pod)).collect()
}

fn force_delete(pod: &Pod) -> Effect {
    Effect::ForceDelete(Kind::POD.target(&pod.metadata))
}

/// For a worker that an earlier manager started.
fn point_at_this_manager(view: &View<'_>, pod: &Pod) -> Option<Effect> {
    let (old, new) = (pod.metadata.annotations.get(MANAGER_ANNOTATION)?, view.settings.endpoint.as_ref()?);
    let patch = || json!({"metadata": {"annotations": {MANAGER_ANNOTATION: new}}});
    (old != new && pod.is_live()).then(|| Effect::Patch(Kind::POD.target(&pod.metadata), patch()))
}

/// From then on it counts against neither `parallelism` nor `maxNodes`, and gives way to other tasks.
fn label_as_serving(pod: &Pod) -> Effect {
    let (key, value) = Work::Serve.label();
    Effect::Patch(Kind::POD.target(&pod.metadata), json!({"metadata": {"labels": {key: value}}}))
}

/// Some of those that have ended stay for their logs.
fn delete_spare_pods(view: &View<'_>, spare: Vec<&Pod>, requeue: &mut Requeue, now: Timestamp) -> Vec<Effect> {
    let (ended, mut unwanted): (Vec<_>, Vec<_>) = spare.into_iter().partition(|pod| pod.has_ended());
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
