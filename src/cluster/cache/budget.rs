//! Bounds what each namespace keeps in a cache, so that no tenant can exhaust the manager's memory. Pure.
//!
//! A namespace always has its guarantee. Beyond that it borrows, up to its own limit, from a pool that all share. So a
//! namespace within its guarantee is never affected by another.

use std::collections::BTreeMap;

/// What a cache spends on an object besides the object itself and its key.
const ENTRY_BYTES: usize = 64;

/// The terms on which a cache takes in objects.
pub struct Budget<T> {
    /// The most that one namespace may keep. Its guarantee is a sixteenth of this, and the pool is twice this.
    pub namespace_bytes: usize,
    pub footprint: fn(&T) -> usize,
    /// What to keep of an object that does not fit, if anything. For those the limits are half as high again.
    pub reduce: fn(T) -> Option<T>,
    /// A namespace with no limit.
    pub exempt: Option<String>,
}

/// What each namespace keeps at present.
#[derive(Default)]
pub struct Usage {
    by_namespace: BTreeMap<String, Account>,
    /// The sum of what namespaces keep beyond their guarantees.
    borrowed: usize,
}

#[derive(Default)]
struct Account {
    bytes: usize,
    has_overflowed: bool,
}

/// What became of an object that was offered to a cache.
pub struct Admission<T> {
    pub kept: Option<T>,
    /// It is the first of its namespace that did not fit.
    pub is_first_excess: bool,
}

impl<T> Budget<T> {
    /// A budget that keeps nothing of an object that does not fit, and exempts no namespace.
    pub fn new(namespace_bytes: usize, footprint: fn(&T) -> usize) -> Self {
        Self { namespace_bytes, footprint, reduce: |_| None, exempt: None }
    }

    /// Charges the object to its namespace, if it fits either whole or reduced.
    pub(super) fn admit(&self, usage: &mut Usage, key: &str, object: T) -> Admission<T> {
        let Some(namespace) = self.namespace_of(key) else {
            return Admission { kept: Some(object), is_first_excess: false };
        };
        if self.charge(usage, namespace, self.cost(key, &object), self.namespace_bytes) {
            return Admission { kept: Some(object), is_first_excess: false };
        }
        let mut kept = (self.reduce)(object);
        if let Some(reduced) = &kept
            && !self.charge(usage, namespace, self.cost(key, reduced), self.namespace_bytes / 2 * 3)
        {
            kept = None;
        }
        let account = usage.by_namespace.entry(namespace.to_owned()).or_default();
        Admission { kept, is_first_excess: !std::mem::replace(&mut account.has_overflowed, true) }
    }

    /// Gives back what an admitted object was charged.
    pub(super) fn release(&self, usage: &mut Usage, key: &str, object: &T) {
        let Some(namespace) = self.namespace_of(key) else { return };
        let Some(account) = usage.by_namespace.get_mut(namespace) else { return };
        let left = account.bytes.saturating_sub(self.cost(key, object));
        usage.borrowed -= self.beyond_guarantee(account.bytes) - self.beyond_guarantee(left);
        account.bytes = left;
        if left == 0 {
            usage.by_namespace.remove(namespace);
        }
    }

    /// Returns whether the cost was within the limits that follow from `limit`. If not, nothing is charged.
    fn charge(&self, usage: &mut Usage, namespace: &str, cost: usize, limit: usize) -> bool {
        let before = usage.by_namespace.get(namespace).map_or(0, |account| account.bytes);
        let after = before + cost;
        let borrowed = usage.borrowed + self.beyond_guarantee(after) - self.beyond_guarantee(before);
        let fits = after <= limit / 16 || after <= limit && borrowed <= 2 * limit;
        if fits {
            usage.borrowed = borrowed;
            usage.by_namespace.entry(namespace.to_owned()).or_default().bytes = after;
        }
        fits
    }

    fn beyond_guarantee(&self, bytes: usize) -> usize {
        bytes.saturating_sub(self.namespace_bytes / 16)
    }

    fn cost(&self, key: &str, object: &T) -> usize {
        ENTRY_BYTES + key.len() + (self.footprint)(object)
    }

    /// The namespace that pays for an object, if one does.
    fn namespace_of<'a>(&self, key: &'a str) -> Option<&'a str> {
        let (namespace, _) = key.split_once('/')?;
        Some(namespace).filter(|namespace| self.exempt.as_deref() != Some(*namespace))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LIMIT: usize = 16_000;

    /// An object is just its size. An odd one can be reduced.
    fn budget() -> Budget<usize> {
        let reduce = |bytes: usize| (bytes % 2 == 1).then_some(1);
        Budget { namespace_bytes: LIMIT, footprint: |bytes| *bytes, reduce, exempt: Some("ours".to_owned()) }
    }

    #[test]
    fn what_does_not_fit_is_reduced_or_dropped_and_reported_once() {
        let (budget, mut usage) = (budget(), Usage::default());
        let offers = [("a/1", 15_900), ("a/2", 500), ("a/3", 501), ("ours/1", 100 * LIMIT), ("node", 100 * LIMIT)];
        let admissions = offers.map(|(key, bytes)| budget.admit(&mut usage, key, bytes));
        let kept = admissions.each_ref().map(|admission| admission.kept);
        assert_eq!(kept, [Some(15_900), None, Some(1), Some(100 * LIMIT), Some(100 * LIMIT)]);
        assert_eq!(admissions.map(|admission| admission.is_first_excess), [false, true, false, false, false]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn floods_are_bounded_and_leave_a_small_namespace_its_room(
            offers in prop::collection::vec(("[a-f]/[0-9]{2}", 0..5000usize), 0..300),
        ) {
            let (budget, mut usage, mut kept) = (budget(), Usage::default(), BTreeMap::new());
            for (key, bytes) in offers {
                if let Some(old) = kept.remove(&key) {
                    budget.release(&mut usage, &key, &old);
                }
                kept.extend(budget.admit(&mut usage, &key, bytes).kept.map(|bytes| (key, bytes)));
            }
            prop_assert!(usage.by_namespace.values().all(|account| account.bytes <= LIMIT * 3 / 2));
            prop_assert!(kept.values().sum::<usize>() <= 3 * LIMIT + 6 * LIMIT * 3 / 32);
            kept.insert("small/1".to_owned(), 900);
            prop_assert_eq!(budget.admit(&mut usage, "small/1", 900).kept, Some(900));
            for (key, bytes) in &kept {
                budget.release(&mut usage, key, bytes);
            }
            prop_assert!(usage.borrowed == 0 && usage.by_namespace.values().all(|account| account.bytes == 0));
        }
    }
}
