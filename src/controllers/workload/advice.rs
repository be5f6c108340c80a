//! What to tell a user whose workload has a bad image. No advice deletes a pod, or leaves one waiting for good. Pure.

use jiff::Timestamp;

use crate::api::{Meta, OnBadImage, Reason};
use crate::image::Reference;
use crate::kueue::OwnerKind;
use crate::protocol::Fault;

pub fn cause(image: &Reference, fault: &Fault) -> String {
    let why = if fault.reason == Reason::PullDenied {
        "access is denied, or it does not exist"
    } else {
        "it is not in the registry"
    };
    format!("Cannot pull {image}: {why}")
}

/// How to give such an owner another image.
pub fn correction(kind: OwnerKind) -> &'static str {
    match kind {
        OwnerKind::Job => "create the job again with the right image",
        OwnerKind::Pods | OwnerKind::ServingPods => "correct it in each pod with kubectl set image",
        OwnerKind::Deployment => "correct it in the Deployment",
        // Kueue replaces a waiting pod of an earlier revision, which the StatefulSet's own controller would not.
        OwnerKind::StatefulSet => "correct it in the StatefulSet",
        OwnerKind::LeaderWorkerSet => "correct it in the LeaderWorkerSet",
    }
}

pub fn while_parked(kind: OwnerKind, on_bad_image: OnBadImage, deadline: Timestamp) -> String {
    let advice = format!(
        "It waits without quota, and resumes by itself: push the image or add its pull secret, or {}",
        correction(kind)
    );
    match on_bad_image {
        OnBadImage::Admit => format!("{advice}. At {deadline} it is queued all the same"),
        OnBadImage::Reject if kind.is_serving() => advice,
        OnBadImage::Reject => format!("{advice}. At {deadline} it is rejected"),
    }
}

pub fn after_rejection(kind: OwnerKind, Meta { name, namespace, .. }: &Meta) -> String {
    match kind {
        // Kueue makes a new Workload for a suspended job.
        OwnerKind::Job => format!(
            "Create the job again with the right image; or push it, or add its pull secret, and run: \
             kubectl -n {namespace} delete workload {name}"
        ),
        // Kueue would delete these pods with their Workload.
        _ => format!(
            "Push it, or add its pull secret, or {}; then run: \
             kubectl -n {namespace} patch workload {name} --type merge -p '{{\"spec\":{{\"active\":true}}}}'",
            correction(kind)
        ),
    }
}
