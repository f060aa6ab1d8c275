//! Where tensors lie.

use ferro_ep::memory::{Allocation, HeapOptions, SymmetricHeap};
use ferro_ep::{Buffer, DType, Error, Memory, ScaleFormat};

use crate::harness::Arena::{self, Lent, Ordinary, Shared};
use crate::harness::{
    EXPERT_MAJOR, LAYOUTS, Pattern, Payload, Rank, RankFixture, Step, Strides, Values, Weighting,
};

const OPAQUE: Payload =
    Payload::Opaque { scale: DType::F32, width: 4, from: Strides::Dense, to: Strides::Dense };
const QUANTIZED: Payload = Payload::Quantized { format: ScaleFormat::F32, to: Strides::Dense };

/// Runs in both layouts, with the tokens and the experts' rows in these arenas.
fn run_in(fixture: &mut RankFixture, step: &Step, token_arenas: &[Arena], row_arenas: &[Arena]) {
    for layout in LAYOUTS {
        let (token_arenas, row_arenas) = (token_arenas.to_vec(), row_arenas.to_vec());
        Step { layout, token_arenas, row_arenas, ..step.clone() }.run(fixture);
    }
}

pub fn any_mix_of_shared_and_ordinary(rank: Rank) {
    let mixes: [&[Arena]; 4] = [&[Shared], &[Ordinary], &[Shared, Ordinary], &[Ordinary, Shared]];
    rank.with_default(|fixture| {
        for payload in [Payload::Floats, OPAQUE, QUANTIZED] {
            let step = Step { payload, hidden: 144, biases: 1, ..Step::default() };
            for token_arenas in mixes {
                mixes
                    .iter()
                    .for_each(|row_arenas| run_in(fixture, &step, token_arenas, row_arenas));
            }
        }
    });
}

pub fn scales_apart_from_their_rows(rank: Rank) {
    rank.with_default(|fixture| {
        for payload in [OPAQUE, QUANTIZED] {
            for scale_arenas in [vec![Shared], vec![Ordinary], vec![Ordinary, Shared]] {
                let scale_arenas = Some(scale_arenas);
                Step { payload, scale_arenas, ..Step::default() }.run_every_way(fixture);
            }
        }
    });
}

pub fn registered_memory(rank: Rank) {
    rank.with_default(|fixture| {
        let (location, kind) = (fixture.buffer.location(), fixture.buffer.handle_kind());
        let memory = Allocation::new(location, 8 << 20, Some(kind)).unwrap();
        // Each rank registers a range of its own start and length.
        let skipped = 4096 * (rank.index() + 1);
        let (address, bytes) = (memory.address() + skipped as u64, memory.bytes() - skipped);
        fixture.lend(address, bytes);
        // SAFETY: `memory` outlives the registration.
        let region = unsafe { fixture.buffer.register(rank.group, address, bytes) }.unwrap();
        for payload in [Payload::Floats, OPAQUE] {
            let step = Step { payload, ..Step::default() };
            run_in(fixture, &step, &[Ordinary], &[Lent]);
            run_in(fixture, &step, &[Lent], &[Ordinary]);
            run_in(fixture, &step, &[Lent, Shared], &[Shared, Lent, Ordinary]);
        }
        fixture.buffer.unregister(rank.group, region).unwrap();
        run_in(fixture, &Step::default(), &[Lent], &[Lent]);
    });
}

pub fn a_grown_heap(rank: Rank) {
    const BYTES: usize = 16 << 20;
    rank.with_default(|fixture| {
        let allocate = |buffer: &mut Buffer| buffer.alloc([BYTES, 1], DType::U8, Memory::Shared);
        assert!(matches!(allocate(&mut fixture.buffer), Err(Error::HeapFull { .. })));
        fixture.buffer.grow_heap(rank.group, BYTES).unwrap();
        let added = allocate(&mut fixture.buffer).unwrap();
        fixture.lend(added.view().address(), BYTES);
        run_in(fixture, &Step::default(), &[Shared, Lent], &[Lent, Lent, Shared]);

        drop(added);
        fixture.buffer.shrink_heap(rank.group).unwrap();
        assert!(matches!(allocate(&mut fixture.buffer), Err(Error::HeapFull { .. })));
        Step::default().run_every_way(fixture);
    });
}

