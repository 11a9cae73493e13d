// Online softmax over one row's pages, for the lines of one task.
#pragma once

#include "plan.h"
#include "scratch.h"
#include "tiles.h"

namespace paged {

constexpr float kFloor = -1e30f;  // A finite running maximum, so that no block computes inf - inf.
constexpr int64_t kMostKeys = 64;

// One task's queries and running sums. `queries` and `sums` are [count, pitch], where the pitch
// is the head dim padded to whole tiles.
struct Lines {
  int64_t count, dim, pitch;
  float *queries, *sums;
  int64_t lo[kTileLines], hi[kTileLines];
  alignas(kCacheLine) float top[kTileLines], total[kTileLines];
};

// Some consecutive keys of one KV head, and where each is in either pool. They are numbered by
// position or, if they are `packed`, as the task's run is.
struct Block {
  int64_t start, count;
  bool packed;
  int64_t offsets[kMostKeys];
};

// The task's packed run, and then positions [lo, hi), in blocks that are aligned to their numbers.
// No other token is read, so whatever it holds stays out of the result.
struct Blocks {
  const Rows& rows;
  const PoolShape pool;
  const Task& task;
  const int64_t lo, hi;

  // Calls `body(block, next)` in order. After the last block, `next` is that block again.
  template <typename F>
  INLINE void each(F body) const {
    Block pair[2], *block = pair, *next = pair + 1;
    for (locate(task.packed.lo, true, *block); block->count > 0; std::swap(block, next)) {
      locate(block->start + block->count, block->packed, *next);
      body(*block, next->count > 0 ? *next : *block);
    }
  }

  int64_t most() const { return pool.dim <= 64 ? kMostKeys : pool.dim <= 128 ? 32 : 16; }

  // Asks for both ends of each page that holds some of these keys. A scattered page begins
  // with a miss in the TLB, and those overlap if they are started together.
  template <typename T>
  INLINE void touch(int64_t start, bool packed, int64_t count, const T* keys,
                    const T* values) const {
    if (packed && start >= task.packed.hi) start = lo, packed = false;
    const int64_t end = std::min(start + count, end_of(packed));
    if (start >= end) return;
    for (int64_t at = start - start % pool.page_size; at < end; at += pool.page_size) {
      const int64_t first = offset_of(at, packed), last = first + pool.page_size * pool.dim - 1;
      for (const T* data : {keys, values}) prefetch(data + first, 1), prefetch(data + last, 1);
    }
  }

 private:
  int64_t end_of(bool packed) const { return packed ? task.packed.hi : hi; }

  int64_t offset_of(int64_t key, bool packed) const {
    return packed ? rows.locate_packed(task.packed.entry, key)
                  : rows.locate(task.entry, task.kv_head, key);
  }

