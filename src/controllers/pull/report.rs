//! An ImagePull's conditions and Events. Pure.

use jiff::Timestamp;

use super::demand::Demand;
use super::node_state::{NodeState, State};
use super::rollout::Hold;
use super::view::View;
use crate::api::{Conditions, ImagePull, ImagePullSpec, ImagePullStatus, Kind, Reason, text, whole_seconds};
use crate::cluster::Effect;
use crate::cluster::metrics::PullOutcome;
use crate::protocol::Fault;
use crate::tenants::Waiting;

pub const READY: &str = "Ready";
/// Present only while someone has to act. Flux, Helm and other readers of kstatus take it for a failure.
const STALLED: &str = "Stalled";
pub const CONDITIONS: [&str; 2] = [READY, STALLED];

/// A node that is still outdated after this many retries counts as failed.
const RETRIES_FOR_OUTDATED_NODES: u32 = 3;

/// What the conditions are to say.
pub enum Verdict {
    Ready(Reason, String),
    Working(Reason, String),
    Stalled(Fault),
}

/// What the conditions have said of the present work, as far as that still counts.
pub enum Earlier {
    /// Enough nodes had the images.
    Ready,
    /// An image was missing or denied. That holds until a node has it, whatever becomes of the nodes that found it out.
    BadImage(Fault),
    Nothing,
}

impl Earlier {
    pub fn of(conditions: &Conditions) -> Self {
        let stalled = conditions.get(STALLED).filter(|_| conditions.is_true(STALLED));
        let bad_image = stalled.and_then(|stalled| {
            let reason = [Reason::ImageNotFound, Reason::PullDenied].into_iter().find(|it| stalled.because(*it))?;
            Some(Fault { reason, message: stalled.message.clone() })
        });
        match bad_image {
            Some(fault) => Self::BadImage(fault),
            None if conditions.get(READY).is_some_and(|ready| ready.because(Reason::NodesReady)) => Self::Ready,
            None => Self::Nothing,
        }
    }
}

/// All that the verdict rests on.
pub struct Facts<'a> {
    pub spec: &'a ImagePullSpec,
    pub demand: &'a Demand<'a>,
    pub status: &'a ImagePullStatus,
    pub states: &'a [NodeState<'a>],
    pub waiting: Option<Waiting<'a>>,
    pub hold: Option<Hold>,
    pub earlier: Earlier,
}

impl Facts<'_> {
    /// `Ready` needs a node that has the images. It then stays for as long as there is one.
    pub fn judge(&self) -> Verdict {
        if self.status.images.is_empty() {
            return Verdict::Ready(Reason::NothingToPull, self.with_left_out("The workload has no image to pull"));
        }
        if self.states.is_empty() && self.demand.choice.is_partial {
            let message = "Nothing is pulled until the workload's images change, or one of its pods needs them";
            return Verdict::Ready(Reason::NothingToPull, message.to_owned());
        }
        let has_holder = !self.status.progress.ready.is_empty();
        let message = self.message();
        let deciders = self.deciders();
        let failed = deciders.iter().filter(|it| self.has_failed(it)).count();
        let is_in_reach = (deciders.len() - failed) * 100 >= self.spec.success_percent as usize * deciders.len();
        let is_trying = |it: &NodeState<'_>| it.state != State::Ready && !self.has_failed(it);
        let stalled = || {
            let reason = self.status.failures.first().map_or(Reason::NodesFailed, |cause| cause.reason);
            Verdict::Stalled(Fault { reason, message: message.clone() })
        };
        match &self.earlier {
            Earlier::Ready if has_holder => Verdict::Ready(Reason::NodesReady, message),
            _ if has_holder && is_in_reach && !deciders.iter().any(|it| is_trying(it)) => {
                Verdict::Ready(Reason::NodesReady, message)
            }
            _ if !is_in_reach => stalled(),
            _ if has_holder => self.working(message),
            _ if !self.states.is_empty() && !self.states.iter().any(is_trying) => stalled(),
            Earlier::BadImage(fault) => Verdict::Stalled(fault.clone()),
            _ if !self.states.is_empty() => self.working(message),
            _ if self.demand.has_nodes_away => {
                let message = "Every node that matches is cordoned, not Ready or short of a resource";
                Verdict::Working(Reason::WaitingForNodes, message.to_owned())
            }
            _ => Verdict::Ready(Reason::NoNodes, "No node matches".to_owned()),
        }
    }

    /// The nodes that the generation began with, or if none of those is left, all that there are now.
    fn deciders(&self) -> Vec<&NodeState<'_>> {
        let counts = |it: &&NodeState<'_>| it.state != State::Cold || self.spec.success_percent == 100;
        let is_member = |it: &&NodeState<'_>| self.status.progress.members.contains(&it.node.uid);
        let members: Vec<_> = self.states.iter().filter(counts).filter(is_member).collect();
        if members.is_empty() { self.states.iter().filter(counts).collect() } else { members }
    }

    fn has_failed(&self, node: &NodeState<'_>) -> bool {
        match node.state {
            State::Failed | State::Cold => true,
            State::Outdated => self.status.progress.retries >= RETRIES_FOR_OUTDATED_NODES,
            State::New | State::Unverified | State::Ready => false,
        }
    }

    fn working(&self, message: String) -> Verdict {
        match &self.waiting {
            _ if self.status.progress.is_queued => {
                Verdict::Working(Reason::Waiting, format!("{message}. Waiting for other ImagePulls of this namespace"))
            }
            None if let Some(hold) = self.hold => {
                Verdict::Working(Reason::Pulling, format!("{message}. Waiting: {}", hold.cause()))
            }
            Some(Waiting { cause, is_whole_job }) => {
                let reason = if *is_whole_job { Reason::Waiting } else { Reason::Pulling };
                Verdict::Working(reason, format!("{message}. Waiting: {cause}"))
            }
            None => Verdict::Working(Reason::Pulling, message),
        }
    }

    fn message(&self) -> String {
        let ImagePullStatus { ready, desired, failures, progress, .. } = self.status;
        let mut message = format!("{ready} of {desired} nodes have the images");
        let cold: Vec<_> = self.states.iter().filter(|it| it.state == State::Cold).map(|it| &it.node.name).collect();
        if !cold.is_empty() {
            message += &format!(". Left cold, for lack of room: {}", text::some_of(cold));
        }
        match (failures.first(), &progress.outage) {
            (Some(cause), _) => message += &format!(". {cause}"),
            (None, Some(outage)) => {
                message += &format!(". A tag may have moved, since the registry gave no answer. {outage}")
            }
            (None, None) => {}
        }
        self.with_left_out(&message)
    }

    fn with_left_out(&self, message: &str) -> String {
        if self.demand.never_pulled.is_empty() {
            return message.to_owned();
        }
        format!("{message}. Left out, for its imagePullPolicy: Never: {}", text::some_of(&self.demand.never_pulled))
    }
}

