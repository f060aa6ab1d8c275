//! Ranks that join, and buffers that sleep. A newcomer is a rank that has dropped its buffer.

use ferro_ep::memory::Allocation;
use ferro_ep::{Buffer, ConfigBuilder, DType, Memory};

use crate::harness::{
    Arena, Call, Capacity, EXPERT_MAJOR, LOST, Prepared, Rank, RankFixture, Step, Survivors,
    assert_says,
};

fn config(rank: Rank) -> ConfigBuilder {
    rank.config(64, 272, 4)
}

fn step() -> Step {
    Step { layout: EXPERT_MAJOR, ..Step::default() }
}

/// `lost` gives its buffer up and joins anew, while the others `welcome` it.
pub fn replace<'a>(
    mut fixture: RankFixture<'a>,
    lost: usize,
    config: ConfigBuilder,
    welcome: impl FnOnce(&mut RankFixture),
) -> RankFixture<'a> {
    let rank = fixture.rank;
    rank.barrier();
    if rank.index() == lost {
        drop(fixture);
        return RankFixture::new(rank, rank.join(rank.group, config));
    }
    welcome(&mut fixture);
    fixture
}

pub fn any_rank_can_be_replaced(rank: Rank) {
    let mut fixture = RankFixture::new(rank, rank.buffer(config(rank)));
    step().run(&mut fixture);
    for lost in [0, rank.count() - 1] {
        let regroup = |it: &mut RankFixture| it.buffer.regroup(rank.group).unwrap();
        fixture = replace(fixture, lost, config(rank), regroup);
        assert_eq!(fixture.buffer.absent_ranks(), []);
        step().run_in_both_memories(&mut fixture);
    }
    fixture.close();
}

pub fn an_absent_rank_joins_later(rank: Rank) {
    let [survivors, present] = Survivors::of(rank);
    let early = Survivors::run(rank, || {
        let buffer = rank.join(&present, config(rank));
        let mut fixture = RankFixture::new(Rank { group: &survivors, ..rank }, buffer);
        assert_eq!(fixture.buffer.absent_ranks(), [LOST]);
        Step { masked: Some(LOST), ..step() }.run(&mut fixture);
        fixture
    });
    // An absent rank is expected in its neighbour's domain, and is refused if it comes from another.
    if let [own, neighbours, ..] = rank.test_config.domains(rank.count()).0[LOST..]
        && own != neighbours
    {
        let config = config(rank).build().unwrap();
        let outcome = match early {
            Some(mut fixture) => fixture.buffer.regroup(rank.group),
            None => Buffer::join(rank.group, &config, LOST, rank.count()).map(drop),
        };
        return assert_says(outcome, &["rank 0", "one NVLink domain", "beside the others"]);
    }
    let mut fixture = match early {
        Some(mut fixture) => {
            fixture.buffer.regroup(rank.group).unwrap();
            fixture.rank = rank;
            fixture
        }
        None => RankFixture::new(rank, rank.join(rank.group, config(rank))),
    };
    step().run_in_both_memories(&mut fixture);
    fixture.close();
}

/// The newcomer then finds the grown heap and the region.
pub fn survivors_grow_and_register_and_close(rank: Rank) {
    const BYTES: usize = 8 << 20;
    let [survivors, others] = Survivors::of(rank);
    let mut fixture = RankFixture::new(rank, rank.buffer(config(rank)));
    let (location, kind) = (fixture.buffer.location(), fixture.buffer.handle_kind());
    let memory = Allocation::new(location, BYTES, Some(kind)).unwrap();
    let lent = Step { row_arenas: vec![Arena::Lent], ..step() };
    fixture.lend(memory.address(), BYTES);
    Survivors::run(rank, || {
        fixture.rank.group = &survivors;
        assert_says(fixture.buffer.grow_heap(&others, BYTES), &["rank 0", "regroup"]);
        fixture.buffer.regroup(&others).unwrap();
        fixture.buffer.grow_heap(&others, BYTES).unwrap();
        // SAFETY: `memory` outlives the buffer.
        let region = unsafe { fixture.buffer.register(&others, memory.address(), BYTES) }.unwrap();
        fixture.buffer.unregister(&others, region).unwrap();
        // SAFETY: as above.
        let _kept = unsafe { fixture.buffer.register(&others, memory.address(), BYTES) }.unwrap();
        Step { masked: Some(LOST), ..lent.clone() }.run(&mut fixture);
        fixture.rank = rank;
    });

    let mut fixture =
        replace(fixture, LOST, config(rank), |it| it.buffer.regroup(rank.group).unwrap());
    fixture.lend(memory.address(), BYTES);
    assert_eq!(fixture.buffer.regions().len(), 1);
    fixture.buffer.alloc([BYTES, 1], DType::U8, Memory::Shared).unwrap();
    lent.run(&mut fixture);

    // The lost rank's buffer outlives the others'.
    let mut fixture = Some(fixture);
    Survivors::run(rank, || fixture.take().unwrap().into_buffer().close(&others).unwrap());
}

pub fn a_newcomer_that_does_not_fit_changes_nothing(rank: Rank) {
    rank.with(config(rank), |fixture| {
        let (fitting, wider) = (config(rank), rank.config(64, 280, 4));
        for (config, place, phrase) in [
            (wider, [rank.index(), rank.count()], "hidden"),
            (fitting.clone(), [0, rank.count()], "two processes"),
            (fitting, [rank.index(), 2 * rank.count()], "rank count"),
        ] {
            let outcome = match rank.is_last() {
                true => {
                    Buffer::join(rank.group, &config.build().unwrap(), place[0], place[1]).map(drop)
                }
                false => fixture.buffer.regroup(rank.group),
            };
            assert_says(outcome, &[phrase]);
            step().run(fixture);
        }
    });
}

pub fn a_suspended_buffer_refuses_calls_and_resumes(rank: Rank) {
    rank.with(config(rank), |fixture| {
        let mut prepared = Prepared::new(
            fixture,
            &Step { row_arenas: vec![Arena::Ordinary], capacity: Capacity::WorstCase, ..step() },
        );
        prepared.run(fixture);
        assert_says(fixture.buffer.suspend(rank.group), &["would lose them"]);
        assert_says(fixture.buffer.resume(rank.group), &["not suspended"]);
        prepared.run_call(fixture, Call::Combine);
        let counted = fixture.buffer.counters().unwrap().rows_by_expert;

        fixture.suspend();
        let buffer = &mut fixture.buffer;
        assert!(buffer.is_suspended());
        assert_says(prepared.enqueue(buffer, Call::Dispatch), &["suspended", "resume"]);
        assert_says(buffer.alloc([1, 1], DType::U8, Memory::Shared), &["suspended"]);
        assert_says(buffer.grow_heap(rank.group, 1), &["suspended"]);
        assert_says(buffer.regroup(rank.group), &["suspended"]);
        fixture.resume();

        assert_eq!(fixture.buffer.counters().unwrap().rows_by_expert, counted);
        prepared.reseed(fixture, 2);
        prepared.run(fixture);
        step().run(fixture);
        // A suspended buffer can be closed.
        fixture.suspend();
    });
}

pub fn a_rank_is_replaced_during_a_suspension(rank: Rank) {
    let mut fixture = RankFixture::new(rank, rank.buffer(config(rank)));
    step().run(&mut fixture);
    fixture.suspend();
    let mut fixture = replace(fixture, 1, config(rank), |it| it.resume());
    step().run(&mut fixture);
    fixture.close();
}
