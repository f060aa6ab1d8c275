// Copies experts' weights to their replicas, and sums the replicas' gradients into their owners'.
//
// Only an expert's owner reaches into another rank's memory. The host cuts the experts into pieces
// that fit the ring, and launches two steps for each piece and one at the end:
//
//   weights    push: owners write to the cells     unstage: holders copy from their rings
//   gradients  stage: holders copy to their rings  sum: owners read the cells
//
// A rank whose spares are shared has nothing to stage or unstage.
#include "common/convert.cuh"
#include "replicas/barrier.cuh"

namespace ferro_ep {

constexpr uint32_t kUnitsInFlight = 4;  // of one thread

// Calls `visit` with a value of the type in which the step accesses the tensor at `address`: a
// vector if its alignment allows, and else `Element`. The cells are aligned whenever a tensor is.
template <class Element, class Visit>
FERRO_DEVICE void with_unit(const Call& call, uint64_t address, Visit visit) {
  if ((address | replica_field(call, REPLICA_EXPERT_BYTES)) % kVectorBytes) return visit(Element{});
  visit(uint4{});
}

// A thread's units of one piece, which lie a block's width apart.
template <class Unit>
struct Tile {
  uint32_t first, end;
  Unit units[kUnitsInFlight];

  FERRO_DEVICE uint32_t offset(uint32_t i) const { return first + i * blockDim.x * sizeof(Unit); }

  FERRO_DEVICE void load(uint64_t piece) {
#pragma unroll
    for (uint32_t i = 0; i < kUnitsInFlight; ++i)
      units[i] = offset(i) < end ? remote::load<Unit>(piece + offset(i)) : Unit{};
  }

  FERRO_DEVICE void store(uint64_t piece) const {
#pragma unroll
    for (uint32_t i = 0; i < kUnitsInFlight; ++i) {
      if (offset(i) < end) remote::store(piece + offset(i), units[i]);
    }
  }
};

// The grid's threads share the tiles of a piece.
template <class Unit, class Visit>
FERRO_DEVICE void each_tile(const Call& call, Visit visit) {
  const uint32_t bytes = call.replicas.transfer.bytes;
  const uint32_t block_bytes = blockDim.x * kUnitsInFlight * sizeof(Unit);
#pragma unroll 1
  for (uint32_t first = blockIdx.x * block_bytes + threadIdx.x * sizeof(Unit); first < bytes;
       first += gridDim.x * block_bytes) {
    visit(Tile<Unit>{first, bytes});
  }
}

FERRO_DEVICE uint64_t piece_of(const Call& call, uint64_t tensor, uint32_t expert) {
  return row_at(tensor + call.replicas.transfer.start, expert,
                replica_field(call, REPLICA_EXPERT_BYTES));
}

// The replicas of this rank's experts, as lists in the order of the mapping. In shared memory.
struct Holders {
  uint16_t first[MAX_EXPERTS];  // by own expert
  uint16_t next[MAX_EXPERTS];   // by position in the mapping
  uint64_t cells[MAX_EXPERTS];  // likewise

  static constexpr uint16_t kEnd = 0xffff;

  // The whole block calls this.
  FERRO_DEVICE void find(const Call& call, const Domain& domain) {
    const uint32_t own = call.replicas.own_experts, spares = call.replicas.spares;
    const uint32_t* mapping = at<uint32_t>(call.replicas.mapping);
    each_thread(own, [&](uint32_t expert) {
      uint16_t* link = &first[expert];
      for (uint32_t i = 0; i < mapping_size(call); ++i) {
        if (mapping[i] != domain.own_member * own + expert) continue;
        const Cells theirs = domain.cells[i / spares];
        if (!theirs.first) continue;
        cells[i] = row_at(theirs.first, i % spares, theirs.stride);
        *link = i;
        link = &next[i];
      }
      *link = kEnd;
    });
    __syncthreads();
  }

