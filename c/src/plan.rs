//! Plans, and their tables.

use std::ffi::c_void;

use ferro_ep::PlanSpec;

use crate::handles::{ferro_ep_buffer, ferro_ep_plan, with_buffer};
use crate::pointers::{Growing, fill, if_set, output, read, write};
use crate::status::{Result, ferro_ep_status, invalid, unknown};
use crate::tensor::{dtype_code, ferro_ep_tensor};

/// The shape of a plan. The ranks agree on all but `max_tokens`, `row_budget` and `leaves_padding`.
#[repr(C)]
pub struct ferro_ep_plan_spec {
    /// `sizeof` this structure.
    pub size: usize,
    /// The experts of all ranks together. Each rank has a consecutive share.
    pub experts: usize,
    /// The experts that a token names.
    pub topk: usize,
    /// One row for each token and rank, ordered by source rank and token. By default there is one
    /// for each slot, ordered by expert, source rank, token and slot.
    pub is_compact: bool,
    /// Padding rows are undefined rather than zero, which speeds up decoding.
    pub leaves_padding: bool,
    /// Pads each expert's rows to a multiple of this.
    pub expert_alignment: usize,
    /// Starts local expert `e` at row `e * expert_capacity`.
    pub expert_capacity: usize,
    /// The most tokens that this rank routes with the plan. By default the common limit.
    pub max_tokens: usize,
    /// The most that any rank does, which chooses the protocol. By default the buffer's limit.
    pub common_max_tokens: usize,
    /// The most rows that this rank receives. By default the worst case.
    pub row_budget: usize,
}

// SAFETY: see its fields.
unsafe impl Growing for ferro_ep_plan_spec {}

unsafe fn spec_of(given: *const ferro_ep_plan_spec) -> Result<PlanSpec> {
    // SAFETY: by the header's contract.
    let it = unsafe { read("the spec", given) }?;
    let new = if it.is_compact { PlanSpec::compact } else { PlanSpec::expert_major };
    let mut spec = new(it.experts, it.topk).zero_padding(!it.leaves_padding);
    let mut set = |value, setter: fn(PlanSpec, usize) -> PlanSpec| {
        spec = if_set(value).map_or(spec, |value| setter(spec, value));
    };
    set(it.expert_alignment, PlanSpec::expert_alignment);
    set(it.expert_capacity, PlanSpec::expert_capacity);
    set(it.max_tokens, PlanSpec::max_tokens);
    set(it.common_max_tokens, PlanSpec::common_max_tokens);
    set(it.row_budget, PlanSpec::row_budget);
    Ok(spec)
}

/// What `ferro_ep_get_plan_info` fills in.
#[repr(C)]
pub struct ferro_ep_plan_info {
    /// `sizeof` this structure.
    pub size: usize,
    /// The memory that the plan takes.
    pub bytes: usize,
    /// The most rows that this rank can receive with it.
    pub row_budget: usize,
    /// The first of this rank's experts.
    pub first_expert: usize,
    /// How many it has.
    pub local_experts: usize,
}

// SAFETY: see its fields.
unsafe impl Growing for ferro_ep_plan_info {}

/// Describes this rank's plans of a shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_get_plan_info(
    buffer: *mut ferro_ep_buffer,
    spec: *const ferro_ep_plan_spec,
    info: *mut ferro_ep_plan_info,
) -> ferro_ep_status {
    // SAFETY: by the header's contract.
    with_buffer(buffer, |open| unsafe {
        let (buffer, spec) = (&open.buffer, spec_of(spec)?);
        let (layout, experts) =
            (buffer.plan_layout(spec)?, spec.local_experts(buffer.rank(), buffer.ranks()));
        let (bytes, row_budget) = (layout.bytes, layout.row_budget);
        let (first_expert, local_experts) = (experts.start, experts.len());
        write(
            "the info",
            info,
            ferro_ep_plan_info { size: 0, bytes, row_budget, first_expert, local_experts },
        )
    })
}

