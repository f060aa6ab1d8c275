//! Turns the arguments of an operation into a checked [`kernel_args::Call`].

use super::Buffer;
use super::checks::{ROW_ALIGNMENT, disjoint, has_dtype, has_shape, is_contiguous, wrong_dtype};
use crate::api::arguments::{Input, Output, Routing, ScaleFormat, Sum};
use crate::api::config::within;
use crate::api::plan::Plan;
use crate::api::view::{DType, View, ViewMut};
use crate::error::{Error, Result};
use crate::kernel_args::{self, ByteRange, IdsKind, Operation, Quantize, Scalar};

impl Buffer {
    pub(super) fn combine_call(
        &self,
        plan: &Plan,
        sum: Sum<'_>,
        output: ViewMut<'_>,
    ) -> Result<kernel_args::Call> {
        let (output, tokens) = (output.0, routed_tokens(plan)?);
        let mut call = self.call(Operation::Combine, plan, tokens)?;
        call.scalar = scalar_of("combine's input", &sum.rows)?;
        self.check_rows("combine's input", &sum.rows)?;
        let token_sides = [("combine's output", Some(output))];
        let biases = sum.biases.map(|bias| ("a bias", bias));
        for (name, view) in token_sides.into_iter().chain(biases) {
            if let Some(view) = view {
                self.check_like(name, &view, tokens, &sum.rows)?;
            }
        }
        if sum.has_too_many_biases {
            return Err(Error::invalid(
                "the sum has more than two biases",
                "add some of them up first",
            ));
        }
        if sum.weighted {
            needs_expert_major(plan)?;
        }
        if sum.in_rank_order && plan.raw.expert_major != 0 {
            return Err(Error::invalid(
                "an expert-major plan is summed in slot order only",
                "leave out in_rank_order, or use a compact plan",
            ));
        }
        if let Some(weights) = &sum.weights {
            self.check_weights("the weights", weights, [tokens, plan.raw.topk as usize])?;
        }
        if let Some(topk_idx) = &sum.topk_idx {
            if sum.weights.is_none() {
                return Err(Error::invalid("the sum has ids but no weights", "give it both"));
            }
            self.set_ids(&mut call, topk_idx)?;
        }
        let inputs = [Some(sum.rows), sum.weights, sum.topk_idx, sum.biases[0], sum.biases[1]];
        disjoint(&[Some(output)], &inputs)?;

        self.set_rows(&mut call, &output, &sum.rows);
        call.nan_outputs[0] = bytes_of(&output);
        call.weights = address(sum.weights);
        call.in_rank_order = sum.in_rank_order.into();
        call.biases = sum.biases.map(address);
        call.ring = self.layout.combine_ring(output.row_bytes(), plan.raw.topk as usize);
        call.header.set_field(kernel_args::FIELD_WEIGHTED, sum.weighted.into());
        call.header.set_field(
            kernel_args::FIELD_UNSUMMED,
            u32::from(sum.unsummed) & plan.raw.expert_major,
        );
        Ok(call)
    }

    pub(super) fn backward_call(
        &self,
        plan: &Plan,
        grad_output: View<'_>,
        rows: View<'_>,
        grad_rows: ViewMut<'_>,
        grad_weights: ViewMut<'_>,
    ) -> Result<kernel_args::Call> {
        let (grad_rows, grad_weights, tokens) = (grad_rows.0, grad_weights.0, routed_tokens(plan)?);
        let mut call = self.call(Operation::CombineBackward, plan, tokens)?;
        needs_expert_major(plan)?;
        call.scalar = scalar_of("rows", &rows)?;
        self.check_rows("rows", &rows)?;
        self.check_like("grad_output", &grad_output, tokens, &rows)?;
        self.check_like("grad_rows", &grad_rows, rows.rows, &rows)?;
        self.check_weights("grad_weights", &grad_weights, [tokens, plan.raw.topk as usize])?;
        disjoint(&[Some(grad_rows), Some(grad_weights)], &[Some(grad_output), Some(rows)])?;

        self.set_rows(&mut call, &grad_output, &grad_rows);
        call.header.tokens_sym_offset = self.sym_offset(&grad_output);
        call.nan_outputs = [bytes_of(&grad_rows), bytes_of(&grad_weights)];
        call.forward_rows = rows.address;
        call.weights = grad_weights.address;
        call.ring = self.layout.dispatch_ring(rows.row_bytes(), 0);
        Ok(call)
    }

