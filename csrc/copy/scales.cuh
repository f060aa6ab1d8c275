// Scales are too small and too freely strided for bulk copies, so lanes move them themselves.
#pragma once
#include "copy/rows.cuh"

namespace ferro_ep {

// One row of anything.
struct Strided {
  uint64_t address;  // or 0 for none
  uint64_t stride;   // bytes from one unit to the next
};

// Calls `visit` with a value of the unsigned type that has `unit` bytes.
template <class Visit>
FERRO_DEVICE void with_unit(uint32_t unit, Visit visit) {
  if (unit == 4) {
    visit(uint32_t{});
  } else if (unit == 2) {
    visit(uint16_t{});
  } else {
    visit(uint8_t{});
  }
}

// Each lane with an address has `count` units stored there from its offset in `smem`.
template <class Unit>
FERRO_DEVICE void scatter_scales(const uint8_t* smem, uint32_t offset, Strided to, uint32_t count) {
  const bool dense = to.stride == sizeof(Unit);
  for (uint32_t lanes = ballot(to.address && dense); lanes; lanes &= lanes - 1) {
    const Unit* units = reinterpret_cast<const Unit*>(smem + shfl_from(lowest(lanes), offset));
    const uint64_t row = shfl_from(lowest(lanes), to.address);
    for (uint32_t i = lane(); i < count; i += 32)
      remote::store(row_at(row, i, sizeof(Unit)), units[i]);
  }
  // In a column-major tensor, which is always local, neighbouring rows are adjacent in memory. So
  // each lane writes a row of its own.
  if (to.address && !dense) {
    const Unit* units = reinterpret_cast<const Unit*>(smem + offset);
    for (uint32_t i = 0; i < count; ++i) *at<Unit>(to.address + i * to.stride) = units[i];
  }
}

// As `copy_rows`, for `bytes` of scales a row.
template <class Unit, bool kUseTma>
FERRO_DEVICE void copy_scales(WarpSmem<kUseTma>& smem, Strided from, uint32_t leader, Strided to,
                              uint32_t bytes) {
  const uint32_t leaders = ballot(from.address && lane() == leader);
  const uint32_t count = bytes / sizeof(Unit);
  in_batches(leaders, leader, bytes, [&](uint32_t batch, bool present, uint32_t offset) {
    smem.wait_until_free();
    for (uint32_t lanes = batch; lanes; lanes &= lanes - 1) {
      Unit* units = smem.template data<Unit>(shfl_from(lowest(lanes), offset));
      const uint64_t row = shfl_from(lowest(lanes), from.address);
      const uint64_t stride = shfl_from(lowest(lanes), from.stride);
      for (uint32_t i = lane(); i < count; i += 32) {
        if constexpr (sizeof(Unit) == 4) {
          remote::load_word_async(units + i, row + i * stride);
        } else {
          units[i] = remote::load<Unit>(row + i * stride);
        }
      }
    }
    ptx::wait_async_loads();
    __syncwarp();
    scatter_scales<Unit>(smem.data(0), offset, {present ? to.address : 0, to.stride}, count);
  });
}

// The same for the scales of a call, if it has any.
template <bool kUseTma>
FERRO_DEVICE void copy_row_scales(const Call& call, WarpSmem<kUseTma>& smem, Strided from,
                                  uint32_t leader, Strided to) {
  if (const uint32_t bytes = field(call, FIELD_SCALE_BYTES)) {
    with_unit(call.scale_unit,
              [&](auto unit) { copy_scales<decltype(unit)>(smem, from, leader, to, bytes); });
  }
}

// Where the scales of a row of `group` start. Rust has the same function.
FERRO_DEVICE uint64_t row_start(const Scales& tensor, uint32_t group, uint32_t row) {
  const uint64_t start = tensor.address + group * tensor.group_gap;
  if (!tensor.is_tiled) return row_at(start, row, tensor.row_stride);
  const uint32_t in_tile = (row - group * tensor.group_rows) % SCALE_TILE_ROWS;
  return row_at(start, row - in_tile, tensor.row_stride) + in_tile % 32 * 16 + in_tile / 32 * 4;
}

FERRO_DEVICE Strided row_of(const Scales& tensor, uint32_t row) {
  const uint32_t group = tensor.group_gap ? row / tensor.group_rows : 0;
  return {row_start(tensor, group, row), tensor.column_stride};
}

// A warp zeroes rows of dispatch's output, and their scales.
FERRO_DEVICE void zero_rows(const Call& call, Range rows) {
  const uint32_t row_bytes = field(call, FIELD_ROW_BYTES);
#pragma unroll 1
  for (uint32_t row = rows.first; row < rows.end; ++row) {
    uint4* vectors = at<uint4>(row_at(call.rows, row, row_bytes));
    for (uint32_t i = lane(); i < row_bytes / kVectorBytes; i += 32) vectors[i] = {};
    with_unit(call.scale_unit, [&](auto zero) {
      const Strided to = row_of(call.row_scales, row);
      each_lane(field(call, FIELD_SCALE_BYTES) / sizeof zero,
                [&](uint32_t i) { *at<decltype(zero)>(to.address + i * to.stride) = zero; });
    });
  }
}

}  // namespace ferro_ep
