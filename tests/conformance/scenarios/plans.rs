//! Row budgets, and the lives of plans.

use ferro_ep::{DType, Error, Plan, Routing};

use crate::harness::{
    Arena, Call, Capacity, EXPERT_MAJOR, Guarded, LAYOUTS, Pattern, Prepared, Rank, RankFixture,
    Step, assert_says,
};
use ferro_ep::reference::noise::Seed;
use ferro_ep::reference::placement::Layout;

/// Both layouts, in both memories.
fn variants() -> impl Iterator<Item = Step> {
    let arenas = |layout| [Arena::Shared, Arena::Ordinary].map(|arena| (layout, vec![arena]));
    let step = |(layout, row_arenas)| Step { layout, row_arenas, ..Step::default() };
    LAYOUTS.into_iter().flat_map(arenas).map(step)
}

#[track_caller]
fn assert_short(outcome: ferro_ep::Result<()>, short_rank: usize, rows: usize, capacity: usize) {
    match outcome {
        Err(Error::RowBudget { rank, needed, budget, .. }) => {
            assert_eq!((rank, needed, budget), (short_rank, rows, capacity));
        }
        other => panic!("expected a short row budget, not {other:?}"),
    }
}

fn overflow(fixture: &mut RankFixture, plan: &Plan) -> i32 {
    fixture.buffer.read(plan.overflow()).unwrap()[0]
}

pub fn a_short_row_budget(rank: Rank) {
    let (me, last) = (rank.index(), rank.count() - 1);
    rank.with_default(|fixture| {
        for step in variants() {
            let mut prepared = Prepared::new(fixture, &step);
            let (spec, needed) = (prepared.placement.spec(me), prepared.placement.row_counts());
            let lacking = if me == last { 5 } else { usize::from(me == 0) };
            prepared.plan = fixture.buffer.plan(spec.row_budget(needed[me] - lacking)).unwrap();
            // A step that does not wait for the error goes on to its other calls.
            for call in prepared.calls() {
                let outcome = fixture.run_collective(|buffer| prepared.enqueue(buffer, call));
                assert_short(outcome, last, needed[last], needed[last] - 5);
            }
            prepared.received.check_unchanged(fixture, "dispatch's output");

            let plan = &prepared.plan;
            assert_eq!(overflow(fixture, plan), 5);
            assert_eq!(fixture.buffer.read::<i32>(plan.row_count()).unwrap(), [needed[me] as i32]);
            for view in [plan.expert_counts(), plan.expert_offsets()] {
                assert!(fixture.buffer.read::<i32>(view).unwrap().iter().all(|&rows| rows == 0));
            }
            prepared.plan = fixture.buffer.plan(spec).unwrap();
            prepared.run(fixture);
        }
    });
}

pub fn a_short_output(rank: Rank) {
    rank.with_default(|fixture| {
        for step in variants() {
            let mut prepared = Prepared::new(fixture, &step);
            let needed = prepared.placement.row_counts();
            let rows = needed[rank.index()] - usize::from(rank.is_last());
            let outcome = fixture.run_collective(|buffer| {
                let output = prepared.received.view_mut().slice(0..rows)?;
                let routing = Routing::new(prepared.ids.view());
                buffer.dispatch(&mut prepared.plan, routing, prepared.tokens.view(), output)
            });
            let last = rank.count() - 1;
            assert_short(outcome, last, needed[last], needed[last] - 1);
            prepared.check_nothing_written(fixture);
            prepared.run(fixture);
        }
    });
}

/// A dispatch that moves nothing still routes its plan in full.
pub fn a_short_output_leaves_the_plan_routed(rank: Rank) {
    rank.with_default(|fixture| {
        let step = Step { layout: EXPERT_MAJOR, routed_with_weights: false, ..Step::default() };
        let mut prepared = Prepared::new(fixture, &step);
        let outcome = fixture.run_collective(|buffer| {
            let output = prepared.received.view_mut().slice(0..1)?;
            let routing = Routing::new(prepared.ids.view());
            buffer.dispatch(&mut prepared.plan, routing, prepared.tokens.view(), output)
        });
        assert!(matches!(outcome, Err(Error::RowBudget { .. })), "{outcome:?}");
        prepared.run_call(fixture, Call::DispatchPlanned);
    });
}

/// One rank after the other makes two calls where the others make one. With skewed routing, all must
/// still agree on which rank is too busy to push its tokens.
pub fn a_dispatch_is_a_routing_and_a_planned_dispatch(rank: Rank) {
    let skewed = Step { layout: EXPERT_MAJOR, pattern: Pattern::LastExperts(4), ..Step::default() };
    rank.with_default(|fixture| {
        for (turn, step) in variants().chain(vec![skewed; rank.count()]).enumerate() {
            let mut prepared = Prepared::new(fixture, &step);
            let calls: &[_] = match turn % rank.count() == rank.index() {
                true => &[Call::Route, Call::DispatchPlanned],
                false => &[Call::Dispatch],
            };
            let outcome = fixture.run_collective(|buffer| {
                calls.iter().try_for_each(|&call| prepared.enqueue(buffer, call))
            });
            outcome.unwrap();
            prepared.check(fixture, Call::Dispatch);
        }
    });
}

