// Everything that Rust and the kernels share. Rust's definitions are generated from this file, and
// the host backend works on the same structures. An address is an integer in the calling process.
#pragma once
#include <stdint.h>

#include "proxy_args.h"
#include "replica_args.h"

namespace ferro_ep {

enum Limit : uint32_t {
  MAX_RANKS = 256,
  MAX_EXPERTS = 2048,
  MAX_TOPK = 32,
  MAX_REGIONS = 64,       // the heap, then registrations
  MAX_RING_CHUNKS = 128,  // chunks in flight between two ranks
  MAX_WARPS = 16,
  MAX_ROUTE_BLOCKS = 32,
  ROUTE_STATIC_BYTES = 6400,   // shared memory that routing takes beside its bins
  WARP_SMEM_BYTES = 14336,     // shared memory of one warp in the throughput protocol
  WARP_SMEM_STAGES = 4,        // loads into that memory that a sum keeps in flight
  PEER_TENSORS_BYTES = 40,     // shared memory that a block takes for each rank
  PREFETCH_BYTES = 8192,       // shared memory of one warp in the low-latency protocol
  LL_BUFFERS = 4,              // see low_latency/context.cuh
  LL_PARTS = 32,               // flags that announce one rank's rows
  LL_MAX_PENDING = 2,          // split calls in flight
  LL_MAX_EXPERTS = 512,        // of one rank
  LL_TOKEN_BITS = 12,          // of a token's number
  LL_TILE_BYTES = 1024,        // the columns of a row that a warp moves at a time
  LL_NARROW_TILE_BYTES = 512,  // those that it sums in a tiny combine
  LL_MAX_SLICED_TILES = 127,   // of a row that is sent in slices
  DIVISOR_SHIFT = 31,          // see `Divisor`
  QUANTIZED_TILE = 512,        // the channels that a warp quantizes at a time
  FP8_BLOCK = 128,             // channels that share a scale
  MXFP8_BLOCK = 32,
  NVFP4_BLOCK = 16,
  SCALE_TILE_ROWS = 128,  // see `Scales`
  PADDING_ROWS = 8,       // rows that one job zeroes
  REGION_SHIFT = 56,      // see `CallHeader`
  CHUNK_BITS = 24,        // a chunk's flag is `epoch << CHUNK_BITS | chunk + 1`
  FLAG_LEAD = 1 << 16,    // no flag is this far ahead of the value that is awaited
  PLAN_ID_BITS = 31,      // see `PlanSummary::id`
  MASKED_SHIFT = 63,      // see `Signals::entered_epoch`
  DIGEST_FACTOR = 0x2c1b3c6d,
  // The counts that a rank gets in a low-latency dispatch: from each rank, three and one for each
  // of its own experts.
  LL_COUNTS = MAX_EXPERTS + 4 * MAX_RANKS,
  GRACE_NS = 250000000,  // after a timeout, how long live ranks have to show that they are
};

enum class Operation : uint32_t { Route, Dispatch, Combine, CombineBackward, CombineWeights };

// The types that are summed or quantized. Rows of any other type are only copied.
enum class Scalar : uint32_t { Bf16, F16, F32 };

// `OfPlan` routes a plan again from the ids that it holds.
enum class IdsKind : uint32_t { I32, I64, OfPlan };

// The `ScaleFormat`, if dispatch quantizes.
enum class Quantize : uint32_t { Off, F32, PowerOfTwo, Ue8m0, Mxfp8, Nvfp4 };

// `PHASE_FORWARD` is the part of a dispatch's receive phase that other ranks wait for, across
// NVLink domains. It touches none of the caller's memory, and may be repeated.
enum Phase : uint32_t { PHASE_SEND = 1, PHASE_RECV = 2, PHASE_FORWARD = 4 };

// ---- Plans ----

// A slot is one of a token's top-k choices. A group is the slots of one token that name one rank.
enum SlotFlag : uint32_t {
  SLOT_ROUTED = 1,  // it names an expert
  SLOT_FIRST = 2,   // of its group
  SLOT_LAST = 4,
  SLOT_ALONE = SLOT_FIRST | SLOT_LAST,
};

// One slot, as the token's source rank sees it.
struct alignas(16) SendSlot {
  uint32_t row;    // on the expert's rank
  uint32_t entry;  // in the source rank's send entries
  float weight;
  uint16_t expert;
  uint8_t rank;
  uint8_t flags;
};

// The same slot, as the expert's rank sees it. Entries are ordered by source rank, token and slot.
struct alignas(16) RecvEntry {
  uint32_t token;
  uint32_t row;
  float weight;
  uint16_t expert_or_rank;  // in a window, the local expert; in a plan, the source rank
  uint8_t slot;
  uint8_t flags;
};

// Where one source rank's entries start.
struct Source {
  uint32_t first_entry;       // in this plan
  uint32_t first_send_entry;  // the same entry, in the source rank's send entries
  uint32_t tokens;
};

struct PlanSummary {
  uint32_t rows;      // routed to this rank, padding included, even past the budget
  uint32_t overflow;  // the most rows that any rank is known to lack
  uint32_t dropped;   // the rows that this rank lacked when it routed
  uint32_t tokens;
  // The low `PLAN_ID_BITS` of the epoch that routed it, with the top bit set. 0 until it is routed.
  uint32_t id;
  uint32_t generation, mask;  // `Control::generation` and the mask's digest, when it was routed
  uint32_t all_tokens;        // of all ranks together, or all ones if routing did not count them
};

// What routing tells a host that waits to size an output. It lies in host memory.
struct HostCounts {
  uint64_t ready;           // set last
  uint32_t rows, overflow;  // as in `PlanSummary`
  uint32_t expert_counts[MAX_EXPERTS];
};

struct PlanRef {
  uint64_t summary;         // PlanSummary
  uint64_t sources;         // Source[ranks + 1]
  uint64_t slots;           // SendSlot[tokens][topk]
  uint64_t entries;         // RecvEntry[entry_capacity]
  uint64_t chunk_entries;   // u32[ranks][chunk_stride]: the first entry of each chunk
  uint64_t expert_counts;   // i32[local_experts]
  uint64_t expert_offsets;  // i32[local_experts]
  uint64_t row_ids;         // i32[budget][topk], compact only
  uint64_t row_weights;     // f32[budget][topk] if compact, else f32[budget]
  uint32_t experts, topk, expert_major, alignment, expert_capacity;
  uint32_t local_experts, budget, chunk_stride, entry_capacity;
  uint32_t common_tokens;   // no rank has more, as all ranks know
  uint32_t leaves_padding;  // dispatch need not zero the padding rows, only their weights
};

// ---- The window: the part of each rank's symmetric heap that the protocols own ----

// What all ranks must agree on in a call.
enum HeaderField : uint32_t {
  FIELD_OPERATION,
  FIELD_EXPERTS,
  FIELD_TOPK,
  FIELD_EXPERT_MAJOR,
  FIELD_ALIGNMENT,
  FIELD_EXPERT_CAPACITY,
  FIELD_PLAN,
  FIELD_DTYPE,
  FIELD_ROW_BYTES,
  FIELD_SCALE_BYTES,  // in a combine, 0 unless its addends travel as FP8
  FIELD_WEIGHTED,
  FIELD_UNSUMMED,
  FIELD_MASK,  // a digest; the low-latency kernels need no agreement on it
  HEADER_FIELDS
};

// Why a plan cannot be followed. The rank that overflowed may have been masked since.
enum Unrouted : uint32_t { UNROUTED_STALE = 1, UNROUTED_OVERFLOW = 2 };

// What a rank tells all others at the start of a call.
struct alignas(16) CallHeader {
  uint32_t fields[HEADER_FIELDS];
  uint32_t needed_rows, capacity_rows, unrouted;  // the low-latency protocol sends it up to here
  // A symmetric offset is `(region + 1) << REGION_SHIFT | offset`, or 0 for ordinary memory.
  uint64_t rows_sym_offset, scales_sym_offset, tokens_sym_offset;
  uint32_t tokens;
  uint32_t is_chained;  // as in `Call`: a routing's header has then come with its dispatch's
};

// Written by peers, polled by the owner. An epoch is the number of a call, the same on all ranks.
struct alignas(128) Signals {
  // By the epoch's parity, since a chained dispatch opens together with its routing.
  CallHeader headers[2][MAX_RANKS];
  uint64_t opened[MAX_RANKS];  // the epoch of the last call that each rank has opened
  uint64_t closed[MAX_RANKS];  // likewise, closed
  uint64_t timed_out_rank;     // 1 + a rank that somebody gave up on, or 0
  // The epoch of the last call that the owner began with `masks_missing`. A peer that masks the
  // owner sets bit `MASKED_SHIFT`, after which the owner begins no call.
  uint64_t entered_epoch;
};

// Private to the owner.
struct alignas(128) Control {
  uint32_t arrivals, departures, tickets;  // count a grid's blocks in and out, and its jobs
  uint32_t parts_counted, parts_assigned, parts_collected;  // the progress of routing
  uint32_t first_bad_slot;                                  // complemented, so that 0 means none
  uint32_t chunk_jobs[MAX_RING_CHUNKS][2];  // the finished consumers and producers of each chunk
  uint64_t collected_epoch;                 // the last dispatch that has collected its entries
  uint64_t completed_calls;
  uint64_t pending_calls[LL_MAX_PENDING];  // `completed_calls` before each unfinished split call
  uint64_t latest_launch;                  // the highest `Call::launch` since `reported` was set
  uint32_t reported;                       // the host may not have collected a failure yet
  uint32_t poisoned;                       // a fatal report was made: later kernels move nothing
  uint32_t skipped;                        // the call moves nothing
  uint32_t generation;                     // changes when the ranks regroup
  uint32_t masked[MAX_RANKS];              // 1 for a rank that is neither sent to nor awaited
  uint64_t replica_barriers;               // passed since the ranks last regrouped
};

// Sums over the buffer's life.
struct Counters {
  uint64_t remote_bytes, network_bytes;
  uint64_t waited_ns[MAX_RANKS];
  uint64_t expert_rows[MAX_EXPERTS];  // by local expert
};

// Where this process sees each rank's memory, or 0 if it is not mapped. Only the host writes it.
// An absent rank of this domain has this rank's own window, and is masked.
struct Directory {
  uint64_t windows[MAX_RANKS];
  uint64_t regions[MAX_REGIONS][MAX_RANKS];
};

// The barriers of replicas/transfer.cu. They join only one domain, and so take no epoch. A rank is
// at most one barrier ahead of another, so two sets of headers suffice.
struct alignas(128) ReplicaSignals {
  uint64_t arrived[MAX_RANKS];
  ReplicaHeader headers[2][MAX_RANKS];
};

// The start of every window.
struct WindowState {
  Signals signals;
  Control control;
  Directory directory;
  Counters counters;
  ReplicaSignals replicas;
};

// Offsets of the parts of the first low-latency buffer. Its rows lie in the ring's memory.
struct LowLatencyLayout {
  uint32_t flags;   // u64[ranks][LL_PARTS]
  uint32_t counts;  // u64[ranks][count_stride]
  uint32_t lists;   // ListedSlot[ranks][slots], or in a combine an `Offer` for each slot
  uint32_t rows;    // a cell for each of `tokens`, and after those the cells of pushed tokens
  uint32_t stride, rows_stride;  // from one buffer to the next
  uint32_t tokens, slots, count_stride;
};

// Offsets from the start of a window; the same on every rank.
struct WindowLayout {
  uint64_t src_flags, expert_flags;  // u64[MAX_RING_CHUNKS][ranks], by the side that sets them
  uint64_t counts;                   // u32[ranks][bins]
  uint64_t send_entries;             // RecvEntry[], or the f32 that come back for them
  uint64_t ring;
  LowLatencyLayout ll_buffers;
  uint64_t part_counts;  // u32[MAX_ROUTE_BLOCKS][bins], private
  uint64_t end;
};

// What a window has in place of the above if there are several NVLink domains, beside its `ring`.
// The types are in internode/internode_args.h. Call n uses buffer n % buffers.
struct InternodeLayout {
  uint32_t map;        // DomainMap
  uint32_t state;      // InternodeState
  uint32_t forwarded;  // u64[buffers][forwarders][ranks][MAX_FRAMES], set by a source's forwarder
  uint32_t served;     // u64[sections][MAX_FRAMES][members], set by the experts' ranks
  // [buffers][sections] in the window. The region has [buffers][sections + domains] from
  // `region_mailboxes` on: those of its sources, and then its own in each domain.
  uint32_t mailboxes, region_mailboxes, mailbox_bytes;
  uint32_t buffers, domains;
  uint32_t forwarders, sections, members;  // the most that any source, rank and domain have
};

// ---- Reports: how a kernel fails without trapping ----

// With what `Report::details` then holds.
enum class Fault : uint32_t {
  Timeout,       // a bit for each missing rank
  Mismatch,      // the header field, the first rank's value, this rank's value, the first rank
  Masked,        // nothing
  BadExpert,     // the token, the slot, the id, the number of experts
  Overflow,      // the rows needed, the capacity
  Unrouted,      // nothing
  NoForwarder,   // the first forwarder, and how many there are. All of the rank's are masked.
  Malformed,     // nothing. The rank sent something that no correct rank sends.
  BadPlacement,  // the position, or -1 for an expert with no copy; the id; the number of experts
  Unproduced,    // the counter of `RowCounters` that stayed below the threshold; the threshold
};

// How much a fault costs. Host memory holds the first uncollected report of each severity.
enum Severity : uint32_t {
  SEVERITY_FATAL,  // the buffer is poisoned
  SEVERITY_CALL,   // the call moved nothing
  SEVERITY_SLOT,   // a slot was skipped
  SEVERITIES
};

struct Report {
  uint64_t is_written;   // set last, and cleared by the host when it collects the report
  uint64_t is_replayed;  // a CUDA graph has been replayed since
  uint64_t epoch;
  Fault fault;
  Operation operation;
  uint32_t rank;
  ReplicaCall replica_call;  // unless it is `None`, it stands in for `operation`
  int64_t details[4];
};

// ---- Calls ----

// Strides are in bytes. Unless it is 0, `group_gap` is added after every `group_rows` rows.
// If it `is_tiled`, each group's rows lie in tiles of `SCALE_TILE_ROWS` rows and one word.
struct Scales {
  uint64_t address, row_stride, column_stride, group_gap;
  uint32_t group_rows, is_tiled;
};

// The counters by which another kernel says that it has written combine's rows. Each group of
// `group_rows` rows has `group_counters` of them, one for every `block_rows` rows.
struct RowCounters {
  uint64_t address;  // u32[], or 0 if all rows are written
  uint32_t group_rows, group_counters, block_rows, threshold;
};

// The staging ring as one call uses it. Token t owns cell t % (chunks * chunk_tokens).
struct Ring {
  uint32_t chunks, cell_bytes, row_pitch;
};

// A mailbox as one call uses it: an opening, and then `Ring::chunks` frames. Chunk c uses frame
// c % chunks, which holds only the tokens that name the domain:
//   0                   a u32 with a bit for each of the chunk's tokens
//   FRAME_SLOTS_OFFSET  SendSlot[tokens][topk], with ordinals in place of rows and entries
//   the next line       the tokens' rows, each with its scales
struct MailboxLayout {
  uint32_t opening_bytes, frame_bytes, row_stride;
};

struct ByteRange {
  uint64_t address, bytes;
};

// `reciprocal` is 2^DIVISOR_SHIFT over `by`, rounded up.
struct Divisor {
  uint32_t by, reciprocal;
};

// A table of workers, with a column for each of `tiles` and a row for each of `runs` of the rows.
struct WorkerTable {
  Divisor tiles, runs;
};

// How the workers of a low-latency kernel share a call.
struct LowLatencySchedule {
  uint32_t workers;
  uint32_t parts;            // the first so many blocks send one each
  uint32_t part_flags_log2;  // no part has more flags
  uint32_t warp_tokens;      // those whose slots fit a warp's lanes
  Divisor topk;
  uint32_t tiles, slice_tiles;  // of a row, and of those that are sent at a time
  WorkerTable senders;

