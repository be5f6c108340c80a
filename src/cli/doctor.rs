//! `stowage doctor`: tries the installation and each node, and names the fix for what it finds.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use kube::api::ListParams;
use serde::Serialize;
use serde_json::json;

use super::answer::Answer;
use super::clean::run_job;
use super::inventory::for_each_inventory;
use super::output::{Format, print, print_json};
use super::session::Session;
use super::wait::TimeLimit;
use super::why::node::startup_taints;
use crate::api::{
    Disk, DiskLimit, Duration, ImageJobSpec, ImageJobStatus, Kind, Pace, Problem, PullMethod, Pulling, Reason,
    RemovalOptions, text,
};
use crate::nodes::Node;

const NODE_TIMEOUT: Duration = Duration::seconds(120);
/// A node gets a note once pulls may fill less than this share of its image disk.
const LITTLE_ROOM_PERCENT: u64 = 5;

/// The arguments of `stowage doctor`.
#[derive(Debug, clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    limit: TimeLimit,
}

/// Something that is wrong, on these nodes or with the installation as a whole.
#[derive(Debug, PartialEq, Serialize)]
struct Finding {
    nodes: Vec<String>,
    problem: String,
    fix: String,
}

/// What the manager's Deployment says of the installation.
struct Installation {
    namespace: String,
    image: String,
    arguments: Vec<String>,
    is_running: bool,
}

impl Doctor {
    pub async fn run(self, session: &Session) -> Result<(), String> {
        session.warn_of_namespace_flag();
        let installation = Installation::find(session).await?;
        let mut findings = Vec::new();
        for kind in
            [Kind::IMAGE_JOB, Kind::IMAGE_LIST, Kind::POLICY, Kind::INVENTORY, Kind::CHECK_CONFIG, Kind::IMAGE_PULL]
        {
            if let Err(failure) =
                session.ask(kind, session.api(kind, "").list_metadata(&ListParams::default().limit(1))).await
            {
                findings.push(Finding::new(
                    failure,
                    "set crds.install=true in the chart, or apply the output of `stowage crds`",
                ));
            }
        }
        if !installation.is_running {
            let look = format!("kubectl -n {} describe pods -l app.kubernetes.io/name=stowage", installation.namespace);
            findings.push(Finding::new(
                "the manager has no pod that is ready",
                format!("its Events and its log say why: {look}"),
            ));
        }
        let mut nodes = 0;
        let mut notes = Vec::new();
        if findings.is_empty() {
            let status = run_job(session, "doctor-", installation.trial()?, self.limit).await?;
            let mut disks = Vec::new();
            for_each_inventory(session, |node, inventory| {
                disks.extend(inventory.disk.map(|disk| (node.to_owned(), disk)))
            })
            .await?;
            nodes = status.desired;
            findings = installation.findings(&status, &disks);
            notes.extend(installation.note_on_room(&disks));
        }
        // Whatever else is wrong, these nodes take no pod. If the policies cannot be read, that has been found above.
        if let Ok(policies) = session.list(Kind::POLICY, "", "").await {
            let note = |node: Node| {
                let stranded = startup_taints(&node, &policies, Timestamp::now()).into_iter();
                let finding = |Answer { cause, next }| {
                    Some(Finding { nodes: vec![node.name.clone()], problem: cause, fix: next? })
                };
                findings.extend(stranded.filter_map(finding));
            };
            session.for_each(Kind::NODE, "", note).await?;
        }
        if installation.flag("image-pulls") != Some("true") {
            notes.push("teams cannot use ImagePulls until imagePull.enabled=true is set in the chart".to_owned());
        }
        match session.format {
            Format::Json => print_json(&json!({"nodes": nodes, "findings": findings, "notes": notes}))?,
            Format::Text if findings.is_empty() => {
                print(&format!("Stowage works on all {nodes} nodes that it can serve\n"))?
            }
            Format::Text => print(&findings.iter().map(Finding::to_string).collect::<String>())?,
        }
        for note in &notes {
            eprintln!("Note: {note}");
        }
        match findings.len() {
            0 => Ok(()),
            1 => Err("1 problem was found".to_owned()),
            count => Err(format!("{count} problems were found")),
        }
    }
}

