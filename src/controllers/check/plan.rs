//! `Active` follows the check's parameters, `HelperReady` its probe pod, and `CachesSynced` the manager's caches. Pure.

use std::rc::Rc;

use jiff::Timestamp;
use serde_json::json;

use crate::api::{
    AdmissionCheck, AdmissionCheckStatus, ConditionStatus, Duration, ImageCheckConfig, Kind, Reason, Store, text,
};
use crate::cluster::{Effect, Plan, Refusals, SlotRequest};
use crate::kueue::{CONTROLLER_NAME, Staleness, config_of};
use crate::limits::{Slots, running_task_pods};
use crate::nodes::Node;
use crate::pods::{Identity, KubeletPod, Launcher, Pod, PodOutcome, PullContainer, template_outcome};
use crate::protocol::Fault;
use crate::settings::Settings;

const PROBE_TIMEOUT: Duration = Duration::seconds(120);
/// The least time between two probes.
const PROBE_PERIOD: Duration = Duration::seconds(30);
const ACTIVE: &str = "Active";
const HELPER_READY: &str = "HelperReady";
const CACHES_SYNCED: &str = "CachesSynced";
const OUR_CONDITIONS: [&str; 3] = [ACTIVE, HELPER_READY, CACHES_SYNCED];

pub struct View<'a> {
    pub check: &'a AdmissionCheck,
    pub kind: Kind,
    pub configs: &'a Store<ImageCheckConfig>,
    /// The pods that the check owns.
    pub pods: &'a [&'a Pod],
    pub refusals: &'a Refusals,
    pub settings: &'a Settings,
}

pub fn plan(view: &View<'_>, now: Timestamp) -> Plan<AdmissionCheckStatus> {
    let (meta, mut plan) = (&view.check.metadata, Plan::default());
    if view.check.spec.controller_name != CONTROLLER_NAME {
        return plan;
    }
    let config = config_of(view.check, view.configs);
    let active = match &config {
        Ok(None) => (ConditionStatus::True, Reason::Active, "The check uses the default settings".to_owned()),
        Ok(Some(config)) => {
            (ConditionStatus::True, Reason::Active, format!("The check uses ImageCheckConfig {}", config.metadata.name))
        }
        Err(fault) => (ConditionStatus::False, fault.reason, fault.message.clone()),
    };
    let old = view.check.status.conditions.only(&OUR_CONDITIONS);
    let helper = match probe(view, config.ok().flatten(), &mut plan, now) {
        Some(Ok(node)) => Some((ConditionStatus::True, Reason::ProbeSucceeded, format!("A helper pod ran on {node}"))),
        Some(Err(fault)) => Some((ConditionStatus::False, fault.reason, fault.message)),
        // A failure stands until a probe succeeds.
        None if old.get(HELPER_READY).is_some_and(|old| {
            old.status == ConditionStatus::False && old.observed_generation == Some(meta.generation)
        }) =>
        {
            None
        }
        None if meta.is_deleting() => None,
        None => Some((ConditionStatus::Unknown, Reason::Probing, "Waiting for the probe pod".to_owned())),
    };
    let (mut conditions, target) = (old.clone(), view.kind.target(meta));
    for (kind, (status, reason, message)) in
        [(ACTIVE, active)].into_iter().chain(helper.map(|helper| (HELPER_READY, helper)))
    {
        if conditions.set(kind, (status, reason, &message), meta.generation, now) && status != ConditionStatus::Unknown
        {
            let event = if status == ConditionStatus::True { Effect::notice } else { Effect::warning };
            plan.effects.push(event(&target, reason, message));
        }
    }
    plan.status = (conditions != old).then_some(AdmissionCheckStatus { conditions });
    plan
}

/// Adds `CachesSynced` to a plan. A stale cache never makes the check inactive, which would stop its queues.
pub fn report_caches(
    view: &View<'_>,
    stale: Option<&Staleness>,
    plan: &mut Plan<AdmissionCheckStatus>,
    now: Timestamp,
) {
    let meta = &view.check.metadata;
    if view.check.spec.controller_name != CONTROLLER_NAME {
        return;
    }
    let (status, reason, message) = match stale {
        None => (ConditionStatus::True, Reason::CachesCurrent, "Stowage can read all that the check needs".to_owned()),
        Some(stale) if now < stale.grace_end() => return plan.requeue.by(stale.grace_end()),
        Some(stale) => {
            let message = format!("Workloads wait for the timeout and then pass unchecked: Stowage {}", stale.cause);
            (ConditionStatus::False, Reason::CacheStale, message)
        }
    };
    let old = view.check.status.conditions.only(&OUR_CONDITIONS);
    let mut conditions = plan.status.take().map_or_else(|| old.clone(), |status| status.conditions);
    if conditions.set(CACHES_SYNCED, (status, reason, &message), meta.generation, now) {
        let target = view.kind.target(meta);
        if status == ConditionStatus::False {
            plan.effects.push(Effect::warning(&target, reason, message));
        } else if old.get(CACHES_SYNCED).is_some() {
            plan.effects.push(Effect::notice(&target, reason, message));
        }
    }
    plan.status = (conditions != old).then_some(AdmissionCheckStatus { conditions });
}

