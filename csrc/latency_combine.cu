// Combine in one kernel. Every rank pushes its terms into their homes' boxes, and each home sums
// what it finds there. A warp works on one strip of the columns.
#include "conveyor.cuh"
#include "latency.cuh"
#include "terms.cuh"

constexpr uint32_t kStripVectors = 4, kStripBytes = kStripVectors * kWarpBytes;

// The same columns of every row.
template <Scalar kScalar>
class Strip {
 public:
  DEVICE Strip(const Call& call, uint32_t index)
      : call_(call),
        start_(index * kStripBytes),
        bytes_(min(term(call, TERM_ROW_BYTES) - start_, kStripBytes)) {}

  DEVICE uint32_t bytes() const { return bytes_; }

  // As `sum_rows`. Addends that are `copied` bit for bit are groups of their own. Nothing is
  // written unless `proceeds()`, which is asked while the first loads are in flight.
  template <bool kAtHome, class Gate>
  DEVICE bool sum(Addend mine, uint32_t copied, Gate proceeds) const {
    const uint32_t offset = start_ + lane() * kVectorBytes;
    uint32_t unsummed = lanes_where(mine.from), unloaded = unsummed;
    const auto next = [&](auto load) {
      const uint64_t from = from_lane(lowest(unloaded), mine.from) + offset;
#pragma unroll
      for (uint32_t v = 0; v < kStripVectors; ++v)
        load(v, unloaded && inside(v), from + v * kWarpBytes);
      unloaded &= unloaded - 1;
    };
    Conveyor<kStripVectors> conveyor(next);
    if (!proceeds()) return false;

#pragma unroll 1
    for (uint32_t leaders = lanes_where(mine.to); leaders; leaders &= leaders - 1) {
      const uint32_t leader = lowest(leaders), terms = unsummed & lanes_through(leader);
      const uint64_t to = from_lane(leader, mine.to) + offset;
      unsummed ^= terms;
      uint4 vectors[kStripVectors];
      if (copied >> leader & 1) {
        conveyor.take(vectors, next);
      } else {
        Vector<kScalar> sums[kStripVectors] = {};
        if (kAtHome) add_biases(sums, to);
#pragma unroll 1
        for (uint32_t rest = terms; rest; rest &= rest - 1) {
          const float weight = from_lane(lowest(rest), mine.weight);
          conveyor.take(vectors, next);
#pragma unroll
          for (uint32_t v = 0; v < kStripVectors; ++v) sums[v].add(weight, vectors[v]);
        }
#pragma unroll
        for (uint32_t v = 0; v < kStripVectors; ++v) vectors[v] = sums[v].narrow();
      }
      const uint64_t policy = kAtHome ? ptx::evict_normal() : ptx::evict_last();
#pragma unroll
      for (uint32_t v = 0; v < kStripVectors; ++v) {
        ptx::store_vector_if(inside(v), to + v * kWarpBytes, vectors[v], policy);
      }
    }
    return true;
  }

  // Drops a lane's spent term from L2, which then need not write it to memory.
  DEVICE void discard(uint64_t term) const {
    __syncwarp();
#pragma unroll 1
    for (uint32_t byte = 0; term && byte < bytes_; byte += kLineBytes)
      ptx::discard_line(term + start_ + byte);
  }

 private:
  DEVICE bool inside(uint32_t vector) const {
    return vector * kWarpBytes + lane() * kVectorBytes < bytes_;
  }

  DEVICE void add_biases(Vector<kScalar> (&sums)[kStripVectors], uint64_t to) const {
#pragma unroll 1
    for (uint32_t i = 0; i < 2 && call_.biases[i]; ++i) {
      const uint4* bias = at<uint4>(call_.biases[i] + (to - call_.tokens));
#pragma unroll
      for (uint32_t v = 0; v < kStripVectors; ++v)
        sums[v].add(1, inside(v) ? bias[v * 32] : uint4{});
    }
  }

  const Call& call_;
  uint32_t start_, bytes_;
};

