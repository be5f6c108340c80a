//! Each controller's main scenario. Each returns its end state, with the names of that run taken out.

use crate::eraser::{runs, scheduled_run, tidy_up, write_config};
use crate::support::team::{Setup, Team, check};
use crate::support::*;

pub type Scenario = fn(&str) -> Value;

/// These can run side by side.
pub const ALL: [(&str, Scenario); 5] =
    [("job", job), ("check", admission_check), ("workload", workload), ("list", image_list), ("policy", policy)];

/// Puts an image on nodes without the manager.
fn preload(name: &str, numbers: &[usize]) -> String {
    let image = sample(&format!("{name}/old:1"));
    for node in numbers.iter().map(|number| node(*number)) {
        ctr(node, &["images", "pull", "--hosts-dir", &format!("{}/{node}/hosts", env("CLUSTER_DIR")), &image]);
    }
    image
}

fn job(name: &str) -> Value {
    let (old, new) = (preload(name, &[2, 3]), sample(&format!("{name}/new:1")));
    let job = start_job(
        name,
        json!({"pull": [new], "remove": [reference(&format!("{name}/*"))], "nodeNames": [node(2), node(3)], "retries": 10}),
    );
    let status = ends(&job, "Completed");
    eventually("every worker to end", || pods_of(&job.uid).iter().all(|pod| pod["status"]["phase"] == "Succeeded"));
    let has_bytes = ["bytesPulled", "bytesFreed"].map(|field| status[field].as_u64().unwrap() >> 20);
    json!({"succeeded": status["succeeded"], "mebibytes": has_bytes, "old": holders(&old), "new": holders(&new), "pods": pods_of(&job.uid).len()})
}

fn admission_check(name: &str) -> Value {
    let check = create(check(name, "stowage.dev/images", None));
    let state = check.until("the probe", |check| check.condition("HelperReady")["status"] == "True");
    json!({"active": state.condition("Active")["status"], "pods": pods_of(&check.uid).len()})
}

fn workload(name: &str) -> Value {
    let team = Team::new(name, Setup { config: json!({"warmAhead": 0}), ..Setup::default() });
    let image = sample(&format!("{name}/app:1"));
    let task = team.submit("task", &image);
    task.until_admitted();
    task.until_no_pods();
    json!({"ready": task.workload.get().condition("stowage.dev/ImagesReady")["status"], "evictions": task.evictions(), "holders": holders(&image)})
}

fn image_list(name: &str) -> Value {
    let old = preload(name, &[1, 3]);
    let list = create(manifest_of("eraser.sh/v1", "ImageList", "", "imagelist", json!({"images": [old]})));
    let status = list.until("the run", |list| {
        list["status"]["observedGeneration"] == 1 && list.condition("Complete")["status"] == "True"
    })["status"]
        .take();
    eventually("its job to be deleted", || jobs_of(&list).is_empty());
    json!({"counts": [status["success"], status["failed"], status["skipped"]], "holders": holders(&old)})
}

fn policy(name: &str) -> Value {
    let image = sample(&format!("{name}/app:1"));
    let spec = json!({"pull": [image], "nodeNames": [node(1), node(2)]});
    let policy = create(manifest_of("stowage.dev/v1alpha1", "NodeImagePolicy", "", name, spec));
    policy.until("readiness", |policy| policy.condition("Ready")["status"] == "True");
    eventually("its jobs to end", || jobs_of(&policy).iter().all(|job| job["status"]["phase"] == "Completed"));
    let status = policy.get()["status"].take();
    json!({"counts": [status["desired"], status["ready"], status["evictions"]], "holders": holders(&image)})
}

/// It removes every unused image, so it runs by itself.
pub fn schedule(name: &str) -> Value {
    let (old, _tidy) = (preload(name, &[1, 3]), tidy_up());
    let components = json!({"collector": {"enabled": true}, "scanner": {"enabled": false}});
    let manager = json!({"imageJob": {"cleanup": {"delayOnSuccess": "1h"}}});
    write_config(
        &json!({"apiVersion": "eraser.sh/v1alpha3", "manager": manager, "components": components}).to_string(),
    );
    let run = scheduled_run(1);
    let status = ends(&run, "Completed");
    run.until("its time to live", |job| job["status"]["deleteAfter"].is_string());
    json!({"succeeded": status["succeeded"], "runs": runs("imagecollector").len(), "holders": holders(&old)})
}

fn jobs_of(owner: &Object) -> Vec<Value> {
    let jobs = list("eraser.sh/v1", "ImageJob", "", "").into_iter();
    jobs.filter(|job| job["metadata"]["ownerReferences"][0]["uid"] == owner.uid.as_str()).collect()
}
