//! Whose a kubelet's download is. The runtime tells only its repository.
//!
//! containerd lets any pull use the layers that are on a node. So a team's nodes are fed only what the registry has
//! given to that team's own namespace, and a download counts as that only if nobody else on the node could have asked.

use crate::api::{ImageJob, Store};
use crate::image::{Name, Reference};
use crate::nodes::Node;
use crate::pods::Pod;

/// What a node's pods and the cluster's jobs say about a download from the repository of one of a job's images.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Attribution {
    /// It may be for someone else, or for another image of that repository.
    pub is_in_doubt: bool,
    pub is_awaited_by_pod: bool,
}

impl Attribution {
    /// Begins with the other jobs that may be pulling on the node.
    pub fn by_jobs(job: &ImageJob, image: &Reference, node: &Node, jobs: &Store<ImageJob>) -> Self {
        let Some(request) = job.request() else { return Self::default() };
        let source = image.name().source();
        let could_have_asked = |other: &ImageJob| {
            let spec = other.effective_spec();
            !other.is_finished()
                && other.request().is_none_or(|theirs| theirs.namespace != request.namespace)
                && spec.nodes.matches(node)
                && spec.pulling.pull.iter().any(|theirs| theirs.name().source() == source)
        };
        Self { is_in_doubt: jobs.values().any(|other| could_have_asked(other)), is_awaited_by_pod: false }
    }

    /// Adds one of the pods that are bound to the node.
    pub fn add_pod(&mut self, job: &ImageJob, image: &Reference, pod: &Pod) {
        if pod.is_finished() || pod.works_for(&job.metadata) {
            return;
        }
        let source = image.name().source();
        let is_of_repository = |name: &str| Name::split(name).source() == source;
        let is_strangers = job.request().is_some_and(|request| request.namespace != pod.metadata.namespace);
        self.is_in_doubt |= is_strangers && pod.images().any(is_of_repository);
        for container in pod.containers.iter().filter(|it| !it.is_pulled() && is_of_repository(&it.image)) {
            self.is_in_doubt |= !container.image.parse::<Reference>().is_ok_and(|theirs| theirs == *image);
            self.is_awaited_by_pod |= pod.role().is_empty();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{from_json, node, store};

    const IMAGE: &str = "a.io/team/app:1";

    fn job(name: &str, namespace: Option<&str>, image: &str) -> Value {
        let request = namespace.map(|namespace| {
            json!({"apiVersion": "stowage.dev/v1alpha1", "kind": "ImagePull", "namespace": namespace, "name": "it", "uid": name})
        });
        json!({"metadata": {"name": name, "uid": name}, "spec": {"pull": [image], "requestedBy": request}})
    }

    #[test]
    fn a_download_is_a_teams_own_only_if_no_other_job_on_the_node_names_its_repository() {
        for (namespace, image, is_in_doubt) in [
            (Some("team"), IMAGE, false),
            (Some("rival"), "a.io/team/other:1", false),
            (Some("rival"), "a.io:5000/team/app:2", true),
            (None, IMAGE, true),
        ] {
            let own = job("own", Some("team"), IMAGE);
            let jobs = store([own.clone(), job("other", namespace, image)]);
            let found = Attribution::by_jobs(&from_json(own), &IMAGE.parse().unwrap(), &node("n", &[]), &jobs);
            assert_eq!(found.is_in_doubt, is_in_doubt, "{namespace:?} {image}");
        }
    }

    #[test]
    fn a_pod_puts_a_download_in_doubt_if_it_is_a_strangers_or_waits_for_another_tag() {
        for (requester, namespace, image, image_id, expected) in [
            (Some("team"), "team", IMAGE, "", (false, true)),
            (Some("team"), "team", "a.io/team/app:2", "", (true, true)),
            (Some("team"), "team", "a.io/team/app:0", "sha256:0", (false, false)),
            (Some("team"), "rival", IMAGE, "sha256:1", (true, false)),
            (Some("team"), "rival", "a.io/team/other:1", "", (false, false)),
            (None, "rival", IMAGE, "", (false, true)),
        ] {
            let pod = json!({
                "metadata": {"name": "pod", "namespace": namespace},
                "spec": {"containers": [{"name": "main", "image": image}]},
                "status": {"containerStatuses": [{"name": "main", "imageID": image_id}]},
            });
            let mut found = Attribution::default();
            found.add_pod(&from_json(job("own", requester, IMAGE)), &IMAGE.parse().unwrap(), &from_json(pod));
            assert_eq!((found.is_in_doubt, found.is_awaited_by_pod), expected, "{namespace} {image}");
        }
    }
}
