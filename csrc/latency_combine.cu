// Combine in one kernel. Every rank pushes its terms into their homes' boxes, and each home sums
// what it finds there. With few tokens, warps share a row by columns.
#include "latency.cuh"
#include "terms.cuh"

// A warp's share of some rows: a run of them, and the same columns of each.
struct Share {
  Range rows, columns;

  DEVICE Share(uint32_t row_count, uint32_t row_bytes, uint32_t block) {
    const uint32_t runs = max(min(row_count, grid_warps()), 1u), index = grid_warp(block);
    const Range vectors =
        Range{0, div_ceil(row_bytes, kWarpBytes)}.part(index / runs, grid_warps() / runs);
    columns = {vectors.first * kWarpBytes, min(vectors.end * kWarpBytes, row_bytes)};
    // Runs differ by at most one row, or the last warps of all blocks would have none.
    const uint32_t run = index % runs, size = row_count / runs, longer = row_count % runs;
    rows.first = run * size + min(run, longer);
    rows.end = vectors.first < vectors.end ? rows.first + size + (run < longer) : rows.first;
  }

  DEVICE uint32_t bytes() const { return columns.end - columns.first; }
};

template <bool kBulk, Scalar kScalar>
struct LatencyCombine {
  const Call& call;
  const Round& round;
  Slab<kBulk>& slab;
  // Loaded beside the epoch.
  const Greeting greeting = planned_greeting(call);
  const bool overflowed = at<PlanHeader>(call.plan.header)->overflow;
  const uint32_t entry_count = at<Source>(call.plan.sources)[call.ranks].first_entry;
  uint64_t remote_bytes = 0;
  Slot next_slot{};

  DEVICE uint64_t staged(uint64_t window, uint32_t token, uint32_t slot) const {
    return row_at(round.token_slot(window, token), slot, call.ring.row_pitch);
  }

  // A warp sends the groups that start in its run of the entries.
  DEVICE void send(uint32_t part) {
    round.greet(part, greeting);
    if (overflowed || greeting.unrouted || greeting.needed_rows > greeting.room_rows) return;
    const Terms terms{call};
    const Share share(entry_count, terms.row_bytes(), part);
#pragma unroll 1
    for (uint32_t first = share.rows.first; first < share.rows.end;) {
      const uint32_t index = first + lane();
      Entry entry = index < entry_count ? at<Entry>(call.plan.entries)[index] : Entry{};
      const uint32_t leaders = lanes_where(entry.flags & SLOT_LAST);
      const uint32_t starts = lanes_where((entry.flags & SLOT_FIRST) && index < share.rows.end);
      const uint32_t group = group_of(leaders);
      if (!(group & starts) || !(group & leaders)) entry = {};
      const uint64_t to = staged(round.window(entry.label), entry.token, entry.slot);
      if (terms.stage<kScalar>(slab, entry, to, share.columns, true) && entry.label != call.rank) {
        remote_bytes += share.bytes();
      }
      first += highest(leaders) + 1;
    }
    slab.flush();
  }

  DEVICE Share home_share() const { return {call.greeting.tokens, term(call, TERM_ROW_BYTES), blockIdx.x}; }

  DEVICE Slot fetch(uint32_t first, uint32_t end) const {
    const uint32_t topk = call.plan.topk, slots = min(32 / topk, end - min(first, end)) * topk;
    return lane() < slots ? at<Slot>(call.plan.slots)[first * topk + lane()] : Slot{};
  }

  DEVICE void prepare() { next_slot = fetch(home_share().rows.first, home_share().rows.end); }

  DEVICE void receive() {
    const Share share = home_share();
    const bool speaker = grid_warp(blockIdx.x) == 0;
    if (share.rows.first == share.rows.end && !speaker) return;
    if (Judge{call, round.greetings(call.window), round.epoch, speaker}.verdict() != Verdict::Proceed) return;

    const Terms terms{call};
    const uint32_t topk = call.plan.topk;
    const SlotLane position(topk);
#pragma unroll 1
    for (uint32_t first = share.rows.first; first < share.rows.end; first += 32 / topk) {
      const uint32_t token = first + position.token;
      const Slot slot = next_slot;
      next_slot = fetch(first + 32 / topk, share.rows.end);
      Addend addend{};
      if (terms.is_term(slot.flags)) {
        addend.from = staged(call.window, token, position.slot) + share.columns.first;
        addend.weight = terms.home_weight(slot, token * topk + position.slot);
      }
      if (token < share.rows.end && position.slot == topk - 1) {
        addend.to = row_at(call.tokens, token, terms.row_bytes()) + share.columns.first;
      }
      sum_rows<kScalar>(slab, addend, share.bytes(), call.biases, call.tokens, ptx::evict_first(),
                        ptx::evict_normal());
      discard_terms(slab, lanes_where(addend.from), addend.from, share.bytes());
    }
  }
};

SLAB_KERNELS(combine_bf16, run_round, LatencyCombine, SCALAR_BF16)
SLAB_KERNELS(combine_f16, run_round, LatencyCombine, SCALAR_F16)
SLAB_KERNELS(combine_f32, run_round, LatencyCombine, SCALAR_F32)
