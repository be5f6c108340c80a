//! No text, number or quantity of objects that a tenant controls fails, stalls or grows anything outside its own
//! workload. Hostile objects go in as JSON, and come out as a plan or as an Order that a worker has decoded.
#![cfg(test)]

use std::sync::Arc;

use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use stowage::api::{Meta, Reason, Store};
use stowage::cluster::{Effect, Refusals};
use stowage::controllers::workload::plan::plan;
use stowage::controllers::workload::presence::RecentImages;
use stowage::controllers::workload::report::WorkloadPlan;
use stowage::controllers::workload::view::View;
use stowage::controllers::workload::warming;
use stowage::image::{Pattern, StoredImage};
use stowage::kueue::{CONTROLLER_NAME, CheckState, IMAGES_READY, KueueState, Workload};
use stowage::pods::Pod;
use stowage::protect::{MAX_IMAGES_PER_NAMESPACE, MAX_TENANT_IMAGES, TenantImages};
use stowage::protocol::{Order, Rule, Selection, Task, VERSION};
use stowage::settings::Settings;

/// What one source of tenants' images may add to an Order, which must fit a ConfigMap's 1 MiB.
const SHARE_OF_AN_ORDER: usize = 200 << 10;
const BYSTANDERS_IMAGE: &str = "a.io/bystander:1";
const TERMS: &str = "spec/podSets/0/template/spec/affinity/nodeAffinity/\
    requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";

fn seeded(cases: u32) -> Config {
    let seed = std::env::var("TEST_SEED").map_or(1, |seed| seed.parse().expect("TEST_SEED must be a number"));
    println!("TEST_SEED={seed}");
    Config { cases, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() }
}

fn decode<T: DeserializeOwned>(object: &Value) -> T {
    serde_json::from_str(&object.to_string()).unwrap()
}

fn store<T: DeserializeOwned>(objects: impl IntoIterator<Item = Value>) -> Arc<Store<T>> {
    let entry = |object: Value| (decode::<Meta>(&object["metadata"]).key(), Arc::new(decode(&object)));
    Arc::new(objects.into_iter().map(entry).collect())
}

fn many(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..count).map(item).collect()
}

fn long_image(owner: &str, number: usize) -> String {
    format!("a.io/{owner}/{}:{number:0>120}", "g".repeat(200))
}

/// A Workload that holds quota and waits for the check.
fn reserved(namespace: &str, name: &str, images: impl IntoIterator<Item = String>) -> Value {
    let containers: Value = images.into_iter().map(|image| json!({"image": image})).collect();
    let pod_set = json!({"name": "main", "count": 1, "template": {"spec": {"containers": containers}}});
    let quota = json!({
        "type": "QuotaReserved", "status": "True", "reason": "", "message": "", "lastTransitionTime": Timestamp::UNIX_EPOCH,
    });
    json!({
        "metadata": {"name": name, "namespace": namespace, "uid": name},
        "spec": {"queueName": "local", "podSets": [pod_set]},
        "status": {
            "conditions": [quota],
            "admission": {"podSetAssignments": [{"name": "main"}]},
            "admissionChecks": [{"name": "images", "state": "Pending"}],
        },
    })
}

fn bystander() -> Value {
    reserved("zoo", "bystander", [BYSTANDERS_IMAGE.to_owned()])
}

/// The Workload `team/app`, with these fields replaced.
fn app_with<'a>(changes: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    let mut workload = reserved("team", "app", ["a.io/app:1".to_owned()]);
    for (path, value) in changes {
        *path.split('/').fold(&mut workload, |at, key| match key.parse::<usize>() {
            Ok(index) => &mut at[index],
            Err(_) => &mut at[key],
        }) = value;
    }
    workload
}

