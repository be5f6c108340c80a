//! What a team cannot gain.

use super::*;
use crate::local_only;

#[test]
fn the_roles_edit_and_view_reach_image_pulls_and_nothing_else_of_stowages() {
    let (editor, viewer) = (Tenant::new("editor"), Tenant::with_role("viewer", "view"));
    for (tenant, question, is_allowed) in [
        (&editor, "create imagepulls", true),
        (&editor, "delete imagepulls", true),
        (&editor, "patch imagepulls --subresource=status", false),
        (&editor, "list imagepulls -n viewer", false),
        (&editor, "create imagejobs", false),
        (&editor, "list imagejobs", false),
        (&editor, "list imageinventories", false),
        (&editor, "create nodeimagepolicies", false),
        (&editor, "get secrets -n stowage-system", false),
        (&viewer, "list imagepulls", true),
        (&viewer, "create imagepulls", false),
    ] {
        let arguments: Vec<_> = ["auth", "can-i"].into_iter().chain(question.split(' ')).collect();
        assert_eq!(tenant.kubectl(&arguments).is_ok(), is_allowed, "{}: {question}", tenant.name);
    }
    assert_says(&viewer.stowage(&["pull", "app"]).unwrap_err(), &["forbidden", "the role edit"]);
    assert_says(&editor.stowage(&["where", "app"]).unwrap_err(), &["forbidden", "stowage-viewer"]);
    assert_says(&editor.stowage(&["clean", "--yes"]).unwrap_err(), &["forbidden", "administrator"]);

    let _binding = create(json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": "viewer"},
        "roleRef": {"kind": "ClusterRole", "name": "stowage-viewer"}, "subjects": [{"kind": "User", "name": "viewer"}],
    }));
    until("the viewer role to be enough", || viewer.stowage(&["where", "app"]).and(viewer.stowage(&["images"])));
}

#[test]
fn a_secret_of_stowages_namespace_is_of_no_use_to_a_team() {
    local_only!();
    let (team, image) = (Tenant::new("borrower"), sample_at("private.test/borrower/app:1", 0));
    let _secret = pull_secret(NAMESPACE, "borrowed", PASSWORD);
    let error = team.stowage(&["pull", &image, "--image-pull-secret", "borrowed", "--wait"]).unwrap_err();
    assert_says(&error, &["PullDenied"]);
    assert!(holders(&image).is_empty());
}

#[test]
fn a_spec_that_cannot_work_is_refused_with_the_cause() {
    let team = Tenant::new("careless");
    let many: Vec<_> = (0..21).map(|n| format!("app:{n}")).collect();
    for (spec, words) in [
        (json!({}), "needs images"),
        (json!({"images": many}), "at most 20"),
        (json!({"images": ["Not An Image"]}), "spec.images[0]"),
        (json!({"for": {"kind": "Pod", "name": "web"}}), "supported values"),
        (json!({"images": ["app"], "successPercent": 101}), "100"),
        (json!({"image": "app"}), "unknown field"),
    ] {
        let manifest = manifest_of(IMAGE_PULLS, "ImagePull", "careless", "app", spec);
        assert_says(&team.apply_text(&manifest.to_string()).unwrap_err(), &[words]);
    }
}
