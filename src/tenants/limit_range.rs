//! A LimitRange, cut down to what it demands of a helper's containers. Its size does not depend on the original's.

use serde::Deserialize;

use super::Requirements;
use crate::api::{Store, in_namespace};
use crate::nodes::{Quantity, Resources};

/// The only resources that a helper asks for.
const RESOURCES: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];

/// The strictest of a LimitRange's limits on pods and containers.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Encoded")]
pub struct LimitRange {
    pub min: Resources,
    pub max: Resources,
    pub max_limit_request_ratio: Resources,
}

impl LimitRange {
    /// Roughly how many bytes it takes in a cache.
    pub(super) fn footprint(&self) -> usize {
        size_of::<Self>() + self.min.heap_bytes() + self.max.heap_bytes() + self.max_limit_request_ratio.heap_bytes()
    }
}

/// What a helper's container asks for: zero, which a ResourceQuota accepts as stated, unless a LimitRange asks for more.
pub fn least_resources(ranges: &Store<LimitRange>, namespace: &str) -> Requirements {
    let limits: Vec<_> = in_namespace(ranges, namespace).collect();
    let (mut requests, mut ceilings) = (Vec::new(), Vec::new());
    // With what a container needs to get going, where a limit must be set.
    for (resource, enough) in [("cpu", 100), ("memory", 32_000 << 20), ("ephemeral-storage", 64_000 << 20)] {
        let least = limits.iter().filter_map(|limit| limit.min.get(resource)).max();
        let most = limits.iter().filter_map(|limit| limit.max.get(resource)).min();
        let has_ratio = limits.iter().any(|limit| limit.max_limit_request_ratio.get(resource).is_some());
        let is_bound = least.is_some() || most.is_some() || has_ratio;
        let ceiling = if is_bound {
            Quantity(enough).min(most.unwrap_or(Quantity(u64::MAX))).max(least.unwrap_or_default())
        } else {
            Quantity(0)
        };
        // A limit of zero on storage is a real one.
        if is_bound || resource != "ephemeral-storage" {
            requests.push((resource, if has_ratio { ceiling } else { least.unwrap_or_default() }));
            ceilings.push((resource, ceiling));
        }
    }
    Requirements { requests: requests.into_iter().collect(), limits: ceilings.into_iter().collect() }
}

#[derive(Deserialize)]
struct Encoded {
    #[serde(default)]
    spec: Spec,
}

#[derive(Default, Deserialize)]
struct Spec {
    limits: Option<Vec<Limit>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Limit {
    r#type: String,
    min: Resources,
    max: Resources,
    max_limit_request_ratio: Resources,
}

impl From<Encoded> for LimitRange {
    fn from(Encoded { spec }: Encoded) -> Self {
        let mut limits = spec.limits.unwrap_or_default();
        limits.retain(|limit| limit.r#type != "PersistentVolumeClaim");
        let strictest = |field: fn(&Limit) -> &Resources, stricter: fn(Quantity, Quantity) -> Quantity| {
            let of = |name: &str| limits.iter().filter_map(|limit| field(limit).get(name)).reduce(stricter);
            RESOURCES.into_iter().filter_map(|name| Some((name, of(name)?))).collect::<Resources>()
        };
        Self {
            min: strictest(|limit| &limit.min, Quantity::max),
            max: strictest(|limit| &limit.max, Quantity::min),
            max_limit_request_ratio: strictest(|limit| &limit.max_limit_request_ratio, Quantity::min),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::from_json;

    #[test]
    fn thousands_of_limits_come_down_to_the_strictest() {
        let limit = |n: u32| json!({"type": "Pod", "min": {"cpu": n, format!("a.io/r{n}"): 1}, "max": {"memory": n}});
        let claims = json!({"type": "PersistentVolumeClaim", "min": {"memory": 1}});
        let limits: Value = (1..=5000).map(limit).chain([claims]).collect();
        let range: LimitRange = from_json(json!({"spec": {"limits": limits}}));
        assert_eq!(json!([range.min, range.max]), json!([{"cpu": "5000"}, {"memory": "1"}]));
    }
}
