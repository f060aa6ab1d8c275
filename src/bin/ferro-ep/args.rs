//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use ferro_ep::memory::{Device, HandleKind, Topology};
use ferro_ep::{Backend, Config, ConfigBuilder, Memory, Mode, Network, PlanSpec};

use crate::failure::{Failure, Result};
use crate::replicas::Replicas;

/// The most top-k slots of all ranks together. The oracle keeps about 100 bytes for each, in every
/// process.
pub const MAX_SLOTS: usize = 1 << 25;
pub const DEFAULT_TIMEOUT_MS: u64 = 30_000;

/// Dispatches Mixture-of-Experts tokens between ranks and sums them back.
///
/// Under mpirun each process is a rank. Without it, the ranks are threads.
/// It exits with 0 for success, 1 for failure and 2 for wrong usage.
#[derive(Debug, Parser)]
#[command(name = "ferro-ep", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Log the library's decisions to stderr
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Compare every row of dispatch and combine with an independent oracle
    Check(JobArgs),
    /// Check each configuration, then time it
    Bench {
        #[command(flatten)]
        job: JobArgs,

        /// Calls in each of the five timed rounds [default: enough for 25 ms]
        #[arg(long, value_name = "N", value_parser = from_one_to(1_000_000))]
        repeats: Option<usize>,
    },
    /// Show what the ranks see, how they can share memory, and the speed of their links
    Doctor(GroupArgs),
}

impl Cli {
    pub fn group(&self) -> &GroupArgs {
        match &self.command {
            Command::Check(job) | Command::Bench { job, .. } => &job.group,
            Command::Doctor(args) => args,
        }
    }
}

/// What every command needs to know about its ranks.
#[derive(Debug, Args)]
pub struct GroupArgs {
    /// Ranks to start as threads, without mpirun [default: 8 on a GPU; 2 on the host and for doctor]
    #[arg(long, value_name = "N", value_parser = from_one_to(Config::MAX_RANKS))]
    pub ranks: Option<usize>,

    /// Where the rows live
    #[arg(long, value_enum, default_value_t = BackendChoice::Auto)]
    pub backend: BackendChoice,

    /// How ranks share memory
    #[arg(long, value_enum, default_value_t = HandleChoice::Auto)]
    pub handle: HandleChoice,

    /// How ranks are grouped into NVLink domains
    #[arg(long, default_value_t)]
    pub topology: Topology,

    /// What carries rows between NVLink domains
    #[arg(long, value_enum, default_value_t = NetworkChoice::Auto)]
    pub network: NetworkChoice,

    /// Let MPI carry GPU memory if the network is `group`. It must have CUDA support turned on
    #[arg(long)]
    pub cuda_aware_mpi: bool,

    /// The deadline of each wait for another rank
    #[arg(long, value_name = "MS", default_value_t = DEFAULT_TIMEOUT_MS)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86_400_000))]
    pub timeout_ms: u64,

    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

impl GroupArgs {
    pub fn backend(&self) -> Result<Backend> {
        if self.backend == BackendChoice::Host {
            return Ok(Backend::Host);
        }
        match (Device::count()?, self.backend) {
            (0, BackendChoice::Auto) => Ok(Backend::Host),
            (0, _) => Err(Failure::new(
                "--backend cuda needs a GPU, and none is visible; \
                 check the NVIDIA driver and CUDA_VISIBLE_DEVICES, or use --backend host",
            )),
            _ if cfg!(no_kernels) => Err(Failure::new(
                "a GPU is visible, but this build was made without nvcc and has no kernels for it; \
                 install CUDA 12.8 or later, set CUDA_HOME and build again, or use --backend host",
            )),
            _ => Ok(Backend::Cuda),
        }
    }

    pub fn handle(&self) -> Option<HandleKind> {
        match self.handle {
            HandleChoice::Auto => None,
            HandleChoice::Fabric => Some(HandleKind::Fabric),
            HandleChoice::Fd => Some(HandleKind::Fd),
            HandleChoice::Legacy => Some(HandleKind::Legacy),
        }
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms)
    }

    pub fn configure(&self, config: ConfigBuilder, backend: Backend) -> ConfigBuilder {
        config
            .backend(backend)
            .handle(self.handle())
            .topology(self.topology)
            .network(self.network)
            .timeout(self.timeout())
    }
}

/// What `check` and `bench` run. Every combination of the lists is one configuration.
#[derive(Debug, Args)]
pub struct JobArgs {
    #[command(flatten)]
    pub group: GroupArgs,

    /// Tokens a rank [default: 4096 on a GPU, 1024 on the host, or all of --routing]
    #[arg(long, value_name = "N,..", value_delimiter = ',')]
    pub tokens: Vec<usize>,

    /// Channels of a token, a multiple of 8
    #[arg(long, value_name = "N", default_value_t = 7168)]
    pub hidden: usize,

    /// Experts of all ranks together [default: 256, or as many as --routing names]
    #[arg(long, value_name = "N", value_parser = from_one_to(PlanSpec::MAX_EXPERTS))]
    pub experts: Option<usize>,

