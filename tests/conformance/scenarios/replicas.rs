//! Placements, the planner, and the transfers of weights and gradients.

use std::time::Duration;

use ferro_ep::reference::noise::Seed;
use ferro_ep::reference::placement::Routes;
use ferro_ep::reference::replicas::{Replicated, placed, planned};
use ferro_ep::{Balance, Buffer, ConfigBuilder, DType, Error, ViewMut};

use crate::gpu::graphs::{capture, replay};
use crate::gpu::new_stream;
use crate::harness::Arena::{Ordinary, Shared};
use crate::harness::Strides::{Dense, Misaligned};
use crate::harness::replicas::{Batch, Transfer, members};
use crate::harness::{
    Call, EXPERT_MAJOR, LOST, Prepared, Rank, RankFixture, Step, Survivors, assert_says,
};

const OWN: usize = 5;
const TOPK: usize = 2;
const NEAR: Balance = Balance::Near { min_rows: None };

/// The counts take several rows and tokens of such a buffer, and an expert several pieces of its ring.
fn config(rank: Rank) -> ConfigBuilder {
    rank.config(100, 16, TOPK).ring_bytes(0)
}

/// Uneven batches, one of them empty. Low experts are the hottest, and some slots name none.
fn skewed(rank: Rank, seed: u64) -> Routes {
    let experts = OWN * rank.count();
    let ids = |source: usize| {
        let draw = |slot| Seed(seed).nth(source).word(slot) as usize;
        let id = |slot| (draw(slot) % (1 + (draw(slot) >> 32) % (experts + 1))) as i64 - 1;
        (0..[100, 37, 0][source % 3] * TOPK).map(id).collect()
    };
    Seed(seed).routes((0..rank.count()).map(ids).collect(), experts, TOPK)
}

/// Every expert in reverse order, and then copies of the first two and empty places.
fn placement(rank: Rank) -> Vec<i32> {
    let copies = [0, -1, 1, 0].into_iter().cycle().take(2 * rank.count());
    (0..(OWN * rank.count()) as i32).rev().chain(copies).collect()
}

/// Three spares a rank. One expert is everywhere, even on its owner and twice on a rank.
fn mapping(buffer: &Buffer) -> Vec<i32> {
    let count = members(buffer).0;
    let spares = |member: usize| [1, [-1, 1][member % 2], ((member + 1) % count * OWN + 4) as i32];
    (0..count).flat_map(spares).collect()
}

fn transfer(fixture: &mut RankFixture, mapping: &[i32], columns: usize) -> Transfer {
    Transfer::new(fixture, mapping, DType::Bf16, [OWN, columns], (Ordinary, Dense))
}

fn plan_and_check(fixture: &mut RankFixture, expected: &Replicated) {
    let mut balancer = fixture.buffer.balancer(expected.logical.experts).unwrap();
    let mut batch = Batch::to_plan(fixture, expected);
    fixture.run_collective(|buffer| batch.plan(buffer, &mut balancer, expected)).unwrap();
    batch.check_plan(fixture, expected);
}

pub fn replicas_level_each_domain(rank: Rank) {
    rank.with(config(rank), |fixture| {
        let domains = fixture.buffer.domains().to_vec();
        let choosy = Balance::Near { min_rows: Some(20) };
        for (seed, (balance, spares)) in (1..).zip([(Balance::Exact, OWN), (NEAR, 2), (choosy, 1)])
        {
            plan_and_check(fixture, &planned(skewed(rank, seed), balance, spares, &domains, None));
        }
        // The counts travel by a dispatch, but are no expert's rows.
        assert!(fixture.buffer.counters().unwrap().rows_by_expert.iter().all(|&rows| rows == 0));
    });
}

pub fn placed_replicas_share_their_rows_evenly(rank: Rank) {
    rank.with(config(rank), |fixture| {
        let (mut logical, mut placement) = (skewed(rank, 1), placement(rank));
        let mut balancer = fixture.buffer.balancer(logical.experts).unwrap();
        for has_bad_id in [true, false] {
            logical.ids[0][5] = if has_bad_id { logical.experts as i64 } else { 0 };
            let mut batch = Batch::to_place(fixture, &logical, &placement);
            let outcome = fixture.run_collective(|buffer| batch.place(buffer, &mut balancer));
            match outcome {
                Err(Error::ExpertOutOfRange { token: 2, slot: 1, .. }) if has_bad_id => {
                    assert_eq!(rank.index(), 0);
                }
                other => assert!(other.is_ok() && !(has_bad_id && rank.index() == 0), "{other:?}"),
            }
            batch.check_ids(fixture, &placed(&logical, &placement, None));
            placement.rotate_left(3);
        }
    });
}

