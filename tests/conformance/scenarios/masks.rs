//! Carrying on without a rank.

use std::time::Duration;

use ferro_ep::group::Bootstrap;
use ferro_ep::{ConfigBuilder, Error};

use crate::harness::{
    Call, EXPERT_MAJOR, Home, LAYOUTS, Prepared, Rank, Station, Step, assert_says,
};

/// The rank that the others are usually compared with.
const LOST: usize = 0;
const DEADLINE: Duration = Duration::from_millis(1000);

/// The other ranks, on top of the whole group. The lost rank answers their all-gathers with
/// nothing, and never touches its buffer meanwhile.
struct Survivors<'a> {
    all: &'a dyn Bootstrap,
    /// Otherwise all keep their ranks, and the lost one seems to send zeros.
    renumbered: bool,
}

impl Bootstrap for Survivors<'_> {
    fn rank(&self) -> usize {
        self.all.rank() - usize::from(self.renumbered)
    }

    fn size(&self) -> usize {
        self.all.size() - usize::from(self.renumbered)
    }

    fn all_gather(&self, bytes: &[u8]) -> ferro_ep::Result<Vec<Vec<u8>>> {
        let marked = self.all.all_gather(&[&[1], bytes].concat())?;
        let lost = (!self.renumbered).then(|| vec![0; bytes.len()]);
        Ok(lost.into_iter().chain(marked[1..].iter().map(|bytes| bytes[1..].to_vec())).collect())
    }
}

/// Runs `first` on all ranks and `then` on the survivors. The lost rank must then find itself
/// masked, and all must work again once they have regrouped.
fn without_a_rank(
    rank: Rank,
    config: ConfigBuilder,
    first: impl FnOnce(&mut Station) -> Prepared,
    then: impl FnOnce(&mut Station, &mut Prepared, &dyn Bootstrap),
) {
    let [survivors, renumbered] =
        [false, true].map(|renumbered| Survivors { all: rank.group, renumbered });
    rank.with(config, |station| {
        let mut prepared = first(station);
        if rank.index() == LOST {
            while rank.group.all_gather(&[]).unwrap().iter().any(|bytes| !bytes.is_empty()) {}
        } else {
            station.rank = Rank { group: &survivors, ..rank };
            then(station, &mut prepared, &renumbered);
            assert_eq!(station.buffer.masked_ranks().unwrap(), [LOST]);
            rank.barrier();
            station.rank = rank;
        }

        let outcome = station.together(|buffer| {
            if rank.index() == LOST { prepared.enqueue(buffer, Call::Combine) } else { Ok(()) }
        });
        assert_eq!(
            matches!(outcome, Err(Error::Masked { .. })),
            rank.index() == LOST,
            "{outcome:?}"
        );

        station.buffer.regroup(rank.group).unwrap();
        Step::default().run_every_way(station);
    });
}

fn dispatched(station: &mut Station, step: &Step) -> Prepared {
    let mut prepared = Prepared::new(station, step);
    prepared.run_call(station, Call::Dispatch);
    prepared
}

fn combine_without_the_lost_rank(station: &mut Station, prepared: &mut Prepared) {
    prepared.lose_terms_of(station, LOST);
    station.together(|buffer| prepared.enqueue(buffer, Call::Combine)).unwrap();
    prepared.check(station, Call::Combine);
}

fn survivors_step() -> Step {
    Step { masked: Some(LOST), ..Step::default() }
}

pub fn a_masked_rank_is_left_out(rank: Rank) {
    for (layout, home) in LAYOUTS.into_iter().zip([Home::Shared, Home::Ordinary]) {
        let step = Step { layout, row_homes: vec![home], ..Step::default() };
        let first = |station: &mut Station| dispatched(station, &step);
        without_a_rank(rank, rank.config(64, 272, 4).ring_bytes(0), first, |station, older, _| {
            assert_says(station.buffer.mask(rank.index()), &["cannot mask itself"]);
            assert_says(station.buffer.mask(rank.count()), &["rank to mask", "from 0 to"]);
            station.buffer.mask(LOST).unwrap();
            combine_without_the_lost_rank(station, older);
            let refused = station.together(|buffer| older.enqueue(buffer, Call::DispatchPlanned));
            assert_says(refused, &["not routed", "after a mask"]);
            survivors_step().run_every_way(station);
        });
    }
}

