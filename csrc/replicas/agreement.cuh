// Checks that the ranks make the same call on replicas, with the same valid table of experts.
// A whole warp calls each function here that does not say otherwise.
#pragma once
#include "comm/status.cuh"

namespace ferro_ep {

FERRO_DEVICE uint32_t replica_field(const Call& call, ReplicaField which) {
  return call.replicas.header.fields[which];
}

// One element's part of a table's digest, which is the sum of these. Rust has the same function.
FERRO_DEVICE uint32_t element_digest(uint32_t index, int32_t id) {
  return rank_digest(rank_digest(rank_digest(index) + id));
}

// This rank's header, for a call whose placement or mapping is the `count` ids at `table`.
FERRO_DEVICE ReplicaHeader header_with_digest(const Call& call, uint64_t table, uint32_t count) {
  uint32_t sum = 0;
  each_lane(count, [&](uint32_t i) { sum += element_digest(i, at<int32_t>(table)[i]); });
  ReplicaHeader header = call.replicas.header;
  header.fields[REPLICA_DIGEST] = __reduce_add_sync(kAllLanes, sum);
  return header;
}

// Compares `header_of(i)` for all i below `count`, and reports the first that differs from the
// first of all.
template <class HeaderOf>
FERRO_DEVICE bool headers_agree(const Call& call, uint32_t count, bool is_reporter,
                                HeaderOf header_of) {
  uint32_t first = kNone;
  each_lane(count * REPLICA_FIELDS, [&](uint32_t i) {
    const uint32_t which = i % REPLICA_FIELDS;
    if (header_of(i / REPLICA_FIELDS).fields[which] != header_of(0).fields[which])
      first = min(first, i);
  });
  first = __reduce_min_sync(kAllLanes, first);
  if (first != kNone && is_reporter && lane() == 0) {
    const ReplicaHeader &model = header_of(0), &theirs = header_of(first / REPLICA_FIELDS);
    const uint32_t which = first % REPLICA_FIELDS;
    report(call, current_epoch(call), Fault::Mismatch, theirs.rank, which, model.fields[which],
           theirs.fields[which], model.rank);
  }
  return first == kNone;
}

// Reports the first of the `count` ids at `table` that is neither -1 nor a logical expert.
FERRO_DEVICE bool ids_are_valid(const Call& call, uint64_t table, uint32_t count,
                                bool is_reporter) {
  const int32_t experts = replica_field(call, REPLICA_EXPERTS), *ids = at<int32_t>(table);
  uint32_t first = kNone;
  each_lane(count, [&](uint32_t i) {
    if (ids[i] < -1 || ids[i] >= experts) first = min(first, i);
  });
  first = __reduce_min_sync(kAllLanes, first);
  if (first != kNone && is_reporter && lane() == 0)
    report(call, current_epoch(call), Fault::BadPlacement, call.rank, first, ids[first], experts);
  return first == kNone;
}

}  // namespace ferro_ep
