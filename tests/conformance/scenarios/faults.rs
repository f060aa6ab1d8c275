//! Bad input, and ranks that disagree or stay away.

use std::time::Duration;

use ferro_ep::memory::{HandleKind, Topology};
use ferro_ep::{Buffer, DType, Error, Input, Network, Output, PlanSpec, Routing, ScaleFormat, Sum};

use crate::harness::{
    Arena, Call, EXPERT_MAJOR, Guarded, LAYOUTS, Pattern, Payload, Prepared, Rank, Step, Strides,
    Weighting, assert_says,
};

pub fn ids_out_of_range(rank: Rank) {
    let narrow = [16, -2, i32::MIN.into(), i32::MAX.into()].map(|id| (id, false));
    // Cut to 32 bits, the first two would be expert 3 and no expert.
    let wide = [(1 << 32) + 3, (1 << 32) - 1, i64::MIN, 16].map(|id| (id, true));
    rank.with_default(|fixture| {
        for (turn, (bad_id, wide_ids)) in narrow.into_iter().chain(wide).enumerate() {
            let (pattern, layout) = (Pattern::WithId(bad_id), LAYOUTS[turn % 2]);
            let row_arenas = vec![[Arena::Shared, Arena::Ordinary][turn / 2 % 2]];
            let step = Step { pattern, wide_ids, layout, row_arenas, ..Step::default() };
            let mut prepared = Prepared::new(fixture, &step);
            match fixture.run_collective(|buffer| prepared.enqueue(buffer, Call::Dispatch)) {
                Err(Error::ExpertOutOfRange { token, slot, id, experts, .. }) if rank.is_last() => {
                    assert_eq!((token, slot, id, experts), (2, 1, bad_id, 16));
                }
                outcome => assert!(outcome.is_ok() && !rank.is_last(), "{bad_id}: {outcome:?}"),
            }
            prepared.check(fixture, Call::Dispatch);
            prepared.run_call(fixture, Call::Combine);
        }
    });
}

/// Only the last rank makes the bad calls, so any that got through would put it out of step.
pub fn bad_arguments(rank: Rank) {
    rank.with(rank.config(8, 32, 2), |fixture| {
        let step = Step { tokens: vec![8], hidden: 32, topk: 2, ..Step::default() };
        let mut prepared = Prepared::new(fixture, &step);
        prepared.run_call(fixture, Call::Route);
        let mut tensor = |dtype, shape| Guarded::output(fixture, Arena::Ordinary, dtype, shape);
        let (many_ids, wide_ids) = (tensor(DType::I32, [9, 2]), tensor(DType::I32, [8, 3]));
        let (weights, mut scales) = (tensor(DType::F32, [8, 2]), tensor(DType::F32, [99, 2]));
        let (ragged, long) = (tensor(DType::Bf16, [8, 12]), tensor(DType::Bf16, [8, 40]));
        let (mut bytes, f16_rows) = (tensor(DType::U8, [99, 32]), tensor(DType::F16, [8, 32]));
        let column_major = tensor(DType::Bf16, [32, 8]);
        if rank.is_last() {
            let Prepared { plan, ids, tokens, received, expert_rows, combined, .. } = &mut prepared;
            let (buffer, tokens, rows) = (&mut fixture.buffer, tokens.view(), expert_rows.view());

            for (routing, words) in [
                (Routing::new(many_ids.view()), ["9 tokens", "limit of 8"]),
                (Routing::new(wide_ids.view()), ["[8, 3]", "[8, 2]"]),
                (Routing::new(weights.view()), ["f32", "i32 or i64"]),
                (Routing::new(ids.view()).weights(ids.view()), ["weights", "f32"]),
            ] {
                assert_says(buffer.dispatch(plan, routing, tokens, received.view_mut()), &words);
            }
            for (input, words) in [
                (Input::from(ragged.view()), ["24 bytes", "multiple of 16"]),
                (long.view().into(), ["40", "limit of 32"]),
                (f16_rows.view().into(), ["bf16", "use f16"]),
                (tokens.slice(0..7).unwrap().into(), ["[7, 32]", "[8, 32]"]),
                (column_major.view().transposed().into(), ["strides", "contiguous"]),
                (Input::scaled(tokens, weights.view()), ["only one side", "Output::scaled"]),
            ] {
                assert_says(buffer.dispatch_planned(plan, input, received.view_mut()), &words);
            }
            let quantized = Input::quantized(tokens, ScaleFormat::F32);
            let output = Output::scaled(bytes.view_mut(), scales.view_mut());
            assert_says(buffer.dispatch_planned(plan, quantized, output), &["scales", "[99, 1]"]);
            for (sum, words) in [
                (Sum::new(bytes.view()), ["u8", "bf16 or f16 or f32"]),
                (Sum::new(rows).weighted(), ["compact", "expert-major"]),
                (Sum::new(rows).bias(f16_rows.view()), ["bias", "f16"]),
                (Sum::new(rows).bias(tokens).bias(tokens).bias(tokens), ["biases", "two"]),
            ] {
                assert_says(buffer.combine(plan, sum, combined.view_mut()), &words);
            }
            for (spec, words) in [
                (PlanSpec::compact(0, 2), ["expert count is 0", "2048"]),
                (PlanSpec::compact(2049, 2), ["2049", "2048"]),
                (PlanSpec::compact(16, 3), ["top-k is 3", "1 to 2"]),
                (PlanSpec::compact(16, 2).max_tokens(9), ["9", "to 8"]),
                (PlanSpec::compact(16, 2).expert_alignment(4), ["compact", "expert_major"]),
                (PlanSpec::expert_major(16, 2).expert_alignment(0), ["alignment is 0", "from 1"]),
            ] {
                assert_says(buffer.plan(spec), &words);
            }
        }
        prepared.check_nothing_written(fixture);
        prepared.run(fixture);
    });
}

