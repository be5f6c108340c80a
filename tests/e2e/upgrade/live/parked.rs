//! Workloads that the previous release has parked.

use jiff::{SignedDuration, Timestamp};

use crate::support::team::{IMAGES_READY, Setup, Task, Team, holds, is_parked};
use crate::support::*;

/// Long enough to outlast the rest of the setup, and the upgrade.
const GRACE: SignedDuration = SignedDuration::from_secs(100);

/// Submits a Job with a missing image to a new team, and waits until it is parked and has given its quota back.
fn park(name: &str, image: &str, grace: SignedDuration) -> (Team, Task) {
    let config = json!({"badImageGrace": format!("{}s", grace.as_secs()), "warmAhead": 0});
    let team = Team::new(name, Setup { config, nodes: &[1], ..Setup::default() });
    let task = team.submit(name, image);
    task.workload.until("it to be parked", |workload| is_parked(workload) && !holds(workload, "QuotaReserved"));
    (team, task)
}

/// A Workload whose image will never exist.
pub struct Typo {
    task: Task,
    deadline: Timestamp,
    team: Team,
}

impl Typo {
    pub fn park() -> Self {
        let (team, task) = park("typo", &reference("upgrade/typo:1"), GRACE);
        let message = task.until_reason("BadImage");
        let deadline = message.split([' ', ';', ',', '.']).find_map(|word| word.parse().ok());
        Self { task, deadline: deadline.expect("a deadline in the message"), team }
    }

    pub fn keeps_its_deadline(self, upgraded: Timestamp) {
        let workload = self.task.workload.until("the rejection", |workload| {
            workload.condition(IMAGES_READY)["reason"] == "Rejected"
                && workload["spec"]["active"] == false
                && !is_parked(workload)
        });
        let query = format!("fieldSelector=involvedObject.uid={},reason=Rejected", workload["metadata"]["uid"].text());
        let event = until("its Event", || list("v1", "Event", &self.team.name, &query).pop().ok_or("there is none"));
        let rejected: Timestamp = event["metadata"]["creationTimestamp"].text().parse().unwrap();
        assert!(upgraded < self.deadline, "the grace period was over before the upgrade");
        assert!(rejected >= self.deadline, "rejected at {rejected}, before {}", self.deadline);
        // A grace period that began again could not end before this.
        let restarted = upgraded + GRACE - SignedDuration::from_secs(1);
        assert!(rejected < restarted, "rejected at {rejected}, long after {}", self.deadline);
        assert_eq!(self.task.evictions(), 1);
    }
}

/// A Workload whose image is pushed after the upgrade.
pub struct LateImage {
    task: Task,
    image: String,
    _team: Team,
}

impl LateImage {
    pub fn park() -> Self {
        let image = reference("upgrade/late:1");
        let (team, task) = park("late", &image, SignedDuration::from_hours(1));
        Self { task, image, _team: team }
    }

    pub fn resumes(&self) {
        assert!(is_parked(&self.task.workload.get()));
        sample_at(&self.image, 0);
        self.task.until_running();
        assert_eq!(self.task.evictions(), 1);
    }
}
