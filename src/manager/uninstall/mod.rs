//! `stowage uninstall`, which the chart runs as a hook. It takes the manager's place, and undoes what would outlive that.

mod obstacles;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{Api, ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams};
use kube::core::GroupVersionKind;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::flags::Flags;
use super::{logging, watches};
use crate::api::{ImageJob, Kind, Meta, Target, text};
use crate::cluster::leader::Election;
use crate::cluster::{ApiClient, Effect, Error, with_timeout};
use crate::context::Context;
use crate::controllers::workload::parking;
use crate::controllers::{job, unpin};
use crate::eraser::{Eraser, otlp};
use crate::kueue::{PARKED_ANNOTATION, Version};
use crate::pods::{JOB_UID_LABEL, Pod};
use crate::settings::Settings;
use crate::tenants::Tenants;

/// The name of the manager's Deployment, and of its Lease.
const NAME: &str = "stowage";
/// Helm waits five minutes for a hook, unless it is told otherwise.
const TIME_LIMIT: Duration = Duration::from_secs(240);
const POLL: Duration = Duration::from_millis(200);
const PAGE_SIZE: u32 = 50;
const OVERRIDE: &str = "`helm uninstall --no-hooks` removes Stowage all the same";

/// Fails, and leaves the manager running, if Stowage cannot go without stranding something.
pub async fn run(flags: Flags) -> Result<(), String> {
    logging::init(flags.log_level, flags.log_format);
    let api = ApiClient::connect().await.map_err(|error| format!("cannot reach a cluster: {error}"))?;
    let eraser = Eraser::new(Settings { is_uninstalling: true, ..flags.settings() }, &flags.exclusion_namespaces);
    let tenants = Tenants::new(&api);
    let context = Context::new(api, eraser, tenants, None, otlp::Exporter::start());
    let teardown = Teardown { context: &context, flags: &flags };
    tokio::select! {
        never = watches::run(&context, &flags) => match never {},
        outcome = teardown.run() => outcome,
    }
}

struct Teardown<'a> {
    context: &'a Arc<Context>,
    flags: &'a Flags,
}

