//! The limits and options of a buffer.

use std::fmt;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::kernel_args;
use crate::memory::{HandleKind, Topology};
use crate::network::Network;

const MAX_HIDDEN: usize = 65_536;
/// The range of a chunk's tokens. With fewer, a batch could have more chunks than a flag can count.
pub(crate) const CHUNK_TOKENS: (usize, usize) = (4, 256);
/// With the ring, this keeps a rank's staging under 512 MiB.
const MAX_SLOTS: usize = 1 << 24;
pub(crate) const MAX_RING_BYTES: usize = 240 << 20;

/// Where the rows live and what moves them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// CUDA kernels on GPU memory.
    Cuda,
    /// CPU threads on shared memory, with bit-identical results.
    Host,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::Host => "host",
        })
    }
}

/// The wire protocol. Results do not depend on it.
///
/// A buffer that is given none takes [`Latency`](Self::Latency) for up to
/// [`Config::AUTO_LATENCY_TOKENS`] tokens. A larger buffer still takes it for each plan whose
/// [`common_max_tokens`](crate::PlanSpec::common_max_tokens) is that low, and fits a quarter of the
/// staging ring. Across NVLink domains it cannot split those calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// For training and prefill: ranks exchange counts, then stream rows to their final positions.
    Throughput,
    /// For decoding: one kernel each way, which can be split into a send and a receive phase.
    /// It serves [`dispatch`](crate::Buffer::dispatch) and [`combine`](crate::Buffer::combine)
    /// with at most 512 experts a rank, and rows of two bytes a channel at the configured limits.
    /// All other calls use the throughput protocol.
    Latency,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Throughput => "throughput",
            Self::Latency => "latency",
        })
    }
}

/// A valid configuration for a [`Buffer`](crate::Buffer).
///
/// Its sizes are upper limits: any call that fits is legal. The ranks must agree on all but
/// `device`, `sms`, `warps`, `lag`, `timeout` and `plain_loads`.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) max_tokens: usize,
    pub(crate) max_hidden: usize,
    pub(crate) max_topk: usize,
    pub(crate) backend: Option<Backend>,
    pub(crate) mode: Option<Mode>,
    pub(crate) device: Option<usize>,
    pub(crate) handle: Option<HandleKind>,
    pub(crate) topology: Topology,
    pub(crate) network: Option<Network>,
    pub(crate) heap_bytes: usize,
    pub(crate) ring_bytes: Option<usize>,
    pub(crate) sms: Option<usize>,
    pub(crate) warps: Option<usize>,
    pub(crate) chunk_tokens: Option<usize>,
    pub(crate) lag: Option<usize>,
    pub(crate) timeout: Duration,
    pub(crate) mask_missing: bool,
    pub(crate) mask_with_any_handle: bool,
    pub(crate) plain_loads: bool,
}

impl Config {
    /// The most ranks of a buffer.
    pub const MAX_RANKS: usize = kernel_args::MAX_RANKS as usize;
    /// The most experts that a token can name.
    pub const MAX_TOPK: usize = kernel_args::MAX_TOPK as usize;
    /// The longest timeout: 30 days.
    pub const MAX_TIMEOUT: Duration = Duration::from_secs(30 * 24 * 3600);
    /// Up to this `max_tokens`, [`Mode::Latency`] is the default. Beyond it, that mode takes much
    /// more memory for a smaller gain.
    pub const AUTO_LATENCY_TOKENS: usize = 256;

    /// Starts a configuration for up to `max_tokens` tokens a rank, each of up to `max_hidden`
    /// channels and `max_topk` experts.
    pub fn builder(max_tokens: usize, max_hidden: usize, max_topk: usize) -> ConfigBuilder {
        ConfigBuilder(Self {
            max_tokens,
            max_hidden,
            max_topk,
            backend: None,
            mode: None,
            device: None,
            handle: None,
            topology: Topology::default(),
            network: None,
            heap_bytes: 0,
            ring_bytes: None,
            sms: None,
            warps: None,
            chunk_tokens: None,
            lag: None,
            timeout: Duration::from_secs(100),
            mask_missing: false,
            mask_with_any_handle: false,
            plain_loads: false,
        })
    }

