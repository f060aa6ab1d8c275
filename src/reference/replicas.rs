//! The replicas that a batch gets, and what their weights and gradients become.

use std::cmp::Reverse;
use std::iter;

use super::placement::Routes;
use super::table::{POISON, Table, encode};
use crate::Balance;

/// A physical expert's logical one, and how many of its slots it takes.
type Held = Option<(usize, usize)>;

/// What the planner makes of a batch.
#[derive(Clone, Debug)]
pub struct Replicated {
    pub balance: Balance,
    pub spares: usize,
    pub logical: Routes,
    pub physical: Routes,
    /// The one that each rank gets.
    pub mappings: Vec<Vec<i32>>,
}

/// The ranks of `rank`'s domain.
pub fn members(domains: &[usize], rank: usize) -> Vec<usize> {
    (0..domains.len()).filter(|&other| domains[other] == domains[rank]).collect()
}

/// A `masked` rank must have no ids.
pub fn planned(
    logical: Routes,
    balance: Balance,
    spares: usize,
    domains: &[usize],
    masked: Option<usize>,
) -> Replicated {
    let (own, totals) = (logical.experts / domains.len(), totals(&logical));
    let mut held: Vec<Vec<Held>> = (0..domains.len())
        .map(|rank| (rank * own..).take(own).map(|id| Some((id, totals[id]))).collect())
        .collect();
    for first in (0..domains.len()).filter(|&rank| members(domains, rank)[0] == rank) {
        let mut live = members(domains, first);
        live.retain(|&rank| Some(rank) != masked);
        level(&mut held, &live, own, spares, balance);
    }
    held.iter_mut().for_each(|of_rank| of_rank.resize(own + spares, None));

    let mapping = |rank: usize| {
        let members = members(domains, rank);
        let in_domain = |id: usize| members.binary_search(&(id / own)).unwrap() * own + id % own;
        let spares = members.iter().flat_map(|&member| &held[member][own..]);
        spares.map(|spare| spare.map_or(-1, |(id, _)| in_domain(id) as i32)).collect()
    };
    let mappings = (0..domains.len()).map(mapping).collect();
    Replicated { balance, spares, physical: rewritten(&logical, held.concat()), logical, mappings }
}

/// Appends replicas to the experts that `ranks` hold.
fn level(held: &mut [Vec<Held>], ranks: &[usize], own: usize, spares: usize, balance: Balance) {
    let load = |held: &[Held]| held.iter().flatten().map(|&(_, rows)| rows).sum::<usize>();
    let target =
        ranks.iter().map(|&it| load(&held[it])).sum::<usize>().div_ceil(ranks.len().max(1));
    loop {
        let donors = ranks.iter().filter(|&&it| load(&held[it]) > target);
        let has_room = |held: &[Held]| load(held) < target && held.len() < own + spares;
        let receivers = ranks.iter().filter(|&&it| has_room(&held[it]));
        let donor = donors.min_by_key(|&&it| Reverse(load(&held[it])));
        let receiver = receivers.min_by_key(|&&it| load(&held[it]));
        let (Some(&donor), Some(&receiver)) = (donor, receiver) else { return };
        while has_room(&held[receiver]) {
            let surplus = load(&held[donor]).saturating_sub(target);
            let room = target - load(&held[receiver]);
            let largest = held[donor].iter_mut().flatten().min_by_key(|it| Reverse(it.1));
            let Some((id, rows)) = largest else { return };
            let (id, moved) = (*id, room.min(*rows));
            if let Balance::Near { min_rows } = balance
                && moved.min(surplus) < min_rows.unwrap_or(target / 64)
            {
                return;
            }
            *rows -= moved;
            held[receiver].push(Some((id, moved)));
            if balance != Balance::Exact {
                break;
            }
        }
    }
}

/// The physical routes under the caller's `placement`. A `masked` rank must have no ids.
pub fn placed(logical: &Routes, placement: &[i32], masked: Option<usize>) -> Routes {
    let (totals, per_rank) = (totals(logical), placement.len() / logical.ids.len());
    let is_live = |&copy: &usize| Some(copy / per_rank) != masked;
    let held = |copy: usize| {
        let id = usize::try_from(placement[copy]).ok()?;
        let copies = (0..placement.len()).filter(|&other| placement[other] == placement[copy]);
        let copies: Vec<_> = copies.filter(is_live).collect();
        let takes_one_more = copies.binary_search(&copy).ok()? < totals[id] % copies.len();
        Some((id, totals[id] / copies.len() + usize::from(takes_one_more)))
    };
    rewritten(logical, (0..placement.len()).map(held).collect())
}

fn totals(routes: &Routes) -> Vec<usize> {
    let mut totals = vec![0; routes.experts];
    let named = routes.ids.iter().flatten().filter(|id| (0..routes.experts as i64).contains(id));
    named.for_each(|&id| totals[id as usize] += 1);
    totals
}

/// Each slot, in the order of the ranks, takes the first copy of its expert that is not yet full.
fn rewritten(logical: &Routes, held: Vec<Held>) -> Routes {
    let mut queues = vec![Vec::new(); logical.experts];
    for (copy, held) in held.iter().enumerate().rev() {
        held.inspect(|&(id, rows)| queues[id].extend(iter::repeat_n(copy as i64, rows)));
    }
    let mut take = |id: i64| queues.get_mut(usize::try_from(id).ok()?)?.pop();
    let ids = logical.ids.iter().map(|ids| ids.iter().map(|&id| take(id).unwrap_or(-1)).collect());
    Routes { experts: held.len(), ids: ids.collect(), ..logical.clone() }
}

/// What the poisoned spares of a domain's `member` hold once all members' `weights` are copied.
pub fn copied(weights: Vec<Table>, mapping: &[i32], member: usize) -> Table {
    let (spares, own) = (mapping.len() / weights.len(), weights[0].rows);
    let ids = mapping[member * spares..][..spares].to_vec();
    Table::new(weights[0].dtype, [spares, weights[0].columns], move |spare, bytes| {
        match usize::try_from(ids[spare]) {
            Ok(id) => weights[id / own].write_row(id % own, bytes),
            Err(_) => bytes.fill(POISON),
        }
    })
}

/// What the `gradients` of a domain's `member` become once all members' `spares` are added.
pub fn summed(gradients: Table, spares: Vec<Table>, mapping: &[i32], member: usize) -> Table {
    let (mapping, per_rank) = (mapping.to_vec(), spares[0].rows);
    Table::new(gradients.dtype, gradients.shape(), move |expert, bytes| {
        let (id, mut sums) = ((member * gradients.rows + expert) as i32, gradients.floats(expert));
        for index in (0..mapping.len()).filter(|&index| mapping[index] == id) {
            let addends = spares[index / per_rank].floats(index % per_rank);
            sums.iter_mut().zip(addends).for_each(|(sum, addend)| *sum += addend);
        }
        encode(gradients.dtype, &sums, bytes);
    })
}
