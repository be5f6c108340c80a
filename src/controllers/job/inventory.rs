//! Keeps a node's ImageInventory. It is read, changed and written for each visit, and never cached whole.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::de::IgnoredAny;

use crate::api::{
    Duration, ImageInventory, ImageInventoryResource, InventoryImage, InventoryStatus, Kind, Loss, Meta, NoSpec,
    Object, Outcome, Removal, text, whole_seconds,
};
use crate::cluster::{ApiClient, Effect, Error};
use crate::image::{Fingerprint, Name, StoredImage};
use crate::nodes::Node;
use crate::protocol::{Confirmation, Item, Snapshot};

const MAX_IMAGES: usize = 1000;
/// With the limits on the lists, this keeps an inventory under 1 MiB whatever its images are called.
const MAX_NAME_BYTES: usize = 450 << 10;
const MAX_REMOVALS: usize = 100;
const MAX_LOSSES: usize = 50;
/// How long before a removing job reports it another job may have missed the image.
const REMOVAL_SPAN: Duration = Duration::seconds(600);

/// How far a node's clock may be from the control plane's before it counts as wrong.
const CLOCK_SKEW: Duration = Duration::seconds(30);
const MAX_PULLED_AS: usize = 4;

/// What one worker found and did.
pub struct Visit<'a> {
    job: &'a str,
    /// When the work began, and when the images were listed.
    began: Option<Timestamp>,
    time: Timestamp,
    /// By the manager's clock.
    now: Timestamp,
    snapshot: &'a Snapshot,
    items: &'a [Item],
}

impl<'a> Visit<'a> {
    /// The node's clock orders the visits of jobs that run together. If it puts this one before its pod was created,
    /// or in the future, the manager's clock is used in its place.
    pub fn new(
        job: &'a str,
        pod: &Meta,
        exited: Timestamp,
        snapshot: &'a Snapshot,
        items: &'a [Item],
        now: Timestamp,
    ) -> Self {
        let time = snapshot.taken.unwrap_or(exited);
        if (CLOCK_SKEW.before(pod.creation_timestamp)..=CLOCK_SKEW.after(now)).contains(&time) {
            Self { job, began: snapshot.began, time, now, snapshot, items }
        } else {
            Self { job, began: snapshot.began.map(|_| pod.creation_timestamp), time: now, now, snapshot, items }
        }
    }
}

/// One that cannot be decoded counts as none, so every image is new until the next visit replaces it.
pub(super) async fn read(api: &ApiClient, node: &Node) -> Result<Option<ImageInventory>, Error> {
    Ok(api.get_raw(Kind::INVENTORY, "", &node.name).await?.and_then(|stored| stored.decode().ok()))
}

/// Returns the node's inventory. One that is damaged, or is that of an earlier node of the same name, is replaced.
async fn read_or_create(api: &ApiClient, node: &Node) -> Result<ImageInventory, Error> {
    if let Some(stored) = api.get_raw(Kind::INVENTORY, "", &node.name).await? {
        let is_of_this_node = |meta: &Meta| meta.controller().is_some_and(|owner| owner.uid == node.uid);
        match stored.decode::<ImageInventory>() {
            Ok(inventory) if is_of_this_node(&inventory.metadata) => return Ok(inventory),
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "replacing an inventory"),
        }
        let Object { metadata, .. } = stored.decode::<Object<IgnoredAny, IgnoredAny>>()?;
        api.apply(vec![Effect::Delete(Kind::INVENTORY.target(&metadata))]).await?;
    }
    let owner = Meta { name: node.name.clone(), uid: node.uid.clone(), ..Meta::default() };
    let owner_references = Some(vec![Kind::NODE.foreign_controller(&owner).into()]);
    let metadata = ObjectMeta { name: Some(node.name.clone()), owner_references, ..ObjectMeta::default() };
    let new = ImageInventoryResource { metadata, spec: NoSpec {}, status: None };
    Ok(api.create(Kind::INVENTORY, &new).await?.decode()?)
}

