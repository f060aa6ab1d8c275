//! CUDA graphs.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::{CudaGraph, CudaStream};
use ferro_ep::{Buffer, ConfigBuilder, DType, Error, Memory};

use super::new_stream;
use crate::harness::Arena::{Ordinary, Shared};
use crate::harness::{
    Call, Capacity, EXPERT_MAJOR, LAYOUTS, Pattern, Prepared, Rank, RankFixture, Step, assert_says,
};
use crate::scenarios::membership::replace;
use ferro_ep::reference::noise::Seed;

/// With the smallest ring.
fn with_stream(rank: Rank, work: impl FnOnce(&mut RankFixture, &Arc<CudaStream>)) {
    with_stream_and(rank.config(300, 272, 4).ring_bytes(0), rank, work);
}

fn with_stream_and(
    config: ConfigBuilder,
    rank: Rank,
    work: impl FnOnce(&mut RankFixture, &Arc<CudaStream>),
) {
    rank.with(config, |fixture| {
        let stream = new_stream(fixture);
        fixture.buffer.set_stream(&stream).unwrap();
        work(fixture, &stream);
    });
}

/// The barriers keep other threads from synchronising the context during the capture.
pub fn capture(
    fixture: &mut RankFixture,
    stream: &Arc<CudaStream>,
    calls: impl FnOnce(&mut Buffer) -> ferro_ep::Result<()>,
) -> CudaGraph {
    fixture.rank.barrier();
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    let outcome = calls(&mut fixture.buffer);
    let graph = stream.end_capture(CUgraphInstantiate_flags(0));
    outcome.unwrap();
    let graph = graph.unwrap().expect("nothing was captured");
    fixture.rank.barrier();
    graph.upload().unwrap();
    stream.synchronize().unwrap();
    graph
}

pub fn replay(fixture: &mut RankFixture, graph: &CudaGraph) -> ferro_ep::Result<()> {
    fixture.run_collective(|_| {
        graph.launch().unwrap();
        Ok(())
    })
}

pub fn the_first_call_is_captured_and_the_routing_changes_between_replays(rank: Rank) {
    for (layout, arena) in LAYOUTS.into_iter().flat_map(|l| [(l, Shared), (l, Ordinary)]) {
        with_stream(rank, |fixture, stream| {
            let (pattern, capacity, row_arenas) =
                (Pattern::Masked(2), Capacity::WorstCase, vec![arena]);
            let step = Step { layout, pattern, capacity, row_arenas, ..Step::default() };
            let mut prepared = Prepared::new(fixture, &step);
            let graph = capture(fixture, stream, |buffer| prepared.enqueue_all(buffer));
            prepared.check_nothing_written(fixture);
            for seed in 2..6 {
                replay(fixture, &graph).unwrap();
                prepared.check_all(fixture);
                prepared.reseed(fixture, seed);
            }
        });
    }
}

/// The graphs differ in size and in their number of calls, so that no flag or parity which the
/// host worked out at capture could be right at replay.
pub fn graphs_and_eager_calls_share_a_buffer_in_any_order(rank: Rank) {
    with_stream(rank, |fixture, stream| {
        let arenas = [vec![Ordinary], vec![Shared], vec![Shared, Ordinary], vec![Ordinary]];
        let layer = |(index, (tokens, row_arenas)): (usize, _)| {
            let (layout, tokens) = (LAYOUTS[usize::from(index != 3)], vec![tokens]);
            let step = Step { layout, tokens, row_arenas, ..Step::default() };
            Prepared::new(fixture, &Step { seed: index as u64, ..step })
        };
        let mut layers: Vec<_> =
            [1, 8, 64, 300].into_iter().zip(arenas).enumerate().map(layer).collect();
        let graphs: Vec<_> = (layers.iter_mut())
            .map(|layer| capture(fixture, stream, |buffer| layer.enqueue_all(buffer)))
            .collect();

        for round in 0..8 {
            // Each layer once as a graph and once eagerly; the ranks differ in which is first.
            let mut turns: Vec<_> = (0..2 * layers.len()).collect();
            turns.sort_by_key(|&turn| Seed(round).word(turn));
            let outcome = fixture.run_collective(|buffer| {
                for turn in turns {
                    match (turn + rank.index()) % 2 {
                        0 => graphs[turn / 2].launch().unwrap(),
                        _ => layers[turn / 2].enqueue_all(buffer)?,
                    }
                }
                Ok(())
            });
            outcome.unwrap();
            for (layer, graph) in layers.iter().zip(&graphs) {
                layer.check_all(fixture);
                layer.poison_outputs(fixture);
                replay(fixture, graph).unwrap();
                layer.check_all(fixture);
                layer.poison_outputs(fixture);
            }
        }
    });
}

