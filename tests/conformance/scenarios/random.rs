//! Steps drawn at random from everything that the other scenarios vary one at a time.

use std::{env, iter};

use ferro_ep::DType;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::payloads::{FLOATS, FORMATS};
use crate::harness::{Arena, Capacity, Pattern, Payload, Rank, Step, Strides, Values, Weighting};
use ferro_ep::reference::placement::Layout;

const STEPS: usize = 100;

fn strides() -> impl Strategy<Value = Strides> {
    use Strides::{ColumnMajor, Dense, Misaligned, Spaced};
    select(&[Dense, Dense, Misaligned, ColumnMajor, Spaced][..])
}

fn arenas() -> impl Strategy<Value = Vec<Arena>> {
    vec(select(&[Arena::Shared, Arena::Ordinary][..]), 1..4)
}

fn payload() -> impl Strategy<Value = Payload> {
    let scales = select(&[DType::U8, DType::Bf16, DType::F32, DType::I32][..]);
    prop_oneof![
        Just(Payload::Floats),
        (scales, 1..20_usize, strides(), strides())
            .prop_map(|(scale, width, from, to)| Payload::Opaque { scale, width, from, to }),
        (select(&FORMATS[..]), strides())
            .prop_map(|(format, to)| Payload::Quantized { format, to }),
    ]
}

fn pattern(experts: usize) -> impl Strategy<Value = Pattern> {
    prop_oneof![
        3 => Just(Pattern::Uniform),
        1 => (1..=experts).prop_map(Pattern::LastExperts),
        1 => Just(Pattern::Repeated),
        2 => (0..8_u64).prop_map(Pattern::Masked),
    ]
}

prop_compose! {
    fn step()(experts in prop_oneof![1..12_usize, 1..300_usize])(
        experts in Just(experts),
        pattern in pattern(experts),
        tokens in vec(prop_oneof![0..4_usize, 0..150_usize], 1..4),
        (vectors, topk) in (1..40_usize, prop_oneof![3 => 1..9_usize, 1 => 1..=32_usize]),
        alignment in prop::option::weighted(0.6, 1..10_usize),
        (dtype, payload) in (select(&FLOATS[..]), payload()),
        values in select(&[Values::Noise, Values::Blocks, Values::Specials][..]),
        weighting in select(&[Weighting::None, Weighting::OfPlan, Weighting::OfCall][..]),
        (biases, spare) in (0..3_usize, 0..3_usize),
        (token_arenas, row_arenas, scale_arenas) in (arenas(), arenas(), prop::option::of(arenas())),
        (wide_ids, routed_with_weights, unsummed, seed) in any::<(bool, bool, bool, u64)>(),
    ) -> Step {
        let expert_major = |alignment| Layout::ExpertMajor { alignment, capacity: None };
        Step {
            hidden: vectors * if matches!(payload, Payload::Floats) { 8 } else { 16 },
            layout: alignment.map_or(Layout::Compact, expert_major),
            capacity: Capacity::Spare(spare),
            masked: None,
            as_fp8: false,
            global_scale: None,
            weight_scale: 1.0,
            in_rank_order: alignment.is_none() && seed % 2 == 0,
            tokens, experts, topk, pattern, wide_ids, routed_with_weights, dtype, values, payload,
            weighting, unsummed, biases, token_arenas, row_arenas, scale_arenas, seed,
        }
    }
}

/// The same on every rank.
pub fn steps() -> impl Iterator<Item = Step> {
    let seed = env::var("FERRO_EP_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let mut runner =
        TestRunner::new(Config { rng_seed: RngSeed::Fixed(seed), ..Config::default() });
    iter::repeat_with(move || step().new_tree(&mut runner).unwrap().current())
}

/// A step that fails is printed whole but not shrunk, since the ranks are out of step by then.
pub fn random_steps(rank: Rank) {
    let mut steps = steps();
    for ring_bytes in [None, Some(0)] {
        rank.with(rank.config(150, 640, 32).ring_bytes(ring_bytes), |fixture| {
            steps.by_ref().take(STEPS / 2).for_each(|step| step.run(fixture));
        });
    }
}
