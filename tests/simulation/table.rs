//! One kind of object: what the API server holds, and the manager's cache of it, which lags as `cluster::Cache` does.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use stowage::api::{Meta, Object, Store, Target};
use stowage::cluster::Cached;
use stowage::eraser::ConfigMap;
use stowage::kueue::Workload;
use stowage::pods::Pod;

pub const STALE: &str = "a watch has failed";

#[derive(Default)]
pub struct Table<T> {
    pub truth: Store<T>,
    pub cache: Arc<Store<T>>,
    /// The watch has failed, and the manager knows it.
    pub broken: bool,
    version: u64,
    /// What the watch has yet to report.
    events: VecDeque<(u64, String, Option<Arc<T>>)>,
    /// The versions of the manager's own writes that are beyond the watch.
    ahead: BTreeMap<String, u64>,
    /// What listeners have yet to hear: the object before and after, or neither when the cache's health has changed.
    changes: Vec<[Option<Arc<T>>; 2]>,
}

impl<T: PartialEq> Table<T> {
    pub fn put(&mut self, key: &str, object: Option<T>) {
        let object = object.map(Arc::new);
        set(&mut self.truth, key, object.clone());
        self.version += 1;
        self.events.push_back((self.version, key.to_owned(), object));
    }

    /// The reply to the latest write goes into the cache, if the manager hears it.
    pub fn reply(&mut self, is_heard: bool) {
        if !is_heard {
            return;
        }
        let (version, key, object) = self.events.back().cloned().unwrap();
        self.show(&key, object);
        self.ahead.insert(key, version);
    }

    /// The cache, as the manager's controllers see it.
    pub fn cached(&self) -> Cached<T> {
        Cached { objects: self.cache.clone(), stale_reason: self.broken.then(|| STALE.into()), ..Cached::default() }
    }

    /// Each change since the last call: the object before and after.
    pub fn take_changes(&mut self) -> Vec<[Option<Arc<T>>; 2]> {
        std::mem::take(&mut self.changes)
    }

    fn show(&mut self, key: &str, new: Option<Arc<T>>) {
        let old = set(Arc::make_mut(&mut self.cache), key, new.clone());
        if old != new {
            self.changes.push([old, new]);
        }
    }
}

fn set<T>(store: &mut Store<T>, key: &str, object: Option<Arc<T>>) -> Option<Arc<T>> {
    match object {
        Some(object) => store.insert(key.to_owned(), object),
        None => store.remove(key),
    }
}

impl<T: Resource> Table<T> {
    pub fn save(&mut self, mut object: T) {
        object.meta_mut().resource_version = (self.version + 1).to_string();
        self.put(&object.meta().key(), Some(object));
    }

    pub fn edit(&mut self, key: &str, change: impl FnOnce(&mut T)) {
        let mut object = (*self.truth[key]).clone();
        change(&mut object);
        self.save(object);
    }

    /// The object, unless it is gone or is another of the same name.
    pub fn find(&self, target: &Target) -> Option<Arc<T>> {
        self.truth.get(&key_of(target)).filter(|it| it.meta().uid == target.uid).cloned()
    }

    /// The object, if nothing has changed it since it was seen.
    pub fn unchanged(&self, target: &Target) -> Option<Arc<T>> {
        self.find(target).filter(|it| it.meta().resource_version == target.resource_version)
    }
}

pub fn key_of(target: &Target) -> String {
    if target.namespace.is_empty() { target.name.clone() } else { format!("{}/{}", target.namespace, target.name) }
}

pub trait Watch {
    fn is_behind(&self) -> bool;
    /// Reports one event or, after a failure, lists again. Returns whether it listed.
    fn deliver(&mut self) -> bool;
    fn sever(&mut self);
    /// As a new manager does.
    fn list_afresh(&mut self);
}

impl<T: PartialEq> Watch for Table<T> {
    fn is_behind(&self) -> bool {
        self.broken || !self.events.is_empty()
    }

    fn deliver(&mut self) -> bool {
        if std::mem::take(&mut self.broken) {
            (self.events, self.ahead) = Default::default();
            let keys: Vec<_> = self.cache.keys().chain(self.truth.keys()).cloned().collect();
            keys.iter().for_each(|key| self.show(key, self.truth.get(key).cloned()));
            self.changes.push([None, None]);
            return true;
        }
        let (version, key, object) = self.events.pop_front().unwrap();
        if self.ahead.get(&key).is_none_or(|written| *written <= version) {
            self.ahead.remove(&key);
            self.show(&key, object);
        }
        false
    }

    fn sever(&mut self) {
        self.broken = true;
        self.changes.push([None, None]);
    }

    fn list_afresh(&mut self) {
        (self.cache, self.changes, self.broken) = (Arc::default(), Vec::new(), true);
        self.deliver();
        self.changes.clear();
    }
}

pub trait Resource: Clone + PartialEq {
    fn meta(&self) -> &Meta;
    fn meta_mut(&mut self) -> &mut Meta;
}

macro_rules! resource {
    ($type:ty $(, $parameter:ident)*) => {
        impl<$($parameter: Clone + PartialEq),*> Resource for $type {
            fn meta(&self) -> &Meta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut Meta {
                &mut self.metadata
            }
        }
    };
}

resource!(Object<Spec, Status>, Spec, Status);
resource!(Pod);
resource!(Workload);
resource!(ConfigMap);