  template <class Visit>
  FERRO_DEVICE void each_cell(uint32_t expert, Visit visit) const {
#pragma unroll 1
    for (uint32_t i = first[expert]; i != kEnd; i = next[i]) visit(cells[i]);
  }
};

// Calls `visit(expert, piece, tile)` for the tiles of this rank's experts that have replicas.
template <class Element, class Visit>
FERRO_DEVICE void each_replicated_tile(const Call& call, const Holders& holders, Visit visit) {
  with_unit<Element>(call, call.replicas.transfer.own, [&](auto unit) {
#pragma unroll 1
    for (uint32_t expert = 0; expert < call.replicas.own_experts; ++expert) {
      if (holders.first[expert] == Holders::kEnd) continue;
      const uint64_t piece = piece_of(call, call.replicas.transfer.own, expert);
      each_tile<decltype(unit)>(call, [&](auto tile) { visit(expert, piece, tile); });
    }
  });
}

FERRO_KERNEL(replicas_push, 1024) {
  __shared__ Holders holders;
  run_step(call, [&](const Domain& domain) {
    holders.find(call, domain);
    each_replicated_tile<uint8_t>(call, holders, [&](uint32_t expert, uint64_t piece, auto tile) {
      tile.load(piece);
      holders.each_cell(expert, [&](uint64_t cell) { tile.store(cell); });
    });
  });
}

// A unit as the first elements of a vector, and back.
template <class To, class From>
FERRO_DEVICE To resized(const From& from) {
  To to{};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <Scalar kScalar, class Element>
FERRO_DEVICE void sum_replicas(const Call& call, const Holders& holders) {
  each_replicated_tile<Element>(call, holders, [&](uint32_t expert, uint64_t piece, auto tile) {
    Vector<kScalar> sums[kUnitsInFlight] = {};
    const auto add = [&](uint64_t from) {
      tile.load(from);
#pragma unroll
      for (uint32_t i = 0; i < kUnitsInFlight; ++i) sums[i].add(1, resized<uint4>(tile.units[i]));
    };
    add(piece);
    holders.each_cell(expert, add);
#pragma unroll
    for (uint32_t i = 0; i < kUnitsInFlight; ++i) {
      const uint4 rounded = sums[i].narrow();
      memcpy(&tile.units[i], &rounded, sizeof tile.units[i]);
    }
    tile.store(piece);
  });
}

FERRO_KERNEL(replicas_sum, 1024) {
  __shared__ Holders holders;
  run_step(call, [&](const Domain& domain) {
    holders.find(call, domain);
    if (call.scalar == Scalar::Bf16) sum_replicas<Scalar::Bf16, uint16_t>(call, holders);
    if (call.scalar == Scalar::F16) sum_replicas<Scalar::F16, uint16_t>(call, holders);
    if (call.scalar == Scalar::F32) sum_replicas<Scalar::F32, uint32_t>(call, holders);
  });
}

// Both `Stage` and `Unstage`. They skip the spares that are empty, or whose owners are masked.
FERRO_KERNEL(replicas_stage, 1024) {
  run_step(call, [&](const Domain& domain) {
    const ReplicaArgs& args = call.replicas;
    if (args.header.spares_sym_offset) return;
    const Cells own = domain.cells[domain.own_member];
    const bool stages = args.step == ReplicaStep::Stage;
#pragma unroll 1
    for (uint32_t spare = 0; spare < args.spares; ++spare) {
      const uint32_t expert = at<uint32_t>(args.mapping)[domain.own_member * args.spares + spare];
      if (expert == kNone || !domain.cells[expert / args.own_experts].first) continue;
      const uint64_t piece = piece_of(call, args.transfer.spares, spare);
      const uint64_t cell = row_at(own.first, spare, own.stride);
      with_unit<uint8_t>(call, args.transfer.spares, [&](auto unit) {
        each_tile<decltype(unit)>(call, [&](auto tile) {
          tile.load(stages ? piece : cell);
          tile.store(stages ? cell : piece);
        });
      });
    }
  });
}

// One block. After its barrier no peer uses this rank's spares or ring. If any step has failed, it
// sets all bits of the output, which makes a NaN in every float type.
FERRO_KERNEL(replicas_end, 1024) {
  run_step(call, [](const Domain&) {});
  __syncthreads();
  if (!control(call).poisoned) return;
  const ByteRange output = call.nan_outputs[0];
  for (uint64_t i = threadIdx.x; i < output.bytes; i += blockDim.x)
    at<uint8_t>(output.address)[i] = 0xff;
}

}  // namespace ferro_ep
