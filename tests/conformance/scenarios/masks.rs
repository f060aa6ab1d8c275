//! Carrying on without a rank.

use std::time::Duration;

use ferro_ep::group::Bootstrap;
use ferro_ep::{ConfigBuilder, Error};

use crate::harness::{
    Arena, Call, EXPERT_MAJOR, LAYOUTS, LOST, Prepared, Rank, RankFixture, Step, Survivors,
    assert_says,
};

const DEADLINE: Duration = Duration::from_millis(1000);

/// Runs `first` on all ranks and `then` on the survivors. The lost rank must then find itself
/// masked, and all must work again once they have regrouped.
fn without_a_rank(
    rank: Rank,
    config: ConfigBuilder,
    first: impl FnOnce(&mut RankFixture) -> Prepared,
    then: impl FnOnce(&mut RankFixture, &mut Prepared, &dyn Bootstrap),
) {
    let [survivors, renumbered] = Survivors::of(rank);
    rank.with(config, |fixture| {
        let mut prepared = first(fixture);
        Survivors::run(rank, || {
            fixture.rank = Rank { group: &survivors, ..rank };
            then(fixture, &mut prepared, &renumbered);
            assert_eq!(fixture.buffer.masked_ranks().unwrap(), [LOST]);
            fixture.rank = rank;
        });

        // Across domains, a dispatch may find all that it needs, and so never wait.
        let call = if fixture.buffer.network().is_some() { Call::Dispatch } else { Call::Combine };
        let outcome = fixture.run_collective(|buffer| {
            if rank.index() == LOST { prepared.enqueue(buffer, call) } else { Ok(()) }
        });
        assert_eq!(
            matches!(outcome, Err(Error::Masked { .. })),
            rank.index() == LOST,
            "{outcome:?}"
        );

        fixture.buffer.regroup(rank.group).unwrap();
        Step::default().run_every_way(fixture);
    });
}

fn dispatched(fixture: &mut RankFixture, step: &Step) -> Prepared {
    let mut prepared = Prepared::new(fixture, step);
    prepared.run_call(fixture, Call::Dispatch);
    prepared
}

fn combine_without_the_lost_rank(fixture: &mut RankFixture, prepared: &mut Prepared) {
    prepared.lose_addends_of(fixture, &[LOST]);
    fixture.run_collective(|buffer| prepared.enqueue(buffer, Call::Combine)).unwrap();
    prepared.check(fixture, Call::Combine);
}

fn survivors_step() -> Step {
    Step { masked: Some(LOST), ..Step::default() }
}

pub fn a_masked_rank_is_left_out(rank: Rank) {
    for (layout, arena) in LAYOUTS.into_iter().zip([Arena::Shared, Arena::Ordinary]) {
        let step = Step { layout, row_arenas: vec![arena], ..Step::default() };
        let first = |fixture: &mut RankFixture| dispatched(fixture, &step);
        without_a_rank(rank, rank.config(64, 272, 4).ring_bytes(0), first, |fixture, older, _| {
            assert_says(fixture.buffer.mask(rank.index()), &["cannot mask itself"]);
            assert_says(fixture.buffer.mask(rank.count()), &["rank to mask", "from 0 to"]);
            fixture.buffer.mask(LOST).unwrap();
            combine_without_the_lost_rank(fixture, older);
            let refused =
                fixture.run_collective(|buffer| older.enqueue(buffer, Call::DispatchPlanned));
            assert_says(refused, &["not routed", "after a mask"]);
            survivors_step().run_every_way(fixture);
        });
    }
}