    /// The fields that must be equal on all ranks, by name.
    pub(crate) fn common_fields(&self) -> Vec<(&'static str, String)> {
        fn or_auto(value: Option<impl ToString>) -> String {
            value.map_or_else(|| "auto".into(), |value| value.to_string())
        }
        vec![
            ("max_tokens", self.max_tokens.to_string()),
            ("max_hidden", self.max_hidden.to_string()),
            ("max_topk", self.max_topk.to_string()),
            ("backend", or_auto(self.backend)),
            ("mode", or_auto(self.mode)),
            ("handle", or_auto(self.handle)),
            ("topology", self.topology.to_string()),
            ("network", or_auto(self.network)),
            ("heap_bytes", self.heap_bytes.to_string()),
            ("ring_bytes", or_auto(self.ring_bytes)),
            ("chunk_tokens", or_auto(self.chunk_tokens)),
            ("mask_missing", self.mask_missing.to_string()),
            ("mask_with_any_handle", self.mask_with_any_handle.to_string()),
        ]
    }
}

/// The options of a [`Config`] before they are checked.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConfigBuilder(Config);

impl ConfigBuilder {
    /// Forces a backend. The default is CUDA where there is a GPU, else the host.
    pub fn backend(mut self, backend: impl Into<Option<Backend>>) -> Self {
        self.0.backend = backend.into();
        self
    }

    /// Forces a protocol. The default is latency for up to [`Config::AUTO_LATENCY_TOKENS`] tokens,
    /// if its staging memory fits: see [`Config::mode`].
    pub fn mode(mut self, mode: impl Into<Option<Mode>>) -> Self {
        self.0.mode = mode.into();
        self
    }

    /// The CUDA ordinal of this rank's GPU. The default is the GPU of the thread's current context,
    /// or else follows the local rank: see [`Location::for_rank`](crate::memory::Location::for_rank).
    pub fn device(mut self, ordinal: impl Into<Option<usize>>) -> Self {
        self.0.device = ordinal.into();
        self
    }

    /// Forces a handle kind. The default is the one that joins the most ranks, and among equals the
    /// first of fd, fabric and legacy.
    pub fn handle(mut self, kind: impl Into<Option<HandleKind>>) -> Self {
        self.0.handle = kind.into();
        self
    }

    /// Regroups the ranks into virtual NVLink domains, to try on one host what several would do.
    pub fn topology(mut self, topology: Topology) -> Self {
        self.0.topology = topology;
        self
    }

    /// Forces what carries rows between NVLink domains. The default is the fastest that all ranks
    /// can use, with a [warning](crate::Buffer::warnings) if that is TCP or the group. It has no
    /// effect in one domain.
    pub fn network(mut self, network: impl Into<Option<Network>>) -> Self {
        self.0.network = network.into();
        self
    }

    /// The capacity for [`Memory::Shared`](crate::Memory::Shared) tensors, each rounded up to 512
    /// bytes. The default is none.
    pub fn heap_bytes(mut self, bytes: usize) -> Self {
        self.0.heap_bytes = bytes;
        self
    }

    /// The size of the staging ring, at most 240 MiB. The default is enough for full speed, and
    /// any value is raised to what one chunk of tokens needs. It also bounds a chunk that travels
    /// between NVLink domains.
    pub fn ring_bytes(mut self, bytes: impl Into<Option<usize>>) -> Self {
        self.0.ring_bytes = bytes.into();
        self
    }

    /// The most SMs that this rank's kernels hold. The default is 16, or this rank's share of
    /// the GPU if that is less.
    pub fn sms(mut self, sms: impl Into<Option<usize>>) -> Self {
        self.0.sms = sms.into();
        self
    }

    /// The warps that each SM runs in the throughput protocol, from 1 to 16. Each keeps up to
    /// 14 KiB of loads in flight. A GPU whose shared memory holds fewer runs as many as fit.
    ///
    /// This, [`chunk_tokens`](Self::chunk_tokens) and [`lag`](Self::lag) tune calls within a single
    /// NVLink domain, and never change a result. By default each follows the shapes and the GPU.
    pub fn warps(mut self, warps: impl Into<Option<usize>>) -> Self {
        self.0.warps = warps.into();
        self
    }

