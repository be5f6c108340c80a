//! `stowage where` and `stowage images`, which read the nodes' inventories.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::names;
use super::output::{Format, age, print, print_json, table};
use super::session::Session;
use crate::api::{ImageInventory, InventoryImage, InventoryStatus, Kind, text};
use crate::image::{Fingerprint, Name, Reference};
use crate::nodes::Node;

/// The arguments of `stowage where`.
#[derive(Debug, clap::Args)]
pub struct Where {
    #[arg(value_parser = names::image)]
    image: Reference,
}

/// The arguments of `stowage images`.
#[derive(Debug, clap::Args)]
pub struct Images {
    /// Show only this node's [default: all, added up]
    #[arg(value_parser = names::node)]
    node: Option<String>,
}

/// Calls `visit` with each node's inventory. Returns the names of the nodes that no job has looked at.
pub async fn for_each_inventory(
    session: &Session,
    mut visit: impl FnMut(&str, InventoryStatus),
) -> Result<Vec<String>, String> {
    let mut unseen = BTreeMap::new();
    session.for_each(Kind::NODE, "", |node: Node| drop(unseen.insert(node.name, node.uid))).await?;
    let take = |ImageInventory { metadata, status, .. }| {
        // One that is left from an earlier node of the same name says nothing of this one.
        let is_current = metadata.controller().is_some_and(|node| unseen.get(&metadata.name) == Some(&node.uid));
        if is_current && status.observed_time != Timestamp::default() {
            unseen.remove(&metadata.name);
            visit(&metadata.name, status);
        }
    };
    session.for_each(Kind::INVENTORY, "", take).await?;
    Ok(unseen.into_keys().collect())
}

fn warn_of_unseen(nodes: &[String]) {
    if !nodes.is_empty() {
        eprintln!("Never looked at: {}. `stowage doctor` looks at every node", text::some_of(nodes));
    }
}

/// One node's copy of an image.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Holder {
    node: String,
    /// That of its manifest or index, or else the image's ID.
    digest: String,
    id: String,
    bytes: u64,
    in_use: bool,
    pinned: bool,
    observed_time: Timestamp,
}

impl Where {
    pub async fn run(self, session: &Session) -> Result<(), String> {
        session.warn_of_namespace_flag();
        let (mut holders, mut lacking) = (Vec::new(), Vec::new());
        let look = |node: &str, inventory| match self.holder(node, inventory) {
            Some(holder) => holders.push(holder),
            None => lacking.push(node.to_owned()),
        };
        let unseen = for_each_inventory(session, look).await?;
        let versions = holders.iter().map(|holder| &holder.id).collect::<BTreeSet<_>>().len();
        let digests = holders.iter().map(|holder| &holder.digest).collect::<BTreeSet<_>>().len();
        // An index has one digest, and an ID for each platform.
        let differs = versions > 1 && digests > 1;
        if session.format == Format::Json {
            let image = &self.image;
            return print_json(
                &json!({"image": image, "holders": holders, "lacking": lacking, "neverLookedAt": unseen, "differs": differs}),
            );
        }
        let row = |it: &Holder| {
            let seen = age(it.observed_time, Timestamp::now());
            [it.node.clone(), it.digest.clone(), text::size(it.bytes), state(it.in_use, it.pinned), seen]
        };
        if !holders.is_empty() {
            print(&table(["NODE", "DIGEST", "SIZE", "STATE", "SEEN"], holders.iter().map(row)))?;
        }
        eprintln!("{} of {} nodes hold {}", holders.len(), holders.len() + lacking.len() + unseen.len(), self.image);
        if differs {
            eprintln!("Warning: the tag stands for {digests} different images on these nodes");
        }
        warn_of_unseen(&unseen);
        Ok(())
    }