  // Dispatch. The first parts are the tokens, and the last one is the lists.
  uint32_t staging_blocks;
  uint32_t rank_lanes_log2;  // the lanes that sum one column of the counts
  uint32_t push_cells;       // for each source rank
  uint32_t pushes;

  // Combine
  uint32_t offers_above;  // so many tokens of all ranks together
  uint32_t discards;
  // Unless this is 0, the combine is tiny: in its first so many blocks, each worker of `receivers`
  // sums one narrow tile of one token.
  uint32_t receiving_blocks;
  WorkerTable receivers;
};

// The one argument of every kernel. `Executor::run` lists what each operation reads and writes.
struct Call {
  uint64_t window;
  uint64_t timeout_ns;
  WindowLayout layout;
  Operation operation;
  uint32_t rank, ranks, chunk_tokens;
  PlanRef plan;
  CallHeader header;  // the backend adds what only the plan's memory knows
  Ring ring;

  uint64_t tokens;  // the source rank's side: dispatch reads it, combine writes it
  uint64_t rows;    // the experts' side
  Scales token_scales, row_scales;
  uint64_t ids, weights, biases[2];
  uint64_t forward_rows;  // combine's input, in its backward pass
  uint64_t global_scale;  // an f32 for NVFP4, or 0
  RowCounters row_counters;
  uint32_t token_bytes;
  Scalar scalar;  // of the tokens, in a call that sums or quantizes
  IdsKind ids_kind;
  Quantize quantize;
  uint32_t in_rank_order;  // of a sum's addends
  uint32_t scale_unit;     // bytes that one access to the scales moves

