//! Results that must not depend on timing, budgets, memory or backend.

use std::thread;
use std::time::Duration;

use ferro_ep::{DType, ScaleFormat};

use crate::harness::Arena::{Ordinary, Shared};
use crate::harness::{
    Call, EXPERT_MAJOR, LAYOUTS, Payload, Prepared, Rank, Step, Strides, TestConfig,
};
use ferro_ep::reference::noise::Seed;

/// A fast rank runs ahead into staging and flags that a slow one may still need. Every call has
/// values of its own, so that a row from a neighbouring call shows.
pub fn calls_back_to_back_with_slow_ranks(rank: Rank) {
    use Call::{Combine, CombineWeights, Dispatch, DispatchPlanned};
    let arenas = [vec![Ordinary], vec![Shared], vec![Ordinary, Shared], vec![Ordinary]];
    let order = [Dispatch, Combine, DispatchPlanned, CombineWeights, Combine];
    rank.with(rank.config(300, 64, 4).ring_bytes(0), |fixture| {
        let layer = |seed: usize| Step {
            tokens: [vec![300, 10], vec![0, 200, 31], vec![64]][seed % 3].clone(),
            hidden: 64,
            layout: LAYOUTS[seed / 4 % 2],
            row_arenas: arenas[seed % 4].clone(),
            seed: seed as u64,
            ..Step::default()
        };
        let mut layers: Vec<_> = (0..8).map(|seed| Prepared::new(fixture, &layer(seed))).collect();
        for round in 0..6 {
            let mut delays = (0..).map(|turn| Seed(round).nth(rank.index()).word(turn) % 8000);
            // Groups of 1 to 3 layers give the orders DC, DDCC and DDDCCC.
            let outcome = fixture.run_collective(|buffer| {
                for group in layers.chunks_mut(1 + round as usize % 3) {
                    for call in order {
                        for layer in &mut *group {
                            let micros = delays.next().filter(|&micros| micros < 1500);
                            rank.sleep(Duration::from_micros(micros.unwrap_or(0)));
                            layer.enqueue(buffer, call)?;
                        }
                    }
                }
                Ok(())
            });
            outcome.unwrap();
            for layer in &layers {
                order[..4].iter().for_each(|&call| layer.check(fixture, call));
                layer.poison_outputs(fixture);
            }
        }
    });
}

/// Each call comes from a new thread, so the library must make its CUDA context current itself.
pub fn calls_from_threads_without_a_context(rank: Rank) {
    rank.with_default(|fixture| {
        let mut prepared =
            Prepared::new(fixture, &Step { layout: EXPERT_MAJOR, ..Step::default() });
        let outcome = fixture.run_collective(|buffer| {
            prepared.calls().into_iter().try_for_each(|call| {
                thread::scope(|scope| {
                    scope.spawn(|| prepared.enqueue(buffer, call)).join().unwrap()
                })
            })
        });
        outcome.unwrap();
        prepared.check_all(fixture);
    });
}

pub fn sm_budgets_that_differ(rank: Rank) {
    let step = Step { tokens: vec![400, 130, 257], topk: 8, hidden: 144, ..Step::default() };
    let payload = Payload::Quantized { format: ScaleFormat::F32, to: Strides::ColumnMajor };
    for budgets in [[1, 1, 1], [1, 16, 3], [7, 2, 12]] {
        let sms = rank.sms(budgets[rank.index() % budgets.len()]);
        rank.with(rank.config(400, 144, 8).sms(sms), |fixture| {
            assert_eq!(fixture.buffer.sms(), Some(sms));
            step.run_every_way(fixture);
            assert_eq!(fixture.buffer.set_sms(rank.sms(5)), Some(rank.sms(5)));
            let row_arenas = vec![Shared, Ordinary];
            Step { layout: EXPERT_MAJOR, payload, row_arenas, ..step.clone() }.run(fixture);
        });
    }
}

/// The oracle only bounds the dot products, so their bits are compared with the host backend's.
pub fn dot_products_are_reproducible(rank: Rank) {
    let grad_weights = |rank: Rank, sms, arena| {
        rank.with(rank.config(12, 7168, 4).sms(rank.sms(sms)), |fixture| {
            [(DType::Bf16, 7168), (DType::F16, 2880), (DType::F32, 4104), (DType::Bf16, 8)].map(
                |(dtype, hidden)| {
                    let (tokens, row_arenas) = (vec![12, 5], vec![arena]);
                    let step = Step { dtype, hidden, tokens, row_arenas, ..Step::default() };
                    let mut prepared =
                        Prepared::new(fixture, &Step { layout: EXPERT_MAJOR, ..step });
                    prepared.run_call(fixture, Call::Route);
                    prepared.run_call(fixture, Call::CombineBackward);
                    prepared.grad_weights.read(fixture, "grad_weights")
                },
            )
        })
    };
    let reference = grad_weights(Rank { test_config: TestConfig::HOST, ..rank }, 16, Shared);
    for (sms, arena) in [(16, Shared), (1, Shared), (5, Ordinary)] {
        assert!(grad_weights(rank, sms, arena) == reference, "they differ at {sms} SMs, {arena:?}");
    }
}