    /// The tokens that a rank sends between two signals in the throughput protocol: a power of two
    /// from 4 to 256. Larger chunks need fewer fences, and smaller ones less cache.
    pub fn chunk_tokens(mut self, tokens: impl Into<Option<usize>>) -> Self {
        self.0.chunk_tokens = tokens.into();
        self
    }

    /// How many further chunks a rank starts to send before it takes up one that it receives, from
    /// 0 to 127. Too few leave warps waiting, and too many let rows fall out of the cache. A call
    /// lowers it to less than the chunks that the [ring](Self::ring_bytes) holds.
    pub fn lag(mut self, chunks: impl Into<Option<usize>>) -> Self {
        self.0.lag = chunks.into();
        self
    }

    /// The deadline of every wait for another rank in a call. Methods that take a group, such as
    /// set-up and `close`, wait for that group's deadline. The default is 100 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = timeout;
        self
    }

    /// In the low-latency protocol, [masks](crate::Buffer::mask) a rank that has not begun a call by
    /// the deadline, and completes the call without it and without an error. The default is a
    /// [timeout](Error::Timeout).
    ///
    /// Set-up refuses it without that protocol, between processes that share memory by any handle
    /// but an fd, and in a single NVLink domain if a link has no atomic operations, as with PCIe.
    pub fn mask_missing(mut self, mask: bool) -> Self {
        self.0.mask_missing = mask;
        self
    }

    /// Allows [`mask_missing`](Self::mask_missing) on fabric and legacy handles. CUDA does not
    /// promise that such a mapping outlives its exporter, so a rank's death may fault the survivors.
    pub fn mask_with_any_handle(mut self, allow: bool) -> Self {
        self.0.mask_with_any_handle = allow;
        self
    }

    /// Uses the kernels for GPUs without TMA on any GPU, to test them.
    pub fn plain_loads(mut self, force: bool) -> Self {
        self.0.plain_loads = force;
        self
    }

    /// Checks the options.
    pub fn build(self) -> Result<Config> {
        let config = self.0;
        within("top-k", config.max_topk, 1, Config::MAX_TOPK)?;
        within("hidden", config.max_hidden, 8, MAX_HIDDEN)?;
        if !config.max_hidden.is_multiple_of(8) {
            return Err(Error::invalid(
                format!("hidden is {}, which is not a multiple of 8", config.max_hidden),
                format!("pad the rows to {}", config.max_hidden.next_multiple_of(8)),
            ));
        }
        within("tokens a rank", config.max_tokens, 0, MAX_SLOTS / config.max_topk)?;
        within("ring_bytes", config.ring_bytes.unwrap_or(0), 0, MAX_RING_BYTES)?;
        if config.sms == Some(0) {
            return Err(Error::invalid("the SM budget is 0", "allow at least 1 SM"));
        }
        within("warps", config.warps.unwrap_or(1), 1, kernel_args::MAX_WARPS as usize)?;
        within("lag", config.lag.unwrap_or(0), 0, kernel_args::MAX_RING_CHUNKS as usize - 1)?;
        if let Some(tokens) = config.chunk_tokens {
            within("chunk_tokens", tokens, CHUNK_TOKENS.0, CHUNK_TOKENS.1)?;
            if !tokens.is_power_of_two() {
                return Err(Error::invalid(
                    format!("chunk_tokens is {tokens}, which is not a power of two"),
                    format!("use {} or {}", 1 << tokens.ilog2(), tokens.next_power_of_two()),
                ));
            }
        }
        if config.timeout.is_zero() || config.timeout > Config::MAX_TIMEOUT {
            return Err(Error::invalid(
                format!("the timeout is {:?}", config.timeout),
                "use one above zero and of at most 30 days",
            ));
        }
        Ok(config)
    }
}

/// Refuses a `value` outside `least..=most`, naming both.
pub(crate) fn within(name: &str, value: usize, least: usize, most: usize) -> Result<()> {
    if (least..=most).contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(format!("{name} is {value}"), format!("use a value from {least} to {most}")))
}
