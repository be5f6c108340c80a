//! A cache of one kind of object, decoded straight into a small type of ours.

mod budget;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use kube::runtime::watcher::{self, Event};
use serde::de::DeserializeOwned;

use self::budget::{Budget, Usage};
use super::raw::RawObject;
use super::{Api, Query};
use crate::api::{Kind, Store, text};

/// A page is held whole while it is decoded, and Nodes and inventories are large.
const PAGE_SIZE: u32 = 50;
/// For a cache with a budget, since a tenant can make each object as large as the API server allows: 1.5 MiB.
const TENANTS_PAGE_SIZE: u32 = 16;
/// The most unreadable objects that a cache with a budget keeps track of.
const MAX_UNREADABLE: usize = 1000;
/// The server ends each watch after this long, so longer silence means a dead connection.
const WATCH_SECONDS: u32 = 60;
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
const UNLISTED: &str = "they have not been listed yet";

/// Called with the object before and after. Both are `None` when only the cache's health has changed, or which
/// objects are unreadable.
type Listener<T> = Box<dyn Fn(Option<&T>, Option<&T>)>;
/// Given the cached object and its newly decoded successor, returns what to cache.
type Merge<T> = fn(&T, T) -> T;

pub struct Cache<T> {
    what: String,
    objects: RefCell<Rc<Store<T>>>,
    /// One bad object must not hide the others.
    unreadable: RefCell<BTreeMap<String, String>>,
    stale_reason: RefCell<Option<String>>,
    stale_since: Cell<Timestamp>,
    filled: Cell<bool>,
    merge: Cell<Option<Merge<T>>>,
    budget: RefCell<Option<Budget<T>>>,
    usage: RefCell<Usage>,
    /// Odd during a relist. A reply from another epoch cannot be ordered against the watch.
    epoch: Cell<u64>,
    /// The resource version that the watch has reached, and those of our own writes that are beyond it.
    watched: Cell<u64>,
    ahead: RefCell<BTreeMap<String, u64>>,
    listeners: RefCell<Vec<Listener<T>>>,
}

/// A list that is under way, which replaces the cache's contents once it is complete.
struct Listing<T> {
    objects: Store<T>,
    unreadable: BTreeMap<String, String>,
    usage: Usage,
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self { objects: Store::new(), unreadable: BTreeMap::new(), usage: Usage::default() }
    }
}

pub(super) trait Sink {
    fn epoch(&self) -> u64;
    fn absorb(&self, epoch: u64, json: &str);
}

