// The matmul of rounded activations with quantised weights, in integer instructions.
//
// Each lane has a row of weights, and each pair of activations is broadcast to all of them. A block
// sums exactly in 32 bits, and floats enter once a block. One row of activations takes the weights
// straight from registers. More share a panel of them, unpacked into the L1 cache. Both ways have
// the same integers and the same float operations, so a row's bits never depend on the others.
#pragma once

#include "matrix.h"
#include "rounding.h"
#include "scratch.h"
#include "tiles.h"

namespace paged {

// The first and third of four codes, and then the second and fourth.
template <typename Block>
INLINE std::array<Pairs, 2> as_pairs(Bits codes) {
  keep_in_register(codes);  // Or GCC unpacks them anew for each pair.
  const UnsignedPairs x = (UnsignedPairs)codes;
  if constexpr (Block::kSignedCodes) return {(Pairs)(x << 8) >> 8, (Pairs)x >> 8};
  return {(Pairs)(x & 255), (Pairs)(x >> 8)};
}

// The products of a span of activations with `blocks` blocks of each row at `w`, in steps.
template <typename Block>
INLINE Vec lone_span(const RoundedSpan& x, Column w, int blocks, Prefetcher& ahead) {
  constexpr int kGroup = Block::kGroup, kGroups = Block::kWeights / kGroup;
  const int16_t* codes = x.codes;
  const float* code_sums = x.sums + RoundedSpan::first_sum(kGroup);
  Vec steps{};
  for (int b = 0; b < (Block::kWeights == kSpan ? 1 : blocks); ++b) {
    const Block block(w);
    Ints dot{};
    UNROLL for (int g = 0; g < kGroups; ++g) {
      ahead.fetch<kLanes * Block::kBytes / kGroups>();
      PairSum sum;
      UNROLL for (int i = g * kGroup / 4; i < (g + 1) * kGroup / 4; ++i) {
        const auto [even, odd] = as_pairs<Block>(block.codes(i));
        sum.add(even, splat_pair(codes + 4 * i));
        sum.add(odd, splat_pair(codes + 4 * i + 2));
      }
      Ints group = sum.total();
      if constexpr (Block::kZero) group -= Block::kZero * int32_t(code_sums[g]);
      if constexpr (Block::kHasScales) group *= block.scale(g);
      dot += group;
    }
    steps = multiply_add(to_floats(dot), block.factor(), steps);
    if constexpr (Block::kOffsets > 0) {
      UNROLL for (int g = 0; g < kGroups; ++g) {
        steps = multiply_add(block.offset(g), splat(code_sums[g]), steps);
      }
    }
    w.first_row += Block::kBytes, codes += Block::kWeights, code_sums += kGroups;
  }
  return steps;
}

// The products of one row of activations with the kLanes rows of weights at `w`.
template <typename Block>
NO_INLINE Vec lone_row(const RoundedSpan* x, Column w, int64_t depth) {
  Prefetcher ahead(w.first_row, kLanes * w.row_bytes);
  Vec total{};
  for (int64_t k = 0; k < depth; k += kSpan, ++x) {
    const int blocks = std::min<int64_t>(kSpan, depth - k) / Block::kWeights;
    total = multiply_add(lone_span<Block>(*x, w, blocks, ahead), splat(x->step), total);
    w.first_row += blocks * Block::kBytes;
  }
  return total;
}

constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;
// Of activations. NEON has as many registers as AVX-512, but each of its sums takes two.
constexpr int kTileRows = kLanes == 16 ? 8 : 6;

// A span of kPanelRows rows of weights, unpacked.
struct Panel {
  Pairs weights[kSpan / 2][kPanelVectors];  // Each is `(code - kZero) * scale`.
  Vec factors[kSpan / 32][kPanelVectors];   // By block,
  Vec offsets[kSpan / 16][kPanelVectors];   // and by group.
  int blocks, block_weights, block_offsets, group_weights;
};

// Fills vector `v` of the panel from the rows at `w`.
template <typename Block>
NO_INLINE void unpack(Column w, Panel& panel, int v, Prefetcher& ahead) {
  constexpr int kGroup = Block::kGroup;
  for (int k = 0; k < panel.blocks * Block::kWeights;
       k += Block::kWeights, w.first_row += Block::kBytes) {
    const Block block(w);
    auto* weights = panel.weights + k / 2;
    panel.factors[k / Block::kWeights][v] = block.factor();
    UNROLL for (int g = 0; g < Block::kWeights / kGroup; ++g) {
      if (g * kGroup % 32 == 0) ahead.step();
      Pairs scale = Pairs{} + 1;
      if constexpr (Block::kHasScales) {
        const Bits once = (Bits)block.scale(g);
        scale = (Pairs)(once << 16 | (once & 0xffff));
      }
      if constexpr (Block::kOffsets) panel.offsets[k / kGroup + g][v] = block.offset(g);
      UNROLL for (int i = g * kGroup / 4; i < (g + 1) * kGroup / 4; ++i) {
        const auto [even, odd] = as_pairs<Block>(block.codes(i));
        weights[2 * i][v] = (even - Block::kZero) * scale;
        weights[2 * i + 1][v] = (odd - Block::kZero) * scale;
      }
    }
  }
}

using PanelTotals = Vec[kPanelVectors];  // Of one row of activations.

// Adds the products of `Rows` rows of activations with the panel.
template <int Rows>
NO_INLINE void panel_tile(const RoundedSpan* x, const Panel& panel, PanelTotals* totals,
                          Prefetcher& ahead) {
  Prefetcher next_tile(x, Rows * sizeof(RoundedSpan));
  Vec steps[Rows][kPanelVectors];
  UNROLL for (int m = 0; m < Rows; ++m) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) steps[m][v] = Vec{};
  }
  for (int64_t block = 0, pair = 0, group = 0; block < panel.blocks; ++block) {
    keep_in_memory(steps);  // The sums need every register.
    PairSum sums[Rows][kPanelVectors];
    for (int run = 0; run < panel.block_weights; run += 32) {
      ahead.step();
      next_tile.fetch<Rows * sizeof(RoundedSpan) * 32 / kSpan>();
      for (int i = 0; i < 16; ++i, ++pair) {
        UNROLL for (int m = 0; m < Rows; ++m) {
          const Pairs codes = splat_pair(x[m].codes + 2 * pair);
          UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            sums[m][v].add(panel.weights[pair][v], codes);
          }
        }
      }
    }
    keep_in_memory(steps);
    UNROLL for (int m = 0; m < Rows; ++m) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        steps[m][v] =
            multiply_add(to_floats(sums[m][v].total()), panel.factors[block][v], steps[m][v]);
      }
    }
    for (int g = 0; g < panel.block_offsets; ++g, ++group) {
      const int64_t at = RoundedSpan::first_sum(panel.group_weights) + group;
      UNROLL for (int m = 0; m < Rows; ++m) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          steps[m][v] = multiply_add(panel.offsets[group][v], splat(x[m].sums[at]), steps[m][v]);
        }
      }
    }
  }
  UNROLL for (int m = 0; m < Rows; ++m) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      totals[m][v] = multiply_add(steps[m][v], splat(x[m].step), totals[m][v]);
    }
  }
}

