//! Dispatch and combine over PCIe, the one real link that a machine with a single GPU has.
//!
//! Rank 0 holds all tokens, and the rows of seven other ranks lie in host memory. So rank 0's SMs
//! alone move every row across the link. Two SMs are to PCIe 5 about what 16 are to NVLink 4, and
//! the program fails if they keep less than 90% of the copy engine's rate.
//!
//! The host's other devices and programs share its PCIe bridges and its memory, and take a share
//! that changes from moment to moment. So the copies and the calls take turns, and each counts with
//! its fastest round.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use ferro_ep::group::{Bootstrap, ThreadGroup};
use ferro_ep::memory::{Allocation, Device};
use ferro_ep::reference::noise::Seed;
use ferro_ep::{
    Backend, Buffer, Config, DType, Memory, Mode, PlanSpec, Result, Routing, View, ViewMut, bf16,
};

const RANKS: usize = 8;
const TOKENS: usize = 4096;
const HIDDEN: usize = 7168;
const EXPERTS: usize = 256;
const LOCAL_EXPERTS: usize = EXPERTS / RANKS;
const TOPK: usize = 8;
const ROW_BYTES: usize = 2 * HIDDEN;

const BUDGETS: [usize; 3] = [1, 2, 4];
const TARGET_SMS: usize = 2;
const TARGET_SHARE: f64 = 0.9;
const ROUNDS: usize = 40;
/// As many copies move about the bytes of one call.
const COPIES: usize = 5;

/// Bytes a second, to the host and from it.
type Rates = [f64; 2];

#[derive(Default)]
struct Measured {
    copy_engine: Rates,
    /// Dispatch and combine at each of `BUDGETS`.
    calls: [Rates; BUDGETS.len()],
}

/// Times what `enqueue` starts, which moves `bytes`, and keeps the `best` rate.
fn measure(
    best: &mut f64,
    bytes: usize,
    buffer: &mut Buffer,
    enqueue: impl FnOnce(&mut Buffer) -> Result<()>,
) -> Result<()> {
    let start = Instant::now();
    enqueue(buffer)?;
    buffer.synchronize()?;
    *best = best.max(bytes as f64 / start.elapsed().as_secs_f64());
    Ok(())
}

/// Small integers, whose sums BF16 holds exactly.
fn value(token: usize, channel: usize) -> f32 {
    ((token * 7 + channel) % 31) as f32
}

