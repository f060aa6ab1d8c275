//! Creating a buffer, asking about it, and closing it.

use std::ffi::{c_char, c_void};
use std::io::Write;

use ferro_ep::group::Bootstrap;
use ferro_ep::memory::Location;
use ferro_ep::{Backend, Buffer, Config, Mode, OnFailure};

use crate::group::{Group, ferro_ep_group, timeout};
use crate::handles::{self, ferro_ep_buffer, with_buffer};
use crate::pointers::{Growing, fill, if_set, parse, read, required, write};
use crate::status::{Result, ferro_ep_status, guarded, unknown};

/// Where the rows lie. By default on a GPU if there is one, else on the host.
pub type ferro_ep_backend = u32;
/// In host memory, with calls that return when they are done.
pub const FERRO_EP_BACKEND_HOST: ferro_ep_backend = 1;
/// On a GPU, with calls that only enqueue kernels, and that CUDA graphs can capture.
pub const FERRO_EP_BACKEND_CUDA: ferro_ep_backend = 2;

/// The protocol, on which no result depends. By default latency, for up to 256 tokens.
pub type ferro_ep_mode = u32;
/// For large batches.
pub const FERRO_EP_MODE_THROUGHPUT: ferro_ep_mode = 1;
/// For decoding.
pub const FERRO_EP_MODE_LATENCY: ferro_ep_mode = 2;

/// What happens to a failure of the ranks' work beside being returned. By default it is written to
/// stderr, even if nobody calls again.
pub type ferro_ep_on_failure = u32;
/// Nothing.
pub const FERRO_EP_ON_FAILURE_QUIET: ferro_ep_on_failure = 1;
/// It also ends the process if it stays uncollected while graph replays go on.
pub const FERRO_EP_ON_FAILURE_EXIT: ferro_ep_on_failure = 2;

/// The Rust crate's `Config`, whose docs describe each option in full.
#[repr(C)]
pub struct ferro_ep_config {
    /// `sizeof` this structure.
    pub size: usize,
    /// The most tokens that a rank dispatches at once.
    pub max_tokens: usize,
    /// The most channels of a token.
    pub max_hidden: usize,
    /// The most experts that a token names.
    pub max_topk: usize,
    /// The capacity for shared allocations.
    pub heap_bytes: usize,
    /// Forces a backend.
    pub backend: ferro_ep_backend,
    /// Forces a protocol.
    pub mode: ferro_ep_mode,
    /// See its type.
    pub on_failure: ferro_ep_on_failure,
    /// In latency mode, masks a rank that misses the deadline, and carries on.
    pub mask_missing: bool,
    /// Allows that on fabric and legacy handles, where a rank's death may fault the others.
    pub mask_with_any_handle: bool,
    /// Whether `device` is set. By default it is the GPU of the current context, or else follows
    /// the local rank.
    pub has_device: bool,
    /// Whether `lag` is set.
    pub has_lag: bool,
    /// A CUDA ordinal.
    pub device: usize,
    /// The most SMs that the kernels hold. By default 16.
    pub sms: usize,
    /// The warps of an SM in the throughput protocol.
    pub warps: usize,
    /// The tokens between two of its signals.
    pub chunk_tokens: usize,
    /// The chunks by which sending runs ahead of receiving.
    pub lag: usize,
    /// The size of its staging ring.
    pub ring_bytes: usize,
    /// Forces how memory is shared: "fabric", "fd" or "legacy".
    pub handle: *const c_char,
    /// Forces what carries rows between NVLink domains: "libfabric" or "verbs".
    pub network: *const c_char,
    /// Makes virtual NVLink domains: "nolocal" or "vnode:N".
    pub topology: *const c_char,
    /// The deadline of every wait for another rank in a call. By default 100.
    pub timeout_seconds: f64,
}

// SAFETY: see its fields.
unsafe impl Growing for ferro_ep_config {}