pub fn replicas_in_any_memory_get_weights_and_give_gradients(rank: Rank) {
    rank.with(config(rank), |fixture| {
        let mapping = mapping(&fixture.buffer);
        let mixed = [(Shared, Dense), (Ordinary, Dense), (Shared, Misaligned)][rank.index() % 3];
        for (dtype, columns, spares) in [
            (DType::Bf16, 2056, (Shared, Dense)),
            (DType::F32, 260, mixed),
            (DType::F16, 67, mixed),
            (DType::U8, 3, (Ordinary, Dense)),
        ] {
            let mut tensors = Transfer::new(fixture, &mapping, dtype, [OWN, columns], spares);
            fixture.run_collective(|buffer| tensors.copy(buffer)).unwrap();
            tensors.check_copy(fixture);
            if dtype != DType::U8 {
                fixture.run_collective(|buffer| tensors.sum(buffer)).unwrap();
                tensors.check_sum(fixture);
            }
        }
    });
}

/// Nothing but the calls themselves keeps the ranks in step, and each rank is late for one.
pub fn replicas_share_the_ring_with_other_calls(rank: Rank) {
    rank.with(rank.config(4, 16, TOPK).ring_bytes(0), |fixture| {
        let step = Step { tokens: vec![4], hidden: 16, topk: TOPK, ..Step::default() };
        let mut prepared = Prepared::new(fixture, &Step { layout: EXPERT_MAJOR, ..step });
        // Its three spares are larger than the ring.
        let mut tensors = transfer(fixture, &mapping(&fixture.buffer), 25_000);
        let outcome = fixture.run_collective(|buffer| {
            (0..4).try_for_each(|turn| {
                if turn % rank.count() == rank.index() {
                    rank.sleep(Duration::from_millis(2));
                }
                match turn {
                    0 => prepared.enqueue(buffer, Call::Dispatch),
                    1 => tensors.copy(buffer),
                    2 => prepared.enqueue(buffer, Call::Combine),
                    _ => tensors.sum(buffer),
                }
            })
        });
        outcome.unwrap();
        tensors.check_copy(fixture);
        tensors.check_sum(fixture);
        [Call::Dispatch, Call::Combine].into_iter().for_each(|call| prepared.check(fixture, call));
    });
}

pub fn bad_arguments_of_replicas(rank: Rank) {
    rank.with(config(rank), |fixture| {
        let domains = fixture.buffer.domains().to_vec();
        let expected = planned(skewed(rank, 1), NEAR, 2, &domains, None);
        let (mut batch, experts) = (Batch::to_plan(fixture, &expected), expected.logical.experts);
        let mut tensors = transfer(fixture, &mapping(&fixture.buffer), 8);
        let buffer = &mut fixture.buffer;

        assert_says(buffer.balancer(0), &["expert count"]);
        assert_says(buffer.balancer(2048), &["raise max_tokens"]);
        let [mut balancer, mut uneven] =
            [experts, experts + 1].map(|n| buffer.balancer(n).unwrap());
        assert_says(batch.plan(buffer, &mut uneven, &expected), &["shared evenly"]);
        let exact = Replicated { balance: Balance::Exact, ..expected.clone() };
        assert_says(batch.plan(buffer, &mut balancer, &exact), &["5 spares a rank, not 2"]);
        assert_says(batch.place(buffer, &mut balancer), &["the placement"]);

        let Transfer { weights, spare_weights, gradients, mapping, .. } = &mut tensors;
        let outcome = buffer.copy_weights(weights.view(), gradients.view_mut(), mapping.view());
        assert_says(outcome, &["the mapping has shape"]);
        // SAFETY: the call is refused for this overlap.
        let overlapping = unsafe { ViewMut::from_view(weights.view().slice(0..3).unwrap()) };
        assert_says(
            buffer.copy_weights(weights.view(), overlapping, mapping.view()),
            &["overlaps"],
        );
        let outcome =
            buffer.sum_gradients(batch.table.view_mut(), spare_weights.view(), mapping.view());
        assert_says(outcome, &["the spares has type"]);

        plan_and_check(fixture, &expected);
    });
}

