//! Turns the arguments of an operation into a checked [`kernel_args::Call`].

use super::Buffer;
use super::checks::{disjoint, has_dtype, has_shape, wrong_dtype};
use crate::api::arguments::{Input, Output, Routing, RowCounters, Sum};
use crate::api::config::within;
use crate::api::plan::Plan;
use crate::api::view::{DType, View, ViewMut};
use crate::error::{Error, Result};
use crate::kernel_args::{self, ByteRange, IdsKind, Operation, Scalar};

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
            call.ids_kind = self.check_ids(topk_idx, [tokens, plan.raw.topk as usize])?;
            call.ids = topk_idx.address;
        }
        let ([first, second], counters) = (sum.biases, sum.row_counters.map(|it| it.counters));
        let inputs = [Some(sum.rows), sum.weights, sum.topk_idx, first, second, counters];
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
        if (sum.as_fp8 || sum.row_counters.is_some()) && self.is_over_group() {
            return Err(Error::invalid(
                "a combine whose rows the group carries can neither send FP8 nor await its rows",
                "use the network libfabric or verbs, or leave that option out",
            ));
        }
        if sum.as_fp8 {
            set_fp8(&mut call, &sum.rows)?;
        }
        if let Some(counters) = sum.row_counters {
            self.set_row_counters(&mut call, counters)?;
        }
        Ok(call)
    }

    fn set_row_counters(&self, call: &mut kernel_args::Call, given: RowCounters<'_>) -> Result<()> {
        const NAME: &str = "the rows' counters";
        let RowCounters { counters, block_rows, threshold } = given;
        has_dtype(NAME, &counters, &[DType::I32])?;
        self.check_dense(NAME, &counters)?;
        within("the rows of a block", block_rows, 1, u32::MAX as usize)?;
        let (groups, group_rows) = match call.plan.expert_capacity {
            0 => (1, call.header.capacity_rows.max(1)),
            capacity => (call.plan.local_experts, capacity),
        };
        let blocks = (group_rows.min(call.header.capacity_rows) as usize).div_ceil(block_rows);
        has_shape(NAME, &counters, [groups as usize, counters.columns.max(blocks)])?;
        within("the number of the rows' counters", counters.extent() / 4, 0, u32::MAX as usize)?;
        call.row_counters = kernel_args::RowCounters {
            address: counters.address,
            group_rows,
            group_counters: counters.columns as u32,
            block_rows: block_rows as u32,
            threshold,
        };
        Ok(())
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
        let ids_kind = self.check_routing(plan, routing)?;
        let mut call = self.call(Operation::Route, plan, routing.topk_idx.rows)?;
        set_routing(&mut call, routing, ids_kind);
        Ok(call)
    }

    pub(super) fn check_routing(&self, plan: &Plan, routing: Routing<'_>) -> Result<IdsKind> {
        let Routing { topk_idx, weights } = routing;
        let shape = [topk_idx.rows, plan.raw.topk as usize];
        if topk_idx.rows > plan.max_tokens {
            return Err(Error::invalid(
                format!("{} tokens exceed the limit of {}", topk_idx.rows, plan.max_tokens),
                "split the batch, or raise max_tokens in the config and the plan",
            ));
        }
        let ids_kind = self.check_ids(&topk_idx, shape)?;
        if let Some(weights) = &weights {
            self.check_weights("the weights", weights, shape)?;
        }
        Ok(ids_kind)
    }

    fn check_ids(&self, topk_idx: &View<'_>, shape: [usize; 2]) -> Result<IdsKind> {
        let ids_kind = ids_kind_of(topk_idx)?;
        has_shape("topk_idx", topk_idx, shape)?;
        self.check_dense("topk_idx", topk_idx)?;
        Ok(ids_kind)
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
        let (sent, columns) = match input.quantize {
            Some(format) => (DType::U8, format.row_bytes(hidden)),
            None => (input.data.dtype, hidden),
        };
        has_dtype("dispatch's output", &rows, &[sent])?;
        has_shape("dispatch's output", &rows, [rows.rows, columns])?;
        self.check_rows("dispatch's output", &rows)?;
        disjoint(&[Some(rows), row_scales], &[Some(input.data), input.scales, input.global_scale])?;

        self.set_rows(&mut call, &input.data, &rows);
        let scale_bytes = self.set_scales(&mut call, &input, row_scales, output.scale_order)?;
        if input.quantize.is_none() {
            call.header.tokens_sym_offset = self.sym_offset(&input.data);
        }
        call.ring = self.layout.dispatch_ring(rows.row_bytes(), scale_bytes);
        Ok(call)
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

    /// What every call on a plan has in common.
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
            operation,
            chunk_tokens: self.layout.chunk_tokens as u32,
            merges_signals: self.layout.merges_signals.into(),
            masks_missing: self.config.mask_missing.into(),
            plan: plan.raw,
            header,
            ..self.bare_call()
        })
    }

    /// What every call has, those on replicas too.
    pub(super) fn bare_call(&self) -> kernel_args::Call {
        kernel_args::Call {
            window: self.window.address(),
            interrupted: self.failures.status().interrupted_address(),
            timeout_ns: self.config.timeout.as_nanos() as u64,
            layout: self.layout.offsets,
            rank: self.rank() as u32,
            ranks: self.ranks() as u32,
            ..Default::default()
        }
    }
}

