//! Durations as Go writes them.

use std::fmt;
use std::str::FromStr;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

/// Never negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Duration(std::time::Duration);

impl Duration {
    pub const fn seconds(seconds: u64) -> Self {
        Self(std::time::Duration::from_secs(seconds))
    }

    pub const fn milliseconds(milliseconds: u64) -> Self {
        Self(std::time::Duration::from_millis(milliseconds))
    }

    pub fn as_std(self) -> std::time::Duration {
        self.0
    }

    pub fn as_secs(self) -> u64 {
        self.0.as_secs()
    }

    pub fn after(self, start: Timestamp) -> Timestamp {
        start.saturating_add(SignedDuration::try_from(self.0).unwrap_or(SignedDuration::MAX)).unwrap_or(Timestamp::MAX)
    }

    pub fn before(self, end: Timestamp) -> Timestamp {
        end.saturating_sub(SignedDuration::try_from(self.0).unwrap_or(SignedDuration::MAX)).unwrap_or(Timestamp::MIN)
    }

    /// This, doubled `times` times, but no longer than `limit`.
    pub fn doubled(self, times: u32, limit: Self) -> Self {
        Self(self.0.saturating_mul(1 << times.min(30))).min(limit)
    }
}

/// The API server keeps whole seconds, so a time that is stored or compared must have no more.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

impl FromStr for Duration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<kube::core::Duration>() {
            Ok(duration) if !duration.is_negative() && !text.is_empty() => Ok(Self(duration.into())),
            _ => {
                Err(format!("{text:?} is not a duration: write it like 90s, 10m or 1h30m (there is no unit for days)"))
            }
        }
    }
}

impl TryFrom<String> for Duration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Duration> for String {
    fn from(duration: Duration) -> Self {
        duration.to_string()
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_zero() {
            return f.write_str("0s");
        }
        let (seconds, nanos) = (self.0.as_secs(), u64::from(self.0.subsec_nanos()));
        let parts = [(seconds / 3600, "h"), (seconds / 60 % 60, "m"), (seconds % 60, "s")];
        let parts = parts.into_iter().chain([(nanos / 1_000_000, "ms"), (nanos % 1_000_000, "ns")]);
        parts.filter(|(count, _)| *count > 0).try_for_each(|(count, unit)| write!(f, "{count}{unit}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_and_writes_go_durations() {
        for (written, shown) in
            [("90s", "1m30s"), ("1.5h", "1h30m"), ("0", "0s"), ("1500ms", "1s500ms"), ("72h", "72h")]
        {
            assert_eq!(written.parse::<Duration>().unwrap().to_string(), shown);
        }
        for text in ["", "1d", "10", "-1s", "1 h", "h"] {
            assert!(text.parse::<Duration>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_text_is_parsed_or_refused(text in "([0-9.]{0,24}(h|m|s|ms|µs|ns|d|-)){0,3}") {
            if let Ok(duration) = text.parse::<Duration>() {
                prop_assert!(duration.after(Timestamp::UNIX_EPOCH) >= Timestamp::UNIX_EPOCH);
                prop_assert_eq!(duration.to_string().parse::<Duration>().unwrap().as_secs(), duration.as_secs());
            }
        }
    }
}
