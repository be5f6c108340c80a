//! Reads what no cache holds for an ImagePull: its workload and that one's pods, what admission makes of those, the
//! namespace's quota, and which nodes are idle.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PodSpec, ResourceQuota};
use kube::api::ListParams;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::view::Reads;
use crate::api::{AppKind, AppReference, Duration, ImagePull, Store, text};
use crate::cluster::{Error, with_timeout};
use crate::context::Context;
use crate::image::Fingerprint;
use crate::pods::{HELPER, Identity, KubeletPod, Launcher, Pod, PullContainer};
use crate::tenants::{Admission, App, AppPod, least_resources, pod_from};

/// While something is wrong, admission is asked again this often, since a team may have put it right.
const ASK_AGAIN: Duration = Duration::seconds(10);
/// A retry needs only one busy node, and tenants decide how many retries there are.
const MAX_IDLE_CHECKS: usize = 100;

/// A list of this many pods or more serves for a while, which is longer for each pod.
const MANY_PODS: usize = 100;
const LIST_LIFE_PER_POD_MS: u64 = 5;

/// Keeps the results of dry runs, so that there is one for each template, and the pods of large workloads.
#[derive(Default)]
pub struct Reader {
    /// By the ImagePull's key.
    dry_runs: Mutex<BTreeMap<(String, PodKind), DryRun>>,
    /// By the same, each with its expiry.
    pod_lists: Mutex<BTreeMap<String, (Store<AppPod>, Timestamp)>>,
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
        self.dry_runs.lock().retain(|(own, _), _| own != key);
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
            self.read_pods(shared, pull, wanted, &app, &mut reads).await?;
            let owner = wanted.kind.kind().reference(&app.metadata);
            let pod = pod_from(App::template_in(&stored.decode()?), namespace, Some(&owner));
            reads.workload_pod = self.admit(shared, pull, PodKind::Workload, &pod).await;
            if pull.spec.follows_workload() && has_pods_to_create(&app, &reads) {
                reads.has_quota = has_quota(shared, namespace).await?;
            }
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

    async fn read_pods(
        &self,
        shared: &Context,
        pull: &ImagePull,
        wanted: &AppReference,
        app: &App,
        reads: &mut Reads,
    ) -> Result<(), Error> {
        let (key, namespace, now) = (pull.metadata.key(), &pull.metadata.namespace, Timestamp::now());
        self.pod_lists.lock().retain(|_, (_, expiry)| now < *expiry);
        let mut pods = Store::new();
        if let Some((earlier, expiry)) = self.pod_lists.lock().get(&key) {
            (pods, reads.pods_expire) = (earlier.clone(), Some(*expiry));
        }
        if reads.pods_expire.is_none() && (pull.spec.node_limit.is_some() || pull.spec.follows_workload()) {
            let note = |pod: Pod| pods.extend((!pod.is_finished()).then(|| (pod.metadata.key(), Arc::new(pod.into()))));
            shared.api.for_each_pod_in(namespace, &app.pod_labels, note).await?;
            if pods.len() >= MANY_PODS {
                let expiry = Duration::milliseconds(LIST_LIFE_PER_POD_MS * pods.len() as u64).after(now);
                self.pod_lists.lock().insert(key, (pods.clone(), expiry));
            }
        }
        let pending = shared.tenants.pending_pods.all();
        let pending = pending.range(format!("{namespace}/")..format!("{namespace}0"));
        pods.extend(pending.filter(|(_, pod)| pod.apps.contains(wanted)).map(|(key, pod)| (key.clone(), pod.clone())));
        reads.pods = pods.into_values().filter(|pod| pod.apps.contains(wanted)).collect();
        Ok(())
    }

    async fn admit(&self, shared: &Context, pull: &ImagePull, kind: PodKind, pod: &Value) -> Option<Admission> {
        let key = (pull.metadata.key(), kind);
        let hash = text::digest(&[&pull.metadata.uid, &pod.to_string()], 16);
        let earlier = self.dry_runs.lock().get(&key).cloned();
        let earlier = earlier.filter(|run| run.pod == hash);
        if let Some(run) = &earlier
            && (pull.status.failures.is_empty() || Timestamp::now() < ASK_AGAIN.after(run.time))
        {
            return run.admission.clone();
        }
        let admission = Admission::of_dry_run(&shared.api, pod).await.or(earlier.and_then(|run| run.admission));
        let run = DryRun { pod: hash, time: Timestamp::now(), admission: admission.clone() };
        self.dry_runs.lock().insert(key, run);
        admission
    }
}

fn has_pods_to_create(app: &App, reads: &Reads) -> bool {
    let admission = reads.workload_pod.clone().unwrap_or_default();
    let images: Vec<_> = admission.images_of(&app.pod_set).into_iter().map(Fingerprint::of).collect();
    reads.pods.iter().filter(|pod| pod.is_for(&images)).count() < app.replicas
}

/// Whether the namespace limits anything that a helper takes.
async fn has_quota(shared: &Context, namespace: &str) -> Result<bool, Error> {
    let quotas = with_timeout(shared.api.namespaced::<ResourceQuota>(namespace).list(&ListParams::default())).await?;
    let mut resources = quotas.items.into_iter().filter_map(|quota| quota.spec?.hard).flat_map(BTreeMap::into_keys);
    Ok(resources.any(|name| ["pods", "cpu", "memory", "ephemeral-storage"].iter().any(|end| name.ends_with(end))))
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
