//! Flags that are on or off. As in kubectl, each may stand alone or take a value, as in `--wait=false`.

use std::ffi::OsString;

use clap::builder::ValueParser;
use clap::{Arg, ArgAction, Command};

const VALUE_NAME: &str = "BOOL";
/// The values of kubectl's `--dry-run`, besides true and false.
const DRY_RUN_MODES: [(&str, bool); 3] = [("client", true), ("server", true), ("none", false)];

/// Lets every switch of a command take a value.
pub fn with_values(command: Command) -> Command {
    command.mut_args(|flag| {
        if !matches!(flag.get_action(), ArgAction::SetTrue) {
            return flag;
        }
        let parser = if flag.get_id() == "dry_run" { ValueParser::new(dry_run) } else { ValueParser::new(boolean) };
        let flag = if flag.get_default_values().is_empty() {
            flag.default_value("false").hide_default_value(true)
        } else {
            flag
        };
        flag.action(ArgAction::Set)
            .value_parser(parser)
            .value_name(VALUE_NAME)
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
    })
}

/// Refuses `--yes false`, which would turn the switch on and take `false` for an image.
pub fn check_spacing(root: &Command, arguments: &[OsString]) -> Result<(), String> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).take_while(|word| word != "--").collect();
    let flags = root.get_subcommands().flat_map(Command::get_arguments);
    let switches: Vec<_> = flags.filter(|flag| flag.is_require_equals_set()).collect();
    for (word, next) in words.iter().zip(words.iter().skip(1)) {
        let Some(switch) = switches.iter().find(|switch| is_named(switch, word)) else { continue };
        let value = if switch.get_id() == "dry_run" { dry_run(next) } else { boolean(next) };
        if value.is_ok() {
            return Err(format!("write {word}={next}, since {next} after a space would be taken for an image"));
        }
    }
    Ok(())
}

fn is_named(flag: &Arg, word: &str) -> bool {
    flag.get_long().is_some_and(|long| word == format!("--{long}"))
        || flag.get_short().is_some_and(|short| word == format!("-{short}"))
}

fn boolean(text: &str) -> Result<bool, &'static str> {
    match text.to_lowercase().as_str() {
        "true" | "t" | "1" | "yes" => Ok(true),
        "false" | "f" | "0" | "no" => Ok(false),
        _ => Err("write true or false"),
    }
}

fn dry_run(text: &str) -> Result<bool, &'static str> {
    DRY_RUN_MODES.iter().find(|(mode, _)| *mode == text).map_or_else(|| boolean(text), |(_, is_on)| Ok(*is_on))
}
