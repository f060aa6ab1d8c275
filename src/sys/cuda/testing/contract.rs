//! The rules that the fake enforces, checked on both it and the real driver.
//!
//! Where they disagree the real driver is right, and the fake must change.

use std::fmt::Debug;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::LazyLock;

use super::application::{Foreign, GRANULE, on_fake_and_gpu};
use super::fake::{Cluster, INVALID_CLUSTER_SIZE, Machine};
use crate::group::gather;
use crate::sys::cuda::api::{Driver, Launch, Object};
use crate::sys::cuda::owned::Owned;
use crate::sys::cuda::status::*;
use crate::sys::cuda::*;
use crate::{Error, Result};

const GPU: MemLocation = MemLocation::Device(0);
const FD: HandleTypes = HandleTypes(ShareableType::Fd as u32);
const FABRIC: HandleTypes = HandleTypes(ShareableType::Fabric as u32);

/// Kept open, since making a context is slow.
static REAL: LazyLock<Device> = LazyLock::new(|| Device::open(0).unwrap());

macro_rules! rules {
    ($(fn $name:ident($device:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn rule($device: &Device) $body

            #[test]
            fn fake() {
                Cluster::of([Machine::default()]).run(|_, device| rule(device));
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                rule(&REAL);
            }
        }
    )*};
}

#[track_caller]
fn code<T>(result: Result<T>) -> u32 {
    match result {
        Err(Error::Driver { code, .. }) => code,
        other => panic!("expected a driver error, got {:?}", other.map(drop)),
    }
}

fn granule(device: &Device) -> Physical {
    Physical::create(device, GPU, FD, GRANULE).unwrap()
}

fn closes_on_exec(handle: Shareable) -> bool {
    let Shareable::Fd(fd) = handle else { panic!("not an fd") };
    nix::fcntl::fcntl(&fd, nix::fcntl::FcntlArg::F_GETFD).unwrap() & nix::libc::FD_CLOEXEC != 0
}

fn release(device: &Device, object: Object) -> Result<()> {
    // SAFETY: the tests pass only ranges that the driver must refuse.
    device.call(|driver| unsafe { driver.release(object) })
}

