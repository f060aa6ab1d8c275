//! Combines that begin before their rows are written.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cudarc::driver::CudaStream;
use cudarc::driver::result::memcpy_htod_async;
use ferro_ep::memory::Location;
use ferro_ep::reference::placement::Layout;
use ferro_ep::reference::table::{POISON, Table};
use ferro_ep::testing::Rack;
use ferro_ep::{Backend, ConfigBuilder, Error, Mode};

use crate::gpu::new_stream;
use crate::harness::simulator::SimulatedRank;
use crate::harness::{Arena, Call, Guarded, Prepared, Rank, RankFixture, Step, Weighting};

const LOCAL_EXPERTS: usize = 2;
const BLOCK_ROWS: usize = 16;
/// Far longer than a block's rows take to leave.
const PAUSE: Duration = Duration::from_millis(40);

fn config(rank: Rank) -> ConfigBuilder {
    rank.config(12, 1040, 4)
}

/// Writes the experts' rows a block at a time, while a combine runs.
struct Producer {
    location: Location,
    /// On a real GPU. A simulated one has no second stream, so its memory is written directly.
    stream: Option<Arc<CudaStream>>,
    addresses: [u64; 2],
    rows: Table,
    /// In blocks.
    capacity: usize,
}

impl Producer {
    /// Routes a step, and then poisons its experts' rows.
    fn of(fixture: &mut RankFixture, step: &Step) -> (Prepared, Self) {
        let ranks = fixture.rank.count();
        let capacity = (12 * ranks).div_ceil(BLOCK_ROWS);
        let layout = Layout::ExpertMajor { alignment: 1, capacity: Some(capacity * BLOCK_ROWS) };
        let (experts, tokens) = (LOCAL_EXPERTS * ranks, vec![12]);
        let step = Step { layout, experts, tokens, hidden: 1040, ..step.clone() };
        let mut prepared = Prepared::new(fixture, &step);
        prepared.run_call(fixture, Call::Dispatch);

        let zeros = Table::from_values(vec![0_i32; LOCAL_EXPERTS * capacity], capacity);
        let counters = Guarded::input(fixture, Arena::Ordinary, &zeros);
        let is_real_gpu =
            fixture.buffer.backend() == Backend::Cuda && SimulatedRank::current().is_none();
        let producer = Self {
            location: fixture.buffer.location().clone(),
            stream: is_real_gpu.then(|| new_stream(fixture)),
            addresses: [&prepared.expert_rows, &counters].map(|it| it.view().address()),
            rows: prepared.tables.expert_rows[fixture.rank.index()].clone(),
            capacity,
        };
        prepared.row_counters = Some((counters, BLOCK_ROWS));
        producer.blocks().for_each(|block| producer.poison(block));
        (prepared, producer)
    }

    /// Last to first, so that no row is sent early by luck.
    fn blocks(&self) -> impl Iterator<Item = usize> {
        (0..LOCAL_EXPERTS * self.capacity).rev()
    }

    fn write(&self, table: usize, block: usize, bytes: &[u8]) {
        let address = self.addresses[table] + (block * bytes.len()) as u64;
        // SAFETY: the block lies in the table, and its counter keeps combine from racing with this.
        unsafe {
            match (&self.stream, &self.location) {
                (Some(stream), _) => {
                    memcpy_htod_async(address, bytes, stream.cu_stream()).unwrap();
                    stream.synchronize().unwrap();
                }
                (None, Location::Cuda(simulated)) => {
                    let address = simulated.with_context(|| Ok(Rack::host_address(address)));
                    Location::Host.write(address.unwrap().unwrap(), bytes).unwrap();
                }
                (None, host) => host.write(address, bytes).unwrap(),
            }
        }
    }

    fn poison(&self, block: usize) {
        self.write(0, block, &vec![POISON; BLOCK_ROWS * self.rows.row_bytes()]);
    }

    fn produce(&self, block: usize) {
        let rows = (block * BLOCK_ROWS..(block + 1) * BLOCK_ROWS).filter(|&it| it < self.rows.rows);
        let mut bytes: Vec<_> = rows.flat_map(|row| self.rows.row(row)).collect();
        bytes.resize(BLOCK_ROWS * self.rows.row_bytes(), POISON);
        self.write(1, block, &1_i32.to_ne_bytes());
        self.write(0, block, &bytes);
        self.write(1, block, &2_i32.to_ne_bytes());
    }
}

pub fn a_combine_awaits_its_rows(rank: Rank) {
    let steps = [Step::default(), Step { as_fp8: true, unsummed: true, ..Step::default() }];
    rank.with(config(rank), |fixture| {
        for step in steps {
            let (mut prepared, producer) = Producer::of(fixture, &step);
            let produce = |pause: &dyn Fn()| {
                producer.blocks().for_each(|block| (pause(), producer.produce(block)).1);
            };
            let outcome = fixture.run_collective(|buffer| match buffer.backend() {
                Backend::Host => thread::scope(|scope| {
                    scope.spawn(|| produce(&|| thread::sleep(PAUSE / 10)));
                    prepared.enqueue(buffer, Call::Combine)
                }),
                _ => (prepared.enqueue(buffer, Call::Combine))
                    .inspect(|()| produce(&|| rank.sleep(PAUSE / 100))),
            });
            outcome.unwrap();
            prepared.check(fixture, Call::Combine);
        }
        let buffer = &fixture.buffer;
        let overlaps = buffer.mode() == Mode::Latency && buffer.network().is_none();
        let has_warned = buffer.warnings().iter().any(|it| it.contains("waits for all its rows"));
        assert_eq!(has_warned, buffer.backend() == Backend::Cuda && !overlaps);
    });
}

/// Each block is spoilt again before the next is produced, so the sums are right only if it has
/// left by then.
pub fn rows_leave_as_their_counters_arrive(rank: Rank) {
    rank.with(config(rank), |fixture| {
        let step = Step { weighting: Weighting::OfCall, ..Step::default() };
        let (mut prepared, producer) = Producer::of(fixture, &step);
        let outcome = fixture.run_collective(|buffer| {
            let pending = prepared.start(buffer, Call::Combine)?;
            for block in producer.blocks() {
                producer.produce(block);
                rank.sleep(PAUSE);
                producer.poison(block);
            }
            buffer.finish(pending)
        });
        outcome.unwrap();
        prepared.check(fixture, Call::Combine);
    });
}

pub fn a_row_that_never_comes_fails_the_call(rank: Rank) {
    let config = config(rank).timeout(Duration::from_millis(700));
    rank.with(config, |fixture| {
        let (mut prepared, producer) = Producer::of(fixture, &Step::default());
        let produced = producer.blocks().filter(|&block| block != 0 || !rank.is_last());
        produced.for_each(|block| producer.produce(block));
        let outcome = fixture.run_collective(|buffer| prepared.enqueue(buffer, Call::Combine));
        match outcome.unwrap_err() {
            Error::Timeout { missing, .. } => assert_eq!(missing, [rank.count() - 1]),
            error => assert!(rank.is_last() && error.to_string().contains("counter 0"), "{error}"),
        }
        prepared.check_nan(fixture, Call::Combine);
        fixture.buffer.regroup(rank.group).unwrap();
        Step { tokens: vec![12], ..Step::default() }.run(fixture);
    });
}
