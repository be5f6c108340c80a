//! Every flag of the binary, against a real API server. A flag that no case passes fails these tests.

mod alone;
mod cases;
mod day_two;
mod pods;
mod shell;

use self::shell::Shell;
use crate::local_only;
use crate::support::tenant::*;
use crate::support::*;

#[test]
fn every_flag_of_every_command_has_its_effect() {
    local_only!();
    let shell = &Shell::default();
    std::thread::scope(|scope| {
        for case in cases::ALL {
            scope.spawn(move || case(shell));
        }
    });
    let untried = shell.untried_flags();
    assert!(untried.is_empty(), "add a case to cases.rs for each of {untried:?}");
}

fn on_node(number: usize) -> String {
    format!("kubernetes.io/hostname={}", node(number))
}
