//! The calls that move rows.

use ferro_ep::{Input, Output, Pending, Routing, ScaleFormat, Sum};

use crate::handles::{Table, ferro_ep_buffer, ferro_ep_pending, ferro_ep_plan, with_buffer};
use crate::pointers::{Growing, read, write};
use crate::status::{Result, ferro_ep_status, guarded, invalid, unknown};
use crate::tensor::{Tensors, dtype_code, ferro_ep_dtype, ferro_ep_tensor};

/// What dispatch quantizes to. The Rust crate's `ScaleFormat` defines the bits.
pub type ferro_ep_format = u32;
/// e4m3, with an F32 scale for each 128 channels.
pub const FERRO_EP_FORMAT_FP8: ferro_ep_format = 1;
/// The same, with scales that are powers of two.
pub const FERRO_EP_FORMAT_FP8_POWER_OF_TWO: ferro_ep_format = 2;
/// The same, with the exponents of four such scales in an I32.
pub const FERRO_EP_FORMAT_FP8_UE8M0: ferro_ep_format = 3;
/// e4m3, with an e8m0 scale for each 32 channels.
pub const FERRO_EP_FORMAT_MXFP8: ferro_ep_format = 4;
/// Two e2m1 values to a byte, with an e4m3 scale for each 16 channels.
pub const FERRO_EP_FORMAT_NVFP4: ferro_ep_format = 5;

/// How received scales lie. By default as their strides say.
pub type ferro_ep_scale_order = u32;
/// Column-major within each expert: `[local experts * scales of a row, expert_capacity]`.
pub const FERRO_EP_SCALES_BY_EXPERT: ferro_ep_scale_order = 1;
/// In the tiles of 128 rows and 4 columns that cuBLAS takes. The rows, or each expert's if the plan
/// has a capacity, are rounded up to whole tiles.
pub const FERRO_EP_SCALES_IN_TILES: ferro_ep_scale_order = 2;

fn format_of(format: ferro_ep_format) -> Result<ScaleFormat> {
    match format {
        FERRO_EP_FORMAT_FP8 => Ok(ScaleFormat::F32),
        FERRO_EP_FORMAT_FP8_POWER_OF_TWO => Ok(ScaleFormat::PowerOfTwo),
        FERRO_EP_FORMAT_FP8_UE8M0 => Ok(ScaleFormat::Ue8m0),
        FERRO_EP_FORMAT_MXFP8 => Ok(ScaleFormat::Mxfp8),
        FERRO_EP_FORMAT_NVFP4 => Ok(ScaleFormat::Nvfp4),
        other => Err(unknown("the format", other)),
    }
}

/// What `ferro_ep_get_format_info` fills in.
#[repr(C)]
pub struct ferro_ep_format_info {
    /// `sizeof` this structure.
    pub size: usize,
    /// The U8 columns of a quantized row.
    pub row_bytes: usize,
    /// The type of its scales.
    pub scale_dtype: ferro_ep_dtype,
    /// How many it has.
    pub scales: usize,
}

// SAFETY: see its fields.
unsafe impl Growing for ferro_ep_format_info {}

/// Describes a quantized row of `hidden` channels.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_get_format_info(
    format: ferro_ep_format,
    hidden: usize,
    info: *mut ferro_ep_format_info,
) -> ferro_ep_status {
    guarded(|| {
        let format = format_of(format)?;
        let ((dtype, scales), row_bytes) = (format.layout(hidden), format.row_bytes(hidden));
        let found =
            ferro_ep_format_info { size: 0, row_bytes, scale_dtype: dtype_code(dtype), scales };
        // SAFETY: by the header's contract.
        unsafe { write("the info", info, found) }
    })
}

fn routing(
    tensors: Tensors,
    ids: *const ferro_ep_tensor,
    weights: *const ferro_ep_tensor,
) -> Result<Routing<'static>> {
    let routing = Routing::new(tensors.input("topk_idx", ids)?);
    Ok(tensors.optional("topk_weights", weights)?.map_or(routing, |it| routing.weights(it)))
}

/// Routes a plan, and moves no rows. With `ferro_ep_get_counts`, that lets the caller allocate
/// exactly. The tensors are as for a dispatch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_route(
    buffer: *mut ferro_ep_buffer,
    plan: *mut ferro_ep_plan,
    topk_idx: *const ferro_ep_tensor,
    topk_weights: *const ferro_ep_tensor,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        // SAFETY: by the header's contract.
        let tensors = unsafe { Tensors::of(&open.buffer) };
        Ok(open.buffer.route(open.plans.get(plan)?, routing(tensors, topk_idx, topk_weights)?)?)
    })
}

