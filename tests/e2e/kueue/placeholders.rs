//! Placeholders hold room, and go whichever way their job does.

use crate::support::team::*;
use crate::support::*;

pub fn setup(nodes: &'static [usize], held: bool) -> Setup {
    Setup { config: json!({"placement": "Placeholders", "warmAhead": 0}), nodes, quota: 10, held }
}

/// Two pods that each fill a slot.
fn gang(team: &Team, name: &str, image: &str, change: impl FnOnce(&mut Value)) -> Task {
    team.submit_with(name, image, |spec| {
        spec["parallelism"] = json!(2);
        let pod = &mut spec["template"]["spec"];
        pod["containers"][0]["resources"] = json!({"limits": {team.slot(): "1"}});
        change(pod);
    })
}

#[test]
fn placeholders_land_where_the_pods_then_run() {
    let team = Team::new("land", setup(&[1, 2, 3], true));
    let (_slots, image) = ([2, 3].map(|number| team.give_slot(number)), sample("land/app:1"));
    let task = gang(&team, "land", &image, |_| {});
    task.until_state("Ready");
    let placeholders = task.pods("placeholder");
    assert_eq!((nodes_of(&placeholders), holders(&image)), (vec![node(2), node(3)], vec![2, 3]));

    Object::named("v1", "Pod", "land", placeholders[0]["metadata"]["name"].text())
        .until("it to hold its room", |pod| pod["status"]["phase"] == "Running");
    task.let_through();
    assert_eq!(nodes_of(&task.until_running()), nodes_of(&placeholders));
    task.until_no_pods();
}

#[test]
fn two_half_placed_gangs_do_not_block_each_other() {
    let team = Team::new("gangs", setup(&[2, 3], false));
    let (_slots, image) = ([2, 3].map(|number| team.give_slot(number)), sample("gangs/app:1"));
    let has_placed = |task: &Task, nodes: [&str; 2]| nodes_of(&task.pods("placeholder")) == nodes;
    // The older gang is kept off the second slot until the younger has taken it.
    let _first = label(node(2), "gangs-open", "yes");
    let older = gang(&team, "older", &image, |pod| pod["nodeSelector"] = json!({"gangs-open": "yes"}));
    eventually("the older gang to take one slot", || has_placed(&older, ["", node(2)]));
    let younger = gang(&team, "younger", &image, |_| {});
    eventually("the younger gang to take the other", || has_placed(&younger, ["", node(3)]));
    let _second = label(node(3), "gangs-open", "yes");
    younger.job.until_event(&["WaitingForRoom"]);
    older.until_running();
    drop(older);
    assert_eq!(younger.until_admitted(), "ImagesPulled");
    younger.until_running();
}

#[test]
fn placeholders_go_however_the_job_goes() {
    let (team, image) = (Team::new("going", setup(&[2], true)), sample("going/app:1"));
    type Ending = fn(&Task);
    let ways: [(&str, Ending); 5] = [
        ("deleted", |task| task.job.delete("Background")),
        ("foreground", |task| task.job.delete("Foreground")),
        ("workload", |task| task.workload.delete("Background")),
        ("deactivated", |task| drop(task.workload.patch(json!({"spec": {"active": false}})))),
        ("rejected", |task| task.answer_other("Rejected", "by the other check")),
    ];
    let tasks = ways.map(|(name, _)| team.submit(name, &image));
    let last = team.submit("namespace", &image);
    for (task, (name, end)) in tasks.iter().zip(ways) {
        task.until_state("Ready");
        assert_eq!(task.pods("placeholder").len(), 1, "{name}");
        end(task);
        task.until_no_pods();
    }
    last.until_state("Ready");
    Object::named("v1", "Namespace", "", "going").delete("Background");
    last.until_no_pods();
}

#[test]
fn a_gang_that_never_fits_is_let_go_at_the_timeout() {
    let team = Team::new(
        "unfit",
        Setup { config: json!({"placement": "Placeholders", "timeout": "10s"}), ..setup(&[2], true) },
    );
    // An image that no node has would be tried first, and that may take the whole timeout.
    let image = sample("unfit/app:1");
    complete("unfit", json!({"pull": [image], "nodeNames": [node(1)]}));
    let task = gang(&team, "unfit", &image, |_| {});
    assert!(task.until_reason("Timeout").contains("Insufficient example.com/unfit"));
    assert_eq!(task.pods("placeholder"), Vec::<Value>::new());
}
