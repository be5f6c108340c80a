//! Resource quantities.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// In thousandths, rounded up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity(pub u64);

impl Quantity {
    pub fn parse(text: &str) -> Option<Self> {
        const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
        const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
        let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let position =
            |units: &[&str]| units.iter().position(|unit| *unit == &text[number.len()..]).map(|at| at as i32);
        let scale = position(&BINARY).map(|at| 1000.0 * 1024f64.powi(at + 1));
        let scale = scale.or(position(&DECIMAL).map(|at| 1000f64.powi(at - 2)))?;
        let value = number.parse::<f64>().ok().filter(|value| *value >= 0.0)? * scale;
        // The nudge keeps 0.1 * 1000 from rounding up to 101.
        Some(Self((value - 1e-7).ceil() as u64))
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text,
            other => other.to_string(),
        };
        Self::parse(&text)
            .ok_or_else(|| serde::de::Error::custom(format!("{text:?} is not a quantity like 500Mi or 100m")))
    }
}

impl From<Quantity> for resource::Quantity {
    fn from(Quantity(thousandths): Quantity) -> Self {
        const MEBI: u64 = 1000 << 20;
        Self(match thousandths {
            0 => "0".to_owned(),
            _ if thousandths % MEBI == 0 => format!("{}Mi", thousandths / MEBI),
            _ if thousandths % 1000 == 0 => (thousandths / 1000).to_string(),
            _ => format!("{thousandths}m"),
        })
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        resource::Quantity::from(*self).serialize(serializer)
    }
}

/// Quantities by resource name. A slice, because a map of three entries costs half a kilobyte.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<Box<str>, Quantity>", into = "BTreeMap<Box<str>, Quantity>")]
pub struct Resources(Box<[(Box<str>, Quantity)]>);

impl Resources {
    /// As a container's spec has them.
    pub fn to_map(&self) -> BTreeMap<String, resource::Quantity> {
        self.iter().map(|(name, quantity)| (name.to_owned(), quantity.into())).collect()
    }

    pub fn get(&self, name: &str) -> Option<Quantity> {
        self.iter().find_map(|(own, quantity)| (own == name).then_some(quantity))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Quantity)> {
        self.0.iter().map(|(name, quantity)| (&**name, *quantity))
    }

    /// Every resource of either; `combine` decides those that both have.
    pub fn merge(&self, other: &Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        let mut merged = BTreeMap::from(self.clone());
        for (name, quantity) in other.iter() {
            merged.entry(name.into()).and_modify(|own| own.0 = combine(own.0, quantity.0)).or_insert(quantity);
        }
        merged.into()
    }

    /// Roughly how many bytes it holds on the heap.
    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.0) + self.iter().map(|(name, _)| name.len()).sum::<usize>()
    }

    pub fn fit_in(&self, room: &Self) -> bool {
        self.iter().all(|(name, needed)| needed <= room.get(name).unwrap_or_default())
    }
}

impl From<BTreeMap<Box<str>, Quantity>> for Resources {
    fn from(map: BTreeMap<Box<str>, Quantity>) -> Self {
        Self(map.into_iter().collect())
    }
}

impl From<Resources> for BTreeMap<Box<str>, Quantity> {
    fn from(resources: Resources) -> Self {
        resources.0.into_iter().collect()
    }
}

impl<'a> FromIterator<(&'a str, Quantity)> for Resources {
    fn from_iter<I: IntoIterator<Item = (&'a str, Quantity)>>(entries: I) -> Self {
        entries.into_iter().map(|(name, quantity)| (name.into(), quantity)).collect::<BTreeMap<_, _>>().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_notation() {
        for (text, milli) in [
            ("0", 0),
            ("0.1", 100),
            ("100m", 100),
            ("2", 2000),
            ("1Ki", 1_024_000),
            ("1e3", 1_000_000),
            ("1.5k", 1_500_000),
            ("10u", 1),
            ("1e999", u64::MAX),
            ("99999999999Ei", u64::MAX),
        ] {
            assert_eq!(Quantity::parse(text), Some(Quantity(milli)), "{text}");
        }
        for text in ["", "Mi", "1MB", "-1", "1 Gi", "NaN"] {
            assert_eq!(Quantity::parse(text), None, "{text}");
        }
    }
}
