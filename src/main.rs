use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use stowage::api::crd;
use stowage::worker::launcher;
use stowage::{manager, worker};

/// Keeps the right container images on the right Kubernetes nodes.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the controllers
    Manager(Box<manager::Flags>),
    /// Carry out one order on this node; the manager starts this in a pod
    Worker,
    /// Print the CustomResourceDefinitions
    Crds {
        /// Print only this one, such as imagejobs.eraser.sh. The stand-in admissionchecks.kueue.x-k8s.io is printed
        /// only when it is named
        name: Option<String>,
    },
    /// Copy this binary into a folder
    #[command(hide = true)]
    Install(launcher::Install),
    /// Exit at once
    #[command(hide = true)]
    Exit,
    /// Wait to be stopped
    #[command(hide = true)]
    Hold,
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Manager(flags) => block_on(manager::run(*flags)).flatten(),
        Command::Worker => return block_on(worker::run()).unwrap_or_else(fail),
        Command::Crds { name } => print_crds(name.as_deref()),
        Command::Install(install) => install.run(),
        Command::Exit => Ok(()),
        Command::Hold => block_on(launcher::stopped()),
    };
    outcome.map_or_else(fail, |()| ExitCode::SUCCESS)
}

fn fail(message: String) -> ExitCode {
    eprintln!("stowage: {message}");
    ExitCode::FAILURE
}

fn block_on<F: Future>(future: F) -> Result<F::Output, String> {
    // With one thread, no cache changes while a planner reads it.
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(|error| error.to_string())?;
    let output = runtime.block_on(future);
    // A thread may be blocked on a scanner's pipe for good.
    runtime.shutdown_background();
    Ok(output)
}

fn print_crds(name: Option<&str>) -> Result<(), String> {
    let mut all = crd::ours();
    if let Some(name) = name {
        all.push(crd::admission_check());
        all.retain(|crd| crd["metadata"]["name"] == name);
        all.first().ok_or(format!("there is no CRD named {name}"))?;
    }
    let yaml: String = all.iter().map(crd::to_yaml).collect::<Result<_, _>>()?;
    std::io::stdout().write_all(yaml.as_bytes()).map_err(|error| error.to_string())
}
