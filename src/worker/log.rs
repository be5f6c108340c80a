//! What a worker writes to its log, and adds to its record as it does so.

use std::io::Write;

use jiff::Timestamp;

use crate::protocol::{Fault, ImageFault, Item, Record, clip, size};

pub const TERMINATION_LOG: &str = "/dev/termination-log";

/// One line of the log, for people. The prefix keeps any text from passing for a record.
pub fn say(line: &str) {
    print_line(&format!("{:.3} {}", Timestamp::now(), clip(line, 2000)));
}

pub fn print_line(line: &str) {
    // The test runner hides only what `println!` writes, which would panic on a closed pipe.
    if cfg!(test) {
        println!("{line}");
    } else {
        let _ = writeln!(std::io::stdout(), "{line}");
    }
}

pub fn report(record: &mut Record, item: Item) {
    say(&format!("{:?} {} {} {}", item.outcome, item.image, size(item.bytes), item.why));
    record.items.push(item);
}

pub fn warn(record: &mut Record, image: &str, fault: Fault) {
    say(&format!("Warning {image} {fault}"));
    record.summary.warnings.push(ImageFault { index: None, image: image.to_owned(), fault });
}
