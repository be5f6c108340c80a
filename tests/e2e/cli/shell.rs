//! Runs the command line, and keeps track of the flags that it was given.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Mutex;

use clap::parser::ValueSource;
use clap::{Arg, CommandFactory};
use stowage::cli::Arguments;

use crate::support::Value;
use crate::support::tenant::STOWAGE;

/// These do the same for every command, so one case is enough. Every other flag needs a case for each command.
const SAME_EVERYWHERE: [&str; 3] = ["kubeconfig", "context", "impersonate"];

#[derive(Default)]
pub struct Shell {
    tried: Mutex<BTreeSet<String>>,
}

#[derive(Debug)]
pub struct Outcome {
    pub is_success: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Shell {
    /// `line` is split at its spaces.
    pub fn run(&self, line: &str) -> Outcome {
        self.run_with(&[], line)
    }

    pub fn run_with(&self, variables: &[(&str, &str)], line: &str) -> Outcome {
        let words: Vec<_> = line.split_whitespace().collect();
        self.record(&words);
        let output = Command::new(STOWAGE).args(words).envs(variables.iter().copied()).output().unwrap();
        Outcome {
            is_success: output.status.success(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    #[track_caller]
    pub fn succeeds(&self, line: &str) -> Outcome {
        let outcome = self.run(line);
        assert!(outcome.is_success, "stowage {line}: {outcome:?}");
        outcome
    }

    /// Returns standard error.
    #[track_caller]
    pub fn fails(&self, line: &str) -> String {
        let outcome = self.run(line);
        assert!(!outcome.is_success, "stowage {line}: {outcome:?}");
        outcome.stderr
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeeds(&format!("{line} -o json")).stdout).unwrap()
    }

    /// Each command and each of its arguments that no run has had.
    pub fn untried_flags(&self) -> Vec<String> {
        let tree = tree();
        let mut all = BTreeSet::new();
        for command in tree.get_subcommands() {
            assert!(!command.has_subcommands(), "the subcommands of {} are not walked", command.get_name());
            all.insert(command.get_name().to_owned());
            all.extend(command.get_arguments().map(|flag| label(command, flag)));
        }
        all.difference(&self.tried.lock().unwrap()).cloned().collect()
    }

    /// A line that clap refuses shows the effect of no flag, so it does not count.
    fn record(&self, words: &[&str]) {
        let tree = tree();
        let Ok(matches) = tree.clone().try_get_matches_from([&["stowage"], words].concat()) else { return };
        let (name, matches) = matches.subcommand().unwrap();
        let command = tree.find_subcommand(name).unwrap();
        let is_given = |flag: &&Arg| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
        let mut tried = self.tried.lock().unwrap();
        tried.insert(name.to_owned());
        tried.extend(command.get_arguments().filter(is_given).map(|flag| label(command, flag)));
    }
}

/// Building it copies the global flags to each command.
fn tree() -> clap::Command {
    let mut tree = Arguments::command().disable_help_flag(true).disable_help_subcommand(true);
    assert!(tree.get_arguments().all(Arg::is_global_set), "flags of the root command alone are not walked");
    tree.build();
    tree
}

fn label(command: &clap::Command, flag: &Arg) -> String {
    let id = flag.get_id().as_str();
    if SAME_EVERYWHERE.contains(&id) { id.to_owned() } else { format!("{} {id}", command.get_name()) }
}
