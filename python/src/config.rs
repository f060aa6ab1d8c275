//! The package's settings as the engine's configuration.

use std::time::Duration;

use ferro_ep::{Backend, ConfigBuilder, Mode, OnFailure, PlanSpec};
use pyo3::prelude::*;

use crate::errors::{invalid, raise};
use crate::torch::gpu_of;

/// The attributes of `ferro_ep._engine.Settings`.
#[derive(FromPyObject)]
struct Settings {
    max_tokens: usize,
    hidden: usize,
    topk: usize,
    mode: Option<String>,
    heap_bytes: usize,
    timeout: f64,
    sms: Option<usize>,
    warps: Option<usize>,
    chunk_tokens: Option<usize>,
    lag: Option<usize>,
    handle: Option<String>,
    mask_missing: bool,
    mask_with_any_handle: bool,
    heap_in_latency_mode: bool,
    on_failure: String,
    topology: String,
    network: Option<String>,
}

/// The fields of `ferro_ep._engine.Shape`, in their order.
#[derive(Clone, Copy, FromPyObject)]
pub(crate) struct Shape(usize, usize, bool, usize, Option<usize>, bool, Option<usize>);

impl Shape {
    pub(crate) fn experts(self) -> usize {
        self.0
    }

    pub(crate) fn topk(self) -> usize {
        self.1
    }

    pub(crate) fn is_expert_major(self) -> bool {
        self.2
    }

    pub(crate) fn expert_capacity(self) -> Option<usize> {
        self.4
    }

    pub(crate) fn spec(self) -> PlanSpec {
        let Self(experts, topk, expert_major, alignment, capacity, zeroes_padding, common_tokens) =
            self;
        let new = if expert_major { PlanSpec::expert_major } else { PlanSpec::compact };
        let spec = new(experts, topk).expert_alignment(alignment).zero_padding(zeroes_padding);
        let spec = common_tokens.map_or(spec, |tokens| spec.common_max_tokens(tokens));
        capacity.map_or(spec, |rows| spec.expert_capacity(rows))
    }
}

/// Settings that have been checked. Making it involves no other rank.
#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct Config {
    builder: ConfigBuilder,
    heap_bytes: usize,
    heap_in_latency_mode: bool,
    pub(crate) on_failure: OnFailure,
    pub(crate) device: Py<PyAny>,
}

#[pymethods]
impl Config {
    #[new]
    fn new(settings: Settings, device: Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, gpu) = (device.py(), gpu_of(&device)?);
        let mode = match settings.mode.as_deref() {
            None => None,
            Some("throughput") => Some(Mode::Throughput),
            Some("latency") => Some(Mode::Latency),
            Some(other) => {
                let message = format!("the mode is '{other}'; use 'throughput' or 'latency'");
                return Err(invalid(py, message));
            }
        };
        let on_failure = match settings.on_failure.as_str() {
            "log" => OnFailure::Log,
            "exit" => OnFailure::Exit,
            other => {
                return Err(invalid(py, format!("on_failure is '{other}'; use 'log' or 'exit'")));
            }
        };
        let builder = || {
            let builder =
                ferro_ep::Config::builder(settings.max_tokens, settings.hidden, settings.topk)
                    .backend(if gpu.is_some() { Backend::Cuda } else { Backend::Host })
                    .device(gpu)
                    .mode(mode)
                    .sms(settings.sms)
                    .warps(settings.warps)
                    .chunk_tokens(settings.chunk_tokens)
                    .lag(settings.lag)
                    // The builder refuses zero, with the range.
                    .timeout(Duration::try_from_secs_f64(settings.timeout).unwrap_or_default())
                    .handle(settings.handle.as_deref().map(str::parse).transpose()?)
                    .mask_missing(settings.mask_missing)
                    .mask_with_any_handle(settings.mask_with_any_handle)
                    .network(settings.network.as_deref().map(str::parse).transpose()?)
                    .topology(settings.topology.parse()?);
            builder.clone().build().map(|_| builder)
        };
        Ok(Self {
            builder: builder().map_err(|error| raise(py, error))?,
            heap_bytes: settings.heap_bytes,
            heap_in_latency_mode: settings.heap_in_latency_mode,
            on_failure,
            device: device.unbind(),
        })
    }

    /// Refuses a mode that the engine would refuse for these limits.
    fn check_mode(&self, py: Python<'_>, ranks: usize) -> PyResult<()> {
        let mode = self.build(0).and_then(|config| config.mode(ranks));
        mode.map(drop).map_err(|error| raise(py, error))
    }

    /// Refuses a shape of plans that the engine would refuse.
    fn check(&self, py: Python<'_>, shape: Shape, ranks: usize) -> PyResult<()> {
        let checked = self.build(0).and_then(|config| shape.spec().check(&config, ranks));
        checked.map_err(|error| raise(py, error))
    }
}

impl Config {
    pub(crate) fn build(&self, heap_bytes: usize) -> ferro_ep::Result<ferro_ep::Config> {
        self.builder.clone().heap_bytes(heap_bytes).build()
    }

    /// The size of the heap if the buffer uses `mode`.
    pub(crate) fn heap_bytes(&self, mode: Mode) -> usize {
        if mode == Mode::Latency && !self.heap_in_latency_mode { 0 } else { self.heap_bytes }
    }
}
