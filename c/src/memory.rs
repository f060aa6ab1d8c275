//! Memory that the buffer allocates, and memory that it shares for the caller.

use std::ffi::c_void;

use ferro_ep::{DType, Memory};

use crate::group::{Group, ferro_ep_group, with_group};
use crate::handles::{Open, ferro_ep_buffer, ferro_ep_region, with_buffer};
use crate::pointers::output;
use crate::status::{ferro_ep_status, invalid};
use crate::tensor::{Tensors, ferro_ep_tensor};

/// Allocates memory of the buffer's backend. If it `is_shared`, it comes from the heap, where peers
/// read and write rows in place. That is faster, and changes no result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_alloc(
    buffer: *mut ferro_ep_buffer,
    bytes: usize,
    is_shared: bool,
    data: *mut *mut c_void,
) -> ferro_ep_status {
    let memory = if is_shared { Memory::Shared } else { Memory::Ordinary };
    with_buffer(buffer, |open| {
        let allocate = || {
            // Each allocation needs an address of its own.
            let tensor = open.buffer.alloc([bytes.max(1), 1], DType::U8, memory)?;
            let address = tensor.view().address();
            open.allocations.insert(address, tensor);
            Ok(address as *mut c_void)
        };
        // SAFETY: by the header's contract.
        unsafe { output("the data's output", data, allocate) }
    })
}

/// Frees an allocation. Calls on it may be in flight, but none may be pending.
#[unsafe(no_mangle)]
pub extern "C" fn ferro_ep_free(
    buffer: *mut ferro_ep_buffer,
    data: *mut c_void,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        open.allocations.remove(&(data as u64)).map(drop).ok_or_else(|| {
            invalid(format!("{data:p} is no allocation of this buffer"), "free each one once")
        })
    })
}

/// Copies a contiguous tensor in stream order. If either side is on the host, it waits as
/// `ferro_ep_synchronize` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_copy(
    buffer: *mut ferro_ep_buffer,
    from: *const ferro_ep_tensor,
    to: *const ferro_ep_tensor,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        // SAFETY: by the header's contract.
        let tensors = unsafe { Tensors::of(&open.buffer) };
        Ok(open.buffer.copy(tensors.input("from", from)?, tensors.output("to", to)?)?)
    })
}

/// Adds memory for shared allocations. Existing ones stay where they are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_grow_heap(
    buffer: *mut ferro_ep_buffer,
    group: *const ferro_ep_group,
    extra_bytes: usize,
) -> ferro_ep_status {
    // SAFETY: by the header's contract.
    unsafe {
        with_group(buffer, group, |open, group| Ok(open.buffer.grow_heap(group, extra_bytes)?))
    }
}

/// Gives back the added memory that no rank uses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_shrink_heap(
    buffer: *mut ferro_ep_buffer,
    group: *const ferro_ep_group,
) -> ferro_ep_status {
    // SAFETY: by the header's contract.
    unsafe { with_group(buffer, group, |open, group| Ok(open.buffer.shrink_heap(group)?)) }
}

/// Lets peers read and write rows in place in the caller's own memory. Each rank gives a range, which
/// may be empty, and keeps it allocated until it is unregistered or the buffer is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_register(
    buffer: *mut ferro_ep_buffer,
    group: *const ferro_ep_group,
    data: *mut c_void,
    bytes: usize,
    region: *mut *mut ferro_ep_region,
) -> ferro_ep_status {
    // SAFETY: as documented above, and by the header's contract.
    unsafe {
        with_group(buffer, group, |open, group| {
            output("the region's output", region, || {
                Ok(open.regions.insert(open.buffer.register(group, data as u64, bytes)?))
            })
        })
    }
}

/// Makes registered memory ordinary again. A null `region` stands for all, including those that were
/// registered before this rank joined. Graphs that use the memory must not be replayed.
///
/// The handle ends even if the call fails. A null `region` then still reaches the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_unregister(
    buffer: *mut ferro_ep_buffer,
    group: *const ferro_ep_group,
    region: *mut ferro_ep_region,
) -> ferro_ep_status {
    let unregister = |open: &mut Open, group: &Group| {
        let regions = if region.is_null() {
            open.regions.clear();
            open.buffer.regions()
        } else {
            vec![open.regions.remove(region)?]
        };
        Ok(regions.into_iter().try_for_each(|region| open.buffer.unregister(group, region))?)
    };
    // SAFETY: by the header's contract.
    unsafe { with_group(buffer, group, unregister) }
}