/// `ids_kind` is what [`Buffer::check_routing`] returned for this routing.
pub(super) fn set_routing(call: &mut kernel_args::Call, routing: Routing<'_>, ids_kind: IdsKind) {
    (call.ids, call.ids_kind) = (routing.topk_idx.address, ids_kind);
    call.weights = address(routing.weights);
}

pub(super) fn routed_tokens(plan: &Plan) -> Result<usize> {
    plan.tokens.ok_or_else(|| {
        Error::invalid("the plan has not been routed", "pass it to dispatch or route first")
    })
}

/// Has a combine's addends travel as FP8. No peer then reads `rows` in place.
fn set_fp8(call: &mut kernel_args::Call, rows: &View<'_>) -> Result<()> {
    has_dtype("the input of an FP8 combine", rows, &[DType::Bf16, DType::F16])?;
    if !rows.columns.is_multiple_of(16) {
        return Err(Error::invalid(
            format!("the rows of an FP8 combine have {} channels", rows.columns),
            "pad them to a multiple of 16",
        ));
    }
    let tiles = (rows.columns as u32).div_ceil(kernel_args::QUANTIZED_TILE);
    let tile_scales = kernel_args::QUANTIZED_TILE / kernel_args::FP8_BLOCK;
    call.header.set_field(kernel_args::FIELD_SCALE_BYTES, tiles * tile_scales * 4);
    call.header.rows_sym_offset = 0;
    Ok(())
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

/// The call's capacity, cut to the rows of `view`.
pub(super) fn capacity(call: &kernel_args::Call, view: &View<'_>) -> u32 {
    view.rows.min(call.header.capacity_rows as usize) as u32
}

pub(super) fn ids_kind_of(topk_idx: &View<'_>) -> Result<IdsKind> {
    has_dtype("topk_idx", topk_idx, &[DType::I32, DType::I64])?;
    Ok(if topk_idx.dtype == DType::I64 { IdsKind::I64 } else { IdsKind::I32 })
}

pub(super) fn scalar_of(name: &str, view: &View<'_>) -> Result<Scalar> {
    view.dtype.scalar().ok_or_else(|| wrong_dtype(name, view, &DType::FLOATS))
}

pub(super) fn bytes_of(view: &View<'_>) -> ByteRange {
    ByteRange { address: view.address, bytes: view.extent() as u64 }
}

fn address(view: Option<View<'_>>) -> u64 {
    view.map_or(0, |view| view.address)
}
