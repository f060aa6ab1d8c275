//! The driver calls of a simulated process.

use std::ffi::{CStr, c_void};
use std::os::fd::OwnedFd;

use uuid::Uuid;

use super::state::*;
use super::{Machine, Process};
use crate::error::lock;
use crate::sys::cuda::api::*;
use crate::sys::cuda::status::*;
use crate::sys::cuda::testing::application::{Application, GRANULE};
use crate::sys::cuda::{DeviceUuid, Imex};
use crate::sys::{HostId, Identity};
use crate::{Error, Result};

const DEFAULT_POOL: usize = 1;
const SMS: i32 = 132;

impl Process {
    pub(super) fn global<T>(
        &self,
        call: &'static str,
        body: impl FnOnce(&mut State) -> Coded<T>,
    ) -> Result<T> {
        let mut state = lock(&self.state);
        let outcome = state.processes[self.index].begin(call).and_then(|()| body(&mut state));
        outcome.map_err(|code| Error::Driver { call, code })
    }

    pub(super) fn local<T>(
        &self,
        call: &'static str,
        body: impl FnOnce(&mut ProcessState) -> Coded<T>,
    ) -> Result<T> {
        self.global(call, |state| body(&mut state.processes[self.index]))
    }

    fn nvml<T>(&self, call: &'static str, read: fn(&Machine) -> T) -> Result<T, String> {
        let answer = self.local(call, |it| Ok(it.machine.has_nvml.then(|| read(&it.machine))));
        answer.map_err(|error| error.to_string())?.ok_or("libnvidia-ml.so.1 is missing".into())
    }

    /// A call that takes effect even when it is made to fail.
    fn undo<T>(&self, call: &'static str, body: impl FnOnce(&mut State) -> Coded<T>) -> Result<T> {
        let mut state = lock(&self.state);
        let outcome = state.processes[self.index].begin(call).and(body(&mut state));
        outcome.map_err(|code| Error::Driver { call, code })
    }

    /// A call that needs a context and changes nothing that is simulated.
    fn inert(&self, call: &'static str) -> Result<()> {
        self.local(call, |process| process.current().map(drop))
    }

    fn create(&self, call: &'static str, object: fn(usize) -> Object) -> Result<usize> {
        self.local(call, |process| process.current().map(|_| process.new_handle(object, None)))
    }

    pub(super) fn alloc(&self, call: &'static str, source: Source, bytes: usize) -> Result<u64> {
        self.global(call, |state| {
            let process = &mut state.processes[self.index];
            let device = process.current()?;
            let (object, pool, types): (fn(u64) -> Object, _, _) = match source {
                Source::Pooled(DEFAULT_POOL) => (Object::PoolPointer, DEFAULT_POOL, HandleTypes(0)),
                Source::Pooled(pool) => {
                    let origin = &state.memories[process.memory_of(Object::Pool(pool))?];
                    require(origin.owner == self.index, INVALID_VALUE)?;
                    (Object::PoolPointer, pool, origin.types)
                }
                _ => (Object::Legacy, 0, HandleTypes(0)),
            };
            process.pool_access.extend((pool != 0).then_some((pool, device)));
            let memory = state.allocate(self.index, source, (device, types), bytes)?;
            state.processes[self.index].assign_address(object, memory, pool)
        })
    }

    fn export(&self, call: &'static str, of: Object, as_type: ShareableType) -> Result<Shareable> {
        self.global(call, |state| {
            state.export(self.index, state.processes[self.index].memory_of(of)?, as_type)
        })
    }

    fn export_pointer(&self, call: &'static str, object: Object) -> Result<Opaque> {
        self.local(call, |process| Ok(Opaque([process.memory_of(object)? as u64; 8])))
    }
}

fn physical(handle: usize) -> Object {
    Object::Physical(handle as u64)
}

impl Driver for Process {
    fn identity(&self) -> Result<Identity> {
        Ok(self.with(|process| Identity {
            process: process.id,
            host: HostId(process.machine.host.to_string()),
            pid_namespace: Some(process.machine.pid_namespace),
            net_namespace: Some(process.machine.net_namespace),
            host_name: process.machine.name.into(),
            pid: 1,
        }))
    }