fn world(workloads: impl IntoIterator<Item = Value>, config: Value) -> KueueState {
    let named = |name: &str, spec: Value| json!({"metadata": {"name": name}, "spec": spec});
    let parameters = json!({"apiGroup": "stowage.dev", "kind": "ImageCheckConfig", "name": "images"});
    let local = json!({"metadata": {"name": "local", "namespace": "team"}, "spec": {"clusterQueue": "main"}});
    KueueState {
        checks: store([named("images", json!({"controllerName": CONTROLLER_NAME, "parameters": parameters}))]),
        configs: store([named("images", config)]),
        workloads: store(workloads),
        cluster_queues: store([named("main", json!({"namespaceSelector": {}, "admissionChecks": ["images"]}))]),
        local_queues: store([local]),
        namespaces: store([named("team", json!({}))]),
        ..KueueState::default()
    }
}

fn with_view<T>(kueue: &KueueState, nodes: usize, planner: impl Fn(&View<'_>) -> T) -> T {
    let ready = json!({"conditions": [{"type": "Ready", "status": "True"}], "allocatable": {"cpu": "4"}});
    planner(&View {
        kueue,
        nodes: &store((0..nodes).map(|n| json!({"metadata": {"name": format!("node{n}")}, "status": ready}))),
        inventories: &Store::new(),
        pods: &Store::new(),
        jobs: &Store::new(),
        limit_ranges: &Store::new(),
        runtime_classes: &Store::new(),
        recent: &RecentImages::default(),
        refusals: &Refusals::default(),
        settings: &Settings::default(),
    })
}

fn plan_app(kueue: &KueueState, nodes: usize, second: i64) -> WorkloadPlan {
    with_view(kueue, nodes, |view| plan(view, "team/app", Timestamp::from_second(second).unwrap()))
}

fn created_bytes(planned: &WorkloadPlan) -> usize {
    let size = |effect: &Effect| if let Effect::Create(pod) = effect { json!(pod).to_string().len() } else { 0 };
    planned.plan.effects.iter().map(size).sum()
}

/// The rule as a worker reads it, from an Order whose size has been checked.
#[track_caller]
fn through_an_order(rule: Rule) -> Rule {
    let selection = Selection { remove: vec![Pattern::EVERYTHING], protect: vec![rule], ..Selection::default() };
    let order =
        json!({"version": VERSION, "issued": Timestamp::UNIX_EPOCH, "hostSocket": "", "task": Task::Survey(selection)});
    let text = order.to_string();
    assert!(text.len() < SHARE_OF_AN_ORDER, "the Order has {} bytes", text.len());
    let Task::Survey(mut selection) = Order::parse(&text).unwrap().task else { panic!("the task has changed") };
    selection.protect.remove(0)
}

fn covers(rule: &Rule, name: &str) -> bool {
    rule.covers(&StoredImage { id: "id".to_owned(), tags: vec![name.to_owned()], ..StoredImage::default() })
}

#[track_caller]
fn assert_let_through(workload: Value, cause: &str) {
    let kueue = world([workload], json!({}));
    let kept = format!("{:?}", kueue.workloads).len();
    assert!(kept < 8 << 10, "{kept} bytes are kept of a workload with {cause}");
    let planned = plan_app(&kueue, 1, 0).plan;
    let status = planned.status.unwrap();
    assert_eq!(status.admission_checks[0].state, CheckState::Ready, "{cause}");
    assert!(status.conditions.get(IMAGES_READY).unwrap().because(Reason::Unreadable), "{cause}");
    let names_cause = |effect: &Effect| matches!(effect, Effect::Event { warning: true, reason: Reason::Unreadable, message, .. } if message.contains(cause));
    assert!(planned.effects.iter().any(names_cause), "{cause} is not in {:?}", planned.effects);
}

#[test]
fn a_flood_of_images_costs_only_its_own_namespace_its_protection() {
    let flood = (0..40).map(|n| reserved("flood", &format!("w{n:02}"), (0..100).map(|i| long_image("f", 100 * n + i))));
    let rule = through_an_order(world(flood.chain([bystander()]), json!({})).protection());
    assert!(covers(&rule, BYSTANDERS_IMAGE) && !covers(&rule, "a.io/other:1"));
    assert_eq!((0..4000).filter(|n| covers(&rule, &long_image("f", *n))).count(), MAX_IMAGES_PER_NAMESPACE);
}

#[test]
fn an_order_of_an_earlier_release_still_protects() {
    let rule = json!({"reason": "a pod on this node needs it", "outcome": "InUse", "matchers": [{"Pattern": BYSTANDERS_IMAGE}]});
    assert!(covers(&through_an_order(decode(&rule)), BYSTANDERS_IMAGE));
}

#[test]
fn a_workload_that_cannot_be_read_is_let_through_with_the_cause() {
    for (path, value, cause) in [
        ("spec/podSets/0/count", json!(-1), "count"),
        ("spec/podSets/0/template/spec/containers/0/resources/requests/cpu", json!("-1"), "requests.cpu"),
        ("spec/podSets/0/template/spec/containers/0/resources/limits/cpu", json!("x".repeat(100_000)), "limits.cpu"),
        ("spec/podSets/0/template/spec/containers/0/ports", json!([{"hostPort": -1}]), "hostPort"),
        (TERMS, json!([{"matchExpressions": [{"key": "a", "operator": "Near"}]}]), "Near"),
        ("spec/priority", json!(1u64 << 40), "spec.priority"),
        ("status/admission/podSetAssignments/0/count", json!(-1), "podSetAssignments"),
        ("status/admissionChecks/0/podSetUpdates", json!([{"tolerations": 1}]), "podSetUpdates"),
        ("status/requeueState/requeueAt", json!("9999-12-31T23:59:59Z"), "requeueAt"),
    ] {
        assert_let_through(app_with([(path, value)]), cause);
    }
}

#[test]
fn an_oversized_workload_is_let_through_and_little_of_it_is_kept() {
    let expression = |values| json!({"key": "a", "operator": "In", "values": many(values, |n| json!(n.to_string()))});
    let names = |count: usize| (0..count).map(|n| (format!("a.io/r{n}"), "1")).collect::<Value>();
    let roots = json!({"prefix": "g".repeat(10_000), "roots": many(1000, |n| json!(n.to_string()))});
    let topology =
        json!({"levels": ["a"], "slices": [{"domainCount": 1000, "valuesPerLevel": [{"individual": roots}]}]});
    for (path, value) in [
        ("spec/podSets", many(1000, |_| json!({}))),
        ("spec/podSets/0/template/spec/containers", many(5000, |_| json!({"image": "a"}))),
        ("spec/podSets/0/template/spec/containers/0/image", json!("g".repeat(500_000))),
        ("spec/podSets/0/template/spec/containers/0/resources/requests", names(3000)),
        ("spec/podSets/0/template/spec/tolerations", many(5000, |_| json!({}))),
        ("spec/podSets/0/template/spec/imagePullSecrets", many(5000, |n| json!({"name": n.to_string()}))),
        ("spec/podSets/0/template/spec/nodeSelector", names(3000)),
        ("spec/podSets/0/template/spec/serviceAccountName", json!("g".repeat(500_000))),
        (TERMS, many(5000, |_| json!({}))),
        (TERMS, json!([{"matchExpressions": many(1000, |_| expression(1))}])),
        (TERMS, json!([{"matchExpressions": [expression(3000)]}])),
        ("status/admission/podSetAssignments/0/topologyAssignment", topology),
    ] {
        assert_let_through(app_with([(path, value)]), "the limit is");
    }
}

#[test]
fn what_no_planner_reads_is_not_kept_and_does_not_count_against_a_workload() {
    let huge = || json!("g".repeat(100_000));
    let kueue = world(
        [app_with([
            ("metadata/ownerReferences", many(1000, |n| json!({"kind": "Job", "name": n.to_string()}))),
            ("spec/queueName", huge()),
            ("spec/podSets/0/template/spec/containers/0/args", json!([huge(), huge()])),
            ("status/admissionChecks/0/message", huge()),
        ])],
        json!({}),
    );
    assert!(format!("{:?}", kueue.workloads).len() < 8 << 10);
    assert!(created_bytes(&plan_app(&kueue, 1, 0)) > 0);
}

#[test]
fn an_unreadable_workload_takes_no_turn_at_warming() {
    let mut broken = app_with([("status", json!({})), ("spec/podSets/0/count", json!(-1))]);
    (broken["metadata"]["name"], broken["spec"]["priority"]) = (json!("broken"), json!(9));
    let kueue = world([broken, app_with([("status", json!({}))])], json!({}));
    let plans = with_view(&kueue, 1, |view| warming::plan(view, Timestamp::UNIX_EPOCH));
    assert!(matches!(&plans[..], [only] if only.target.name == "app" && created_bytes(only) > 0));
}

#[test]
fn one_pass_plans_a_bounded_amount_however_many_pods_a_workload_asks_for() {
    for (placement, count, images) in
        [("Candidates", u32::MAX, 100), ("Candidates", 1000, 10), ("Placeholders", 1000, 10)]
    {
        let containers = many(images, |n| json!({"image": long_image("wide", n)}));
        let workload =
            app_with([("spec/podSets/0/count", json!(count)), ("spec/podSets/0/template/spec/containers", containers)]);
        let bytes = created_bytes(&plan_app(&world([workload], json!({"placement": placement})), 300, 0));
        assert!((1..1 << 20).contains(&bytes), "{placement} for {count} pods makes {bytes} bytes of them at once");
    }
}

#[test]
fn a_large_gang_gets_its_placeholders_over_several_passes() {
    // With no image on any node a trial would come first, so the gang is already being placed.
    let mut workload = app_with([("spec/podSets/0/count", json!(1000))]);
    let key = decode::<Workload>(&workload).reservation.unwrap().key;
    workload["status"]["conditions"].as_array_mut().unwrap().push(json!({
        "type": IMAGES_READY, "reason": "Placing", "message": format!("Placing [reservation={key} gang=placing]"),
    }));
    let planned = plan_app(&world([workload], json!({"placement": "Placeholders"})), 3, 0);
    assert!((100..1000).contains(&planned.plan.effects.len()) && created_bytes(&planned) < 1 << 20);
    assert!(planned.answer.is_none());
}

#[test]
fn counts_of_tries_at_the_integer_limit_do_not_overflow() {
    let mut workload = app_with([]);
    workload["status"]["conditions"].as_array_mut().unwrap().push(json!({
        "type": IMAGES_READY, "status": "False", "reason": "Timeout", "lastTransitionTime": Timestamp::UNIX_EPOCH,
        "message": format!("Late [timeouts={}]", u32::MAX),
    }));
    let planned = plan_app(&world([workload], json!({"timeout": "1s", "onTimeout": "Retry"})), 1, 5);
    assert_eq!(planned.plan.status.unwrap().admission_checks[0].state, CheckState::Ready);
}

fn hostile_image() -> impl Strategy<Value = String> {
    prop_oneof![
        Just("[a]/x".to_owned()),
        r"(\[[a-f:]{1,3}\]/|A/|DOCKER\.IO/|localhost/)?[a-c*]{1,3}(:[1*]|@sha256:[a-f0-9]{64})?",
        r#"[a-cA*:/@._\[\] é"\\\x00-]{0,12}"#,
        r"\PC{0,600}",
        "[a-z]{500,520}",
    ]
}

fn hostile_value() -> impl Strategy<Value = Value> {
    let number = prop_oneof![Just(-1), Just(i64::from(u32::MAX)), Just(i64::MAX), any::<i64>()];
    let leaf = prop_oneof![Just(Value::Null), number.prop_map(Value::from), hostile_image().prop_map(Value::from)];
    let key = prop::sample::select(vec!["name", "key", "image", "cpu", "count", "requests", "levels", "matchFields"]);
    leaf.prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((key.clone(), inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

/// One field of a Workload, and something that nobody expected there.
fn hostile_field() -> impl Strategy<Value = (&'static str, Value)> {
    let paths = vec![
        "spec/priority",
        "spec/queueName",
        "spec/podSets",
        "spec/podSets/0/name",
        "spec/podSets/0/count",
        "spec/podSets/0/template/metadata/labels",
        "spec/podSets/0/template/spec/containers/0/image",
        "spec/podSets/0/template/spec/containers/0/resources",
        "spec/podSets/0/template/spec/containers/0/resources/requests/cpu",
        "spec/podSets/0/template/spec/imagePullSecrets",
        "spec/podSets/0/template/spec/nodeName",
        "spec/podSets/0/template/spec/nodeSelector",
        "spec/podSets/0/template/spec/tolerations",
        "spec/podSets/0/template/spec/volumes",
        TERMS,
        "status/admission",
        "status/admission/podSetAssignments/0/count",
        "status/admission/podSetAssignments/0/topologyAssignment",
        "status/admissionChecks/0/lastTransitionTime",
        "status/admissionChecks/0/podSetUpdates",
        "status/requeueState",
        "status/schedulingStats",
    ];
    (prop::sample::select(paths), hostile_value())
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_image_of_a_workload_breaks_an_order(images in prop::collection::vec(hostile_image(), 1..8)) {
        let rule = through_an_order(world([reserved("team", "app", images), bystander()], json!({})).protection());
        prop_assert!(covers(&rule, BYSTANDERS_IMAGE) && !covers(&rule, "a.io/other:1"));
    }

    #[test]
    fn no_image_of_a_bound_pod_breaks_an_order(images in prop::collection::vec(hostile_image(), 1..8)) {
        let containers: Value = images.iter().map(|image| json!({"image": image})).collect();
        let pod: Pod = decode(&json!({"metadata": {}, "spec": {"containers": containers}}));
        let mut needed = TenantImages::default();
        needed.add("team", pod.images());
        needed.add("zoo", [BYSTANDERS_IMAGE]);
        let rule = through_an_order(needed.into_bound_pods_rule());
        prop_assert!(covers(&rule, BYSTANDERS_IMAGE) && !covers(&rule, "a.io/other:1"));
    }

    #[test]
    fn any_workload_has_its_answer_by_the_timeout_and_spoils_no_protection(
        field in hostile_field(),
        placement in "Candidates|Placeholders",
    ) {
        let kueue = world([app_with([field]), bystander()], json!({"timeout": "60s", "placement": placement}));
        prop_assert!(created_bytes(&plan_app(&kueue, 3, 0)) < 1 << 20);
        prop_assert!(plan_app(&kueue, 3, 60).answer.is_some());
        prop_assert!(covers(&through_an_order(kueue.protection()), BYSTANDERS_IMAGE));
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn every_namespace_keeps_its_fair_share_of_protection(sizes in prop::collection::vec(0..2500usize, 1..30)) {
        let image = |namespace: usize, number: usize| format!("a.io/team{namespace}:{number}");
        let mut needed = TenantImages::default();
        for (namespace, size) in sizes.iter().enumerate() {
            let images: Vec<_> = (0..*size).map(|number| image(namespace, number)).collect();
            needed.add(&namespace.to_string(), images.iter().map(String::as_str));
        }
        let rule = through_an_order(needed.into_bound_pods_rule());
        let share = MAX_IMAGES_PER_NAMESPACE.min(MAX_TENANT_IMAGES / sizes.len());
        for (namespace, size) in sizes.iter().enumerate() {
            prop_assert!((0..share.min(*size)).all(|number| covers(&rule, &image(namespace, number))));
            prop_assert!(!covers(&rule, &image(namespace, MAX_IMAGES_PER_NAMESPACE)));
        }
    }
}

#[test]
fn the_key_of_a_reservation_is_that_of_earlier_releases() {
    let workload: Workload = decode(&app_with([]));
    let admission = r#"{"podSetAssignments":[{"name":"main"}]}"#;
    let key = stowage::api::text::digest(&["app", "1970-01-01T00:00:00Z", "0", admission], 10);
    assert_eq!(workload.reservation.unwrap().key, key);
}