  uint32_t phases;   // of the low-latency protocol, or 0 for the throughput protocol
  uint32_t pending;  // which of `Control::pending_calls` joins the phases of a split call
  uint32_t masks_missing;

  // Set if the capacities are a guess, which the host corrects. Routing then reports no overflow,
  // and a dispatch whose guess was too small returns before any peer has heard from it.
  uint32_t speculative;
  uint64_t host_counts;  // HostCounts for routing to fill, or 0
  // Set in both a routing and the dispatch right after it. The routing then opens both calls, and
  // the dispatch closes both and collects the entries. Ranks need not agree on it.
  uint32_t is_chained;

  // Across NVLink domains. `chunk_tokens` and `ring.chunks` then describe the mailboxes.
  InternodeLayout internode;
  MailboxLayout mailbox;
  ProxyRef proxy;
  uint32_t masked_rank;  // for the kernel that only tells it so

  // The schedule, which never changes a result.
  uint32_t job_tokens, lag;
  // The experts' rank signals a chunk to all source ranks with one fence. Otherwise each hears of
  // its own part at once, and in a combine finds more of its addends in L2.
  uint32_t merges_signals;
  uint32_t doubles_chunks;  // 1 if a dispatch moves two of the plan's chunks as one
  LowLatencySchedule ll_schedule;

  // Used only when something goes wrong.
  uint64_t reports;          // Report[SEVERITIES] in host memory
  uint64_t interrupted;      // a u64 in host memory, which ends all waits once it is set
  uint64_t launch;           // counts this rank's launches; a graph's replays repeat it
  ByteRange nan_outputs[2];  // filled with NaN if the call fails

  ReplicaArgs replicas;  // if it has a step, the call has no operation, plan or header

  CallHeader chained_header;  // in a chained routing, the `header` of its dispatch
};

}  // namespace ferro_ep