    fn imex(&self) -> Imex {
        self.with(|process| {
            process.machine.imex_domain.map_or(Imex::NoChannel, |_| Imex::Channel(0))
        })
    }

    fn local_rank(&self) -> Option<usize> {
        self.with(|process| process.machine.local_rank)
    }

    fn nvml_clique(&self, _: DeviceUuid) -> Result<Option<Clique>, String> {
        let (cluster, id) = self.nvml("nvmlDeviceGetGpuFabricInfoV", |machine| machine.clique)?;
        Ok(Clique::new(Uuid::from_u128(cluster), id))
    }

    fn nvml_native_atomics(&self, _: DeviceUuid, _: DeviceUuid) -> Result<bool, String> {
        self.nvml("nvmlDeviceGetP2PStatus", |machine| machine.native_atomics)
    }

    fn nvml_core_count(&self, _: DeviceUuid) -> Result<usize, String> {
        self.nvml("nvmlDeviceGetNumGpuCores", |_| SMS as usize * 128)
    }

    fn application(&self) -> &dyn Application {
        self
    }

    fn version(&self) -> Result<u32> {
        self.local("cuDriverGetVersion", |p| Ok(if p.machine.old_driver { 11080 } else { 13000 }))
    }

    fn device_count(&self) -> Result<usize> {
        self.local("cuDeviceGetCount", |process| Ok(process.machine.gpus.len()))
    }

    fn device_uuid(&self, ordinal: usize) -> Result<DeviceUuid> {
        self.local("cuDeviceGetUuid", |process| process.uuid(ordinal))
    }

    fn device_name(&self, _: usize) -> Result<String> {
        self.local("cuDeviceGetName", |process| {
            Ok(format!("Simulated GPU{}", if process.machine.mig { " MIG 1g.10gb" } else { "" }))
        })
    }

    fn device_attribute(&self, ordinal: usize, attribute: Attribute) -> Result<i32> {
        self.local("cuDeviceGetAttribute", |ProcessState { machine, .. }| match attribute {
            Attribute::SmCount => Ok(machine.mps_sms.unwrap_or(SMS)),
            Attribute::PciDomain | Attribute::PciDevice => Ok(0),
            Attribute::PciBus => Ok(0x1a + i32::from(machine.gpus[ordinal])),
            Attribute::HostPageTables => Ok(machine.c2c.into()),
            Attribute::ComputeMajor => Ok(machine.compute_major),
            Attribute::ComputeMinor => Ok(0),
            Attribute::SharedBytesOptIn => Ok(227 << 10),
            Attribute::RdmaWithVmm => Ok(machine.rdma.into()),
            _ if machine.old_driver => Err(INVALID_VALUE),
            Attribute::MpsEnabled => Ok(machine.mps_sms.is_some().into()),
            Attribute::FabricCapable => {
                Ok(!machine.without_fabric.contains(&machine.gpus[ordinal]) as i32)
            }
            Attribute::HostNumaNode => Ok(-1),
        })
    }

    fn native_atomics(&self, from: usize, to: usize) -> Result<bool> {
        self.local("cuDeviceGetP2PAttribute", |process| {
            require(from != to, INVALID_DEVICE).map(|()| process.machine.native_atomics)
        })
    }

    fn retain_primary_context(&self, ordinal: usize) -> Result<usize> {
        self.local("cuDevicePrimaryCtxRetain", |process| {
            process.hold(Object::PrimaryContext { ordinal }, None);
            Ok(ordinal + 1)
        })
    }

    fn context_id(&self, context: usize) -> Result<u64> {
        if self.with(|process| process.machine.old_driver) {
            return Err(Error::DriverTooOld { call: "cuCtxGetId" });
        }
        self.local("cuCtxGetId", |process| Ok(process.context_ids + context as u64))
    }

    fn current_device(&self) -> Result<Option<usize>> {
        self.local("cuCtxGetDevice", |process| {
            Ok(process.thread().contexts.last().map(|context| context - 1))
        })
    }

