//! The low-latency protocol's own behaviour: split calls, capacity and choice.

use std::time::Duration;

use ferro_ep::{Buffer, DType, Error, Mode, ScaleFormat};

use crate::harness::{
    Arena, Call, EXPERT_MAJOR, LAYOUTS, Pattern, Payload, Prepared, Rank, RankFixture, Step,
    Strides, Values, Weighting, assert_says,
};
use ferro_ep::reference::noise::Seed;
use ferro_ep::reference::placement::Layout;

fn microbatch(fixture: &mut RankFixture, seed: u64) -> Prepared {
    let tokens = [vec![5, 0, 64], vec![1], vec![33, 64]][seed as usize % 3].clone();
    let row_arenas = vec![Arena::Ordinary];
    Prepared::new(
        fixture,
        &Step { layout: EXPERT_MAJOR, tokens, row_arenas, seed, ..Step::default() },
    )
}

/// Runs a dispatch and a combine of each of two microbatches, calling `pause` before each phase.
type Order =
    fn(&mut Buffer, &mut Prepared, &mut Prepared, &mut dyn FnMut()) -> ferro_ep::Result<()>;

/// Both send, then both receive: dispatch, dispatch, combine, combine.
const IN_PAIRS: Order = |buffer, first, second, pause| {
    [Call::Dispatch, Call::Combine].into_iter().try_for_each(|call| {
        pause();
        let first = first.start(buffer, call)?;
        pause();
        let second = second.start(buffer, call)?;
        pause();
        buffer.finish(first)?;
        pause();
        buffer.finish(second)
    })
};

/// One microbatch is always on its way while the other computes.
const STAGGERED: Order = |buffer, first, second, pause| {
    let mut behind = first.start(buffer, Call::Dispatch)?;
    pause();
    let mut ahead = second.start(buffer, Call::Dispatch)?;
    pause();
    buffer.finish(behind)?;
    behind = first.start(buffer, Call::Combine)?;
    pause();
    buffer.finish(ahead)?;
    ahead = second.start(buffer, Call::Combine)?;
    pause();
    buffer.finish(behind)?;
    pause();
    buffer.finish(ahead)
};

/// A whole call overtakes a started one.
const NESTED: Order = |buffer, first, second, pause| {
    [Call::Dispatch, Call::Combine].into_iter().try_for_each(|call| {
        let outer = first.start(buffer, call)?;
        pause();
        second.enqueue(buffer, call)?;
        pause();
        buffer.finish(outer)
    })
};

/// Six layers in a row use each buffer more than once while a slow rank may still read it. Every
/// microbatch has values of its own, so that a row from another call shows.
pub fn split_calls_in_every_order_with_slow_ranks(rank: Rank) {
    rank.with(rank.config(64, 272, 4), |fixture| {
        let mut batches: Vec<_> = (0..12).map(|seed| microbatch(fixture, seed)).collect();
        let orders = [IN_PAIRS, STAGGERED, NESTED];
        for round in 0..6 {
            let slow = round % rank.count() == rank.index();
            let mut delays = (0..).map(|turn| Seed(round as u64).word(turn) % 600);
            let mut pause =
                || rank.sleep(Duration::from_micros(delays.next().unwrap() * u64::from(slow)));
            let outcome = fixture.run_collective(|buffer| {
                batches.as_chunks_mut().0.iter_mut().enumerate().try_for_each(
                    |(layer, [first, second])| {
                        orders[(round + layer * (round / 3)) % 3](buffer, first, second, &mut pause)
                    },
                )
            });
            outcome.unwrap();
            for batch in &batches {
                batch.check(fixture, Call::Dispatch);
                batch.check(fixture, Call::Combine);
                batch.poison_outputs(fixture);
            }
        }
    });
}

