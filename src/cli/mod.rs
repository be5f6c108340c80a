//! The command line for people and pipelines. It follows kubectl's habits, and also runs as `kubectl stowage`.

mod answer;
mod clean;
mod connection;
mod doctor;
mod inventory;
mod names;
mod output;
mod plugin;
mod progress;
mod pull;
mod savings;
mod selection;
mod session;
mod switches;
mod wait;
mod why;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use self::connection::Connection;
use self::output::{Format, print, print_json};
use self::session::Session;
use crate::api::crd;

/// Keeps the right container images on the right Kubernetes nodes.
#[derive(Debug, Parser)]
#[command(version, after_help = "Stowage's own pods run `stowage manager` and `stowage worker`.")]
#[command(args_override_self = true, mut_subcommands = switches::with_values)]
pub struct Arguments {
    #[command(flatten)]
    connection: Connection,
    /// Print the result as JSON
    #[arg(short, long, global = true, value_enum, default_value = "text", hide_default_value = true)]
    output: Format,
    #[command(subcommand)]
    command: Command,
}

impl Arguments {
    /// Exits with the cause if the process's arguments are wrong.
    pub fn from_command_line() -> Self {
        let words: Vec<_> = std::env::args_os().collect();
        if let Err(cause) = switches::check_spacing(&Self::command(), &words) {
            clap::Error::raw(ErrorKind::NoEquals, format!("{cause}\n")).exit();
        }
        Self::parse_from(words)
    }
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Pull images to the nodes that a namespace's pods could use, with that namespace's credentials
    Pull(pull::Pull),
    /// Wait for an ImagePull, an ImageJob or a NodeImagePolicy, and fail as soon as it does
    Wait(wait::Wait),
    /// Say what a pod or a node waits for, and what to do about it
    Why(why::Why),
    /// Show how much has come from other nodes, and how much from registries
    Savings(savings::Savings),
    /// Show the nodes that hold an image
    Where(inventory::Where),
    /// Show which images take the nodes' space
    Images(inventory::Images),
    /// Remove unused images from nodes, after showing which
    Clean(clean::Clean),
    /// Try each node and the installation, and say how to fix what is wrong
    Doctor(doctor::Doctor),
    /// Print the script that completes these commands in a shell
    Completion { shell: clap_complete::Shell },
    /// Print the CustomResourceDefinitions
    Crds {
        /// Print only this one, such as imagejobs.eraser.sh. The stand-in admissionchecks.kueue.x-k8s.io is printed
        /// only when it is named
        name: Option<String>,
    },
}

/// Fails with one sentence, for standard error.
pub async fn run(Arguments { connection, output, command }: Arguments) -> Result<(), String> {
    let session = Session::open(&connection, output);
    match command {
        Command::Pull(pull) => pull.run(&session.await?).await,
        Command::Wait(wait) => wait.run(&session.await?).await,
        Command::Why(why) => why.run(&session.await?).await,
        Command::Savings(savings) => savings.run(&session.await?).await,
        Command::Where(search) => search.run(&session.await?).await,
        Command::Images(images) => images.run(&session.await?).await,
        Command::Clean(clean) => clean.run(&session.await?).await,
        Command::Doctor(doctor) => doctor.run(&session.await?).await,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "stowage", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Command::Crds { name } => print_crds(name.as_deref(), output),
    }
}

fn print_crds(name: Option<&str>, format: Format) -> Result<(), String> {
    let mut all = crd::ours();
    if let Some(name) = name {
        all.push(crd::admission_check());
        all.retain(|crd| crd["metadata"]["name"] == name);
        all.first().ok_or(format!("there is no CRD named {name}"))?;
    }
    match (format, all.as_slice()) {
        (Format::Text, _) => print(&all.iter().map(crd::to_yaml).collect::<Result<String, _>>()?),
        (Format::Json, [only]) => print_json(only),
        (Format::Json, _) => print_json(&serde_json::json!({"apiVersion": "v1", "kind": "List", "items": all})),
    }
}