    fn is_current(&self, context: usize) -> Result<bool> {
        self.local("cuCtxGetCurrent", |process| {
            Ok(process.thread().contexts.last() == Some(&context))
        })
    }

    fn push_context(&self, context: usize) -> Result<()> {
        self.local("cuCtxPushCurrent", |process| {
            process.thread().contexts.push(context);
            Ok(())
        })
    }

    fn pop_context(&self) -> Result<usize> {
        self.undo("cuCtxPopCurrent", |state| {
            state.processes[self.index].thread().contexts.pop().ok_or(INVALID_CONTEXT)
        })
    }

    fn enable_peer_access(&self, peer_context: usize) -> Result<()> {
        self.local("cuCtxEnablePeerAccess", |process| {
            let (ours, theirs) = (process.current()?, MemLocation::Device(peer_context - 1));
            require(ours != theirs && process.machine.peer_to_peer, INVALID_DEVICE)?;
            for (&base, region) in &mut process.regions {
                let legacy = [Object::Legacy(base), Object::LegacyImport(base)];
                if legacy.iter().any(|it| process.objects.contains_key(it))
                    && region.access.contains_key(&theirs)
                {
                    region.access.insert(ours, Access::ReadWrite);
                }
            }
            Ok(())
        })
    }

    fn exchange_capture_mode(&self, mode: u32) -> Result<u32> {
        self.local("cuThreadExchangeStreamCaptureMode", |process| {
            Ok(std::mem::replace(&mut process.thread().capture_mode, mode))
        })
    }

    unsafe fn release(&self, object: Object) -> Result<()> {
        let call = match object {
            Object::PrimaryContext { .. } => "cuDevicePrimaryCtxRelease",
            Object::Physical(_) => "cuMemRelease",
            Object::AddressRange { .. } => "cuMemAddressFree",
            Object::Mapping { .. } => "cuMemUnmap",
            Object::Legacy(_) | Object::PoolPointer(_) => "cuMemFree",
            Object::LegacyImport(_) => "cuIpcCloseMemHandle",
            Object::Pool(_) => "cuMemPoolDestroy",
            Object::Pinned(_) => "cuMemHostUnregister",
            Object::Module(_) => "cuModuleUnload",
            Object::Stream(_) => "cuStreamDestroy",
            Object::Event(_) => "cuEventDestroy",
        };
        if let Some((_, hook)) = self.with(|process| process.hook.filter(|hook| hook.0 == call)) {
            hook();
        }
        self.undo(call, |state| state.release(self.index, object))
    }

    fn pointer_attributes(&self, address: u64) -> Result<PointerAttributes> {
        self.global("cuPointerGetAttributes", |state| {
            let Ok((_, region)) = state.processes[self.index].region(address) else {
                return Ok(PointerAttributes::default());
            };
            let memory = &state.memories[region.memory];
            Ok(PointerAttributes {
                known: true,
                managed: memory.source == Source::Managed,
                legacy_ipc: memory.source == Source::Legacy,
                ordinal: if let MemLocation::Device(ordinal) = memory.location {
                    ordinal
                } else {
                    0
                },
                buffer_id: region.memory as u64,
                pool: region.pool,
                handle_types: memory.types,
            })
        })
    }

    fn allocation_range(&self, address: u64) -> Result<(u64, usize)> {
        self.global("cuMemGetAddressRange", |state| {
            state.processes[self.index].current()?;
            let (base, region) = state.processes[self.index].region(address)?;
            let on_host =
                matches!(state.memories[region.memory].location, MemLocation::HostNuma(_));
            Ok((if on_host { 0 } else { base }, region.bytes))
        })
    }

    fn mapping_range(&self, address: u64) -> Result<(u64, usize)> {
        self.local("cuPointerGetAttributes", |process| {
            Ok(process.region(address).map_or((0, 0), |(base, region)| (base, region.bytes)))
        })
    }

    fn granularity(&self, _: PhysicalProperties) -> Result<usize> {
        self.local("cuMemGetAllocationGranularity", |_| Ok(GRANULE))
    }