pub fn configs_that_differ(rank: Rank) {
    for (name, config) in [
        ("max_tokens", rank.config(9, 16, 2)),
        ("max_hidden", rank.config(8, 24, 2)),
        ("max_topk", rank.config(8, 16, 3)),
        ("heap_bytes", rank.config(8, 16, 2).heap_bytes(1)),
        ("ring_bytes", rank.config(8, 16, 2).ring_bytes(0)),
        ("chunk_tokens", rank.config(8, 16, 2).chunk_tokens(4)),
        ("mode", rank.config(8, 16, 2).mode(None)),
        ("backend", rank.config(8, 16, 2).backend(None)),
        ("handle", rank.config(8, 16, 2).handle(HandleKind::Fd)),
        ("topology", rank.config(8, 16, 2).topology(Topology::VirtualNodes(1))),
        ("network", rank.config(8, 16, 2).network(Network::Verbs)),
        ("mask_missing", rank.config(8, 16, 2).mask_missing(true)),
    ] {
        let config = if rank.is_last() { config } else { rank.config(8, 16, 2) };
        match Buffer::new(rank.group, &config.build().unwrap()) {
            Err(Error::ConfigMismatch { field, rank: odd, .. }) => {
                assert_eq!((field.as_str(), odd), (name, rank.count() - 1));
            }
            other => panic!("{name} differs, but the outcome is {other:?}"),
        }
    }
}