    fn holder(&self, node: &str, inventory: InventoryStatus) -> Option<Holder> {
        let (wanted, repository) = (self.image.fingerprint(), self.image.name().repository());
        let is_wanted =
            |it: &InventoryImage| it.names.iter().chain(&it.pulled_as).any(|name| Fingerprint::of(name) == wanted);
        let image = inventory.images.into_iter().find(is_wanted)?;
        let of_repository =
            image.names.iter().map(|name| Name::split(name)).filter(|name| name.repository() == repository);
        let digest = self
            .image
            .name()
            .digest
            .or(of_repository.filter_map(|name| name.digest).min())
            .unwrap_or(&image.id)
            .to_owned();
        let InventoryImage { id, bytes, in_use, pinned, .. } = image;
        Some(Holder {
            node: node.to_owned(),
            digest,
            id,
            bytes,
            in_use,
            pinned,
            observed_time: inventory.observed_time,
        })
    }
}

fn state(in_use: bool, pinned: bool) -> String {
    match (in_use, pinned) {
        (true, true) => "in use, pinned",
        (true, false) => "in use",
        (false, true) => "pinned",
        (false, false) => "unused",
    }
    .to_owned()
}

/// One image, over the nodes that are shown. The counts are of nodes.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Usage {
    image: String,
    id: String,
    /// Added up over its nodes.
    bytes: u64,
    nodes: u64,
    in_use: u64,
    pinned: u64,
    last_used: Option<Timestamp>,
}

impl Images {
    pub async fn run(self, session: &Session) -> Result<(), String> {
        session.warn_of_namespace_flag();
        let (mut by_id, mut looks) = (BTreeMap::<String, Usage>::new(), Vec::new());
        let is_shown = |node: &str| self.node.as_ref().is_none_or(|wanted| wanted == node);
        let add = |node: &str, inventory: InventoryStatus| {
            if is_shown(node) {
                looks.push((inventory.observed_time, inventory.disk));
                inventory.images.into_iter().for_each(|image| by_id.entry(image.id.clone()).or_default().add(image));
            }
        };
        let mut unseen = for_each_inventory(session, add).await?;
        unseen.retain(|node| is_shown(node));
        if let Some(node) = self.node.as_ref().filter(|_| looks.is_empty() && unseen.is_empty()) {
            return Err(format!("there is no node named {node}"));
        }
        let mut images: Vec<_> = by_id.into_values().collect();
        images.sort_by_key(|usage| Reverse(usage.bytes));
        if session.format == Format::Json {
            return print_json(&json!({"images": images, "neverLookedAt": unseen}));
        }
        let now = Timestamp::now();
        let used = |it: &Usage| it.last_used.map_or("never".to_owned(), |time| age(time, now));
        if self.node.is_some() {
            let row =
                |it: &Usage| [it.image.clone(), text::size(it.bytes), state(it.in_use > 0, it.pinned > 0), used(it)];
            print(&table(["IMAGE", "SIZE", "STATE", "LAST USED"], images.iter().map(row)))?;
        } else {
            let row = |it: &Usage| {
                let [nodes, in_use, pinned] = [it.nodes, it.in_use, it.pinned].map(|count| count.to_string());
                [it.image.clone(), text::size(it.bytes), nodes, in_use, pinned, used(it)]
            };
            print(&table(["IMAGE", "TOTAL SIZE", "NODES", "IN USE", "PINNED", "LAST USED"], images.iter().map(row)))?;
        }
        let fullest = looks.iter().filter_map(|(_, disk)| disk.map(|disk| disk.used_percent)).max();
        if let Some((oldest, fullest)) = looks.iter().map(|(time, _)| *time).min().zip(fullest) {
            eprintln!("The fullest image disk is at {fullest}%. The oldest look was {} ago", age(oldest, now));
        }
        warn_of_unseen(&unseen);
        Ok(())
    }
}

impl Usage {
    fn add(&mut self, image: InventoryImage) {
        if self.nodes == 0 {
            self.image = image.names.iter().min_by_key(|name| name.contains('@')).unwrap_or(&image.id).clone();
            self.id = image.id;
        }
        self.bytes = self.bytes.saturating_add(image.bytes);
        self.nodes += 1;
        self.in_use += u64::from(image.in_use);
        self.pinned += u64::from(image.pinned);
        self.last_used = self.last_used.max(image.last_used);
    }
}
