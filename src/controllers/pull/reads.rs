//! Reads what no cache holds for an ImagePull: its workload, what admission makes of its pods, and which nodes are idle.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodSpec;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::view::Reads;
use crate::api::{AppKind, Duration, ImagePull, text};
use crate::cluster::Error;
use crate::context::Context;
use crate::pods::{HELPER, Identity, KubeletPod, Launcher, Pod, PullContainer};
use crate::tenants::{Admission, App, least_resources, pod_from};

/// While something is wrong, admission is asked again this often, since a team may have put it right.
const ASK_AGAIN: Duration = Duration::seconds(10);
/// A retry needs only one busy node, and tenants decide how many retries there are.
const MAX_IDLE_CHECKS: usize = 100;

/// Keeps the results of dry runs, so that there is one for each template.
#[derive(Default)]
pub struct Reader {
    /// By the ImagePull's key.
    dry_runs: Mutex<BTreeMap<String, BTreeMap<PodKind, DryRun>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PodKind {
    Workload,
    Plain,
}

#[derive(Clone)]
struct DryRun {
    /// A hash of the pod.
    pod: String,
    time: Timestamp,
    admission: Option<Admission>,
}

impl Reader {
    pub fn forget(&self, key: &str) {
        self.dry_runs.lock().remove(key);
    }

    pub async fn read(&self, shared: &Context, pull: &ImagePull) -> Result<Reads, Error> {
        let mut reads = Reads::default();
        if let Some(wanted) = &pull.spec.workload {
            // The caches keep only hashes of workloads' images, so this one is read whole.
            let namespace = &pull.metadata.namespace;
            let Some(stored) = shared.api.get_raw(wanted.kind.kind(), namespace, &wanted.name).await? else {
                return Ok(reads);
            };
            let app = match stored.decode::<App>() {
                Ok(app) if wanted.kind == AppKind::DaemonSet => app.with_daemon_tolerations(),
                Ok(app) => app,
                Err(error) => return Ok(Reads { app: Some(Err(error.to_string())), ..reads }),
            };
            if pull.spec.node_limit.is_some() {
                let note = |pod: Pod| reads.running_on.extend((!pod.is_finished()).then_some(pod.node));
                shared.api.for_each_pod_in(namespace, &app.pod_labels, note).await?;
            }
            let owner = wanted.kind.kind().reference(&app.metadata);
            let pod = pod_from(App::template_in(&stored.decode()?), namespace, Some(&owner));
            reads.workload_pod = self.admit(shared, pull, PodKind::Workload, &pod).await;
            reads.app = Some(Ok(app));
        }
        if let Some(pod) = plain_pod(shared, pull, reads.app.as_ref().and_then(|app| app.as_ref().ok())) {
            reads.plain_pod = self.admit(shared, pull, PodKind::Plain, &pod).await;
        }

        let progress = &pull.status.progress;
        if progress.retry_time.is_some_and(|due| due <= Duration::seconds(1).after(Timestamp::now())) {
            let nodes = shared.nodes.all();
            let failed =
                nodes.values().filter(|it| progress.failed.contains(&it.uid) || progress.cold.contains(&it.uid));
            let names = failed.take(MAX_IDLE_CHECKS).map(|node| node.name.clone()).collect();
            drop(nodes);
            reads.idle_nodes = shared.activity.idle_among(names, &shared.api).await;
        }
        Ok(reads)
    }

    async fn admit(&self, shared: &Context, pull: &ImagePull, kind: PodKind, pod: &Value) -> Option<Admission> {
        let key = pull.metadata.key();
        let hash = text::digest(&[&pull.metadata.uid, &pod.to_string()], 16);
        let earlier = self.dry_runs.lock().get(&key).and_then(|runs| runs.get(&kind)).cloned();
        let earlier = earlier.filter(|run| run.pod == hash);
        if let Some(run) = &earlier
            && (pull.status.failures.is_empty() || Timestamp::now() < ASK_AGAIN.after(run.time))
        {
            return run.admission.clone();
        }
        let admission = Admission::of_dry_run(&shared.api, pod).await.or(earlier.and_then(|run| run.admission));
        let run = DryRun { pod: hash, time: Timestamp::now(), admission: admission.clone() };
        self.dry_runs.lock().entry(key).or_default().insert(kind, run);
        admission
    }
}

/// A pod of the ImagePull's own images, if it has images or secrets of its own. It names no secret, since admission
/// adds those of the service account only to such a pod.
fn plain_pod(shared: &Context, pull: &ImagePull, app: Option<&App>) -> Option<Value> {
    let spec = &pull.spec;
    let namespace = &pull.metadata.namespace;
    let mut images: Vec<_> = spec.images.iter().map(|image| image.as_written()).collect();
    if images.is_empty() && !spec.image_pull_secrets.is_empty() {
        images.extend(app?.pod_set.images().next());
    }
    images.first()?;
    let resources = least_resources(&shared.tenants.limits.all(), namespace, images.len());
    let puller =
        |image: &str| PullContainer { image: image.to_owned(), always: false, resources: Some((&resources).into()) };
    let own_account = spec.service_account_name.clone().filter(|name| !name.is_empty());
    let service_account_name = own_account.or(app.map(|app| app.pod_set.access.account.to_string()));
    let name = text::child_name(&[&pull.metadata.name, "dry-run"], &[&pull.metadata.uid]);
    let owners = vec![crate::api::Kind::IMAGE_PULL.foreign_controller(&pull.metadata)];
    let pod = KubeletPod {
        identity: Identity { name, namespace: namespace.clone(), role: HELPER, owners, labels: Vec::new() },
        pullers: images.into_iter().map(puller).collect(),
        launcher: Launcher::Missing,
        secrets: &[],
        placement: PodSpec { service_account_name, ..PodSpec::default() },
        guard: None,
    };
    Some(json!(pod.build(&shared.eraser.settings())))
}
