//! All running workers: answers their reports, and keeps what each job's reconcile needs of them.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::confirmation::Attribution;
use super::resolution::{Company, Resolver};
use super::tracker::{Placement, Tracker};
use crate::api::{
    Duration, HOLD_ANNOTATION, Holders, ImageJob, ImageState, NodeTask, Progress, Step, text, whole_seconds,
};
use crate::image::Reference;
use crate::nodes::Node;
use crate::protocol::{
    Answer, Fault, Feed, ImageAnswer, ImageReport, ImageToPull, KubeletEnd, KubeletState, LayerState, Offer,
    PROGRESS_AFTER, Peer, PullProgress, Report, Resolution, Stage,
};

/// The pause between a worker's reports grows with the number of workers, which bounds the manager's work.
const PAUSE_PER_WORKER: u64 = 4;
const SHORTEST_PAUSE: Duration = Duration::milliseconds(200);
const LONGEST_PAUSE: Duration = Duration::seconds(4);
/// Origins are few, and all other workers depend on what they report.
const ORIGIN_PAUSE: Duration = Duration::milliseconds(400);
/// For a worker that reports only its progress.
const PROGRESS_PAUSE: Duration = Duration::seconds(2);
/// A worker is taken for dead after three pauses and this.
const SILENCE: Duration = Duration::seconds(4);
/// How long it is remembered that an image did not fit on a node, and who has had a kubelet download it there.
const MEMORY: Duration = Duration::seconds(3600);

/// What the manager knows of the worker that sent a report.
pub struct Reporter<'a> {
    pub job: &'a ImageJob,
    pub pod_uid: &'a str,
    pub node: &'a Node,
    /// Whether it is the [`NodeTask::companion`] of its node's task.
    pub is_companion: bool,
    /// The size from which an image is shared.
    pub min_bytes: u64,
    /// For each image of [`Workers::unattributed`].
    pub attributions: BTreeMap<usize, Attribution>,
}

impl Reporter<'_> {
    fn progress(&self) -> Option<&Progress> {
        self.job.status.as_ref()?.progress.as_ref()
    }

    fn tasks(&self) -> &[NodeTask] {
        self.progress().map_or(&[], |progress| &progress.tasks)
    }

    fn own_task(&self) -> Option<&NodeTask> {
        self.tasks().iter().find(|task| task.node == self.node.name)
    }

    /// The job's image at `index`, unless a holder offers another digest for it than the job may have.
    fn image_of(&self, index: usize, offer: &Offer) -> Option<&Reference> {
        let (spec, status) = self.job.spec.as_ref().zip(self.job.status.as_ref())?;
        spec.pulling.pull.get(index).filter(|image| match spec.trusted_digest(status, image) {
            Some(digest) => offer.digest() == Some(digest),
            None => spec.requested_by.is_none(),
        })
    }

    /// Whether any other node of the job has yet to finish its pulls.
    fn are_others_to_come(&self) -> bool {
        let has_untaken = self.job.status.as_ref().is_some_and(|status| status.untaken(self.tasks().len()) > 0);
        has_untaken || self.tasks().iter().any(|task| task.node != self.node.name && task.step.is_pulling())
    }

    fn kubelet_end(&self) -> Option<KubeletEnd> {
        let Some(task) = self.own_task() else {
            return Some(KubeletEnd::default());
        };
        let spec = self.job.effective_spec();
        let measures = self.is_companion && task.step == Step::Measure;
        let images = task.step_images();
        let to_measure = images.pick(&spec.pulling.pull).filter(|_| measures).map(|(index, image)| ImageToPull {
            earlier_id: task.images.get(index).and_then(ImageState::earlier_id),
            always: matches!(task.images.get(index), Some(ImageState::Unmeasured { .. })),
            counts_since: self.job.counts_since(),
            ..ImageToPull::new(index, image.clone())
        });
        let end =
            KubeletEnd { pulled: task.images.positions(ImageState::is_on_node), to_measure: to_measure.collect() };
        (!matches!(task.step, Step::Pull | Step::KubeletPull)).then_some(end)
    }

    /// The jobs that an ImagePull makes for one generation have the same annotations, and share what they find out.
    fn attempt_key(&self, image: &Reference) -> String {
        let meta = &self.job.metadata;
        let requester = self.job.request().map_or(meta.uid.as_str(), |request| &request.uid);
        let annotations = meta.annotations.iter().filter(|(key, _)| *key != HOLD_ANNOTATION).map(|(_, value)| value);
        text::digest(
            &[&self.node.uid, image.as_str(), requester].into_iter().chain(annotations).collect::<Vec<_>>(),
            16,
        )
    }
}