impl Installation {
    async fn find(session: &Session) -> Result<Self, String> {
        let mut found = None;
        let take = |deployment: Deployment| found = found.take().or_else(|| Self::of(deployment));
        session.for_each(Kind::DEPLOYMENT, "app.kubernetes.io/name=stowage", take).await?;
        found.ok_or(
            "Stowage is not installed in this cluster: no Deployment has the label app.kubernetes.io/name=stowage"
                .into(),
        )
    }

    fn of(deployment: Deployment) -> Option<Self> {
        let manager = deployment.spec.template.spec?.containers.into_iter().find(|it| it.name == "manager")?;
        Some(Self {
            namespace: deployment.metadata.namespace?,
            image: manager.image?,
            arguments: manager.args.unwrap_or_default(),
            is_running: deployment.status.and_then(|status| status.ready_replicas) > Some(0),
        })
    }

    fn flag(&self, name: &str) -> Option<&str> {
        self.arguments.iter().find_map(|argument| argument.strip_prefix("--")?.strip_prefix(name)?.strip_prefix('='))
    }

    /// A dry run of a pull starts a worker on each node, reaches the runtime, and refreshes the inventory.
    fn trial(&self) -> Result<ImageJobSpec, String> {
        let image = self.image.parse().map_err(|error| format!("the manager's image is not valid: {error}"))?;
        Ok(ImageJobSpec {
            pulling: Pulling { pull: vec![image], pull_method: PullMethod::Runtime, ..Pulling::default() },
            removal: RemovalOptions { dry_run: true, ..RemovalOptions::default() },
            pace: Pace { node_timeout: NODE_TIMEOUT, ..Pace::default() },
            retries: 0,
            ..ImageJobSpec::default()
        })
    }

    /// `None` if the disk guard is off.
    fn disk_limit(&self) -> Option<DiskLimit> {
        DiskLimit::new(self.flag("max-disk-percent").and_then(|percent| percent.parse().ok()).unwrap_or(83))
    }

    /// Names the nodes on which small pulls work and a large one would not.
    fn note_on_room(&self, disks: &[(String, Disk)]) -> Option<String> {
        let limit = self.disk_limit()?;
        let has_little_room =
            |disk: &Disk| (1..disk.capacity_bytes / 100 * LITTLE_ROOM_PERCENT).contains(&limit.room(disk));
        let mut tight: Vec<_> = disks.iter().filter(|(_, disk)| has_little_room(disk)).collect();
        tight.sort_by_key(|(_, disk)| limit.room(disk));
        let rooms = tight.iter().map(|(node, disk)| format!("{} on {node}", text::size(limit.room(disk))));
        let percent = limit.percent();
        (!tight.is_empty())
            .then(|| format!("no pull takes an image disk past {percent}%, which leaves only {}", text::some_of(rooms)))
    }

    /// The guard counts bytes, so a disk whose percentage is rounded up to the limit may still have room.
    fn full_disk(&self, node: &str, disk: &Disk) -> Option<Problem> {
        let limit = self.disk_limit().filter(|limit| limit.room(disk) == 0)?.percent();
        Some(Problem {
            node: node.to_owned(),
            image: String::new(),
            reason: Reason::DiskFull,
            message: format!("the image disk is {}% full, and no pull takes it past {limit}%", disk.used_percent),
        })
    }

