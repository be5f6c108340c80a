//! Where each of a job's images stands on one node.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{ImageIndexes, Reason, Step};

/// Only the images at the first positions keep their [`Mark`], so that a job with 500 images has a small status.
const MARKED_POSITIONS: usize = 100;

/// The first 32 bits of an image ID or a digest, which is enough to see that a tag has moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark(u32);

impl Mark {
    /// Takes a hash with or without its `sha256:`.
    pub fn of(hash: &str) -> Option<Self> {
        let hex = hash.rsplit(':').next()?;
        u32::from_str_radix(hex.get(..8)?, 16).ok().map(Self)
    }
}

/// Where one image stands on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageState {
    /// It waits until the node is done with the images that go first.
    Queued,
    /// A worker is to look for it, and to pull it or leave it to the kubelet.
    Wanted,
    /// The node has the name, and waits to hear what the registry has told another node.
    Unverified {
        digest: Option<Mark>,
    },
    /// The node has the name, and a worker is to have it pulled all the same.
    Suspect,
    /// The node has the name, and its kubelet is to say whether the team's pods may use it.
    Rechecking,
    /// The kubelet is to pull it. The ID that the name had before tells `Present` from `Pulled`.
    WithKubelet {
        earlier_id: Option<Mark>,
    },
    /// The kubelet has pulled it, and a worker is to measure it.
    Unmeasured {
        earlier_id: Option<Mark>,
    },
    /// The kubelet's pod ran out of time. It reports on no image until it is done with all, so a worker is to look.
    TimedOut {
        earlier_id: Option<Mark>,
    },
    /// The registry has failed, and a worker is to copy it from other nodes. `id` is the ID on which they agree.
    ToCopy {
        id: Option<Mark>,
    },
    /// The same after the registry's refusal, when only an image that came from no registry is copied.
    ToCopyIfLocal {
        id: Option<Mark>,
    },
    Landed {
        digest: Option<Mark>,
    },
    /// It has failed, because the node has no room for it or for a pod.
    NoRoom,
    /// It has failed for any other cause.
    Failed,
}

impl ImageState {
    pub fn after_failure(reason: Reason) -> Self {
        if reason.is_lack_of_room() { Self::NoRoom } else { Self::Failed }
    }

    /// The step that takes it further, if any does.
    pub fn step(self) -> Option<Step> {
        match self {
            Self::Wanted | Self::Suspect | Self::ToCopy { .. } | Self::ToCopyIfLocal { .. } => Some(Step::Pull),
            Self::WithKubelet { .. } | Self::Rechecking => Some(Step::KubeletPull),
            Self::Unmeasured { .. } | Self::TimedOut { .. } => Some(Step::Measure),
            Self::Unverified { .. } => Some(Step::AwaitRegistry),
            Self::Queued | Self::Landed { .. } | Self::NoRoom | Self::Failed => None,
        }
    }

    /// The ID that the name had before it was left to the kubelet.
    pub fn earlier_id(self) -> Option<Mark> {
        match self {
            Self::WithKubelet { earlier_id } | Self::Unmeasured { earlier_id } | Self::TimedOut { earlier_id } => {
                earlier_id
            }
            _ => None,
        }
    }

    pub fn is_to_copy(self) -> bool {
        matches!(self, Self::ToCopy { .. } | Self::ToCopyIfLocal { .. })
    }

    /// Whether the node is known to have it as the job asks.
    pub fn is_on_node(self) -> bool {
        matches!(self, Self::Unmeasured { .. } | Self::Landed { .. })
    }

    fn letter_and_mark(self) -> (char, Option<Mark>) {
        match self {
            Self::Queued => ('q', None),
            Self::Wanted => ('w', None),
            Self::Unverified { digest } => ('v', digest),
            Self::Suspect => ('s', None),
            Self::Rechecking => ('r', None),
            Self::WithKubelet { earlier_id } => ('k', earlier_id),
            Self::Unmeasured { earlier_id } => ('m', earlier_id),
            Self::TimedOut { earlier_id } => ('t', earlier_id),
            Self::ToCopy { id } => ('c', id),
            Self::ToCopyIfLocal { id } => ('i', id),
            Self::Landed { digest } => ('l', digest),
            Self::NoRoom => ('n', None),
            Self::Failed => ('f', None),
        }
    }