    fn create_physical(&self, properties: PhysicalProperties, bytes: usize) -> Result<u64> {
        self.global("cuMemCreate", |state| {
            let PhysicalProperties { location, types, rdma } = properties;
            let machine = &state.processes[self.index].machine;
            let (has_imex, on_gpu) =
                (machine.imex_domain.is_some(), matches!(location, MemLocation::Device(_)));
            require(bytes > 0 && bytes.is_multiple_of(GRANULE), INVALID_VALUE)?;
            require(has_imex || !types.contains(ShareableType::Fabric), NOT_PERMITTED)?;
            require(!rdma || on_gpu && machine.rdma, INVALID_DEVICE)?;
            let (memory, _) = state.allocate(self.index, Source::Vmm, (location, types), bytes)?;
            state.memories[memory].rdma = rdma;
            Ok(state.processes[self.index].new_handle(physical, Some(memory)) as u64)
        })
    }

    fn retain_physical(&self, address: u64) -> Result<u64> {
        self.local("cuMemRetainAllocationHandle", |process| {
            let (address, &mut Region { bytes, .. }) = process.region(address)?;
            let memory = process.memory_of(Object::Mapping { address, bytes })?;
            Ok(process.new_handle(physical, Some(memory)) as u64)
        })
    }

    fn physical_properties(&self, handle: u64) -> Result<(Option<MemLocation>, HandleTypes)> {
        self.global("cuMemGetAllocationPropertiesFromHandle", |state| {
            let memory =
                &state.memories[state.processes[self.index].memory_of(Object::Physical(handle))?];
            Ok((Some(memory.location), memory.types))
        })
    }

    fn export_physical(&self, handle: u64, as_type: ShareableType) -> Result<Shareable> {
        self.export("cuMemExportToShareableHandle", Object::Physical(handle), as_type)
    }

    fn export_dma_buf(&self, address: u64, bytes: usize) -> Result<OwnedFd> {
        self.global("cuMemGetHandleForAddressRange", |state| {
            let (base, region) = state.processes[self.index].region(address)?;
            let (memory, end) = (region.memory, base + region.bytes as u64);
            let is_whole_pages = (address | bytes as u64).is_multiple_of(4096);
            require(is_whole_pages && address + bytes as u64 <= end, INVALID_VALUE)?;
            require(state.memories[memory].rdma, INVALID_VALUE)?;
            Ok(state.open_fd(memory))
        })
    }

    fn import_physical(&self, handle: &Shareable) -> Result<u64> {
        self.global("cuMemImportFromShareableHandle", |state| {
            let memory = state.import(self.index, handle, Source::Vmm)?;
            Ok(state.processes[self.index].new_handle(physical, Some(memory)) as u64)
        })
    }

    fn reserve(&self, bytes: usize) -> Result<u64> {
        self.local("cuMemAddressReserve", |process| {
            require(bytes > 0 && bytes.is_multiple_of(4096), INVALID_VALUE)?;
            require(bytes < 1 << 47, OUT_OF_MEMORY)?;
            let address = process.take_addresses(bytes);
            process.hold(Object::AddressRange { address, bytes }, None);
            Ok(address)
        })
    }

    fn map(&self, address: u64, bytes: usize, handle: u64) -> Result<()> {
        self.global("cuMemMap", |state| {
            let process = &mut state.processes[self.index];
            let (memory, end) =
                (process.memory_of(Object::Physical(handle))?, address + bytes as u64);
            let (&start, &length) =
                process.taken.range(..=address).next_back().ok_or(INVALID_VALUE)?;
            let free = process.region(address).is_err()
                && process.regions.range(address..end).next().is_none();
            require(free && end <= start + length as u64, INVALID_VALUE)?;
            require(address.is_multiple_of(GRANULE as u64), INVALID_VALUE)?;
            require(bytes == state.memories[memory].bytes, NOT_SUPPORTED)?;
            process.regions.insert(address, Region { memory, bytes, pool: 0, access: [].into() });
            process.hold(Object::Mapping { address, bytes }, Some(memory));
            Ok(())
        })
    }

