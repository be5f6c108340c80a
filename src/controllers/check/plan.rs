//! `Active` follows the check's parameters, `HelperReady` its probe pod, and `CachesSynced` the manager's caches. Pure.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec, Toleration};

use super::view::{View, asker};
use crate::api::{AdmissionCheckStatus, ConditionStatus, Duration, ImageCheckConfig, Kind, Reason, text};
use crate::cluster::{Child, Effect, Plan, SlotRequest};
use crate::kueue::{CONTROLLER_NAME, config_of};
use crate::limits::{Slots, running_task_pods};
use crate::nodes::Node;
use crate::pods::{Identity, KubeletPod, Launcher, PodOutcome, PullContainer, template_outcome};
use crate::protocol::Fault;

const PROBE_TIMEOUT: Duration = Duration::seconds(120);
/// The least time between two probes.
const PROBE_PERIOD: Duration = Duration::seconds(30);
const ACTIVE: &str = "Active";
const HELPER_READY: &str = "HelperReady";
const CACHES_SYNCED: &str = "CachesSynced";
const OUR_CONDITIONS: [&str; 3] = [ACTIVE, HELPER_READY, CACHES_SYNCED];

/// `slots` holds a slot for the probe pod, if the plan creates one.
pub fn plan(view: &View<'_>, slots: &mut Slots, now: Timestamp) -> Plan<AdmissionCheckStatus> {
    if view.check.spec.controller_name != CONTROLLER_NAME {
        return Plan::default();
    }
    // An inactive check stops whole queues, so "no such config" needs a cache that is current.
    let has_configs = view.stale.is_none_or(|stale| !stale.includes_configs);
    let mut plan = if has_configs { plan_active_and_probe(view, now) } else { Plan::default() };
    report_caches(view, &mut plan, now);
    place_probe(view, &mut plan, slots, now);
    plan
}

fn plan_active_and_probe(view: &View<'_>, now: Timestamp) -> Plan<AdmissionCheckStatus> {
    let (meta, mut plan) = (&view.check.metadata, Plan::default());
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
fn report_caches(view: &View<'_>, plan: &mut Plan<AdmissionCheckStatus>, now: Timestamp) {
    let meta = &view.check.metadata;
    let (status, reason, message) = match view.stale {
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
fn place_probe(view: &View<'_>, plan: &mut Plan<AdmissionCheckStatus>, slots: &mut Slots, now: Timestamp) {
    for effect in &mut plan.effects {
        let Effect::Create(Child::Pod(probe)) = effect else { continue };
        // An earlier request for this pod may still be served, so a second one must name the same node.
        let key = format!("{}/{}", view.settings.namespace, probe.metadata.name.as_deref().unwrap_or_default());
        let node = slots.reserved_node(&key).or_else(|| least_busy_node(view, now));
        probe.spec.get_or_insert_default().node_name = node.map(str::to_owned);
    }
    let request =
        SlotRequest { asker: &asker(&view.check.metadata.name), pods: view.all_pods, settings: view.settings, now };
    request.hold_back(slots, vec![(plan, Timestamp::MIN)]);
}

fn least_busy_node<'a>(view: &View<'a>, now: Timestamp) -> Option<&'a str> {
    let works = |node: &Node| {
        node.skip_reason().is_none()
            && !node.disk_pressure
            && node.taints.iter().all(|taint| taint.effect != "NoExecute")
    };
    let running = running_task_pods(view.all_pods, view.settings);
    let tasks_on = |name: &str| running.iter().filter(|pod| pod.node == name).count();
    // The time varies the choice, so that one broken node does not fail every probe.
    let time = now.to_string();
    let names = view.nodes.values().filter(|node| works(node)).map(|node| node.name.as_str());
    names.min_by_key(|name| (tasks_on(name), text::digest(&[&time, name], 8)))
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
            plan.effects.push(Effect::create_pod(probe_pod(view, name.clone())));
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

fn probe_pod(view: &View<'_>, name: String) -> Pod {
    // It does not tolerate NoExecute, which marks the nodes that are down.
    let (operator, effect) = (Some("Exists".to_owned()), Some("NoSchedule".to_owned()));
    let settings = view.settings;
    let owners = vec![view.kind.foreign_controller(&view.check.metadata)];
    KubeletPod {
        identity: Identity { name, namespace: settings.namespace.clone(), role: "probe", owners, labels: Vec::new() },
        pullers: vec![PullContainer { image: settings.image.clone(), ..PullContainer::default() }],
        launcher: Launcher::Exit,
        secrets: &settings.pull_secrets,
        placement: PodSpec {
            service_account_name: settings.worker_account.clone(),
            node_selector: Some([("kubernetes.io/os".to_owned(), "linux".to_owned())].into()),
            tolerations: Some(vec![Toleration { operator, effect, ..Toleration::default() }]),
            ..PodSpec::default()
        },
        guard: None,
    }
    .build(settings)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::{AdmissionCheck, Store};
    use crate::cluster::Refusals;
    use crate::kueue::{Staleness, Version};
    use crate::pods::{Pod, PodPhase};
    use crate::settings::Settings;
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
            stale,
            nodes: &Store::new(),
            pods: pods.to_vec(),
            all_pods: &Store::new(),
            refusals: &Refusals::default(),
            settings: &Settings::default(),
        };
        let plan = plan(&view, &mut Slots::default(), at(now));
        check.status = plan.status.clone().unwrap_or(check.status.clone());
        plan
    }

    fn created(plan: &Plan<AdmissionCheckStatus>) -> Option<Pod> {
        plan.effects
            .iter()
            .find_map(|effect| if let Effect::Create(pod) = effect { Some(from_json(json!(pod))) } else { None })
    }

    #[test]
    fn its_probe_is_pinned() {
        let plan = pass(&mut check(json!({"controllerName": CONTROLLER_NAME})), &[], 0);
        let Effect::Create(probe) = &plan.effects[0] else { panic!("{plan:?}") };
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
        assert_eq!(pass(&mut check, &[&stuck], 5).requeue.at, Some(at(30)));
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
        let stale = Staleness { cause: "cannot read limitranges".to_owned(), since: at(10), ..Staleness::default() };
        let brief = pass_with(&mut check, &[&probe], Some(&stale), 11);
        assert!(brief.writes_nothing() && brief.requeue.at == Some(at(25)));

        let lasting = pass_with(&mut check, &[&probe], Some(&stale), 25);
        assert!(matches!(lasting.effects[..], [Effect::Event { warning: true, reason: Reason::CacheStale, .. }]));
        assert_eq!(OUR_CONDITIONS.map(|kind| check.status.conditions.is_true(kind)), [true, true, false]);
        assert!(pass_with(&mut check, &[&probe], Some(&stale), 26).writes_nothing());

        pass(&mut check, &[&probe], 27);
        assert!(check.status.conditions.get(CACHES_SYNCED).unwrap().because(Reason::CachesCurrent));
    }
}
