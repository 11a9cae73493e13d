// Online softmax over one row's pages, for the lines of one task.
#pragma once

#include "code_tile.h"
#include "plan.h"
#include "pools.h"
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
  int64_t vectors[kMostKeys];
  bool runs[kMostKeys / kLanes];

  INLINE int64_t nearest(int64_t key) const { return vectors[std::min(key, count - 1)]; }

  // Whether kLanes keys lie side by side, from one whose place is a multiple of that.
  INLINE bool is_run(int64_t key) const { return runs[key / kLanes]; }

  // Those keys' entries in an array that has one for each vector of the pools.
  template <typename Lanes, typename T>
  INLINE Lanes entries(const T* by_vector, int64_t key) const {
    if (is_run(key)) return read<Lanes>(by_vector + vectors[key]);
    T own[kLanes];
    for (int i = 0; i < kLanes; ++i) own[i] = by_vector[nearest(key + i)];
    return read<Lanes>(own);
  }

  INLINE Bits scale_words(const Pool& pool, int64_t key) const {
    return entries<Bits>(pool.scales(), key);
  }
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
  INLINE void touch(int64_t start, bool packed, int64_t count, const Pools& pools,
                    const float* bias) const {
    if (packed && start >= task.packed.hi) start = lo, packed = false;
    const int64_t end = std::min(start + count, end_of(packed));
    if (start >= end) return;
    for (int64_t at = start - start % pool.page_size; at < end; at += pool.page_size) {
      const int64_t first = vector_of(at, packed);
      for (const Pool* one : {&pools.keys, &pools.values}) {
        prefetch(one->address(first), 1), prefetch(one->address(first + pool.page_size) - 1, 1);
        if (one->scales()) prefetch(one->scales() + first, pool.page_size * sizeof(uint32_t));
      }
      if (bias) prefetch(bias + first, pool.page_size * sizeof(float));
    }
  }

 private:
  int64_t end_of(bool packed) const { return packed ? task.packed.hi : hi; }

  int64_t vector_of(int64_t key, bool packed) const {
    return packed ? rows.locate_packed(task.packed.entry, key)
                  : rows.locate(task.entry, task.kv_head, key);
  }

  void locate(int64_t start, bool packed, Block& block) const {
    if (packed && start >= task.packed.hi) start = lo, packed = false;
    block.start = start, block.packed = packed;
    block.count = std::min((start / most() + 1) * most(), end_of(packed)) - start;
    std::fill_n(block.runs, kMostKeys / kLanes, false);
    for (int64_t i = 0; i < block.count;) {
      const int64_t end = std::min(i + pool.page_size - (start + i) % pool.page_size, block.count);
      for (int64_t run = ceil_div(i, kLanes); run < end / kLanes; ++run) block.runs[run] = true;
      for (int64_t at = vector_of(start + i, packed); i < end;) block.vectors[i++] = at++;
    }
  }
};

// For the few lines of one query, which all see every key. Memory sets the pace, so K and V are
// read where they lie, and each is asked for while the other is in use. Scales multiply the scores
// and the weights, which are far fewer than the codes.
class OneQuery {
 public:
  OneQuery(const Pools& pools, const float* bias, Lines& lines, float scale)
      : pools_(pools), bias_(bias), lines_(lines), scale_(scale) {}

  void attend(const Blocks& blocks) {
    const Pool& keys = pools_.keys;
    const bool by_lane = keys.is_mixed() && keys.vector_bytes() % kPieceBytes == 0;
    const int64_t at_once = by_lane ? kMostRows : kDotRows;
    std::fill_n(lines_.sums, lines_.count * lines_.pitch, 0.f);
    blocks.touch(blocks.task.packed.lo, true, 2 * blocks.most(), pools_, bias_);
    blocks.each([&](const Block& block, const Block& next) {
      blocks.touch(next.start + next.count, next.packed, blocks.most(), pools_, bias_);
      for (int64_t line = 0; line < lines_.count; line += at_once) {
        with_constant<kMostRows>(std::min(lines_.count - line, at_once), [&](auto rows) {
          if (!by_lane) {
            keys.each_part([&](auto part) { score<rows()>(part, block, line); });
          } else if (keys.has_halves()) {
            score_by_lane<rows(), 4>(block, line);
          } else {
            score_by_lane<rows(), 8>(block, line);
          }
          if (bias_) add_bias<rows()>(block);
          for (int r = 0; r < rows(); ++r) weigh(block.count, line + r, weights_[r]);
          pools_.values.each_part([&](auto part) { mix<rows()>(part, block, next, line); });
        });
      }
    });
  }

