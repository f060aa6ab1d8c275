//! The real [`Driver`].

use std::ffi::{CStr, c_int, c_void};
use std::mem::{transmute, zeroed};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use uuid::Uuid;

use super::api::*;
use super::entry::{self, call};
use super::{DeviceUuid, Imex, nvml, status};
use crate::sys::{Identity, launcher_local_rank};
use crate::{Error, Result};

const LOCATION_DEVICE: c_int = 1;
const LOCATION_HOST_NUMA: c_int = 3;

/// Exists only once libcuda is loaded and initialised.
pub(super) struct Libcuda;

/// The driver, or `None` on a machine without a driver or without a visible GPU.
pub(super) fn load() -> Result<Option<Arc<dyn Driver>>> {
    #[cfg(any(test, feature = "testing"))]
    if let Some(process) = super::testing::fake::Process::attached() {
        return Ok(Some(Arc::new(process)));
    }
    if entry::library().is_none() {
        return Ok(None);
    }
    // SAFETY: takes no pointer.
    match unsafe { call!(cuInit(0)) } {
        Ok(()) => Ok(Some(Arc::new(Libcuda))),
        Err(Error::Driver { code: status::NO_DEVICE, .. }) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Calls a function that writes its result through its first parameter.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = zeroed();
        call!($name(&raw mut result $(, $argument)*)).map(|()| result)
    }};
}

pub(super) fn raw_location(location: MemLocation) -> sys::CUmemLocation {
    let fields = match location {
        MemLocation::Device(ordinal) => [LOCATION_DEVICE, ordinal as c_int],
        MemLocation::HostNuma(node) => [LOCATION_HOST_NUMA, node as c_int],
    };
    // SAFETY: a valid type and an id in every CUDA version, though the id's name varies.
    unsafe { transmute(fields) }
}

fn raw_properties(properties: PhysicalProperties) -> sys::CUmemAllocationProp {
    let mut raw = sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: handle_type(properties.types),
        location: raw_location(properties.location),
        // SAFETY: zero is the driver's default for the other fields.
        ..unsafe { zeroed() }
    };
    raw.allocFlags.gpuDirectRDMACapable = properties.rdma.into();
    raw
}

pub(super) fn handle_type(types: impl Into<HandleTypes>) -> sys::CUmemAllocationHandleType {
    sys::CUmemAllocationHandleType_enum(types.into().0)
}

fn grant(to: MemLocation, access: Access) -> sys::CUmemAccessDesc {
    let flags = match access {
        Access::ReadWrite => sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        Access::ReadOnly => sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
    };
    sys::CUmemAccessDesc { location: raw_location(to), flags }
}

fn attributes<const N: usize>(
    address: u64,
    mut names: [sys::CUpointer_attribute; N],
) -> Result<[u64; N]> {
    let mut values = [0u64; N];
    let mut outputs = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
    // SAFETY: each output has 64 bits, the width of the widest attribute.
    unsafe {
        call!(cuPointerGetAttributes(N as u32, names.as_mut_ptr(), outputs.as_mut_ptr(), address))
    }?;
    Ok(values)
}

/// Runs an export, which writes a handle of the given type through a pointer.
pub(super) fn exported(
    as_type: ShareableType,
    export: impl FnOnce(*mut c_void) -> Result<()>,
) -> Result<Shareable> {
    if as_type == ShareableType::Fabric {
        let mut handle = Opaque([0; 8]);
        return export((&raw mut handle).cast()).map(|()| Shareable::Fabric(handle));
    }
    exported_fd(export).map(|fd| Shareable::Fd(Arc::new(fd)))
}

fn exported_fd(export: impl FnOnce(*mut c_void) -> Result<()>) -> Result<OwnedFd> {
    // Not zero: an export that wrote nothing must not hand out standard input.
    let mut fd: c_int = -1;
    export((&raw mut fd).cast())?;
    if fd < 0 {
        return Err(Error::Driver { call: "exporting an fd", code: status::INVALID_HANDLE });
    }
    // SAFETY: the driver opened this descriptor for the caller.
    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
    // A program that inherited it would pin the memory.
    fcntl(&fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).map_err(Error::os("exporting memory"))?;
    Ok(fd)
}

/// An import takes an fd as the pointer's value, but a fabric handle by address.
fn importable(handle: &Shareable) -> (*mut c_void, sys::CUmemAllocationHandleType) {
    match handle {
        Shareable::Fd(fd) => (fd.as_raw_fd() as usize as _, handle_type(ShareableType::Fd)),
        Shareable::Fabric(bytes) => {
            (std::ptr::from_ref(bytes).cast_mut().cast(), handle_type(ShareableType::Fabric))
        }
    }
}