/// `mask` and `regroup` tell a rank by a write to its window, so one that later finds itself
/// unmasked was not written to.
pub fn a_dead_rank_is_never_written_to(rank: Rank) {
    let [survivors, renumbered] = Survivors::of(rank);
    rank.with(rank.config(64, 272, 4).timeout(DEADLINE), |fixture| {
        let mut prepared = dispatched(fixture, &Step { layout: EXPERT_MAJOR, ..Step::default() });
        Survivors::run(rank, || {
            fixture.rank = Rank { group: &survivors, ..rank };
            fixture.buffer.mask_dead(LOST).unwrap();
            combine_without_the_lost_rank(fixture, &mut prepared);
            fixture.buffer.regroup(&renumbered).unwrap();
            Step { layout: EXPERT_MAJOR, ..survivors_step() }.run(fixture);
            fixture.rank = rank;
        });
        let outcome = fixture.run_collective(|buffer| {
            if rank.index() == LOST { prepared.enqueue(buffer, Call::Combine) } else { Ok(()) }
        });
        let timed_out = matches!(outcome, Err(Error::Timeout { .. }));
        assert_eq!(timed_out, rank.index() == LOST, "{outcome:?}");
    });
}

pub fn survivors_regroup_after_a_timeout(rank: Rank) {
    let first = |fixture: &mut RankFixture| {
        dispatched(fixture, &Step { layout: EXPERT_MAJOR, ..Step::default() })
    };
    without_a_rank(
        rank,
        rank.config(64, 272, 4).timeout(DEADLINE),
        first,
        |fixture, older, survivors| {
            let outcome = fixture.run_collective(|buffer| older.enqueue(buffer, Call::Combine));
            assert!(
                matches!(&outcome, Err(Error::Timeout { missing, .. }) if *missing == [LOST]),
                "{outcome:?}"
            );
            fixture.buffer.regroup(survivors).unwrap();
            let refused = fixture.run_collective(|buffer| older.enqueue(buffer, Call::Combine));
            assert_says(refused, &["not routed", "regroup"]);
            survivors_step().run_every_way(fixture);
        },
    );
}

/// Such a plan gives no slot a row, and the rank that would say so is gone.
pub fn a_plan_that_overflowed_on_a_masked_rank_is_refused(rank: Rank) {
    let first = |fixture: &mut RankFixture| {
        let mut prepared =
            Prepared::new(fixture, &Step { layout: EXPERT_MAJOR, ..Step::default() });
        if rank.index() == LOST {
            prepared.plan =
                fixture.buffer.plan(prepared.placement.spec(LOST).row_budget(1)).unwrap();
        }
        assert_says(
            fixture.run_collective(|buffer| prepared.enqueue(buffer, Call::Route)),
            &["capacity is 1;"],
        );
        prepared
    };
    without_a_rank(rank, rank.config(64, 272, 4), first, |fixture, short, _| {
        fixture.buffer.mask(LOST).unwrap();
        assert_says(
            fixture.run_collective(|buffer| short.enqueue(buffer, Call::Combine)),
            &["not routed"],
        );
        short.check_nothing_written(fixture);
    });
}

/// The count of calls wraps around at the 16th.
pub fn a_regroup_ends_all_plans_at_any_count_of_calls(rank: Rank) {
    for calls in 13..=16 {
        rank.with(rank.config(64, 272, 4), |fixture| {
            let mut prepared = Prepared::new(fixture, &Step::default());
            let route =
                |buffer: &mut _| (0..calls).try_for_each(|_| prepared.enqueue(buffer, Call::Route));
            fixture.run_collective(route).unwrap();
            fixture.buffer.regroup(rank.group).unwrap();
            assert_says(
                fixture.run_collective(|buffer| prepared.enqueue(buffer, Call::Combine)),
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
    // No process dies here.
    let config = config.mask_with_any_handle(true);
    let first = |fixture: &mut RankFixture| {
        dispatched(fixture, &Step { layout: EXPERT_MAJOR, ..Step::default() })
    };
    let step = Step { layout: EXPERT_MAJOR, ..survivors_step() };
    without_a_rank(rank, config.clone(), first, |fixture, _, _| {
        // Tokens leave for another domain before the rank is missed, so this call's bytes differ.
        if fixture.buffer.network().is_some() {
            let mut masking = Prepared::new(fixture, &step);
            fixture.run_collective(|buffer| masking.enqueue(buffer, Call::Dispatch)).unwrap();
            masking.check(fixture, Call::Dispatch);
        }
        step.run(fixture);
    });
    without_a_rank(rank, config, first, |fixture, older, _| {
        combine_without_the_lost_rank(fixture, older);
        step.run(fixture);
    });
}
