//! Losing ranks, taking new ones, and giving the memory back for a while.

use ferro_ep::Buffer;

use crate::buffer::{ferro_ep_config, set_up};
use crate::group::{Group, ferro_ep_group, with_group};
use crate::handles::{Open, ferro_ep_buffer, with_buffer};
use crate::status::ferro_ep_status;
use crate::tensor::{Tensors, ferro_ep_tensor};

/// Carries on without `rank`: slots that name its experts are skipped. All other ranks must do so
/// between the same two calls. If `is_dead`, its process has ended, and its memory is not touched.
#[unsafe(no_mangle)]
pub extern "C" fn ferro_ep_mask(
    buffer: *mut ferro_ep_buffer,
    rank: usize,
    is_dead: bool,
) -> ferro_ep_status {
    let mask = if is_dead { Buffer::mask_dead } else { Buffer::mask };
    with_buffer(buffer, |open| Ok(mask(&mut open.buffer, rank)?))
}

/// Sets I32 `[ranks, 1]` to 1 for each masked rank and to 0 for the others, as `ferro_ep_copy` would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_copy_masks(
    buffer: *mut ferro_ep_buffer,
    masks: *const ferro_ep_tensor,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        // SAFETY: by the header's contract.
        let tensors = unsafe { Tensors::of(&open.buffer) };
        Ok(open.buffer.copy_masks(tensors.output("masks", masks)?)?)
    })
}

/// Starts afresh with the ranks of `group`, even after a timeout or a mismatch. They keep their
/// numbers, and all others are masked. New processes take part with `ferro_ep_join`.
///
/// Allocations and graphs stay valid. Plans must be routed again, and pending calls end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_regroup(
    buffer: *mut ferro_ep_buffer,
    group: *const ferro_ep_group,
) -> ferro_ep_status {
    let regroup = |open: &mut Open, group: &Group| {
        Ok(open.buffer.regroup(group).map(|()| open.pending.clear())?)
    };
    // SAFETY: by the header's contract.
    unsafe { with_group(buffer, group, regroup) }
}

/// Makes this process `rank` of a buffer of `ranks` ranks. The group's other ranks call
/// `ferro_ep_regroup` or `ferro_ep_resume`. If all join, they create a buffer whose other ranks are
/// absent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_join(
    group: *const ferro_ep_group,
    config: *const ferro_ep_config,
    rank: usize,
    ranks: usize,
    buffer: *mut *mut ferro_ep_buffer,
) -> ferro_ep_status {
    // SAFETY: by the header's contract.
    unsafe {
        set_up(group, config, buffer, |group, config| Buffer::join(group, config, rank, ranks))
    }
}

/// Gives back the memory of the heap and of the staging, and keeps their addresses. It is refused
/// while any rank has a shared allocation, or a pending call of the low-latency protocol.
///
/// Until the buffer resumes, calls are refused. A graph's replay cannot be, and faults the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_suspend(
    buffer: *mut ferro_ep_buffer,
    group: *const ferro_ep_group,
) -> ferro_ep_status {
    // SAFETY: by the header's contract.
    unsafe { with_group(buffer, group, |open, group| Ok(open.buffer.suspend(group)?)) }
}

/// Maps new memory at those addresses, and regroups. Earlier graphs then replay rightly.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_resume(
    buffer: *mut ferro_ep_buffer,
    group: *const ferro_ep_group,
) -> ferro_ep_status {
    // SAFETY: by the header's contract.
    unsafe { with_group(buffer, group, |open, group| Ok(open.buffer.resume(group)?)) }
}
