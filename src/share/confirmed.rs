//! The digests that the registry has lately confirmed to each namespace. A Kueue workload has no status of ours to keep
//! them in, so this is how the next one of its namespace comes to be fed by holders.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::api::{Duration, Resolved, text};
use crate::image::Reference;

const LIFE: Duration = Duration::seconds(24 * 3600);
const MOST: usize = 1000;

/// Forgetting one costs a download, and nothing else.
#[derive(Debug, Default)]
pub struct ConfirmedDigests(BTreeMap<String, Answer>);

#[derive(Debug)]
struct Answer {
    digest: String,
    time: Timestamp,
}

impl Answer {
    fn is_fresh(&self, now: Timestamp) -> bool {
        now < LIFE.after(self.time)
    }
}

impl ConfirmedDigests {
    pub fn note(&mut self, namespace: &str, answers: &[Resolved], now: Timestamp) {
        for Resolved { image, digest } in answers {
            let key = key(namespace, image);
            if !self.0.get(&key).is_some_and(|known| known.digest == *digest && known.is_fresh(now)) {
                self.0.insert(key, Answer { digest: digest.clone(), time: now });
            }
        }
        while self.0.len() > MOST {
            let oldest = self.0.iter().min_by_key(|(_, answer)| answer.time).map(|(key, _)| key.clone());
            self.0.remove(&oldest.unwrap_or_default());
        }
    }

    pub fn of(&self, namespace: &str, images: &[Reference], now: Timestamp) -> Vec<Resolved> {
        let recall = |image: &Reference| {
            let answer = self.0.get(&key(namespace, image.as_str())).filter(|answer| answer.is_fresh(now))?;
            Some(Resolved { image: image.to_string(), digest: answer.digest.clone() })
        };
        images.iter().take(Resolved::MAX).filter_map(recall).collect()
    }
}

fn key(namespace: &str, image: &str) -> String {
    text::digest(&[namespace, image], 32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{at, hash};

    #[test]
    fn a_digest_is_recalled_for_its_own_namespace_for_a_day_and_the_oldest_makes_room() {
        let (mut known, images) = (ConfirmedDigests::default(), ["a.io/app:1".parse().unwrap()]);
        let answers = [Resolved { image: "a.io/app:1".to_owned(), digest: hash(1) }];
        known.note("team", &answers, at(0));
        assert_eq!(known.of("team", &images, at(86_399)), answers);
        assert_eq!([known.of("rival", &images, at(0)), known.of("team", &images, at(86_400))], [[], []]);
        (0..MOST).for_each(|number| known.note(&number.to_string(), &answers, at(1)));
        assert_eq!((known.0.len(), known.of("team", &images, at(1))), (MOST, vec![]));
    }
}
