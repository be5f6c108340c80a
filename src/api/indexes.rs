//! A set of positions in a list, small enough for a termination message or a status.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// Written in hex, four positions to a digit, lowest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ImageIndexes(BTreeSet<usize>);

impl std::ops::Deref for ImageIndexes {
    type Target = BTreeSet<usize>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl std::ops::DerefMut for ImageIndexes {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl ImageIndexes {
    /// The entries of `list` at these positions.
    pub fn pick<'a, T>(&self, list: &'a [T]) -> impl Iterator<Item = (usize, &'a T)> {
        self.0.iter().filter_map(|&index| Some((index, list.get(index)?)))
    }
}

impl FromIterator<usize> for ImageIndexes {
    fn from_iter<I: IntoIterator<Item = usize>>(positions: I) -> Self {
        Self(positions.into_iter().collect())
    }
}

impl From<ImageIndexes> for String {
    fn from(indexes: ImageIndexes) -> Self {
        let mut digits = vec![0; indexes.last().map_or(0, |last| last / 4 + 1)];
        for position in indexes.iter() {
            digits[position / 4] |= 1 << (position % 4);
        }
        digits.into_iter().filter_map(|digit| char::from_digit(digit, 16)).collect()
    }
}

impl TryFrom<String> for ImageIndexes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let mut indexes = Self::default();
        for (place, digit) in text.chars().enumerate() {
            let digit = digit.to_digit(16).ok_or("a set of positions is written in hex")?;
            indexes.extend((0..4).filter(|bit| digit >> bit & 1 == 1).map(|bit| place * 4 + bit));
        }
        Ok(indexes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_its_stored_form() {
        let indexes: ImageIndexes = [0, 3, 9].into_iter().collect();
        assert_eq!(String::from(indexes.clone()), "902");
        assert_eq!(ImageIndexes::try_from("902".to_owned()), Ok(indexes));
        assert!(ImageIndexes::try_from("9x".to_owned()).is_err());
    }
}