pub fn calls_that_would_overtake_too_far_are_refused(rank: Rank) {
    rank.with(rank.config(64, 272, 4), |fixture| {
        let [mut first, mut second, mut third] = [0, 1, 2].map(|seed| microbatch(fixture, seed));
        let outcome = fixture.run_collective(|buffer| {
            let pending = first.start(buffer, Call::Dispatch)?;
            assert_says(second.enqueue(buffer, Call::Route), &["unfinished", "finish"]);
            second.enqueue(buffer, Call::Dispatch)?;
            assert_says(third.start(buffer, Call::Dispatch), &["unfinished", "two calls"]);
            buffer.finish(pending)
        });
        outcome.unwrap();
        first.check(fixture, Call::Dispatch);
        second.check(fixture, Call::Dispatch);
        third.check_nothing_written(fixture);
        third.run(fixture);
    });
}

/// What serving runs: FP8 into `[local experts, capacity, hidden]`, with idle ranks, and with
/// padding rows that repeat one expert.
pub fn a_decode_step(rank: Rank) {
    rank.with(rank.config(16, 7168, 8), |fixture| {
        for (tokens, pattern, format, weighting) in [
            (vec![1], Pattern::Uniform, ScaleFormat::F32, Weighting::OfPlan),
            (vec![16, 0, 3], Pattern::Masked(1), ScaleFormat::Ue8m0, Weighting::OfCall),
            (vec![0, 2], Pattern::Repeated, ScaleFormat::PowerOfTwo, Weighting::OfPlan),
        ] {
            let layout = Layout::ExpertMajor { alignment: 1, capacity: Some(16 * rank.count()) };
            let payload = Payload::Quantized { format, to: Strides::ColumnMajor };
            let (hidden, experts, topk) = (7168, 4 * rank.count(), 8);
            Step {
                tokens,
                pattern,
                weighting,
                layout,
                payload,
                hidden,
                experts,
                topk,
                ..Step::default()
            }
            .run(fixture);
        }
    });
}

/// The short rank writes nothing, and no rank takes the combine for a success.
pub fn a_short_rank_fails_the_step_everywhere(rank: Rank) {
    rank.with(rank.config(64, 272, 4), |fixture| {
        for short_budget in [true, false] {
            let mut prepared = microbatch(fixture, 2);
            let (spec, last) = (prepared.placement.spec(rank.index()), rank.count() - 1);
            let needed = prepared.placement.row_counts()[last];
            let capacity = if rank.is_last() { needed - 2 } else { prepared.plan.row_budget() };
            if short_budget {
                prepared.plan = fixture.buffer.plan(spec.row_budget(capacity)).unwrap();
            }
            let is_short = |outcome: &ferro_ep::Result<()>| {
                matches!(outcome, Err(Error::RowBudget { rank, needed: rows, budget, .. })
                    if (*rank, *rows, *budget) == (last, needed, needed - 2))
            };
            let dispatched = fixture.run_collective(|buffer| {
                let routing = ferro_ep::Routing::new(prepared.ids.view());
                let output = prepared.received.view_mut().slice(0..capacity)?;
                buffer.dispatch(&mut prepared.plan, routing, prepared.tokens.view(), output)
            });
            assert!(
                is_short(&dispatched) || dispatched.is_ok() && !rank.is_last(),
                "{dispatched:?}"
            );
            if rank.is_last() {
                prepared.check_nothing_written(fixture);
            }
            if short_budget {
                let combined =
                    fixture.run_collective(|buffer| prepared.enqueue(buffer, Call::Combine));
                assert!(is_short(&combined), "{combined:?}");
                prepared.combined.check_unchanged(fixture, "combine's output");
            }
            prepared.plan = fixture.buffer.plan(spec).unwrap();
            prepared.run(fixture);
        }
    });
}

