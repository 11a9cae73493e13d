// A short convolution of each channel along each row. A task has some channels of all the rows.
#pragma once

#include "scratch.h"
#include "state_rows.h"
#include "team.h"
#include "tiles.h"

namespace paged {

class ChannelBlock {
 public:
  static constexpr int64_t kChannels = 256;

  // The block from channel `first`. It borrows the thread's scratch.
  ChannelBlock(const float* weight, int64_t channels, int64_t width, int64_t first)
      : channels_(channels),
        width_(width),
        first_(first),
        count_(std::min(kChannels, channels - first)) {
    thread_local Scratch scratch;
    taps_ = scratch.floats(2 * width * kChannels), ring_ = taps_ + width * kChannels;
    if (count_ < kChannels) std::fill_n(taps_, 2 * width * kChannels, 0.f);
    // The usual width is a constant here, so that the compiler transposes in vectors.
    if (width == 4) {
      read_taps(weight + first * width, 4);
    } else {
      read_taps(weight + first * width, width);
    }
  }

  void run(const StateRow& row, Numbers x, Numbers out) {
    const int64_t kept = width_ - 1;
    for (int64_t i = 0; i < kept; ++i) {
      if (row.source) {
        std::copy_n(row.source + offset(i), count_, input(i));
      } else {
        std::fill_n(input(i), count_, 0.f);
      }
    }
    for (int64_t token = row.first; token < row.end; ++token) {
      if (token + kLead < row.end) {
        prefetch(x.address(offset(token + kLead)), count_ * x.item_bytes());
        prefetch(out.address(offset(token + kLead)), count_ * out.item_bytes());
      }
      x.get(offset(token), count_, input(kept));
      alignas(kCacheLine) float sums[kChannels];
      weigh_inputs(sums);
      out.set(offset(token), count_, sums);
      oldest_ = place(1);
    }
    if (!row.target) return;
    for (int64_t i = 0; i < kept; ++i) std::copy_n(input(i), count_, row.target + offset(i));
  }

 private:
  static constexpr int64_t kLead = 4;  // Tokens. They lie too far apart for the CPU to foresee.

  INLINE void read_taps(const float* __restrict weight, int64_t width) {
    float* __restrict taps = taps_;
    for (int64_t c = 0; c < count_; ++c) {
      for (int64_t i = 0; i < width; ++i) taps[i * kChannels + c] = weight[c * width + i];
    }
  }

  void weigh_inputs(float* to) const {
    constexpr int kVectors = 8;
    for (int64_t c = 0; c < count_; c += kVectors * kLanes) {
      Vec sums[kVectors] = {};
      for (int64_t i = 0; i < width_; ++i) {
        const float *x = input(i) + c, *tap = taps_ + i * kChannels + c;
        UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[v] = multiply_add(load(x + v * kLanes), load(tap + v * kLanes), sums[v]);
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) store(to + c + v * kLanes, sums[v]);
    }
  }

  // Where the block begins in a line of all the channels.
  int64_t offset(int64_t line) const { return line * channels_ + first_; }
  int64_t place(int64_t nth) const { return oldest_ + nth - (oldest_ + nth < width_ ? 0 : width_); }
  float* input(int64_t nth) const { return ring_ + place(nth) * kChannels; }

  const int64_t channels_, width_, first_, count_;
  float *taps_, *ring_;  // The weights and the latest inputs, each as [width, kChannels].
  int64_t oldest_ = 0;   // The place in the ring of the input that meets the first tap.
};

inline void convolve(ffi::ThreadPool threads, Buffer x_in, Buffer weight_in, Buffer pool,
                     Buffer q_indptr, Buffer source, Buffer target, Output result,
                     Output new_pool) {
  const int64_t tokens = extent("x", x_in, 0), channels = extent("x", x_in, 1);
  const int64_t width = extent("weight", weight_in, 1);
  const Numbers x = numbers("x", x_in, {tokens, channels});
  const Numbers out = numbers("the result", *result, {tokens, channels});
  const float* weight = array<ffi::F32>("weight", weight_in, {channels, width});
  array<ffi::F32>("the pool", pool, {extent("the pool", pool, 0), width - 1, channels});
  const auto rows = state_rows(q_indptr, source, target, pool, *new_pool, tokens, tokens);

  clear_padding(rows, tokens, channels, out);
  const int64_t blocks = ceil_div(channels, ChannelBlock::kChannels);
  parallel_for(threads, blocks, 4 * tokens * channels * width, [&](int64_t index) {
    ChannelBlock block(weight, channels, width, index * ChannelBlock::kChannels);
    for (const StateRow& row : rows) block.run(row, x, out);
  });
}

}  // namespace paged
