//! The worker's tasks, against a fake runtime.

mod fake;
mod pulling;
mod removing;

use self::fake::Fake;
use super::cri::Runtime;
use super::messages::Image;
use super::{carry_out, check_age};
use crate::protocol::{Order, Outcome, Reason, Record, RemoveTask, Task, VERSION};
use crate::testing::{at, hash};

fn image(id: u8, tags: &[&str]) -> Image {
    let repo_tags = tags.iter().map(ToString::to_string).collect();
    Image {
        id: hash(id),
        repo_tags,
        repo_digests: vec![format!("a.io/app@{}", hash(id))],
        size: 100,
        ..Image::default()
    }
}

async fn run(fake: &Fake, runtime: &Runtime, task: Task) -> Record {
    match task {
        Task::Pull(task) => super::pull(runtime, &task, fake.folder(), &Default::default()).await,
        task => carry_out(runtime, &task).await,
    }
}

/// The images with this outcome, sorted.
fn with(record: &Record, outcome: Outcome) -> Vec<&str> {
    let mut images: Vec<_> = record.items.iter().filter(|it| it.outcome == outcome).map(|it| &*it.image).collect();
    images.sort_unstable();
    images
}

fn faults(record: &Record) -> Vec<(&str, Reason)> {
    let mut faults: Vec<_> = record.summary.image_faults.iter().map(|it| (&*it.image, it.fault.reason)).collect();
    faults.sort_unstable();
    faults
}

#[test]
fn only_an_order_to_remove_expires() {
    let order = |dry_run| Order {
        version: VERSION,
        issued: at(100),
        host_socket: String::new(),
        task: Task::Remove(RemoveTask { dry_run, ..RemoveTask::default() }),
    };
    assert_eq!(check_age(&order(false), at(160)), Ok(()));
    assert_eq!(check_age(&order(false), at(161)).unwrap_err().reason, Reason::OrderExpired);
    assert_eq!(check_age(&order(false), at(39)).unwrap_err().reason, Reason::OrderExpired);
    assert_eq!(check_age(&order(true), at(999)), Ok(()));
}