pub fn ranks_that_disagree_or_stay_away(rank: Rank) {
    let usual = Step { layout: EXPERT_MAJOR, ..Step::default() };
    let (config, last) =
        (rank.config(64, 272, 4).timeout(Duration::from_millis(1500)), rank.count() - 1);
    for (name, odd_step, odd_call) in [
        ("operation", usual.clone(), Call::Combine),
        ("row bytes", Step { hidden: 8, ..usual.clone() }, Call::Dispatch),
    ] {
        rank.with(config.clone(), |fixture| {
            let mut prepared = Prepared::new(fixture, if rank.is_last() { &odd_step } else { &usual });
            prepared.run_call(fixture, Call::Route);
            let call = if rank.is_last() { odd_call } else { Call::Dispatch };
            let outcome = fixture.run_collective(|buffer| prepared.enqueue(buffer, call));
            let is_named = matches!(outcome, Err(Error::CallMismatch { field, rank, .. }) if (field, rank) == (name, last));
            assert!(is_named, "{name} differs, but the outcome is {outcome:?}");
        });
    }
    rank.with(config, |fixture| {
        let mut prepared = Prepared::new(fixture, &usual);
        prepared.run_call(fixture, Call::Dispatch);
        let outcome = fixture.run_collective(|buffer| {
            if rank.is_last() { Ok(()) } else { prepared.enqueue(buffer, Call::Combine) }
        });
        let is_named =
            matches!(&outcome, Err(Error::Timeout { missing, .. }) if *missing == [last]);
        assert!(is_named || rank.is_last(), "{outcome:?}");
    });
    rank.with_default(|fixture| usual.run(fixture));
}

pub fn the_capacity_decides_the_mode_and_bounds_the_buffer(rank: Rank) {
    for (tokens, mode) in [(128, Mode::Latency), (4096, Mode::Throughput)] {
        let buffer = rank.buffer(rank.config(tokens, 7168, 8).mode(None).heap_bytes(0));
        assert_eq!(buffer.mode(), mode);
        let most = if buffer.network().is_some() { 512 << 20 } else { 62 << 20 };
        assert!(buffer.staging_bytes() <= most, "{} bytes", buffer.staging_bytes());
        buffer.close(rank.group).unwrap();
    }
    let too_many = rank.config(4096, 7168, 8).build().unwrap();
    assert_says(Buffer::new(rank.group, &too_many), &["latency mode", "MiB", "max_tokens"]);
}

/// The two protocols share the ring, and a decoding plan still serves a backward pass.
pub fn a_buffer_for_prefill_also_decodes(rank: Rank) {
    rank.with(rank.config(300, 272, 4).mode(None).ring_bytes(2 << 20), |fixture| {
        for layout in LAYOUTS {
            // More ranks raise the ring, which then fits more tokens.
            let too_many = if rank.count() <= 4 { 40 } else { 290 };
            let cases = [(20, Mode::Latency), (too_many, Mode::Throughput), (2, Mode::Latency)];
            let mut steps = cases.map(|(limit, mode)| {
                let (tokens, row_arenas) = (vec![limit, 1, limit / 2], vec![Arena::Ordinary]);
                let step = Step { layout, tokens, row_arenas, ..Step::default() };
                let mut prepared = Prepared::new(fixture, &step);
                let spec = prepared.placement.spec(rank.index());
                assert_says(fixture.buffer.plan(spec.common_max_tokens(0)), &["token limit"]);
                prepared.plan = fixture.buffer.plan(spec.common_max_tokens(limit)).unwrap();
                (prepared, mode)
            });
            let outcome = fixture.run_collective(|buffer| {
                for call in [Call::Dispatch, Call::Combine] {
                    for (prepared, mode) in &mut steps {
                        prepared.enqueue(buffer, call)?;
                        assert_eq!(buffer.mode(), *mode);
                    }
                }
                Ok(())
            });
            outcome.unwrap();
            for (prepared, _) in &mut steps {
                prepared.check(fixture, Call::Dispatch);
                prepared.check(fixture, Call::Combine);
                prepared.run_call(fixture, Call::CombineWeights);
                assert_eq!(fixture.buffer.mode(), Mode::Throughput);
            }
        }
    });
}