    /// Nodes that need the same fix share a finding.
    fn findings(&self, status: &ImageJobStatus, disks: &[(String, Disk)]) -> Vec<Finding> {
        let too_full = disks.iter().filter_map(|(node, disk)| self.full_disk(node, disk));
        let mut by_fix = BTreeMap::<String, Finding>::new();
        let is_of_node = |it: &&Problem| matches!(it.reason, Reason::ContentStoreNotFound | Reason::DiskNotMeasured);
        let warnings = status.warnings.iter().filter(is_of_node);
        for problem in status.failures.iter().chain(&status.skips).chain(warnings).cloned().chain(too_full) {
            let Some(fix) = self.fix(&problem) else { continue };
            let words = format!("{}: {}", problem.reason, problem.message);
            by_fix.entry(fix.clone()).or_insert_with(|| Finding::new(words, fix)).nodes.push(problem.node);
        }
        let mut findings: Vec<_> = by_fix.into_values().collect();
        let unlisted = status.failed.saturating_sub_unsigned(status.failures.len() as u64);
        if unlisted > 0 {
            findings.push(Finding::new(format!("{unlisted} more nodes failed"), "fix the others, and run this again"));
        }
        findings
    }

    /// `None` for a node that Stowage is not meant to serve.
    fn fix(&self, problem: &Problem) -> Option<String> {
        let namespace = &self.namespace;
        Some(match problem.reason {
            Reason::NotLinux | Reason::VirtualNode | Reason::NodeGone => return None,
            Reason::RuntimeUnreachable => "name the runtime's socket with `kubectl annotate node NODE --overwrite \
                stowage.dev/runtime-socket=PATH`, or for all nodes with the chart's runtimeSocket. Where SELinux is \
                enforcing, set worker.selinuxType=spc_t"
                .to_owned(),
            Reason::ContentStoreNotFound => "name containerd's root folder with `kubectl annotate node NODE \
                --overwrite stowage.dev/containerd-root=PATH`, or for all nodes with the chart's containerdRoot"
                .to_owned(),
            Reason::DiskNotMeasured => {
                "watch these nodes' image disks yourself, since maxDiskPercent does not hold there".to_owned()
            }
            Reason::PodRefused if problem.message.contains("PodSecurity") => format!(
                "let workers mount the runtime's socket with `kubectl label namespace {namespace} --overwrite \
                 pod-security.kubernetes.io/enforce=privileged`"
            ),
            Reason::PodRefused => {
                format!("exempt the namespace {namespace} from the quota or admission rule that is named")
            }
            Reason::DiskFull | Reason::DiskPressure => {
                "free space with `stowage clean`, enlarge the disk, or raise the chart's maxDiskPercent".to_owned()
            }
            Reason::NodeFull => "free a pod's place on the node, or raise its kubelet's maxPods".to_owned(),
            Reason::NodeNotReady => "repair the node: `kubectl describe node NODE` says what is wrong".to_owned(),
            Reason::PodCannotStart => "check the chart's image.repository, image.tag and imagePullSecrets".to_owned(),
            _ => format!("read the worker's log: `kubectl -n {namespace} get pods` lists it for ten minutes"),
        })
    }
}

impl Finding {
    fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { nodes: Vec::new(), problem: problem.into(), fix: fix.into() }
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let subject = if self.nodes.is_empty() { "Installation".to_owned() } else { text::some_of(&self.nodes) };
        writeln!(f, "{subject}: {}\n  Fix: {}", self.problem, self.fix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_full_only_without_room_and_gets_a_note_before_that() {
        for (limit, used_mebibytes, is_full, room) in [
            (83, 700, false, None),
            (83, 821, false, Some("9.0Mi on node1")),
            (83, 830, true, None),
            (100, 999, false, None),
        ] {
            let installation = Installation {
                namespace: String::new(),
                image: String::new(),
                arguments: vec![format!("--max-disk-percent={limit}")],
                is_running: true,
            };
            let disks = [("node1".to_owned(), Disk::new(used_mebibytes << 20, 1000 << 20))];
            let findings = installation.findings(&ImageJobStatus::default(), &disks);
            assert_eq!(!findings.is_empty(), is_full, "{used_mebibytes}");
            let note = installation.note_on_room(&disks);
            assert_eq!(note.as_ref().and_then(|note| note.rsplit("only ").next()), room);
        }
    }
}