fn launch_attributes(launch: Launch) -> [sys::CUlaunchAttribute; 3] {
    use sys::CUlaunchAttributeID::*;
    use sys::CUlaunchAttributeValue as Value;
    let remote = sys::CUlaunchMemSyncDomain::CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
    let pair = sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: 2, y: 1, z: 1 };
    let all = [
        (
            launch.overlaps,
            CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            Value { programmaticStreamSerializationAllowed: 1 },
        ),
        (launch.is_remote, CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, Value { memSyncDomain: remote }),
        (launch.in_pairs, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, Value { clusterDim: pair }),
    ];
    all.map(|(is_wanted, id, value)| {
        let id = if is_wanted { id } else { CU_LAUNCH_ATTRIBUTE_IGNORE };
        sys::CUlaunchAttribute { id, pad: [0; 4], value }
    })
}

impl Driver for Libcuda {
    fn identity(&self) -> Result<Identity> {
        Identity::current()
    }

    fn imex(&self) -> Imex {
        Imex::detect()
    }

    fn local_rank(&self) -> Option<usize> {
        launcher_local_rank()
    }

    fn nvml_clique(&self, device: DeviceUuid) -> Result<Option<Clique>, String> {
        nvml::clique(device)
    }

    fn nvml_native_atomics(&self, from: DeviceUuid, to: DeviceUuid) -> Result<bool, String> {
        nvml::has_native_atomics(from, to)
    }

    fn nvml_core_count(&self, device: DeviceUuid) -> Result<usize, String> {
        nvml::core_count(device)
    }

    #[cfg(any(test, feature = "testing"))]
    fn application(&self) -> &dyn super::testing::application::Application {
        self
    }

    fn version(&self) -> Result<u32> {
        // SAFETY: writes only to a local.
        unsafe { get!(cuDriverGetVersion()) }.map(|version| version as u32)
    }

    fn device_count(&self) -> Result<usize> {
        // SAFETY: writes only to a local.
        unsafe { get!(cuDeviceGetCount()) }.map(|count| count as usize)
    }

    fn device_uuid(&self, ordinal: usize) -> Result<DeviceUuid> {
        // SAFETY: writes only to a local.
        unsafe { get!(cuDeviceGetUuid_v2(ordinal as c_int)) }
            .map(|uuid| DeviceUuid::new(Uuid::from_bytes(bytemuck::cast(uuid.bytes))))
    }