pub fn survivors_regroup_after_a_timeout(rank: Rank) {
    let first = |station: &mut Station| {
        dispatched(station, &Step { layout: EXPERT_MAJOR, ..Step::default() })
    };
    without_a_rank(
        rank,
        rank.config(64, 272, 4).timeout(DEADLINE),
        first,
        |station, older, survivors| {
            let outcome = station.together(|buffer| older.enqueue(buffer, Call::Combine));
            assert!(
                matches!(&outcome, Err(Error::Timeout { missing, .. }) if *missing == [LOST]),
                "{outcome:?}"
            );
            station.buffer.regroup(survivors).unwrap();
            let refused = station.together(|buffer| older.enqueue(buffer, Call::Combine));
            assert_says(refused, &["not routed", "regroup"]);
            survivors_step().run_every_way(station);
        },
    );
}

/// No row has a place in such a plan, and the rank that would say so is gone.
pub fn a_plan_that_overflowed_on_a_masked_rank_is_refused(rank: Rank) {
    let first = |station: &mut Station| {
        let mut prepared =
            Prepared::new(station, &Step { layout: EXPERT_MAJOR, ..Step::default() });
        if rank.index() == LOST {
            prepared.plan =
                station.buffer.plan(prepared.placement.spec(LOST).row_budget(1)).unwrap();
        }
        assert_says(
            station.together(|buffer| prepared.enqueue(buffer, Call::Route)),
            &["room for 1;"],
        );
        prepared
    };
    without_a_rank(rank, rank.config(64, 272, 4), first, |station, short, _| {
        station.buffer.mask(LOST).unwrap();
        assert_says(
            station.together(|buffer| short.enqueue(buffer, Call::Combine)),
            &["not routed"],
        );
        short.check_nothing_written(station);
    });
}

/// The count of calls wraps around at the 16th.
pub fn a_regroup_ends_all_plans_at_any_count_of_calls(rank: Rank) {
    for calls in 13..=16 {
        rank.with(rank.config(64, 272, 4), |station| {
            let mut prepared = Prepared::new(station, &Step::default());
            let route =
                |buffer: &mut _| (0..calls).try_for_each(|_| prepared.enqueue(buffer, Call::Route));
            station.together(route).unwrap();
            station.buffer.regroup(rank.group).unwrap();
            assert_says(
                station.together(|buffer| prepared.enqueue(buffer, Call::Combine)),
                &["not routed"],
            );
        });
    }
}

pub fn ranks_of_different_buffers_cannot_regroup(rank: Rank) {
    let mut buffers = [0, 1].map(|_| rank.buffer(rank.config(8, 8, 1).heap_bytes(0)));
    assert_says(buffers[usize::from(rank.is_last())].regroup(rank.group), &["different buffers"]);
    buffers.into_iter().for_each(|buffer| buffer.close(rank.group).unwrap());
}

/// The rank is lost before a dispatch, or between a dispatch and its combine.
pub fn a_missing_rank_is_masked(rank: Rank) {
    let config = rank.config(64, 272, 4).timeout(DEADLINE).mask_missing(true);
    let first = |station: &mut Station| {
        dispatched(station, &Step { layout: EXPERT_MAJOR, ..Step::default() })
    };
    let step = Step { layout: EXPERT_MAJOR, ..survivors_step() };
    without_a_rank(rank, config.clone(), first, |station, _, _| step.run(station));
    without_a_rank(rank, config, first, |station, older, _| {
        combine_without_the_lost_rank(station, older);
        step.run(station);
    });
}
