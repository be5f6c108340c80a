//! `stowage why`: what a pod or a node waits for, and what to do about it.
//!
//! This file reads, as the user. `pod.rs` and `node.rs` explain, and are pure.

pub mod node;
mod pod;

use jiff::Timestamp;
use serde_json::json;

use super::answer::Answer;
use super::inventory::for_each_inventory;
use super::names::KindAndName;
use super::output::{Format, print, print_json};
use super::session::{Session, decode};
use crate::api::{ImageInventory, InventoryStatus, Kind, text};
use crate::image::Fingerprint;

const USAGE: &str = "write pod/NAME or node/NAME";

/// The arguments of `stowage why`.
#[derive(Debug, clap::Args)]
pub struct Why {
    /// pod/NAME or node/NAME
    #[arg(value_name = "KIND/NAME", value_parser = subject)]
    subject: Subject,
}

#[derive(Clone, Debug)]
enum Subject {
    Pod(String),
    Node(String),
}

fn subject(text: &str) -> Result<Subject, &'static str> {
    let KindAndName { kind, name } = KindAndName::parse(text, USAGE)?;
    match kind.as_str() {
        "po" | "pod" | "pods" => Ok(Subject::Pod(name)),
        "no" | "node" | "nodes" => Ok(Subject::Node(name)),
        _ => Err(USAGE),
    }
}

impl Why {
    pub async fn run(self, session: &Session) -> Result<(), String> {
        let answers = match &self.subject {
            Subject::Pod(name) => pod::explain(&read_pod(session, name).await?, Timestamp::now()),
            Subject::Node(name) => node::explain(&read_node(session, name).await?, Timestamp::now()),
        };
        if session.format == Format::Json {
            return print_json(&json!({"answers": answers}));
        }
        // Names and messages come from tenants and registries, so no control character of theirs reaches the terminal.
        let lines = |Answer { cause, next }: &Answer| {
            let next = next.as_ref().map_or(String::new(), |next| format!("  Next: {}\n", text::clip(next, 1000)));
            format!("{}\n{next}", text::clip(cause, 1500))
        };
        print(&answers.iter().map(lines).collect::<String>())
    }
}

/// Whatever the user may not read is left out, so that the pod alone is enough.
async fn read_pod(session: &Session, name: &str) -> Result<pod::Facts, String> {
    let namespace = session.namespace();
    let pod: pod::Pod = decode(&session.ask(Kind::POD, session.api(Kind::POD, namespace).get(name)).await?)?;
    let of_pod = format!("involvedObject.uid={}", pod.metadata.uid);
    let events = session.list(Kind::EVENT, namespace, &of_pod).await.unwrap_or_default();
    let pulls = session.list(Kind::IMAGE_PULL, namespace, "").await.ok();
    let (wanted, mut copies): (Vec<_>, _) = (pod.images().map(Fingerprint::of).collect(), Vec::new());
    let note = |node: &str, inventory: InventoryStatus| {
        for image in inventory.images {
            let names = image.names.iter().chain(&image.pulled_as).map(|name| Fingerprint::of(name));
            let copy = |name| pod::ImageOnNode { name, node: node.to_owned(), layers: image.layers };
            copies.extend(names.filter(|name| wanted.contains(name)).map(copy));
        }
    };
    let may_see_nodes = for_each_inventory(session, note).await.is_ok();
    Ok(pod::Facts { pod, events, pulls, copies: may_see_nodes.then_some(copies) })
}

async fn read_node(session: &Session, name: &str) -> Result<node::Facts, String> {
    session.warn_of_namespace_flag();
    let by_name = format!("metadata.name={name}");
    let node = session.list(Kind::NODE, "", &by_name).await?.pop().ok_or(format!("there is no node named {name}"))?;
    let inventory: Option<ImageInventory> = session.list(Kind::INVENTORY, "", &by_name).await?.pop();
    let (policies, jobs) = (session.list(Kind::POLICY, "", "").await?, session.list(Kind::IMAGE_JOB, "", "").await?);
    Ok(node::Facts { node, policies, jobs, inventory })
}