 private:
  static constexpr int kMostRows = 4;

  template <int Rows, typename T>
  NO_INLINE void score(Part<T> keys, const Block& block, int64_t line) {
    const Pool values = pools_.values;
    const int64_t pitch = lines_.pitch, count = block.count;
    const float* queries = lines_.queries + line * pitch + keys.first;
    alignas(kCacheLine) float scales[kMostKeys];
    for (int64_t key = 0; keys.scales && key < count; key += kLanes) {
      store(scales + key, keys.scales_of(block.scale_words(pools_.keys, key)));
    }
    for (int64_t key = 0; key < count; key += 4) {
      const T* four[4];
      const uint8_t* wanted[4];
      Quad factors = Quad{} + scale_, scores[Rows];
      UNROLL for (int i = 0; i < 4; ++i) {
        const int64_t vector = block.nearest(key + i);
        four[i] = keys.at(vector), wanted[i] = values.address(vector);
      }
      dot_tile(queries, pitch, four, keys.count, scores, [&](int64_t d) {
        // Wider than a byte, K is plain floats, and V has the same type.
        const int64_t byte = sizeof(T) > 1 ? d * sizeof(T) : values.byte_of(keys.first + d);
        UNROLL for (int i = 0; i < 4; ++i) prefetch(wanted[i] + byte, 1);
      });
      if (keys.scales) factors *= read<Quad>(scales + key);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Quad so_far = keys.first ? read<Quad>(&weights_[r][key]) : Quad{};
        write(&weights_[r][key], so_far + scores[r] * factors);
      }
    }
  }

  template <int Rows, int Width>
  NO_INLINE void score_by_lane(const Block& block, int64_t line) {
    const Pool keys = pools_.keys, values = pools_.values;
    const int64_t pitch = lines_.pitch, bytes = keys.vector_bytes();
    for (int64_t key = 0; key < block.count; key += kLanes) {
      const uint8_t* first = keys.address(block.vectors[key]);
      if (!block.is_run(key)) first = copy_of_keys(block, key);
      Prefetcher wanted(values.address(block.vectors[key]), 0);
      wanted.spread(kLanes * values.vector_bytes(), bytes / kPieceBytes);
      Vec sums[Rows][2];
      code_tile<Rows, Width>(lines_.queries + line * pitch, pitch, {first, bytes}, sums,
                             [&] { wanted.step(); });
      const Bits words = block.scale_words(keys, key);
      const Vec low = scales_in(words, Width == 4, 0) * scale_;
      const Vec high = scales_in(words, Width == 4, 1) * scale_;
      UNROLL for (int r = 0; r < Rows; ++r) {
        store(&weights_[r][key], multiply_add(sums[r][0], low, sums[r][1] * high));
      }
    }
  }

  template <int Rows>
  INLINE void add_bias(const Block& block) {
    for (int64_t key = 0; key < block.count; key += kLanes) {
      const Vec bias = block.entries<Vec>(bias_, key);
      UNROLL for (int r = 0; r < Rows; ++r)
          store(&weights_[r][key], load(&weights_[r][key]) + bias);
    }
  }

  // Turns a line's scores into weights.
  INLINE void weigh(int64_t count, int64_t line, float* row) {
    const int64_t padded = round_up(count, kLanes), pitch = lines_.pitch;
    float* sums = lines_.sums + line * pitch;
    std::fill(row + count, row + padded, -kInfinity);
    Vec best = splat(lines_.top[line]), total = {};
    for (int64_t key = 0; key < padded; key += kLanes) best = larger(best, load(row + key));
    const float top = largest(best), decay = exp_negative(splat(lines_.top[line] - top))[0];
    for (int64_t key = 0; key < padded; key += kLanes) {
      const Vec weight = exp_negative(load(row + key) - top);
      store(row + key, weight);
      total += weight;
    }
    lines_.top[line] = top;
    lines_.total[line] = lines_.total[line] * decay + sum(total);
    for (int64_t d = 0; d < pitch; d += kLanes) store(sums + d, load(sums + d) * decay);
  }

  template <int Rows, typename T>
  NO_INLINE void mix(Part<T> values, const Block& block, const Block& next, int64_t line) {
    const Pool keys = pools_.keys;
    const int64_t pitch = lines_.pitch, count = block.count, last = next.count - 1;
    alignas(kCacheLine) float scaled[Rows][kMostKeys];
    for (int64_t key = 0; values.scales && key < count; key += kLanes) {
      const Vec scales = values.scales_of(block.scale_words(pools_.values, key));
      UNROLL for (int r = 0; r < Rows; ++r)
          store(&scaled[r][key], load(&weights_[r][key]) * scales);
    }
    const Strided own{values.scales ? scaled[0] : weights_[0], kMostKeys, 1};
    float* sums = lines_.sums + line * pitch + values.first;
    int64_t d = 0;
    auto whole = [&](int64_t key, int v) {
      if (v * kLanes * sizeof(T) % kCacheLine == 0) {
        const uint8_t* wanted = keys.address(next.vectors[std::min(key, last)]);
        const int64_t at = d + v * kLanes;
        prefetch(wanted + (sizeof(T) > 1 ? at * sizeof(T) : keys.byte_of(values.first + at)), 1);
      }
      return load(values.at(block.vectors[key]) + d + v * kLanes);
    };
    auto rest = [&](int64_t key, int) {
      return load_part(values.at(block.vectors[key]) + d, values.count - d);
    };
    for (; Rows <= kDotRows && d + 4 * kLanes <= values.count; d += 4 * kLanes) {
      outer_tile<Rows, 4>(own, whole, count, sums + d, pitch, true);
    }
    for (; d + 2 * kLanes <= values.count; d += 2 * kLanes) {
      outer_tile<Rows, 2>(own, whole, count, sums + d, pitch, true);
    }
    for (; d + kLanes <= values.count; d += kLanes) {
      outer_tile<Rows, 1>(own, whole, count, sums + d, pitch, true);
    }
    if (d < values.count) outer_tile<Rows, 1>(own, rest, count, sums + d, pitch, true);
  }

  // Puts keys side by side that are too few, or lie in more than one page.
  NO_INLINE const uint8_t* copy_of_keys(const Block& block, int64_t key) const {
    thread_local Scratch scratch;
    const int64_t bytes = pools_.keys.vector_bytes();
    auto* copy = reinterpret_cast<uint8_t*>(scratch.floats(kLanes * bytes / sizeof(float)));
    for (int i = 0; i < kLanes; ++i) {
      std::memcpy(copy + i * bytes, pools_.keys.address(block.nearest(key + i)), bytes);
    }
    return copy;
  }

  const Pools& pools_;
  const float* const bias_;  // Null for none.
  Lines& lines_;
  const float scale_;
  alignas(kCacheLine) float weights_[kMostRows][kMostKeys];
};

