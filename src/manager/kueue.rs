//! Wires the controllers that serve Kueue.

use std::cell::RefCell;
use std::rc::Rc;

use super::wiring::Wiring;
use crate::controllers::check::Checks;
use crate::controllers::workload::Workloads;
use crate::kueue::Kueue;
use crate::protect::Protection;

pub fn wire(wiring: &mut Wiring) {
    let context = wiring.context.clone();
    let kueue = Kueue::new(&context.api);
    wiring.controller(Checks::new(context.clone(), kueue.clone()));
    wiring.controller(Workloads::new(context.clone(), kueue.clone()));

    // The listener lives in the caches, so a strong reference would be a cycle.
    let (watched, shared) = (Rc::downgrade(&kueue), context.clone());
    let export_health = move || {
        for cache in watched.upgrade().iter().flat_map(|kueue| kueue.health()) {
            shared.metrics.cache_stale(cache.resource).set(cache.stale_reason.is_some().into());
        }
    };
    export_health();
    kueue.on_change(export_health);

    // The same for every node, and costly with long queues, so it is kept until something changes.
    let known = Rc::new(RefCell::new(None));
    let stale = known.clone();
    let forget = move || drop(stale.take());
    kueue.on_change(forget.clone());
    kueue.workloads.on_change(move |_, _| forget());
    let source = kueue.clone();
    wiring.protection.push(Box::new(move |_| {
        // A tenant's workload that cannot be read protects nothing: no tenant may stop removal for everyone.
        let work_out = || Protection::from(source.state().map(|state| vec![state.protection()]));
        known.borrow_mut().get_or_insert_with(work_out).clone()
    }));
    wiring.task(async move { kueue.run(&context.api).await });
}