    fn set_access(
        &self,
        address: u64,
        bytes: usize,
        to: MemLocation,
        access: Access,
    ) -> Result<()> {
        self.global("cuMemSetAccess", |state| {
            (address..address + bytes as u64).step_by(GRANULE).try_for_each(|address| {
                let memory = state.processes[self.index].region(address)?.1.memory;
                state.check_path(self.index, to, memory)?;
                state.processes[self.index].region(address)?.1.access.insert(to, access);
                Ok(())
            })
        })
    }

    fn alloc_legacy(&self, bytes: usize) -> Result<u64> {
        self.alloc("cuMemAlloc", Source::Legacy, bytes)
    }

    fn export_legacy(&self, base: u64) -> Result<Opaque> {
        self.export_pointer("cuIpcGetMemHandle", Object::Legacy(base))
    }

    fn import_legacy(&self, handle: &Opaque) -> Result<u64> {
        self.global("cuIpcOpenMemHandle", |state| {
            let (memory, device) =
                (state.still_owned(handle)?, state.processes[self.index].current()?);
            let Memory { owner, bytes, .. } = state.memories[memory];
            let scope = |at: usize| {
                (state.processes[at].machine.host, state.processes[at].machine.pid_namespace)
            };
            require(owner != self.index, INVALID_CONTEXT)?;
            require(scope(owner) == scope(self.index), INVALID_HANDLE)?;
            state.check_device_node(self.index, memory)?;
            state.check_path(self.index, device, memory)?;
            let process = &mut state.processes[self.index];
            let is_open =
                |region: &Region| region.memory == memory && region.access.contains_key(&device);
            let Some((&base, _)) = process.regions.iter().find(|(_, region)| is_open(region))
            else {
                return process.assign_address(Object::LegacyImport, (memory, bytes), 0);
            };
            process.hold(Object::LegacyImport(base), Some(memory));
            Ok(base)
        })
    }

    fn export_pool(&self, pool: usize, as_type: ShareableType) -> Result<Shareable> {
        self.export("cuMemPoolExportToShareableHandle", Object::Pool(pool), as_type)
    }

    fn import_pool(&self, handle: &Shareable) -> Result<usize> {
        self.global("cuMemPoolImportFromShareableHandle", |state| {
            let pool = state.import(self.index, handle, Source::Pool)?;
            Ok(state.processes[self.index].new_handle(Object::Pool, Some(pool)))
        })
    }

    fn set_pool_access(&self, pool: usize, ordinal: usize) -> Result<()> {
        self.local("cuMemPoolSetAccess", |process| {
            process.pool_access.push((pool, MemLocation::Device(ordinal)));
            Ok(())
        })
    }

    fn export_pool_pointer(&self, base: u64) -> Result<Opaque> {
        self.export_pointer("cuMemPoolExportPointer", Object::PoolPointer(base))
    }

    fn import_pool_pointer(&self, pool: usize, pointer: &Opaque) -> Result<u64> {
        self.global("cuMemPoolImportPointer", |state| {
            let memory = state.still_owned(pointer)?;
            let process = &mut state.processes[self.index];
            process.memory_of(Object::Pool(pool))?;
            if process.regions.values().any(|region| region.memory == memory) {
                state.violations.push("a pool pointer was imported twice".into());
            }
            process.assign_address(
                Object::PoolPointer,
                (memory, state.memories[memory].bytes),
                pool,
            )
        })
    }

    unsafe fn pin(&self, address: u64, _bytes: usize) -> Result<()> {
        self.local("cuMemHostRegister", |process| {
            process.current()?;
            process.hold(Object::Pinned(address), None);
            Ok(())
        })
    }

    fn pinned_device_address(&self, host_address: u64) -> Result<u64> {
        self.inert("cuMemHostGetDevicePointer").map(|()| host_address)
    }

    fn alloc_async(&self, _: RawStream, bytes: usize) -> Result<u64> {
        self.alloc("cuMemAllocAsync", Source::Pooled(DEFAULT_POOL), bytes)
    }