/// A pull that a worker has reported.
#[derive(Clone, Debug, PartialEq)]
pub struct RunningPull {
    pub node: String,
    pub began: Timestamp,
    pub progress: PullProgress,
}

/// What the running workers of one job have reported.
#[derive(Clone, Debug, Default)]
pub struct JobReports {
    /// By UID, the pods that have done their own pulls.
    pub landed: BTreeMap<String, Stage>,
    /// The UIDs of the pods that only wait for another node's kubelet.
    pub waiting: BTreeSet<String>,
    /// The nodes whose workers lack layers that are worth sharing.
    pub fetching: BTreeSet<String>,
    /// Whether any worker that has done its own pulls has layers to serve.
    pub has_supply: bool,
    /// The UIDs of the pods of holders that have fallen silent, or have failed a worker.
    pub lost_holders: BTreeSet<String>,
    pub pulls: Vec<RunningPull>,
    /// By node and position in the job's list, the kubelets' pulls that the disk guard has stopped.
    pub stopped: BTreeMap<(String, usize), Fault>,
}

/// The workers that have reported lately.
#[derive(Debug, Default)]
pub struct Workers {
    workers: BTreeMap<Peer, Worker>,
    /// By name.
    jobs: BTreeMap<String, Job>,
    tracker: Tracker,
    /// By [`Reporter::attempt_key`], the room that an image has proved to need, and when.
    needed_room: BTreeMap<String, (u64, Timestamp)>,
    /// When each namespace last had a kubelet download from a repository, by node and repository. A kubelet goes on
    /// downloading after the pod that asked for it has gone.
    downloaders: BTreeMap<(String, String), BTreeMap<String, Timestamp>>,
    has_answered: bool,
    /// Until then, workers that an earlier manager connected may have yet to report.
    recovers_until: Timestamp,
    next_sweep: Timestamp,
}

#[derive(Debug, Default)]
struct Job {
    uid: String,
    /// By position in the job's list, and platform.
    resolvers: BTreeMap<(usize, String), Resolver>,
    /// The UIDs of pods that are to exit, because their logs cannot be read.
    dismissed: BTreeSet<String>,
    lost_holders: BTreeSet<String>,
    next_progress: Timestamp,
    has_news: bool,
}

#[derive(Debug, Default)]
struct Worker {
    job: String,
    pod_uid: String,
    node: String,
    expires: Timestamp,
    stage: Stage,
    is_waiting: bool,
    is_fetching: bool,
    has_layers: bool,
    platform: String,
    offers: BTreeMap<usize, Offer>,
    pulls: Vec<RunningPull>,
    stopped: BTreeMap<usize, Fault>,
    /// By position in the job's list: the download that it last reported, by its top layer, and whose that is.
    attributed: BTreeMap<usize, (Option<String>, Attribution)>,
}

fn top_layer(image: &ImageReport) -> Option<String> {
    Some(image.layers.as_ref()?.last()?.chain_id.clone())
}

impl Workers {
    /// The images for which a report shows a new download. Its answer needs an [`Attribution`] for each.
    pub fn unattributed(&self, report: &Report, pod_uid: &str) -> Vec<usize> {
        let worker = self.workers.get(&report.address).filter(|worker| worker.pod_uid == pod_uid);
        let is_new = |(index, image): &(&usize, &ImageReport)| {
            let known = worker.and_then(|worker| worker.attributed.get(index));
            image.layers.is_some()
                && image.state != KubeletState::Pulled
                && known.is_none_or(|(top, _)| *top != top_layer(image))
        };
        report.images.iter().filter(is_new).map(|(index, _)| *index).collect()
    }