/// Only rank 0's figures are of the link. `ids` are its tokens', and name none of its own experts.
fn rank(group: &dyn Bootstrap, gpu: &Device, ids: &[i64]) -> Result<Measured> {
    let tokens = if group.rank() == 0 { TOKENS } else { 0 };
    let ranks_of = |token: usize| {
        let ids = ids[token * TOPK..][..TOPK].iter();
        ids.fold(0_u32, |ranks, &id| ranks | 1 << (id as usize / LOCAL_EXPERTS)).count_ones()
    };
    let link_bytes = (0..TOKENS).map(ranks_of).sum::<u32>() as usize * ROW_BYTES;

    let config = Config::builder(TOKENS, HIDDEN, TOPK).device(gpu.ordinal()).mode(Mode::Throughput);
    let mut buffer = Buffer::new(group, &config.sms(BUDGETS[BUDGETS.len() - 1]).build()?)?;
    let host = Allocation::host_numa(gpu, TOKENS * ROW_BYTES, None)?;
    // SAFETY: the allocation outlives the buffer's `close`.
    let _region = unsafe { buffer.register(group, host.address(), host.bytes()) }?;
    // SAFETY: the GPU can reach the allocation, and only this buffer's stream and peers use it.
    let rows = unsafe {
        View::from_raw(host.address(), DType::Bf16, [TOKENS, HIDDEN], [HIDDEN, 1], Backend::Cuda)
    };
    // SAFETY: as above, and no call is given both views.
    let rows_mut = || unsafe { ViewMut::from_view(rows) };

    let values = (0..tokens * HIDDEN).map(|at| bf16::from_f32(value(at / HIDDEN, at % HIDDEN)));
    let mut x = buffer.alloc([tokens, HIDDEN], DType::Bf16, Memory::Ordinary)?;
    let mut sums = buffer.alloc([tokens, HIDDEN], DType::Bf16, Memory::Ordinary)?;
    let mut topk_idx = buffer.alloc([tokens, TOPK], DType::I64, Memory::Ordinary)?;
    buffer.copy(View::from_slice(&values.collect::<Vec<_>>(), HIDDEN)?, x.view_mut())?;
    buffer.copy(View::from_slice(&ids[..tokens * TOPK], TOPK)?, topk_idx.view_mut())?;
    let mut plan = buffer.plan(PlanSpec::compact(EXPERTS, TOPK).row_budget(TOKENS))?;

    let mut measured = Measured::default();
    let copied_bytes = COPIES * tokens * ROW_BYTES;
    for _ in 0..ROUNDS {
        let [to_host, from_host] = &mut measured.copy_engine;
        measure(to_host, copied_bytes, &mut buffer, |it| {
            (0..COPIES).try_for_each(|_| it.copy(x.view(), rows_mut().slice(0..tokens)?))
        })?;
        measure(from_host, copied_bytes, &mut buffer, |it| {
            (0..COPIES).try_for_each(|_| it.copy(rows.slice(0..tokens)?, sums.view_mut()))
        })?;
        group.all_gather(&[])?;

        for (sms, [dispatch, combine]) in BUDGETS.into_iter().zip(&mut measured.calls) {
            if group.rank() == 0 {
                let granted = buffer.set_sms(sms);
                assert_eq!(granted, Some(sms), "this GPU has too few SMs for {RANKS} ranks");
            }
            measure(dispatch, link_bytes, &mut buffer, |it| {
                it.dispatch(&mut plan, Routing::new(topk_idx.view()), x.view(), rows_mut())
            })?;
            measure(combine, link_bytes, &mut buffer, |it| {
                it.combine(&plan, rows, sums.view_mut())
            })?;
        }
    }

    for (token, sum) in buffer.read::<bf16>(sums.view())?.chunks(HIDDEN).enumerate() {
        let copies = ranks_of(token) as f32;
        let expected = (0..HIDDEN).map(|channel| bf16::from_f32(copies * value(token, channel)));
        assert!(expected.eq(sum.iter().copied()), "the sum of token {token} is wrong");
    }
    buffer.close(group).map(|()| measured)
}

fn main() -> Result<ExitCode> {
    if Device::count()? == 0 {
        eprintln!("error: this benchmark needs a GPU, and none is visible");
        return Ok(ExitCode::FAILURE);
    }
    let gpu = &Device::open(0)?;
    let remote_ids = Seed(1).uniform_ids(&[TOKENS], EXPERTS - LOCAL_EXPERTS, TOPK);
    let ids = &remote_ids[0].iter().map(|id| id + LOCAL_EXPERTS as i64).collect::<Vec<_>>();
    let ranks = thread::scope(|scope| {
        let groups = ThreadGroup::create(RANKS, Duration::from_secs(60)).into_iter();
        let threads: Vec<_> =
            groups.map(|group| scope.spawn(move || rank(&group, gpu, ids))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>>>()
    })?;

    let Measured { copy_engine, calls } = &ranks[0];
    let [to_host, from_host] = copy_engine.map(|rate| rate / 1e9);
    println!(
        "{}: the copy engine writes {to_host:.1} GB/s to the host, and reads {from_host:.1}",
        gpu.name()
    );
    let mut status = ExitCode::SUCCESS;
    for (sms, rates) in BUDGETS.into_iter().zip(calls) {
        for (index, call) in ["dispatch", "combine"].into_iter().enumerate() {
            let (gbps, share) = (rates[index] / 1e9, rates[index] / copy_engine[index]);
            println!("{call:<8}  {sms} SMs  {gbps:5.1} GB/s  {share:.2} of the copy engine's rate");
            if sms == TARGET_SMS && share < TARGET_SHARE {
                eprintln!("error: {call} on {sms} SMs must keep {TARGET_SHARE} of that rate");
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}
