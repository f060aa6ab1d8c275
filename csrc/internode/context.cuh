// Where things lie in a call across NVLink domains, and how it posts writes to the network.
#pragma once
#include "comm/signal.cuh"
#include "copy/warp_smem.cuh"
#include "internode/internode_args.h"
#include "routing/slots.cuh"

namespace ferro_ep {

FERRO_DEVICE InternodeState& internode_state(const Call& call) {
  return *at<InternodeState>(call.window + call.internode.state);
}

// The offset in every window of a member of that state.
#define FERRO_STATE_OFFSET(call, member) ((call).internode.state + offsetof(InternodeState, member))

FERRO_DEVICE const DomainMap& domain_map(const Call& call) {
  return *at<DomainMap>(call.window + call.internode.map);
}

// ---- The proxy ----

// A range of this rank's region, and where it goes in a peer's.
struct Write {
  uint32_t source, target, bytes;
};

// As with `Peer::signal`, a system fence must come between the range's stores and this.
FERRO_DEVICE void post(const Call& call, uint32_t peer, uint32_t counter, Write write = {}) {
  const uint32_t number = atomicAdd(&internode_state(call).commands, 1);
  const uint64_t lap = uint64_t(number / RING_COMMANDS + 1) << LAP_SHIFT;
  const uint64_t command = row_at(call.proxy.commands, number % RING_COMMANDS, sizeof(Command));
  ptx::store_relaxed(command + offsetof(Command, what), lap | uint64_t(peer) << PEER_SHIFT |
                                                            uint64_t(counter) << COUNTER_SHIFT |
                                                            write.bytes / COMMAND_UNIT);
  ptx::store_relaxed(
      command + offsetof(Command, where),
      lap | uint64_t(write.source / COMMAND_UNIT) << SOURCE_SHIFT | write.target / COMMAND_UNIT);
}

FERRO_DEVICE uint64_t counter_of(const Call& call, uint32_t peer, uint32_t counter) {
  return flag_of(call.proxy.arrivals, peer * COUNTERS_PER_PEER + counter);
}

// ---- Ranks ----

// What each block keeps of every rank in its shared memory.
struct RankInfo {
  Inlet inlet;  // once the call is open
  Peer peer;
  uint16_t domain;  // `NO_RANK` if it is masked
  uint16_t member;
  // Indexed by domain, unlike the rest: this rank's first choice of a forwarder there.
  Section first_forwarder;
};

static_assert(sizeof(RankInfo) <= PEER_TENSORS_BYTES);

FERRO_DEVICE RankInfo& rank_info(uint32_t rank) {
  return reinterpret_cast<RankInfo*>(peer_table())[rank];
}

FERRO_DEVICE bool is_live(uint32_t rank) { return rank_info(rank).domain != NO_RANK; }

FERRO_DEVICE void load_rank_info(const Call& call, uint32_t rank) {
  const DomainMap& map = domain_map(call);
  const uint16_t domain = map.domain_of[rank];
  rank_info(rank) = {internode_state(call).inlets[rank], peer_of(call, rank),
                     is_masked(call, rank) ? uint16_t(NO_RANK) : domain, map.member_of[rank],
                     map.outbound[rank][0]};
}

// The column of the first of a source's forwarders that is not masked, or `kNone`.
FERRO_DEVICE uint32_t choose_forwarder(const Call& call, const Section* forwarders) {
#pragma unroll 1
  for (uint32_t choice = 0; choice < call.internode.forwarders; ++choice) {
    if (is_live(forwarders[choice].rank)) return choice;
  }
  return kNone;
}

FERRO_DEVICE Section forwarder_in(const Call& call, uint32_t domain) {
  if (const Section first = rank_info(domain).first_forwarder; is_live(first.rank)) return first;
  const Section* forwarders = domain_map(call).outbound[domain];
  const uint32_t choice = choose_forwarder(call, forwarders);
  return choice == kNone ? Section{NO_RANK, 0} : forwarders[choice];
}

// The ranks that this one forwards for, itself first. Each block has them once the call is open.
FERRO_DEVICE uint8_t* own_sources() {
  __shared__ uint8_t sources[MAX_RANKS];
  return sources;
}

FERRO_DEVICE uint32_t& own_source_count() {
  __shared__ uint32_t count;
  return count;
}

// The most tokens that any rank has, likewise.
FERRO_DEVICE uint32_t& longest_batch() {
  __shared__ uint32_t tokens;
  return tokens;
}

FERRO_DEVICE KeptRequests& kept_requests() {
  __shared__ KeptRequests kept;
  return kept;
}

// ---- Mailboxes ----

// The contents of a frame, as offsets from its start: see `MailboxLayout`.
struct Frame {
  const Call& call;
  uint32_t tokens;  // the bitmap