    /// Experts of a token [default: 8, or that of --routing]
    #[arg(long, value_name = "N")]
    pub topk: Option<usize>,

    /// Replay expert ids: integers of shape [ranks, tokens, topk] or [tokens, topk]
    #[arg(long, value_name = "FILE.npy")]
    pub routing: Option<PathBuf>,

    /// Read --routing as [tokens, layers, topk], as servers dump it, and replay this layer
    #[arg(long, value_name = "N", requires = "routing")]
    pub layer: Option<usize>,

    /// Level the load before each dispatch, with so many spare experts a rank, or exactly
    #[arg(long, value_name = "N|exact", default_value = "0")]
    pub replicas: Replicas,

    /// Operations
    #[arg(long, value_name = "OP,..", value_delimiter = ',', default_value = "dispatch,combine")]
    pub op: Vec<Op>,

    /// Orders of the received rows [default: both for check; for bench, expert with --mode latency or --op round-trip, else compact]
    #[arg(long, value_name = "LAYOUT,..", value_delimiter = ',')]
    pub layout: Vec<RowOrder>,

    /// Payloads. The quantized ones are only dispatched, and come back as BF16
    #[arg(long, value_name = "DTYPE,..", value_delimiter = ',', default_value = "bf16")]
    pub dtype: Vec<Payload>,

    /// Where the experts' rows and scales lie [default: shared for bench, both for check]
    #[arg(long, value_name = "MEMORY,..", value_delimiter = ',')]
    pub memory: Vec<RowMemory>,

    /// SM budgets of a rank, on a GPU [default: 16, or the rank's share of its GPU if less]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = from_one_to(1024))]
    pub sms: Vec<usize>,

    /// Warps of each SM in the throughput protocol [default: the library's choice]
    #[arg(long, value_name = "N,..", value_delimiter = ',')]
    pub warps: Vec<usize>,

    /// Tokens between two signals in the throughput protocol [default: the library's choice]
    #[arg(long, value_name = "N,..", value_delimiter = ',')]
    pub chunk_tokens: Vec<usize>,

    /// Chunks by which its consumers trail its producers [default: the library's choice]
    #[arg(long, value_name = "N,..", value_delimiter = ',')]
    pub lag: Vec<usize>,

    /// The protocol; auto goes by the largest token count
    #[arg(long, value_enum, default_value_t = ModeChoice::Auto)]
    pub mode: ModeChoice,

    /// Use the kernels for GPUs without TMA
    #[arg(long)]
    pub plain_loads: bool,

    /// Seed of the tokens, the weights and the uniform routing
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum BackendChoice {
    Auto,
    Cuda,
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum HandleChoice {
    Auto,
    Fabric,
    Fd,
    Legacy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum NetworkChoice {
    Auto,
    Libfabric,
    Verbs,
    Group,
}

impl From<NetworkChoice> for Option<Network> {
    fn from(choice: NetworkChoice) -> Self {
        match choice {
            NetworkChoice::Auto => None,
            NetworkChoice::Libfabric => Some(Network::Libfabric),
            NetworkChoice::Verbs => Some(Network::Verbs),
            NetworkChoice::Group => Some(Network::Group),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ModeChoice {
    Auto,
    Throughput,
    Latency,
}

impl From<ModeChoice> for Option<Mode> {
    fn from(choice: ModeChoice) -> Self {
        match choice {
            ModeChoice::Auto => None,
            ModeChoice::Throughput => Some(Mode::Throughput),
            ModeChoice::Latency => Some(Mode::Latency),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Op {
    Dispatch,
    Combine,
    /// Dispatch, then combine; on a GPU, timed in a CUDA graph
    RoundTrip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum RowOrder {
    Compact,
    Expert,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Payload {
    Bf16,
    Fp16,
    Fp32,
    Fp8,
    Fp8Fused,
    Mxfp8Fused,
    Nvfp4Fused,
}

impl Payload {
    pub fn is_quantized(self) -> bool {
        self == Self::Fp8 || self.fused().is_some()
    }

    /// What dispatch quantizes to.
    pub fn fused(self) -> Option<ferro_ep::ScaleFormat> {
        match self {
            Self::Fp8Fused => Some(ferro_ep::ScaleFormat::F32),
            Self::Mxfp8Fused => Some(ferro_ep::ScaleFormat::Mxfp8),
            Self::Nvfp4Fused => Some(ferro_ep::ScaleFormat::Nvfp4),
            Self::Bf16 | Self::Fp16 | Self::Fp32 | Self::Fp8 => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum RowMemory {
    Shared,
    Ordinary,
}

impl From<RowMemory> for Memory {
    fn from(memory: RowMemory) -> Self {
        match memory {
            RowMemory::Shared => Self::Shared,
            RowMemory::Ordinary => Self::Ordinary,
        }
    }
}

/// A value as the command line spells it.
pub fn spelling(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn from_one_to(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}