/// The last rank starts only when the others' send phases have run to their end. Across domains
/// that holds for a dispatch, since a combine's send phase makes the other domains' sums.
pub fn a_send_phase_waits_for_nobody_and_replays_in_a_graph_of_its_own(rank: Rank) {
    with_stream_and(rank.config(300, 272, 4), rank, |fixture, stream| {
        let mut prepared =
            Prepared::new(fixture, &Step { layout: EXPERT_MAJOR, ..Step::default() });
        for call in [Call::Dispatch, Call::Combine] {
            let mut pending = None;
            let send = capture(fixture, stream, |buffer| {
                prepared.start(buffer, call).map(|started| pending = Some(started))
            });
            let receive = capture(fixture, stream, |buffer| buffer.finish(pending.unwrap()));
            let waits = call == Call::Combine && fixture.buffer.network().is_some();
            let is_late = rank.is_last() && !waits;
            for _ in 0..5 {
                for sends in [!is_late, is_late] {
                    let send = |_: &mut Buffer| Ok(sends.then(|| send.launch().unwrap()));
                    fixture.run_collective(|buffer| send(buffer).map(drop)).unwrap();
                }
                replay(fixture, &receive).unwrap();
                prepared.check(fixture, call);
                prepared.poison_outputs(fixture);
            }
        }
    });
}

pub fn a_call_that_waits_is_refused_and_the_capture_goes_on(rank: Rank) {
    with_stream(rank, |fixture, stream| {
        let mut prepared = Prepared::new(fixture, &Step::default());
        let graph = capture(fixture, stream, |buffer| {
            prepared.enqueue(buffer, Call::Route)?;
            assert_says(buffer.counts(&prepared.plan), &["captur"]);
            assert_says(buffer.synchronize(), &["captur"]);
            assert_says(buffer.counters(), &["captur"]);
            prepared.enqueue_all(buffer)
        });
        replay(fixture, &graph).unwrap();
        prepared.check_all(fixture);
    });
}

pub fn every_replay_reports_a_short_budget(rank: Rank) {
    with_stream(rank, |fixture, stream| {
        let step = Step { layout: EXPERT_MAJOR, ..Step::default() };
        let mut prepared = Prepared::new(fixture, &step);
        let spec = prepared.placement.spec(rank.index()).row_budget(1);
        prepared.plan = fixture.buffer.plan(spec).unwrap();
        let graph = capture(fixture, stream, |buffer| prepared.enqueue(buffer, Call::Dispatch));
        for _ in 0..2 {
            let outcome = replay(fixture, &graph);
            assert!(matches!(outcome, Err(Error::RowBudget { .. })), "{outcome:?}");
            prepared.check_nothing_written(fixture);
            step.run(fixture);
        }
    });
}

pub fn a_call_over_the_group_is_refused_and_the_capture_survives(rank: Rank) {
    with_stream(rank, |fixture, stream| {
        let mut prepared = Prepared::new(fixture, &Step::default());
        let [from, mut to] =
            [0, 1].map(|_| fixture.buffer.alloc([1, 1], DType::U8, Memory::Ordinary).unwrap());
        capture(fixture, stream, |buffer| {
            assert_says(prepared.enqueue(buffer, Call::Dispatch), &["NVLink domains", "capture"]);
            buffer.copy(from.view(), to.view_mut())
        });
        prepared.run(fixture);
    });
}

