//! Wires Eraser's other resources.

use std::cell::RefCell;
use std::rc::Rc;

use jiff::Timestamp;

use super::Flags;
use super::wiring::Wiring;
use crate::api::Kind;
use crate::cluster::{Cache, Query};
use crate::controllers::list::Lists;
use crate::controllers::schedule::{Reports, Scheduler};
use crate::eraser::{Eraser, STATE_ROLE, exclusions, otlp};
use crate::pods::ROLE_LABEL;

/// Batches of metrics that may wait for a slow collector.
const BACKLOG: usize = 256;

pub fn wire(wiring: &mut Wiring, flags: &Flags) {
    let (context, jobs) = (wiring.context.clone(), wiring.jobs.clone());
    let eraser = Eraser::new(&flags.namespace, &flags.exclusion_namespaces);
    let reload = {
        let (context, eraser, base) = (context.clone(), eraser.clone(), flags.settings());
        move || drop(context.settings.replace(Rc::new(eraser.reload(&base))))
    };
    let own = Query { namespace: flags.namespace.clone(), ..Query::default() };
    for (cache, query) in [
        (&eraser.configs, Query { fields: format!("metadata.name={}", flags.eraser_config), ..own.clone() }),
        (&eraser.states, Query { labels: format!("{ROLE_LABEL}={STATE_ROLE}"), ..own }),
    ] {
        let reload = reload.clone();
        cache.on_change(move |_, _| reload());
        wiring.require(cache, Kind::CONFIG_MAP, query);
    }
    for (namespace, cache) in &eraser.exclusions {
        let reload = reload.clone();
        cache.on_change(move |_, _| reload());
        // Without these, removal stops and says why; pulls and admission checks go on.
        let query = Query { namespace: namespace.clone(), labels: exclusions::LABEL.into(), ..Query::default() };
        wiring.watch(cache, Kind::CONFIG_MAP, query);
    }
    let source = eraser.clone();
    wiring.protection.push(Box::new(move |_| source.protection()));

    let lists = Cache::written_through(&context.api, Kind::IMAGE_LIST.plural);
    wiring.require(&lists, Kind::IMAGE_LIST, Query::default());
    wiring.controller(Lists::new(context.clone(), eraser.clone(), lists, jobs.clone()));
    wiring.controller(Scheduler::new(context.clone(), eraser.clone(), jobs));
    wiring.controller(Reports::new(context, eraser.clone()));
    push_metrics(wiring, eraser);
}

fn push_metrics(wiring: &mut Wiring, eraser: Rc<Eraser>) {
    let (sender, batches) = tokio::sync::mpsc::channel(BACKLOG);
    let totals = RefCell::new(otlp::Totals::default());
    wiring.task(otlp::push(batches));
    wiring.observers.push(Box::new(move |news| {
        if let Some(endpoint) = eraser.active_config().config.otlp_endpoint.clone()
            && let Some(batch) = totals.borrow_mut().add(news, Timestamp::now())
            && sender.try_send((endpoint, batch)).is_err()
        {
            tracing::warn!("dropping metrics: the collector does not keep up");
        }
    }));
}