/// Up to 8 tokens are pushed, so some ranks push here while others' tokens are pulled.
pub fn a_few_tokens_of_any_payload(rank: Rank) {
    let (from, to) = (Strides::Dense, Strides::ColumnMajor);
    rank.with(rank.config(9, 1040, 4), |fixture| {
        for (payload, pattern, layout) in [
            (Payload::Floats, Pattern::Repeated, LAYOUTS[1]),
            (
                Payload::Opaque { scale: DType::F32, width: 70, from, to },
                Pattern::Masked(2),
                LAYOUTS[0],
            ),
            (
                Payload::Opaque { scale: DType::U8, width: 7, from, to },
                Pattern::Uniform,
                LAYOUTS[1],
            ),
            (Payload::Quantized { format: ScaleFormat::F32, to }, Pattern::Uniform, LAYOUTS[0]),
            (Payload::Quantized { format: ScaleFormat::Ue8m0, to }, Pattern::Masked(2), LAYOUTS[1]),
        ] {
            let (tokens, hidden) = (vec![8, 1, 9, 0], 1040);
            Step { tokens, hidden, payload, pattern, layout, ..Step::default() }.run(fixture);
        }
    });
}

/// The first ranks have so few tokens that their combines are tiny, and the last has too many. A row
/// ends inside its second narrow tile.
pub fn a_tiny_combine_gives_the_same_sums(rank: Rank) {
    let (tokens, row_arenas) = (vec![3, 0, 40], vec![Arena::Ordinary]);
    let step = Step { tokens, row_arenas, hidden: 264, experts: 40, ..Step::default() };
    let step = Step { layout: EXPERT_MAJOR, pattern: Pattern::Masked(2), ..step };
    rank.with(rank.config(40, step.hidden, 32).sms(2), |fixture| {
        for (topk, unsummed) in [(1, false), (8, true), (11, false), (32, true)] {
            Step { topk, unsummed, values: Values::Specials, ..step.clone() }.run(fixture);
        }
        // Many products underflow to -0, which a slot without an addend must not turn into +0.
        Step { weight_scale: f32::from_bits(1), unsummed: true, ..step.clone() }.run(fixture);
    });
}

/// A small combine gives each of its 30 workers one tile of at most four tokens. So with three tiles
/// it ends at 40 tokens, and a row of 31 tiles is too wide for it.
pub fn a_combine_just_too_large_to_be_small_sums_everything(rank: Rank) {
    for (tokens, hidden) in [(vec![41, 40], 1040), (vec![1], 15_368)] {
        let row_arenas = vec![Arena::Ordinary];
        let step = Step { tokens, hidden, row_arenas, topk: 8, experts: 40, ..Step::default() };
        rank.with(rank.config(step.tokens[0], hidden, 8).sms(2), |fixture| {
            step.run(fixture);
        });
    }
}

/// A whole call takes a specialized kernel. A split call takes the general one, and so does a sum with
/// any one option.
pub fn specialized_and_general_kernels_agree(rank: Rank) {
    let fp8 = Payload::Quantized { format: ScaleFormat::F32, to: Strides::Dense };
    rank.with_default(|fixture| {
        for (tokens, payload) in [(vec![2, 40], Payload::Floats), (vec![40, 2], fp8)] {
            let compact = Step { tokens, payload, ..Step::default() };
            let expert = Step { layout: EXPERT_MAJOR, ..compact.clone() };
            for step in [&compact, &expert] {
                let mut prepared = Prepared::new(fixture, step);
                for call in [Call::Dispatch, Call::Combine] {
                    prepared.run_call(fixture, call);
                    prepared.poison_outputs(fixture);
                    let outcome = fixture.run_collective(|buffer| {
                        let pending = prepared.start(buffer, call)?;
                        buffer.finish(pending)
                    });
                    outcome.unwrap();
                    prepared.check(fixture, call);
                }
            }
            Step { unsummed: true, ..expert.clone() }.run(fixture);
            Step { weighting: Weighting::OfCall, ..expert }.run(fixture);
            // Sums of noise are exact in f32, and so do not show their order.
            Step { in_rank_order: true, values: Values::Specials, ..compact.clone() }.run(fixture);
            Step { biases: 1, ..compact }.run(fixture);
        }
    });
}

pub fn padding_is_left_alone_on_request(rank: Rank) {
    rank.with(rank.config(9, 272, 4), |fixture| {
        let payload = Payload::Quantized { format: ScaleFormat::F32, to: Strides::Dense };
        let step = Step { tokens: vec![9, 1, 4], payload, layout: LAYOUTS[1], ..Step::default() };
        let mut prepared = Prepared::new(fixture, &step);
        let spec = prepared.placement.spec(rank.index()).row_budget(prepared.plan.row_budget());
        prepared.plan = fixture.buffer.plan(spec.zero_padding(false)).unwrap();
        prepared.leave_padding(rank.index());
        prepared.run_call(fixture, Call::Dispatch);
        prepared.run_call(fixture, Call::Combine);
    });
}