pub fn a_replay_between_the_phases_of_a_call_leaves_it_alone(rank: Rank) {
    with_stream_and(rank.config(300, 272, 4), rank, |fixture, stream| {
        let [mut replayed, mut split] = [1, 2].map(|seed| {
            Prepared::new(fixture, &Step { layout: EXPERT_MAJOR, seed, ..Step::default() })
        });
        let graph = capture(fixture, stream, |buffer| replayed.enqueue(buffer, Call::Dispatch));
        // One of the two rounds gives the started call the index that the graph has.
        for _ in 0..2 {
            let outcome = fixture.run_collective(|buffer| {
                let pending = split.start(buffer, Call::Dispatch)?;
                graph.launch().unwrap();
                buffer.finish(pending)
            });
            outcome.unwrap();
            split.check(fixture, Call::Dispatch);
            split.poison_outputs(fixture);
        }
        replayed.check(fixture, Call::Dispatch);
    });
}

/// The host last saw the throughput protocol route the plan, but the low-latency kernel did.
pub fn a_plan_that_a_replay_routed_is_completed_for_the_backward_pass(rank: Rank) {
    with_stream(rank, |fixture, stream| {
        let step = Step { layout: EXPERT_MAJOR, capacity: Capacity::WorstCase, ..Step::default() };
        let mut prepared = Prepared::new(fixture, &step);
        let graph = capture(fixture, stream, |buffer| prepared.enqueue(buffer, Call::Dispatch));
        for (seed, call) in [(2, Call::DispatchPlanned), (3, Call::CombineBackward)] {
            prepared.run_call(fixture, Call::Route);
            prepared.reseed(fixture, seed);
            replay(fixture, &graph).unwrap();
            prepared.poison_outputs(fixture);
            prepared.run_call(fixture, call);
        }
    });
}

pub fn replays_after_a_lost_rank_give_nan_and_an_error(rank: Rank) {
    let config = rank.config(64, 272, 4).timeout(Duration::from_millis(1500));
    with_stream_and(config, rank, |fixture, stream| {
        let mut layers = [1, 2].map(|seed| {
            Prepared::new(fixture, &Step { layout: EXPERT_MAJOR, seed, ..Step::default() })
        });
        let graphs = layers.each_mut().map(|layer| {
            let graph = capture(fixture, stream, |buffer| layer.enqueue_all(buffer));
            replay(fixture, &graph).unwrap();
            layer.check_all(fixture);
            graph
        });
        // The first graph times out, and the second runs on a poisoned buffer.
        let outcome = fixture.run_collective(|_| {
            graphs.iter().filter(|_| !rank.is_last()).for_each(|graph| graph.launch().unwrap());
            Ok(())
        });
        if rank.is_last() {
            return;
        }
        assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");
        for call in [Call::Combine, Call::CombineBackward, Call::CombineWeights] {
            layers.iter().for_each(|layer| layer.check_nan(fixture, call));
        }
    });
}

pub fn a_graph_outlives_a_suspension_and_the_replacement_of_a_peer(rank: Rank) {
    let config = || rank.config(300, 272, 4);
    let step = Step { layout: EXPERT_MAJOR, capacity: Capacity::WorstCase, ..Step::default() };
    let captured = |fixture: &mut RankFixture| {
        let stream = new_stream(fixture);
        fixture.buffer.set_stream(&stream).unwrap();
        let mut prepared = Prepared::new(fixture, &step);
        (capture(fixture, &stream, |buffer| prepared.enqueue_all(buffer)), prepared)
    };
    let check = |fixture: &mut RankFixture, (graph, prepared): &(CudaGraph, Prepared)| {
        prepared.poison_outputs(fixture);
        replay(fixture, graph).unwrap();
        prepared.check_all(fixture);
    };
    let mut fixture = RankFixture::new(rank, rank.buffer(config()));
    let mut layer = captured(&mut fixture);
    check(&mut fixture, &layer);

    fixture = replace(fixture, 1, config(), |it| it.buffer.regroup(rank.group).unwrap());
    if rank.index() == 1 {
        layer = captured(&mut fixture);
    } else {
        // Those of the newcomer's capture.
        (0..2).for_each(|_| rank.barrier());
    }
    check(&mut fixture, &layer);

    fixture.suspend();
    fixture.resume();
    // That writes the inputs which lay in the heap again.
    layer.1.reseed(&mut fixture, 2);
    check(&mut fixture, &layer);
    fixture.close();
}
