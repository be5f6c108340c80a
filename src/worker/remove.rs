//! Removing images, and listing those that could be removed.

use std::collections::{BTreeSet, HashSet};

use futures::future::join_all;
use tonic::Status;

use super::choose::{NodeImages, choose, item};
use super::containerd::Containerd;
use super::cri::Runtime;
use super::log::{report, say};
use super::usage::{Usage, remove_spent_pullers};
use super::{artifacts, provenance};
use crate::image::StoredImage;
use crate::protocol::{
    Disk, Fault, ImageFault, Item, Outcome, Reason, Record, RemoveTask, Selection, short_id, size, some_of,
};

/// Removals that run together share one pass of the runtime's garbage collector, which takes a second on a full node.
const BATCH: usize = 64;

pub async fn node_images(runtime: &Runtime, usage: &mut Usage, selection: &Selection) -> Result<NodeImages, Fault> {
    let images = runtime.images().await?;
    let mut node = NodeImages {
        pinned: images.iter().filter(|image| image.pinned).map(|image| image.id.clone()).collect(),
        in_use: usage.look(runtime).await?,
        ..NodeImages::default()
    };
    for image in images.into_iter().map(StoredImage::from) {
        if !artifacts::is_several(runtime, &image).await? {
            node.images.push(image);
        } else if let Some(containerd) = &runtime.containerd
            && let Some(each) = artifacts::split(containerd, &image).await
        {
            node.images.extend(each);
            node.split_artifacts.insert(image.id);
        } else {
            node.joined_artifacts.insert(image.id.clone());
            node.images.push(image);
        }
    }
    if node.pinned.is_empty() && node.in_use.sandboxes.is_empty() {
        let message = format!("nothing was removed: {} neither names nor pins its sandbox image", runtime.name);
        return Err(Fault::new(Reason::ProtectionUnknown, message));
    }
    for image in node.images.iter().filter(|image| selection.remove.iter().any(|pattern| pattern.matches(image))) {
        if provenance::is_local(runtime, image).await? {
            node.local.insert(image.id.clone());
        }
    }
    for image in node.images.iter().filter(|_| selection.keep_newest > 0) {
        let built = runtime.image(&image.id).await?.and_then(|found| found.built);
        node.built.extend(built.map(|time| (image.id.clone(), time)));
    }
    Ok(node)
}

pub async fn survey(
    runtime: &Runtime,
    usage: &mut Usage,
    selection: &Selection,
    record: &mut Record,
) -> Result<(), Fault> {
    let node = node_images(runtime, usage, selection).await?;
    let choice = choose(&node, selection, None);
    for (image, why) in choice.to_remove.into_iter().chain(choice.last_resort) {
        say(&format!("To scan {} {why}", image.title()));
        record.candidates.push(short_id(&image.id).to_owned());
    }
    Ok(())
}

pub async fn remove(runtime: &Runtime, usage: &mut Usage, task: &RemoveTask, record: &mut Record) -> Result<(), Fault> {
    let node = node_images(runtime, usage, &task.selection).await?;
    let choice = choose(&node, &task.selection, task.verdicts.as_ref());
    choice.spared.into_iter().for_each(|spared| report(record, spared));
    let mut remover = Remover { runtime, usage, node: &node, record, dry_run: task.dry_run, imagined: 0 };
    remover.remove_down_to(task.target_disk_percent, &choice.to_remove).await?;
    if let Some(level) = task.selection.referenced.as_ref().and_then(|it| it.full_disk_percent) {
        remover.remove_referenced(level, &choice.last_resort).await?;
    }
    if let Some(target) = task.target_disk_percent
        && let Some(disk) = remover.disk_above(target, 0)?
    {
        record.summary.warning = Some(target_missed(&disk, target, &node.images, &record.items));
    }
    Ok(())
}

/// Carries out one removal. Each image comes with the reason for which it goes.
struct Remover<'a> {
    runtime: &'a Runtime,
    usage: &'a mut Usage,
    node: &'a NodeImages,
    record: &'a mut Record,
    dry_run: bool,
    /// A dry run cannot watch the disk, so it takes each image's size for the space that it would free.
    imagined: u64,
}

