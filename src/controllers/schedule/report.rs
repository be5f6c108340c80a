//! Says in Events, and so in the log, what became of each version of the configuration and of an exclusion list.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::api::{Kind, Reason};
use crate::cluster::{Context, Controller, Effect, Error, Next, Queue};
use crate::eraser::exclusions::ExclusionList;
use crate::eraser::{ActiveConfig, Eraser};

pub struct Reports {
    context: Rc<Context>,
    eraser: Rc<Eraser>,
    queue: Rc<Queue>,
    /// By ConfigMap. A new manager says it all once more, which also replaces Events that have expired.
    said: RefCell<BTreeMap<String, Vec<Effect>>>,
}

impl Reports {
    pub fn new(context: Rc<Context>, eraser: Rc<Eraser>) -> Self {
        let queue = Rc::new(Queue::default());
        queue.wake_for(&eraser.configs, |map| [map.metadata.key()]);
        eraser.exclusions.iter().for_each(|(_, lists)| queue.wake_for(lists, |list| [list.metadata.key()]));
        Self { context, eraser, queue, said: RefCell::default() }
    }
}

impl Controller for Reports {
    const NAME: &'static str = "configmap";

    fn queue(&self) -> &Queue {
        &self.queue
    }

    async fn reconcile(&self, key: &str) -> Result<Next, Error> {
        let mut events = self.eraser.configs.get(key).map_or(Vec::new(), |_| on_config(&self.eraser.active_config()));
        events.extend(self.eraser.exclusions.iter().filter_map(|(_, lists)| on_list(&*lists.get(key)?)));
        let said = self.said.borrow_mut().remove(key);
        if !events.is_empty() {
            self.said.borrow_mut().insert(key.to_owned(), events.clone());
        }
        if said.as_ref() != Some(&events) {
            self.context.api.perform(events).await?;
        }
        Ok(Next::default())
    }
}

pub(super) fn on_config(active_config: &ActiveConfig) -> Vec<Effect> {
    let Some(source) = &active_config.source else { return Vec::new() };
    let (about, config) = (Kind::CONFIG_MAP.target(&source.metadata), &active_config.config);
    if let Some(problem) = &active_config.problem {
        let effect =
            if active_config.text.is_some() { "The last good configuration stays" } else { "Nothing is removed" };
        return vec![Effect::warning(
            &about,
            Reason::InvalidConfig,
            format!("{effect} until this is fixed: {problem}"),
        )];
    }
    let what = if config.scanner.enabled { "the unused images that the scanner condemns" } else { "all unused images" };
    let runs = config.schedule.map_or("scheduled runs are off".to_owned(), |schedule| {
        format!("a run every {} removes {what}", schedule.interval)
    });
    let loaded = format!("Loaded version {}: {runs}", source.metadata.resource_version);
    let unused = (!config.unused.is_empty())
        .then(|| Effect::notice(&about, Reason::UnusedFields, format!("No effect: {}", config.unused.join(", "))));
    let incomplete = (!config.incomplete.is_empty())
        .then(|| Effect::warning(&about, Reason::ConfigIncomplete, config.incomplete.join(". ")));
    [Effect::notice(&about, Reason::ConfigLoaded, loaded)].into_iter().chain(unused).chain(incomplete).collect()
}

fn on_list(list: &ExclusionList) -> Option<Effect> {
    let about = Kind::CONFIG_MAP.target(&list.metadata);
    match &list.rule {
        Err(cause) => Some(Effect::warning(&about, Reason::ProtectionUnknown, format!("Nothing is removed: {cause}"))),
        Ok(_) if list.warnings.is_empty() => None,
        Ok(_) => Some(Effect::warning(&about, Reason::InvalidEntry, list.warnings.join(". "))),
    }
}