// Adds the products of the activations that are NaN or infinite, as float arithmetic has them.
// Beside those, the finite ones of their span change nothing.
inline void add_non_finite(const float* x, const Panel& panel, PanelTotals& totals) {
  for (int k = 0; k < panel.blocks * panel.block_weights; ++k) {
    if (std::isfinite(x[k])) continue;
    const int place = swap_middle(k);
    for (int v = 0; v < kPanelVectors; ++v) {
      const Bits pair = (Bits)panel.weights[place / 2][v];
      const Ints code = (Ints)(place % 2 ? pair : pair << 16) >> 16;
      Vec weight = to_floats(code) * panel.factors[k / panel.block_weights][v];
      if (panel.block_offsets) weight += panel.offsets[k / panel.group_weights][v];
      totals[v] += weight * x[k];
    }
  }
}

inline void multiply_panel(const RoundedSpan* x, int64_t rows, const Panel& panel,
                           PanelTotals* totals, Prefetcher& ahead) {
  for (int m = 0, left = ceil_div(rows, kTileRows); left > 0; --left) {
    const int height = (rows - m + left - 1) / left;  // Even heights leave no tile that is short.
    with_constant<kTileRows>(
        height, [&](auto tile_rows) { panel_tile<tile_rows()>(x + m, panel, totals + m, ahead); });
    m += height;
  }
  for (int64_t m = 0; m < rows; ++m) {
    if (x[m].unrounded) add_non_finite(x[m].unrounded, panel, totals[m]);
  }
}

// Quantised weights, and any number of rows. See `multiply` for what a method has.
struct InIntegers {
  static constexpr int64_t kPackedRows = 1, kBlockRows = 256, kStripRows = 64;
  static constexpr int64_t kCachedFloats = 1 << 16;
  int weight_bound;  // Of the matrices' type of block.

  // A block of rows is packed as [spans, rows].
  static int64_t packed_floats(int64_t rows, int64_t depth) {
    return rows * ceil_div(depth, kSpan) * sizeof(RoundedSpan) / sizeof(float);
  }

