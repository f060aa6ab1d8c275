//! The CLI, which checks, times and diagnoses FerroEP.

mod args;
mod baseline;
mod bench;
mod capacity;
mod check;
mod doctor;
mod failure;
mod findings;
mod graph;
mod job;
mod launch;
mod links;
mod npy;
mod replicas;
mod report;
mod sweep;
mod task;
mod team;
mod timing;
mod trial;
mod tuning;
mod workload;

use std::process::ExitCode;

use clap::Parser;

use crate::args::Cli;
use crate::launch::Launcher;

fn main() -> ExitCode {
    let cli = Cli::try_parse();
    if cli.as_ref().is_ok_and(|cli| cli.verbose) {
        let log = tracing_subscriber::fmt().with_writer(std::io::stderr);
        log.with_max_level(tracing::Level::DEBUG).init();
    }
    match Launcher::detect() {
        Some(launcher) => launcher.run(cli),
        None => launch::threads(&cli.unwrap_or_else(|error| error.exit())),
    }
}
