//! Levelling the load with replicas of hot experts.

use ferro_ep::Balance;

use crate::handles::{ferro_ep_balancer, ferro_ep_buffer, with_buffer};
use crate::pointers::{if_set, output};
use crate::status::ferro_ep_status;
use crate::tensor::{Tensors, ferro_ep_tensor};

/// Allocates the working memory for a model of so many logical `experts`. All layers can share it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_create_balancer(
    buffer: *mut ferro_ep_buffer,
    experts: usize,
    balancer: *mut *mut ferro_ep_balancer,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        let create = || Ok(open.balancers.insert(open.buffer.balancer(experts)?));
        // SAFETY: by the header's contract.
        unsafe { output("the balancer's output", balancer, create) }
    })
}

/// Frees it.
#[unsafe(no_mangle)]
pub extern "C" fn ferro_ep_destroy_balancer(
    buffer: *mut ferro_ep_buffer,
    balancer: *mut ferro_ep_balancer,
) -> ferro_ep_status {
    with_buffer(buffer, |open| open.balancers.remove(balancer).map(drop))
}

/// Chooses replicas that level this batch's load within each NVLink domain, and gives each slot of
/// `topk_idx` a physical expert in I32 `physical_idx`. A rank's physical experts are its own and then
/// its spares. `mapping`, I32 `[ranks of this domain, spares]`, gets each spare's expert, or -1.
///
/// If `is_exact`, no rank gets more than the mean, and each needs as many spares as it has experts.
/// Otherwise a replica must take `min_rows` off a rank: by default, 1/64 of the mean.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_plan_replicas(
    buffer: *mut ferro_ep_buffer,
    balancer: *mut ferro_ep_balancer,
    is_exact: bool,
    min_rows: usize,
    topk_idx: *const ferro_ep_tensor,
    physical_idx: *const ferro_ep_tensor,
    mapping: *const ferro_ep_tensor,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        // SAFETY: by the header's contract.
        let tensors = unsafe { Tensors::of(&open.buffer) };
        Ok(open.buffer.plan_replicas(
            open.balancers.get(balancer)?,
            if is_exact { Balance::Exact } else { Balance::Near { min_rows: if_set(min_rows) } },
            tensors.input("topk_idx", topk_idx)?,
            tensors.output("physical_idx", physical_idx)?,
            tensors.output("mapping", mapping)?,
        )?)
    })
}

/// The same for the caller's `placement`: I32 `[ranks, physical experts of a rank]`, with the logical
/// expert of each, or -1. An expert's slots are split evenly among its copies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_place(
    buffer: *mut ferro_ep_buffer,
    balancer: *mut ferro_ep_balancer,
    placement: *const ferro_ep_tensor,
    topk_idx: *const ferro_ep_tensor,
    physical_idx: *const ferro_ep_tensor,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        // SAFETY: by the header's contract.
        let tensors = unsafe { Tensors::of(&open.buffer) };
        Ok(open.buffer.place(
            open.balancers.get(balancer)?,
            tensors.input("placement", placement)?,
            tensors.input("topk_idx", topk_idx)?,
            tensors.output("physical_idx", physical_idx)?,
        )?)
    })
}

/// Fills this rank's `spares`, `[spares, elements]`, from the owners' `weights`, `[own experts,
/// elements]`. Call it once for each tensor of an expert.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_copy_weights(
    buffer: *mut ferro_ep_buffer,
    weights: *const ferro_ep_tensor,
    spares: *const ferro_ep_tensor,
    mapping: *const ferro_ep_tensor,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        // SAFETY: by the header's contract.
        let tensors = unsafe { Tensors::of(&open.buffer) };
        Ok(open.buffer.copy_weights(
            tensors.input("weights", weights)?,
            tensors.output("spares", spares)?,
            tensors.input("mapping", mapping)?,
        )?)
    })
}

/// Its backward pass: adds the gradients in all ranks' `spares` to the owners' `gradients`, in F32
/// and in a fixed order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_sum_gradients(
    buffer: *mut ferro_ep_buffer,
    gradients: *const ferro_ep_tensor,
    spares: *const ferro_ep_tensor,
    mapping: *const ferro_ep_tensor,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        // SAFETY: by the header's contract.
        let tensors = unsafe { Tensors::of(&open.buffer) };
        Ok(open.buffer.sum_gradients(
            tensors.output("gradients", gradients)?,
            tensors.input("spares", spares)?,
            tensors.input("mapping", mapping)?,
        )?)
    })
}
