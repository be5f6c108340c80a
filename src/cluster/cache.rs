//! A cache of one kind of object, decoded straight into a small type of ours.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use serde::de::DeserializeOwned;

use super::raw::Raw;
use super::{Api, Query};
use crate::api::{Kind, Store};

/// A page is held whole while it is decoded, and Nodes and inventories are large.
const PAGE_SIZE: u32 = 50;
/// The server ends each watch after this long, so longer silence means a dead connection.
const WATCH_SECONDS: u32 = 60;
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
const UNLISTED: &str = "they have not been listed yet";

/// Called with the object before and after. Both are `None` when only the cache's health has changed.
type Listener<T> = Box<dyn Fn(Option<&T>, Option<&T>)>;

pub struct Cache<T> {
    what: String,
    objects: RefCell<Rc<Store<T>>>,
    /// One bad object must not hide the others.
    unreadable: RefCell<BTreeMap<String, String>>,
    trouble: RefCell<Option<String>>,
    filled: Cell<bool>,
    /// Odd during a relist. A reply from another epoch cannot be ordered against the watch.
    epoch: Cell<u64>,
    /// The resource version that the watch has reached, and those of our own writes that are beyond it.
    watched: Cell<u64>,
    ahead: RefCell<BTreeMap<String, u64>>,
    listeners: RefCell<Vec<Listener<T>>>,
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
            trouble: RefCell::new(Some(UNLISTED.to_owned())),
            filled: Cell::new(false),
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
    pub fn trouble(&self) -> Option<String> {
        self.trouble.borrow().as_ref().map(|cause| format!("cannot read {}: {cause}", self.what))
    }

    /// Every object, if the cache is current and could read them all.
    pub fn whole(&self) -> Result<Rc<Store<T>>, String> {
        let unreadable = self
            .unreadable
            .borrow()
            .first_key_value()
            .map(|(key, error)| format!("cannot read {key} among {}: {error}", self.what));
        self.trouble().or(unreadable).map_or_else(|| Ok(self.all()), Err)
    }

    pub fn on_change(&self, listener: impl Fn(Option<&T>, Option<&T>) + 'static) {
        self.listeners.borrow_mut().push(Box::new(listener));
    }

    /// For a kind that is not installed, and so has no objects.
    pub fn empty(&self) {
        self.replace(Store::new(), BTreeMap::new());
    }

    /// For a kind that has just been installed. That is no cause for a warning.
    pub fn await_list(&self) {
        self.trouble.replace(Some(UNLISTED.to_owned()));
        self.tell(None, None);
    }

    pub fn set_trouble(&self, cause: String) {
        if self.trouble.replace(Some(cause.clone())).as_ref() != Some(&cause) {
            tracing::warn!("cannot read {}: {cause}", self.what);
            self.tell(None, None);
        }
    }

    /// Keeps the cache current. Any error leads to a new list, since only that shows the cache to be whole again.
    pub async fn follow(&self, api: &Api, kind: Kind, query: &Query) -> Infallible {
        let mut failures = 0;
        loop {
            let started = tokio::time::Instant::now();
            let (is_absent, cause) = self.list_and_watch(api, kind, query).await;
            if is_absent {
                self.empty();
            } else {
                self.set_trouble(cause);
            }
            failures = if started.elapsed() > PAGE_TIMEOUT { 0 } else { failures + 1 };
            tokio::time::sleep(Duration::from_millis(125 << failures.min(5))).await;
        }
    }

    /// Returns whether the kind turned out not to be installed, and the error.
    async fn list_and_watch(&self, api: &Api, kind: Kind, query: &Query) -> (bool, String) {
        let resource = match query.namespace.as_str() {
            "" => kube::Api::<Raw>::all_with(api.client.clone(), &kind),
            namespace => kube::Api::namespaced_with(api.client.clone(), namespace, &kind),
        };
        let config = watcher::Config::default().labels(&query.labels).fields(&query.fields);
        let mut events = watcher::watcher(resource, config.page_size(PAGE_SIZE).timeout(WATCH_SECONDS)).boxed();
        let (mut listed, mut unreadable) = (Store::new(), BTreeMap::new());
        self.epoch.set(self.epoch.get() | 1);
        loop {
            let limit = if self.epoch.get() % 2 == 1 { PAGE_TIMEOUT } else { Duration::MAX };
            match tokio::time::timeout(limit, events.next()).await.ok().flatten() {
                Some(Ok(Event::Init)) => {}
                Some(Ok(Event::InitApply(raw))) => match serde_json::from_str(raw.json.get()) {
                    // Sharing what has not changed keeps a relist from doubling the memory.
                    Ok(object) => drop(listed.insert(
                        raw.key(),
                        self.get(&raw.key()).filter(|old| **old == object).unwrap_or(Rc::new(object)),
                    )),
                    Err(error) => drop(unreadable.insert(raw.key(), self.complain(&raw.key(), &error))),
                },
                Some(Ok(Event::InitDone)) => {
                    self.epoch.set(self.epoch.get() + 1);
                    self.replace(std::mem::take(&mut listed), std::mem::take(&mut unreadable));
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

    fn replace(&self, objects: Store<T>, unreadable: BTreeMap<String, String>) {
        let old = self.objects.replace(Rc::new(objects));
        let new = self.all();
        self.unreadable.replace(unreadable);
        self.ahead.borrow_mut().clear();
        self.watched.set(0);
        self.filled.set(true);
        let recovered = self.trouble.take().is_some();
        for (key, object) in
            new.iter().filter(|(key, object)| !old.get(*key).is_some_and(|old| Rc::ptr_eq(old, object)))
        {
            self.tell(old.get(key).map(|old| &**old), Some(object));
        }
        old.iter().filter(|(key, _)| !new.contains_key(*key)).for_each(|(_, gone)| self.tell(Some(gone), None));
        if recovered {
            self.tell(None, None);
        }
    }

    fn watch_event(&self, raw: &Raw, json: Option<&str>) {
        let key = raw.key();
        self.watched.set(raw.version());
        if self.ahead.borrow().get(&key).is_none_or(|written| *written <= raw.version()) {
            self.ahead.borrow_mut().remove(&key);
            self.put(key, json);
        }
    }

    fn put(&self, key: String, json: Option<&str>) {
        self.unreadable.borrow_mut().remove(&key);
        let new = json.map(serde_json::from_str).transpose().unwrap_or_else(|error| {
            self.unreadable.borrow_mut().insert(key.clone(), self.complain(&key, &error));
            None
        });
        let (old, new) = (self.get(&key), new.map(Rc::new));
        if old == new {
            return;
        }
        match &new {
            Some(new) => Rc::make_mut(&mut self.objects.borrow_mut()).insert(key, Rc::clone(new)),
            None => Rc::make_mut(&mut self.objects.borrow_mut()).remove(&key),
        };
        self.tell(old.as_deref(), new.as_deref());
    }

    fn complain(&self, key: &str, error: &serde_json::Error) -> String {
        tracing::warn!(key, %error, "ignoring an unreadable object among {}", self.what);
        error.to_string()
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
        let Ok(raw) = serde_json::from_str::<Raw>(json) else { return };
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
        assert!(cache.whole().unwrap_err().starts_with("cannot read a among things"));
        watch(&cache, &thing(2, 1), true);
        assert_eq!(cache.whole().unwrap().len(), 1);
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
}
