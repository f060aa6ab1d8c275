//! `ferro-ep doctor`.

use ferro_ep::memory::Location;
use ferro_ep::{Buffer, Config};
use serde_json::json;

use crate::args::GroupArgs;
use crate::failure::Result;
use crate::report::to_stdout;
use crate::team::Team;

/// The fewest that can show whether memory can be shared.
pub const DEFAULT_RANKS: usize = 2;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    pub group: GroupArgs,
}

/// Sets up the smallest buffer, and prints each rank's device and the handle kind that worked.
pub fn run(team: &Team, args: &Args) -> Result<()> {
    let config = args.group.configure(Config::builder(1, 8, 1), args.group.backend()?).build()?;
    team.barrier()?;
    let buffer = Buffer::new(team.group, &config)?;
    let (backend, handle) = (buffer.backend().to_string(), buffer.handle_kind().to_string());
    let devices = team.gather(match buffer.location() {
        Location::Cuda(device) => format!("{} ({})", device.name(), device.uuid()),
        _ => "cpu".to_owned(),
    })?;
    buffer.close(team.group)?;
    for (rank, device) in devices.iter().enumerate().filter(|_| team.leads()) {
        if args.group.json {
            to_stdout(
                json!({"rank": rank, "backend": backend, "handle": handle, "device": device}),
            )?;
        } else {
            to_stdout(format_args!(
                "rank {rank}: {backend} backend on {device}, {handle} handles"
            ))?;
        }
    }
    Ok(())
}