    pub fn answer(&mut self, report: &Report, reporter: &Reporter<'_>, now: Timestamp) -> Answer {
        let peer = report.address;
        let meta = &reporter.job.metadata;
        self.prepare_for(report, reporter, now);
        let mut worker = self.workers.remove(&peer).unwrap_or_else(|| Worker {
            job: meta.name.clone(),
            pod_uid: reporter.pod_uid.to_owned(),
            node: reporter.node.name.clone(),
            platform: reporter.node.platform().to_owned(),
            ..Worker::default()
        });
        let fetching_nodes = reporter.tasks().iter().filter(|task| task.step == Step::Pull).count();
        let awaits_holder = reporter.progress().is_some_and(|it| self.awaits_holder(&meta.name, &it.holders, now));
        let (node, zone) = (&reporter.node.name, reporter.node.zone());
        let placement = Placement { job_uid: &meta.uid, node, zone, fetching_nodes, awaits_holder };
        let images = self.answer_images(report, reporter, &mut worker, &placement, now);
        let offers = self.answer_copies(report, &worker);
        let feeds = self.tracker.assign(report, &placement, now);

        let job = self.jobs.entry(meta.name.clone()).or_default();
        for (index, offer) in &report.offers {
            let Some(image) = reporter.image_of(*index, offer) else { continue };
            job.resolvers
                .entry((*index, worker.platform.clone()))
                .or_default()
                .suggest(&offer.layers, image.can_move());
        }
        let is_needed = match report.stage {
            Stage::Pulling => true,
            _ if job.dismissed.contains(reporter.pod_uid) => false,
            Stage::BesideHelper => true,
            Stage::Serving => self.tracker.keep(peer, reporter.are_others_to_come()),
            // No other worker can stand in for it, since only it has manifests to give.
            Stage::Holding => !self.tracker.is_corrupt(peer) && !job.lost_holders.contains(reporter.pod_uid),
        };
        if !is_needed {
            self.tracker.remove(peer);
        }
        let mut answer = Answer { feeds, images, offers, may_leave: !is_needed, ..Answer::default() };
        answer.kubelet_end = reporter.kubelet_end().filter(|_| report.stage == Stage::BesideHelper);
        answer.next_report_in = pause_after(report, &answer, self.workers.len() + 1);
        job.has_news |= worker.take_in(report, &answer, now);
        if !worker.pulls.is_empty() && now >= job.next_progress {
            job.has_news = true;
            job.next_progress = PROGRESS_AFTER.after(now);
        }
        self.workers.insert(peer, worker);
        answer
    }

    fn awaits_holder(&self, job: &str, holders: &Holders, now: Timestamp) -> bool {
        let has_reported = |task: &NodeTask| {
            self.workers.values().any(|it| it.stage == Stage::Holding && it.job == job && it.node == task.node)
        };
        holders.awaited_until.is_some_and(|end| now < end) && !holders.tasks.iter().all(has_reported)
    }

    /// A worker that copies has no registry to turn to, so a holder that fails it is given up, and replaced.
    fn answer_copies(&mut self, report: &Report, own: &Worker) -> BTreeMap<usize, BTreeMap<Peer, Offer>> {
        let mut offers = BTreeMap::<_, BTreeMap<_, _>>::new();
        let Some(job) = self.jobs.get_mut(&own.job).filter(|_| !report.copying.is_empty()) else { return offers };
        let is_holder = |it: &Worker| it.stage == Stage::Holding && it.job == own.job && it.platform == own.platform;
        for (peer, holder) in self.workers.iter().filter(|(_, worker)| is_holder(worker)) {
            if report.avoids(*peer) {
                job.has_news |= job.lost_holders.insert(holder.pod_uid.clone());
                continue;
            }
            for (index, offer) in holder.offers.iter().filter(|(index, _)| report.copying.contains(index)) {
                offers.entry(*index).or_default().insert(*peer, offer.clone());
            }
        }
        offers
    }

    /// Forgets what is out of date, and notices that this manager has taken over from another.
    fn prepare_for(&mut self, report: &Report, reporter: &Reporter<'_>, now: Timestamp) {
        self.enter_job(reporter.job);
        if now >= self.next_sweep {
            self.next_sweep = SHORTEST_PAUSE.after(now);
            for holder in self.workers.values().filter(|it| it.stage == Stage::Holding && now > it.expires) {
                let Some(job) = self.jobs.get_mut(&holder.job) else { continue };
                job.has_news |= job.lost_holders.insert(holder.pod_uid.clone());
            }
            self.retain(|worker| now <= worker.expires);
            self.needed_room.retain(|_, (_, time)| now < MEMORY.after(*time));
            self.downloaders.retain(|_, times| times.values().any(|time| now < MEMORY.after(*time)));
        }
        // A new pod may have been given the address of one that has ended.
        if self.workers.get(&report.address).is_some_and(|worker| worker.pod_uid != reporter.pod_uid) {
            self.remove(report.address);
        }
        if report.has_had_answer && !self.has_answered {
            self.recovers_until = SILENCE.after(LONGEST_PAUSE.after(now));
        }
        self.has_answered = true;
        self.tracker.is_recovering = now < self.recovers_until;
    }

