//! Setting up and closing buffers on the fake driver, as a first run on a real node would.

mod domains;
mod green_contexts;
mod hardware;
mod membership;
mod transport;
mod waits;
mod warnings;

use crate::group::Bootstrap;
use crate::memory::{Device, HandleKind, Topology};
use crate::sys::cuda::testing::fake::{Cluster, Machine};
use crate::testing::assert_says;
use crate::{Buffer, Config, ConfigBuilder, Error, Mode, Network, Result};

/// The fake machines have no NICs.
fn small() -> ConfigBuilder {
    Config::builder(1, 8, 1).network(Network::Group)
}

/// Creates a buffer on every rank, and returns what `look` finds in it.
fn set_up<T: Send>(
    cluster: &Cluster,
    config: &ConfigBuilder,
    look: impl Fn(&mut Buffer) -> T + Sync,
) -> Vec<Result<T>> {
    cluster.launch(|group| {
        let mut buffer = Buffer::new(group, &config.clone().build()?)?;
        let found = look(&mut buffer);
        buffer.close(group).map(|()| found)
    })
}

#[track_caller]
fn assert_works(machines: impl IntoIterator<Item = Machine>, config: ConfigBuilder) {
    set_up(&Cluster::of(machines), &config, |_| ()).into_iter().for_each(Result::unwrap);
}

/// Requires an error with `phrases` on every rank.
#[track_caller]
fn assert_refused(
    machines: impl IntoIterator<Item = Machine>,
    config: ConfigBuilder,
    phrases: &[&str],
) {
    for outcome in set_up(&Cluster::of(machines), &config, |_| ()) {
        assert_says(&outcome.unwrap_err(), phrases);
    }
}
