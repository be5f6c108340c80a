use std::process::ExitCode;

use stowage::cli;

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    if let Some(exit_code) = in_pods::run() {
        return exit_code;
    }
    block_on(cli::run(cli::Arguments::from_command_line())).flatten().map_or_else(fail, |()| ExitCode::SUCCESS)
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

/// The commands of Stowage's own pods. They have a parser of their own, since kubectl's flags do not apply to them.
#[cfg(target_os = "linux")]
mod in_pods {
    use std::process::ExitCode;

    use clap::{Parser, Subcommand};
    use stowage::worker::launcher;
    use stowage::{manager, worker};

    use super::{block_on, fail};

    #[derive(Parser)]
    #[command(version)]
    enum Command {
        /// Run the controllers
        Manager(Box<manager::Flags>),
        /// Stop the manager, and undo what would outlive it; the chart runs this as a hook, with the manager's flags
        Uninstall(Box<manager::Flags>),
        /// Carry out one order on this node; the manager starts this in a pod
        Worker,
        /// Copy this binary into a folder
        Install(launcher::Install),
        /// Exit at once
        Exit,
        /// Wait to be stopped
        Hold,
    }

    /// Returns `None` unless the first argument names one of them.
    pub fn run() -> Option<ExitCode> {
        std::env::args_os().nth(1).filter(|name| name.to_str().is_some_and(Command::has_subcommand))?;
        let outcome = match Command::parse() {
            Command::Manager(flags) => block_on(manager::run(*flags)).flatten(),
            Command::Uninstall(flags) => block_on(manager::uninstall::run(*flags)).flatten(),
            Command::Worker => return Some(block_on(worker::run()).unwrap_or_else(fail)),
            Command::Install(install) => install.run(),
            Command::Exit => Ok(()),
            Command::Hold => block_on(launcher::stopped()),
        };
        Some(outcome.map_or_else(fail, |()| ExitCode::SUCCESS))
    }
}
