//! A LimitRange, cut down to what it demands of a helper's containers. Its size does not depend on the original's.

use serde::Deserialize;

use super::Requirements;
use crate::api::{Store, in_namespace};
use crate::nodes::{Quantity, Resources};

/// The only resources that a helper asks for.
const NEEDS: [Need; 3] = [
    Need { resource: "cpu", enough: 100, least: 10, unit: 1 },
    Need { resource: "memory", enough: 32_000 << 20, least: 16_000 << 20, unit: 1000 },
    Need { resource: "ephemeral-storage", enough: 64_000 << 20, least: 16_000 << 20, unit: 1000 },
];

/// The amounts are in thousandths, as a [`Quantity`] is.
struct Need {
    resource: &'static str,
    /// What a container is given where a limit must be set.
    enough: u64,
    /// The least that it gets going with.
    least: u64,
    /// A share of a pod's limit is a multiple of this, since there is no fraction of a byte.
    unit: u64,
}

/// The strictest of a LimitRange's limits on containers, and on the sums over a pod's containers.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Encoded")]
pub struct LimitRange {
    container: Bounds,
    pod: Bounds,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Bounds {
    min: Resources,
    max: Resources,
    max_limit_request_ratio: Resources,
}

impl LimitRange {
    /// Roughly how many bytes it takes in a cache.
    pub(super) fn footprint(&self) -> usize {
        let bytes = |it: &Bounds| it.min.heap_bytes() + it.max.heap_bytes() + it.max_limit_request_ratio.heap_bytes();
        size_of::<Self>() + bytes(&self.container) + bytes(&self.pod)
    }
}

/// How large a helper may be within its namespace's limits on a whole pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HelperSize {
    pub containers: usize,
}

impl HelperSize {
    pub fn of(ranges: &Store<LimitRange>, namespace: &str) -> Self {
        let all = || in_namespace(ranges, namespace);
        let fitting = NEEDS.iter().filter_map(|need| {
            let Quantity(of_pod) = all().filter_map(|range| range.pod.max.get(need.resource)).min()?;
            let Quantity(least) =
                all().filter_map(|range| range.container.min.get(need.resource)).max().unwrap_or_default();
            usize::try_from(of_pod / least.max(need.least)).ok()
        });
        Self { containers: fitting.min().unwrap_or(usize::MAX).max(1) }
    }

    /// A helper has a container for each image, and one more if that fits.
    pub fn images(self) -> usize {
        (self.containers - 1).max(1)
    }
}

/// What each of a helper's `containers` asks for: zero, which a ResourceQuota accepts as stated, unless a LimitRange
/// asks for more.
pub fn least_resources(ranges: &Store<LimitRange>, namespace: &str, containers: usize) -> Requirements {
    let all = || in_namespace(ranges, namespace);
    let mut requests = Vec::new();
    let mut limits = Vec::new();
    for Need { resource, enough, unit, .. } in NEEDS {
        let divisor = containers.max(1) as u64 * unit;
        let share_of_min = |range: &LimitRange| Some(Quantity(range.pod.min.get(resource)?.0.div_ceil(divisor) * unit));
        let share_of_max = |range: &LimitRange| Some(Quantity(range.pod.max.get(resource)?.0 / divisor * unit));
        let least = all().flat_map(|range| [range.container.min.get(resource), share_of_min(range)]).flatten().max();
        let most = all().flat_map(|range| [range.container.max.get(resource), share_of_max(range)]).flatten().min();
        let mut bounds = all().flat_map(|range| [&range.container, &range.pod]);
        let has_ratio = bounds.any(|bounds| bounds.max_limit_request_ratio.get(resource).is_some());
        let is_bound = least.is_some() || most.is_some() || has_ratio;
        let limit = if is_bound {
            Quantity(enough).min(most.unwrap_or(Quantity(u64::MAX))).max(least.unwrap_or_default())
        } else {
            Quantity(0)
        };
        // A limit of zero on storage is a real one.
        if is_bound || resource != "ephemeral-storage" {
            requests.push((resource, if has_ratio { limit } else { least.unwrap_or_default() }));
            limits.push((resource, limit));
        }
    }
    Requirements { requests: requests.into_iter().collect(), limits: limits.into_iter().collect() }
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
        let limits = spec.limits.unwrap_or_default();
        Self { container: Bounds::strictest(&limits, "Container"), pod: Bounds::strictest(&limits, "Pod") }
    }
}

impl Bounds {
    fn strictest(limits: &[Limit], kind: &str) -> Self {
        let strictest = |field: fn(&Limit) -> &Resources, stricter: fn(Quantity, Quantity) -> Quantity| {
            let of_kind = || limits.iter().filter(|limit| limit.r#type == kind);
            let of = |name: &str| of_kind().filter_map(|limit| field(limit).get(name)).reduce(stricter);
            NEEDS.iter().filter_map(|need| Some((need.resource, of(need.resource)?))).collect::<Resources>()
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
        assert_eq!(json!([range.pod.min, range.pod.max]), json!([{"cpu": "5000"}, {"memory": "1"}]));
    }

    #[test]
    fn a_helpers_containers_share_the_limits_on_a_whole_pod() {
        let pod = |bounds: Value| json!({"type": "Pod", "min": bounds["min"].as_object().cloned().unwrap_or_default(), "max": bounds["max"]});
        let container = json!({"type": "Container", "min": {"cpu": "80m"}});
        for (limits, most, containers, request, limit) in [
            (json!([pod(json!({"max": {"cpu": "200m"}}))]), 20, 3, "0", "66m"),
            (json!([pod(json!({"max": {"cpu": "200m"}})), container]), 2, 2, "80m", "100m"),
            (json!([pod(json!({"min": {"cpu": "1"}, "max": {"cpu": "2"}}))]), 200, 3, "334m", "334m"),
        ] {
            let ranges = crate::testing::store([
                json!({"metadata": {"name": "it", "namespace": "team"}, "spec": {"limits": limits}}),
            ]);
            let resources = json!(least_resources(&ranges, "team", containers));
            assert_eq!(HelperSize::of(&ranges, "team").containers, most, "{limits}");
            assert_eq!([&resources["requests"]["cpu"], &resources["limits"]["cpu"]], [request, limit], "{limits}");
        }
    }
}
