// What the calls on replicas add to a `Call`. Rust's definitions are generated from this file.
#pragma once
#include <stdint.h>

namespace ferro_ep {

enum class ReplicaCall : uint32_t { None, Place, PlanExact, PlanNear, CopyWeights, SumGradients };

// A call is a sequence of steps, each of which is one kernel.
enum class ReplicaStep : uint32_t {
  None,
  Count,  // the three steps of replicas/balance.cu, which wait for no other rank
  Share,
  Rewrite,
  Push,  // the steps of replicas/transfer.cu, each of which starts with a barrier
  Unstage,
  Stage,
  Sum,
  End,
};

// What the ranks must agree on.
enum ReplicaField : uint32_t {
  REPLICA_CALL,
  REPLICA_EXPERTS,  // logical ones: of all ranks, or in a transfer those of the domain
  REPLICA_PHYSICAL_EXPERTS,
  REPLICA_MIN_ROWS,  // 0 stands for the mean over `MIN_ROWS_DIVISOR`
  REPLICA_DTYPE,
  REPLICA_EXPERT_BYTES,
  REPLICA_DIGEST,  // of the placement or the mapping, added by the backend
  REPLICA_FIELDS
};

enum ReplicaConstant : uint32_t {
  MIN_ROWS_DIVISOR = 64,
  GENERATION_SHIFT = 40,  // a barrier's flag is `(generation << GENERATION_SHIFT) + its number`
};

struct ReplicaHeader {
  uint32_t fields[REPLICA_FIELDS];
  uint32_t rank;
  uint64_t spares_sym_offset;  // as in `CallHeader`
};

// A message is a `ReplicaHeader`, and then the slots that name each logical expert on its rank.
struct BalanceArgs {
  uint64_t ids, physical_ids;  // one for each slot; the physical ones are i32
  uint64_t placement;          // i32[physical experts], or 0 for the planner
  uint64_t tables;             // BalanceTables
  uint64_t sent;               // `sent_messages` copies of this rank's message
  uint64_t received;           // the message of each rank that is not masked, in rank order
  uint64_t received_rows;      // an i32: the rows that those fill
  uint32_t slots, topk;
  uint32_t sent_messages, message_words, message_rows;
};

// One step moves the bytes `start..start + bytes` of each expert.
struct TransferArgs {
  uint64_t own, spares;  // [own experts][expert bytes] and [spares][expert bytes]
  uint32_t start, bytes;
  uint32_t cell_bytes;  // what each spare has of the ring
};

struct ReplicaArgs {
  ReplicaHeader header;
  uint64_t mapping;  // i32[members][spares], which the planner writes and a transfer reads
  ReplicaStep step;
  uint32_t own_experts, spares;  // of each rank
  uint32_t members;              // the ranks of this rank's domain
  BalanceArgs balance;
  TransferArgs transfer;
};

}  // namespace ferro_ep