unsafe fn configure(given: *const ferro_ep_config) -> Result<(Config, OnFailure)> {
    // SAFETY: by the header's contract.
    let it = unsafe { read("the config", given) }?;
    // SAFETY: likewise.
    let (handle, network, topology) =
        unsafe { (parse(it.handle)?, parse(it.network)?, parse(it.topology)?) };
    let backend = match it.backend {
        0 => None,
        FERRO_EP_BACKEND_HOST => Some(Backend::Host),
        FERRO_EP_BACKEND_CUDA => Some(Backend::Cuda),
        other => return Err(unknown("the backend", other)),
    };
    let mode = match it.mode {
        0 => None,
        FERRO_EP_MODE_THROUGHPUT => Some(Mode::Throughput),
        FERRO_EP_MODE_LATENCY => Some(Mode::Latency),
        other => return Err(unknown("the mode", other)),
    };
    let on_failure = match it.on_failure {
        0 => OnFailure::Log,
        FERRO_EP_ON_FAILURE_QUIET => OnFailure::Quiet,
        FERRO_EP_ON_FAILURE_EXIT => OnFailure::Exit,
        other => return Err(unknown("on_failure", other)),
    };
    let config = Config::builder(it.max_tokens, it.max_hidden, it.max_topk)
        .heap_bytes(it.heap_bytes)
        .backend(backend)
        .mode(mode)
        .mask_missing(it.mask_missing)
        .mask_with_any_handle(it.mask_with_any_handle)
        .device(it.has_device.then_some(it.device))
        .sms(if_set(it.sms))
        .warps(if_set(it.warps))
        .chunk_tokens(if_set(it.chunk_tokens))
        .lag(it.has_lag.then_some(it.lag))
        .ring_bytes(if_set(it.ring_bytes))
        .handle(handle)
        .network(network)
        .topology(topology.unwrap_or_default())
        .timeout(timeout(it.timeout_seconds)?);
    Ok((config.build()?, on_failure))
}

/// Makes a buffer with `make`. The other ranks are told of arguments that are refused.
pub(crate) unsafe fn set_up(
    group: *const ferro_ep_group,
    config: *const ferro_ep_config,
    handle: *mut *mut ferro_ep_buffer,
    make: impl FnOnce(&Group, &Config) -> ferro_ep::Result<Buffer>,
) -> ferro_ep_status {
    guarded(|| {
        // SAFETY: by the header's contract.
        let (group, configured) = unsafe { (Group::new(group)?, configure(config)) };
        let checked = configured.and_then(|it| Ok((it, required("the buffer's output", handle)?)));
        let ((config, on_failure), handle) = checked.inspect_err(|refusal| {
            // Whatever has become of the others, this rank's own error says the most.
            let _ = Buffer::refuse(&group, &refusal.message.to_string_lossy());
        })?;
        let mut buffer = make(&group, &config)?;
        buffer.set_on_failure(on_failure);
        for warning in buffer.warnings().iter().filter(|_| group.rank() == 0) {
            let _ = writeln!(std::io::stderr(), "ferro_ep: warning: {warning}");
        }
        // SAFETY: by the header's contract.
        unsafe { handle.write(handles::open(buffer)) };
        Ok(())
    })
}

/// Creates a buffer, and loads every kernel. The first rank writes to stderr each way in which
/// set-up has fallen back to a slower path.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_create(
    group: *const ferro_ep_group,
    config: *const ferro_ep_config,
    buffer: *mut *mut ferro_ep_buffer,
) -> ferro_ep_status {
    // SAFETY: by the header's contract.
    unsafe { set_up(group, config, buffer, |group, config| Buffer::new(group, config)) }
}

/// Frees a buffer with its plans and allocations, even if that reports an error.
///
/// The group may lack ranks that are lost. With a null group the call is local, and may leave memory
/// that peers have mapped in use until they exit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_close(
    buffer: *mut ferro_ep_buffer,
    group: *const ferro_ep_group,
) -> ferro_ep_status {
    guarded(|| {
        // SAFETY: by the header's contract.
        let group = (!group.is_null()).then(|| unsafe { Group::new(group) }).transpose()?;
        let buffer = handles::take(buffer)?;
        Ok(group.map_or(Ok(()), |group| buffer.close(&group))?)
    })
}

/// What `ferro_ep_get_info` fills in.
#[repr(C)]
pub struct ferro_ep_info {
    /// `sizeof` this structure.
    pub size: usize,
    /// This rank.
    pub rank: usize,
    /// How many there are, absent ones included.
    pub ranks: usize,
    /// The backend in use.
    pub backend: ferro_ep_backend,
    /// The protocol that the last call took.
    pub mode: ferro_ep_mode,
    /// Whether the buffer has given back its memory.
    pub is_suspended: bool,
    /// The CUDA ordinal, on a GPU.
    pub device: usize,
    /// The SM budget, on a GPU.
    pub sms: usize,
    /// This rank's NVLink domain, from 0.
    pub domain: usize,
    /// The ranks of that domain.
    pub domain_ranks: usize,
    /// What the buffer keeps for flags and staging.
    pub staging_bytes: usize,
}

