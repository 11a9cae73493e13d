// x @ w.T in float32, for each of several matrices w, which are widened as they are read.
#pragma once

#include <vector>

#include "matrix.h"
#include "scratch.h"
#include "team.h"

namespace paged {

constexpr int64_t kFewRows = 12;  // Up to here, reading the weights takes longer than the sums.
constexpr int64_t kStrip = 48;    // The rows of weights in one task.

// Some rows of one matrix, and where their columns of the result begin.
struct Strip {
  Matrix w;
  float* y;
  int64_t y_pitch;
};

// `x` is [rows, round_up(depth, kLanes)], of at most kFewRows.
inline void few_rows(Dots* multiply, const float* x, int64_t rows, const Strip& strip) {
  const Matrix& w = strip.w;
  const int64_t row_bytes = w.bytes(w.depth);
  for (int64_t n = 0; n < w.rows; n += 4) {
    const int64_t count = std::min<int64_t>(4, w.rows - n);
    auto nth = [&](int64_t i) { return w.data + (n + std::min(i, count - 1)) * row_bytes; };
    const uint8_t* const four[] = {nth(0), nth(1), nth(2), nth(3)};
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(four[0]) + 8 * row_bytes;
    Quad dots[kFewRows];
    multiply(x, rows, four, w.depth, ahead, dots);
    for (int64_t m = 0; m < rows; ++m) {
      float* y = strip.y + m * strip.y_pitch + n;
      count == 4 ? write(y, dots[m]) : (void)std::memcpy(y, &dots[m], count * sizeof(float));
    }
  }
}

constexpr int64_t kTileRows = 2 * kLanes;  // Of x, which is packed as [tiles, depth, kTileRows].
constexpr int64_t kBlockRows = 256, kBlockDepth = 2048;  // So much of x stays in the L2 cache.
constexpr int kPanel = kRegisters == 32 ? 12 : 6;        // The weights' rows in a register tile.

// Widens a panel of weights once for a whole block of rows.
inline void many_rows(const float* packed, int64_t rows, const Strip& strip) {
  constexpr int64_t kPitch = kBlockDepth + kCacheLine / sizeof(float);  // Rows in different sets.
  thread_local Scratch scratch;
  float *panel = scratch.floats(kPanel * kPitch + kStrip * kBlockRows),
        *sums = panel + kPanel * kPitch;
  const Matrix& w = strip.w;
  const int64_t depth = w.depth, row_bytes = w.bytes(depth);
  const int64_t lead = depth <= kBlockDepth ? kPanel : kStrip, tiles = ceil_div(rows, kTileRows);
  uintptr_t ahead = reinterpret_cast<uintptr_t>(w.data) + lead * row_bytes;
  const int64_t step = ceil_div(kPanel * row_bytes, tiles * depth);

  for (int64_t k = 0; k < depth; k += kBlockDepth) {
    const int64_t part = std::min(kBlockDepth, depth - k);
    const uint8_t* first = w.at(0, k);
    for (int64_t n = 0; n < w.rows; n += kPanel) {
      for (int64_t i = 0; i < kPanel; ++i) {
        w.encoding->widen(first + std::min(n + i, w.rows - 1) * row_bytes, part,
                          panel + i * kPitch);
      }
      for (int64_t m = 0; m < rows; m += kTileRows) {
        const float* tile = packed + m * depth + k * kTileRows;
        auto x = [&](int64_t i, int v) {
          if (v == 0) prefetch(ahead += step, 1);
          return load(tile + i * kTileRows + v * kLanes);
        };
        with_constant<2>(ceil_div(rows - m, kLanes), [&](auto width) {
          float* own = sums + n * kBlockRows + m;
          outer_tile<kPanel, width()>({panel, kPitch, 1}, x, part, own, kBlockRows, k > 0);
        });
      }
    }
  }
  transpose(sums, kBlockRows, w.rows, rows, strip.y, strip.y_pitch);
}

// The rows up to the last that differs from the one before it. A step is padded with copies of
// one token, so this lets a large shape serve a small batch at little more than its own cost.
inline int64_t distinct_rows(const float* x, int64_t rows, int64_t depth) {
  auto row = [&](int64_t m) { return x + m * depth; };
  while (rows > 1 && !std::memcmp(row(rows - 1), row(rows - 2), depth * sizeof(float))) --rows;
  return rows;
}

// Rows of activations, and the matrices that multiply them.
struct Products {
  const float* x;
  int64_t rows;
  std::vector<Strip> wholes;
};

// The shapes must decide it, so that at one shape a row's bits never depend on the others.
enum class Method { kOneRow, kFewRows, kManyRows };

inline Method method_for(int64_t rows) {
  return rows == 1 ? Method::kOneRow : rows <= kFewRows ? Method::kFewRows : Method::kManyRows;
}

inline void multiply(ffi::ThreadPool& threads, const std::vector<Products>& all, int64_t depth,
                     Method method) {
  const bool few = method != Method::kManyRows;
  struct Tile {
    const float* x;
    int64_t rows, packed_at;
  };
  struct Task {
    int64_t packed_at, rows;
    Strip strip;
  };
  const int64_t tile_rows = few ? 1 : kTileRows, block_rows = method == Method::kOneRow ? 1
                                                              : few ? kFewRows
                                                                    : kBlockRows;
  const int64_t pitch = few ? round_up(depth, kLanes) : depth;
  std::vector<Tile> tiles;
  std::vector<Task> tasks;
  std::vector<int64_t> distinct;
  int64_t size = 0, work = 0;
  for (const Products& each : all) {
    const int64_t rows = distinct.emplace_back(distinct_rows(each.x, each.rows, depth));
    for (int64_t m = 0; m < rows; m += tile_rows) {
      tiles.push_back({each.x + m * depth, std::min(tile_rows, rows - m), size + m * pitch});
    }
    for (int64_t m = 0; m < rows; m += block_rows) {
      for (const auto& [w, y, y_pitch] : each.wholes) {
        for (int64_t n = 0; n < w.rows; n += kStrip) {
          const Strip strip{w.part(n, std::min(kStrip, w.rows - n)), y + m * y_pitch + n, y_pitch};
          tasks.push_back({size + m * pitch, std::min(block_rows, rows - m), strip});
          work += tasks.back().rows * kStrip * depth;
        }
      }
    }
    size += round_up(rows, tile_rows) * pitch;
  }

  thread_local Scratch scratch;
  float* packed = scratch.floats(size);
  parallel_for(threads, tiles.size(), few ? 0 : 4 * size, [&](int64_t index) {
    const auto [x, rows, at] = tiles[index];
    if (few) return widen(x, depth, packed + at);
    if (rows < kTileRows) std::fill_n(packed + at, kTileRows * depth, 0.f);
    transpose(x, depth, rows, depth, packed + at, kTileRows);
  });
  parallel_for(threads, tasks.size(), work, [&](int64_t index) {
    const Task& task = tasks[index];
    const float* x = packed + task.packed_at;
    if (!few) return many_rows(x, task.rows, task.strip);
    const Encoding& encoding = *task.strip.w.encoding;
    few_rows(method == Method::kOneRow ? encoding.lone_dots : encoding.dots, x, task.rows,
             task.strip);
  });
  for (size_t i = 0; i < all.size(); ++i) {
    for (const auto& [w, y, y_pitch] : all[i].wholes) {
      for (int64_t m = distinct[i]; m < all[i].rows; ++m) {
        std::copy_n(y + (distinct[i] - 1) * y_pitch, w.rows, y + m * y_pitch);
      }
    }
  }
}

inline void product(ffi::ThreadPool threads, Buffer x, ffi::RemainingArgs matrices,
                    ffi::Span<const int32_t> kinds, ffi::RemainingRets results) {
  const int64_t rows = extent("x", x, 0), depth = extent("x", x, 1);
  require(matrices.size() == results.size(), "each matrix", "needs one result");
  require(matrices.size() == kinds.size(), "each matrix", "needs one kind");
  std::vector<Products> all{{array<ffi::F32>("x", x, {rows, depth}), rows, {}}};
  for (size_t i = 0; i < matrices.size(); ++i) {
    const Buffer weights = *matrices.get<Buffer>(i);
    const Matrix w = matrix(weights, kinds[i], {extent("a matrix", weights, 0)}, depth);
    float* y = array<ffi::F32>("a result", **results.get<Buffer>(i), {rows, w.rows});
    all[0].wholes.push_back({w, y, w.rows});
  }
  multiply(threads, all, depth, method_for(rows));
}

}  // namespace paged