  FERRO_DEVICE bool has(uint32_t token) const { return tokens >> token & 1; }

  FERRO_DEVICE uint32_t slot(uint32_t token, uint32_t slot) const {
    return FRAME_SLOTS_OFFSET + (position(token) * call.plan.topk + slot) * sizeof(SendSlot);
  }
  FERRO_DEVICE uint32_t row(uint32_t token) const {
    return rows().first + position(token) * call.mailbox.row_stride;
  }

  FERRO_DEVICE Range slots() const {
    const uint32_t bytes = __popc(tokens) * call.plan.topk * sizeof(SendSlot);
    return {FRAME_SLOTS_OFFSET, FRAME_SLOTS_OFFSET + bytes};
  }
  FERRO_DEVICE Range rows() const {
    const uint32_t first = round_up(slots().end, kLineBytes);
    return {first, first + __popc(tokens) * call.mailbox.row_stride};
  }

  // Only a combine's rows travel with the reply.
  FERRO_DEVICE uint32_t request_bytes() const {
    return call.operation == Operation::Combine ? slots().end : rows().end;
  }

  FERRO_DEVICE uint32_t position(uint32_t token) const {
    return __popc(tokens & lanes_below(token));
  }
};

// A flag, and the value that it is awaited to reach. There is none if the address is 0.
struct Awaited {
  uint64_t flag, value;
};

// What comes back for a request.
enum class Reply {
  Credit,  // nothing, and only if the frame is needed again
  Sums,    // a row for each token
  Values,  // the slots, each with a value in place of its weight
};

// One thread's view of a call.
struct InternodeCtx {
  const Call& call;
  uint64_t epoch;
  uint32_t own_domain;
  bool is_early;  // its jobs follow the kept requests: see early.cuh

  FERRO_DEVICE InternodeState& state() const { return internode_state(call); }
  FERRO_DEVICE Sent& sent() const { return state().sent[buffer()]; }

  // A call of the throughput protocol has no phases.
  FERRO_DEVICE bool sends() const { return !call.phases || call.phases & PHASE_SEND; }
  FERRO_DEVICE bool receives() const { return !call.phases || call.phases & PHASE_RECV; }
  FERRO_DEVICE bool only_forwards() const { return call.phases == PHASE_FORWARD; }

  FERRO_DEVICE bool routes() const {
    return call.operation == Operation::Route ||
           (call.operation == Operation::Dispatch && call.phases);
  }

  FERRO_DEVICE Reply reply() const {
    if (call.operation == Operation::Combine) return Reply::Sums;
    return call.operation == Operation::Route || call.operation == Operation::Dispatch
               ? Reply::Credit
               : Reply::Values;
  }

  // Whether a request brings the tokens' rows.
  FERRO_DEVICE bool sends_rows() const {
    return call.operation == Operation::Dispatch || call.operation == Operation::CombineBackward;
  }

  FERRO_DEVICE bool is_in_own_domain(uint32_t rank) const {
    return rank_info(rank).domain == own_domain;
  }

  // ---- Chunks and jobs ----

  // A source without tokens still sends its opening, with an empty chunk.
  FERRO_DEVICE uint32_t chunks(uint32_t tokens) const {
    return max(div_ceil(tokens, call.chunk_tokens), 1u);
  }

  // An early job assumes the longest batch for every source. A frame's bits say which tokens exist.
  FERRO_DEVICE uint32_t tokens_of(uint32_t source) const {
    return is_early ? kept_requests().longest_batch : rank_info(source).inlet.tokens;
  }

  // This rank's chunks that find their frames free.
  FERRO_DEVICE uint32_t first_chunks() const {
    return min(chunks(call.header.tokens), call.ring.chunks);
  }