/// Records that a worker is about to set the policy's pins, so that they are taken away even if it never reports.
pub(super) async fn announce_pins(api: &ApiClient, node: &Node, policy: &str) -> Result<(), Error> {
    let mut inventory = read_or_create(api, node).await?;
    if inventory.status.pending_pins.iter().any(|pending| pending == policy) {
        return Ok(());
    }
    inventory.status.pending_pins.push(policy.to_owned());
    api.apply_status(&Kind::INVENTORY.target(&inventory.metadata), &inventory.status).await
}

pub(super) async fn refresh(api: &ApiClient, node: &Node, visit: &Visit<'_>) -> Result<(), Error> {
    let inventory = read_or_create(api, node).await?;
    let status = updated(&inventory.status, visit);
    if status == inventory.status {
        return Ok(());
    }
    api.apply_status(&Kind::INVENTORY.target(&inventory.metadata), &status).await
}

/// Pure, and the same if a visit is told twice or late.
pub fn updated(old: &InventoryStatus, visit: &Visit<'_>) -> InventoryStatus {
    let old = &without_future_times(old, visit);
    let removal = |item: &Item| Removal {
        image: text::clip(&item.image, 600),
        id: text::clip(&item.id, 80),
        bytes: item.bytes,
        time: whole_seconds(visit.time),
        job: visit.job.to_owned(),
        reason: text::clip(&item.why, 600),
    };
    let removed = visit.items.iter().filter(|item| item.outcome == Outcome::Removed).map(removal);
    let mut removals: Vec<_> = removed.chain(old.removals.iter().cloned()).collect();
    removals.sort_by(|a, b| (b.time, b.bytes, &b.id).cmp(&(a.time, a.bytes, &a.id)));
    removals.dedup();
    removals.truncate(MAX_REMOVALS);
    let losses = losses(old, visit);
    let mut pending_pins = old.pending_pins.clone();
    // A later visit has listed this one's pins too.
    pending_pins.retain(|policy| visit.snapshot.pins_set_for.as_ref() != Some(policy));
    if visit.time < old.observed_time {
        return InventoryStatus {
            removals,
            losses,
            pending_pins,
            images: images_after_late_report(&old.images, visit),
            ..old.clone()
        };
    }
    InventoryStatus {
        observed_time: visit.time,
        job: visit.job.to_owned(),
        image_count: visit.snapshot.images().count() as u64,
        disk: visit.snapshot.disk,
        cannot_pin: visit.snapshot.cannot_pin,
        discards_layers: visit.snapshot.discards_layers,
        containerd_root: visit.snapshot.containerd_root.as_ref().map(|root| crate::api::text::clip(root, 600)),
        pending_pins,
        images: images(old, visit),
        removals,
        losses,
    }
}

/// A later visit has the better list of images. But only this one knows which of them it has pulled, by which names, and
/// whether the registry has confirmed those.
fn images_after_late_report(images: &[InventoryImage], visit: &Visit<'_>) -> Vec<InventoryImage> {
    let seen: BTreeMap<_, _> = visit.snapshot.images().map(|image| (&image.id, image)).collect();
    let (mut images, pulled) = (images.to_vec(), visit.arrivals());
    for image in &mut images {
        if pulled.contains(image.id.as_str()) {
            image.first_seen = image.first_seen.max(whole_seconds(visit.time));
        }
        if let Some(stored) = seen.get(&image.id) {
            image.unconfirmed = visit.is_unconfirmed(&image.id).unwrap_or(image.unconfirmed);
            let mut late = visit.unlisted_names(stored, None);
            late.retain(|name| !image.pulled_as.contains(name));
            image.pulled_as.extend(late);
            // The list is cut before it is sorted, so that an older name never displaces a newer one.
            image.pulled_as.truncate(MAX_PULLED_AS);
            image.pulled_as.sort();
        }
    }
    images
}

/// A time that a wrong clock left would outrank every later visit, and make an image new for ever.
fn without_future_times(old: &InventoryStatus, visit: &Visit<'_>) -> InventoryStatus {
    let (mut status, just_before) = (old.clone(), Duration::seconds(1).before(whole_seconds(visit.time)));
    let images = status.images.iter_mut().flat_map(|image| [Some(&mut image.first_seen), image.last_used.as_mut()]);
    let losses = status.losses.iter_mut().flat_map(|loss| [&mut loss.time, &mut loss.last_seen]);
    let removals = status.removals.iter_mut().map(|removal| &mut removal.time);
    for time in images.flatten().chain(losses).chain(removals).chain([&mut status.observed_time]) {
        if *time > CLOCK_SKEW.after(visit.now) {
            *time = just_before;
        }
    }
    status
}

