//! `stowage doctor`: tries the installation and each node, and names the fix for what it finds.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::Deployment;
use kube::api::ListParams;
use serde::Serialize;
use serde_json::json;

use super::clean::run_job;
use super::inventory::for_each_inventory;
use super::output::{Format, print, print_json};
use super::session::Session;
use super::wait::TimeLimit;
use crate::api::{
    Disk, Duration, ImageJobSpec, ImageJobStatus, Kind, Pace, Problem, PullMethod, Pulling, Reason, RemovalOptions,
    text,
};

const NODE_TIMEOUT: Duration = Duration::seconds(120);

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
        if findings.is_empty() {
            let status = run_job(session, "doctor-", installation.trial()?, self.limit).await?;
            let mut disks = Vec::new();
            for_each_inventory(session, |node, inventory| {
                disks.extend(inventory.disk.map(|disk| (node.to_owned(), disk)))
            })
            .await?;
            (nodes, findings) = (status.desired, installation.findings(&status, &disks));
        }
        match session.format {
            Format::Json => print_json(&json!({"nodes": nodes, "findings": findings}))?,
            Format::Text if findings.is_empty() => {
                print(&format!("Stowage works on all {nodes} nodes that it can serve\n"))?
            }
            Format::Text => print(&findings.iter().map(Finding::to_string).collect::<String>())?,
        }
        if installation.flag("image-pulls") != Some("true") {
            eprintln!("Note: teams cannot use ImagePulls until imagePull.enabled=true is set in the chart");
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

    /// Nodes that need the same fix share a finding.
    fn findings(&self, status: &ImageJobStatus, disks: &[(String, Disk)]) -> Vec<Finding> {
        let limit = self.flag("max-disk-percent").and_then(|percent| percent.parse().ok()).unwrap_or(83);
        let too_full =
            disks.iter().filter(|(_, disk)| limit < 100 && disk.used_percent >= limit).map(|(node, disk)| Problem {
                node: node.clone(),
                image: String::new(),
                reason: Reason::DiskFull,
                message: format!("the image disk is {}% full, and no pull takes it past {limit}%", disk.used_percent),
            });
        let mut by_fix = BTreeMap::<String, Finding>::new();
        for problem in status.failures.iter().chain(&status.skips).cloned().chain(too_full) {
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
