//! Why a request to the API server failed.

use std::time::Duration;

/// A request that failed. Every reconcile returns this, since planning itself cannot fail.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("no answer from the API server: {0}")]
    Unanswered(String),
    #[error("unreadable answer: {0}")]
    Unreadable(#[from] serde_json::Error),
    #[error("this manager's lease has run out")]
    NotLeader,
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            kube::Error::SerdeError(error) => Self::Unreadable(error),
            other => Self::Unanswered(other.to_string()),
        }
    }
}

impl Error {
    /// The HTTP status, if the API server answered.
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// A conflict means that the write was planned from an object that has changed since.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    pub fn is_forbidden(&self) -> bool {
        self.code() == Some(403)
    }

    pub fn is_already_exists(&self) -> bool {
        matches!(self, Self::Refused(status) if status.is_already_exists())
    }

    /// How long the API server has asked to be left alone.
    pub(super) fn retry_after(&self) -> Duration {
        let Self::Refused(status) = self else { return Duration::ZERO };
        Duration::from_secs(status.details.as_ref().map_or(0, |details| details.retry_after_seconds.into()))
    }

    /// Whether the API server may still carry out the request that failed in this way.
    pub(super) fn may_still_land(&self) -> bool {
        matches!(self, Self::Unanswered(_)) || self.code() >= Some(500)
    }
}
