//! `stowage clean`: a dry run, a question, and a removal.

use kube::api::{ObjectMeta, PostParams};
use kube::{Api, ResourceExt};

use super::output::{Format, print, print_json, table};
use super::selection::Selector;
use super::session::{Session, decode};
use super::wait::{Awaited, TimeLimit, until_ended};
use crate::api::{
    Duration, FROM_NO_REGISTRY, ImageJob, ImageJobResource, ImageJobSpec, ImageJobStatus, Kind, NodeChoice, Outcome,
    Phase, RemovalOptions, Term, text,
};
use crate::image::Pattern;

/// A job stays for this long, with its pods' logs. It goes by itself, so that Ctrl-C leaves nothing for good.
const JOB_TTL_SECONDS: u32 = 600;

/// The arguments of `stowage clean`.
#[derive(Debug, clap::Args)]
pub struct Clean {
    /// The images to remove, such as 'ghcr.io/acme/app:pr-*'. Those in use or protected always stay
    #[arg(value_name = "PATTERN", default_value = "*")]
    patterns: Vec<Pattern>,
    /// Images that stay; may be repeated
    #[arg(long, value_name = "PATTERN")]
    keep: Vec<Pattern>,
    /// Spare the images that workloads and their previous revisions name
    #[arg(long, default_value_t = true)]
    keep_referenced: bool,
    /// Spare the images that were new or in use more recently than this, such as 72h
    #[arg(long, value_name = "DURATION")]
    unused_for: Option<Duration>,
    /// The nodes to clean, as for `kubectl get nodes -l`, such as pool=ci or 'pool notin (gpu)'
    #[arg(short = 'l', long, visible_alias = "selector", value_name = "SELECTOR")]
    node_selector: Vec<Selector>,
    /// Only show what would be removed
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    limit: TimeLimit,
}

impl Clean {
    pub async fn run(self, session: &Session) -> Result<(), String> {
        if let Some(namespace) = &session.namespace_flag {
            // Leaving the flag out would not help a user who may not clean at all, so that is said first.
            let trial = PostParams { dry_run: true, ..PostParams::default() };
            create_job(session, "clean-preview-", self.spec(self.patterns.clone(), true), &trial).await?;
            return Err(format!(
                "-n {namespace} cannot narrow a clean, since all namespaces share a node's images: leave it out, and \
                 choose with patterns or --node-selector"
            ));
        }
        let preview = run_job(session, "clean-preview-", self.spec(self.patterns.clone(), true), self.limit).await?;
        let shown: Vec<_> = preview.images.iter().filter(|row| row.outcome == Outcome::WouldRemove).collect();
        let is_cut_short = preview.images.len() >= ImageJobStatus::MAX_ROWS;
        let is_last = self.dry_run || shown.is_empty() && !is_cut_short;
        match session.format {
            Format::Json if is_last => print_json(&preview)?,
            Format::Json => eprint!("{}{}", spared(&preview), to_remove(&preview)),
            Format::Text if shown.is_empty() && !is_cut_short => {
                print(&format!("{}There is nothing to remove\n", spared(&preview)))?
            }
            Format::Text => print(&format!("{}{}", spared(&preview), to_remove(&preview)))?,
        }
        if is_cut_short {
            eprintln!("Warning: only the largest images are listed, and smaller ones may be removed too");
        }
        if is_last {
            return outcome(&preview);
        }
        if !self.yes && !is_confirmed() {
            return Err("nothing was removed: answer y, or pass --yes".to_owned());
        }
        let spec = self.spec(if is_cut_short { self.patterns.clone() } else { agreed(&preview) }, false);
        let done = run_job(session, "clean-", spec, self.limit).await?;
        let removed: u64 = done.images.iter().filter(|row| row.outcome == Outcome::Removed).map(|row| row.nodes).sum();
        match session.format {
            Format::Json => print_json(&done)?,
            Format::Text => {
                print(&format!("Removed {removed} copies of images, {} in all\n", text::size(done.bytes_freed)))?
            }
        }
        outcome(&done)
    }