impl Remover<'_> {
    /// The disk, if it would be fuller than `percent` even with `freed` bytes less on it.
    fn disk_above(&self, percent: u32, freed: u64) -> Result<Option<Disk>, Fault> {
        let disk = self.runtime.disk().ok_or(Fault::new(Reason::WorkerFailed, "the image disk cannot be measured"))?;
        Ok(is_above(&disk, self.imagined.saturating_add(freed), percent).then_some(disk))
    }

    fn keep(&mut self, images: &[(&StoredImage, String)], why: &str) {
        images.iter().for_each(|(image, _)| report(self.record, item(image, Outcome::Kept, why)));
    }

    async fn remove_down_to(&mut self, target: Option<u32>, images: &[(&StoredImage, String)]) -> Result<(), Fault> {
        for batch in images.chunks(if target.is_some() { 1 } else { BATCH }) {
            if let Some(target) = target
                && self.disk_above(target, 0)?.is_none()
            {
                self.keep(batch, "the disk target is met");
            } else if self.dry_run {
                self.imagined += batch.iter().map(|(image, _)| image.bytes).sum::<u64>();
                batch.iter().for_each(|(image, why)| report(self.record, item(image, Outcome::WouldRemove, why)));
            } else {
                remove_batch(self.runtime, self.usage, self.node, batch, self.record).await?;
            }
        }
        Ok(())
    }

    /// Losing what a CronJob or a rollback needs is worth it only if it gets the disk down to `level`.
    async fn remove_referenced(&mut self, level: u32, images: &[(&StoredImage, String)]) -> Result<(), Fault> {
        if images.is_empty() || self.disk_above(level, 0)?.is_none() {
            self.keep(images, "a workload refers to it");
            return Ok(());
        }
        let going: Vec<_> = images.iter().map(|(image, _)| *image).collect();
        if self.disk_above(level, self.bytes_freed_by(&going).await)?.is_some() {
            self.keep(images, &format!("a workload refers to it, and removing it would not get the disk to {level}%"));
            return Ok(());
        }
        let explained = |(image, why): &(_, String)| {
            (*image, format!("{why}; a workload refers to it, but nothing else would get the disk to {level}%"))
        };
        self.remove_down_to(Some(level), &images.iter().map(explained).collect::<Vec<_>>()).await
    }

    /// Only containerd tells which layers the images share with those that stay. Elsewhere their sizes are added up.
    async fn bytes_freed_by(&self, going: &[&StoredImage]) -> u64 {
        let Some(containerd) = &self.runtime.containerd else { return going.iter().map(|image| image.bytes).sum() };
        let gone = gone_ids(&self.record.items);
        let stays = |image: &&StoredImage| !gone.contains(&image.id) && going.iter().all(|it| it.id != image.id);
        let staying: Vec<_> = self.node.images.iter().filter(stays).collect();
        // If that cannot be found out, nothing shows that they are worth losing.
        unshared_bytes(containerd, going, &staying).await.unwrap_or(0)
    }
}

async fn unshared_bytes(
    containerd: &Containerd,
    going: &[&StoredImage],
    staying: &[&StoredImage],
) -> Result<u64, Status> {
    let mut parts = BTreeSet::new();
    for image in going {
        parts.extend(containerd.parts_of(&image.id).await?);
    }
    for image in staying {
        for part in containerd.parts_of(&image.id).await? {
            parts.remove(&part);
        }
    }
    let mut bytes = 0;
    for part in &parts {
        bytes += containerd.bytes_of(part).await?;
    }
    Ok(bytes)
}

fn gone_ids(items: &[Item]) -> HashSet<&String> {
    let gone = items.iter().filter(|item| matches!(item.outcome, Outcome::Removed | Outcome::WouldRemove));
    gone.map(|item| &item.id).collect()
}

async fn remove_batch(
    runtime: &Runtime,
    usage: &mut Usage,
    node: &NodeImages,
    batch: &[(&StoredImage, String)],
    record: &mut Record,
) -> Result<(), Fault> {
    // A pod may have started since the last look.
    let in_use = usage.look(runtime).await?;
    let remove = async |(image, why): &(&StoredImage, String)| match in_use.why(image) {
        Some(why) => Some(item(image, Outcome::InUse, why)),
        None => match remove_image(runtime, node, image).await {
            Ok(Removal::Done) => Some(item(image, Outcome::Removed, why)),
            Ok(Removal::WasNotThere) => None,
            Err(cause) => Some(item(image, Outcome::Failed, cause)),
        },
    };
    for item in join_all(batch.iter().map(remove)).await.into_iter().flatten() {
        let summary = &mut record.summary;
        if item.outcome == Outcome::Removed {
            summary.removed += 1;
            summary.bytes_freed = summary.bytes_freed.saturating_add(item.bytes);
        } else if item.outcome == Outcome::Failed {
            let fault = Fault::new(Reason::RemoveFailed, &item.why);
            summary.image_faults.push(ImageFault { index: None, image: item.image.clone(), fault });
        }
        report(record, item);
    }
    Ok(())
}

