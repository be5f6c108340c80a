//! A job's answer to a registry's 429: all its nodes wait, and then one asks for all. Pure.

use jiff::Timestamp;

use crate::api::{Duration, ImageIndexes, RateLimit, whole_seconds};
use crate::image::Reference;

const FIRST_PAUSE: Duration = Duration::seconds(15);
const LONGEST_PAUSE: Duration = Duration::seconds(300);
/// A 429 comes at once, so a pull that has run this long shows that the registry serves again.
pub const TRIAL: Duration = Duration::seconds(30);

/// What a job under a rate limit may do now.
#[derive(Debug, PartialEq)]
pub enum Allowance {
    WaitUntil(Timestamp),
    /// One node may try. The others wait for its result.
    OneTrial,
    /// The retries are used up. Nodes go on, and fail the images that they would have to ask for.
    GiveUp,
}

impl RateLimit {
    pub fn allowance(&self, retries: u32, now: Timestamp) -> Allowance {
        match now < self.until {
            true if self.refusals > retries => Allowance::GiveUp,
            true => Allowance::WaitUntil(self.until),
            false => Allowance::OneTrial,
        }
    }

    /// Whether a pod that was created then is a trial, as opposed to one from before the pause.
    pub fn is_trial(&self, created: Timestamp) -> bool {
        created >= self.until
    }

    /// Begins a pause, because the registries of the images at `refused` have answered 429. `counts` is false while
    /// the kubelet has yet to try, whose credentials may have a quota of their own.
    pub fn extend(&mut self, pull: &[Reference], refused: &ImageIndexes, counts: bool, now: Timestamp) {
        let hosts: Vec<_> = refused.pick(pull).map(|(_, image)| image.name().host).collect();
        self.images.extend((0..pull.len()).filter(|index| hosts.contains(&pull[*index].name().host)));
        self.refusals = self.refusals.saturating_add(counts.into());
        self.until = whole_seconds(FIRST_PAUSE.doubled(self.refusals.saturating_sub(1), LONGEST_PAUSE).after(now));
    }
}