pub fn ranks_that_disagree_on_replicas(rank: Rank) {
    rank.with(config(rank), |fixture| {
        let (logical, mut placement) = (skewed(rank, 1), placement(rank));
        let mut balancer = fixture.buffer.balancer(logical.experts).unwrap();
        placement.swap(0, usize::from(rank.is_last()));
        let mut batch = Batch::to_place(fixture, &logical, &placement);
        let outcome = fixture.run_collective(|buffer| batch.place(buffer, &mut balancer));
        assert!(matches!(outcome, Err(Error::CallMismatch { .. })), "{outcome:?}");
        assert_says(outcome, &["placement", &format!("rank {}", rank.count() - 1)]);
        batch.check_failed(fixture);

        let (count, member) = members(&fixture.buffer);
        for differs in ["placement", "bytes per expert"] {
            fixture.buffer.regroup(rank.group).unwrap();
            let (mut mapping, mut columns) = (mapping(&fixture.buffer), 8);
            match differs {
                _ if member > 0 => {}
                "placement" => mapping[0] = 2,
                _ => columns = 9,
            }
            let mut tensors = transfer(fixture, &mapping, columns);
            let outcome = fixture.run_collective(|buffer| tensors.sum(buffer));
            if count > 1 {
                assert_says(outcome, &[differs]);
                tensors.check_sum_failed(fixture);
            }
        }
    });
}

pub fn a_bad_table_of_replicas(rank: Rank) {
    rank.with(config(rank), |fixture| {
        let logical = skewed(rank, 1);
        let (mut balancer, last) =
            (fixture.buffer.balancer(logical.experts).unwrap(), logical.experts - 1);
        for (id, message) in [(-1, format!("expert {last} no physical")), (-2, "element 0".into())]
        {
            let placement = [&[id], &placement(rank)[1..]].concat();
            let mut batch = Batch::to_place(fixture, &logical, &placement);
            let outcome = fixture.run_collective(|buffer| batch.place(buffer, &mut balancer));
            assert_says(outcome, &[&message, "regroup"]);
            batch.check_failed(fixture);
            fixture.buffer.regroup(rank.group).unwrap();
        }
        let mut mapping = mapping(&fixture.buffer);
        mapping[2] = logical.experts as i32;
        let mut tensors = transfer(fixture, &mapping, 8);
        assert_says(fixture.run_collective(|buffer| tensors.sum(buffer)), &["element 2"]);
        tensors.check_sum_failed(fixture);
    });
}

pub fn a_rank_that_misses_a_sum_of_replicas(rank: Rank) {
    rank.with(config(rank).timeout(Duration::from_millis(700)), |fixture| {
        let (last, domains) = (rank.count() - 1, fixture.buffer.domains().to_vec());
        let mut tensors = transfer(fixture, &mapping(&fixture.buffer), 8);
        let outcome = fixture
            .run_collective(|buffer| if rank.is_last() { Ok(()) } else { tensors.sum(buffer) });
        match outcome {
            Err(Error::Timeout { operation: "sum_gradients", missing, .. }) => {
                assert_eq!((missing, domains[rank.index()]), (vec![last], domains[last]));
                tensors.check_sum_failed(fixture);
            }
            _ if rank.is_last() => outcome.unwrap(),
            _ => {
                assert!(outcome.is_ok() && domains[rank.index()] != domains[last], "{outcome:?}");
                tensors.check_sum(fixture);
            }
        }
        // The ranks have now passed different numbers of barriers.
        if fixture.buffer.network().is_none() {
            fixture.buffer.regroup(rank.group).unwrap();
            fixture.run_collective(|buffer| tensors.copy(buffer)).unwrap();
            tensors.check_copy(fixture);
        }
    });
}

