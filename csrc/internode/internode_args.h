// What the kernels for several NVLink domains share with Rust, beyond their `Call`.
#pragma once
#include "kernel_args.h"

namespace ferro_ep {

enum InternodeLimit : uint32_t {
  MAX_FORWARDERS = 8,  // that a source has in one domain, each in reserve for the one before
  MAX_FRAMES = 64,     // of a mailbox: the chunks that a source may have in flight
  MAX_FRAME_TOKENS = 32,
  FRAME_SLOTS_OFFSET = 16,  // see `MailboxLayout`
  MIN_INTERNODE_WARPS = 4,  // of a block
  MAX_INTERNODE_WARPS = 8,  // with more, the kernel would spill registers
  NO_RANK = 0xffff,
};

// A peer's counters. The first two are [LL_BUFFERS][MAX_FRAMES].
enum Counter : uint32_t {
  COUNTER_REQUESTS = 0,
  COUNTER_REPLIES = uint32_t(LL_BUFFERS) * MAX_FRAMES,
  COUNTER_GAVE_UP = 2 * COUNTER_REPLIES,  // the peer's call has failed
  COUNTER_MASKED,                         // the peer has masked this rank
  COUNTER_ENTERED,                        // the peer has written its `Entered`
};

// The first bytes of a mailbox. The counts of a routing call follow.
struct alignas(128) Opening {
  CallHeader header;
  uint64_t last_wait_ns;   // how long the source waited for all openings in its last call
  uint32_t in_rank_order;  // the forwarders sum as the source would
};

// A call that a rank has begun. The region starts with one for each rank.
struct alignas(16) Entered {
  uint64_t epoch;
};

// A forwarder, and which of its sections a source has. A rank's own tokens are its section 0.
struct Section {
  uint16_t rank, index;
};

// Only the host writes it. A source uses the first of its forwarders that is not masked. Where a
// domain has fewer ranks than the tables have columns, a row repeats.
struct DomainMap {
  Section outbound[MAX_RANKS][MAX_FORWARDERS];  // by domain: this rank's forwarders there
  Section inbound[MAX_RANKS][MAX_FORWARDERS];   // by source: its forwarders in this rank's domain
  uint8_t domain_of[MAX_RANKS];
  uint8_t member_of[MAX_RANKS];  // a rank's position in its domain
};

// How one source's tokens enter this rank's domain in the call at hand.
struct alignas(16) Inlet {
  Section section;  // its rank is `NO_RANK` if the source is masked
  uint32_t choice;  // the column of `DomainMap::inbound`
  uint32_t tokens, in_rank_order;
};

// What a call has sent, for its receive phase.
struct Sent {
  uint32_t tokens[MAX_FRAMES][MAX_RANKS];  // by domain: the bitmap of each request
  Section forwarders[MAX_RANKS];           // by domain; `NO_RANK` if all its ranks are masked
  uint32_t skipped;                        // the call moves nothing
};

// The first chunk of each source, as the last dispatch has left it in the forwarders' windows.
struct KeptRequests {
  uint64_t epoch;
  uint32_t plan, mask;  // as in its header
  uint32_t frame;       // the offset in a window of that of section 0
  uint32_t chunk_tokens, longest_batch;
};

// It starts as zeros, and does so again when the ranks regroup.
struct alignas(128) InternodeState {
  // Written by the ranks of this domain. Those of others use counters and the region.
  uint64_t gave_up[MAX_RANKS];
  uint64_t entered[MAX_RANKS];

  // Flags between this rank's own jobs, with the values of chunk flags.
  uint64_t requested[MAX_RANKS];               // the latest chunk that has come from each source
  uint64_t reply_sent[MAX_RANKS][MAX_FRAMES];  // to a source in another domain
  uint64_t replied[LL_BUFFERS][MAX_FRAMES];    // to this rank itself
  uint64_t answered[LL_BUFFERS];               // the latest chunk that all domains have replied to
  uint64_t finished[MAX_FRAMES];

  // Each counter as it was when the call that last used it ended.
  uint64_t counted_before[MAX_RANKS][COUNTER_GAVE_UP];
  uint64_t last_wait_ns;
  uint32_t commands;  // posted so far
  Sent sent[LL_BUFFERS];
  KeptRequests kept;

  // ---- Of the latest kernel. Early jobs also read the inlets and sources that it has left. ----
  uint64_t counted, verdict;
  uint32_t first_tickets, early_tickets;
  uint32_t longest_batch;
  Inlet inlets[MAX_RANKS];
  uint32_t own_source_count;
  uint8_t own_sources[MAX_RANKS];  // that this rank forwards for, itself first
  // The finished jobs of each chunk in flight. The last three are by source.
  uint32_t request_jobs[MAX_FRAMES], finish_jobs[MAX_FRAMES];
  uint32_t forward_jobs[MAX_RANKS][MAX_FRAMES], serve_jobs[MAX_RANKS][MAX_FRAMES];
  uint32_t reply_jobs[MAX_RANKS][MAX_FRAMES];
  // [source][local experts + 1]: the source's first row of each, and then of a compact plan.
  uint32_t first_rows[MAX_EXPERTS + 2 * MAX_RANKS];
};

}  // namespace ferro_ep