pub fn a_heap_of_the_caller(rank: Rank) {
    let config = rank.config(64, 272, 4);
    let (location, staging) = rank.with(config.clone(), |fixture| {
        (fixture.buffer.location().clone(), fixture.buffer.staging_bytes())
    });
    let mut options = HeapOptions::default();
    options.topology = rank.topology();
    options.bytes = staging + rank.arena_bytes() + (1 << 20);
    let heap = SymmetricHeap::new(rank.group, &location, &options).unwrap();
    // The buffer's staging then starts at a different offset on each rank.
    let earlier = heap.alloc(512 * (rank.index() + 1)).unwrap();
    let buffer = Buffer::with_heap(rank.group, &config.build().unwrap(), heap).unwrap();
    drop(earlier);

    let mut fixture = RankFixture::new(rank, buffer);
    Step::default().run_every_way(&mut fixture);
    fixture.close();
}

/// The smallest ring, passed round many times by rows of the largest size and of a smaller one.
pub fn a_ring_that_wraps(rank: Rank) {
    let step = Step { tokens: vec![3000, 1100, 2049], hidden: 32, ..Step::default() };
    rank.with(rank.config(3000, 32, 4).ring_bytes(0), |fixture| {
        run_in(fixture, &Step { dtype: DType::F32, ..step.clone() }, &[Ordinary], &[Ordinary]);
        let quantized = Step { payload: QUANTIZED, values: Values::Blocks, ..step.clone() };
        run_in(fixture, &quantized, &[Ordinary], &[Ordinary, Shared]);
        Step {
            layout: EXPERT_MAJOR,
            pattern: Pattern::LastExperts(4),
            weighting: Weighting::OfCall,
            dtype: DType::F32,
            ..step.clone()
        }
        .run_in_both_memories(fixture);
    });
}

/// A dispatch of quantized rows moves two of the plan's chunks as one. The wide limit makes those
/// chunks short, and some ranks have an odd number of them.
pub fn narrow_rows_wrap_the_ring(rank: Rank) {
    let (payload, values) = (QUANTIZED, Values::Blocks);
    let (tokens, hidden, topk) = (vec![1131, 520, 83], 128, 4);
    let step = Step { tokens, hidden, topk, payload, values, ..Step::default() };
    let config = rank.config(1131, 16_384, topk).ring_bytes(0);
    rank.with(config, |fixture| run_in(fixture, &step, &[Ordinary], &[Ordinary, Shared]));
}

/// The ranks differ in their warps and lag, from the least to more than the ring allows.
pub fn any_tuning_gives_the_same_rows(rank: Rank) {
    let step = Step { tokens: vec![70, 23, 41], layout: EXPERT_MAJOR, ..Step::default() };
    let (warps, lag) = [(1, 127), (16, 0), (3, 1)][rank.index() % 3];
    for chunk_tokens in [4, 32] {
        let config = rank.config(70, step.hidden, 4).ring_bytes(0).chunk_tokens(chunk_tokens);
        rank.with(config.warps(warps).lag(lag), |fixture| step.run_in_both_memories(fixture));
    }
}

/// Only the first rank has tokens, and it has far more warps. So nothing but the wait for a chunk's
/// readers keeps it from refilling their cells. The rows are wide, so that the ring is short.
pub fn a_fast_sender_waits_for_its_ring(rank: Rank) {
    let mut tokens = vec![0; rank.count()];
    tokens[0] = 80;
    let step = Step { tokens, hidden: 1024, dtype: DType::F32, topk: 1, ..Step::default() };
    let config = rank.config(80, step.hidden, 1).ring_bytes(0).chunk_tokens(4);
    let config = if rank.index() == 0 { config.lag(0) } else { config.sms(1).warps(2) };
    rank.with(config, |fixture| run_in(fixture, &step, &[Ordinary], &[Ordinary]));
}

pub fn staging_is_bounded(rank: Rank) {
    rank.with(rank.config(1 << 19, 16_384, 32), |fixture| {
        let staging = fixture.buffer.staging_bytes();
        assert!(staging <= 512 << 20, "{staging} bytes of staging");
        Step::default().run_every_way(fixture);
    });
}