  void locate(int64_t start, bool packed, Block& block) const {
    if (packed && start >= task.packed.hi) start = lo, packed = false;
    block.start = start, block.packed = packed;
    block.count = std::min((start / most() + 1) * most(), end_of(packed)) - start;
    for (int64_t i = 0; i < block.count;) {
      const int64_t end = std::min(i + pool.page_size - (start + i) % pool.page_size, block.count);
      for (int64_t at = offset_of(start + i, packed); i < end; at += pool.dim) {
        block.offsets[i++] = at;
      }
    }
  }
};

// For the few lines of one query, which all see every key. Memory sets the pace, so K and V are
// read where they lie, and each is asked for while the other is in use.
template <typename T>
void attend_one_query(const Blocks& blocks, const T* keys, const T* values, Lines& lines,
                      float scale) {
  const int64_t dim = lines.dim, pitch = lines.pitch;
  alignas(kCacheLine) float weights[kTileLines][kMostKeys];
  std::fill_n(lines.sums, lines.count * pitch, 0.f);

  auto score = [&](const Block& block, int64_t line, auto rows) {
    for (int64_t key = 0; key < block.count; key += 4) {
      int64_t at[4];
      UNROLL for (int i = 0; i < 4; ++i) at[i] = block.offsets[std::min(key + i, block.count - 1)];
      const T* const four[] = {keys + at[0], keys + at[1], keys + at[2], keys + at[3]};
      Quad scores[rows()];
      dot_tile(lines.queries + line * pitch, pitch, four, dim, scores, [&](int64_t d) {
        UNROLL for (int i = 0; i < 4; ++i) prefetch(values + at[i] + d, 1);
      });
      for (int r = 0; r < rows(); ++r) write(&weights[line + r][key], scores[r] * scale);
    }
  };

  auto weigh = [&](int64_t count, int64_t line) {
    const int64_t padded = round_up(count, kLanes);
    float *row = weights[line], *sums = lines.sums + line * pitch;
    std::fill(row + count, row + padded, -kInfinity);
    Vec best = splat(lines.top[line]), total = {};
    for (int64_t key = 0; key < padded; key += kLanes) best = larger(best, load(row + key));
    const float top = largest(best), decay = exp_negative(splat(lines.top[line] - top))[0];
    for (int64_t key = 0; key < padded; key += kLanes) {
      const Vec weight = exp_negative(load(row + key) - top);
      store(row + key, weight);
      total += weight;
    }
    lines.top[line] = top;
    lines.total[line] = lines.total[line] * decay + sum(total);
    for (int64_t d = 0; d < pitch; d += kLanes) store(sums + d, load(sums + d) * decay);
  };

  auto mix = [&](const Block& block, const Block& next, int64_t line, auto rows) {
    const Strided own{weights[line], kMostKeys, 1};
    float* sums = lines.sums + line * pitch;
    int64_t d = 0;
    auto whole = [&](int64_t key, int v) {
      prefetch(keys + next.offsets[std::min(key, next.count - 1)] + d + v * kLanes, 1);
      return load(values + block.offsets[key] + d + v * kLanes);
    };
    auto part = [&](int64_t key, int) {
      return load_part(values + block.offsets[key] + d, dim - d);
    };
    for (; d + 4 * kLanes <= dim; d += 4 * kLanes) {
      outer_tile<rows(), 4>(own, whole, block.count, sums + d, pitch, true);
    }
    for (; d + kLanes <= dim; d += kLanes) {
      outer_tile<rows(), 1>(own, whole, block.count, sums + d, pitch, true);
    }
    if (d < dim) outer_tile<rows(), 1>(own, part, block.count, sums + d, pitch, true);
  };

  blocks.touch(blocks.task.packed.lo, true, 2 * blocks.most(), keys, values);
  blocks.each([&](const Block& block, const Block& next) {
    blocks.touch(next.start + next.count, next.packed, blocks.most(), keys, values);
    for (int64_t line = 0; line < lines.count; line += kDotRows) {
      with_constant<kDotRows>(lines.count - line, [&](auto rows) {
        score(block, line, rows);
        for (int r = 0; r < rows(); ++r) weigh(block.count, line + r);
        mix(block, next, line, rows);
      });
    }
  });
}

// Copies a block to `to`, as [count, pitch] in float32.
inline void gather(Numbers pool, const Block& block, int64_t dim, int64_t pitch, float* to) {
  pool.visit([&](const auto* data) {
    for (int64_t i = 0; i < block.count; ++i) upcast(data + block.offsets[i], dim, to + i * pitch);
  });
}

// For many lines: each has a lane to itself, so its bits do not depend on the others.
template <int Width>
void attend_many(const Blocks& blocks, const Pools& pools, Lines& lines, float scale) {
  constexpr int kRows = kRegisters / 4, kWide = Width * kLanes;
  const int64_t dim = lines.dim, pitch = lines.pitch, size = (2 * kWide + blocks.most()) * pitch;
  thread_local Scratch scratch;
  float *queries = scratch.floats(size), *sums = queries + pitch * kWide,
        *copy = sums + pitch * kWide;
  alignas(kCacheLine) float weights[kMostKeys][kWide];
  std::fill_n(queries, size, 0.f);
  transpose(lines.queries, pitch, lines.count, pitch, queries, kWide);
  auto query = [&](int64_t d, int v) { return load(queries + d * kWide + v * kLanes); };
  auto weight = [&](int64_t key, int v) { return load(&weights[key][v * kLanes]); };

  blocks.each([&](const Block& block, const Block&) {
    const int64_t count = block.count;
    gather(pools.keys, block, dim, pitch, copy);
    for (int64_t key = 0; key < count; key += kRows) {  // Scores past `count` are never read.
      outer_tile<kRows, Width>({copy + key * pitch, pitch, 1}, query, dim, weights[key], kWide,
                               false);
    }

    int32_t lo[kWide] = {}, hi[kWide] = {};
    for (int64_t line = 0; line < lines.count; ++line) {
      lo[line] = block.packed ? 0 : std::clamp<int64_t>(lines.lo[line] - block.start, 0, count);
      hi[line] = block.packed ? count : std::clamp<int64_t>(lines.hi[line] - block.start, 0, count);
    }
    for (int lane = 0; lane < kWide; lane += kLanes) {
      const Ints first = read<Ints>(lo + lane), end = read<Ints>(hi + lane);
      const Vec before = load(lines.top + lane);
      Vec top = before, total = {};
      for (int32_t key = 0; key < count; ++key) {
        const Bits after_first = (Bits)(key - first),
                   span = (Bits)(end > first ? end - first : Ints{});
        const Vec score =
            after_first < span ? load(&weights[key][lane]) * scale : splat(-kInfinity);
        store(&weights[key][lane], score);
        top = larger(top, score);
      }
      for (int64_t key = 0; key < count; ++key) {
        const Vec share = exp_negative(load(&weights[key][lane]) - top);
        store(&weights[key][lane], share);
        total += share;
      }
      const Vec decay = exp_negative(before - top);
      store(lines.top + lane, top);
      store(lines.total + lane, load(lines.total + lane) * decay + total);
      for (float* x = sums + lane; x < sums + pitch * kWide; x += kWide) store(x, load(x) * decay);
    }

    gather(pools.values, block, dim, pitch, copy);
    for (int64_t d = 0; d < dim; d += kRows) {
      outer_tile<kRows, Width>({copy + d, 1, pitch}, weight, count, sums + d * kWide, kWide, true);
    }
  });
  transpose(sums, kWide, pitch, lines.count, lines.sums, pitch);
}

}  // namespace paged