impl Teardown<'_> {
    async fn run(&self) -> Result<(), String> {
        let failed = |error: Error| format!("{error}. {OVERRIDE}");
        if timeout(TIME_LIMIT / 4, self.until(|| watches::why_unready(self.context).is_none())).await.is_err() {
            return Err(format!("{}. {OVERRIDE}", watches::why_unready(self.context).unwrap_or_default()));
        }
        let checks = self.list_of_kueue(Version::check, |_| true).await.map_err(failed)?.1;
        let queues = self.list_of_kueue(Version::cluster_queue, |_| true).await.map_err(failed)?.1;
        let obstacles = obstacles::find(&self.context.state(), &checks, &queues);
        if !obstacles.is_empty() {
            return Err(format!(
                "nothing was changed.\n- {}\nThen uninstall again, or keep Stowage with `helm rollback`. {OVERRIDE}",
                obstacles.join("\n- ")
            ));
        }

        let replicas = self.scale_manager(0).await.map_err(failed)?;
        let outcome = timeout(TIME_LIMIT, self.take_over()).await.unwrap_or_else(|_| Err(self.what_is_left()));
        if outcome.is_err() {
            self.scale_manager(replicas.max(1)).await.map_err(failed)?;
        }
        outcome.map_err(|cause| format!("{cause}. The manager runs again. {OVERRIDE}"))
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            sleep(POLL).await;
        }
    }

    /// Returns how many replicas it had.
    async fn scale_manager(&self, replicas: i32) -> Result<i32, Error> {
        let deployments = self.context.api.namespaced::<Deployment>(&self.flags.namespace);
        let before = match with_timeout(deployments.get_scale(NAME)).await {
            Err(error) if error.is_not_found() => return Ok(0),
            found => found?,
        };
        let patch = Patch::Merge(json!({"spec": {"replicas": replicas}}));
        with_timeout(deployments.patch_scale(NAME, &PatchParams::default(), &patch)).await?;
        Ok(before.spec.and_then(|spec| spec.replicas).unwrap_or(0))
    }

    async fn take_over(&self) -> Result<(), String> {
        let (api, namespace) = (&self.context.api, &self.flags.namespace);
        let election = Election::new(api, namespace, "uninstall");
        election.win().await;
        tokio::select! {
            outcome = self.undo_all() => outcome.map_err(|error| error.to_string())?,
            () = election.keep() => return Err("a manager has taken over again".to_owned()),
        }
        let deleted = with_timeout(api.namespaced::<Lease>(namespace).delete(NAME, &DeleteParams::default())).await;
        deleted.map(drop).map_err(|error| error.to_string())
    }

    async fn undo_all(&self) -> Result<(), Error> {
        self.release_parked_workloads().await?;
        // A worker that is stopped frees its leases and its snapshots, and pins nothing afterwards.
        self.remove_pods().await?;
        let controllers = async { futures::join!(job::run(self.context.clone()), unpin::run(self.context.clone())) };
        tokio::select! {
            _ = controllers => {}
            () = self.until(|| obstacles::pinned_nodes(&self.context.state()).is_empty()) => {}
        }
        // The other jobs are their users' or their policies', and stay as those do.
        let is_temporary = |job: &&Arc<ImageJob>| job.request().is_some() || job.only_unpins();
        let delete = |job: &Arc<ImageJob>| Effect::Delete(Kind::IMAGE_JOB.target(&job.metadata));
        let deletions = self.context.jobs.all().values().filter(is_temporary).map(delete).collect();
        self.context.api.apply(deletions).await?;
        self.remove_pods().await?;

        let (api, namespace) = (&self.context.api, &self.flags.namespace);
        let (plainly, of_jobs) = (DeleteParams::default(), ListParams::default().labels(JOB_UID_LABEL));
        with_timeout(api.namespaced::<Secret>(namespace).delete_collection(&plainly, &of_jobs)).await?;
        with_timeout(api.namespaced::<ConfigMap>(namespace).delete_collection(&plainly, &of_jobs)).await?;
        Ok(())
    }

    async fn release_parked_workloads(&self) -> Result<(), Error> {
        let is_parked = |workload: &Value| workload["metadata"]["annotations"][PARKED_ANNOTATION].is_string();
        loop {
            let (kind, parked) = self.list_of_kueue(Version::workload, is_parked).await?;
            let target = |workload: &Value| -> Result<Target, Error> {
                Ok(kind.target(&serde_json::from_value::<Meta>(workload["metadata"].clone())?))
            };
            let releases =
                parked.iter().map(|it| Ok(parking::release(&target(it)?, true))).collect::<Result<_, Error>>()?;
            match self.context.api.apply(releases).await {
                Err(error) if error.is_conflict() => sleep(POLL).await,
                outcome => return outcome.map(drop),
            }
        }
    }

    /// Returns once those in Stowage's own namespace have gone. A tenant's finalizer could keep any other for ever.
    async fn remove_pods(&self) -> Result<(), Error> {
        let (context, may_touch_teams) = (self.context, self.context.eraser.settings().makes_helpers());
        let is_at_home = |pod: &Pod| pod.metadata.namespace == self.flags.namespace;
        let delete = |pod: &Arc<Pod>| {
            let (target, has_kubelet) =
                (Kind::POD.target(&pod.metadata), context.nodes.get(&pod.node).is_some_and(|it| it.ready));
            if has_kubelet { Effect::Delete(target) } else { Effect::ForceDelete(target) }
        };
        let is_ours = |pod: &&Arc<Pod>| !pod.role().is_empty() && (is_at_home(pod) || may_touch_teams);
        let deletions = context.pods.all().values().filter(is_ours).map(delete).collect();
        context.api.apply(deletions).await?;
        self.until(|| !context.pods.all().values().filter(is_ours).any(|pod| is_at_home(pod))).await;
        Ok(())
    }

    /// The objects that are `wanted`, in the first version of Kueue's API that is served.
    async fn list_of_kueue(
        &self,
        kind_in: fn(Version) -> Kind,
        wanted: impl Fn(&Value) -> bool,
    ) -> Result<(Kind, Vec<Value>), Error> {
        for kind in [Version::Beta2, Version::Beta1].map(kind_in).into_iter().filter(|_| self.flags.kueue) {
            match list(&self.context.api, kind, &wanted).await {
                Err(error) if error.is_not_found() => {}
                found => return Ok((kind, found?)),
            }
        }
        Ok((kind_in(Version::default()), Vec::new()))
    }

    fn what_is_left(&self) -> String {
        let state = self.context.state();
        let failure =
            state.jobs.values().filter(|job| job.only_unpins()).find_map(|job| job.status.as_ref()?.failures.first());
        match text::some_of(obstacles::pinned_nodes(&state).into_iter().map(|node| &node.name)) {
            nodes if nodes.is_empty() => format!("pods are still left in {}", self.flags.namespace),
            nodes => format!("pins are left on {nodes}{}", failure.map_or(String::new(), |it| format!(": {it}"))),
        }
    }
}

async fn list(api: &ApiClient, kind: Kind, wanted: impl Fn(&Value) -> bool) -> Result<Vec<Value>, Error> {
    let resource =
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(kind.group(), kind.version(), kind.name), kind.plural);
    let objects = Api::<DynamicObject>::all_with(api.client().clone(), &resource);
    let (mut params, mut found) = (ListParams::default().limit(PAGE_SIZE), Vec::new());
    loop {
        let page = with_timeout(objects.list(&params)).await?;
        found.extend(page.items.iter().map(|object| json!(object)).filter(&wanted));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(found);
        }
    }
}
