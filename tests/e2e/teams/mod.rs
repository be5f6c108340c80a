//! What a team does for itself, as a user who has a role in one namespace, and the command line.

mod access;
mod admission;
mod alone;
mod commands;
mod label;
mod pulling;
mod recipes;
mod status;
mod turns;

use crate::support::tenant::*;
use crate::support::*;