impl Visit<'_> {
    /// The names that this visit links to the image, and that the runtime does not list.
    fn unlisted_names(&self, image: &StoredImage, old: Option<&InventoryImage>) -> Vec<String> {
        let pulls = || self.items.iter().filter(|item| item.outcome.is_arrival() || item.outcome == Outcome::Present);
        let by_stowage = pulls().filter(|item| item.id == image.id).map(|item| item.image.as_str());
        let by_pods = self
            .snapshot
            .pinned_tags
            .iter()
            .filter(|name| image.bare_digests().any(|it| name.name().digest == Some(it)));
        // A name that has just been pulled may have moved to another image.
        let earlier = old.iter().flat_map(|old| &old.pulled_as).filter(|name| pulls().all(|item| item.image != **name));
        let mut names = Vec::new();
        for name in by_stowage.chain(earlier.map(String::as_str)).chain(by_pods.map(|name| name.as_str())) {
            let parts = Name::split(name);
            let is_listed = (parts.tag.is_none() || parts.digest.is_none())
                && image.names().any(|listed| Fingerprint::of(listed) == Fingerprint::of(name));
            if !is_listed && names.len() < MAX_PULLED_AS && !names.iter().any(|known| known == name) {
                names.push(name.to_owned());
            }
        }
        names.sort();
        names
    }

    /// `None` if the visit has no news of that.
    fn is_unconfirmed(&self, id: &str) -> Option<bool> {
        let mut own = self.items.iter().filter(|item| item.id == id);
        own.find_map(|item| Some(*item.confirmation.as_ref()? == Confirmation::Pending))
    }

    /// The IDs of the images that it has brought to the node.
    fn arrivals(&self) -> BTreeSet<&str> {
        self.items.iter().filter(|item| item.outcome.is_arrival()).map(|item| item.id.as_str()).collect()
    }

    fn ids(&self, outcome: Outcome) -> BTreeSet<&str> {
        self.items.iter().filter(|item| item.outcome == outcome).map(|item| item.id.as_str()).collect()
    }
}

/// An image is lost if it is gone and no job removed it, or if it had to be pulled again under a name that it had.
fn losses(old: &InventoryStatus, visit: &Visit<'_>) -> Vec<Loss> {
    let removed = visit.ids(Outcome::Removed);
    let held: BTreeSet<_> = visit.snapshot.images().map(|image| &image.id).collect();
    let pulls = visit.items.iter().filter(|item| item.outcome.is_arrival());
    let pulls: BTreeSet<_> = pulls.map(|item| (&item.id, Fingerprint::of(&item.image))).collect();
    let is_back = |image: &InventoryImage| {
        // Two jobs that fetch an image together both report a pull.
        let was_there = visit.began.is_some_and(|began| image.first_seen < whole_seconds(began));
        was_there && image.names.iter().any(|name| pulls.contains(&(&image.id, Fingerprint::of(name))))
    };
    // Only the latest visit can tell what is gone, but a late one still knows what it had to pull again.
    let is_latest = visit.time > old.observed_time;
    let is_gone =
        |image: &InventoryImage| is_latest && !held.contains(&image.id) && !removed.contains(image.id.as_str());
    let mut lost: Vec<_> = old.images.iter().filter(|image| is_back(image) || is_gone(image)).collect();
    // The kubelet may take hundreds at once; those that someone wants come first.
    lost.sort_by_cached_key(|image| !is_back(image));
    let held_names: BTreeSet<_> = visit.snapshot.images().flat_map(StoredImage::names).collect();
    let loss = |image: &InventoryImage| {
        // A tag that has moved on to another of the node's images is not lost.
        let names = image.names.iter().filter(|name| is_back(image) || !held_names.contains(name.as_str()));
        let mut names: Vec<_> = names.map(|name| text::clip(name, 600)).collect();
        names.sort_by_key(|name| name.contains('@'));
        names.truncate(4);
        let last_seen = if is_latest { whole_seconds(old.observed_time) } else { image.first_seen };
        Loss { id: image.id.clone(), names, bytes: image.bytes, last_seen, time: whole_seconds(visit.time) }
    };
    let is_explained = |loss: &Loss| removed.contains(loss.id.as_str()) && REMOVAL_SPAN.after(loss.time) > visit.time;
    let earlier = old.losses.iter().filter(|loss| !is_explained(loss)).cloned();
    let mut losses: Vec<_> = lost.into_iter().map(loss).chain(earlier).collect();
    losses.sort_by_key(|loss| Reverse(loss.time));
    losses.truncate(MAX_LOSSES);
    losses
}

