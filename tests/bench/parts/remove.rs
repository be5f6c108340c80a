//! Removing many images from every node.

use crate::figures::Goal::AtMost;
use crate::figures::{Page, alternate, rounds};
use crate::meters::worker_peak;
use crate::runtime::Runtimes;
use crate::stages::Stages;
use crate::support::*;
use crate::timing::{Until, pod_start, seconds};

#[test]
fn hundred() {
    let (mut page, runtimes) = (Page::new("remove"), Runtimes::connect());
    let image = |n| {
        let layer: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(64 << 10).collect();
        image_of(&reference(&format!("old/app:{n}")), &[("data", &layer)], &["/data"])
    };
    let images: Vec<_> = (0..100).map(image).collect();
    let from_full = |remove: &dyn Fn() -> f64| {
        runtimes.pull(&images, 8);
        runtimes.wipe(&[]);
        let time = remove();
        assert_eq!(runtimes.count(&images), 0);
        time
    };
    let stages = Stages::default();
    let by_job = || from_full(&|| stages.time(json!({"remove": [reference("old/app:*")]})).0);
    let by_cri = || from_full(&|| seconds(|| runtimes.remove(&images, images.len())));
    let start = || {
        runtimes.wipe(&[]);
        pod_start(&runtimes.resident, Until::Exit)
    };
    let [stowage, cri, start] = alternate(2 * rounds(), [&by_job, &by_cri, &start]);
    let floor = cri.plus(&start);
    page.table(&["removing 100 images", "seconds"]);
    page.row("Stowage", &stowage);
    page.row("the floor: CRI, all at once, plus a pod start", &floor);
    page.row("CRI alone", &cri);
    page.row("a pod start", &start);
    stages.rows(&mut page);
    page.goals(&[
        ("Stowage over the floor", stowage.median() / floor.median(), AtMost(1.15)),
        ("a worker's peak RSS, MiB", worker_peak(|| _ = by_job()), AtMost(10.0)),
    ]);
}
