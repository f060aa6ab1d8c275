//! MXFP8, NVFP4, tiled scales and the FP8 combine.

use ferro_ep::ScaleFormat::{Mxfp8, Nvfp4};
use ferro_ep::reference::placement::Layout;
use ferro_ep::{DType, Error};

use super::payloads::FLOATS;
use crate::harness::{
    Call, EXPERT_MAJOR, Pattern, Payload, Prepared, Rank, Step, Strides, Values, Weighting,
};

fn few_tokens() -> Step {
    Step { tokens: vec![3, 18, 7], ..Step::default() }
}

/// One block, scales that fill no word, and rows that take several pieces.
pub fn microscaled_rows_of_any_length(rank: Rank) {
    let shapes = [(32, DType::F16), (2880, DType::Bf16), (736, DType::F32), (7712, DType::Bf16)];
    rank.with(rank.config(18, 7712, 4), |fixture| {
        for (turn, (format, global_scale)) in
            [(Mxfp8, None), (Nvfp4, Some(37.3))].iter().enumerate()
        {
            for (index, (hidden, dtype)) in shapes.into_iter().enumerate() {
                let to = [Strides::Dense, Strides::ColumnMajor][(turn + index / 2) % 2];
                let payload = Payload::Quantized { format: *format, to };
                let layout = [Layout::Compact, EXPERT_MAJOR][index % 2];
                let step = Step { hidden, dtype, payload, layout, ..few_tokens() };
                Step { global_scale: *global_scale, ..step }.run_in_both_memories(fixture);
            }
        }
    });
}

pub fn microscaled_blocks_of_any_values(rank: Rank) {
    rank.with_default(|fixture| {
        for format in [Mxfp8, Nvfp4] {
            let payload = Payload::Quantized { format, to: Strides::Dense };
            let step = Step { hidden: 672, payload, ..few_tokens() };
            for (dtype, values) in
                FLOATS.into_iter().zip([Values::EdgeBlocks, Values::Specials, Values::EdgeBlocks])
            {
                Step { dtype, values, ..step.clone() }.run(fixture);
            }
            Step { tokens: vec![64, 1, 1], hidden: 1024, values: Values::Counting, ..step }
                .run(fixture);
        }
    });
}

pub fn scales_in_tiles(rank: Rank) {
    let capacity = 130.max(18 * rank.count());
    let spaced = Layout::ExpertMajor { alignment: 2, capacity: Some(capacity) };
    let step = Step { hidden: 256, experts: 2 * rank.count(), topk: 2, ..Step::default() };
    rank.with_default(|fixture| {
        for (layout, capacity, tokens) in [(EXPERT_MAJOR, None, 90), (spaced, Some(capacity), 18)] {
            let to = Strides::Tiled(capacity);
            let given = Payload::Opaque { scale: DType::U8, width: 12, from: Strides::Dense, to };
            let fused = [Mxfp8, Nvfp4].map(|format| Payload::Quantized { format, to });
            for payload in fused.into_iter().chain([given]) {
                Step { layout, payload, tokens: vec![tokens], ..step.clone() }.run(fixture);
            }
        }
    });
}

pub fn an_fp8_combine(rank: Rank) {
    let step = Step { as_fp8: true, hidden: 1168, pattern: Pattern::Masked(1), ..few_tokens() };
    rank.with(rank.config(18, 1168, 4), |fixture| {
        step.run_every_way(fixture);
        Step { in_rank_order: true, biases: 2, hidden: 16, ..step.clone() }.run(fixture);
        let step = Step { layout: EXPERT_MAJOR, ..step.clone() };
        Step { weighting: Weighting::OfCall, dtype: DType::F16, ..step.clone() }.run(fixture);
        Step { values: Values::Specials, biases: 1, ..step }.run(fixture);
    });
}

pub fn what_cannot_be_quantized_is_refused(rank: Rank) {
    let fused = |format, to| Payload::Quantized { format, to };
    let cases = [
        (Step { payload: fused(Nvfp4, Strides::Dense), ..few_tokens() }, "multiple of 16 bytes"),
        (Step { payload: fused(Mxfp8, Strides::Tiled(None)), ..few_tokens() }, "multiple of 4"),
        (Step { global_scale: Some(2.0), ..few_tokens() }, "global scale"),
        (Step { as_fp8: true, dtype: DType::F32, ..few_tokens() }, "bf16 or f16"),
        (Step { as_fp8: true, hidden: 24, ..few_tokens() }, "multiple of 16"),
    ];
    rank.with_default(|fixture| {
        for (step, remedy) in cases {
            let mut prepared = Prepared::new(fixture, &step);
            let calls = [Call::Dispatch, Call::Combine];
            let outcome =
                calls.iter().try_for_each(|&it| prepared.enqueue(&mut fixture.buffer, it));
            let error = outcome.unwrap_err();
            assert!(matches!(error, Error::Invalid { .. }), "{error}");
            assert!(error.to_string().contains(remedy), "{error}");
        }
        few_tokens().run(fixture);
    });
}

pub fn ranks_that_disagree_on_fp8_fail(rank: Rank) {
    rank.with_default(|fixture| {
        let mut prepared = Prepared::new(fixture, &Step { as_fp8: rank.is_last(), ..few_tokens() });
        prepared.run_call(fixture, Call::Dispatch);
        let outcome = fixture.run_collective(|buffer| prepared.enqueue(buffer, Call::Combine));
        assert!(matches!(outcome, Err(Error::CallMismatch { .. })), "{outcome:?}");
        prepared.check_nan(fixture, Call::Combine);
    });
}
