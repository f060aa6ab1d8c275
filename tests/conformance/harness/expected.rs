//! A step's inputs and expected outputs, with the oracle's part for the backward calls.

use std::sync::Arc;

use ferro_ep::{Buffer, DType};

use super::prepared::Call;
use super::step::{Payload, Step, Weighting};
use ferro_ep::reference::noise::Seed;
use ferro_ep::reference::placement::{Layout, Placement, Row, Target};
use ferro_ep::reference::sum::{self, Recipe};
use ferro_ep::reference::table::{POISON, Table, decode, encode};
use ferro_ep::reference::{fp8, microscaled};

/// One rank's tensors.
pub struct Tables {
    pub ids: Table,
    pub weights: Table,
    pub tokens: Table,
    pub token_scales: Option<Table>,
    pub received: Table,
    pub received_scales: Option<Table>,

    /// The experts' outputs on all ranks. Padding holds NaNs, which no sum may pick up.
    pub expert_rows: Vec<Table>,
    pub call_weights: Table,
    pub biases: Vec<Table>,
    pub combined: Table,

    pub grad_output: Table,
    pub grad_rows: Table,
    pub row_values: Table,
    pub slot_values: Table,
}

impl Tables {
    pub fn new(step: &Step, placement: &Arc<Placement>, buffer: &Buffer) -> Self {
        let rank = buffer.rank();
        let (seed, routes) = (Seed(step.seed), &placement.routes);
        let (tokens, rows) = (routes.tokens(), placement.row_counts());
        let floats =
            |seed: Seed, rows: &[usize]| step.values.tables(seed, step.dtype, rows, step.hidden);

        let (inputs, scales) = match step.payload {
            Payload::Opaque { scale, width, .. } => (
                seed.named("tokens").tables(DType::U8, &tokens, step.hidden),
                Some(seed.named("scales").tables(scale, &tokens, width)),
            ),
            _ => (floats(seed.named("tokens"), &tokens), None),
        };
        let (sent, sent_scales) = match step.payload {
            Payload::Quantized { format, .. } => {
                let quantized = |rows| match step.global_scale {
                    Some(scale) => microscaled::nvfp4(rows, scale),
                    None => fp8::quantized(rows, format),
                };
                let (data, scales) = inputs.iter().map(quantized).unzip();
                (data, Some(scales))
            }
            _ => (inputs.clone(), scales.clone()),
        };

        let expert_rows = floats(seed.named("rows"), &rows).into_iter().enumerate();
        let expert_rows: Vec<_> =
            expert_rows.map(|(rank, rows)| with_poisoned_padding(placement, rank, rows)).collect();
        let bias = |index| floats(seed.named("bias").nth(index), &tokens).swap_remove(rank);
        let biases: Vec<_> = (0..step.biases).map(bias).collect();
        // Subtracting keeps the NaN weights of masked slots, which no sum may pick up.
        let call_weights: Vec<_> = routes.weights[rank].iter().map(|weight| 0.7 - weight).collect();
        let recipe = Recipe {
            weights: match weighting(step) {
                Weighting::None => None,
                Weighting::OfPlan => Some(routes.weights[rank].clone()),
                Weighting::OfCall => Some(call_weights.clone()),
            },
            unsummed: travels_unsummed(step),
            in_rank_order: step.in_rank_order,
            as_fp8: step.as_fp8,
            biases: biases.clone(),
            domains: buffer.domains().to_vec(),
        };

        let grad_outputs = floats(seed.named("gradients"), &tokens);
        let values_per_row = if step.layout == Layout::Compact { step.topk } else { 1 };
        let row_values = seed.named("values").tables(DType::F32, &rows, values_per_row);
        let ids = step.routes(tokens.len()).ids.swap_remove(rank);
        Self {
            ids: match step.wide_ids {
                true => Table::from_values(ids, step.topk),
                false => Table::from_values(ids.iter().map(|&id| id as i32).collect(), step.topk),
            },
            weights: Table::from_values(routes.weights[rank].clone(), step.topk),
            tokens: inputs[rank].clone(),
            token_scales: scales.map(|scales| scales[rank].clone()),
            received: placement.dispatched(rank, sent),
            received_scales: sent_scales.map(|scales| placement.dispatched(rank, scales)),
            call_weights: Table::from_values(call_weights, step.topk),
            biases,
            combined: sum::combined(placement, rank, expert_rows.clone(), recipe),
            expert_rows,
            grad_output: grad_outputs[rank].clone(),
            grad_rows: grad_rows(placement, rank, grad_outputs),
            slot_values: slot_values(placement, rank, &row_values),
            row_values: row_values[rank].clone(),
        }
    }
}

/// A compact plan takes no weights.
pub fn weighting(step: &Step) -> Weighting {
    if step.layout == Layout::Compact { Weighting::None } else { step.weighting }
}