    fn spec(&self, remove: Vec<Pattern>, dry_run: bool) -> ImageJobSpec {
        let keep_referenced = Some(self.keep_referenced);
        let unused_for = self.unused_for;
        let match_expressions: Vec<_> = self.node_selector.iter().flat_map(|selector| selector.0.clone()).collect();
        let term = (!match_expressions.is_empty()).then(|| Term { match_expressions, ..Term::default() });
        ImageJobSpec {
            nodes: NodeChoice { node_selector_terms: term.into_iter().collect(), ..NodeChoice::default() },
            remove,
            keep: self.keep.clone(),
            removal: RemovalOptions { dry_run, keep_referenced, unused_for, ..RemovalOptions::default() },
            ..ImageJobSpec::default()
        }
    }
}

/// Creates an ImageJob, and returns its status once it has finished, well or not.
pub async fn run_job(
    session: &Session,
    prefix: &str,
    spec: ImageJobSpec,
    limit: TimeLimit,
) -> Result<ImageJobStatus, String> {
    let name = create_job(session, prefix, spec, &PostParams::default()).await?;
    let ended = until_ended(session, &Awaited { kind: Kind::IMAGE_JOB, name }, limit).await?;
    Ok(decode::<ImageJob>(&ended.object)?.status.unwrap_or_default())
}

/// Returns the job's name.
async fn create_job(
    session: &Session,
    prefix: &str,
    spec: ImageJobSpec,
    params: &PostParams,
) -> Result<String, String> {
    let metadata = ObjectMeta { generate_name: Some(prefix.to_owned()), ..ObjectMeta::default() };
    let spec = ImageJobSpec { ttl_seconds_after_finished: Some(JOB_TTL_SECONDS), ..spec };
    let job = ImageJobResource { metadata, spec, status: None };
    let jobs = Api::all(session.client.clone());
    let created: ImageJobResource = session.ask(Kind::IMAGE_JOB, jobs.create(params, &job)).await?;
    // A CRD of an earlier release would drop `keepReferenced` in silence, and the job would remove too much.
    if created.spec.removal != job.spec.removal {
        return Err("this cluster's Stowage is too old for these options: upgrade its chart".to_owned());
    }
    Ok(created.name_any())
}

/// The names that the user was shown. An image that has become unused since the question was not agreed to.
///
/// Naming an image removes it even where no registry has it, so a name that some node has imported is left out.
fn agreed(preview: &ImageJobStatus) -> Vec<Pattern> {
    let is_imported =
        |image: &str| preview.images.iter().any(|row| row.image == image && row.reason == FROM_NO_REGISTRY);
    let shown = preview.images.iter().filter(|row| row.outcome == Outcome::WouldRemove && !is_imported(&row.image));
    shown.filter_map(|row| Pattern::exactly(&row.image)).collect()
}

/// The images that match and stay, each with its reason, and then an empty line.
fn spared(status: &ImageJobStatus) -> String {
    let rows = status.images.iter().filter(|row| row.outcome == Outcome::Kept);
    let rows: Vec<_> = rows.map(|row| [row.image.clone(), row.nodes.to_string(), row.reason.clone()]).collect();
    if rows.is_empty() { String::new() } else { table(["IMAGE THAT STAYS", "NODES", "WHY"], rows) + "\n" }
}

fn to_remove(status: &ImageJobStatus) -> String {
    let rows = status.images.iter().filter(|row| row.outcome == Outcome::WouldRemove).map(|row| {
        let names = [&row.image].into_iter().chain(&row.other_tags).map(String::as_str).collect::<Vec<_>>();
        [names.join(", "), row.nodes.to_string(), text::size(row.bytes)]
    });
    table(["IMAGE TO REMOVE", "NODES", "TOTAL SIZE"], rows)
}

fn is_confirmed() -> bool {
    eprint!("Remove these images? [y/N] ");
    let answer = std::io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}

fn outcome(status: &ImageJobStatus) -> Result<(), String> {
    for problem in status.skips.iter().chain(&status.warnings) {
        eprintln!("Warning: {problem}");
    }
    match status.conditions.get("Failed").filter(|_| status.phase == Phase::Failed) {
        Some(failed) => Err(failed.message.clone()),
        None => Ok(()),
    }
}
