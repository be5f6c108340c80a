//! Creates teams' jobs one at a time. Reconciles that run together all plan from the same cache, so a planner alone
//! cannot keep a namespace within its number of jobs.

use jiff::Timestamp;
use serde::Serialize;
use tokio::sync::Mutex;

use crate::api::{Duration, ImageJob, ImageJobResource, Request, Target};
use crate::cluster::{ApiClient, Applied, Cache, Child, Effect, Error, Plan, Requeue};
use crate::tenants::{RequestedJob, jobs_per_namespace};

/// The API server has given a request up by then.
const REQUEST_LIFE: Duration = Duration::seconds(60);
const RECHECK: Duration = Duration::seconds(1);

/// The jobs that have been sent, and that the cache may not show yet.
#[derive(Default)]
pub struct TeamJobs(Mutex<Vec<SentJob>>);

struct SentJob {
    name: String,
    request: Request,
    expires: Timestamp,
}

impl TeamJobs {
    /// As [`ApiClient::apply_plan`], but it leaves out a job for which the namespace has no room after all.
    pub async fn apply_plan<S: Serialize>(
        &self,
        api: &ApiClient,
        jobs: &Cache<ImageJob>,
        target: &Target,
        mut plan: Plan<S>,
    ) -> Result<Requeue, Error> {
        let is_job = |effect: &mut Effect| matches!(effect, Effect::Create(Child::Job(_)));
        let creations: Vec<_> = plan.effects.extract_if(.., is_job).collect();
        let mut requeue = api.apply_plan(target, plan).await?;
        for creation in creations {
            let Effect::Create(Child::Job(job)) = creation else { continue };
            match self.create(api, jobs, *job).await? {
                Some(Applied::Done) => {}
                Some(Applied::Refused) => requeue.merge(Requeue::soon()),
                None => requeue.by(RECHECK.after(Timestamp::now())),
            }
        }
        Ok(requeue)
    }

    /// Returns `None` if the namespace has as many jobs as it may.
    async fn create(
        &self,
        api: &ApiClient,
        jobs: &Cache<ImageJob>,
        job: ImageJobResource,
    ) -> Result<Option<Applied>, Error> {
        let mut sent = self.0.lock().await;
        let name = job.metadata.name.clone().unwrap_or_default();
        if let Some(request) = job.spec.requested_by.as_deref() {
            let cached = jobs.all();
            sent.retain(|it| it.name != name && Timestamp::now() < it.expires && !cached.contains_key(&it.name));
            let is_of_team =
                |it: &&SentJob| it.request.kind == request.kind && it.request.namespace == request.namespace;
            let own = RequestedJob::all(&cached, request.kind, &request.namespace);
            let running =
                own.iter().filter(|it| !it.job.is_finished()).count() + sent.iter().filter(is_of_team).count();
            if running >= jobs_per_namespace(request.kind) {
                return Ok(None);
            }
            let expires = REQUEST_LIFE.after(Timestamp::now());
            sent.push(SentJob { name: name.clone(), request: request.clone(), expires });
        }
        let creation = Effect::create_job(job);
        tracing::debug!("decided to {creation}");
        // The reply is written through to the cache. Only a request without one stays in the list.
        let applied = api.apply(vec![creation]).await?;
        sent.retain(|it| it.name != name);
        Ok(Some(applied))
    }
}