  void pack(const float* x, int64_t rows, int64_t depth, int64_t m, float* packed) const {
    auto* to = reinterpret_cast<RoundedSpan*>(packed) + m;
    for (int64_t k = 0; k < depth; k += kSpan, to += rows) {
      round_span(x + m * depth + k, std::min<int64_t>(kSpan, depth - k), weight_bound, *to);
    }
  }

  static void run(const float* packed, int64_t rows, const Strip& strip) {
    with_block_type(strip.w.kind, [&](auto named) {
      run<typename decltype(named)::Type>(reinterpret_cast<const RoundedSpan*>(packed), rows,
                                          strip);
    });
  }

 private:
  template <typename Block>
  static void run(const RoundedSpan* x, int64_t rows, const Strip& strip) {
    const int64_t depth = strip.w.depth, panels = ceil_div(strip.w.rows, kPanelRows);
    const Column w{whole_panels(strip.w), strip.w.row_bytes};
    thread_local Scratch scratch;
    float* room = scratch.floats(panels * rows * kPanelRows);
    auto* totals = reinterpret_cast<PanelTotals*>(room);  // As [panels, rows].
    auto is_rounded = [](const RoundedSpan& span) { return !span.unrounded; };
    if (rows == 1 && std::all_of(x, x + ceil_div(depth, kSpan), is_rounded)) {
      for (int64_t n = 0; n < strip.w.rows; n += kLanes) {
        store(room + n, lone_row<Block>(x, w.down(n), depth));
      }
    } else {
      // Activations that outgrow the L2 cache are fetched once for all the strip's panels.
      const bool are_cached = packed_floats(rows, depth) <= kCachedFloats;
      const int64_t together = are_cached ? 1 : panels;
      for (int64_t p = 0; p < panels; p += together) {
        through_panels<Block>(x, rows, w.down(p * kPanelRows), together, depth, totals + p * rows);
      }
    }
    write_totals(totals, rows, strip);
  }

  static void write_totals(const PanelTotals* totals, int64_t rows, const Strip& strip) {
    const int64_t whole = strip.w.rows / kPanelRows, rest = strip.w.rows % kPanelRows;
    const int64_t lead = 8 * strip.y_pitch * sizeof(float);
    for (int64_t m = 0; m < rows; ++m) {
      float* y = strip.y + m * strip.y_pitch;
      prefetch(reinterpret_cast<uintptr_t>(y) + lead, strip.w.rows * sizeof(float));
      for (int64_t p = 0; p < whole; ++p, y += kPanelRows) {
        std::memcpy(y, totals[p * rows + m], sizeof(PanelTotals));
      }
      if (rest) std::memcpy(y, totals[whole * rows + m], rest * sizeof(float));
    }
  }

  // Each span of the activations meets all these panels before the next span comes.
  template <typename Block>
  static void through_panels(const RoundedSpan* x, int64_t rows, Column w, int64_t panels,
                             int64_t depth, PanelTotals* totals) {
    std::memset(totals, 0, panels * rows * sizeof(PanelTotals));
    const int64_t tiles = ceil_div(rows, kTileRows), panel_bytes = kPanelRows * w.row_bytes;
    Prefetcher ahead(w.first_row, panels * panel_bytes);
    ahead.spread(panel_bytes, (kPanelVectors + tiles) * depth / 32);
    Panel panel;
    panel.block_weights = Block::kWeights, panel.block_offsets = Block::kOffsets;
    panel.group_weights = Block::kGroup;
    for (int64_t k = 0; k < depth; k += kSpan, x += rows) {
      panel.blocks = std::min<int64_t>(kSpan, depth - k) / Block::kWeights;
      for (int64_t p = 0; p < panels; ++p) {
        for (int v = 0; v < kPanelVectors; ++v) {
          unpack<Block>(w.down(p * kPanelRows + v * kLanes), panel, v, ahead);
        }
        multiply_panel(x, rows, panel, totals + p * rows, ahead);
      }
      w.first_row += panel.blocks * Block::kBytes;
    }
  }

  // The rows themselves if they fill whole panels, and else a copy of them with zeros after it.
  static const uint8_t* whole_panels(const Matrix& w) {
    if (w.rows % kPanelRows == 0) return w.data;
    thread_local Scratch scratch;
    const int64_t bytes = round_up(w.rows, kPanelRows) * w.row_bytes, used = w.rows * w.row_bytes;
    auto* copy = reinterpret_cast<uint8_t*>(scratch.floats(ceil_div(bytes, sizeof(float))));
    std::memcpy(copy, w.data, used);
    std::memset(copy + used, 0, bytes - used);
    return copy;
  }
};

}  // namespace paged
