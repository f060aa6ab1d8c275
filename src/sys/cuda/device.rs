//! A GPU and its primary context.

use std::fmt;
use std::sync::Arc;

use super::api::{Attribute, Driver, Object};
use super::{Clique, DeviceUuid, Imex, libcuda, report_release, status};
use crate::sys::Identity;
use crate::{Error, Result};

/// A GPU, with a reference to its primary context: the one that the CUDA runtime and PyTorch use.
///
/// Every call works on any thread, and leaves that thread's current context as it was.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

/// What is known of a GPU without opening it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its identity.
    pub uuid: DeviceUuid,
    /// Its product name.
    pub name: String,
}

struct Opened {
    context: Context,
    /// Changes when someone resets the device. Drivers before 12.0 have none.
    context_id: Option<u64>,
    uuid: DeviceUuid,
    name: String,
    sm_count: usize,
    compute_capability: (u32, u32),
    max_shared_bytes_per_block: usize,
    supports_rdma: bool,
}

struct Context {
    driver: Arc<dyn Driver>,
    ordinal: usize,
    handle: usize,
}

impl Drop for Context {
    fn drop(&mut self) {
        let object = Object::PrimaryContext { ordinal: self.ordinal };
        // SAFETY: this is the reference taken at opening, and every user of it holds the `Device`.
        report_release(unsafe { self.driver.release(object) });
    }
}

impl Device {
    /// How many GPUs this process sees. Zero on a machine without a driver.
    pub fn count() -> Result<usize> {
        libcuda::load()?.map_or(Ok(0), |driver| driver.device_count())
    }

    /// The visible GPUs, by ordinal. Creates no context.
    pub fn list() -> Result<Vec<DeviceInfo>> {
        let Some(driver) = libcuda::load()? else { return Ok(Vec::new()) };
        (0..driver.device_count()?).map(|ordinal| describe(&*driver, ordinal)).collect()
    }

    /// The newest CUDA version that the driver supports, if there is a GPU: 12080 is 12.8.
    pub fn driver_version() -> Result<Option<u32>> {
        libcuda::load()?.map(|driver| driver.version()).transpose()
    }

    /// Opens the GPU with this ordinal among those that the process sees.
    pub fn open(ordinal: usize) -> Result<Self> {
        match libcuda::load()? {
            Some(driver) => Self::open_on(driver, ordinal),
            None => Err(Error::DeviceNotVisible { wanted: ordinal.to_string(), visible: vec![] }),
        }
    }

    pub(super) fn open_on(driver: Arc<dyn Driver>, ordinal: usize) -> Result<Self> {
        if ordinal >= driver.device_count()? {
            let visible = visible(&*driver)?;
            return Err(Error::DeviceNotVisible { wanted: ordinal.to_string(), visible });
        }
        let handle = driver.retain_primary_context(ordinal)?;
        let context = Context { driver: driver.clone(), ordinal, handle };
        let read = |attribute| driver.device_attribute(ordinal, attribute).map(i32::unsigned_abs);
        let DeviceInfo { uuid, name } = describe(&*driver, ordinal)?;
        Ok(Self(Arc::new(Opened {
            context,
            context_id: match driver.context_id(handle) {
                Err(Error::DriverTooOld { .. }) => None,
                id => Some(id?),
            },
            uuid,
            name,
            sm_count: read(Attribute::SmCount)? as usize,
            compute_capability: (read(Attribute::ComputeMajor)?, read(Attribute::ComputeMinor)?),
            max_shared_bytes_per_block: read(Attribute::SharedBytesOptIn)? as usize,
            supports_rdma: read(Attribute::RdmaWithVmm)? == 1,
        })))
    }

    /// Opens another of this process's GPUs.
    pub(crate) fn sibling(&self, uuid: DeviceUuid) -> Result<Self> {
        let visible = visible(self.driver())?;
        match visible.iter().position(|&found| found == uuid) {
            Some(ordinal) => Self::open_on(self.0.context.driver.clone(), ordinal),
            None => Err(Error::DeviceNotVisible { wanted: uuid.to_string(), visible }),
        }
    }

    /// Its position among the GPUs that this process sees. Other processes may number it otherwise.
    pub fn ordinal(&self) -> usize {
        self.0.context.ordinal
    }

    /// Its identity, as `nvidia-smi -L` prints it.
    pub fn uuid(&self) -> DeviceUuid {
        self.0.uuid
    }

    /// Its product name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Names the multi-node NVLink clique that it has joined, if any. Equal names mean one clique.
    pub fn clique_name(&self) -> Option<String> {
        self.clique().ok().flatten().map(|clique| clique.to_string())
    }