    pub(super) fn weights_call(
        &self,
        plan: &Plan,
        values: View<'_>,
        output: ViewMut<'_>,
    ) -> Result<kernel_args::Call> {
        let (output, tokens) = (output.0, routed_tokens(plan)?);
        let mut call = self.call(Operation::CombineWeights, plan, tokens)?;
        let per_row = plan.raw.weights_per_row() as usize;
        self.check_weights("the values", &values, [values.rows, per_row])?;
        self.check_weights("the output", &output, [tokens, plan.raw.topk as usize])?;
        disjoint(&[Some(output)], &[Some(values)])?;

        call.nan_outputs[0] = bytes_of(&output);
        call.rows = values.address;
        call.weights = output.address;
        call.header.capacity_rows = capacity(&call, &values);
        Ok(call)
    }

    /// Routes a plan again from its own ids and weights, to add what the low-latency kernels leave out.
    pub(super) fn completion_call(&self, plan: &Plan) -> Result<kernel_args::Call> {
        let call = self.call(Operation::Route, plan, routed_tokens(plan)?)?;
        Ok(kernel_args::Call { ids_kind: IdsKind::OfPlan, ..call })
    }

    pub(super) fn route_call(
        &self,
        plan: &Plan,
        routing: Routing<'_>,
    ) -> Result<kernel_args::Call> {
        let Routing { topk_idx, weights } = routing;
        let shape = [topk_idx.rows, plan.raw.topk as usize];
        if topk_idx.rows > plan.max_tokens {
            return Err(Error::invalid(
                format!("{} tokens exceed the limit of {}", topk_idx.rows, plan.max_tokens),
                "split the batch, or raise max_tokens in the config and the plan",
            ));
        }
        let mut call = self.call(Operation::Route, plan, topk_idx.rows)?;
        self.set_ids(&mut call, &topk_idx)?;
        if let Some(weights) = &weights {
            self.check_weights("the weights", weights, shape)?;
        }
        call.weights = address(weights);
        Ok(call)
    }

    fn set_ids(&self, call: &mut kernel_args::Call, topk_idx: &View<'_>) -> Result<()> {
        has_dtype("topk_idx", topk_idx, &[DType::I32, DType::I64])?;
        has_shape("topk_idx", topk_idx, [call.header.tokens as usize, call.plan.topk as usize])?;
        self.check_dense("topk_idx", topk_idx)?;
        call.ids = topk_idx.address;
        call.ids_kind = if topk_idx.dtype == DType::I64 { IdsKind::I64 } else { IdsKind::I32 };
        Ok(())
    }

    pub(super) fn dispatch_call(
        &self,
        plan: &Plan,
        tokens: usize,
        input: Input<'_>,
        output: Output<'_>,
    ) -> Result<kernel_args::Call> {
        let (rows, row_scales) = (output.data.0, output.scales.map(|scales| scales.0));
        let mut call = self.call(Operation::Dispatch, plan, tokens)?;
        let hidden = input.data.columns;
        has_shape("dispatch's input", &input.data, [tokens, hidden])?;
        self.check_rows("dispatch's input", &input.data)?;
        let sent = if input.quantize.is_some() { DType::U8 } else { input.data.dtype };
        has_dtype("dispatch's output", &rows, &[sent])?;
        has_shape("dispatch's output", &rows, [rows.rows, hidden])?;
        self.check_rows("dispatch's output", &rows)?;
        disjoint(&[Some(rows), row_scales], &[Some(input.data), input.scales])?;

        self.set_rows(&mut call, &input.data, &rows);
        let scale_bytes =
            self.set_scales(&mut call, &input, row_scales, output.scales_by_expert)?;
        if input.quantize.is_none() {
            call.header.tokens_sym_offset = self.sym_offset(&input.data);
        }
        call.ring = self.layout.dispatch_ring(rows.row_bytes(), scale_bytes);
        Ok(call)
    }