    fn device_name(&self, ordinal: usize) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the length given is less than the buffer's.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, ordinal as c_int)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    fn device_attribute(&self, ordinal: usize, attribute: Attribute) -> Result<i32> {
        // SAFETY: every `Attribute` has the value of a `CUdevice_attribute`.
        unsafe {
            get!(cuDeviceGetAttribute(
                transmute::<u32, sys::CUdevice_attribute>(attribute as u32),
                ordinal as c_int
            ))
        }
    }

    fn native_atomics(&self, from: usize, to: usize) -> Result<bool> {
        let atomics = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        // SAFETY: writes only to a local.
        unsafe { get!(cuDeviceGetP2PAttribute(atomics, from as c_int, to as c_int)) }
            .map(|supported| supported == 1)
    }

    fn retain_primary_context(&self, ordinal: usize) -> Result<usize> {
        // SAFETY: writes only to a local.
        unsafe { get!(cuDevicePrimaryCtxRetain(ordinal as c_int)) }.map(|context| context as usize)
    }

    fn context_id(&self, context: usize) -> Result<u64> {
        let mut id = 0;
        // SAFETY: a primary context's handle outlives even a reset.
        unsafe { call!(cuCtxGetId(context as _, &raw mut id)) }.map(|()| id)
    }

    fn current_device(&self) -> Result<Option<usize>> {
        // SAFETY: writes only to a local.
        match unsafe { get!(cuCtxGetDevice()) } {
            Err(error) if error.is_lost_context() => Ok(None),
            device => device.map(|ordinal| Some(ordinal as usize)),
        }
    }

    fn is_current(&self, context: usize) -> Result<bool> {
        // SAFETY: writes only to a local.
        unsafe { get!(cuCtxGetCurrent()) }.map(|current| current as usize == context)
    }

    fn push_context(&self, context: usize) -> Result<()> {
        // SAFETY: the handle's owner keeps it valid.
        unsafe { call!(cuCtxPushCurrent_v2(context as _)) }
    }

    fn pop_context(&self) -> Result<usize> {
        // SAFETY: writes only to a local.
        unsafe { get!(cuCtxPopCurrent_v2()) }.map(|context| context as usize)
    }

    fn enable_peer_access(&self, peer_context: usize) -> Result<()> {
        // SAFETY: the handle's owner keeps it valid.
        unsafe { call!(cuCtxEnablePeerAccess(peer_context as _, 0)) }
    }

    fn exchange_capture_mode(&self, mut mode: u32) -> Result<u32> {
        // SAFETY: reads and writes only a local of the enum's size.
        unsafe { call!(cuThreadExchangeStreamCaptureMode((&raw mut mode).cast())) }.map(|()| mode)
    }

    unsafe fn release(&self, object: Object) -> Result<()> {
        // SAFETY: the caller owns the object and gives it up.
        unsafe {
            match object {
                Object::PrimaryContext { ordinal } => {
                    call!(cuDevicePrimaryCtxRelease_v2(ordinal as c_int))
                }
                Object::Physical(handle) => call!(cuMemRelease(handle)),
                Object::AddressRange { address, bytes } => call!(cuMemAddressFree(address, bytes)),
                Object::Mapping { address, bytes } => call!(cuMemUnmap(address, bytes)),
                Object::Legacy(base) | Object::PoolPointer(base) => call!(cuMemFree_v2(base)),
                Object::LegacyImport(base) => call!(cuIpcCloseMemHandle(base)),
                Object::Pool(pool) => call!(cuMemPoolDestroy(pool as _)),
                Object::Pinned(address) => call!(cuMemHostUnregister(address as _)),
                Object::Module(module) => call!(cuModuleUnload(module as _)),
                Object::Stream(stream) => call!(cuStreamDestroy_v2(stream as _)),
                Object::Event(event) => call!(cuEventDestroy_v2(event as _)),
            }
        }
    }

    fn pointer_attributes(&self, address: u64) -> Result<PointerAttributes> {
        use sys::CUpointer_attribute::*;
        let names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
        ];
        let [memory_type, managed, legacy_ipc, ordinal, buffer_id, pool, handle_types] =
            attributes(address, names)?;
        Ok(PointerAttributes {
            known: memory_type != 0,
            managed: managed != 0,
            legacy_ipc: legacy_ipc != 0,
            ordinal: ordinal as usize,
            buffer_id,
            pool: pool as usize,
            handle_types: HandleTypes(handle_types as u32),
        })
    }

    fn allocation_range(&self, address: u64) -> Result<(u64, usize)> {
        let mut bytes = 0;
        // SAFETY: writes only to locals.
        unsafe { get!(cuMemGetAddressRange_v2(&raw mut bytes, address)) }.map(|base| (base, bytes))
    }

    fn mapping_range(&self, address: u64) -> Result<(u64, usize)> {
        use sys::CUpointer_attribute::*;
        let names = [CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, CU_POINTER_ATTRIBUTE_MAPPING_SIZE];
        attributes(address, names).map(|[base, bytes]| (base, bytes as usize))
    }

    fn granularity(&self, properties: PhysicalProperties) -> Result<usize> {
        let option = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        // SAFETY: writes only to a local.
        unsafe { get!(cuMemGetAllocationGranularity(&raw_properties(properties), option)) }
    }

    fn create_physical(&self, properties: PhysicalProperties, bytes: usize) -> Result<u64> {
        // SAFETY: writes only to a local.
        unsafe { get!(cuMemCreate(bytes, &raw_properties(properties), 0)) }
    }

    fn retain_physical(&self, address: u64) -> Result<u64> {
        // SAFETY: the address is looked up, not read.
        unsafe { get!(cuMemRetainAllocationHandle(address as _)) }
    }

    fn physical_properties(&self, physical: u64) -> Result<(Option<MemLocation>, HandleTypes)> {
        let mut found = std::mem::MaybeUninit::<sys::CUmemAllocationProp>::zeroed();
        // SAFETY: the struct starts with four ints, read as such in case the enums have grown.
        let [_, types, location_type, id] = unsafe {
            call!(cuMemGetAllocationPropertiesFromHandle(found.as_mut_ptr(), physical))?;
            found.as_ptr().cast::<[c_int; 4]>().read()
        };
        let location = match location_type {
            LOCATION_DEVICE => Some(MemLocation::Device(id as usize)),
            LOCATION_HOST_NUMA => Some(MemLocation::HostNuma(id as u32)),
            _ => None,
        };
        Ok((location, HandleTypes(types as u32)))
    }

    fn export_physical(&self, physical: u64, as_type: ShareableType) -> Result<Shareable> {
        // SAFETY: `to` points to space for a handle of this type.
        exported(as_type, |to| unsafe {
            call!(cuMemExportToShareableHandle(to, physical, handle_type(as_type), 0))
        })
    }

    fn export_dma_buf(&self, address: u64, bytes: usize) -> Result<OwnedFd> {
        let dma_buf = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: `to` points to space for a file descriptor.
        exported_fd(|to| unsafe {
            call!(cuMemGetHandleForAddressRange(to, address, bytes, dma_buf, 0))
        })
    }

    fn import_physical(&self, handle: &Shareable) -> Result<u64> {
        let (handle, of_type) = importable(handle);
        // SAFETY: the handle is in the form that its type requires.
        unsafe { get!(cuMemImportFromShareableHandle(handle, of_type)) }
    }

    fn reserve(&self, bytes: usize) -> Result<u64> {
        // SAFETY: writes only to a local.
        unsafe { get!(cuMemAddressReserve(bytes, 0, 0, 0)) }
    }

    fn map(&self, address: u64, bytes: usize, physical: u64) -> Result<()> {
        // SAFETY: the driver refuses a range that is not reserved or is already mapped.
        unsafe { call!(cuMemMap(address, bytes, 0, physical, 0)) }
    }

    fn set_access(
        &self,
        address: u64,
        bytes: usize,
        to: MemLocation,
        access: Access,
    ) -> Result<()> {
        // SAFETY: reads the one entry given.
        unsafe { call!(cuMemSetAccess(address, bytes, &grant(to, access), 1)) }
    }

    fn alloc_legacy(&self, bytes: usize) -> Result<u64> {
        // SAFETY: writes only to a local.
        unsafe { get!(cuMemAlloc_v2(bytes)) }
    }

    fn export_legacy(&self, base: u64) -> Result<Opaque> {
        // SAFETY: writes only to a local.
        unsafe { get!(cuIpcGetMemHandle(base)) }
            .map(|handle| Opaque(bytemuck::cast(handle.reserved)))
    }

    fn import_legacy(&self, handle: &Opaque) -> Result<u64> {
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(handle.0) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: writes only to a local.
        unsafe { get!(cuIpcOpenMemHandle_v2(handle, flags)) }
    }

    fn export_pool(&self, pool: usize, as_type: ShareableType) -> Result<Shareable> {
        // SAFETY: `to` points to space for a handle of this type.
        exported(as_type, |to| unsafe {
            call!(cuMemPoolExportToShareableHandle(to, pool as _, handle_type(as_type), 0))
        })
    }

    fn import_pool(&self, handle: &Shareable) -> Result<usize> {
        let (handle, of_type) = importable(handle);
        // SAFETY: the handle is in the form that its type requires.
        unsafe { get!(cuMemPoolImportFromShareableHandle(handle, of_type, 0)) }
            .map(|pool| pool as usize)
    }

    fn set_pool_access(&self, pool: usize, ordinal: usize) -> Result<()> {
        let entry = grant(MemLocation::Device(ordinal), Access::ReadWrite);
        // SAFETY: reads the one entry given.
        unsafe { call!(cuMemPoolSetAccess(pool as _, &entry, 1)) }
    }

    fn export_pool_pointer(&self, base: u64) -> Result<Opaque> {
        // SAFETY: writes only to a local.
        unsafe { get!(cuMemPoolExportPointer(base)) }
            .map(|pointer| Opaque(bytemuck::cast(pointer.reserved)))
    }

    fn import_pool_pointer(&self, pool: usize, pointer: &Opaque) -> Result<u64> {
        let mut pointer = sys::CUmemPoolPtrExportData { reserved: bytemuck::cast(pointer.0) };
        // SAFETY: reads and writes only locals.
        unsafe { get!(cuMemPoolImportPointer(pool as _, &raw mut pointer)) }
    }

    unsafe fn pin(&self, address: u64, bytes: usize) -> Result<()> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller keeps the range mapped.
        unsafe { call!(cuMemHostRegister_v2(address as _, bytes, flags)) }
    }

    fn pinned_device_address(&self, host_address: u64) -> Result<u64> {
        // SAFETY: the address is looked up, not read.
        unsafe { get!(cuMemHostGetDevicePointer_v2(host_address as _, 0)) }
    }

    fn alloc_async(&self, stream: RawStream, bytes: usize) -> Result<u64> {
        // SAFETY: writes only to a local.
        unsafe { get!(cuMemAllocAsync(bytes, stream.0 as _)) }
    }

    unsafe fn free_async(&self, stream: RawStream, address: u64) -> Result<()> {
        // SAFETY: the caller keeps the memory valid for as long as the stream uses it.
        unsafe { call!(cuMemFreeAsync(address, stream.0 as _)) }
    }

    unsafe fn copy_async(&self, stream: RawStream, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller keeps the memory valid for as long as the stream uses it.
        unsafe { call!(cuMemcpyAsync(to, from, bytes, stream.0 as _)) }
    }

    unsafe fn fill_async(&self, stream: RawStream, to: u64, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller keeps the memory valid for as long as the stream uses it.
        unsafe { call!(cuMemsetD8Async(to, byte, bytes, stream.0 as _)) }
    }

    fn create_stream(&self, priority: i32) -> Result<usize> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: writes only to a local.
        unsafe { get!(cuStreamCreateWithPriority(flags, priority)) }.map(|stream| stream as usize)
    }

    fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the handle's owner keeps it valid.
        unsafe { call!(cuStreamSynchronize(stream.0 as _)) }
    }

    fn is_stream_idle(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the handle's owner keeps it valid.
        match unsafe { call!(cuStreamQuery(stream.0 as _)) } {
            Err(Error::Driver { code: status::NOT_READY, .. }) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let mut state = 0u32;
        // SAFETY: writes only to a local of the enum's size.
        unsafe { call!(cuStreamIsCapturing(stream.0 as _, (&raw mut state).cast())) }
            .map(|()| state != 0)
    }

    fn create_event(&self) -> Result<usize> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: writes only to a local.
        unsafe { get!(cuEventCreate(flags)) }.map(|event| event as usize)
    }

    fn record_event(&self, event: usize, stream: RawStream) -> Result<()> {
        // SAFETY: the handles' owners keep them valid.
        unsafe { call!(cuEventRecord(event as _, stream.0 as _)) }
    }

    fn wait_event(&self, event: usize, stream: RawStream) -> Result<()> {
        // SAFETY: the handles' owners keep them valid.
        unsafe { call!(cuStreamWaitEvent(stream.0 as _, event as _, 0)) }
    }

    fn load_module(&self, image: &[u8]) -> Result<usize> {
        if image.is_empty() {
            return Err(Error::unsupported(
                "this build of FerroEP has no GPU kernels, because it was made without nvcc",
                "install CUDA 12.8 or later, set CUDA_HOME and build it again, \
                 or choose the host backend",
            ));
        }
        // SAFETY: the image is one that nvcc wrote, which states its own length.
        unsafe { get!(cuModuleLoadData(image.as_ptr().cast())) }.map(|module| module as usize)
    }

    fn function(&self, module: usize, name: &CStr) -> Result<usize> {
        // SAFETY: the name is a C string, and the module's owner keeps it loaded.
        unsafe { get!(cuModuleGetFunction(module as _, name.as_ptr())) }
            .map(|function| function as usize)
    }

    fn load_function(&self, function: usize) -> Result<()> {
        // SAFETY: the handle's owner keeps it valid.
        unsafe { call!(cuFuncLoad(function as _)) }
    }

    fn allow_shared_bytes(&self, function: usize, bytes: usize) -> Result<()> {
        let name = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let bytes = c_int::try_from(bytes).unwrap_or(c_int::MAX);
        // SAFETY: the handle's owner keeps it valid.
        unsafe { call!(cuFuncSetAttribute(function as _, name, bytes)) }
    }

    unsafe fn launch(
        &self,
        function: usize,
        launch: Launch,
        argument: *const c_void,
    ) -> Result<()> {
        let mut attributes = launch_attributes(launch);
        let config = sys::CUlaunchConfig {
            gridDimX: launch.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: launch.stream.0 as _,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut parameters = [argument.cast_mut()];
        // SAFETY: the caller passes the kernel's argument, which is copied before this returns.
        unsafe {
            call!(cuLaunchKernelEx(
                &raw const config,
                function as _,
                parameters.as_mut_ptr(),
                null_mut()
            ))
        }
    }
}