/// The arguments of `ferro_ep_dispatch`.
#[repr(C)]
pub struct ferro_ep_dispatch_args {
    /// `sizeof` this structure.
    pub size: usize,
    /// I32 or I64 `[tokens, topk]`, with -1 for no expert. Without it, the tokens follow the plan's
    /// last routing, which is the backward pass of an unweighted combine.
    pub topk_idx: *const ferro_ep_tensor,
    /// F32 `[tokens, topk]`. By default all are 1.
    pub topk_weights: *const ferro_ep_tensor,
    /// `[tokens, hidden]`.
    pub tokens: *const ferro_ep_tensor,
    /// `[tokens, any]`, if the tokens are quantized already. Both then arrive bit for bit.
    pub token_scales: *const ferro_ep_tensor,
    /// Quantizes the tokens on their way.
    pub quantize: ferro_ep_format,
    /// How `row_scales` lie.
    pub scale_order: ferro_ep_scale_order,
    /// F32 `[1, 1]`, by which NVFP4 multiplies the tokens first. By default 1.
    pub global_scale: *const ferro_ep_tensor,
    /// The output. Rows past the plan's count are left alone.
    pub rows: *const ferro_ep_tensor,
    /// The output's scales, if the tokens have or get any.
    pub row_scales: *const ferro_ep_tensor,
}

// SAFETY: see its fields.
unsafe impl Growing for ferro_ep_dispatch_args {}

impl ferro_ep_dispatch_args {
    fn input(&self, tensors: Tensors) -> Result<Input<'static>> {
        let tokens = tensors.input("tokens", self.tokens)?;
        let input = match (tensors.optional("token_scales", self.token_scales)?, self.quantize) {
            (None, 0) => tokens.into(),
            (Some(scales), 0) => Input::scaled(tokens, scales),
            (None, format) => Input::quantized(tokens, format_of(format)?),
            (Some(_), _) => {
                return Err(invalid("tokens with scales cannot be quantized", "leave one out"));
            }
        };
        let global_scale = tensors.optional("global_scale", self.global_scale)?;
        Ok(global_scale.map_or(input, |scale| input.global_scale(scale)))
    }

    fn output(&self, tensors: Tensors) -> Result<Output<'static>> {
        let rows = tensors.output("rows", self.rows)?;
        let scaled = match self.scale_order {
            0 if self.row_scales.is_null() => return Ok(rows.into()),
            0 => Output::scaled,
            FERRO_EP_SCALES_BY_EXPERT => Output::scaled_by_expert,
            FERRO_EP_SCALES_IN_TILES => Output::scaled_in_tiles,
            other => return Err(unknown("the scale order", other)),
        };
        Ok(scaled(rows, tensors.output("row_scales", self.row_scales)?))
    }
}

/// # Safety
/// `handle` is not null, and the call's tensors keep to the header's contract.
unsafe fn hold(
    table: &mut Table<(Pending<'static>, usize)>,
    call: Pending<'_>,
    plan: *mut ferro_ep_plan,
    handle: *mut *mut ferro_ep_pending,
) {
    // SAFETY: the lifetime stands for the tensors, and for the plan, which cannot be destroyed
    // while the table holds the call.
    unsafe {
        let call = std::mem::transmute::<Pending<'_>, Pending<'static>>(call);
        handle.write(table.insert((call, plan.addr())));
    }
}

/// Routes a plan, and sends each token to its experts' ranks.
///
/// Unless `pending` is null, this is only the send phase, and `ferro_ep_finish` completes the call.
/// In the low-latency protocol no SM is held in between. At most two calls may be pending: finish call
/// n before you start call n + 2, and finish all before a call of the throughput protocol.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_dispatch(
    buffer: *mut ferro_ep_buffer,
    plan: *mut ferro_ep_plan,
    args: *const ferro_ep_dispatch_args,
    pending: *mut *mut ferro_ep_pending,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        // SAFETY: by the header's contract.
        let (args, tensors) = unsafe { (read("the arguments", args)?, Tensors::of(&open.buffer)) };
        let (routed, input, output) =
            (open.plans.get(plan)?, args.input(tensors)?, args.output(tensors)?);
        if args.topk_idx.is_null() && args.topk_weights.is_null() && pending.is_null() {
            return Ok(open.buffer.dispatch_planned(routed, input, output)?);
        }
        let routing = routing(tensors, args.topk_idx, args.topk_weights)?;
        if pending.is_null() {
            return Ok(open.buffer.dispatch(routed, routing, input, output)?);
        }
        let call = open.buffer.start_dispatch(routed, routing, input, output)?;
        // SAFETY: likewise.
        unsafe { hold(&mut open.pending, call, plan, pending) };
        Ok(())
    })
}