impl<T: DeserializeOwned + PartialEq + 'static> Cache<T> {
    /// `what` names the objects in messages.
    pub fn new(what: impl Into<String>) -> Rc<Self> {
        Rc::new(Self {
            what: what.into(),
            objects: RefCell::default(),
            unreadable: RefCell::default(),
            stale_reason: RefCell::new(Some(UNLISTED.to_owned())),
            stale_since: Cell::new(Timestamp::now()),
            filled: Cell::new(false),
            merge: Cell::new(None),
            budget: RefCell::new(None),
            usage: RefCell::default(),
            epoch: Cell::new(1),
            watched: Cell::new(0),
            ahead: RefCell::default(),
            listeners: RefCell::default(),
        })
    }

    /// A cache that also takes in the replies to this process's writes of `plural`.
    pub fn written_through(api: &Api, plural: &'static str) -> Rc<Self> {
        let cache = Self::new(plural);
        api.sinks.borrow_mut().push((plural, cache.clone()));
        cache
    }

    /// Carries what an object's later states no longer show over from its earlier ones. `merge` is also called when a
    /// namesake has replaced the object, so it should compare UIDs.
    pub fn merging(self: Rc<Self>, merge: fn(&T, T) -> T) -> Rc<Self> {
        self.merge.set(Some(merge));
        self
    }

    /// For a kind that tenants create: each namespace may keep at most `namespace_bytes` of objects, as `footprint`
    /// measures them. The rest are left out until they next change, and [`Self::synced`] does not tell of them.
    pub fn with_budget(self: Rc<Self>, namespace_bytes: usize, footprint: fn(&T) -> usize) -> Rc<Self> {
        self.budget.replace(Some(Budget { namespace_bytes, footprint, reduce: |_| None, exempt: None }));
        self
    }

    /// After [`Self::with_budget`]: keeps what `reduce` returns of an object that does not fit.
    pub fn reducing_excess(self: Rc<Self>, reduce: fn(T) -> Option<T>) -> Rc<Self> {
        if let Some(budget) = self.budget.borrow_mut().as_mut() {
            budget.reduce = reduce;
        }
        self
    }

    /// After [`Self::with_budget`]: lifts the limit for a namespace that is no tenant's.
    pub fn exempting(self: Rc<Self>, namespace: &str) -> Rc<Self> {
        if let Some(budget) = self.budget.borrow_mut().as_mut() {
            budget.exempt = Some(namespace.to_owned());
        }
        self
    }

    pub fn all(&self) -> Rc<Store<T>> {
        self.objects.borrow().clone()
    }

    pub fn get(&self, key: &str) -> Option<Rc<T>> {
        self.objects.borrow().get(key).cloned()
    }

    /// Whether it has ever been complete. Until then, "none" means nothing.
    pub fn is_filled(&self) -> bool {
        self.filled.get()
    }

    /// Why it may be out of date.
    pub fn stale_reason(&self) -> Option<String> {
        self.stale_reason.borrow().as_ref().map(|cause| format!("cannot read {}: {cause}", self.what))
    }

    /// When its present or latest trouble began.
    pub fn stale_since(&self) -> Timestamp {
        self.stale_since.get()
    }

    /// The keys of the objects that are set aside because they cannot be decoded, each with the cause.
    pub fn unreadable(&self) -> BTreeMap<String, String> {
        self.unreadable.borrow().clone()
    }

    /// Every object, if the cache is current and could read them all.
    pub fn synced(&self) -> Result<Rc<Store<T>>, String> {
        let unreadable = self
            .unreadable
            .borrow()
            .first_key_value()
            .map(|(key, error)| format!("cannot read {key} among {}: {error}", self.what));
        self.stale_reason().or(unreadable).map_or_else(|| Ok(self.all()), Err)
    }

    pub fn on_change(&self, listener: impl Fn(Option<&T>, Option<&T>) + 'static) {
        self.listeners.borrow_mut().push(Box::new(listener));
    }

    /// For a kind that is not installed, and so has no objects.
    pub fn empty(&self) {
        self.replace(Listing::default());
    }

    /// For a kind that has just been installed. That is no cause for a warning.
    pub fn await_list(&self) {
        self.become_stale(UNLISTED.to_owned());
        self.tell(None, None);
    }

    pub fn set_stale(&self, cause: String) {
        if self.become_stale(cause.clone()).as_ref() != Some(&cause) {
            tracing::warn!("cannot read {}: {cause}", self.what);
            self.tell(None, None);
        }
    }

    /// Returns the earlier cause, if it was stale already.
    fn become_stale(&self, cause: String) -> Option<String> {
        let earlier = self.stale_reason.replace(Some(cause));
        if earlier.is_none() {
            self.stale_since.set(Timestamp::now());
        }
        earlier
    }

    /// Keeps the cache current. Any error leads to a new list, since only that shows the cache to be whole again.
    pub async fn run(&self, api: &Api, kind: Kind, query: &Query) -> Infallible {
        let mut failures = 0;
        loop {
            let started = tokio::time::Instant::now();
            let (is_absent, cause) = self.list_and_watch(api, kind, query).await;
            if is_absent {
                self.empty();
            } else {
                self.set_stale(cause);
            }
            failures = if started.elapsed() > PAGE_TIMEOUT { 0 } else { failures + 1 };
            tokio::time::sleep(Duration::from_millis(125 << failures.min(5))).await;
        }
    }

    /// Returns whether the kind turned out not to be installed, and the error.
    async fn list_and_watch(&self, api: &Api, kind: Kind, query: &Query) -> (bool, String) {
        let resource = match query.namespace.as_str() {
            "" => kube::Api::<RawObject>::all_with(api.client.clone(), &kind),
            namespace => kube::Api::namespaced_with(api.client.clone(), namespace, &kind),
        };
        let config = watcher::Config::default().labels(&query.labels).fields(&query.fields);
        let page_size = if self.budget.borrow().is_some() { TENANTS_PAGE_SIZE } else { PAGE_SIZE };
        let mut events = watcher::watcher(resource, config.page_size(page_size).timeout(WATCH_SECONDS)).boxed();
        let mut listing = Listing::default();
        self.epoch.set(self.epoch.get() | 1);
        loop {
            let limit = if self.epoch.get() % 2 == 1 { PAGE_TIMEOUT } else { Duration::MAX };
            match tokio::time::timeout(limit, events.next()).await.ok().flatten() {
                Some(Ok(Event::Init)) => {}
                Some(Ok(Event::InitApply(raw))) => self.add_listed(&mut listing, &raw),
                Some(Ok(Event::InitDone)) => {
                    self.epoch.set(self.epoch.get() + 1);
                    self.replace(std::mem::take(&mut listing));
                }
                Some(Ok(Event::Apply(raw))) => self.watch_event(&raw, Some(raw.json.get())),
                Some(Ok(Event::Delete(raw))) => self.watch_event(&raw, None),
                Some(Err(watcher::Error::InitialListFailed(kube::Error::Api(status)))) => {
                    return (status.code == 404, status.message);
                }
                Some(Err(
                    watcher::Error::WatchStartFailed(kube::Error::Api(status)) | watcher::Error::WatchError(status),
                )) => {
                    return (false, status.message);
                }
                Some(Err(error)) => return (false, error.to_string()),
                None => return (false, "the API server did not answer".to_owned()),
            }
        }
    }

    fn add_listed(&self, listing: &mut Listing<T>, raw: &RawObject) {
        let key = raw.key();
        if let Some(object) = self.decode(&key, raw.json.get(), &mut listing.usage, &mut listing.unreadable) {
            // Sharing what has not changed keeps a relist from doubling the memory.
            let unchanged = self.get(&key).filter(|old| **old == object);
            listing.objects.insert(key, unchanged.unwrap_or_else(|| Rc::new(object)));
        }
    }

    fn replace(&self, Listing { objects, unreadable, usage }: Listing<T>) {
        let old = self.objects.replace(Rc::new(objects));
        let new = self.all();
        let unreadable_before = self.unreadable.replace(unreadable);
        self.usage.replace(usage);
        self.ahead.borrow_mut().clear();
        self.watched.set(0);
        self.filled.set(true);
        let recovered = self.stale_reason.take().is_some();
        for (key, object) in
            new.iter().filter(|(key, object)| !old.get(*key).is_some_and(|old| Rc::ptr_eq(old, object)))
        {
            self.tell(old.get(key).map(|old| &**old), Some(object));
        }
        old.iter().filter(|(key, _)| !new.contains_key(*key)).for_each(|(_, gone)| self.tell(Some(gone), None));
        if recovered || unreadable_before != *self.unreadable.borrow() {
            self.tell(None, None);
        }
    }

    fn watch_event(&self, raw: &RawObject, json: Option<&str>) {
        let key = raw.key();
        self.watched.set(raw.version());
        if self.ahead.borrow().get(&key).is_none_or(|written| *written <= raw.version()) {
            self.ahead.borrow_mut().remove(&key);
            self.put(key, json);
        }
    }

    fn put(&self, key: String, json: Option<&str>) {
        let old = self.get(&key);
        if let (Some(budget), Some(old)) = (&*self.budget.borrow(), &old) {
            budget.release(&mut self.usage.borrow_mut(), &key, old);
        }
        let old_error = self.unreadable.borrow_mut().remove(&key);
        let decode = |json| self.decode(&key, json, &mut self.usage.borrow_mut(), &mut self.unreadable.borrow_mut());
        let new = json.and_then(decode).map(Rc::new);
        let has_error_changed = old_error.as_ref() != self.unreadable.borrow().get(&key);
        if old != new {
            match &new {
                Some(new) => Rc::make_mut(&mut self.objects.borrow_mut()).insert(key, Rc::clone(new)),
                None => Rc::make_mut(&mut self.objects.borrow_mut()).remove(&key),
            };
            self.tell(old.as_deref(), new.as_deref());
        }
        if has_error_changed {
            self.tell(None, None);
        }
    }

    /// Returns what to cache of an object, and charges that to `usage`. One that cannot be decoded is noted instead.
    fn decode(&self, key: &str, json: &str, usage: &mut Usage, unreadable: &mut BTreeMap<String, String>) -> Option<T> {
        let budget = self.budget.borrow();
        let mut object = match serde_json::from_str(json) {
            Ok(object) => object,
            Err(error) => {
                // The error may quote a field of any length.
                let error = text::clip(&error.to_string(), 500);
                tracing::warn!(key, error, "ignoring an unreadable object among {}", self.what);
                if budget.is_none() || unreadable.len() < MAX_UNREADABLE {
                    unreadable.insert(key.to_owned(), error);
                }
                return None;
            }
        };
        if let (Some(merge), Some(old)) = (self.merge.get(), self.get(key)) {
            object = merge(&old, object);
        }
        let Some(budget) = &*budget else { return Some(object) };
        let admission = budget.admit(usage, key, object);
        if admission.is_first_excess {
            tracing::warn!(key, "this namespace has more {} than the manager keeps in memory", self.what);
        }
        admission.kept
    }

    fn tell(&self, old: Option<&T>, new: Option<&T>) {
        self.listeners.borrow().iter().for_each(|listener| listener(old, new));
    }
}