/// Creates a plan, which can be routed any number of times.
///
/// With a null `memory` it allocates. Otherwise the plan lies there, in as many bytes as its info
/// says, and the call is safe during a graph capture.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_create_plan(
    buffer: *mut ferro_ep_buffer,
    spec: *const ferro_ep_plan_spec,
    memory: *mut c_void,
    plan: *mut *mut ferro_ep_plan,
) -> ferro_ep_status {
    // SAFETY: as documented above, and by the header's contract.
    with_buffer(buffer, |open| unsafe {
        output("the plan's output", plan, || {
            let spec = spec_of(spec)?;
            let plan = match memory.is_null() {
                true => open.buffer.plan(spec),
                false => open.buffer.plan_at(spec, memory as u64, None),
            };
            Ok(open.plans.insert(plan?))
        })
    })
}

/// Frees a plan. Calls on it may be in flight, but a graph does not keep it alive.
#[unsafe(no_mangle)]
pub extern "C" fn ferro_ep_destroy_plan(
    buffer: *mut ferro_ep_buffer,
    plan: *mut ferro_ep_plan,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        if open.pending.values().any(|pending| pending.1 == plan.addr()) {
            return Err(invalid("a call on the plan is pending", "finish it first"));
        }
        open.plans.remove(plan).map(drop)
    })
}

/// One of a routed plan's tensors. They are read-only, and ready in stream order.
pub type ferro_ep_table = u32;
/// I32 `[1, 1]`: the rows that were routed to this rank, padding included.
pub const FERRO_EP_TABLE_ROW_COUNT: ferro_ep_table = 1;
/// I32 `[1, 1]`: 0, or the rows that a budget lacks.
pub const FERRO_EP_TABLE_OVERFLOW: ferro_ep_table = 2;
/// I32 `[local experts, 1]`: the slots that name each expert.
pub const FERRO_EP_TABLE_EXPERT_COUNTS: ferro_ep_table = 3;
/// I32 `[local experts, 1]`: the row at which each expert's aligned rows end.
pub const FERRO_EP_TABLE_EXPERT_OFFSETS: ferro_ep_table = 4;
/// I32 `[row budget, topk]`, of a compact plan: each slot's local expert, or -1.
pub const FERRO_EP_TABLE_TOPK_IDX: ferro_ep_table = 5;
/// F32 `[row budget, 1]`, or `[row budget, topk]` if the plan is compact: the received weights.
pub const FERRO_EP_TABLE_WEIGHTS: ferro_ep_table = 6;

/// Describes one of a plan's tables.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_get_table(
    buffer: *mut ferro_ep_buffer,
    plan: *mut ferro_ep_plan,
    table: ferro_ep_table,
    tensor: *mut ferro_ep_tensor,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        let plan = open.plans.get(plan)?;
        let view = match table {
            FERRO_EP_TABLE_ROW_COUNT => plan.row_count(),
            FERRO_EP_TABLE_OVERFLOW => plan.overflow(),
            FERRO_EP_TABLE_EXPERT_COUNTS => plan.expert_counts(),
            FERRO_EP_TABLE_EXPERT_OFFSETS => plan.expert_offsets(),
            FERRO_EP_TABLE_TOPK_IDX => plan.topk_idx().ok_or_else(|| {
                invalid("only a compact plan has ids", "use the experts' offsets instead")
            })?,
            FERRO_EP_TABLE_WEIGHTS => plan.weights(),
            other => return Err(unknown("the table", other)),
        };
        // All these tables are contiguous.
        let [rows, columns] = view.shape();
        let found = ferro_ep_tensor {
            size: 0,
            data: view.address() as *mut c_void,
            dtype: dtype_code(view.dtype()),
            on_host: false,
            rows,
            columns,
            row_stride: columns,
            column_stride: 1,
        };
        // SAFETY: by the header's contract.
        unsafe { write("the tensor", tensor, found) }
    })
}

/// Waits as `ferro_ep_synchronize` does, and reads the rows that a routed plan's output needs. It
/// also writes the slots of the first `experts` local experts, unless `per_expert` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_get_counts(
    buffer: *mut ferro_ep_buffer,
    plan: *mut ferro_ep_plan,
    rows: *mut usize,
    per_expert: *mut usize,
    experts: usize,
) -> ferro_ep_status {
    // SAFETY: by the header's contract.
    with_buffer(buffer, |open| unsafe {
        output("the rows' output", rows, || {
            let counts = open.buffer.counts(open.plans.get(plan)?)?;
            fill(per_expert, experts, counts.per_expert);
            Ok(counts.rows)
        })
    })
}
