//! The sums that combine computes.

use std::sync::Arc;

use super::placement::{Layout, Placement, Target};
use super::table::{Table, decode, encode};

/// The options of one rank's combine.
#[derive(Clone, Default)]
pub struct Recipe {
    /// By `token * topk + slot`.
    pub weights: Option<Vec<f32>>,
    pub unsummed: bool,
    pub in_rank_order: bool,
    pub biases: Vec<Table>,
}

/// The output of `rank`, when each rank combines its table of `rows`.
pub fn combined(
    placement: &Arc<Placement>,
    rank: usize,
    rows: Vec<Table>,
    recipe: Recipe,
) -> Table {
    let placement = placement.clone();
    let (dtype, hidden, topk) = (rows[rank].dtype, rows[rank].columns, placement.routes.topk);
    Table::from_floats(dtype, [placement.routes.tokens()[rank], hidden], move |token| {
        let weight = |index: usize| recipe.weights.as_ref().map_or(1.0, |weights| weights[index]);
        let mut slots: Vec<(Target, f32)> = (token * topk..(token + 1) * topk)
            .filter_map(|index| Some((placement.targets[rank][index]?, weight(index))))
            .collect();
        if recipe.in_rank_order {
            slots.sort_by_key(|(target, _)| target.rank);
        }
        let row = |target: &Target| rows[target.rank].floats(target.row);

        let mut sum = vec![0.0; hidden];
        recipe.biases.iter().for_each(|bias| add(&mut sum, 1.0, &bias.floats(token)));
        for (position, (target, weight)) in slots.iter().enumerate() {
            let on_same_rank = |(other, _): &&(Target, f32)| other.rank == target.rank;
            let is_last = !slots[position + 1..].iter().any(|slot| on_same_rank(&slot));
            let group: Vec<_> = slots.iter().filter(on_same_rank).collect();
            if placement.layout == Layout::Compact {
                if is_last {
                    add(&mut sum, 1.0, &row(target));
                }
            } else if recipe.unsummed || group.len() == 1 {
                add(&mut sum, *weight, &row(target));
            } else if is_last {
                let (mut partial, mut rounded) =
                    (vec![0.0; hidden], vec![0; hidden * dtype.size()]);
                group.iter().for_each(|(target, weight)| add(&mut partial, *weight, &row(target)));
                encode(dtype, &partial, &mut rounded);
                add(&mut sum, 1.0, &decode(dtype, &rounded));
            }
        }
        sum
    })
}

fn add(sum: &mut [f32], weight: f32, term: &[f32]) {
    sum.iter_mut().zip(term).for_each(|(sum, value)| *sum = weight.mul_add(*value, *sum));
}