/// An Event for the workload that the ImagePull follows, if one of its images is missing, denied or malformed. Whoever
/// has changed the workload may not know of the ImagePull.
pub fn warn_workload(view: &View<'_>, demand: Option<&Demand<'_>>, verdict: &Verdict) -> Option<Effect> {
    let spec = view.pull.map(|pull| &pull.spec).filter(|spec| spec.follows_workload())?;
    let target = spec.workload.as_ref()?.kind.kind().target(&view.reads.app.as_ref()?.as_ref().ok()?.metadata);
    let of_pods = demand.into_iter().flat_map(|demand| demand.rollout.failures()).map(|(_, fault)| fault);
    let own = if let Verdict::Stalled(fault) = verdict { Some(fault) } else { None };
    let fault = of_pods.chain(own).find(|it| it.reason.is_bad_image() || it.reason == Reason::MalformedImage)?;
    Some(Effect::warning(&target, fault.reason, &fault.message))
}

/// Sets the conditions, and adds an Event if that is news. Returns what the ImagePull has just become.
pub fn set_conditions(
    pull: &ImagePull,
    status: &mut ImagePullStatus,
    verdict: Verdict,
    is_new_work: bool,
    effects: &mut Vec<Effect>,
    now: Timestamp,
) -> Option<PullOutcome> {
    let (generation, target) = (pull.metadata.generation, Kind::IMAGE_PULL.target(&pull.metadata));
    status.observed_generation = generation;
    let (was_ready, conditions) = (status.conditions.is_true(READY) && !is_new_work, &mut status.conditions);
    if is_new_work || !matches!(verdict, Verdict::Stalled(_)) {
        conditions.remove(STALLED);
    }
    let outcome = match verdict {
        Verdict::Working(reason, message) => {
            conditions.set(READY, (false, reason, &message), generation, now);
            if is_new_work {
                effects.push(Effect::notice(&target, Reason::Started, format!("Started on {} nodes", status.desired)));
            }
            return None;
        }
        Verdict::Ready(reason, message) => {
            conditions.set(READY, (true, reason, &message), generation, now);
            effects.extend((!was_ready).then(|| Effect::notice(&target, reason, message)));
            (!was_ready)
                .then(|| PullOutcome::Ready { seconds: now.duration_since(status.progress.began).as_secs_f64() })
        }
        Verdict::Stalled(Fault { reason, message }) => {
            conditions.set(READY, (false, reason, &message), generation, now);
            let is_news = conditions.set(STALLED, (true, reason, &message), generation, now);
            effects.extend(is_news.then(|| Effect::warning(&target, reason, message)));
            is_news.then_some(PullOutcome::Stalled)
        }
    };
    status.progress.settled.get_or_insert(whole_seconds(now));
    outcome
}