pub fn a_short_expert_capacity(rank: Rank) {
    let slots = 10 * 4 * rank.count();
    let layout = Layout::ExpertMajor { alignment: 1, capacity: Some(slots) };
    let step =
        Step { layout, tokens: vec![10], pattern: Pattern::LastExperts(1), ..Step::default() };
    rank.with_default(|fixture| {
        let mut prepared = Prepared::new(fixture, &step);
        let spec = prepared.placement.spec(rank.index());
        prepared.plan = fixture.buffer.plan(spec.expert_capacity(slots - 1)).unwrap();
        let outcome = fixture.run_collective(|buffer| prepared.enqueue(buffer, Call::Dispatch));
        assert!(matches!(outcome, Err(Error::RowBudget { .. })), "{outcome:?}");
        assert!(overflow(fixture, &prepared.plan) > 0);
        prepared.check_nothing_written(fixture);

        prepared.plan = fixture.buffer.plan(spec).unwrap();
        prepared.run(fixture);
    });
}

pub fn exact_allocation(rank: Rank) {
    rank.with_default(|fixture| {
        for step in variants() {
            let mut prepared =
                Prepared::new(fixture, &Step { capacity: Capacity::WorstCase, ..step });
            prepared.run_call(fixture, Call::Route);
            prepared.check_nothing_written(fixture);
            let counts = fixture.buffer.counts(&prepared.plan).unwrap();
            let inbox = &prepared.placement.inboxes[rank.index()];
            assert_eq!(counts.rows, inbox.rows.len());
            assert!(counts.per_expert.iter().map(|&n| n as i32).eq(inbox.expert_counts.clone()));

            let (arena, shape) = (prepared.step.row_arenas[0], [counts.rows, prepared.step.hidden]);
            prepared.received = Guarded::output(fixture, arena, DType::Bf16, shape);
            prepared.run_call(fixture, Call::DispatchPlanned);
        }
    });
}

/// With all slots on one rank, and with as much padding as there can be.
pub fn the_worst_case_is_enough(rank: Rank) {
    let step = Step { tokens: vec![33], capacity: Capacity::WorstCase, ..Step::default() };
    let padded = Layout::ExpertMajor { alignment: 32, capacity: None };
    rank.with(rank.config(33, 272, 4), |fixture| {
        let one_rank = Step { pattern: Pattern::LastExperts(4), ..step.clone() };
        one_rank.run_every_way(fixture);
        Step { layout: padded, tokens: vec![1], ..one_rank.clone() }.run(fixture);

        let mut prepared = Prepared::new(fixture, &Step { layout: EXPERT_MAJOR, ..one_rank });
        prepared.plan = fixture.buffer.plan(ferro_ep::PlanSpec::expert_major(16, 4)).unwrap();
        assert_eq!(prepared.plan.row_budget(), rank.count() * 33 * 4);
        prepared.run(fixture);
    });
}

/// All forward dispatches first, then the other calls in a shuffled order, with no wait between.
pub fn hundreds_of_live_plans(rank: Rank) {
    rank.with_default(|fixture| {
        let steps = variants().collect::<Vec<_>>().into_iter().cycle().zip(0..200);
        let small = |(step, seed)| Step { seed, tokens: vec![5, 2, 8], hidden: 16, ..step };
        let mut layers: Vec<_> = steps.map(|step| Prepared::new(fixture, &small(step))).collect();
        let mut later: Vec<_> = (0..layers.len())
            .flat_map(|layer| layers[layer].calls().into_iter().map(move |call| (layer, call)))
            .filter(|&(_, call)| call != Call::Dispatch)
            .collect();
        later.sort_by_key(|&(layer, call)| Seed(7).nth(layer).word(call as usize));

        let outcome = fixture.run_collective(|buffer| {
            layers.iter_mut().try_for_each(|layer| layer.enqueue(buffer, Call::Dispatch))?;
            later.iter().try_for_each(|&(layer, call)| layers[layer].enqueue(buffer, call))
        });
        outcome.unwrap();
        layers.iter().for_each(|layer| layer.check_all(fixture));
    });
}

/// Nothing of a large batch may show in a later, smaller one.
pub fn a_plan_routed_again(rank: Rank) {
    rank.with_default(|fixture| {
        for step in variants() {
            let mut large = Prepared::new(fixture, &Step { tokens: vec![200], ..step.clone() });
            large.run(fixture);
            let mut plan = large.plan;
            for tokens in [vec![3, 1, 7], vec![0], vec![90, 0]] {
                let mut small = Prepared::new(fixture, &Step { tokens, seed: 2, ..step.clone() });
                small.plan = plan;
                small.run(fixture);
                plan = small.plan;
            }
        }
    });
}

pub fn foreign_and_unrouted_plans(rank: Rank) {
    let step = Step { layout: EXPERT_MAJOR, ..Step::default() };
    let foreign = rank.with_default(|fixture| {
        let mut prepared = Prepared::new(fixture, &step);
        prepared.run_call(fixture, Call::Route);
        prepared.plan
    });
    rank.with_default(|fixture| {
        let mut prepared = Prepared::new(fixture, &step);
        let planned =
            [Call::DispatchPlanned, Call::Combine, Call::CombineBackward, Call::CombineWeights];
        for call in planned {
            assert_says(prepared.enqueue(&mut fixture.buffer, call), &["not been routed"]);
        }
        assert_says(fixture.buffer.counts(&prepared.plan), &["not been routed"]);

        let own = std::mem::replace(&mut prepared.plan, foreign);
        for call in planned.into_iter().chain([Call::Route, Call::Dispatch]) {
            assert_says(prepared.enqueue(&mut fixture.buffer, call), &["plan", "another buffer"]);
        }
        assert_says(fixture.buffer.counts(&prepared.plan), &["another buffer"]);
        prepared.check_nothing_written(fixture);
        prepared.plan = own;
        prepared.run(fixture);
    });
}
