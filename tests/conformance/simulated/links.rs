//! What a training step asks of the links when each rank has its own GPU. These tests only count:
//! their rows hold anything, and the conformance suite checks the results.

use ferro_ep::group::Bootstrap;
use ferro_ep::reference::noise::Seed;
use ferro_ep::{Buffer, Config, ConfigBuilder, DType, Memory, Mode, PlanSpec, Routing, View};

use crate::harness::simulator::{STEADY, STEADY_LATENCY, SimulatedRank, simulate};

const TOKENS: usize = 4096;
const HIDDEN: usize = 7168;
const TOPK: usize = 8;
const NARROW: usize = 8;
const MOST_FENCES: u64 = 600;
const LEAST_IN_FLIGHT: f64 = 2e6;
/// What the two barriers of a call take, during which no row moves.
const BARRIER_ROUND_TRIPS: f64 = 3.0;
/// Routing and the call itself each open and close with one.
const BARRIER_FENCES: u64 = 4;

struct Job<'a> {
    ranks: usize,
    /// Of the first ranks. The others have none.
    tokens: &'a [usize],
    hidden: usize,
    spec: fn(usize, usize) -> PlanSpec,
    memory: Memory,
    /// Gives the configuration of a rank.
    config: fn(usize) -> ConfigBuilder,
}

#[derive(Clone, Copy, Debug)]
struct Cost {
    fences: u64,
    remote_bytes: u64,
    round_trips: f64,
}

impl Job<'_> {
    /// What a routing, a dispatch and a combine cost each rank.
    fn costs(&self) -> Vec<[Cost; 3]> {
        simulate(self.ranks, STEADY, |own| self.run(own).unwrap())
    }

    fn run(&self, own: &SimulatedRank) -> ferro_ep::Result<[Cost; 3]> {
        let (tokens, experts) = (self.tokens.get(own.rank()).map_or(0, |&n| n), 4 * self.ranks);
        // Twice the mean, and some more for a small batch.
        let rows = 2 * self.tokens.iter().sum::<usize>() * TOPK / self.ranks + 64;
        let config = (self.config)(own.rank()).mode(Mode::Throughput);
        let config = config.heap_bytes(rows * self.hidden * 2 + 512).build()?;
        let mut buffer = Buffer::new(own, &config)?;
        let mut plan = buffer.plan((self.spec)(experts, TOPK).row_budget(rows))?;
        let mut ids = buffer.alloc([tokens, TOPK], DType::I64, Memory::Ordinary)?;
        let choices = Seed(own.rank() as u64).uniform_ids(&[tokens], experts, TOPK).remove(0);
        buffer.copy(View::from_slice(&choices, TOPK)?, ids.view_mut())?;
        let mut batch = buffer.alloc([tokens, self.hidden], DType::Bf16, Memory::Ordinary)?;
        let mut rows = buffer.alloc([rows, self.hidden], DType::Bf16, self.memory)?;

        let buffer = &mut buffer;
        let costs = [
            measure(own, buffer, |it| it.route(&mut plan, Routing::new(ids.view())))?,
            measure(own, buffer, |it| it.dispatch_planned(&plan, batch.view(), rows.view_mut()))?,
            measure(own, buffer, |it| it.combine(&plan, rows.view(), batch.view_mut()))?,
        ];
        Ok(costs)
    }

    /// The most that any rank makes in a dispatch with its routing, and in a combine.
    fn fences(&self) -> [u64; 2] {
        let costs = self.costs();
        let most = |of: fn(&[Cost; 3]) -> u64| costs.iter().map(of).max().unwrap();
        [most(|[route, dispatch, _]| route.fences + dispatch.fences), most(|it| it[2].fences)]
    }

    /// The least that a rank with tokens has in flight in dispatch and in combine, as a mean over the
    /// time between the barriers. By Little's law that is the bytes of one round trip.
    fn in_flight(&self) -> [f64; 2] {
        let costs = self.costs();
        let mean = |cost: Cost| cost.remote_bytes as f64 / (cost.round_trips - BARRIER_ROUND_TRIPS);
        let sources = || costs.iter().take(self.tokens.len());
        [1, 2].map(|call| sources().map(|it| mean(it[call])).fold(f64::INFINITY, f64::min))
    }
}