/// The arguments of `ferro_ep_combine`. The Rust crate's `Sum` defines the order of the additions.
#[repr(C)]
pub struct ferro_ep_combine_args {
    /// `sizeof` this structure.
    pub size: usize,
    /// The experts' results, in the plan's layout: BF16, F16 or F32.
    pub rows: *const ferro_ep_tensor,
    /// The output, `[tokens, hidden]`. A failure fills it with NaN.
    pub sums: *const ferro_ep_tensor,
    /// Applies the weights that the plan was routed with. Not for a compact plan.
    pub is_weighted: bool,
    /// Sends every expert's row, so that the result is rounded once.
    pub is_unsummed: bool,
    /// Adds by ascending rank rather than by slot. Only for a compact plan.
    pub in_rank_order: bool,
    /// Halves the bytes that travel, and moves each addend by up to 1/16 of itself.
    pub as_fp8: bool,
    /// What `row_counters` must reach.
    pub threshold: u32,
    /// Applies these F32 `[tokens, topk]` weights. Not for a compact plan.
    pub topk_weights: *const ferro_ep_tensor,
    /// With those, skips each slot whose id here has become negative since the routing.
    pub topk_idx: *const ferro_ep_tensor,
    /// Tensors like `sums`, which are added to them.
    pub biases: [*const ferro_ep_tensor; 2],
    /// Lets another stream still write the rows: a block is read once its counter has reached the
    /// threshold. I32 `[local experts, blocks]` if the plan has a capacity, else `[1, blocks]`.
    pub row_counters: *const ferro_ep_tensor,
    /// The rows of such a block.
    pub block_rows: usize,
}

// SAFETY: see its fields.
unsafe impl Growing for ferro_ep_combine_args {}

impl ferro_ep_combine_args {
    fn sum(&self, tensors: Tensors) -> Result<Sum<'static>> {
        let mut sum = Sum::new(tensors.input("rows", self.rows)?);
        let mut set = |is_on, option: fn(Sum<'static>) -> Sum<'static>| {
            sum = if is_on { option(sum) } else { sum }
        };
        set(self.is_weighted, Sum::weighted);
        set(self.is_unsummed, Sum::unsummed);
        set(self.in_rank_order, Sum::in_rank_order);
        set(self.as_fp8, Sum::as_fp8);
        sum =
            tensors.optional("topk_weights", self.topk_weights)?.map_or(sum, |it| sum.weights(it));
        sum = tensors.optional("topk_idx", self.topk_idx)?.map_or(sum, |it| sum.topk_idx(it));
        for bias in self.biases {
            sum = tensors.optional("a bias", bias)?.map_or(sum, |it| sum.bias(it));
        }
        let counters = tensors.optional("row_counters", self.row_counters)?;
        Ok(counters.map_or(sum, |it| sum.when_produced(it, self.block_rows, self.threshold)))
    }
}

/// Sums each token's rows on its source rank. Unweighted, that is also the backward pass of a
/// dispatch. `pending` is as for `ferro_ep_dispatch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_combine(
    buffer: *mut ferro_ep_buffer,
    plan: *mut ferro_ep_plan,
    args: *const ferro_ep_combine_args,
    pending: *mut *mut ferro_ep_pending,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        // SAFETY: by the header's contract.
        let (args, tensors) = unsafe { (read("the arguments", args)?, Tensors::of(&open.buffer)) };
        let (routed, sum, output) =
            (open.plans.get(plan)?, args.sum(tensors)?, tensors.output("sums", args.sums)?);
        if pending.is_null() {
            return Ok(open.buffer.combine(routed, sum, output)?);
        }
        let call = open.buffer.start_combine(routed, sum, output)?;
        // SAFETY: likewise.
        unsafe { hold(&mut open.pending, call, plan, pending) };
        Ok(())
    })
}

/// The receive phase of a split call. It ends the handle.
#[unsafe(no_mangle)]
pub extern "C" fn ferro_ep_finish(
    buffer: *mut ferro_ep_buffer,
    pending: *mut ferro_ep_pending,
) -> ferro_ep_status {
    with_buffer(buffer, |open| Ok(open.buffer.finish(open.pending.remove(pending)?.0)?))
}

/// The backward pass of a combine of `rows` with the plan's weights. `grad_rows` is like `rows`, and
/// `grad_weights` is F32 `[tokens, topk]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_combine_backward(
    buffer: *mut ferro_ep_buffer,
    plan: *mut ferro_ep_plan,
    grad_sums: *const ferro_ep_tensor,
    rows: *const ferro_ep_tensor,
    grad_rows: *const ferro_ep_tensor,
    grad_weights: *const ferro_ep_tensor,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        // SAFETY: by the header's contract.
        let tensors = unsafe { Tensors::of(&open.buffer) };
        Ok(open.buffer.combine_backward(
            open.plans.get(plan)?,
            tensors.input("grad_sums", grad_sums)?,
            tensors.input("rows", rows)?,
            tensors.output("grad_rows", grad_rows)?,
            tensors.output("grad_weights", grad_weights)?,
        )?)
    })
}

/// The backward pass of a dispatch's weights. It brings `values`, shaped like the plan's table of
/// weights, back to their slots in F32 `[tokens, topk]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_combine_weights(
    buffer: *mut ferro_ep_buffer,
    plan: *mut ferro_ep_plan,
    values: *const ferro_ep_tensor,
    slots: *const ferro_ep_tensor,
) -> ferro_ep_status {
    with_buffer(buffer, |open| {
        // SAFETY: by the header's contract.
        let tensors = unsafe { Tensors::of(&open.buffer) };
        let (values, slots) = (tensors.input("values", values)?, tensors.output("slots", slots)?);
        Ok(open.buffer.combine_weights(open.plans.get(plan)?, values, slots)?)
    })
}