/// Shared rows are offered, but must be pushed after all if a peer's are ordinary or its call is
/// split. Such a peer here makes another call between the phases, which needs all ranks to go on.
pub fn offered_rows_are_pushed_if_a_peer_offers_none(rank: Rank) {
    rank.with_default(|fixture| {
        for layout in LAYOUTS {
            let row_arenas = vec![Arena::Shared, Arena::Ordinary];
            Step { layout, row_arenas, ..Step::default() }.run(fixture);

            let [mut first, mut second] = [1, 2]
                .map(|seed| Prepared::new(fixture, &Step { layout, seed, ..Step::default() }));
            first.run_call(fixture, Call::Dispatch);
            let outcome = fixture.run_collective(|buffer| {
                if !rank.is_last() {
                    first.enqueue(buffer, Call::Combine)?;
                    return second.enqueue(buffer, Call::Dispatch);
                }
                let pending = first.start(buffer, Call::Combine)?;
                second.enqueue(buffer, Call::Dispatch)?;
                buffer.finish(pending)
            });
            outcome.unwrap();
            first.check(fixture, Call::Combine);
            second.check(fixture, Call::Dispatch);
        }
    });
}

/// A rank may overwrite its rows as soon as its combine has run, though slow peers pull them.
pub fn offered_rows_outlast_their_readers(rank: Rank) {
    rank.with_default(|fixture| {
        for layout in LAYOUTS {
            let tokens = vec![1, 64, 0];
            let mut prepared = Prepared::new(fixture, &Step { layout, tokens, ..Step::default() });
            prepared.run_call(fixture, Call::Dispatch);
            let outcome = fixture.run_collective(|buffer| {
                prepared.enqueue(buffer, Call::Combine)?;
                buffer.copy(prepared.received.view(), prepared.expert_rows.view_mut())
            });
            outcome.unwrap();
            prepared.check(fixture, Call::Combine);
        }
    });
}

pub fn a_combine_in_slices(rank: Rank) {
    let row_arenas = vec![Arena::Ordinary];
    let compact = Step { row_arenas, ..Step::in_slices() };
    let with_options = Step { biases: 1, in_rank_order: true, ..compact.clone() };
    rank.with(rank.config(compact.tokens[0], compact.hidden, compact.topk), |fixture| {
        for step in [&compact, &with_options, &Step { layout: EXPERT_MAJOR, ..Step::in_slices() }] {
            let mut prepared = Prepared::new(fixture, step);
            prepared.run_call(fixture, Call::Dispatch);
            // The second time, the others stop waiting between their slices.
            for delay in [0, 10 * u64::from(rank.is_last())] {
                prepared.poison_outputs(fixture);
                let outcome = fixture.run_collective(|buffer| {
                    rank.sleep(Duration::from_millis(delay));
                    prepared.enqueue(buffer, Call::Combine)
                });
                outcome.unwrap();
                prepared.check(fixture, Call::Combine);
            }
        }
    });
}

pub fn a_call_that_falls_back_to_the_throughput_protocol_warns_once(rank: Rank) {
    rank.with(rank.config(64, 272, 4), |fixture| {
        let at_set_up = fixture.buffer.warnings().len();
        microbatch(fixture, 1).run(fixture);
        Step { experts: 512 * rank.count(), ..Step::default() }.run(fixture);
        assert_eq!(fixture.buffer.warnings().len(), at_set_up);
        // Four ranks then have all 2,048 experts that a plan allows.
        if rank.count() == 4 {
            return;
        }
        Step { experts: 513 * rank.count(), ..Step::default() }.run(fixture);
        let [warning] = &fixture.buffer.warnings()[at_set_up..] else { panic!("not one warning") };
        assert!(warning.contains("throughput protocol") && warning.contains("512 experts"));
    });
}