fn measure(
    own: &SimulatedRank,
    buffer: &mut Buffer,
    call: impl FnOnce(&mut Buffer) -> ferro_ep::Result<()>,
) -> ferro_ep::Result<Cost> {
    let read =
        || own.all_gather(&[]).map(|_| (own.simulation.costs(own.rank()), own.simulation.now()));
    let (before, start) = read()?;
    call(buffer)?;
    buffer.synchronize()?;
    let (after, end) = read()?;
    Ok(Cost {
        fences: after.fences - before.fences,
        remote_bytes: after.remote_bytes - before.remote_bytes,
        round_trips: (end - start).div_duration_f64(2 * STEADY_LATENCY),
    })
}

fn training() -> ConfigBuilder {
    Config::builder(TOKENS, HIDDEN, TOPK)
}

/// Expert-major rows make both sides of a call signal.
fn expert_major(ranks: usize, tokens: &[usize], hidden: usize) -> Job<'_> {
    let (spec, memory) = (PlanSpec::expert_major, Memory::Shared);
    Job { ranks, tokens, hidden, spec, memory, config: |_| training().sms(1) }
}

/// In a ring of one chunk, every chunk but the last is also acknowledged.
pub fn a_chunk_costs_two_fences_however_many_ranks_send() {
    const CHUNKS: usize = 3;
    for ranks in [3, 33] {
        let config = |_| Config::builder(96, NARROW, TOPK).sms(1).chunk_tokens(32).ring_bytes(0);
        let tokens = vec![32 * (CHUNKS - 1) + 1; ranks];
        let fences = Job { config, ..expert_major(ranks, &tokens, NARROW) }.fences();
        let most = 2 * CHUNKS as u64 + BARRIER_FENCES;
        assert!(fences.iter().all(|&fences| fences <= most), "{fences:?} at {ranks} ranks");
    }
}

/// Narrow rows have the same chunks. They all fit the ring, which saves one of each chunk's two fences.
fn check_chunks(ranks: usize) {
    let fences = expert_major(ranks, &[TOKENS], NARROW).fences();
    assert!(fences.iter().all(|it| 2 * it <= MOST_FENCES), "{fences:?}");
}

pub fn a_batch_has_few_enough_chunks_for_600_fences() {
    check_chunks(8);
}

pub fn a_batch_has_few_enough_chunks_at_72_ranks() {
    check_chunks(72);
}

pub fn a_batch_of_whole_rows_costs_at_most_600_fences() {
    let fences = expert_major(8, &[TOKENS], HIDDEN).fences();
    assert!(fences.iter().all(|&it| it <= MOST_FENCES), "{fences:?}");
}

fn check_in_flight(job: Job<'_>) {
    let bytes = job.in_flight();
    assert!(bytes.iter().all(|&bytes| bytes >= LEAST_IN_FLIGHT), "{bytes:?}");
}

/// The other ranks move none of these rows.
pub fn sixteen_sms_keep_2_mb_of_compact_rows_in_flight() {
    let config = |rank| training().sms(if rank == 0 { 16 } else { 1 });
    check_in_flight(Job { spec: PlanSpec::compact, config, ..expert_major(8, &[512], HIDDEN) });
}

pub fn sixteen_sms_keep_2_mb_in_flight_in_every_layout_and_memory() {
    for spec in [PlanSpec::compact, PlanSpec::expert_major] {
        for memory in [Memory::Shared, Memory::Ordinary] {
            let config = |_| training().sms(16);
            check_in_flight(Job { spec, memory, config, ..expert_major(8, &[1024; 8], HIDDEN) });
        }
    }
}