pub fn calls_that_differ(rank: Rank) {
    use Call::{Combine, Dispatch, DispatchPlanned};
    let usual = Step { layout: EXPERT_MAJOR, ..Step::default() };
    for (name, odd_step, calls) in [
        ("operation", usual.clone(), [Combine, DispatchPlanned]),
        ("experts", Step { experts: 17, ..usual.clone() }, [Dispatch; 2]),
        ("layout", Step::default(), [Dispatch; 2]),
        ("dtype", Step { dtype: DType::F16, ..usual.clone() }, [DispatchPlanned; 2]),
        ("dtype", Step { dtype: DType::F16, ..usual.clone() }, [Dispatch; 2]),
        ("row bytes", Step { hidden: 8, ..usual.clone() }, [Combine; 2]),
        ("weighted", Step { weighting: Weighting::None, ..usual.clone() }, [Combine; 2]),
        ("plan", usual.clone(), [Combine; 2]),
    ] {
        rank.with(rank.config(64, 272, 4), |fixture| {
            let mut prepared =
                Prepared::new(fixture, if rank.is_last() { &odd_step } else { &usual });
            if calls[0] != Dispatch {
                let mut twin = Prepared::new(fixture, &usual);
                twin.run_call(fixture, Call::Route);
                prepared.run_call(fixture, Call::Route);
                if name == "plan" && rank.is_last() {
                    prepared.plan = twin.plan;
                }
            }
            let call = calls[usize::from(rank.is_last())];
            match fixture.run_collective(|buffer| prepared.enqueue(buffer, call)) {
                Err(Error::CallMismatch { field, rank: odd, .. }) => {
                    assert_eq!((field, odd), (name, rank.count() - 1));
                }
                other => panic!("{name} differs, but the outcome is {other:?}"),
            }
            let again = prepared.enqueue(&mut fixture.buffer, call);
            assert!(matches!(again, Err(Error::CallMismatch { .. })), "{again:?}");
        });
    }
}

/// Each kernel has its first launch on some rank while the others' are waiting for it.
pub fn a_late_rank(rank: Rank) {
    rank.with_default(|fixture| {
        let row_arenas = vec![Arena::Ordinary, Arena::Shared];
        let payload = Payload::Quantized { format: ScaleFormat::F32, to: Strides::Dense };
        let step = Step { layout: EXPERT_MAJOR, row_arenas, ..Step::default() };
        for step in [step.clone(), Step { dtype: DType::F16, payload, ..step }] {
            let mut prepared = Prepared::new(fixture, &step);
            let outcome = fixture.run_collective(|buffer| {
                prepared.calls().into_iter().enumerate().try_for_each(|(turn, call)| {
                    if turn % rank.count() == rank.index() {
                        rank.sleep(Duration::from_millis(50));
                    }
                    prepared.enqueue(buffer, call)
                })
            });
            outcome.unwrap();
            prepared.check_all(fixture);
        }
    });
}

pub fn an_absent_rank(rank: Rank) {
    let deadline = Duration::from_millis(2000);
    for (call, name) in [(Call::Dispatch, "dispatch"), (Call::Combine, "combine")] {
        rank.with(rank.config(64, 272, 4).timeout(deadline), |fixture| {
            let mut prepared = Prepared::new(fixture, &Step::default());
            prepared.run_call(fixture, Call::Route);
            let present = !rank.is_last();
            // The last rank stays away because its batch is too large.
            let too_many = Guarded::output(fixture, Arena::Ordinary, DType::I32, [65, 4]);
            let attend = |buffer: &mut Buffer| match present {
                true => prepared.enqueue(buffer, call),
                false => buffer.route(&mut prepared.plan, Routing::new(too_many.view())),
            };
            rank.barrier();
            let start = rank.clock();
            let outcome = fixture.run_collective(attend);
            let elapsed = rank.clock() - start;
            assert!(elapsed < deadline + Duration::from_secs(1), "{elapsed:?}");
            if !present {
                return assert_says(outcome, &["65 tokens", "exceed the limit"]);
            }
            match outcome {
                Err(Error::Timeout { operation, sequence, missing, timeout, .. }) => {
                    assert!(operation.contains(name), "{operation} timed out");
                    assert_eq!((sequence, missing, timeout), (2, vec![rank.count() - 1], deadline));
                }
                other => panic!("expected a timeout, not {other:?}"),
            }
            assert!(matches!(fixture.buffer.poll(), Err(Error::Timeout { .. })));
            let again = prepared.enqueue(&mut fixture.buffer, call);
            assert!(matches!(again, Err(Error::Timeout { .. })), "{again:?}");
        });
    }
    rank.with_default(|fixture| Step::default().run_every_way(fixture));
}