fn images(old: &InventoryStatus, visit: &Visit<'_>) -> Vec<InventoryImage> {
    let before: BTreeMap<_, _> = old.images.iter().map(|image| (image.id.as_str(), image)).collect();
    let pulled = visit.arrivals();
    let (present, time) = (visit.ids(Outcome::Present), whole_seconds(visit.time));
    let is_news = |id: &str| pulled.contains(id) || present.contains(id);
    let entry = |image: &StoredImage, in_use: bool| {
        let old = before.get(image.id.as_str());
        let pinned_by = match &visit.snapshot.pins {
            Some(pins) => pins.get(&image.id).cloned(),
            None => old.filter(|old| old.pinned).map(|old| old.pinned_by.clone()),
        };
        InventoryImage {
            pinned: pinned_by.is_some(),
            pinned_by: pinned_by.unwrap_or_default(),
            id: text::clip(&image.id, 80),
            names: image.names().map(str::to_owned).collect::<BTreeSet<_>>().into_iter().collect(),
            pulled_as: visit.unlisted_names(image, old.copied()),
            bytes: image.bytes,
            in_use,
            layers: visit.snapshot.layers.get(&image.id).copied(),
            unconfirmed: (is_news(&image.id).then(|| visit.is_unconfirmed(&image.id)).flatten())
                .unwrap_or(old.is_some_and(|old| old.unconfirmed)),
            first_seen: old.filter(|_| !pulled.contains(image.id.as_str())).map_or(time, |old| old.first_seen),
            last_used: if in_use { Some(time) } else { old.and_then(|old| old.last_used) },
        }
    };
    let in_use = visit.snapshot.in_use.iter().map(|image| entry(image, true));
    let mut images: Vec<_> = in_use.chain(visit.snapshot.unused.iter().map(|image| entry(image, false))).collect();
    // A policy reads its readiness here, and an image that drops out loses its age, so those are the last to go.
    images.sort_by_cached_key(|image| {
        let id = image.id.as_str();
        (!is_news(id) && image.pinned_by.is_empty(), !before.contains_key(id), Reverse(image.bytes), image.id.clone())
    });
    let mut room = MAX_NAME_BYTES;
    images.retain(|image| {
        let bytes: usize =
            image.names.iter().chain(&image.pulled_as).chain(&image.pinned_by).map(|name| name.len() + 3).sum();
        let fits = bytes <= room;
        if fits {
            room -= bytes;
        }
        fits
    });
    images.truncate(MAX_IMAGES);
    images.sort_by(|a, b| (b.bytes, &a.id).cmp(&(a.bytes, &b.id)));
    images
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{at, hash, stored};
    use crate::worker::choose::item;

    fn visit(old: &InventoryStatus, time: i64, snapshot: &Snapshot, items: &[Item]) -> InventoryStatus {
        updated(old, &Visit::new("job", &Meta::default(), at(time), snapshot, items, at(time)))
    }

    #[test]
    fn remembers_when_an_image_came_was_used_and_went() {
        let image = stored(1, &["a.io/app:1"]);
        let used = visit(
            &InventoryStatus::default(),
            10,
            &Snapshot { in_use: vec![image.clone()], ..Snapshot::default() },
            &[],
        );
        let idle = visit(&used, 20, &Snapshot { unused: vec![image.clone()], ..Snapshot::default() }, &[]);
        assert_eq!(
            (idle.images[0].first_seen, idle.images[0].last_used, idle.images[0].in_use),
            (at(10), Some(at(10)), false)
        );

        let removal = [item(&image, Outcome::Removed, "matches *")];
        let gone = visit(&idle, 30, &Snapshot::default(), &removal);
        assert_eq!(
            (gone.images.len(), gone.removals[0].reason.as_str(), gone.removals[0].time),
            (0, "matches *", at(30))
        );
        assert_eq!(visit(&gone, 30, &Snapshot::default(), &removal), gone, "told twice");
        assert_eq!(visit(&gone, 25, &Snapshot { unused: vec![image], ..Snapshot::default() }, &[]), gone, "told late");
    }

    #[test]
    fn a_tag_that_has_moved_to_another_image_is_not_lost_with_the_old_one() {
        let with = |image| Snapshot { unused: vec![image], ..Snapshot::default() };
        let before = visit(&InventoryStatus::default(), 10, &with(stored(1, &["a.io/app:1", "a.io/app:old"])), &[]);
        let after = visit(&before, 20, &with(stored(2, &["a.io/app:1"])), &[]);
        assert_eq!(after.losses[0].names, ["a.io/app:old"]);
    }

    #[test]
    fn a_look_after_the_kubelet_takes_no_image_that_another_job_saw_first_for_lost() {
        let image = stored(1, &["a.io/app:1"]);
        let snapshot = Snapshot { began: None, unused: vec![image.clone()], ..Snapshot::default() };
        let before = visit(&InventoryStatus::default(), 10, &snapshot, &[]);
        assert!(visit(&before, 20, &snapshot, &[item(&image, Outcome::Pulled, "")]).losses.is_empty());
    }

    #[test]
    fn tells_what_others_removed_from_what_stowage_did() {
        let (image, moved) = (stored(1, &["a.io/app:1"]), stored(2, &["a.io/app:1"]));
        let with = |images: &[&StoredImage], began| Snapshot {
            began: Some(at(began)),
            unused: images.iter().copied().cloned().collect(),
            ..Snapshot::default()
        };
        let before = visit(&InventoryStatus::default(), 10, &with(&[&image], 9), &[]);
        let (pull, removal) = ([item(&image, Outcome::Pulled, "")], [item(&image, Outcome::Removed, "")]);
        for (case, snapshot, items, losses) in [
            ("gone", with(&[], 19), &[][..], 1),
            ("gone and pulled again", with(&[&image], 19), &pull, 1),
            ("pulled by two jobs at once", with(&[&image], 9), &pull, 0),
            ("removed", with(&[], 19), &removal, 0),
            ("a moved tag", with(&[&stored(1, &[]), &moved], 19), &[item(&moved, Outcome::Pulled, "")], 0),
        ] {
            let after = visit(&before, 20, &snapshot, items);
            assert_eq!(after.losses.len(), losses, "{case}");
            assert_eq!(visit(&after, 20, &snapshot, items).losses, after.losses, "{case}, told twice");
        }
        let missed = visit(&before, 20, &with(&[], 19), &[]);
        assert_eq!((missed.losses[0].last_seen, missed.losses[0].time), (at(10), at(20)));
        assert_eq!(visit(&missed, 19, &with(&[], 18), &removal).losses, [], "the remover reported second");

        let overtaken = visit(&before, 21, &with(&[&image], 21), &[]);
        let late = visit(&overtaken, 20, &with(&[&image], 19), &pull);
        assert_eq!(Vec::from_iter(late.losses.iter().map(|it| (it.last_seen, it.time))), [(at(10), at(20))]);
        assert_eq!(late.images[0].first_seen, at(20), "unusedFor counts from the new pull");
        assert_eq!(visit(&late, 20, &with(&[&image], 19), &pull), late, "told late, twice");
    }

    #[test]
    fn a_wrong_clock_neither_enters_an_inventory_nor_stays_in_it() {
        let [old, new] = [1, 2].map(|n| stored(n, &[&format!("a.io/app:{n}")]));
        let snapshot =
            |taken| Snapshot { taken: Some(at(taken)), unused: vec![old.clone(), new.clone()], ..Snapshot::default() };
        let in_use = Snapshot { in_use: vec![old.clone()], ..Snapshot::default() };
        let from_the_future = visit(&InventoryStatus::default(), 9_000_000, &in_use, &[]);
        let pod = Meta { creation_timestamp: at(1000), ..Meta::default() };
        for (by_the_node, expected) in [(1002, 1002), (5, 1003), (9_000_000, 1003)] {
            let status =
                updated(&from_the_future, &Visit::new("job", &pod, at(0), &snapshot(by_the_node), &[], at(1003)));
            assert_eq!((status.observed_time, status.image_count), (at(expected), 2));
            assert!(status.images.iter().all(|it| it.first_seen <= at(expected) && it.last_used < Some(at(expected))));
        }
    }

    #[test]
    fn remembers_the_tag_that_was_written_beside_a_digest() {
        let [by_job, by_pod] = [7, 8].map(|digest| format!("a.io/app:{digest}@{}", hash(digest)));
        let images = [7, 8].map(|digest| stored(digest - 6, &[&format!("a.io/app@{}", hash(digest))]));
        let tagged = stored(3, &["a.io/app:3"]);
        let snapshot =
            Snapshot { unused: [&images[..], std::slice::from_ref(&tagged)].concat(), ..Snapshot::default() };
        let items = [Item { id: hash(1), ..Item::new(&by_job, Outcome::Pulled) }, item(&tagged, Outcome::Pulled, "")];
        let with_pod = Snapshot { pinned_tags: vec![by_pod.parse().unwrap()], ..snapshot.clone() };
        let later = visit(&visit(&InventoryStatus::default(), 1, &with_pod, &items), 2, &snapshot, &[]);
        let told_late = visit(&visit(&InventoryStatus::default(), 2, &snapshot, &[]), 1, &with_pod, &items);
        for status in [later, told_late] {
            let names: Vec<_> = status.images.iter().map(|image| image.pulled_as.clone()).collect();
            assert_eq!(names, [vec![by_job.clone()], vec![by_pod.clone()], vec![]]);
        }
    }

    #[test]
    fn a_late_visit_adds_names_while_there_is_room_and_displaces_none() {
        let snapshot = Snapshot { unused: vec![stored(1, &[&format!("a.io/app@{}", hash(7))])], ..Snapshot::default() };
        let name = |tag: &char| format!("a.io/app:{tag}@{}", hash(7));
        let pulls = |tags: &[char]| -> Vec<_> {
            tags.iter().map(|tag| Item { id: hash(1), ..Item::new(&name(tag), Outcome::Pulled) }).collect()
        };
        let newer = visit(&InventoryStatus::default(), 2, &snapshot, &pulls(&['x', 'y', 'z']));
        let status = visit(&newer, 1, &snapshot, &pulls(&['a', 'b', 'x']));
        assert_eq!(status.images[0].pulled_as, ['a', 'x', 'y', 'z'].each_ref().map(name));
    }

    #[test]
    fn stays_small_with_5000_images_of_the_longest_names_and_keeps_what_was_pulled() {
        let image = |n: u64| StoredImage {
            id: format!("sha256:{n:064}"),
            tags: vec![format!("{n:0512}"); 1],
            bytes: n,
            ..StoredImage::default()
        };
        let snapshot = Snapshot { unused: (0..5000).map(image).collect(), ..Snapshot::default() };
        let removed = (5000..5500).map(|n| item(&image(n), Outcome::Removed, "x".repeat(900)));
        let items: Vec<_> = removed.chain([item(&image(0), Outcome::Present, "")]).collect();
        let status = visit(&InventoryStatus::default(), 1, &snapshot, &items);
        let losses = visit(&status, 2, &Snapshot::default(), &[]).losses;
        assert_eq!(losses.len(), MAX_LOSSES);
        assert!(serde_json::to_string(&InventoryStatus { losses, ..status.clone() }).unwrap().len() < 1 << 20);
        assert_eq!((status.image_count, status.removals.len()), (5000, MAX_REMOVALS));
        assert_eq!((status.images[0].bytes, status.images.last().unwrap().bytes), (4999, 0));
    }
}