// Copies a block to `to`, as [count, pitch] in float32.
inline void gather(const Pool& pool, const Block& block, int64_t pitch, float* to) {
  pool.each_part([&](auto part) {
    for (int64_t key = 0; key < block.count; ++key) {
      const int64_t vector = block.vectors[key];
      upcast(part.at(vector), part.count, to + key * pitch + part.first,
             part.scales ? part.scales_of(part.scales[vector] + Bits{})[0] : 1);
    }
  });
}

// For many lines: each has a lane to itself, so its bits do not depend on the others.
template <int Width>
void attend_many(const Blocks& blocks, const Pools& pools, const float* bias, Lines& lines,
                 float scale) {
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
    gather(pools.keys, block, pitch, copy);
    for (int64_t key = 0; key < count; key += kRows) {  // Scores past `count` are never read.
      outer_tile<kRows, Width>({copy + key * pitch, pitch, 1}, query, dim, weights[key], kWide,
                               false);
    }

    // Scaled now, the biased scores need no more of it below.
    const float factor = bias ? 1 : scale;
    for (int64_t key = 0; bias && key < count; ++key) {
      for (float* x = weights[key]; x < weights[key] + kWide; x += kLanes) {
        store(x, load(x) * scale + bias[block.vectors[key]]);
      }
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
            after_first < span ? load(&weights[key][lane]) * factor : splat(-kInfinity);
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

    gather(pools.values, block, pitch, copy);
    for (int64_t d = 0; d < dim; d += kRows) {
      outer_tile<kRows, Width>({copy + d, 1, pitch}, weight, count, sums + d * kWide, kWide, true);
    }
  });
  transpose(sums, kWide, pitch, lines.count, lines.sums, pitch);
}

}  // namespace paged