    fn answer_images(
        &mut self,
        report: &Report,
        reporter: &Reporter<'_>,
        worker: &mut Worker,
        &Placement { fetching_nodes, awaits_holder, .. }: &Placement<'_>,
        now: Timestamp,
    ) -> BTreeMap<usize, ImageAnswer> {
        let spec = reporter.job.effective_spec();
        let namespace = reporter.job.request().map_or("", |request| &request.namespace);
        let mut answers = BTreeMap::new();
        for (index, image) in &report.images {
            let Some(name) = spec.pulling.pull.get(*index) else { continue };
            let is_fetching = |other: &&Worker| other.job == worker.job && other.stage == Stage::Pulling;
            let reported = 1 + self.workers.values().filter(is_fetching).count();
            let awaits_layers = awaits_holder || reporter.job.holds_helpers();
            let company =
                Company { nodes: fetching_nodes, have_all_reported: reported >= fetching_nodes, awaits_layers };
            let resolvers = &mut self.jobs.entry(worker.job.clone()).or_default().resolvers;
            let resolver = resolvers.entry((*index, reporter.node.platform().to_owned())).or_default();

            if reporter.progress().is_some_and(|it| it.registry_failures.iter().any(|it| it.image == name.as_str())) {
                resolver.stop_taking_turns();
            }
            let downloaders = self.downloaders.entry((worker.node.clone(), name.name().source())).or_default();
            let layers = image.layers.as_deref().unwrap_or_default();
            if let Some(attribution) = reporter.attributions.get(index) {
                worker.attributed.insert(*index, (top_layer(image), *attribution));
                let has_had_stranger = !namespace.is_empty() && downloaders.keys().any(|other| other != namespace);
                if !(attribution.is_in_doubt || image.is_earlier && has_had_stranger) {
                    let is_large =
                        layers.iter().map(|layer| layer.size).fold(0, u64::saturating_add) >= reporter.min_bytes;
                    resolver.confirm(layers, is_large.then_some(report.address), now);
                }
            } else if image.state == KubeletState::Pulled {
                resolver.confirm(layers, None, now);
            }
            match &image.state {
                KubeletState::Pulling => drop(downloaders.insert(namespace.to_owned(), now)),
                KubeletState::NoRoom { fault, needs } if worker.stopped.insert(*index, fault.clone()).is_none() => {
                    self.needed_room.entry(reporter.attempt_key(name)).insert_entry((*needs, now));
                }
                _ => {}
            }
            let answer = ImageAnswer {
                resolution: resolver.answer(report, &image.state, company, now),
                suggestion: resolver.suggestion(),
                needs: self.needed_room.get(&reporter.attempt_key(name)).map_or(0, |(needs, _)| *needs),
                is_awaited_by_pod: worker.attributed.get(index).is_some_and(|(_, it)| it.is_awaited_by_pod),
                is_being_copied: reporter
                    .own_task()
                    .and_then(|it| it.images.get(*index))
                    .is_some_and(ImageState::is_to_copy),
            };
            answers.insert(*index, answer);
        }
        answers
    }

    /// Whether a job should be reconciled for what has been reported since the last call.
    pub fn take_news(&mut self, job: &str) -> bool {
        self.jobs.get_mut(job).is_some_and(|job| std::mem::take(&mut job.has_news))
    }