    fn from_letter(letter: char, mark: Option<Mark>) -> Option<Self> {
        Some(match letter {
            'q' => Self::Queued,
            'w' => Self::Wanted,
            'v' => Self::Unverified { digest: mark },
            's' => Self::Suspect,
            'r' => Self::Rechecking,
            'k' => Self::WithKubelet { earlier_id: mark },
            'm' => Self::Unmeasured { earlier_id: mark },
            't' => Self::TimedOut { earlier_id: mark },
            'c' => Self::ToCopy { id: mark },
            'i' => Self::ToCopyIfLocal { id: mark },
            'l' => Self::Landed { digest: mark },
            'n' => Self::NoRoom,
            'f' => Self::Failed,
            _ => return None,
        })
    }
}

/// The state of each image, by its position in `spec.pull`. A name that repeats an earlier one has none.
///
/// It is stored as one word for each position: a letter for the state, and then its mark. `-` stands for no state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ImageStates(BTreeMap<usize, ImageState>);

impl ImageStates {
    pub fn get(&self, position: usize) -> Option<ImageState> {
        self.0.get(&position).copied()
    }

    pub fn set(&mut self, position: usize, state: ImageState) {
        let (letter, mark) = state.letter_and_mark();
        let stored = ImageState::from_letter(letter, mark.filter(|_| position < MARKED_POSITIONS));
        self.0.insert(position, stored.unwrap_or(state));
    }

    /// Gives each image at these positions the state that follows from its present one.
    pub fn change(&mut self, positions: &ImageIndexes, next: impl Fn(ImageState) -> ImageState) {
        for position in positions.iter() {
            if let Some(state) = self.get(*position) {
                self.set(*position, next(state));
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, ImageState)> {
        self.0.iter().map(|(position, state)| (*position, *state))
    }

    pub fn positions(&self, is_wanted: impl Fn(ImageState) -> bool) -> ImageIndexes {
        self.iter().filter(|(_, state)| is_wanted(*state)).map(|(position, _)| position).collect()
    }

    pub fn any(&self, is_wanted: impl Fn(ImageState) -> bool) -> bool {
        self.0.values().any(|state| is_wanted(*state))
    }

    /// The earliest step that any image needs.
    pub fn next_step(&self) -> Option<Step> {
        let in_order = [Step::Pull, Step::KubeletPull, Step::Measure, Step::AwaitRegistry];
        in_order.into_iter().find(|step| self.any(|state| state.step() == Some(*step)))
    }
}

impl FromIterator<(usize, ImageState)> for ImageStates {
    fn from_iter<I: IntoIterator<Item = (usize, ImageState)>>(entries: I) -> Self {
        let mut states = Self::default();
        entries.into_iter().for_each(|(position, state)| states.set(position, state));
        states
    }
}

impl fmt::Display for ImageState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.letter_and_mark() {
            (letter, Some(Mark(mark))) => write!(f, "{letter}{mark:08x}"),
            (letter, None) => write!(f, "{letter}"),
        }
    }
}

impl FromStr for ImageState {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        let mut characters = word.chars();
        let state = characters.next().and_then(|letter| Self::from_letter(letter, Mark::of(characters.as_str())));
        state.ok_or_else(|| format!("{word:?} is not the state of an image"))
    }
}

impl From<ImageStates> for String {
    fn from(states: ImageStates) -> Self {
        let count = states.0.last_key_value().map_or(0, |(last, _)| last + 1);
        let word = |position| states.get(position).map_or("-".to_owned(), |state| state.to_string());
        (0..count).map(word).collect::<Vec<_>>().join(" ")
    }
}

impl TryFrom<String> for ImageStates {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let words = text.split_whitespace().enumerate().filter(|(_, word)| *word != "-");
        words.map(|(position, word)| Ok((position, word.parse()?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_state_is_read_back_as_it_was_stored() {
        let text = "q w - v0a0b0c0d s r k m00000001 t c i00000002 l12345678 n f";
        let states = ImageStates::try_from(text.to_owned()).unwrap();
        assert_eq!(states.get(3), Some(ImageState::Unverified { digest: Mark::of("sha256:0a0b0c0d99") }));
        assert_eq!(states.get(2), None);
        assert_eq!(String::from(states), text);
        assert_eq!(ImageStates::try_from("w x".to_owned()).unwrap_err(), r#""x" is not the state of an image"#);
    }

    #[test]
    fn the_longest_list_stays_small() {
        let state = ImageState::WithKubelet { earlier_id: Mark::of("ffffffff") };
        let states: ImageStates = (0..crate::api::MAX_ENTRIES).map(|position| (position, state)).collect();
        assert!(String::from(states).len() < 2000);
    }
}
