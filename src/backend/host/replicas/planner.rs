//! Chooses the replicas of one NVLink domain, as `csrc/replicas/planner.cuh` describes.

use std::cmp::Reverse;

use crate::kernel_args::{self, ReplicaArgs, ReplicaCall};

/// A physical expert that holds a logical one.
#[derive(Clone, Copy)]
pub(super) struct Held {
    pub(super) expert: usize,
    pub(super) rows: u64,
}

/// Levels a domain whose experts still have all their rows on their owners. `placement` is by
/// physical expert, and `members` are the domain's ranks that are not masked.
pub(super) fn plan_domain(args: &ReplicaArgs, members: &[usize], placement: &mut [Option<Held>]) {
    let (own, spares) = (args.own_experts as usize, args.spares as usize);
    let first_of = |member: usize| members[member] * (own + spares);
    let rows = |held: &Option<Held>| held.map_or(0, |held| held.rows);
    let load = |member| placement[first_of(member)..][..own].iter().map(rows).sum();
    let mut loads: Vec<u64> = (0..members.len()).map(load).collect();
    let mut used_spares = vec![0; members.len()];

    let is_exact = args.header.call() == ReplicaCall::PlanExact;
    let target = loads.iter().sum::<u64>().div_ceil(members.len().max(1) as u64);
    let min_rows = match args.header.field(kernel_args::REPLICA_MIN_ROWS) {
        0 => target / u64::from(kernel_args::MIN_ROWS_DIVISOR),
        asked => asked.into(),
    };
    let mut last_pair = None;
    loop {
        let surplus = |member: usize| loads[member].saturating_sub(target);
        let room = |member: usize| match used_spares[member] < spares {
            true => target.saturating_sub(loads[member]),
            false => 0,
        };
        let kept = last_pair.filter(|&(_, receiver)| is_exact && room(receiver) > 0);
        let pair = kept.or_else(|| best_of(loads.len(), surplus).zip(best_of(loads.len(), room)));
        let Some((donor, receiver)) = pair else { return };
        let donors = &mut placement[first_of(donor)..][..own];
        let largest = best_of(own, |index| rows(&donors[index]));
        let Some(from) = largest.and_then(|index| donors[index].as_mut()) else { return };
        let moved = room(receiver).min(from.rows);
        if !is_exact && moved.min(surplus(donor)) < min_rows {
            return;
        }
        from.rows -= moved;
        let replica = Held { expert: from.expert, rows: moved };
        placement[first_of(receiver) + own + used_spares[receiver]] = Some(replica);
        used_spares[receiver] += 1;
        loads[receiver] += moved;
        loads[donor] -= moved;
        last_pair = pair;
    }
}

/// The first index below `count` with the highest score, unless all scores are 0.
fn best_of(count: usize, score: impl Fn(usize) -> u64) -> Option<usize> {
    (0..count).filter(|&index| score(index) > 0).min_by_key(|&index| Reverse(score(index)))
}
