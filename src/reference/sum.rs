//! The sums that combine computes.

use std::sync::Arc;

use super::fp8;
use super::placement::{Layout, Placement, Target};
use super::table::{Table, decode, encode};

/// The options of one rank's combine.
#[derive(Clone, Default)]
pub struct Recipe {
    /// By `token * topk + slot`.
    pub weights: Option<Vec<f32>>,
    pub unsummed: bool,
    pub in_rank_order: bool,
    pub as_fp8: bool,
    pub biases: Vec<Table>,
    /// Each rank's NVLink domain, if there are several.
    pub domains: Vec<usize>,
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
        let slots: Vec<(Target, f32)> = (token * topk..(token + 1) * topk)
            .filter_map(|index| Some((placement.targets[rank][index]?, weight(index))))
            .collect();
        let row = |target: &Target| rows[target.rank].floats(target.row);
        let rounded = |sum: Vec<f32>| {
            let mut bytes = vec![0; hidden * dtype.size()];
            encode(dtype, &sum, &mut bytes);
            decode(dtype, &bytes)
        };
        let is_one_domain = recipe.domains.iter().all(|&domain| domain == 0);
        // What an FP8 combine makes of an addend that reaches its source rank.
        let as_fp8 = |addend: &[f32]| {
            let mut sum = vec![0.0; hidden];
            add(&mut sum, 1.0, addend);
            fp8::round_trip(&sum)
        };
        let addends_are_fp8 = recipe.as_fp8 && is_one_domain;
        let single = |target| if addends_are_fp8 { as_fp8(&row(&target)) } else { row(&target) };
        let partial_sum =
            |sum: Vec<f32>, is_fp8| if is_fp8 { fp8::round_trip(&sum) } else { rounded(sum) };
        let add_addends = |sum: &mut [f32], mut slots: Vec<(Target, f32)>| {
            if recipe.in_rank_order {
                slots.sort_by_key(|(target, _)| target.rank);
            }
            let apart = recipe.unsummed && placement.layout != Layout::Compact;
            for group in
                groups(&slots, |position, target| if apart { position } else { target.rank })
            {
                match (placement.layout, &group[..]) {
                    (Layout::Compact, _) => add(sum, 1.0, &single(group[0].0)),
                    (_, [(target, weight)]) => add(sum, *weight, &single(*target)),
                    _ => {
                        let mut partial = vec![0.0; hidden];
                        group
                            .iter()
                            .for_each(|(target, weight)| add(&mut partial, *weight, &row(target)));
                        add(sum, 1.0, &partial_sum(partial, addends_are_fp8));
                    }
                }
            }
        };

        let mut sum = vec![0.0; hidden];
        recipe.biases.iter().for_each(|bias| add(&mut sum, 1.0, &bias.floats(token)));
        if is_one_domain {
            add_addends(&mut sum, slots);
            return sum;
        }
        for group in groups(&slots, |_, target| recipe.domains[target.rank]) {
            let mut partial = vec![0.0; hidden];
            add_addends(&mut partial, group);
            add(&mut sum, 1.0, &partial_sum(partial, recipe.as_fp8));
        }
        sum
    })
}

/// Groups the slots by `key`. The groups are in the order of their last slots, as combine adds them.
fn groups(
    slots: &[(Target, f32)],
    key: impl Fn(usize, &Target) -> usize,
) -> Vec<Vec<(Target, f32)>> {
    let keys: Vec<_> =
        slots.iter().enumerate().map(|(position, (target, _))| key(position, target)).collect();
    let lasts =
        (0..slots.len()).filter(|&position| !keys[position + 1..].contains(&keys[position]));
    let with_key_of = |last: usize| {
        (0..=last)
            .filter(|&position| keys[position] == keys[last])
            .map(|position| slots[position])
            .collect()
    };
    lasts.map(with_key_of).collect()
}

fn add(sum: &mut [f32], weight: f32, addend: &[f32]) {
    sum.iter_mut().zip(addend).for_each(|(sum, value)| *sum = weight.mul_add(*value, *sum));
}