    unsafe fn free_async(&self, _: RawStream, address: u64) -> Result<()> {
        self.undo("cuMemFreeAsync", |state| state.release(self.index, Object::PoolPointer(address)))
    }

    unsafe fn copy_async(&self, _: RawStream, to: u64, from: u64, bytes: usize) -> Result<()> {
        if let Some(hardware) = &self.hardware {
            // SAFETY: the driver call has the same requirements as this function.
            return unsafe { hardware.copy(self, to, from, bytes) };
        }
        self.global("cuMemcpyAsync", |state| {
            // SAFETY: the caller guarantees that both ranges are valid.
            unsafe { state.copy(self.index, to, from, bytes) }
        })
    }

    unsafe fn fill_async(&self, _: RawStream, to: u64, byte: u8, bytes: usize) -> Result<()> {
        if let Some(hardware) = &self.hardware {
            // SAFETY: the driver call has the same requirements as this function.
            return unsafe { hardware.fill(self, to, byte, bytes) };
        }
        self.global("cuMemsetD8Async", |state| {
            // SAFETY: the caller guarantees that the range is valid.
            unsafe { state.fill(self.index, to, byte, bytes) }
        })
    }

    fn create_stream(&self, priority: i32) -> Result<usize> {
        let stream = self.create("cuStreamCreateWithPriority", Object::Stream)?;
        self.with(|process| process.urgent_streams.extend((priority < 0).then_some(stream)));
        Ok(stream)
    }

    fn synchronize_stream(&self, _: RawStream) -> Result<()> {
        if let Some(hardware) = &self.hardware {
            return hardware.wait(self, true).map(drop);
        }
        self.inert("cuStreamSynchronize")
    }

    fn is_stream_idle(&self, _: RawStream) -> Result<bool> {
        if let Some(hardware) = &self.hardware {
            return hardware.wait(self, false);
        }
        self.inert("cuStreamQuery").map(|()| true)
    }

    fn is_capturing(&self, RawStream(stream): RawStream) -> Result<bool> {
        self.global("cuStreamIsCapturing", |state| {
            let process = &state.processes[self.index];
            if stream != 0 && !process.objects.contains_key(&Object::Stream(stream)) {
                state.violations.push("a stream was used after its end".into());
            }
            Ok(process.capture.is_some())
        })
    }

    fn create_event(&self) -> Result<usize> {
        self.create("cuEventCreate", Object::Event)
    }

    fn record_event(&self, _: usize, _: RawStream) -> Result<()> {
        self.inert("cuEventRecord")
    }

    fn wait_event(&self, _: usize, _: RawStream) -> Result<()> {
        self.inert("cuStreamWaitEvent")
    }

    fn load_module(&self, _: &[u8]) -> Result<usize> {
        if self.with(|process| process.machine.old_driver) {
            return self.local("cuModuleLoadData", |_| Err(INVALID_IMAGE));
        }
        self.create("cuModuleLoadData", Object::Module)
    }

    fn function(&self, module: usize, name: &CStr) -> Result<usize> {
        if let Some(hardware) = &self.hardware {
            return hardware.function(self, name);
        }
        self.inert("cuModuleGetFunction").map(|()| module)
    }

    fn load_function(&self, _: usize) -> Result<()> {
        self.inert("cuFuncLoad")
    }

    fn allow_shared_bytes(&self, _: usize, _: usize) -> Result<()> {
        self.inert("cuFuncSetAttribute")
    }

    unsafe fn launch(
        &self,
        function: usize,
        launch: Launch,
        argument: *const c_void,
    ) -> Result<()> {
        let accepted = self.with(|process| process.accept(launch));
        accepted.map_err(|code| Error::Driver { call: "cuLaunchKernelEx", code })?;
        if let Some(hardware) = &self.hardware {
            // SAFETY: the driver call has the same requirements as this function.
            return unsafe { hardware.launch(self, function, launch, argument) };
        }
        self.inert("cuLaunchKernelEx")
    }
}