/// Sends a new probe pod to the least busy node that works, once that has a slot for it. With no such node, the pod is
/// left to the scheduler, whose complaint the check then shows.
pub fn place_probe(
    plan: &mut Plan<AdmissionCheckStatus>,
    nodes: &Store<Node>,
    request: &SlotRequest<'_>,
    slots: &mut Slots,
) {
    for effect in &mut plan.effects {
        let Effect::Create(_, probe) = effect else { continue };
        let running = running_task_pods(request.pods, request.settings);
        let works = |node: &&Rc<Node>| {
            node.skip_reason().is_none()
                && !node.disk_pressure
                && node.taints.iter().all(|taint| taint.effect != "NoExecute")
        };
        // The time varies the choice, so that one broken node does not fail every probe.
        let (time, tasks_on) =
            (request.now.to_string(), |name: &str| running.iter().filter(|it| it.node == name).count());
        let node = nodes
            .values()
            .filter(works)
            .min_by_key(|node| (tasks_on(&node.name), text::digest(&[&time, &node.name], 8)));
        // An earlier request for this pod may still be served, so a second one must name the same node.
        let key = format!("{}/{}", request.settings.namespace, probe["metadata"]["name"].as_str().unwrap_or_default());
        if let Some(node) = slots.reserved_node(&key).or(node.map(|node| node.name.as_str())) {
            probe["spec"]["nodeName"] = json!(node);
        }
    }
    request.hold_back(slots, vec![(plan, Timestamp::MIN)]);
}

/// The node that the probe ran on, or its fault, once there is either.
fn probe(
    view: &View<'_>,
    config: Option<&ImageCheckConfig>,
    plan: &mut Plan<AdmissionCheckStatus>,
    now: Timestamp,
) -> Option<Result<String, Fault>> {
    let meta = &view.check.metadata;
    let config =
        config.map_or(String::new(), |config| format!("{}/{}", config.metadata.uid, config.metadata.generation));
    let name = text::child_name(
        &[&meta.name, "probe"],
        &[&meta.uid, &meta.generation.to_string(), &config, &view.settings.image],
    );
    let live = view.pods.iter().filter(|pod| !pod.metadata.is_deleting());
    plan.effects.extend(
        live.filter(|pod| pod.metadata.name != name).map(|pod| Effect::Delete(Kind::POD.target(&pod.metadata))),
    );

    let Some(pod) = view.pods.iter().find(|pod| pod.metadata.name == name) else {
        if !meta.is_deleting() && view.refusals.backing_off(&name, &mut plan.requeue, now).is_none() {
            plan.effects.push(Effect::Create(Kind::POD, probe_pod(view, name.clone())));
        }
        return view.refusals.definite(&name).map(|refusal| Err(refusal.fault.clone()));
    };
    // A node that is down never confirms a deletion, and the next probe needs this one's name.
    if pod
        .metadata
        .deletion_timestamp
        .is_some_and(|since| plan.requeue.reached_or_requeue(PROBE_PERIOD.after(since), now))
    {
        plan.effects.push(Effect::ForceDelete(Kind::POD.target(&pod.metadata)));
    }
    let created = pod.metadata.creation_timestamp;
    let fault = match template_outcome(pod) {
        PodOutcome::Done(_) => return Some(Ok(pod.node.clone())),
        PodOutcome::Failed(fault) => fault,
        PodOutcome::Open(_)
            if pod.metadata.is_deleting() || !plan.requeue.reached_or_requeue(PROBE_TIMEOUT.after(created), now) =>
        {
            return None;
        }
        PodOutcome::Open(_) => {
            Fault::new(Reason::Timeout, format!("the probe pod did not finish within {PROBE_TIMEOUT}. {}", pod.message))
        }
    };
    if plan.requeue.reached_or_requeue(PROBE_PERIOD.after(created), now) {
        plan.effects.push(Effect::Delete(Kind::POD.target(&pod.metadata)));
    }
    Some(Err(fault))
}