// SAFETY: see its fields.
unsafe impl Growing for ferro_ep_info {}

/// Describes a buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_get_info(
    buffer: *mut ferro_ep_buffer,
    info: *mut ferro_ep_info,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        let buffer = &open.buffer;
        let domain = buffer.domains()[buffer.rank()];
        let device = match buffer.location() {
            Location::Cuda(device) => Some(device),
            _ => None,
        };
        let is_latency = buffer.mode() == Mode::Latency;
        let found = ferro_ep_info {
            size: 0,
            rank: buffer.rank(),
            ranks: buffer.ranks(),
            backend: device.map_or(FERRO_EP_BACKEND_HOST, |_| FERRO_EP_BACKEND_CUDA),
            mode: if is_latency { FERRO_EP_MODE_LATENCY } else { FERRO_EP_MODE_THROUGHPUT },
            is_suspended: buffer.is_suspended(),
            device: device.map_or(0, |device| device.ordinal()),
            sms: buffer.sms().unwrap_or(0),
            domain,
            domain_ranks: buffer.domains().iter().filter(|&&it| it == domain).count(),
            staging_bytes: buffer.staging_bytes(),
        };
        // SAFETY: by the header's contract.
        unsafe { write("the info", info, found) }
    })
}

/// Enqueues later calls on a `cudaStream_t`, after all earlier calls. Until then the buffer has a
/// stream of its own. Set it before a graph capture begins.
///
/// The stream belongs to the GPU's primary context, and lives until another is set or the buffer is
/// closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_set_stream(
    buffer: *mut ferro_ep_buffer,
    stream: *mut c_void,
) -> ferro_ep_status {
    // SAFETY: as documented above.
    with_buffer(buffer, |open| Ok(unsafe { open.buffer.set_raw_stream(stream) }?))
}

/// Changes the SM budget of later calls, to at least 1 and at most what is free.
#[unsafe(no_mangle)]
pub extern "C" fn ferro_ep_set_sms(buffer: *mut ferro_ep_buffer, sms: usize) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        open.buffer.set_sms(sms);
        Ok(())
    })
}

/// Waits for this rank's calls, and returns the first failure among them.
#[unsafe(no_mangle)]
pub extern "C" fn ferro_ep_synchronize(buffer: *mut ferro_ep_buffer) -> ferro_ep_status {
    with_buffer(buffer, |open| Ok(open.buffer.synchronize()?))
}

/// Returns the first failure among the calls and replays that have run so far, and waits for none.
#[unsafe(no_mangle)]
pub extern "C" fn ferro_ep_poll(buffer: *mut ferro_ep_buffer) -> ferro_ep_status {
    with_buffer(buffer, |open| Ok(open.buffer.poll()?))
}

/// One rank's sums over a buffer's life, replays of graphs included. The caller points the two
/// arrays to memory of its own, or leaves them null.
#[repr(C)]
pub struct ferro_ep_counters {
    /// `sizeof` this structure.
    pub size: usize,
    /// The slots that were routed to each of this rank's experts.
    pub rows_by_expert: *mut u64,
    /// The length of that array.
    pub experts: usize,
    /// How long each rank has held up this rank's calls.
    pub seconds_waited_by_peer: *mut f64,
    /// The length of that array.
    pub ranks: usize,
    /// Rows and scales that were read from or written to other ranks of this NVLink domain.
    pub remote_bytes: u64,
    /// Rows and scales that were sent to other domains.
    pub network_bytes: u64,
}

// SAFETY: see its fields.
unsafe impl Growing for ferro_ep_counters {}

/// Waits for this rank's calls, and reads its counters. It works after a timeout too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_get_counters(
    buffer: *mut ferro_ep_buffer,
    counters: *mut ferro_ep_counters,
) -> ferro_ep_status {
    // SAFETY: by the header's contract.
    with_buffer(buffer, |open| unsafe {
        let (given, found) = (read("the counters", counters)?, open.buffer.counters()?);
        let (remote_bytes, network_bytes) = (found.remote_bytes, found.network_bytes);
        let seconds = found.waited_by_peer.iter().map(|it| it.as_secs_f64());
        fill(given.seconds_waited_by_peer, given.ranks, seconds);
        let zeros = std::iter::repeat_n(0, ferro_ep::PlanSpec::MAX_EXPERTS);
        fill(given.rows_by_expert, given.experts, found.rows_by_expert.into_iter().chain(zeros));
        write("the counters", counters, ferro_ep_counters { remote_bytes, network_bytes, ..given })
    })
}