enum Removal {
    Done,
    /// CRI lists it, but containerd has no record of it.
    WasNotThere,
}

/// The result is what a look afterwards shows. A runtime may report success and keep the image, or the reverse.
async fn remove_image(runtime: &Runtime, node: &NodeImages, image: &StoredImage) -> Result<Removal, String> {
    if let Some(containerd) = runtime.containerd.as_ref().filter(|_| node.split_artifacts.contains(&image.id)) {
        let answer = artifacts::remove(containerd, image).await;
        return match containerd.target_of(image.title()).await {
            Ok(None) => Ok(Removal::Done),
            Ok(Some(_)) => Err(answer.err().map_or("containerd still has it".to_owned(), |it| it.message().to_owned())),
            Err(status) => Err(status.message().to_owned()),
        };
    }
    let mut answer = runtime.remove(&image.id).await;
    if answer.is_err() && remove_spent_pullers(runtime, image).await {
        answer = runtime.remove(&image.id).await;
    }
    let after = runtime.image(&image.id).await.map_err(|fault| format!("it may be gone or not: {}", fault.message))?;
    let Some(left) = after else { return Ok(Removal::Done) };
    // Until containerd restarts, its CRI goes on listing a short name, even one that has been deleted.
    if let Some(containerd) = runtime.containerd.as_ref().filter(|_| answer.is_ok())
        && let Ok(deleted) = containerd.delete_short_names(&left.image).await
        && let Ok(false) = containerd.has_record_of(&left.image).await
    {
        let was_there = deleted > 0 || left.image.names().count() < image.names().count();
        return Ok(if was_there { Removal::Done } else { Removal::WasNotThere });
    }
    let names = if left.image.names().next().is_some() { some_of(left.image.names()) } else { "its ID".to_owned() };
    Err(match answer {
        Err(status) => format!("{}; the node still has it as {names}", status.message()),
        Ok(()) => format!("the runtime reported success, but still has it as {names}"),
    })
}

fn is_above(disk: &Disk, freed: u64, percent: u32) -> bool {
    u128::from(disk.used_bytes.saturating_sub(freed)) * 100 > u128::from(disk.capacity_bytes) * u128::from(percent)
}

fn target_missed(disk: &Disk, target: u32, images: &[StoredImage], items: &[Item]) -> Fault {
    let gone = gone_ids(items);
    let mut left: Vec<_> = images.iter().filter(|image| !gone.contains(&image.id)).collect();
    left.sort_by_key(|image| std::cmp::Reverse(image.bytes));
    let described = left.iter().map(|image| {
        let why = items.iter().find(|item| item.id == image.id).map_or("it matches no pattern", |item| &item.why);
        format!("{} ({}: {why})", image.title(), size(image.bytes))
    });
    let message = format!(
        "the disk is {}% full ({} used), above the target of {target}%; {} images stay, largest first \
         (a shared layer counts in each): {}",
        disk.used_percent,
        size(disk.used_bytes),
        left.len(),
        some_of(described),
    );
    Fault::new(Reason::DiskTargetNotMet, message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::stored;

    const DISK: Disk = Disk { capacity_bytes: 1000, used_bytes: 601, used_percent: 61 };

    #[test]
    fn the_target_is_met_at_its_level_exactly() {
        assert_eq!([0, 1, 9999].map(|freed| is_above(&DISK, freed, 60)), [true, false, false]);
    }

    #[test]
    fn a_missed_target_names_what_stays_and_why() {
        let images = [1, 2, 3].map(|n| StoredImage { bytes: n.into(), ..stored(n, &[&format!("a.io/app:{n}")]) });
        let items = [item(&images[0], Outcome::Removed, ""), item(&images[1], Outcome::InUse, "a container uses it")];
        let message = target_missed(&DISK, 60, &images, &items).message;
        let stays = "a.io/app:3 (3B: it matches no pattern), a.io/app:2 (2B: a container uses it)";
        assert!(
            message.contains("61% full") && message.contains("2 images stay") && message.ends_with(stays),
            "{message}"
        );
    }
}