rules! {
    fn physical_memory_comes_in_whole_granules(device) {
        assert_eq!(device.granularity(GPU, FD).unwrap(), GRANULE);
        for bytes in [0, GRANULE - 4096, GRANULE + 4096] {
            assert_eq!(code(Physical::create(device, GPU, FD, bytes)), INVALID_VALUE);
        }
        assert_eq!(code(Physical::create(device, GPU, FD, 1 << 41)), OUT_OF_MEMORY);
    }

    fn an_exported_fd_closes_on_exec(device) {
        assert!(closes_on_exec(granule(device).export(ShareableType::Fd).unwrap()));
    }

    fn handle_types_are_fixed_at_creation(device) {
        let private = Physical::create(device, GPU, HandleTypes(0), GRANULE).unwrap();
        assert_eq!(code(private.export(ShareableType::Fd)), INVALID_VALUE);
        assert_eq!(granule(device).properties().unwrap(), (Some(GPU), FD));
    }

    fn fabric_is_claimed_but_needs_a_channel(device) {
        let permitted = matches!(device.imex(), Imex::Channel(_));
        let created = Physical::create(device, GPU, FABRIC, GRANULE);
        assert_eq!(created.is_ok(), permitted && device.claims_fabric());
        if device.claims_fabric() && !permitted {
            assert_eq!(code(created), NOT_PERMITTED);
            // A pool gets further: it allocates, and must survive the refusal of its export.
            let pooled = Foreign::pooled(device, FABRIC, 512, 1);
            let pool = Pool::of(device, &device.pointer_attributes(pooled[0].address).unwrap());
            assert_eq!(code(pool.export(ShareableType::Fabric)), NOT_PERMITTED);
        }
    }

    fn vmm_and_legacy_memory_can_be_registered_with_a_nic(device) {
        for memory in [Foreign::vmm(device, GPU, FD, 1), Foreign::legacy(device, GRANULE)] {
            assert_eq!(device.is_rdma_capable(memory.address), device.supports_rdma());
        }
    }

    fn whole_pages_of_vmm_memory_are_exported_as_a_dma_buf(device) {
        let memory = Foreign::vmm(device, GPU, FD, 1);
        let dma_buf = device.export_dma_buf(memory.address, GRANULE).unwrap();
        assert!(closes_on_exec(Shareable::Fd(dma_buf.into())));
        assert_eq!(code(device.export_dma_buf(memory.address + 16, 4096)), INVALID_VALUE);
    }

    fn a_thread_has_a_current_device_only_while_it_has_a_context(device) {
        assert_eq!(device.driver().current_device().unwrap(), None);
        let current = device.call(|driver| driver.current_device());
        assert_eq!(current.unwrap(), Some(device.ordinal()));
    }

    fn nvml_counts_the_cores_of_all_sms(device) {
        let cores_per_sm = device.driver().nvml_core_count(device.uuid()).unwrap() / device.sm_count();
        assert_eq!(cores_per_sm, device.cores_per_sm());
        device.clique().unwrap();
    }

    fn a_gpu_is_not_its_own_peer_but_its_atomics_are_native(device) {
        assert_eq!(code(device.driver().native_atomics(0, 0)), INVALID_DEVICE);
        assert_eq!(device.has_native_atomics(device.uuid()), Ok(true));
    }

    fn a_mapping_needs_free_reserved_addresses(device) {
        let (physical, range) = (granule(device), AddressRange::reserve(device, GRANULE).unwrap());
        let mapping = Mapping::new(&physical, range.address(), GRANULE).unwrap();
        assert_eq!(code(Mapping::new(&physical, range.address(), GRANULE)), INVALID_VALUE);
        let address = range.address();
        drop((mapping, range));
        assert_eq!(code(Mapping::new(&physical, address, GRANULE)), INVALID_VALUE);
    }

    fn a_new_mapping_has_no_access(device) {
        let (physical, range) = (granule(device), AddressRange::reserve(device, GRANULE).unwrap());
        let grant = |access| device.set_access(range.address(), GRANULE, GPU, access);
        assert_eq!(code(grant(Access::ReadWrite)), INVALID_VALUE);
        for access in [Access::ReadWrite, Access::ReadOnly] {
            let _mapping = Mapping::new(&physical, range.address(), GRANULE).unwrap();
            assert_eq!(device.access(range.address(), GPU), None);
            grant(access).unwrap();
            assert_eq!(device.access(range.address(), GPU), Some(access));
        }
    }

    fn ranges_and_mappings_are_released_whole(device) {
        let range = AddressRange::reserve(device, 2 * GRANULE).unwrap();
        let (address, bytes) = (range.address(), GRANULE);
        assert_eq!(code(release(device, Object::AddressRange { address, bytes })), INVALID_VALUE);
        let physical = Physical::create(device, GPU, FD, 2 * GRANULE).unwrap();
        let _mapping = Mapping::new(&physical, address, 2 * GRANULE).unwrap();
        assert_eq!(code(release(device, Object::Mapping { address, bytes })), INVALID_VALUE);
    }

    fn memory_lasts_until_its_last_mapping_handle_and_fd_go(device) {
        let range = AddressRange::reserve(device, GRANULE).unwrap();
        let Ok(handle) = granule(device).export(ShareableType::Fd) else { panic!("no export") };
        let physical = Physical::import(device, &handle).unwrap();
        let mapping = Mapping::new(&physical, range.address(), GRANULE).unwrap();
        drop((physical, handle));
        let retained = Physical::behind(device, range.address() + 100).unwrap().unwrap();
        drop(mapping);
        let held = device.free_bytes();
        drop(retained);
        assert!(device.free_bytes() >= held + GRANULE);
    }

    fn the_range_query_covers_one_mapping(device) {
        let memory = Foreign::vmm(device, GPU, FD, 3);
        let second = memory.address + GRANULE as u64;
        assert_eq!(device.allocation_range(second + 5).unwrap(), (second, GRANULE));
        let pooled = Foreign::pooled(device, FD, 1024, 2);
        assert_eq!(device.allocation_range(pooled[1].address + 5).unwrap(), (pooled[1].address, 1024));
    }

    fn host_numa_memory_has_a_mapping_range_but_no_allocation_range(device) {
        let memory = Foreign::vmm(device, MemLocation::HostNuma(device.numa_node().unwrap()), FD, 3);
        let second = memory.address + GRANULE as u64;
        assert_eq!(device.mapping_range(second + 5).unwrap(), (second, GRANULE));
        assert_ne!(device.allocation_range(second + 5).unwrap(), (second, GRANULE));
    }

    fn attributes_tell_the_kinds_apart(device) {
        let look = |memory: &Foreign| {
            let found = device.pointer_attributes(memory.address + 8).unwrap();
            assert!(found.known);
            let is_vmm = found.pool == 0 && Physical::behind(device, memory.address).unwrap().is_some();
            (found.legacy_ipc, found.pool != 0, is_vmm, found.handle_types)
        };
        assert_eq!(look(&Foreign::legacy(device, GRANULE)), (true, false, false, HandleTypes(0)));
        assert_eq!(look(&Foreign::vmm(device, GPU, FD, 1)), (false, false, true, FD));
        assert_eq!(look(&Foreign::pooled(device, FD, 512, 1)[0]), (false, true, false, FD));
        assert_eq!(look(&Foreign::from_default_pool(device, 512)), (false, true, false, HandleTypes(0)));
        assert!(!device.pointer_attributes(&raw const *device as u64).unwrap().known);
    }

    fn a_recycled_address_has_a_new_buffer_id(device) {
        let id = |memory: Foreign| device.pointer_attributes(memory.address).unwrap().buffer_id;
        differ(|| id(Foreign::legacy(device, GRANULE)));
        differ(|| id(Foreign::vmm(device, GPU, FD, 1)));
        differ(|| id(Foreign::from_default_pool(device, 512)));
    }

    fn legacy_handles_are_for_legacy_memory_in_other_processes(device) {
        let memory = Foreign::legacy(device, GRANULE);
        let handle = device.export_legacy(memory.address).unwrap();
        assert_eq!(code(Pointer::import_legacy(device, &handle)), INVALID_CONTEXT);
        let vmm = Foreign::vmm(device, GPU, FD, 1);
        assert_eq!(code(device.export_legacy(vmm.address)), INVALID_VALUE);
    }

    fn legacy_allocation_needs_a_context(device) {
        assert_eq!(code(device.driver().alloc_legacy(512)), INVALID_CONTEXT);
    }

    fn the_default_pool_cannot_be_exported(device) {
        let memory = Foreign::from_default_pool(device, 512);
        let pool = Pool::of(device, &device.pointer_attributes(memory.address).unwrap());
        assert_eq!(code(pool.export(ShareableType::Fd)), INVALID_VALUE);
    }

    fn device_memory_cannot_be_granted_to_the_host(device) {
        let memory = Foreign::vmm(device, GPU, FD, 1);
        let host = MemLocation::HostNuma(device.numa_node().unwrap());
        assert_eq!(code(device.set_access(memory.address, GRANULE, host, Access::ReadWrite)), NOT_SUPPORTED);
    }

    fn streams_order_fills_and_copies_into_zeroed_pinned_memory(device) {
        let (first, second) = (OwnedStream::new(device).unwrap(), OwnedStream::new(device).unwrap());
        let (event, pinned) = (Event::new(device).unwrap(), PinnedMemory::new(device, 4).unwrap());
        let scratch = device.alloc_async(first.raw(), 512).unwrap();
        // SAFETY: both allocations outlive the work, which has ended before the read.
        let seen = unsafe {
            device.fill_async(first.raw(), scratch, 7, 512).unwrap();
            event.record(first.raw()).unwrap();
            event.make_wait(second.raw()).unwrap();
            device.copy_async(second.raw(), pinned.device_address(), scratch, 3).unwrap();
            device.free_async(second.raw(), scratch).unwrap();
            device.synchronize_stream(second.raw()).unwrap();
            pinned.host_ptr().cast::<[u8; 4]>().read()
        };
        assert_eq!(seen, [7, 7, 7, 0]);
        assert!(!device.is_capturing(first.raw()).unwrap());
    }

    fn only_an_even_grid_starts_in_pairs(device) {
        const PTX: &[u8] = b".version 7.0\n.target sm_80\n.address_size 64
            .visible .entry idle(.param .u64 unused) { ret; }\0";
        let (is_hopper, stream) = (device.compute_capability().0 >= 9, OwnedStream::urgent(device).unwrap());
        let module = Owned::new(device, Object::Module, |driver| driver.load_module(PTX)).unwrap();
        let launch = |blocks| device.call(|driver| {
            let (stream, overlaps, is_remote, in_pairs) = (stream.raw(), false, true, true);
            let launch = Launch { stream, blocks, threads: 32, shared_bytes: 0, overlaps, is_remote, in_pairs };
            // SAFETY: the kernel takes one word, and touches nothing.
            unsafe { driver.launch(driver.function(module.raw, c"idle")?, launch, [0_u64].as_ptr().cast()) }
        });
        assert_eq!(launch(4).is_ok(), is_hopper);
        assert!(!is_hopper || code(launch(3)) == INVALID_CLUSTER_SIZE);
        device.synchronize_stream(stream.raw()).unwrap();
    }
}

