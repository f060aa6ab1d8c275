//! The [`Driver`] trait and the plain values that cross it.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{DeviceUuid, Imex};
use crate::Result;
use crate::sys::Identity;

/// GPUs that NVLink joins, possibly across hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Clique {
    cluster: Uuid,
    /// Unique within its cluster only: unrelated racks all report 32766.
    id: u32,
}

impl Clique {
    /// A zero cluster UUID means that the GPU is in no multi-node fabric.
    pub(super) fn new(cluster: Uuid, id: u32) -> Option<Self> {
        (!cluster.is_nil()).then_some(Self { cluster, id })
    }
}

impl fmt::Display for Clique {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cluster {} clique {}", self.cluster, self.id)
    }
}

/// What an importer may do with the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// Load and store.
    ReadWrite,
    /// Load only: a store faults.
    ReadOnly,
}

/// A `CUstream` that someone else owns. Zero is the legacy default stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawStream(pub usize);

/// Where memory lives, or who is granted access to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MemLocation {
    Device(usize),
    HostNuma(u32),
}

/// The handle types of VMM and pool memory, with the driver's bit for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ShareableType {
    Fd = 1,
    Fabric = 8,
}

/// The handle types that an allocation was created for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct HandleTypes(pub(super) u32);

impl HandleTypes {
    pub(crate) fn contains(self, wanted: ShareableType) -> bool {
        self.0 & wanted as u32 != 0
    }
}

impl From<ShareableType> for HandleTypes {
    fn from(only: ShareableType) -> Self {
        Self(only as u32)
    }
}

/// What VMM memory is created for. None of it can change afterwards.
#[derive(Clone, Copy, Debug)]
pub(super) struct PhysicalProperties {
    pub location: MemLocation,
    pub types: HandleTypes,
    /// Whether a NIC may register it for GPUDirect RDMA.
    pub rdma: bool,
}

/// The 64 bytes of a fabric handle, a legacy IPC handle or an exported pool pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, align(8))]
pub(crate) struct Opaque(pub(super) [u64; 8]);

/// An exported VMM allocation or pool.
#[derive(Clone, Debug)]
pub(crate) enum Shareable {
    Fd(Arc<OwnedFd>),
    Fabric(Opaque),
}

/// What the driver knows of an address. All zero if it knows nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PointerAttributes {
    pub known: bool,
    pub managed: bool,
    pub legacy_ipc: bool,
    pub ordinal: usize,
    /// Never reused within a process, unlike the address.
    pub buffer_id: u64,
    /// The pool that it came from, or zero.
    pub pool: usize,
    pub handle_types: HandleTypes,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Attribute {
    SmCount = 16,
    PciBus = 33,
    PciDevice = 34,
    PciDomain = 50,
    ComputeMajor = 75,
    ComputeMinor = 76,
    SharedBytesOptIn = 97,
    HostPageTables = 100,
    RdmaWithVmm = 110,
    FabricCapable = 128,
    MpsEnabled = 133,
    HostNumaNode = 134,
}

/// Something that the driver handed out and must get back exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Object {
    PrimaryContext { ordinal: usize },
    Physical(u64),
    AddressRange { address: u64, bytes: usize },
    Mapping { address: u64, bytes: usize },
    Legacy(u64),
    LegacyImport(u64),
    Pool(usize),
    PoolPointer(u64),
    Pinned(u64),
    Module(usize),
    Stream(usize),
    Event(usize),
}

impl Object {
    /// Whether destroying the context destroys this too.
    pub(super) fn dies_with_context(self) -> bool {
        use Object::*;
        matches!(self, Legacy(_) | LegacyImport(_) | Pinned(_) | Module(_) | Stream(_) | Event(_))
    }
}

/// The geometry and attributes of a kernel launch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Launch {
    pub stream: RawStream,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// The kernel waits for the one before it by itself.
    pub overlaps: bool,
    /// The kernel runs in the remote memory synchronization domain.
    pub is_remote: bool,
    /// The blocks start as clusters of two.
    pub in_pairs: bool,
}

/// One process's view of its GPUs: one method for each driver call, and no policy.
///
/// Handles come only from the owners in this module, which keep them valid. The `unsafe` methods
/// are those that can still reach memory in use.
pub(super) trait Driver: Send + Sync {
    // These three are no driver calls. They are here so that tests can simulate a cluster.
    fn identity(&self) -> Result<Identity>;
    fn imex(&self) -> Imex;
    fn local_rank(&self) -> Option<usize>;
    // NVML. The error says why it gave no answer.
    fn nvml_clique(&self, device: DeviceUuid) -> Result<Option<Clique>, String>;
    fn nvml_native_atomics(&self, from: DeviceUuid, to: DeviceUuid) -> Result<bool, String>;
    fn nvml_core_count(&self, device: DeviceUuid) -> Result<usize, String>;
    #[cfg(any(test, feature = "testing"))]
    #[cfg_attr(not(test), allow(dead_code, reason = "only the unit tests use it"))]
    fn application(&self) -> &dyn super::testing::application::Application;

