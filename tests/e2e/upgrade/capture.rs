//! Writes the fixtures from a cluster that runs the previous release: `make test-upgrade UPDATE=1`.

use std::fs;
use std::path::Path;

use super::PREVIOUS;
use crate::support::*;

/// `chart` is that release's, inside its source tree.
pub fn write_fixtures(chart: &str) {
    let folder = Path::new(PREVIOUS);
    fs::create_dir_all(folder.join("samples")).unwrap();
    fs::copy(format!("{chart}/values.yaml"), folder.join("values.yaml")).unwrap();
    for sample in fs::read_dir(format!("{chart}/../../samples")).unwrap().map(Result::unwrap) {
        // Argo CD's settings, the script and the chart are not objects.
        if sample.path().extension() == Some("yaml".as_ref()) && sample.file_name() != "argocd-health.yaml" {
            fs::copy(sample.path(), folder.join("samples").join(sample.file_name())).unwrap();
        }
    }

    let write = |name: &str, items: Vec<Value>| {
        fs::write(folder.join(format!("{name}.yaml")), serde_saphyr::to_string(&items).unwrap()).unwrap();
    };
    let objects = |api_version, kind| list(api_version, kind, "", "").into_iter().map(trimmed).collect::<Vec<_>>();
    write("imagejobs", objects("eraser.sh/v1", "ImageJob"));
    write("imagelists", objects("eraser.sh/v1", "ImageList"));
    write("imagepulls", objects("stowage.dev/v1alpha1", "ImagePull"));
    write("nodeimagepolicies", objects("stowage.dev/v1alpha1", "NodeImagePolicy"));
    write("imageinventories", objects("stowage.dev/v1alpha1", "ImageInventory"));
    write("imagecheckconfigs", objects("stowage.dev/v1alpha1", "ImageCheckConfig"));
    write("admissionchecks", objects(stand_in::version(), "AdmissionCheck"));
    write("workloads", objects(stand_in::version(), "Workload"));
    write("nodes", objects("v1", "Node").iter().map(node_summary).collect());
    let config_maps = list("v1", "ConfigMap", NAMESPACE, "fieldSelector=metadata.name!=kube-root-ca.crt");
    write("configmaps", config_maps.into_iter().map(trimmed).collect());
}

fn trimmed(mut object: Value) -> Value {
    object["metadata"].as_object_mut().unwrap().remove("managedFields");
    object
}

/// Leaves out all that describes the machine.
fn node_summary(node: &Value) -> Value {
    let metadata = &node["metadata"];
    json!({
        "metadata": {
            "name": metadata["name"],
            "uid": metadata["uid"],
            "creationTimestamp": metadata["creationTimestamp"],
            "labels": metadata["labels"],
        },
        "status": {"conditions": [node.condition("Ready")], "nodeInfo": {"operatingSystem": "linux"}},
    })
}
