// The matmul of activations with plain numbers, which are upcast as they are read.
//
// Its two methods add in different orders. So the shapes must choose between them, and never the
// values: at one shape, a row's bits then do not depend on the others.
#pragma once

#include "matrix.h"
#include "scratch.h"
#include "tiles.h"

namespace paged {

// Calls `body` with a pointer to the matrix's numbers, as their own type.
template <typename Lanes, typename F>
INLINE void with_numbers(const Matrix& w, F&& body) {
  if constexpr (std::is_same_v<Lanes, Floats>) {
    if (w.format == Format::kBFloat16) return body(reinterpret_cast<const BFloat16*>(w.data));
    if (w.format == Format::kFloat16) return body(reinterpret_cast<const Float16*>(w.data));
  }
  body(reinterpret_cast<const float*>(w.data));
}

constexpr int64_t kFewRows = 16;  // Up to here, sums along the vector are the quicker.

// Sums along the vector, with the weights straight from memory.
template <typename Lanes>
struct FewRows {
  static constexpr int64_t kPackedRows = 1, kBlockRows = kFewRows, kStripRows = 48;
  static constexpr int kTileRows = kRegisters == 32 ? 4 : 3;

  static int64_t packed_floats(int64_t rows, int64_t depth) {
    return rows * round_up(depth, kLanes);
  }

  static void pack(const float* x, int64_t, int64_t depth, int64_t m, float* packed) {
    upcast(x + m * depth, depth, packed + packed_floats(m, depth));
  }

  static void run(const float* packed, int64_t rows, const Strip& strip) {
    with_numbers<Lanes>(strip.w, [&](auto* numbers) { run(packed, rows, numbers, strip); });
  }

 private:
  template <typename T>
  static void run(const float* x, int64_t rows, const T* numbers, const Strip& strip) {
    const Matrix& w = strip.w;
    // Each of a tile's four rows comes from its own quarter of the strip. Memory serves four long
    // streams a quarter faster than one, and short ones defeat the hardware's prefetcher.
    const int64_t pitch = round_up(w.depth, kLanes), quarter = ceil_div(w.rows, 4);
    const int64_t tiles = ceil_div(rows, kTileRows);
    for (int64_t n = 0; n < quarter; ++n) {
      auto nth = [&](int i) { return numbers + std::min(n + i * quarter, w.rows - 1) * w.depth; };
      const T* const four[] = {nth(0), nth(1), nth(2), nth(3)};
      for (int64_t m = 0, tile = 0; tile < tiles; ++tile) {
        const int64_t height = ceil_div(rows - m, tiles - tile);
        with_constant<kTileRows>(height, [&](auto tile_rows) {
          Quad dots[tile_rows()];
          auto run_tile = [&](auto meanwhile) {
            dot_tile<tile_rows(), Lanes>(x + m * pitch, pitch, four, w.depth, dots, meanwhile);
          };
          if (tile == 0) {
            run_tile([](int64_t) {});
          } else {  // These find the rows in the cache, so they keep memory busy with the next.
            const uintptr_t next = (n + 1 < quarter ? 1 : 3 * quarter + 1) * w.row_bytes;
            const uintptr_t one = reinterpret_cast<uintptr_t>(four[(2 * tile - 2) % 4]) + next;
            const uintptr_t other = reinterpret_cast<uintptr_t>(four[(2 * tile - 1) % 4]) + next;
            run_tile([&](int64_t k) {
              prefetch(one + k * sizeof(T), 1);
              prefetch(other + k * sizeof(T), 1);
            });
          }
          for (int r = 0; r < tile_rows(); ++r) {
            float* y = strip.y + (m + r) * strip.y_pitch;
            for (int i = 0; i < 4 && n + i * quarter < w.rows; ++i) y[n + i * quarter] = dots[r][i];
          }
        });
        m += height;
      }
    }
  }
};

// Upcasts a panel of weights once for a whole block of rows, which lie in the lanes.
template <typename Lanes>
struct ManyRows {
  // So much of x stays in the L2 cache. It is packed as [tiles, depth, kPackedRows].
  static constexpr int64_t kPackedRows = 2 * kLanes, kBlockRows = 256, kBlockDepth = 2048;
  static constexpr int64_t kStripRows = 48;
  static constexpr int kPanel = kRegisters == 32 ? 12 : 6;  // The weights' rows in a register tile.

  static int64_t packed_floats(int64_t rows, int64_t depth) {
    return round_up(rows, kPackedRows) * depth;
  }

  static void pack(const float* x, int64_t rows, int64_t depth, int64_t m, float* packed) {
    const int64_t count = std::min(kPackedRows, rows - m);
    if (count < kPackedRows) std::fill_n(packed + m * depth, kPackedRows * depth, 0.f);
    transpose(x + m * depth, depth, count, depth, packed + m * depth, kPackedRows);
  }

  static void run(const float* packed, int64_t rows, const Strip& strip) {
    constexpr int64_t kPitch = kBlockDepth + kCacheLine / sizeof(float);  // Rows in different sets.
    thread_local Scratch scratch;
    float *panel = scratch.floats(kPanel * kPitch + kStripRows * kBlockRows),
          *sums = panel + kPanel * kPitch;
    const Matrix& w = strip.w;
    const int64_t depth = w.depth, tiles = ceil_div(rows, kPackedRows);
    const int64_t lead = depth <= kBlockDepth ? kPanel : kStripRows;
    uintptr_t ahead = reinterpret_cast<uintptr_t>(w.data) + lead * w.row_bytes;
    const int64_t step = ceil_div(kPanel * w.row_bytes, tiles * depth);

    for (int64_t k = 0; k < depth; k += kBlockDepth) {
      const int64_t part = std::min(kBlockDepth, depth - k);
      for (int64_t n = 0; n < w.rows; n += kPanel) {
        with_numbers<Lanes>(w, [&](auto* numbers) {
          for (int64_t i = 0; i < kPanel; ++i) {
            upcast(numbers + std::min(n + i, w.rows - 1) * depth + k, part, panel + i * kPitch);
          }
        });
        for (int64_t m = 0; m < rows; m += kPackedRows) {
          const float* tile = packed + m * depth + k * kPackedRows;
          auto x = [&](int64_t i, int v) {
            if (v == 0) prefetch(ahead += step, 1);
            return load(tile + i * kPackedRows + v * kLanes);
          };
          with_constant<2>(ceil_div(rows - m, kLanes), [&](auto width) {
            float* own = sums + n * kBlockRows + m;
            outer_tile<kPanel, width(), Lanes>({panel, kPitch, 1}, x, part, own, kBlockRows, k > 0);
          });
        }
      }
    }
    transpose(sums, kBlockRows, w.rows, rows, strip.y, strip.y_pitch);
  }
};

}  // namespace paged
