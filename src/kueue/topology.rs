//! A topology assignment: the domains that Kueue has put a pod set in.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::api::Labels;
use crate::tenants::pod_set::strings_bytes;

/// Room for 20,000 hosts. A short encoding can stand for far more, since a prefix is repeated for each domain.
const MAX_BYTES: usize = 2 << 20;

/// The topology domains to which Kueue has assigned a pod set.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Encoded")]
pub struct Topology {
    /// Node label keys.
    levels: Vec<String>,
    /// A label value for each level.
    domains: BTreeSet<Vec<String>>,
}

impl Topology {
    pub fn names_hosts(&self) -> bool {
        self.levels.iter().any(|level| level == "kubernetes.io/hostname")
    }

    /// Roughly how many bytes it holds on the heap.
    pub(super) fn heap_bytes(&self) -> usize {
        strings_bytes(&self.levels) + self.domains.iter().map(|values| domain_bytes(values)).sum::<usize>()
    }

    pub fn contains(&self, labels: &Labels) -> bool {
        let values: Option<Vec<_>> = self.levels.iter().map(|level| labels.get(level).map(str::to_owned)).collect();
        values.is_some_and(|values| self.domains.contains(&values))
    }
}

/// `v1beta1` has `domains`, and `v1beta2` has `slices`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Encoded {
    levels: Vec<String>,
    domains: Vec<Domain>,
    slices: Vec<Slice>,
}

#[derive(Deserialize)]
struct Domain {
    values: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Slice {
    domain_count: usize,
    values_per_level: Vec<Values>,
}

#[derive(Deserialize)]
struct Values {
    universal: Option<String>,
    individual: Option<Individual>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Individual {
    prefix: String,
    suffix: String,
    roots: Vec<String>,
}

impl Values {
    fn at(&self, position: usize) -> Option<String> {
        match &self.individual {
            Some(Individual { prefix, suffix, roots }) => Some(format!("{prefix}{}{suffix}", roots.get(position)?)),
            None => self.universal.clone(),
        }
    }
}

fn domain_bytes(values: &[String]) -> usize {
    size_of::<Vec<String>>() + strings_bytes(values)
}

impl TryFrom<Encoded> for Topology {
    type Error = String;

    fn try_from(Encoded { levels, domains, slices }: Encoded) -> Result<Self, String> {
        let sliced = slices.iter().flat_map(|slice| {
            (0..slice.domain_count).map_while(|at| slice.values_per_level.iter().map(|values| values.at(at)).collect())
        });
        let mut topology = Self { levels, domains: BTreeSet::new() };
        let mut bytes = 0;
        for values in domains.into_iter().map(|domain| domain.values).chain(sliced) {
            bytes += domain_bytes(&values);
            if bytes > MAX_BYTES {
                return Err(format!("its domains are too large, and the limit is {MAX_BYTES} bytes"));
            }
            topology.domains.insert(values);
        }
        Ok(topology)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from_json;

    #[test]
    fn both_encodings_mean_the_same() {
        let levels = ["rack", "kubernetes.io/hostname"];
        let domains =
            [["r1", "gpu-1.x"], ["r1", "gpu-2.x"], ["r2", "big"]].map(|values| json!({"values": values, "count": 1}));
        let slices = json!([
            {"domainCount": 2, "valuesPerLevel": [{"universal": "r1"}, {"individual": {"prefix": "gpu-", "suffix": ".x", "roots": ["1", "2"]}}]},
            {"domainCount": 1, "valuesPerLevel": [{"universal": "r2"}, {"universal": "big"}]},
        ]);
        let topology: Topology = from_json(json!({"levels": levels, "slices": slices}));
        assert_eq!(topology, from_json(json!({"levels": levels, "domains": domains})));
        let node = |rack, host| levels.into_iter().zip([rack, host]).collect();
        assert!(
            topology.names_hosts()
                && topology.contains(&node("r1", "gpu-2.x"))
                && !topology.contains(&node("r2", "gpu-2.x"))
        );
    }

    #[test]
    fn a_count_of_domains_at_the_integer_limit_is_refused() {
        for values in [json!([]), json!([{"universal": "a"}])] {
            let slices = json!([{"domainCount": u64::MAX, "valuesPerLevel": values}]);
            assert!(Topology::deserialize(json!({"slices": slices})).unwrap_err().to_string().contains("the limit is"));
        }
    }
}
