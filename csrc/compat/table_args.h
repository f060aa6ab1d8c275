// The arguments of the kernels in tables.cu. bindgen reads this file, as it does kernel_args.h.
#pragma once
#include "kernel_args.h"

namespace ferro_ep {

enum TableLimit {
  TABLE_THREADS = 256,
  TABLE_COPIES = 3,               // matrices that one launch can copy
  TABLE_JOBS = TABLE_COPIES + 2,  // those, a plan's received slots, and the ends of its groups
};

struct CountLayoutArgs {
  uint64_t topk_idx;          // i32 or i64 [tokens][topk]
  uint64_t counts;            // i32[ranks + experts], zero before the launch
  uint64_t is_token_in_rank;  // bool[tokens][ranks]
  uint64_t tokens;
  uint32_t topk, id_bytes, ranks, experts;
};

// Strides are in bytes. It has fewer than 2^31 elements.
struct MatrixCopy {
  uint64_t from, from_strides[2];
  uint64_t to, to_strides[2];
  uint32_t rows, columns, element_bytes;
};

// An output whose address is 0 is left out.
struct CopyTablesArgs {
  MatrixCopy copies[TABLE_COPIES];
  PlanRef plan;
  uint64_t ids, weights;  // i64 and f32 [values]
  uint64_t plan_values, values;
  uint64_t ends;  // i32[local experts] if the plan is expert-major, else i32[ranks]
  uint32_t ranks;
};

}  // namespace ferro_ep