fn travels_unsummed(step: &Step) -> bool {
    step.layout != Layout::Compact && (step.unsummed || step.weighting == Weighting::OfCall)
}

/// The fewest bytes of rows and scales that `call` can move between ranks, or between `domains` if
/// there are several.
pub fn crossing_bytes(
    step: &Step,
    placement: &Placement,
    tables: &Tables,
    call: Call,
    domains: Option<&[usize]>,
) -> usize {
    let float_row = match step.as_fp8 && call == Call::Combine {
        true => step.hidden + step.hidden.div_ceil(512) * 16,
        false => tables.combined.row_bytes(),
    };
    let rows =
        domains.map_or_else(|| placement.remote_rows(), |domains| placement.crossing_rows(domains));
    match call {
        Call::Route | Call::CombineWeights => 0,
        Call::Dispatch | Call::DispatchPlanned => {
            let scales = tables.received_scales.as_ref().map_or(0, Table::row_bytes);
            rows * (tables.received.row_bytes() + scales)
        }
        Call::Combine if travels_unsummed(step) && domains.is_none() => {
            let remote_slots = |(source, targets): (usize, &Vec<Option<_>>)| {
                let ranks = targets.iter().flatten().map(|target: &Target| target.rank);
                ranks.filter(|&rank| rank != source).count()
            };
            placement.targets.iter().enumerate().map(remote_slots).sum::<usize>() * float_row
        }
        Call::Combine | Call::CombineBackward => rows * float_row,
    }
}

/// Compares `found`, the bytes of `grad_weights`, with dot products in f64.
///
/// The order of the f32 sum is the backend's. In any order, a sum of n addends x errs by at most
/// n u Σ|x| with u = 2^-24, and on random data by far less than 4 √n u Σ|x|. The smaller of the two
/// is allowed, which at 7168 channels is a seventh of an average addend.
pub fn check_dot_products(placement: &Placement, rank: usize, tables: &Tables, found: &[u8]) {
    let (topk, hidden) = (placement.routes.topk, tables.grad_output.columns as f64);
    let relative = hidden.min(4.0 * hidden.sqrt()) * f64::from(f32::EPSILON / 2.0);
    let underflow = hidden * f64::from(f32::from_bits(1));
    for (index, found) in decode(DType::F32, found).into_iter().enumerate() {
        let (token, slot) = (index / topk, index % topk);
        let Some(target) = placement.targets[rank][index] else {
            assert_eq!(found.to_bits(), 0, "grad_weights of token {token}, empty slot {slot}");
            continue;
        };
        let row = tables.expert_rows[target.rank].floats(target.row);
        let addends = row.into_iter().zip(tables.grad_output.floats(token));
        let addends = addends.map(|(value, grad)| f64::from(value) * f64::from(grad));
        let (exact, size) = addends.fold((0.0, 0.0), |(sum, size), x| (sum + x, size + x.abs()));
        let is_close = (f64::from(found) - exact).abs() <= relative * size + underflow;
        let is_right = match size {
            _ if !exact.is_finite() => !found.is_finite(),
            _ if size > f64::from(f32::MAX) => is_close || !found.is_finite(),
            _ => is_close,
        };
        assert!(is_right, "grad_weights of token {token}, slot {slot} is {found}, not {exact}");
    }
}

pub fn with_poisoned_padding(placement: &Arc<Placement>, rank: usize, rows: Table) -> Table {
    let placement = placement.clone();
    Table::new(rows.dtype, rows.shape(), move |row, bytes| {
        match placement.inboxes[rank].rows[row] {
            Row::Token(_) => rows.write_row(row, bytes),
            Row::Padding | Row::Spare => bytes.fill(POISON),
        }
    })
}

fn grad_rows(placement: &Arc<Placement>, rank: usize, grad_outputs: Vec<Table>) -> Table {
    let (placement, grads) = (placement.clone(), placement.dispatched(rank, grad_outputs));
    Table::new(grads.dtype, grads.shape(), move |row, bytes| {
        grads.write_row(row, bytes);
        if let Row::Token(slot) = placement.inboxes[rank].rows[row] {
            let weight = placement.routes.weights[slot.source][slot.index];
            let weighted: Vec<_> = decode(grads.dtype, bytes).iter().map(|x| weight * x).collect();
            encode(grads.dtype, &weighted, bytes);
        }
    })
}

fn slot_values(placement: &Placement, rank: usize, row_values: &[Table]) -> Table {
    let value = |(index, target): (usize, &Option<Target>)| {
        target.map_or(0.0, |target| {
            let values = row_values[target.rank].floats(target.row);
            values[index % values.len()]
        })
    };
    let values: Vec<f32> = placement.targets[rank].iter().enumerate().map(value).collect();
    Table::from_values(values, placement.routes.topk)
}