template <Scalar kScalar>
struct LatencyCombine {
  const Call& call;
  const Round round;
  // Loaded beside the epoch.
  const PlanHeader header = *at<PlanHeader>(call.plan.header);
  const uint32_t entry_count = at<Source>(call.plan.sources)[call.ranks].first_entry;
  const uint32_t generation = control(call).generation;
  uint64_t remote_bytes = 0;
  Share home;
  Addend first_addend;

  DEVICE Greeting greeting() const { return planned_greeting(call, header, generation); }
  DEVICE uint32_t strips() const { return div_ceil(term(call, TERM_ROW_BYTES), kStripBytes); }

  DEVICE uint64_t staged(uint64_t window, uint32_t token, uint32_t slot) const {
    return row_at(round.token_slot(window, token), slot, call.ring.row_pitch);
  }

  // A warp sends the groups that start in its run of the entries.
  DEVICE void send(uint32_t part) {
    const bool sends = !round.spent && !header.overflow && is_ready(greeting());
    const Terms terms{call};
    const Share share(grid_warp(part), strips(), sends ? entry_count : 0);
    share.each_strip([&](uint32_t index) {
      const Strip<kScalar> strip(call, index);
#pragma unroll 1
      for (uint32_t first = share.run.first; first < share.run.end;) {
        const uint32_t place = first + lane();
        Entry entry = place < entry_count ? at<Entry>(call.plan.entries)[place] : Entry{};
        if (entry.flags && !terms.presums()) entry.flags = SLOT_ROUTED | SLOT_ALONE;
        const uint32_t leaders = lanes_where(entry.flags & SLOT_LAST), group = group_of(leaders);
        const uint32_t starts = lanes_where((entry.flags & SLOT_FIRST) && place < share.run.end);
        const uint64_t window = round.window(entry.label);
        Addend addend{0, terms.expert_weight(entry)};
        if ((group & starts) && (group & leaders) && window) {
          addend.from = row_at(call.rows, entry.row, terms.row_bytes());
          if (entry.flags & SLOT_LAST) addend.to = staged(window, entry.token, entry.slot);
        }
        strip.template sum<false>(addend, lanes_where(is_alone(entry.flags)), [] { return true; });
        if (addend.to && entry.label != call.rank) remote_bytes += strip.bytes();
        first += highest(leaders) + 1;
      }
    });
  }

  // A lane's part in the sums of as many tokens as the warp holds, from `first` on.
  DEVICE Addend home_addend(uint32_t first) const {
    const Terms terms{call};
    const uint32_t topk = call.plan.topk, position = small_div(lane(), topk);
    const uint32_t token = first + position, slot = lane() - position * topk;
    Addend addend{};
    if (token >= home.run.end || (position + 1) * topk > 32) return addend;
    const Slot routed = at<Slot>(call.plan.slots)[token * topk + slot];
    addend.weight = terms.home_weight(routed, token * topk + slot);
    if (terms.is_term(routed.flags) && !is_masked(call, routed.rank)) {
      addend.from = staged(call.window, token, slot);
    }
    if (slot == topk - 1) addend.to = row_at(call.tokens, token, terms.row_bytes());
    return addend;
  }

  DEVICE void prepare() {
    home = Share(grid_warp(blockIdx.x), strips(), call.greeting.tokens);
    first_addend = home_addend(home.run.first);
  }

  DEVICE void receive() {
    bool judged = false;
    const auto proceeds = [&] {
      return judged || (judged = round.judge().verdict() == Verdict::Proceed);
    };
    if (round.speaks() && home.run.first == home.run.end) proceeds();
    home.each_strip([&](uint32_t index) {
      const Strip<kScalar> strip(call, index);
#pragma unroll 1
      for (uint32_t first = home.run.first; first < home.run.end;
           first += small_div(32, call.plan.topk)) {
        const Addend addend = first == home.run.first ? first_addend : home_addend(first);
        if (!strip.template sum<true>(addend, 0, proceeds)) return ptx::await_async_loads();
        strip.discard(addend.from);
      }
    });
  }

  DEVICE void fail() const {}
};

ROUND_KERNEL(combine_bf16, LatencyCombine<SCALAR_BF16>)
ROUND_KERNEL(combine_f16, LatencyCombine<SCALAR_F16>)
ROUND_KERNEL(combine_f32, LatencyCombine<SCALAR_F32>)