fn probe_pod(view: &View<'_>, name: String) -> serde_json::Value {
    let settings = view.settings;
    let owners = vec![view.kind.foreign_controller(&view.check.metadata)];
    KubeletPod {
        identity: Identity { name, namespace: settings.namespace.clone(), role: "probe", owners, labels: Vec::new() },
        pullers: vec![PullContainer { image: settings.image.clone(), ..PullContainer::default() }],
        launcher: Launcher::Exit,
        secrets: &settings.pull_secrets,
        placement: json!({
            "serviceAccountName": settings.worker_account,
            "nodeSelector": {"kubernetes.io/os": "linux"},
            // Not NoExecute, which marks the nodes that are down.
            "tolerations": [{"operator": "Exists", "effect": "NoSchedule"}],
        }),
    }
    .build(settings)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kueue::Version;
    use crate::pods::PodPhase;
    use crate::testing::{at, from_json, pod_of, store, waiting};

    fn check(spec: serde_json::Value) -> AdmissionCheck {
        from_json(json!({"metadata": {"name": "images", "uid": "u", "generation": 1}, "spec": spec}))
    }

    fn pass(check: &mut AdmissionCheck, pods: &[&Pod], now: i64) -> Plan<AdmissionCheckStatus> {
        pass_with(check, pods, None, now)
    }

    fn pass_with(
        check: &mut AdmissionCheck,
        pods: &[&Pod],
        stale: Option<&Staleness>,
        now: i64,
    ) -> Plan<AdmissionCheckStatus> {
        let configs = &store([json!({"metadata": {"name": "gpu"}})]);
        let view = View {
            check,
            kind: Version::Beta1.check(),
            configs,
            pods,
            refusals: &Refusals::default(),
            settings: &Settings::default(),
        };
        let mut plan = plan(&view, at(now));
        report_caches(&view, stale, &mut plan, at(now));
        check.status = plan.status.clone().unwrap_or(check.status.clone());
        plan
    }

    fn created(plan: &Plan<AdmissionCheckStatus>) -> Option<Pod> {
        plan.effects
            .iter()
            .find_map(|effect| if let Effect::Create(_, pod) = effect { Some(from_json(pod.clone())) } else { None })
    }

    #[test]
    fn its_probe_is_pinned() {
        let plan = pass(&mut check(json!({"controllerName": CONTROLLER_NAME})), &[], 0);
        let Effect::Create(_, probe) = &plan.effects[0] else { panic!("{plan:?}") };
        crate::testing::assert_pinned("check-probe", probe);
    }

    #[test]
    fn is_active_unless_its_parameters_are_wrong() {
        let parameters = |group, kind, name| json!({"apiGroup": group, "kind": kind, "name": name});
        for (parameters, reason) in [
            (json!(null), Reason::Active),
            (parameters("stowage.dev", "ImageCheckConfig", "gpu"), Reason::Active),
            (parameters("stowage.dev", "ImageCheckConfig", "cpu"), Reason::ConfigNotFound),
            (parameters("example.com", "ImageCheckConfig", "gpu"), Reason::InvalidParameters),
        ] {
            let mut check = check(json!({"controllerName": CONTROLLER_NAME, "parameters": parameters}));
            pass(&mut check, &[], 0);
            assert!(check.status.conditions.get(ACTIVE).unwrap().because(reason));
            assert_eq!(check.status.conditions.is_true(ACTIVE), reason == Reason::Active);
        }
        assert!(pass(&mut check(json!({"controllerName": "example.com/other"})), &[], 0).writes_nothing());
    }

    #[test]
    fn a_failed_probe_is_run_again_and_leaves_the_check_active() {
        let mut check = check(json!({"controllerName": CONTROLLER_NAME}));
        let probe = created(&pass(&mut check, &[], 0)).unwrap();
        let stuck = Pod {
            metadata: probe.metadata.clone(),
            ..pod_of([("stowage-install", waiting("ErrImagePull", "denied"))])
        };
        assert_eq!(pass(&mut check, &[&stuck], 5).requeue.0, Some(at(30)));
        assert!(matches!(pass(&mut check, &[&stuck], 30).effects[..], [Effect::Delete(_)]));
        assert!(created(&pass(&mut check, &[], 31)).is_some());
        assert!(
            check.status.conditions.is_true(ACTIVE)
                && check.status.conditions.get(HELPER_READY).unwrap().status == ConditionStatus::False
        );

        let done = Pod { phase: PodPhase::Succeeded, ..probe };
        pass(&mut check, &[&done], 35);
        assert!(check.status.conditions.is_true(HELPER_READY) && pass(&mut check, &[&done], 999).writes_nothing());
    }

    #[test]
    fn a_cache_that_stays_stale_is_reported_once_and_leaves_the_check_active() {
        let mut check = check(json!({"controllerName": CONTROLLER_NAME}));
        let probe = Pod { phase: PodPhase::Succeeded, ..created(&pass(&mut check, &[], 0)).unwrap() };
        pass(&mut check, &[&probe], 1);
        let stale = Staleness { cause: "cannot read limitranges".to_owned(), since: at(10), includes_workloads: false };
        let brief = pass_with(&mut check, &[&probe], Some(&stale), 11);
        assert!(brief.writes_nothing() && brief.requeue.0 == Some(at(25)));

        let lasting = pass_with(&mut check, &[&probe], Some(&stale), 25);
        assert!(matches!(lasting.effects[..], [Effect::Event { warning: true, reason: Reason::CacheStale, .. }]));
        assert_eq!(OUR_CONDITIONS.map(|kind| check.status.conditions.is_true(kind)), [true, true, false]);
        assert!(pass_with(&mut check, &[&probe], Some(&stale), 26).writes_nothing());

        pass(&mut check, &[&probe], 27);
        assert!(check.status.conditions.get(CACHES_SYNCED).unwrap().because(Reason::CachesCurrent));
    }
}