    /// Runs `work` with this GPU's primary context current, for the CLI and the Python package.
    #[doc(hidden)]
    pub fn with_context<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.call(|_| work())
    }

    /// Whether the process is a client of MPS, for the CLI. Drivers before 12.3 cannot tell.
    #[doc(hidden)]
    pub fn uses_mps(&self) -> bool {
        matches!(self.driver().device_attribute(self.ordinal(), Attribute::MpsEnabled), Ok(1))
    }

    /// The error says why it is unknown whether the GPU is in a clique.
    pub(crate) fn clique(&self) -> Result<Option<Clique>, String> {
        self.driver().nvml_clique(self.uuid())
    }

    /// Whether this GPU's atomic operations on the memory of `peer`, a GPU of the same host, are
    /// atomic with that GPU's own. The error says why that is unknown.
    pub(crate) fn has_native_atomics(&self, peer: DeviceUuid) -> Result<bool, String> {
        let driver = self.driver();
        let visible = visible(driver).map_err(|error| error.to_string())?;
        match visible.iter().position(|&found| found == peer) {
            Some(ordinal) if ordinal == self.ordinal() => Ok(true),
            Some(ordinal) => {
                driver.native_atomics(self.ordinal(), ordinal).map_err(|error| error.to_string())
            }
            None => driver.nvml_native_atomics(self.uuid(), peer),
        }
    }

    /// The SMs that this process may use. MPS can limit it to a part of the GPU. A green context
    /// does not change this count.
    pub(crate) fn sm_count(&self) -> usize {
        self.0.sm_count
    }

    /// The SMs of the whole GPU. Under MPS only NVML knows them, and if it does not tell, the
    /// result is the lower bound [`sm_count`](Self::sm_count).
    pub(crate) fn physical_sm_count(&self) -> usize {
        let cores = self.uses_mps().then(|| self.driver().nvml_core_count(self.uuid()).ok());
        self.sm_count().max(cores.flatten().unwrap_or(0) / self.cores_per_sm())
    }

    /// Right for compute capability 7.0 and later.
    pub(super) fn cores_per_sm(&self) -> usize {
        if self.compute_capability() <= (8, 0) { 64 } else { 128 }
    }

    /// Whether VMM memory can be created for GPUDirect RDMA.
    pub(crate) fn supports_rdma(&self) -> bool {
        self.0.supports_rdma
    }

    /// True where the GPU reaches its CPU by a coherent link, such as NVLink-C2C, and not by PCIe.
    pub(crate) fn uses_host_page_tables(&self) -> Result<bool> {
        Ok(self.driver().device_attribute(self.ordinal(), Attribute::HostPageTables)? == 1)
    }

    /// As sysfs spells it.
    pub(crate) fn pci_address(&self) -> Result<String> {
        let read = |attribute| self.driver().device_attribute(self.ordinal(), attribute);
        let (domain, bus) = (read(Attribute::PciDomain)?, read(Attribute::PciBus)?);
        Ok(format!("{domain:04x}:{bus:02x}:{:02x}.0", read(Attribute::PciDevice)?))
    }

    pub(crate) fn compute_capability(&self) -> (u32, u32) {
        self.0.compute_capability
    }

    /// The limit for a kernel that opts in.
    pub(crate) fn max_shared_bytes_per_block(&self) -> usize {
        self.0.max_shared_bytes_per_block
    }

    /// Whether the GPU says that it supports fabric handles. They may still fail, for lack of IMEX.
    /// Drivers before 12.3 do not know the attribute.
    pub(crate) fn claims_fabric(&self) -> bool {
        matches!(self.driver().device_attribute(self.ordinal(), Attribute::FabricCapable), Ok(1))
    }

    /// The nearest NUMA node, which is 0 on a host without NUMA.
    pub(crate) fn numa_node(&self) -> Result<u32> {
        let node = self.driver().device_attribute(self.ordinal(), Attribute::HostNumaNode)?;
        Ok(node.try_into().unwrap_or(0))
    }

    pub(crate) fn identity(&self) -> Result<Identity> {
        self.driver().identity()
    }

    pub(crate) fn imex(&self) -> Imex {
        self.driver().imex()
    }

    /// Lets this GPU reach the legacy allocations of `owner`.
    pub(crate) fn enable_peer_access(&self, owner: &Self) -> Result<()> {
        match self.call(|driver| driver.enable_peer_access(owner.context())) {
            Err(Error::Driver { code: status::PEER_ACCESS_ALREADY_ENABLED, .. }) => Ok(()),
            other => other,
        }
    }

    /// Runs `calls` with this device's context current.
    pub(super) fn call<T>(&self, calls: impl FnOnce(&dyn Driver) -> Result<T>) -> Result<T> {
        let driver = self.driver();
        driver.push_context(self.context())?;
        let result = calls(driver);
        let popped = driver.pop_context();
        result.and_then(|value| popped.map(|_| value))
    }

    /// No other context of this process has had it. Drivers before 12.0 give none.
    pub(super) fn context_id(&self) -> Option<u64> {
        self.0.context_id
    }

    /// Whether the context was destroyed since opening, even if another has taken its place.
    pub(super) fn context_is_gone(&self) -> bool {
        self.0.context_id.is_some_and(|id| match self.driver().context_id(self.context()) {
            Ok(current) => current != id,
            Err(error) => error.is_lost_context(),
        })
    }

    pub(super) fn driver(&self) -> &dyn Driver {
        &*self.0.context.driver
    }

    pub(super) fn context(&self) -> usize {
        self.0.context.handle
    }
}

/// CUDA has no attribute for a MIG device, but names it like "NVIDIA H100 80GB HBM3 MIG 1g.10gb".
fn describe(driver: &dyn Driver, ordinal: usize) -> Result<DeviceInfo> {
    let (uuid, name) = (driver.device_uuid(ordinal)?, driver.device_name(ordinal)?);
    Ok(DeviceInfo { uuid: DeviceUuid { is_mig: name.contains(" MIG "), ..uuid }, name })
}

fn visible(driver: &dyn Driver) -> Result<Vec<DeviceUuid>> {
    (0..driver.device_count()?).map(|ordinal| Ok(describe(driver, ordinal)?.uuid)).collect()
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}, {}, {})", self.ordinal(), self.name(), self.uuid())
    }
}