    /// Describes the scales on both sides of a dispatch, and returns their bytes a row.
    fn set_scales(
        &self,
        call: &mut kernel_args::Call,
        input: &Input<'_>,
        output: Option<View<'_>>,
        by_expert: bool,
    ) -> Result<usize> {
        let quantize = match input.quantize {
            None => Quantize::Off,
            Some(ScaleFormat::F32) => Quantize::F32,
            Some(ScaleFormat::PowerOfTwo) => Quantize::PowerOfTwo,
            Some(ScaleFormat::Ue8m0) => Quantize::Ue8m0,
        };
        let sent = match input.quantize {
            Some(format) => Some(format.layout(input.data.columns)),
            None => input.scales.map(|scales| (scales.dtype, scales.columns)),
        };
        let ((dtype, columns), output) = match (sent, output) {
            (None, None) => return Ok(0),
            (Some(sent), Some(output)) => (sent, output),
            _ => {
                return Err(Error::invalid(
                    "only one side of the dispatch has scales",
                    "use Output::scaled exactly when the input is scaled or quantized",
                ));
            }
        };
        if input.quantize.is_some() {
            call.scalar = scalar_of("the input to quantize", &input.data)?;
        }
        has_dtype("the output's scales", &output, &[dtype])?;
        let output =
            if by_expert { first_expert_scales(&call.plan, output, columns)? } else { output };
        has_shape("the output's scales", &output, [output.rows, columns])?;
        within("the size of one scale in bytes", dtype.size(), 1, 4)?;
        within(
            "the size of a row's scales in bytes",
            output.row_bytes(),
            1,
            kernel_args::WARP_SMEM_BYTES as _,
        )?;
        self.check_usable("the output's scales", &output)?;
        if let Some(scales) = &input.scales {
            has_shape("the input's scales", scales, [input.data.rows, columns])?;
            self.check_usable("the input's scales", scales)?;
        }

        let in_words = |view: &View<'_>| {
            !by_expert
                && view.is_contiguous()
                && (view.address as usize | view.row_bytes()).is_multiple_of(4)
        };
        let widened = in_words(&output) && input.scales.as_ref().is_none_or(in_words);
        let describe = |view: View<'_>| kernel_args::Scales {
            address: view.address,
            row_stride: (view.strides[0] * dtype.size()) as u64,
            column_stride: if widened { 4 } else { view.strides[1] * dtype.size() } as u64,
            ..Default::default()
        };
        call.quantize = quantize;
        call.scale_unit = if widened { 4 } else { dtype.size() as u32 };
        call.token_scales = input.scales.map(describe).unwrap_or_default();
        call.row_scales = describe(output);
        if by_expert {
            let capacity = call.plan.expert_capacity;
            call.row_scales.group_rows = capacity;
            call.row_scales.group_gap =
                u64::from(capacity) * (output.row_bytes() - dtype.size()) as u64;
        } else {
            call.header.capacity_rows = capacity(call, &output);
            // Peers write only whole rows of scales; the receiver spreads any other layout itself.
            if output.is_contiguous() && output.address.is_multiple_of(ROW_ALIGNMENT as u64) {
                call.header.scales_sym_offset = self.sym_offset(&output);
            }
        }
        call.header.set_field(kernel_args::FIELD_SCALE_BYTES, output.row_bytes() as u32);
        Ok(output.row_bytes())
    }

    fn set_rows(&self, call: &mut kernel_args::Call, tokens: &View<'_>, rows: &View<'_>) {
        call.tokens = tokens.address;
        call.token_bytes = tokens.row_bytes() as u32;
        call.rows = rows.address;
        call.header.rows_sym_offset = self.sym_offset(rows);
        call.header.capacity_rows = capacity(call, rows);
        call.header.set_field(kernel_args::FIELD_DTYPE, rows.dtype as u32);
        call.header.set_field(kernel_args::FIELD_ROW_BYTES, rows.row_bytes() as u32);
    }

    /// What every call has in common.
    fn call(&self, operation: Operation, plan: &Plan, tokens: usize) -> Result<kernel_args::Call> {
        self.check_not_poisoned()?;
        self.check_usable("the plan", &plan.memory.view())?;
        let mut header = kernel_args::CallHeader {
            tokens: tokens as u32,
            capacity_rows: plan.raw.budget,
            ..Default::default()
        };
        header.set_field(kernel_args::FIELD_OPERATION, operation as u32);
        header.set_field(kernel_args::FIELD_EXPERTS, plan.raw.experts);
        header.set_field(kernel_args::FIELD_TOPK, plan.raw.topk);
        header.set_field(kernel_args::FIELD_EXPERT_MAJOR, plan.raw.expert_major);
        header.set_field(kernel_args::FIELD_ALIGNMENT, plan.raw.alignment);
        header.set_field(kernel_args::FIELD_EXPERT_CAPACITY, plan.raw.expert_capacity);
        Ok(kernel_args::Call {
            window: self.window.address(),
            operation,
            interrupted: self.failures.status().interrupted_address(),
            timeout_ns: self.config.timeout.as_nanos() as u64,
            layout: self.layout.offsets,
            rank: self.rank() as u32,
            ranks: self.ranks() as u32,
            chunk_tokens: self.layout.chunk_tokens as u32,
            merges_signals: self.layout.merges_signals.into(),
            masks_missing: self.config.mask_missing.into(),
            plan: plan.raw,
            header,
            ..Default::default()
        })
    }
}

