//! Decides which of the workloads of one name have an ImagePull. Pure.

use kube::api::ObjectMeta;

use super::view::View;
use crate::api::{
    AppKind, AppReference, ImagePullResource, ImagePullSpec, Kind, Meta, PRE_PULL_LABEL, PullPolicy, text,
};
use crate::cluster::Effect;

/// The longest name that an object can have.
const NAME_BYTES: usize = 253;

/// What one reconcile has decided.
#[derive(Debug, Default)]
pub struct LabelPlan {
    /// The kinds of the workloads that lack their ImagePull.
    pub to_create: Vec<AppKind>,
    pub deletions: Vec<Effect>,
}

pub fn plan(view: &View<'_>) -> LabelPlan {
    let mut plan = LabelPlan::default();
    for (position, kind) in AppKind::LABELLED.into_iter().enumerate() {
        let existing = view.tenants.pulls.get(&format!("{}/{}", view.namespace, name_of(kind, view.name)));
        match (is_wanted(view, position, kind), existing) {
            (Some(true), None) => plan.to_create.push(kind),
            // A team's own ImagePull of that name is not ours to delete.
            (Some(false), Some(pull)) if pull.is_from_label() && !pull.metadata.is_deleting() => {
                plan.deletions.push(Effect::Delete(Kind::IMAGE_PULL.target(&pull.metadata)));
            }
            _ => {}
        }
    }
    plan
}

/// `None` while a cache that would tell is stale.
fn is_wanted(view: &View<'_>, position: usize, kind: AppKind) -> Option<bool> {
    let (tenants, key) = (view.tenants, format!("{}/{}", view.namespace, view.name));
    let (labelled, all) = (&tenants.labelled_apps[position], &tenants.apps[position]);
    if labelled.is_stale() {
        return None;
    }
    let namespace = tenants.labelled_namespaces.get(view.namespace).filter(|it| !it.metadata.is_deleting());
    if labelled.contains_key(&key) || namespace.is_none() || !AppKind::LABELLED_BY_NAMESPACE.contains(&kind) {
        return Some(labelled.contains_key(&key));
    }
    (!all.is_stale()).then(|| all.get(&key).is_some_and(|app| app.pre_pull.unwrap_or(!app.is_scaled_to_zero)))
}

fn name_of(kind: AppKind, workload: &str) -> String {
    let kind = kind.kind().name.to_lowercase();
    let name = format!("{kind}-{workload}");
    if name.len() <= NAME_BYTES { name } else { text::child_name(&[&kind, workload], &[&name]) }
}

pub fn image_pull(kind: AppKind, workload: &Meta) -> ImagePullResource {
    let metadata = ObjectMeta {
        name: Some(name_of(kind, &workload.name)),
        namespace: Some(workload.namespace.clone()),
        labels: Some([(PRE_PULL_LABEL.to_owned(), "true".to_owned())].into()),
        owner_references: Some(vec![kind.kind().foreign_controller(workload).into()]),
        ..ObjectMeta::default()
    };
    let spec = ImagePullSpec {
        workload: Some(AppReference { kind, name: workload.name.clone() }),
        // Asking again could move a tag on a node, and so change what a pod runs when it next starts there.
        image_pull_policy: PullPolicy::IfNotPresent,
        ..ImagePullSpec::default()
    };
    ImagePullResource { metadata, spec, status: None }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::context::ClusterState;
    use crate::testing::{from_json, store};

    fn state_with(kind: AppKind, is_namespace_labelled: bool, label: Option<&str>, replicas: u32) -> ClusterState {
        let labels = label.map(|value| json!({PRE_PULL_LABEL: value}));
        let app =
            json!({"metadata": {"name": "web", "namespace": "team", "labels": labels}, "spec": {"replicas": replicas}});
        let (mut state, position) = (ClusterState::default(), AppKind::ALL.iter().position(|it| *it == kind).unwrap());
        state.tenants.apps[position].objects = store([app.clone()]).into();
        state.tenants.labelled_apps[position].objects = store((label == Some("true")).then_some(app)).into();
        state.tenants.labelled_namespaces.objects =
            store(is_namespace_labelled.then(|| json!({"metadata": {"name": "team"}}))).into();
        state
    }

    fn plan_of(state: &ClusterState) -> LabelPlan {
        plan(&View::new(state, "team", "web").unwrap())
    }

    #[test]
    fn a_workloads_own_label_goes_before_that_of_its_namespace() {
        use AppKind::*;
        for (kind, is_namespace_labelled, label, replicas, is_wanted) in [
            (Deployment, true, None, 1, true),
            (StatefulSet, true, Some("yes"), 1, true),
            (DaemonSet, true, None, 1, true),
            (CronJob, true, None, 1, false),
            (Deployment, true, None, 0, false),
            (Deployment, true, Some("false"), 1, false),
            (Deployment, false, None, 1, false),
            (Deployment, false, Some("true"), 0, true),
            (CronJob, false, Some("true"), 1, true),
        ] {
            let mut state = state_with(kind, is_namespace_labelled, label, replicas);
            let case = format!("{kind:?} {is_namespace_labelled} {label:?} {replicas}");
            assert_eq!(plan_of(&state).to_create, Vec::from_iter(is_wanted.then_some(kind)), "{case}");

            let owner = from_json(json!({"name": "web", "namespace": "team"}));
            state.tenants.pulls.objects = store([json!(image_pull(kind, &owner))]).into();
            let plan = plan_of(&state);
            assert_eq!((plan.to_create.len(), plan.deletions.is_empty()), (0, is_wanted), "{case}");
        }
    }

    #[test]
    fn nothing_is_deleted_on_the_word_of_a_stale_cache_and_a_teams_own_image_pull_never() {
        let mut state = state_with(AppKind::Deployment, true, Some("false"), 1);
        let own = json!({"metadata": {"name": "deployment-web", "namespace": "team"}, "spec": {"images": ["app"]}});
        state.tenants.pulls.objects = store([own]).into();
        assert_eq!(plan_of(&state).deletions, []);

        let owner = from_json(json!({"name": "web", "namespace": "team"}));
        state.tenants.pulls.objects = store([json!(image_pull(AppKind::Deployment, &owner))]).into();
        state.tenants.apps[0].stale_reason = Some("forbidden".into());
        assert_eq!(plan_of(&state).deletions, []);
    }

    #[test]
    fn the_longest_names_stay_apart_and_within_the_limit() {
        let [one, other] = ["a", "b"].map(|last| name_of(AppKind::Deployment, &format!("{}{last}", "w".repeat(252))));
        assert!(one != other && one.len() <= NAME_BYTES);
    }
}
