//! How memory grows, and what is refused.

use ferro_ep::group::Bootstrap;
use ferro_ep::{Backend, Buffer, Config, DType, Memory, Mode, PlanSpec, Result};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::harness::{TestConfig, assert_says};

/// The bounds on staging are the figures that the docs give.
pub fn staging_is_flat_and_plans_are_linear_in_the_batch() {
    TestConfig::HOST.on_threads(8, |rank| {
        let [usual, tenfold] = [4096, 40_960].map(|tokens| {
            let buffer = rank.buffer(rank.config(tokens, 7168, 8).heap_bytes(0));
            let plans = [PlanSpec::compact(256, 8), PlanSpec::expert_major(256, 8)];
            let [compact, by_expert] = plans.map(|spec| buffer.plan_bytes(spec).unwrap());
            let sizes = [buffer.staging_bytes(), compact, by_expert];
            buffer.close(rank.group).unwrap();
            sizes
        });
        let sizes = format!("{usual:?} became {tenfold:?}");
        assert!(usual[0] < 58 << 20 && tenfold[0] < 63 << 20, "staging: {sizes}");
        assert!((1..3).all(|plan| tenfold[plan] <= 10 * usual[plan]), "plans: {sizes}");
    });
}

/// One rank of a group in which all are alike.
struct IdenticalRanks(usize);

impl Bootstrap for IdenticalRanks {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        self.0
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![bytes.to_vec(); self.0])
    }
}

/// Most of these would need more memory than any machine has.
pub fn what_is_past_a_limit_is_refused_at_once() {
    let config =
        |tokens, hidden, topk| Config::builder(tokens, hidden, topk).backend(Backend::Host);
    for huge in [1 << 31, 1 << 32, usize::MAX - 7] {
        for (config, words) in [
            (config(huge, 8, 1), ["tokens a rank", "16777216"]),
            (config(8, huge, 1), ["hidden", "65536"]),
            (config(8, 8, huge), ["top-k", "to 32"]),
            (config(8, 8, 1).ring_bytes(huge), ["ring_bytes", "251658240"]),
            (config(8, 8, 1).warps(huge), ["warps", "1 to 16"]),
            (config(8, 8, 1).lag(huge), ["lag", "0 to 127"]),
            (config(8, 8, 1).chunk_tokens(huge), ["chunk_tokens", "4 to 256"]),
        ] {
            assert_says(config.build(), &words);
        }
    }
    assert_says(config(8, 8, 1).chunk_tokens(24).build(), &["power of two", "16 or 32"]);
    for (ranks, config, words) in [
        (2, config(4096, 65_536, 32).chunk_tokens(32), ["240 MiB", "chunk_tokens to 16"]),
        (257, config(8, 8, 1), ["rank count is 257", "256"]),
        (256, config(1 << 23, 65_536, 1), ["tokens a rank", "4194304"]),
        (256, config(4096, 8, 32).mode(Mode::Latency), ["latency mode", "496 MiB"]),
    ] {
        assert_says(Buffer::new(&IdenticalRanks(ranks), &config.build().unwrap()), &words);
    }

    let mut buffer = Buffer::new(&IdenticalRanks(1), &config(8, 8, 2).build().unwrap()).unwrap();
    let spec = PlanSpec::expert_major(4, 2);
    for huge in [1 << 31, 1 << 32, usize::MAX] {
        assert_says(buffer.plan(PlanSpec::compact(huge, 2)), &["expert count", "2048"]);
        assert_says(buffer.plan(spec.expert_capacity(huge)), &["capacity", "268435456"]);
        assert_says(buffer.plan(spec.expert_alignment(huge)), &["alignment", "65536"]);
        assert_says(buffer.alloc([huge, huge], DType::F32, Memory::Ordinary), &["fits no memory"]);
        assert_says(buffer.alloc([huge.min(1 << 40), 1], DType::U8, Memory::Shared), &["no room"]);
        assert_eq!(buffer.plan(spec.row_budget(huge)).unwrap().row_budget(), 16);
    }
    // The test has a thread of its own, whose CPU time does not depend on the machine's load.
    let usage = getrusage(UsageWho::RUSAGE_THREAD).unwrap();
    let millis = (usage.user_time() + usage.system_time()).num_milliseconds();
    assert!(millis < 1000, "the refusals took {millis} ms of CPU time");
}

pub fn the_worst_case_is_exact_past_32_bits_and_saturates() {
    let spec = PlanSpec::expert_major(256, 8);
    assert_eq!(spec.worst_case_rows(256, 1 << 20), 1 << 31);
    assert_eq!(spec.worst_case_rows(256, (1 << 21) + 1), (1 << 32) + 2048);
    assert_eq!(spec.worst_case_rows(256, usize::MAX), usize::MAX);
}