  FERRO_DEVICE uint32_t chunk_size(uint32_t tokens, uint32_t chunk) const {
    const Range range = Range{0, tokens}.step(chunk, call.chunk_tokens);
    return range.end - range.first;
  }

  FERRO_DEVICE uint32_t jobs(uint32_t tokens) const {
    return max(div_ceil(tokens, call.job_tokens), 1u);
  }

  // Whether a later chunk of that source needs this one's frame.
  FERRO_DEVICE bool is_reused(uint32_t tokens, uint32_t chunk) const {
    return chunk + call.ring.chunks < chunks(tokens);
  }

  FERRO_DEVICE bool is_reply_due(uint32_t tokens, uint32_t chunk) const {
    return reply() == Reply::Credit ? is_reused(tokens, chunk) : chunk < chunks(tokens);
  }

  // The jobs of step 2 for a chunk of so many tokens. A request without rows takes only one.
  FERRO_DEVICE uint32_t forward_jobs(uint32_t tokens) const {
    return sends_rows() ? jobs(tokens) : 1;
  }

  // Likewise for step 4, and for step 5.
  FERRO_DEVICE uint32_t reply_jobs(uint32_t tokens) const {
    return reply() == Reply::Credit ? 1 : jobs(tokens);
  }

  // If the first chunks all wrote their rows at once, they would all end late, and the network
  // would idle until then. So chunk c waits for chunk c / 2 to leave.
  FERRO_DEVICE bool is_paced(uint32_t chunk) const { return chunk && chunk < call.ring.chunks; }

  FERRO_DEVICE uint32_t frame_index(uint32_t chunk) const { return chunk % call.ring.chunks; }

  // ---- Offsets ----

  // From the start of a mailbox.
  FERRO_DEVICE uint32_t frame(uint32_t chunk) const {
    return call.mailbox.opening_bytes + frame_index(chunk) * call.mailbox.frame_bytes;
  }

  // The start of a chunk's request in its mailbox. The first brings the opening.
  FERRO_DEVICE uint32_t request_start(uint32_t chunk) const { return chunk ? frame(chunk) : 0; }

  FERRO_DEVICE uint32_t window_mailbox(uint32_t section) const {
    const InternodeLayout& layout = call.internode;
    return layout.mailboxes + (buffer() * layout.sections + section) * layout.mailbox_bytes;
  }

  // In a forwarder's window: the frame that holds the request for a chunk.
  FERRO_DEVICE uint32_t request_frame(uint32_t section, uint32_t chunk) const {
    return is_early ? kept_requests().frame + section * call.internode.mailbox_bytes
                    : window_mailbox(section) + frame(chunk);
  }

  FERRO_DEVICE uint32_t region_mailbox(uint32_t section) const {
    const InternodeLayout& layout = call.internode;
    const uint32_t index = buffer() * (layout.sections + layout.domains) + section;
    return layout.region_mailboxes + index * layout.mailbox_bytes;
  }

  // In a source's region: its own end of the mailbox for `domain`.
  FERRO_DEVICE uint32_t source_mailbox(uint32_t domain) const {
    return region_mailbox(call.internode.sections + domain);
  }

  // The address at which this rank writes its requests to `domain`, and finds the replies.
  FERRO_DEVICE uint64_t own_mailbox(uint32_t domain) const {
    return domain == own_domain ? call.window + window_mailbox(0)
                                : call.proxy.region + source_mailbox(domain);
  }

  FERRO_DEVICE uint64_t own_frame(uint32_t domain, uint32_t chunk) const {
    return own_mailbox(domain) + frame(chunk);
  }

  // In a forwarder's window: the cell for a token's addends.
  FERRO_DEVICE uint64_t addends(uint32_t section, uint32_t chunk, uint32_t in_chunk) const {
    const uint32_t frame = section * call.ring.chunks + frame_index(chunk);
    return row_at(call.layout.ring, frame * call.chunk_tokens + in_chunk, call.ring.cell_bytes);
  }

  // ---- Flags and counters ----

  FERRO_DEVICE uint64_t tag(uint32_t chunk) const { return chunk_flag(epoch, chunk); }

  FERRO_DEVICE Awaited chunk_awaited(uint64_t flag_offset, uint32_t chunk) const {
    return {call.window + flag_offset, tag(chunk)};
  }

