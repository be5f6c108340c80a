//! `stowage savings`: what has come from peers and from registries, as ImagePulls and policies have counted it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;

use super::output::{Format, print, print_json, table};
use super::session::Session;
use crate::api::{ImagePull, Kind, NodeImagePolicy, Traffic, text};

/// The arguments of `stowage savings`.
#[derive(Debug, clap::Args)]
pub struct Savings {
    /// Show every namespace and every policy [default: the ImagePulls of one namespace]
    #[arg(short = 'A', long)]
    all_namespaces: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    name: String,
    bytes_from_peers: u64,
    bytes_from_registry: u64,
}

impl Savings {
    pub async fn run(self, session: &Session) -> Result<(), String> {
        let mut by_name = BTreeMap::<String, Traffic>::new();
        let namespace = if self.all_namespaces { "" } else { session.namespace() };
        let add_pull = |ImagePull { metadata, status, .. }| {
            let name = match self.all_namespaces {
                true => format!("namespace/{}", metadata.namespace),
                false => format!("imagepull/{}", metadata.name),
            };
            by_name.entry(name).or_default().add(status.traffic);
        };
        session.for_each_in(Kind::IMAGE_PULL, namespace, Default::default(), add_pull).await?;
        if self.all_namespaces {
            let add =
                |it: NodeImagePolicy| _ = by_name.insert(format!("policy/{}", it.metadata.name), it.status.traffic);
            if let Err(failure) = session.for_each(Kind::POLICY, "", add).await {
                eprintln!("Warning: policies are left out: {}", String::from(failure));
            }
        }
        let mut total = Traffic::default();
        by_name.values().for_each(|traffic| total.add(*traffic));
        let rows: Vec<_> = by_name.into_iter().map(|(name, traffic)| Row::new(name, traffic)).collect();
        let total = Row::new("total".to_owned(), total);
        match session.format {
            Format::Json => print_json(&json!({"rows": rows, "total": total})),
            Format::Text => print(&table(
                ["NAME", "FROM PEERS", "FROM REGISTRY", "SAVED"],
                rows.iter().chain([&total]).map(Row::cells),
            )),
        }
    }
}

impl Row {
    fn new(name: String, Traffic { bytes_from_peers, bytes_from_registry }: Traffic) -> Self {
        Self { name, bytes_from_peers, bytes_from_registry }
    }

    fn cells(&self) -> [String; 4] {
        let (peers, registry) = (self.bytes_from_peers, self.bytes_from_registry);
        let percent = (u128::from(peers) * 100).checked_div(u128::from(peers) + u128::from(registry));
        [
            self.name.clone(),
            text::size(peers),
            text::size(registry),
            percent.map_or("-".to_owned(), |it| format!("{it}%")),
        ]
    }
}