    /// `is_running` is asked about each pod's UID, so that one which has ended is forgotten sooner than by its silence.
    pub fn reports_of(&mut self, job: &ImageJob, is_running: impl Fn(&str) -> bool) -> JobReports {
        let name = &job.metadata.name;
        let Job { dismissed, lost_holders, .. } = self.enter_job(job);
        dismissed.retain(|uid| is_running(uid));
        lost_holders.retain(|uid| is_running(uid));
        let mut reports = JobReports { lost_holders: lost_holders.clone(), ..JobReports::default() };
        self.retain(|worker| worker.job != *name || is_running(&worker.pod_uid));
        for worker in self.workers.values().filter(|worker| worker.job == *name) {
            reports.landed.extend((worker.stage != Stage::Pulling).then(|| (worker.pod_uid.clone(), worker.stage)));
            reports.waiting.extend(worker.is_waiting.then(|| worker.pod_uid.clone()));
            reports.fetching.extend(worker.is_fetching.then(|| worker.node.clone()));
            reports.has_supply |= worker.has_layers && matches!(worker.stage, Stage::BesideHelper | Stage::Serving);
            reports.pulls.extend(worker.pulls.iter().cloned());
            let stopped = worker.stopped.iter().map(|(index, fault)| ((worker.node.clone(), *index), fault.clone()));
            reports.stopped.extend(stopped);
        }
        reports
    }

    /// Has a worker exit when it next reports, so that its termination message tells its result.
    pub fn dismiss(&mut self, job: &ImageJob, pod_uid: &str) {
        self.enter_job(job).dismissed.insert(pod_uid.to_owned());
    }

    pub fn forget(&mut self, job: &str) {
        if self.jobs.remove(job).is_some() {
            self.retain(|worker| worker.job != job);
        }
    }

    /// A job never inherits from an earlier one of the same name.
    fn enter_job(&mut self, job: &ImageJob) -> &mut Job {
        let meta = &job.metadata;
        if self.jobs.get(&meta.name).is_some_and(|known| known.uid != meta.uid) {
            self.forget(&meta.name);
        }
        self.jobs.entry(meta.name.clone()).or_insert_with(|| Job { uid: meta.uid.clone(), ..Job::default() })
    }

    fn retain(&mut self, is_alive: impl Fn(&Worker) -> bool) {
        let dead: Vec<_> = self.workers.iter().filter(|(_, worker)| !is_alive(worker)).map(|(peer, _)| *peer).collect();
        dead.into_iter().for_each(|peer| self.remove(peer));
    }

    fn remove(&mut self, peer: Peer) {
        let job = self.workers.remove(&peer).and_then(|worker| self.jobs.get_mut(&worker.job));
        job.into_iter().flat_map(|job| job.resolvers.values_mut()).for_each(|resolver| resolver.remove(peer));
        self.tracker.remove(peer);
    }
}

impl Worker {
    /// Returns whether its job's reconcile would see a change besides its progress.
    fn take_in(&mut self, report: &Report, answer: &Answer, now: Timestamp) -> bool {
        let running = |progress: &PullProgress| {
            let known = self.pulls.iter().find(|pull| pull.progress.index == progress.index);
            let began = whole_seconds(Duration::seconds(progress.seconds.into()).before(now));
            RunningPull { node: self.node.clone(), began: known.map_or(began, |it| it.began), progress: *progress }
        };
        self.pulls = report.pulls.iter().map(running).collect();
        let pause = answer.next_report_in;
        self.expires = SILENCE.after(pause.after(pause.after(pause.after(now))));
        let is_waiting = report.stage == Stage::Pulling
            && report.layers.is_empty()
            && !answer.images.is_empty()
            && answer.images.values().all(|image| image.resolution == Resolution::Wait);
        let is_fetching = report.stage == Stage::Pulling && report.layers.iter().any(|it| it.state != LayerState::Held);
        let has_changed = (is_waiting, is_fetching, report.stage) != (self.is_waiting, self.is_fetching, self.stage);
        self.has_layers = !report.layers.is_empty();
        self.offers.clone_from(&report.offers);
        self.is_fetching = is_fetching;
        self.is_waiting = is_waiting;
        self.stage = report.stage;
        has_changed
    }
}

fn pause_after(report: &Report, answer: &Answer, workers: usize) -> Duration {
    let is_sharing = !report.layers.is_empty() || !report.images.is_empty() || !report.copying.is_empty();
    let shortest = if is_sharing || report.stage != Stage::Pulling { SHORTEST_PAUSE } else { PROGRESS_PAUSE };
    let longest = if answer.feeds.values().any(|feed| *feed == Feed::Origin) { ORIGIN_PAUSE } else { LONGEST_PAUSE };
    Duration::milliseconds(PAUSE_PER_WORKER * workers as u64).clamp(shortest, longest)
}