#[track_caller]
fn differ<T: PartialEq + Debug>(make: impl Fn() -> T) {
    assert_ne!(make(), make());
}

on_fake_and_gpu! {
    fn reopening_a_legacy_handle_counts_references(2, group, device) {
        let memory = Foreign::legacy(device, GRANULE);
        let handles = gather(group, "handles", device.export_legacy(memory.address)).unwrap();
        let open = || Pointer::import_legacy(device, &handles[1 - group.rank()]).unwrap();
        let (first, second) = (open(), open());
        let address = first.address();
        assert_eq!(second.address(), address);
        first_release_error(|| drop(first)).unwrap();
        assert!(device.pointer_attributes(address).unwrap().known);
        first_release_error(|| drop(second)).unwrap();
        assert!(!device.pointer_attributes(address).unwrap().known);
        group.all_gather(&[]).unwrap();
    }
}

#[test]
fn the_fake_flags_a_free_under_an_importer_and_a_leak() {
    let cluster = Cluster::of(vec![Machine::default(); 2]);
    let [owner, importer] = [0, 1].map(|index| cluster.processes[index].open(0).unwrap());
    let memory = Foreign::legacy(&owner, GRANULE);
    let handle = owner.export_legacy(memory.address).unwrap();
    let _import = Pointer::import_legacy(&importer, &handle).unwrap();
    drop(memory);
    assert!(cluster.take_violations()[0].contains("freed under an importer"));
    assert!(cluster.ledger().iter().any(|entry| entry.contains("LegacyImport")));
}

