//! The configuration and exclusion lists that the cluster holds, and which configuration is in force.

use std::cell::RefCell;
use std::rc::Rc;

use super::ConfigMap;
use super::config::{Config, FILE};
use super::exclusions::ExclusionList;
use crate::api::text;
use crate::cluster::Cache;
use crate::protect::Protection;
use crate::settings::Settings;

/// The `stowage.dev/role` of the ConfigMap that keeps the last good configuration and the schedule's last slot.
pub const STATE_ROLE: &str = "eraser-state";

pub fn state_name(source: &ConfigMap) -> String {
    text::child_name(&["stowage-state"], &[&source.metadata.uid])
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ActiveConfig {
    /// The user's ConfigMap.
    pub source: Option<Rc<ConfigMap>>,
    /// What is wrong with it.
    pub problem: Option<String>,
    /// The last good text, and what it says. With none, `config` is the defaults.
    pub text: Option<String>,
    pub config: Config,
}

impl ActiveConfig {
    /// Falls back on what this process last accepted, and after a restart on what `state` remembers.
    pub fn next(&self, source: Option<Rc<ConfigMap>>, state: Option<&ConfigMap>) -> Self {
        let Some(map) = &source else { return Self::default() };
        let file = map.files().find(|file| file.0 == FILE).map(|file| file.1);
        let load = |text: String| Config::parse(&text).map(|config| (Some(text), config));
        let loaded = file.unwrap_or_else(|| Err(format!("it has no key {FILE}"))).and_then(load);
        let problem = loaded.as_ref().err().cloned();
        let is_same = self.source.as_ref().is_some_and(|old| old.metadata.uid == map.metadata.uid);
        let last_good = || self.text.as_ref().filter(|_| is_same).or(state.and_then(|state| state.data.get(FILE)));
        let (text, config) = loaded.ok().or_else(|| load(last_good()?.clone()).ok()).unwrap_or_default();
        Self { source, problem, text, config }
    }

    /// The defaults are no stand-in for a file that may hold a node filter.
    pub fn why_unusable(&self) -> Option<String> {
        let (source, problem) = (self.source.as_ref()?, self.problem.as_ref().filter(|_| self.text.is_none())?);
        Some(format!("the configuration {} is invalid: {problem}", source.metadata.key()))
    }
}

pub struct Eraser {
    /// Holds the one ConfigMap of the configured name, or nothing.
    pub configs: Rc<Cache<ConfigMap>>,
    pub states: Rc<Cache<ConfigMap>>,
    /// By namespace; Stowage's own is first.
    pub exclusions: Vec<(String, Rc<Cache<ExclusionList>>)>,
    active_config: RefCell<Rc<ActiveConfig>>,
}

impl Eraser {
    pub fn new(own_namespace: &str, other_namespaces: &[String]) -> Rc<Self> {
        let others: std::collections::BTreeSet<_> = other_namespaces.iter().map(String::as_str).collect();
        let others = others.into_iter().filter(|name| *name != own_namespace && !name.is_empty());
        let cache = |name: &str| (name.to_owned(), Cache::new(format!("the exclusion lists in namespace {name}")));
        Rc::new(Self {
            configs: Cache::new("Eraser's configuration"),
            states: Cache::new("the state of Eraser's configuration"),
            exclusions: [own_namespace].into_iter().chain(others).map(cache).collect(),
            active_config: RefCell::default(),
        })
    }

    pub fn active_config(&self) -> Rc<ActiveConfig> {
        self.active_config.borrow().clone()
    }

    pub fn state_of(&self, source: &ConfigMap) -> Option<Rc<ConfigMap>> {
        self.states.get(&format!("{}/{}", source.metadata.namespace, state_name(source)))
    }

    /// Takes in what the caches hold now, and returns `base` with that laid over it.
    pub fn reload(&self, base: &Settings) -> Settings {
        let source = self.configs.all().values().next().cloned();
        let state = source.as_ref().and_then(|source| self.state_of(source));
        self.active_config.replace(Rc::new(self.active_config().next(source, state.as_deref())));
        let active_config = self.active_config();
        let Some(source) = &active_config.source else { return base.clone() };
        // A custom scanner reads the file itself, and must not be shown a broken one.
        let shown = if active_config.problem.is_some() { state_name(source) } else { source.metadata.name.clone() };
        let own = self.exclusions.first().map(|(_, cache)| cache.all()).unwrap_or_default();
        let lists = own.values().filter(|list| list.is_labelled_as_in_eraser());
        active_config.config.apply(base, &shown, &lists.map(|list| list.metadata.name.clone()).collect::<Vec<_>>())
    }

    pub fn protection(&self) -> Protection {
        let rules = || {
            self.configs.synced()?;
            self.active_config().why_unusable().map_or(Ok(()), Err)?;
            let lists: Vec<_> = self.exclusions.iter().map(|(_, cache)| cache.synced()).collect::<Result<_, _>>()?;
            lists.iter().flat_map(|lists| lists.values()).map(|list| list.rule.clone()).collect::<Result<_, String>>()
        };
        Protection::from(rules())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from_json;

    const GOOD: &str = "apiVersion: eraser.sh/v1alpha3\nmanager: {priorityClassName: low}";

    fn map(uid: &str, text: &str) -> Option<Rc<ConfigMap>> {
        Some(from_json(json!({"metadata": {"name": "config", "namespace": "ns", "uid": uid}, "data": {FILE: text}})))
    }

    #[test]
    fn the_last_good_configuration_stays_even_across_a_restart() {
        let good = ActiveConfig::default().next(map("1", GOOD), None);
        let restarted = ActiveConfig::default().next(map("1", "["), map("state", GOOD).as_deref());
        for broken in [good.next(map("1", "["), None), restarted] {
            assert_eq!((&broken.config, broken.why_unusable()), (&good.config, None));
            assert!(broken.problem.unwrap().starts_with("not YAML"));
        }
        assert_eq!(good.config.priority_class.as_deref(), Some("low"));
        assert_eq!(good.next(None, None), ActiveConfig::default());
    }

    #[test]
    fn a_configuration_that_was_never_good_stops_removal() {
        let of_another = ActiveConfig::default().next(map("1", GOOD), None);
        let cause = of_another.next(map("2", "kind: EraserConfig"), None).why_unusable().unwrap();
        assert!(cause.starts_with("the configuration ns/config is invalid: apiVersion"), "{cause}");
        let keyless = ActiveConfig::default().next(Some(Rc::default()), None);
        assert_eq!(keyless.problem.unwrap(), "it has no key controller_manager_config.yaml");
    }

    #[test]
    fn a_namespace_that_cannot_be_listed_stops_removal() {
        let eraser = Eraser::new("own", &["other".into(), "own".into()]);
        eraser.configs.empty();
        eraser.exclusions.iter().for_each(|(_, cache)| cache.empty());
        assert_eq!((eraser.exclusions.len(), eraser.protection()), (2, Protection::Known(vec![])));
        eraser.exclusions[1].1.set_stale("forbidden".into());
        let cause = "cannot read the exclusion lists in namespace other: forbidden";
        assert_eq!(eraser.protection(), Protection::Unknown(cause.into()));
    }
}