pub(super) fn routed_tokens(plan: &Plan) -> Result<usize> {
    plan.tokens.ok_or_else(|| {
        Error::invalid("the plan has not been routed", "pass it to dispatch or route first")
    })
}

fn needs_expert_major(plan: &Plan) -> Result<()> {
    if plan.raw.expert_major != 0 {
        return Ok(());
    }
    Err(Error::invalid(
        "a compact row stands for all of a rank's experts, so no one weight applies to it",
        "apply Plan::weights while summing the experts, or use an expert-major plan",
    ))
}

/// Checks the scales of [`Output::scaled_by_expert`], and returns the first expert's part.
fn first_expert_scales<'a>(
    plan: &kernel_args::PlanRef,
    all: View<'a>,
    columns: usize,
) -> Result<View<'a>> {
    if plan.expert_capacity == 0 {
        return Err(Error::invalid(
            "the scales are laid out by expert, but the plan packs its experts",
            "give the plan an expert_capacity, or use Output::scaled",
        ));
    }
    let (experts, capacity) = (plan.local_experts as usize, plan.expert_capacity as usize);
    has_shape("the output's scales", &all, [experts.saturating_mul(columns), capacity])?;
    is_contiguous("the output's scales", &all)?;
    let mut first = all;
    (first.rows, first.columns) = (if experts == 0 { 0 } else { capacity }, columns);
    first.strides = [1, capacity];
    Ok(first)
}

/// The call's capacity, cut to the rows of `view`.
fn capacity(call: &kernel_args::Call, view: &View<'_>) -> u32 {
    view.rows.min(call.header.capacity_rows as usize) as u32
}

fn scalar_of(name: &str, view: &View<'_>) -> Result<Scalar> {
    view.dtype.scalar().ok_or_else(|| wrong_dtype(name, view, &DType::FLOATS))
}

fn bytes_of(view: &View<'_>) -> ByteRange {
    ByteRange { address: view.address, bytes: view.extent() as u64 }
}

fn address(view: Option<View<'_>>) -> u64 {
    view.map_or(0, |view| view.address)
}
