//! What to do about a pod that the API server has refused. Pure.

use crate::protocol::Fault;

/// The chart's ValidatingAdmissionPolicy, which confines the pods that the manager makes in teams' namespaces.
pub const OWN_ADMISSION_POLICY: &str = "stowage-helper-pods";

/// Pod Security and GKE Autopilot both refuse a worker for its socket.
pub fn worker_advice(refusal: &Fault) -> Option<&'static str> {
    refusal.message.to_lowercase().contains("hostpath").then_some(
        "workers need the runtime's socket, so allow host paths in Stowage's namespace; where that cannot be done, as \
         on GKE Autopilot, only pullMethod: Kubelet works",
    )
}

/// For a pod in a team's namespace.
pub fn helper_advice(refusal: &Fault) -> &'static str {
    let says = |words: &str| refusal.message.to_lowercase().contains(words);
    if says(OWN_ADMISSION_POLICY) {
        "a mutating webhook has changed the helper pod, which Stowage's own admission policy then refuses, so ask an \
         administrator to have that webhook skip pods with the label stowage.dev/role=helper"
    } else if says("quota") {
        "a pull needs one short-lived pod for each node, so make room for those in the namespace's ResourceQuota"
    } else if says("schedulinggates") || says("kueue") {
        "Kueue would queue the helper pod, as it does any pod where a LocalQueue is named default, so name in `for` a \
         workload that Kueue manages (a suspended Job will do), or ask an administrator to have Kueue's pod webhook \
         skip pods with the label stowage.dev/role=helper"
    } else if says("serviceaccount") && says("not found") {
        "create the service account, or name another"
    } else {
        "an admission rule refuses the helper pod, so ask an administrator to allow pods with the label \
         stowage.dev/role=helper"
    }
}
