use serde_json::json;

use super::fake::{Fake, Node, Removal};
use super::*;
use crate::protocol::Selection;
use crate::worker::messages::{Container, ContainerMetadata, ContainerState};

fn task(patterns: &[&str], dry_run: bool) -> Task {
    let remove = patterns.iter().map(|pattern| pattern.parse().unwrap()).collect();
    Task::Remove(RemoveTask {
        selection: Selection { remove, ..Selection::default() },
        dry_run,
        ..RemoveTask::default()
    })
}

#[tokio::test]
async fn a_removal_reports_what_a_look_afterwards_shows() {
    for (removal, is_gone, words) in [
        (Removal::KeepsATag, false, "reported success, but still has it as a.io/app:2"),
        (Removal::FailsHalfWay, false, "database is locked; the node still has it as a.io/app:2"),
        (Removal::FailsAfterRemoving, true, "matches *"),
    ] {
        let images = vec![image(1, &["a.io/app:1", "a.io/app:2"])];
        let (fake, runtime) =
            Fake::start(Node { images, removals: [(hash(1), removal)].into(), ..Node::default() }).await;
        let Record { summary, items, .. } = run(&fake, &runtime, task(&["*"], false)).await;
        assert!(items[0].why.contains(words), "{}", items[0].why);
        assert_eq!(items[0].outcome, if is_gone { Outcome::Removed } else { Outcome::Failed });
        assert_eq!((summary.is_clean(), summary.bytes_freed), (is_gone, if is_gone { 100 } else { 0 }));
    }
}

#[tokio::test]
async fn a_call_that_never_ends_fails_its_image_and_no_other() {
    let images = vec![image(1, &["a.io/stuck:1"]), image(2, &["a.io/fine:1"])];
    let (fake, runtime) =
        Fake::start(Node { images, removals: [(hash(1), Removal::Hangs)].into(), ..Node::default() }).await;
    let pass_two_minutes = async {
        fake.until_calls_hang(1).await;
        // The connection answers in order, so after this no other call is waiting.
        while runtime.image(&hash(2)).await.unwrap().is_some() {}
        runtime.images().await.unwrap();
        tokio::time::pause();
        tokio::time::advance(std::time::Duration::from_secs(121)).await;
        tokio::time::resume();
    };
    let (record, ()) = tokio::join!(run(&fake, &runtime, task(&["*"], false)), pass_two_minutes);
    assert_eq!(
        (faults(&record), with(&record, Outcome::Removed)),
        (vec![("a.io/stuck:1", Reason::RemoveFailed)], vec!["a.io/fine:1"])
    );
    assert!(record.summary.image_faults[0].fault.message.contains("took over 120 s"));
}

#[tokio::test]
async fn on_crio_an_exited_helper_gives_up_its_image_and_a_users_container_does_not() {
    let exited = |name: &str, id| Container {
        id: name.to_owned(),
        metadata: Some(ContainerMetadata { name: name.to_owned() }),
        state: ContainerState::ContainerExited.into(),
        image_id: hash(id),
        ..Container::default()
    };
    let images = vec![image(1, &["a.io/helped:1"]), image(2, &["a.io/used:1"])];
    let containers = vec![exited("stowage-pull-0", 1), exited("stowage-pull-1", 2), exited("main", 2)];
    let (fake, runtime) = Fake::start(Node { images, containers, ..Node::default() }).await;
    let record = run(&fake, &runtime, task(&["*"], false)).await;
    assert_eq!([Outcome::Removed, Outcome::InUse].map(|it| with(&record, it)), [["a.io/helped:1"], ["a.io/used:1"]]);
    assert_eq!(fake.node().containers.len(), 2);
}

#[tokio::test]
async fn artifacts_that_share_an_id_stay_unless_all_match_where_the_runtime_cannot_part_them() {
    let digests = [7, 8].map(|n| format!("a.io/model@{}", hash(n))).into();
    let images = vec![Image { repo_digests: digests, ..image(1, &["a.io/model:a", "a.io/model:b"]) }];
    let (fake, runtime) = Fake::start(Node { images, configs: [(hash(1), json!({}))].into(), ..Node::default() }).await;
    let record = run(&fake, &runtime, task(&["a.io/model:b"], false)).await;
    assert!(record.items[0].outcome == Outcome::Kept && record.items[0].why.contains("shares its ID"));
    assert_eq!(fake.tags().len(), 2);
    run(&fake, &runtime, task(&["a.io/model:*"], false)).await;
    assert!(fake.tags().is_empty());
}

#[tokio::test]
async fn a_dry_run_names_every_tag_that_would_go() {
    let images = vec![image(1, &["a.io/app:1", "a.io/app:stable", "b.io/app:1"])];
    let (fake, runtime) = Fake::start(Node { images, ..Node::default() }).await;
    let item = run(&fake, &runtime, task(&["a.io/app:stable"], true)).await.items.remove(0);
    assert_eq!((item.outcome, &*item.image), (Outcome::WouldRemove, "a.io/app:1"));
    assert_eq!((item.other_tags, fake.tags().len()), (vec!["a.io/app:stable".to_owned(), "b.io/app:1".to_owned()], 3));
}
