//! Every reason that Stowage gives in a condition, a failure, a skip or an Event.

use serde::{Deserialize, Serialize};

use crate::image::PullFailure;

macro_rules! reasons {
    ($($name:ident)*) => {
        /// `docs/troubleshooting.md` explains each one; a test keeps it complete.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Reason {
            $($name,)*
            /// Written by a later release.
            #[serde(other)]
            Unknown,
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name,)* Self::Unknown];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                    Self::Unknown => "Unknown",
                }
            }
        }
    };
}

reasons! {
    // A job as a whole.
    Started Running Paused Waiting Preempted Restarted Completed NodesFailed NoNodes
    // A node that failed.
    ImageNotFound PullDenied NoPlatformMatch PullFailed DiskFull SecretNotFound SecretInvalid RuntimeUnreachable
    RemoveFailed ProtectionUnknown OrderExpired PodRefused NodeFull PodCannotStart WorkerFailed Timeout TemplateGone
    CannotScan ScannerFailed DiskTargetNotMet SharingUnavailable PinFailed TooManyReferences
    ContentStoreNotFound DiskNotMeasured Copied
    // A node that was skipped.
    NotLinux VirtualNode NodeNotReady NodeGone Filtered DiskPressure
    // An AdmissionCheck.
    Active ConfigNotFound InvalidParameters Probing ProbeSucceeded CachesCurrent CacheStale
    // A Workload.
    Pulling ImagesPresent ImagesPulled NothingToPull NoCandidates TooManyCandidates WaitingForNodes Placing
    WaitingForRoom NodeLeftCold BadImage MalformedImage Rejected Warming Warmed PartlyWarmed WarmingFailed Requeued TooManyImages
    Unreadable Recorded
    // Eraser's resources.
    Ignored InvalidEntry ConfigLoaded InvalidConfig UnusedFields ConfigIncomplete
    // A NodeImagePolicy.
    NodesReady NodesPending BackingOff Suspended Scheduled InvalidSchedule JobCreated ImagesEvicted
    TaintLifted StartupTimeout Permitted PermissionMissing ImagesPinned PinsPending CannotPin
    // An ImagePull.
    WorkloadNotFound TagMoved ImagePullRefused
}

impl Reason {
    /// Whether a job can fail on a node for this.
    pub fn fails_a_node(self) -> bool {
        (Self::ImageNotFound..=Self::ScannerFailed).contains(&self) || self == Self::DiskPressure
    }

    /// Whether the registry has said that an image is missing, or not for these credentials.
    pub fn is_bad_image(self) -> bool {
        matches!(self, Self::ImageNotFound | Self::PullDenied)
    }

    /// Whether a node had no room for an image or a pod.
    pub fn is_lack_of_room(self) -> bool {
        matches!(self, Self::DiskFull | Self::DiskPressure | Self::NodeFull)
    }

    /// Whether a pull that failed for this would have failed on any node of the same platform.
    pub fn is_common_to_nodes(self) -> bool {
        !self.is_transient() || matches!(self, Self::PullFailed | Self::Timeout | Self::PodRefused)
    }

    /// Whether the same attempt could go better later.
    pub fn is_transient(self) -> bool {
        use Reason::*;
        !matches!(
            self,
            ImageNotFound
                | PullDenied
                | NoPlatformMatch
                | SecretNotFound
                | SecretInvalid
                | TemplateGone
                | CannotScan
                | ScannerFailed
        )
    }
}

impl From<PullFailure> for Reason {
    fn from(failure: PullFailure) -> Self {
        match failure {
            PullFailure::Missing => Self::ImageNotFound,
            PullFailure::Denied => Self::PullDenied,
            PullFailure::NoPlatform => Self::NoPlatformMatch,
            PullFailure::NoSpace => Self::DiskFull,
            PullFailure::Throttled | PullFailure::Other => Self::PullFailed,
        }
    }
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}
