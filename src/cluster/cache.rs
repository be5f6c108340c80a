//! A cache of one kind of object, decoded straight into a small type of Stowage's. A [`Watch`](super::Watch) fills it.
//!
//! It stands in for kube's reflector. `docs/architecture.md` has the reasons.

mod budget;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::RwLock;
use serde::de::DeserializeOwned;

pub use self::budget::Budget;
use self::budget::Usage;
use super::client::{ApiClient, WriteThrough};
use super::raw::RawObject;
use crate::api::{Kind, Store, text};

/// The most unreadable objects that a cache with a budget keeps track of.
const MAX_UNREADABLE: usize = 1000;

/// What a cache can hold.
pub trait Cacheable: DeserializeOwned + PartialEq + Send + Sync + 'static {}

impl<T: DeserializeOwned + PartialEq + Send + Sync + 'static> Cacheable for T {}

/// An object before and after a change. Both are `None` if the cache has become stale or current, or if the set of
/// unreadable objects has changed.
#[derive(Debug)]
pub struct Versions<'a, T> {
    pub old: Option<&'a T>,
    pub new: Option<&'a T>,
}

impl<'a, T> Versions<'a, T> {
    pub const HEALTH: Self = Self { old: None, new: None };

    pub fn iter(&self) -> impl Iterator<Item = &'a T> + use<'a, T> {
        self.old.into_iter().chain(self.new)
    }

    pub fn is_health_change(&self) -> bool {
        self.old.is_none() && self.new.is_none()
    }
}

/// A cache's contents at one moment. It must not be kept across an `await`, or the next change copies the whole map.
#[derive(Debug)]
pub struct Cached<T> {
    pub objects: Arc<Store<T>>,
    /// Why the objects may be out of date.
    pub stale_reason: Option<Arc<str>>,
    /// Whether it is stale only because its first list has yet to end.
    pub is_listing: bool,
    /// Says which object is missing because it cannot be decoded, if any is.
    pub unreadable: Option<String>,
}

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Self { objects: Arc::default(), stale_reason: None, is_listing: false, unreadable: None }
    }
}

impl<T> std::ops::Deref for Cached<T> {
    type Target = Store<T>;

    fn deref(&self) -> &Store<T> {
        &self.objects
    }
}

impl<T> Cached<T> {
    pub fn is_stale(&self) -> bool {
        self.stale_reason.is_some()
    }

    /// Returns the objects if they are current and none is missing, and otherwise the reason.
    pub fn synced(&self) -> Result<&Store<T>, String> {
        self.stale_reason.as_deref().or(self.unreadable.as_deref()).map_or(Ok(self), |reason| Err(reason.to_owned()))
    }
}