#[test]
fn a_build_without_kernels_refuses_before_it_calls_the_driver() {
    let error = libcuda::Libcuda.load_module(&[]).unwrap_err().to_string();
    assert!(error.contains("without nvcc") && error.contains("CUDA_HOME"), "{error}");
}

#[test]
fn an_export_that_writes_nothing_is_not_fd_zero() {
    assert_eq!(code(libcuda::exported(ShareableType::Fd, |_| Ok(()))), INVALID_HANDLE);
}

#[test]
fn an_export_closes_on_exec_whatever_the_driver_chose() {
    let exported = libcuda::exported(ShareableType::Fd, |to| {
        let inheritable = nix::unistd::dup(std::io::stderr()).unwrap();
        // SAFETY: an export of an fd points to space for one.
        unsafe { to.cast::<RawFd>().write(inheritable.into_raw_fd()) };
        Ok(())
    });
    assert!(closes_on_exec(exported.unwrap()));
}

#[test]
fn a_status_newer_than_the_bindings_is_an_ordinary_error() {
    assert!(entry::check("cuInit", 123_456).unwrap_err().to_string().contains("CUDA error 123456"));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_kernel_takes_a_struct_and_outlives_its_module() {
    const PTX: &str = ".version 7.0\n.target sm_80\n.address_size 64
        .visible .entry store(.param .align 8 .b8 argument[16]) {
            .reg .b64 %to, %value;
            ld.param.u64 %to, [argument];
            ld.param.u64 %value, [argument+8];
            st.u64 [%to], %value;
            ret;
        }\0";
    let shared = REAL.max_shared_bytes_per_block();
    let kernel = Module::load(&REAL, PTX.as_bytes()).unwrap().kernel(c"store", shared).unwrap();
    let (stream, pinned) = (OwnedStream::new(&REAL).unwrap(), PinnedMemory::new(&REAL, 8).unwrap());
    // SAFETY: the argument is the kernel's two words, and the store has ended before the read.
    let stored = unsafe {
        kernel.launch(stream.raw(), 1, 1, shared as u32, &[pinned.device_address(), 42]).unwrap();
        REAL.synchronize_stream(stream.raw()).unwrap();
        pinned.host_ptr().cast::<u64>().read()
    };
    assert_eq!(stored, 42);
    assert_eq!(entry::find("cuNoSuchFunction"), None);
}