  // Each of a source's forwarders has flags of its own, so that a masked one disturbs nothing.
  FERRO_DEVICE uint64_t forwarded_flag(uint32_t source, uint32_t choice, uint32_t chunk) const {
    const uint32_t table = (buffer() * call.internode.forwarders + choice) * call.ranks + source;
    return flag_of(call.internode.forwarded, table * MAX_FRAMES + frame_index(chunk));
  }

  FERRO_DEVICE uint64_t served_flag(uint32_t section, uint32_t chunk, uint32_t rank) const {
    const uint32_t table = section * MAX_FRAMES + frame_index(chunk);
    return flag_of(call.internode.served, table * call.internode.members + rank_info(rank).member);
  }

  FERRO_DEVICE uint64_t counted_flag() const { return FERRO_STATE_OFFSET(call, counted); }

  FERRO_DEVICE uint64_t requested_flag(uint32_t source) const {
    return flag_of(FERRO_STATE_OFFSET(call, requested), source);
  }

  FERRO_DEVICE uint64_t answered_flag() const {
    return flag_of(FERRO_STATE_OFFSET(call, answered), buffer());
  }

  FERRO_DEVICE uint64_t reply_sent_flag(uint32_t source, uint32_t chunk) const {
    return flag_of(FERRO_STATE_OFFSET(call, reply_sent), source * MAX_FRAMES + frame_index(chunk));
  }

  FERRO_DEVICE uint64_t replied_flag(uint32_t chunk) const {
    return flag_of(FERRO_STATE_OFFSET(call, replied), buffer() * MAX_FRAMES + frame_index(chunk));
  }

  FERRO_DEVICE uint64_t finished_flag(uint32_t chunk) const {
    return flag_of(FERRO_STATE_OFFSET(call, finished), frame_index(chunk));
  }

  // `kind` is `COUNTER_REQUESTS` or `COUNTER_REPLIES`.
  FERRO_DEVICE uint32_t counter(Counter kind, uint32_t chunk) const {
    return kind + buffer() * MAX_FRAMES + frame_index(chunk);
  }

  FERRO_DEVICE Awaited arrival(uint32_t peer, Counter kind, uint32_t chunk) const {
    const uint32_t index = counter(kind, chunk);
    return {counter_of(call, peer, index),
            state().counted_before[peer][index] + chunk / call.ring.chunks + 1};
  }

  // At the end of a call: so many chunks have arrived from `peer`.
  FERRO_DEVICE void note_arrivals(uint32_t peer, Counter kind, uint32_t chunks) const {
#pragma unroll 1
    for (uint32_t chunk = 0; chunk < min(chunks, call.ring.chunks); ++chunk) {
      add_to(state().counted_before[peer][counter(kind, chunk)],
             div_ceil(chunks - chunk, call.ring.chunks));
    }
  }

  FERRO_DEVICE uint32_t buffer() const { return uint32_t(epoch) & call.internode.buffers - 1; }
};

// A warp's view of a call.
template <bool kUseTma>
struct InternodeWarp : InternodeCtx {
  WarpSmem<kUseTma>& smem;
  uint64_t remote_bytes = 0, network_bytes = 0;  // of this lane

  // Ends one of a step's `jobs`. In the last, the warp has then seen the work of all.
  FERRO_DEVICE bool is_last_job(uint32_t& done, uint32_t jobs) {
    smem.flush();
    if (jobs > 1) {
      if (!ballot(lane() == 0 && ptx::arrive(&done) == jobs - 1)) return false;
      if (lane() == 0) done = 0;
      __syncwarp();
    }
    return true;
  }

  // Tells this rank's other jobs that a step of `chunk` is done.
  FERRO_DEVICE void publish(uint64_t flag_offset, uint32_t chunk) const {
    if (lane() == 0) ptx::publish(call.window + flag_offset, tag(chunk));
  }

  // Tells the ranks of this domain that a request lies in this rank's window. A system fence must
  // come first.
  FERRO_DEVICE void signal_forwarded(uint32_t source, uint32_t choice, uint32_t chunk) const {
    each_lane(call.ranks, [&](uint32_t rank) {
      rank_info(rank).peer.signal(forwarded_flag(source, choice, chunk), 0, tag(chunk));
    });
  }
};

}  // namespace ferro_ep
