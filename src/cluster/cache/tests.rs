use parking_lot::Mutex;
use serde_json::json;

use super::*;
use crate::testing::from_json;

#[derive(Debug, PartialEq, serde::Deserialize)]
struct Thing {
    value: u8,
}

fn thing(version: u64, value: i32) -> RawObject {
    from_json(json!({"metadata": {"name": "a", "resourceVersion": version.to_string()}, "value": value}))
}

fn synced() -> Cache<Thing> {
    let cache = Cache::new("things");
    relist(&cache, &[]);
    cache
}

fn relist(cache: &Cache<Thing>, objects: &[RawObject]) {
    let mut listed = cache.begin_list();
    for object in objects {
        cache.add_listed(&mut listed, object);
    }
    cache.finish_list(listed);
}

#[test]
fn a_lagging_watch_does_not_undo_our_own_write() {
    let cache = synced();
    cache.absorb(2, &thing(5, 2));
    cache.watched_apply(&thing(4, 1));
    assert_eq!(cache.get("a").unwrap().value, 2);
    cache.watched_apply(&thing(6, 3));
    assert_eq!(cache.get("a").unwrap().value, 3);
}

#[test]
fn a_late_reply_does_not_bring_back_a_deleted_object() {
    let cache = synced();
    cache.watched_delete(&thing(6, 1));
    cache.absorb(2, &thing(5, 1));
    cache.absorb(0, &thing(7, 1));
    assert_eq!(cache.get("a"), None);
}

#[test]
fn an_unreadable_object_makes_the_cache_less_than_whole() {
    let cache = synced();
    cache.watched_apply(&thing(1, -1));
    assert!(cache.snapshot().synced().unwrap_err().starts_with("cannot read a among things"));
    cache.watched_apply(&thing(2, 1));
    assert_eq!(cache.snapshot().synced().unwrap().len(), 1);
}

#[test]
fn a_relist_reports_what_was_deleted_in_the_gap() {
    let (cache, deleted) = (synced(), Arc::new(Mutex::new(false)));
    cache.watched_apply(&thing(1, 1));
    let seen = deleted.clone();
    cache.on_change(move |change| *seen.lock() = change.old.is_some() && change.new.is_none());
    cache.set_empty();
    assert!(*deleted.lock());
}

#[test]
fn an_earlier_state_is_merged_into_events_replies_and_relists() {
    let cache = synced().merging(|old, new| Thing { value: old.value | new.value });
    cache.watched_apply(&thing(1, 1));
    cache.watched_apply(&thing(2, 2));
    cache.absorb(2, &thing(3, 4));
    relist(&cache, &[thing(4, 8)]);
    assert_eq!(cache.get("a").unwrap().value, 15);
}

#[test]
fn listeners_hear_when_the_unreadable_objects_change() {
    let (cache, heard) = (Arc::new(synced()), Arc::new(Mutex::new(Vec::new())));
    let (watched, log) = (cache.clone(), heard.clone());
    cache.on_change(move |_| log.lock().push(watched.snapshot().unreadable.iter().count()));
    cache.watched_apply(&thing(1, -1));
    assert!(cache.snapshot().unreadable.unwrap().contains("-1"));
    cache.watched_apply(&thing(2, -1));
    cache.watched_delete(&thing(3, -1));
    relist(&cache, &[thing(4, -1)]);
    assert_eq!(*heard.lock(), [1, 0, 1]);
}

#[test]
fn a_namespace_keeps_only_its_budget_and_gets_back_what_is_deleted() {
    let cache = synced().with_budget(Budget::new(3500, |_| 1000));
    let named = |namespace: &str, name: u8| {
        from_json::<RawObject>(json!({"metadata": {"namespace": namespace, "name": name.to_string()}, "value": 1}))
    };
    let keys = || cache.all().keys().cloned().collect::<Vec<_>>();
    relist(&cache, &(1..9).map(|name| named("flood", name)).collect::<Vec<_>>());
    for json in [named("flood", 9), named("flood", 3), named("other", 1)] {
        cache.watched_apply(&json);
    }
    assert_eq!(keys(), ["flood/1", "flood/2", "flood/3", "other/1"]);
    cache.watched_delete(&named("flood", 1));
    cache.watched_apply(&named("flood", 9));
    assert_eq!(keys(), ["flood/2", "flood/3", "flood/9", "other/1"]);
}
