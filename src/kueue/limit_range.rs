//! A LimitRange, cut down to what it demands of a helper's containers. Its size does not depend on the original's.

use serde::Deserialize;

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