type Listener<T> = Box<dyn Fn(&Versions<'_, T>) + Send + Sync>;

/// The objects of one kind, as a watch and this process's own writes have last shown them.
pub struct Cache<T> {
    /// Names the objects in messages.
    what: String,
    merge: Option<fn(&T, T) -> T>,
    budget: Option<Budget<T>>,
    state: RwLock<State<T>>,
    listeners: RwLock<Vec<Listener<T>>>,
}

struct State<T> {
    contents: Contents<T>,
    stale_reason: Option<Arc<str>>,
    stale_since: Timestamp,
    is_listing: bool,
    /// It is odd during a list. A reply to a write from another generation cannot be ordered against the watch.
    list_generation: u64,
    /// The resource version that the watch has reached.
    watched_version: u64,
    /// By key, the resource versions of this process's writes that the watch has yet to report.
    written_versions: BTreeMap<String, u64>,
}

/// What a cache holds, or what a list that is under way will replace that with.
pub(super) struct Contents<T> {
    objects: Arc<Store<T>>,
    /// By key, why an object cannot be decoded. It is set aside so that it does not hide the others.
    unreadable: BTreeMap<String, String>,
    usage: Usage,
}

impl<T> Default for Contents<T> {
    fn default() -> Self {
        Self { objects: Arc::default(), unreadable: BTreeMap::new(), usage: Usage::default() }
    }
}

impl<T: Cacheable> Cache<T> {
    /// `what` names the objects in messages.
    pub fn new(what: impl Into<String>) -> Self {
        let what = what.into();
        let state = State {
            contents: Contents::default(),
            stale_reason: Some(not_listed(&what)),
            stale_since: Timestamp::now(),
            is_listing: true,
            list_generation: 1,
            watched_version: 0,
            written_versions: BTreeMap::new(),
        };
        Self { what, merge: None, budget: None, state: RwLock::new(state), listeners: RwLock::default() }
    }

    /// `merge` gets the cached object and its successor, and returns what to cache. The successor may be another
    /// object of the same name, so it should compare UIDs.
    pub fn merging(self, merge: fn(&T, T) -> T) -> Self {
        Self { merge: Some(merge), ..self }
    }

    /// For a kind that tenants create. Objects beyond the budget are left out until they next change, and
    /// [`Cached::synced`] does not tell of them.
    pub fn with_budget(self, budget: Budget<T>) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// Makes it take in the replies to this process's writes of `kind`.
    pub fn written_through(self, api: &ApiClient, kind: Kind) -> Arc<Self> {
        let cache = Arc::new(self);
        api.caches.write().insert(kind.plural, cache.clone());
        cache
    }

    pub fn all(&self) -> Arc<Store<T>> {
        self.state.read().contents.objects.clone()
    }

    pub fn get(&self, key: &str) -> Option<Arc<T>> {
        self.state.read().contents.objects.get(key).cloned()
    }

    pub fn snapshot(&self) -> Cached<T> {
        let state = self.state.read();
        let describe = |(key, error)| format!("cannot read {key} among {}: {error}", self.what);
        Cached {
            objects: state.contents.objects.clone(),
            stale_reason: state.stale_reason.clone(),
            is_listing: state.is_listing,
            unreadable: state.contents.unreadable.first_key_value().map(describe),
        }
    }

    /// Why it may be out of date.
    pub fn stale_reason(&self) -> Option<Arc<str>> {
        self.state.read().stale_reason.clone()
    }

    /// When it last became stale.
    pub fn stale_since(&self) -> Timestamp {
        self.state.read().stale_since
    }

    pub fn is_listing(&self) -> bool {
        self.state.read().is_listing
    }

    /// The listener is called after each change, and may read any cache.
    pub fn on_change(&self, listener: impl Fn(&Versions<'_, T>) + Send + Sync + 'static) {
        self.listeners.write().push(Box::new(listener));
    }

    /// For a kind that is not installed, and so has no objects.
    pub fn set_empty(&self) {
        self.replace(Contents::default());
    }

    /// For a kind that is no longer watched. It frees the objects, and is as if it had never been listed.
    pub fn forget(&self) {
        self.state.write().contents = Contents::default();
        self.await_list();
    }

    /// For a kind that has just been installed. That is no cause for a warning.
    pub fn await_list(&self) {
        self.set_health(Some(not_listed(&self.what)), true);
    }

    pub fn set_stale(&self, cause: &str) {
        let reason: Arc<str> = format!("cannot read {}: {cause}", self.what).into();
        if self.stale_reason().as_ref() != Some(&reason) {
            tracing::warn!("{reason}");
            self.set_health(Some(reason), false);
        }
    }

    /// For a watch that has resumed where it broke off.
    pub(super) fn set_current(&self) {
        if self.stale_reason().is_some() {
            tracing::info!("reading {} again", self.what);
            self.set_health(None, false);
        }
    }

    fn set_health(&self, stale_reason: Option<Arc<str>>, is_listing: bool) {
        let mut state = self.state.write();
        if state.stale_reason.is_none() {
            state.stale_since = Timestamp::now();
        }
        (state.stale_reason, state.is_listing) = (stale_reason, is_listing);
        drop(state);
        self.notify(&Versions::HEALTH);
    }

    pub(super) fn has_budget(&self) -> bool {
        self.budget.is_some()
    }

    /// Returns the empty contents that [`Self::add_listed`] fills and [`Self::finish_list`] puts in place.
    pub(super) fn begin_list(&self) -> Contents<T> {
        self.state.write().list_generation |= 1;
        Contents::default()
    }

    pub(super) fn add_listed(&self, listed: &mut Contents<T>, raw: &RawObject) {
        let key = raw.key();
        let old = self.get(&key);
        if let Some(object) = self.decode(raw, old.as_deref(), listed) {
            // Sharing what has not changed keeps a second list from doubling the memory.
            let object = old.filter(|old| **old == object).unwrap_or_else(|| Arc::new(object));
            Arc::make_mut(&mut listed.objects).insert(key, object);
        }
    }

    pub(super) fn finish_list(&self, listed: Contents<T>) {
        self.state.write().list_generation += 1;
        self.replace(listed);
    }

    /// Listeners hear of every difference, so also of the objects that were deleted while no watch was open.
    fn replace(&self, contents: Contents<T>) {
        let new = contents.objects.clone();
        let mut state = self.state.write();
        let has_health_changed = state.stale_reason.is_some() || state.contents.unreadable != contents.unreadable;
        let old = std::mem::replace(&mut state.contents, contents).objects;
        (state.stale_reason, state.is_listing, state.watched_version) = (None, false, 0);
        state.written_versions.clear();
        drop(state);
        for (key, object) in new.iter() {
            if !old.get(key).is_some_and(|old| Arc::ptr_eq(old, object)) {
                self.notify(&Versions { old: old.get(key).map(Arc::as_ref), new: Some(object) });
            }
        }
        for (_, deleted) in old.iter().filter(|(key, _)| !new.contains_key(*key)) {
            self.notify(&Versions { old: Some(deleted), new: None });
        }
        if has_health_changed {
            self.notify(&Versions::HEALTH);
        }
    }

    /// Takes in an object that the watch reports as added or changed.
    pub(super) fn watched_apply(&self, raw: &RawObject) {
        if self.note_watched(raw) {
            self.put(raw.key(), Some(raw));
        }
    }

    pub(super) fn watched_delete(&self, raw: &RawObject) {
        if self.note_watched(raw) {
            self.put(raw.key(), None);
        }
    }

    /// Returns false if the cache already holds a later state of the object, from a write of this process's.
    fn note_watched(&self, raw: &RawObject) -> bool {
        let (key, mut state) = (raw.key(), self.state.write());
        state.watched_version = raw.version_number();
        let is_current = state.written_versions.get(&key).is_none_or(|written| *written <= raw.version_number());
        if is_current {
            state.written_versions.remove(&key);
        }
        is_current
    }

    fn put(&self, key: String, raw: Option<&RawObject>) {
        let mut state = self.state.write();
        let contents = &mut state.contents;
        let old = contents.objects.get(&key).cloned();
        if let (Some(budget), Some(old)) = (&self.budget, &old) {
            budget.release(&mut contents.usage, &key, old);
        }
        let old_error = contents.unreadable.remove(&key);
        let new = raw.and_then(|raw| self.decode(raw, old.as_deref(), contents)).map(Arc::new);
        let has_error_changed = old_error.as_ref() != contents.unreadable.get(&key);
        let has_changed = old != new;
        if has_changed {
            match &new {
                Some(new) => Arc::make_mut(&mut contents.objects).insert(key, new.clone()),
                None => Arc::make_mut(&mut contents.objects).remove(&key),
            };
        }
        drop(state);
        if has_changed {
            self.notify(&Versions { old: old.as_deref(), new: new.as_deref() });
        }
        if has_error_changed {
            self.notify(&Versions::HEALTH);
        }
    }

    /// Returns what to cache of an object, and charges that to the budget. One that cannot be decoded is noted instead.
    fn decode(&self, raw: &RawObject, old: Option<&T>, contents: &mut Contents<T>) -> Option<T> {
        let key = raw.key();
        let mut object = match raw.decode() {
            Ok(object) => object,
            Err(error) => {
                // The error may quote a field of any length.
                let error = text::clip(&error.to_string(), 500);
                tracing::warn!(key, error, "ignoring an unreadable object among {}", self.what);
                if self.budget.is_none() || contents.unreadable.len() < MAX_UNREADABLE {
                    contents.unreadable.insert(key, error);
                }
                return None;
            }
        };
        if let (Some(merge), Some(old)) = (self.merge, old) {
            object = merge(old, object);
        }
        let Some(budget) = &self.budget else { return Some(object) };
        let admission = budget.admit(&mut contents.usage, &key, object);
        if admission.is_first_excess {
            tracing::warn!(key, "this namespace has more {} than the manager keeps in memory", self.what);
        }
        admission.kept
    }

    fn notify(&self, versions: &Versions<'_, T>) {
        for listener in self.listeners.read().iter() {
            listener(versions);
        }
    }
}

fn not_listed(what: &str) -> Arc<str> {
    format!("cannot read {what}: they have not been listed yet").into()
}

impl<T: Cacheable> WriteThrough for Cache<T> {
    fn list_generation(&self) -> u64 {
        self.state.read().list_generation
    }

    fn absorb(&self, list_generation: u64, reply: &RawObject) {
        let mut state = self.state.write();
        let newest = state.written_versions.get(&reply.key()).copied().unwrap_or(0).max(state.watched_version);
        let is_comparable = list_generation == state.list_generation && list_generation.is_multiple_of(2);
        if is_comparable && reply.version_number() > newest {
            state.written_versions.insert(reply.key(), reply.version_number());
            drop(state);
            self.put(reply.key(), Some(reply));
        }
    }
}