impl<T: DeserializeOwned + PartialEq + 'static> Sink for Cache<T> {
    fn epoch(&self) -> u64 {
        self.epoch.get()
    }

    fn absorb(&self, epoch: u64, json: &str) {
        let Ok(raw) = serde_json::from_str::<RawObject>(json) else { return };
        let newest = self.ahead.borrow().get(&raw.key()).copied().unwrap_or(0).max(self.watched.get());
        if epoch == self.epoch.get() && epoch.is_multiple_of(2) && raw.version() > newest {
            self.ahead.borrow_mut().insert(raw.key(), raw.version());
            self.put(raw.key(), Some(json));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, serde::Deserialize)]
    struct Thing {
        value: u8,
    }

    fn thing(version: u64, value: i32) -> String {
        format!(r#"{{"metadata": {{"name": "a", "resourceVersion": "{version}"}}, "value": {value}}}"#)
    }

    fn synced() -> Rc<Cache<Thing>> {
        let cache = Cache::new("things");
        cache.empty();
        cache.epoch.set(2);
        cache
    }

    fn watch(cache: &Cache<Thing>, json: &str, exists: bool) {
        cache.watch_event(&serde_json::from_str(json).unwrap(), exists.then_some(json));
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_own_write() {
        let cache = synced();
        cache.absorb(2, &thing(5, 2));
        watch(&cache, &thing(4, 1), true);
        assert_eq!(cache.get("a").unwrap().value, 2);
        watch(&cache, &thing(6, 3), true);
        assert_eq!(cache.get("a").unwrap().value, 3);
    }

    #[test]
    fn a_late_reply_does_not_bring_back_a_deleted_object() {
        let cache = synced();
        watch(&cache, &thing(6, 1), false);
        cache.absorb(2, &thing(5, 1));
        cache.absorb(0, &thing(7, 1));
        assert_eq!(cache.get("a"), None);
    }

    #[test]
    fn an_unreadable_object_makes_the_cache_less_than_whole() {
        let cache = synced();
        watch(&cache, &thing(1, -1), true);
        assert!(cache.synced().unwrap_err().starts_with("cannot read a among things"));
        watch(&cache, &thing(2, 1), true);
        assert_eq!(cache.synced().unwrap().len(), 1);
    }

    #[test]
    fn a_relist_reports_what_was_deleted_in_the_gap() {
        let (cache, deleted) = (synced(), Rc::new(Cell::new(false)));
        watch(&cache, &thing(1, 1), true);
        let seen = deleted.clone();
        cache.on_change(move |old, new| seen.set(old.is_some() && new.is_none()));
        cache.empty();
        assert!(deleted.get());
    }

    fn relist(cache: &Cache<Thing>, objects: &[String]) {
        let mut listing = Listing::default();
        for json in objects {
            cache.add_listed(&mut listing, &serde_json::from_str(json).unwrap());
        }
        cache.replace(listing);
    }

    #[test]
    fn an_earlier_state_is_merged_into_events_replies_and_relists() {
        let cache = synced().merging(|old, new| Thing { value: old.value | new.value });
        watch(&cache, &thing(1, 1), true);
        watch(&cache, &thing(2, 2), true);
        cache.absorb(2, &thing(3, 4));
        relist(&cache, &[thing(4, 8)]);
        assert_eq!(cache.get("a").unwrap().value, 15);
    }

    #[test]
    fn listeners_hear_when_the_unreadable_objects_change() {
        let (cache, heard) = (synced(), Rc::new(RefCell::new(Vec::new())));
        let (watched, log) = (cache.clone(), heard.clone());
        cache.on_change(move |_, _| log.borrow_mut().push(watched.unreadable().len()));
        watch(&cache, &thing(1, -1), true);
        assert!(cache.unreadable()["a"].contains("-1"));
        watch(&cache, &thing(2, -1), true);
        watch(&cache, &thing(3, -1), false);
        relist(&cache, &[thing(4, -1)]);
        assert_eq!(*heard.borrow(), [1, 0, 1]);
    }

    #[test]
    fn a_namespace_keeps_only_its_budget_and_gets_back_what_is_deleted() {
        let cache = synced().with_budget(3500, |_| 1000);
        let named = |namespace: &str, name: u8| {
            format!(r#"{{"metadata": {{"namespace": "{namespace}", "name": "{name}"}}, "value": 1}}"#)
        };
        let keys = || cache.all().keys().cloned().collect::<Vec<_>>();
        relist(&cache, &(1..9).map(|name| named("flood", name)).collect::<Vec<_>>());
        for json in [named("flood", 9), named("flood", 3), named("other", 1)] {
            watch(&cache, &json, true);
        }
        assert_eq!(keys(), ["flood/1", "flood/2", "flood/3", "other/1"]);
        watch(&cache, &named("flood", 1), false);
        watch(&cache, &named("flood", 9), true);
        assert_eq!(keys(), ["flood/2", "flood/3", "flood/9", "other/1"]);
    }
}