    fn version(&self) -> Result<u32>;
    fn device_count(&self) -> Result<usize>;
    fn device_uuid(&self, ordinal: usize) -> Result<DeviceUuid>;
    fn device_name(&self, ordinal: usize) -> Result<String>;
    fn device_attribute(&self, ordinal: usize, attribute: Attribute) -> Result<i32>;
    fn native_atomics(&self, from: usize, to: usize) -> Result<bool>;

    fn retain_primary_context(&self, ordinal: usize) -> Result<usize>;
    fn context_id(&self, context: usize) -> Result<u64>;
    /// The ordinal of the thread's current context, if it has one.
    fn current_device(&self) -> Result<Option<usize>>;
    fn is_current(&self, context: usize) -> Result<bool>;
    fn push_context(&self, context: usize) -> Result<()>;
    fn pop_context(&self) -> Result<usize>;
    fn enable_peer_access(&self, peer_context: usize) -> Result<()>;
    fn exchange_capture_mode(&self, mode: u32) -> Result<u32>;
    /// Makes the one call that undoes `object`.
    ///
    /// # Safety
    /// The caller must own it, and nothing may use it afterwards.
    unsafe fn release(&self, object: Object) -> Result<()>;

    fn pointer_attributes(&self, address: u64) -> Result<PointerAttributes>;
    fn allocation_range(&self, address: u64) -> Result<(u64, usize)>;
    fn mapping_range(&self, address: u64) -> Result<(u64, usize)>;

    fn granularity(&self, properties: PhysicalProperties) -> Result<usize>;
    fn create_physical(&self, properties: PhysicalProperties, bytes: usize) -> Result<u64>;
    fn retain_physical(&self, address: u64) -> Result<u64>;
    fn physical_properties(&self, physical: u64) -> Result<(Option<MemLocation>, HandleTypes)>;
    fn export_physical(&self, physical: u64, as_type: ShareableType) -> Result<Shareable>;
    fn export_dma_buf(&self, address: u64, bytes: usize) -> Result<OwnedFd>;
    fn import_physical(&self, handle: &Shareable) -> Result<u64>;
    fn reserve(&self, bytes: usize) -> Result<u64>;
    fn map(&self, address: u64, bytes: usize, physical: u64) -> Result<()>;
    fn set_access(&self, address: u64, bytes: usize, to: MemLocation, access: Access)
    -> Result<()>;

    fn alloc_legacy(&self, bytes: usize) -> Result<u64>;
    fn export_legacy(&self, base: u64) -> Result<Opaque>;
    fn import_legacy(&self, handle: &Opaque) -> Result<u64>;

    fn export_pool(&self, pool: usize, as_type: ShareableType) -> Result<Shareable>;
    fn import_pool(&self, handle: &Shareable) -> Result<usize>;
    fn set_pool_access(&self, pool: usize, ordinal: usize) -> Result<()>;
    fn export_pool_pointer(&self, base: u64) -> Result<Opaque>;
    fn import_pool_pointer(&self, pool: usize, pointer: &Opaque) -> Result<u64>;

    /// # Safety
    /// The range must stay mapped until it is released as [`Object::Pinned`].
    unsafe fn pin(&self, address: u64, bytes: usize) -> Result<()>;
    fn pinned_device_address(&self, host_address: u64) -> Result<u64>;
    fn alloc_async(&self, stream: RawStream, bytes: usize) -> Result<u64>;
    /// # Safety
    /// `address` must come from `alloc_async`, and no later work may use it.
    unsafe fn free_async(&self, stream: RawStream, address: u64) -> Result<()>;
    /// # Safety
    /// Both ranges must stay valid until the copy has run.
    unsafe fn copy_async(&self, stream: RawStream, to: u64, from: u64, bytes: usize) -> Result<()>;
    /// # Safety
    /// The range must stay valid until the fill has run.
    unsafe fn fill_async(&self, stream: RawStream, to: u64, byte: u8, bytes: usize) -> Result<()>;

    fn create_stream(&self, priority: i32) -> Result<usize>;
    fn synchronize_stream(&self, stream: RawStream) -> Result<()>;
    fn is_stream_idle(&self, stream: RawStream) -> Result<bool>;
    fn is_capturing(&self, stream: RawStream) -> Result<bool>;
    fn create_event(&self) -> Result<usize>;
    fn record_event(&self, event: usize, stream: RawStream) -> Result<()>;
    fn wait_event(&self, event: usize, stream: RawStream) -> Result<()>;

    fn load_module(&self, image: &[u8]) -> Result<usize>;
    fn function(&self, module: usize, name: &CStr) -> Result<usize>;
    fn load_function(&self, function: usize) -> Result<()>;
    fn allow_shared_bytes(&self, function: usize, bytes: usize) -> Result<()>;
    /// # Safety
    /// `argument` must be the kernel's one parameter, whose addresses stay valid until it has run.
    unsafe fn launch(&self, function: usize, launch: Launch, argument: *const c_void)
    -> Result<()>;
}