pub fn a_masked_rank_gets_no_replica(rank: Rank) {
    rank.with(config(rank), |fixture| {
        let (lost, domains) = (rank.count() - 1, fixture.buffer.domains().to_vec());
        let (mut logical, placement) = (skewed(rank, 1), placement(rank));
        logical.ids[lost].clear();
        let expected = planned(logical.clone(), Balance::Exact, OWN, &domains, Some(lost));
        let mut balancer = fixture.buffer.balancer(logical.experts).unwrap();
        let mut to_plan = Batch::to_plan(fixture, &expected);
        let mut to_place = Batch::to_place(fixture, &logical, &placement);
        let mut tensors = transfer(fixture, &expected.mappings[rank.index()], 8);
        let outcome = fixture.run_collective(|buffer| {
            if rank.is_last() {
                return Ok(());
            }
            buffer.mask(lost)?;
            to_plan.plan(buffer, &mut balancer, &expected)?;
            to_place.place(buffer, &mut balancer)?;
            tensors.copy(buffer)?;
            tensors.sum(buffer)
        });
        outcome.unwrap();
        if !rank.is_last() {
            to_plan.check_plan(fixture, &expected);
            to_place.check_ids(fixture, &placed(&logical, &placement, Some(lost)));
            tensors.check_copy(fixture);
            tensors.check_sum(fixture);
        }
    });
}

/// The absent rank comes first, and the ranks after it must keep their rows of the mapping.
pub fn an_absent_rank_gets_no_replica(rank: Rank) {
    let [survivors, present] = Survivors::of(rank);
    Survivors::run(rank, || {
        let buffer = rank.join(&present, config(rank));
        let mut fixture = RankFixture::new(Rank { group: &survivors, ..rank }, buffer);
        let mut logical = skewed(rank, 1);
        logical.ids[LOST].clear();
        let expected = planned(logical, Balance::Exact, OWN, fixture.buffer.domains(), Some(LOST));
        plan_and_check(&mut fixture, &expected);

        let mapping = &expected.mappings[rank.index()];
        // A survivor that is alone in its domain has no rank to give rows to.
        let domains = fixture.buffer.domains();
        let is_neighbour = |other| other != rank.index() && domains[other] == domains[rank.index()];
        let has_neighbour = (LOST + 1..rank.count()).any(is_neighbour);
        assert_eq!(mapping.iter().any(|&expert| expert >= 0), has_neighbour);
        let mut tensors = transfer(&mut fixture, mapping, 8);
        let outcome = fixture.run_collective(|it| tensors.copy(it).and_then(|()| tensors.sum(it)));
        outcome.unwrap();
        tensors.check_copy(&mut fixture);
        tensors.check_sum(&mut fixture);
        fixture.into_buffer().close(&present).unwrap();
    });
}

pub fn replicas_in_a_graph_follow_the_batch_and_the_placement(rank: Rank) {
    rank.with(config(rank), |fixture| {
        let (stream, domains) = (new_stream(fixture), fixture.buffer.domains().to_vec());
        fixture.buffer.set_stream(&stream).unwrap();
        let plan_of = |seed| planned(skewed(rank, seed), Balance::Exact, OWN, &domains, None);
        let (first, mut placement) = (plan_of(1), placement(rank));
        let mut balancer = fixture.buffer.balancer(first.logical.experts).unwrap();
        let start = fixture.mark();
        // Each round's tensors take the addresses of those that were captured.
        let mut tensors_of = |fixture: &mut RankFixture, expected: &Replicated| {
            fixture.rewind(start.clone());
            placement.rotate_left(1);
            let to_plan = Batch::to_plan(fixture, expected);
            let to_place = Batch::to_place(fixture, &expected.logical, &placement);
            let tensors = transfer(fixture, &expected.mappings[rank.index()], 25_000);
            (to_plan, to_place, tensors, placed(&expected.logical, &placement, None))
        };
        let (mut to_plan, mut to_place, mut tensors, _) = tensors_of(fixture, &first);
        let graph = capture(fixture, &stream, |buffer| {
            to_plan.plan(buffer, &mut balancer, &first)?;
            to_place.place(buffer, &mut balancer)?;
            tensors.copy(buffer)?;
            tensors.sum(buffer)
        });
        for expected in [2, 3].map(plan_of) {
            let (to_plan, to_place, tensors, physical) = tensors_of(fixture, &expected);
            replay(fixture, &graph).unwrap();
            to_plan.check_plan(fixture, &expected);
            to_place.check_ids(fixture, &physical);
            tensors.check_copy(fixture);
            tensors.check_sum(fixture);
        }
    });
}
