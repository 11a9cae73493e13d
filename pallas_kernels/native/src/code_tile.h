// The register tile that multiplies a few queries by keys in int8 or int4.
//
// Each key has a lane to itself. Transposing bytes costs a quarter of what floats would, and less
// than the sums across lanes that `dot_tile` needs.
#pragma once

#include "columns.h"
#include "scaled.h"

namespace paged {

constexpr int kPieceBytes = 16;  // Of each key, that are transposed at once.

// Returns the `nth` code of each lane's word, times 2^(32 - Width).
template <int Width>
INLINE Vec code_at(Bits words, int nth) {
#if defined(__AVX512F__)
  if (Width == 4) return nibble_levels(words >> 4 * nth, 0x1p28f);
#endif
#if defined(__AVX2__)
  if (Width == 8) {  // One shuffle puts a byte at the top of its word, with zeros below.
    const Ints places = (lane_numbers() % 4 * 4 + nth) << 24 | 0x808080;
#if defined(__AVX512F__)
    return to_floats((Ints)_mm512_shuffle_epi8((__m512i)words, (__m512i)places));
#else
    return to_floats((Ints)_mm256_shuffle_epi8((__m256i)words, (__m256i)places));
#endif
  }
#endif
  return to_floats((Ints)(words << (32 - Width * (nth + 1)) & ~0u << (32 - Width)));
}

// c[r][0] + c[r][1] = a[r] . the codes of each lane's key, whose bytes are whole pieces.
// In int4 those two are the sums over each half. `meanwhile` is called for each piece.
template <int Rows, int Width, typename F>
INLINE void code_tile(const float* a, int64_t a_pitch, Column keys, Vec (&c)[Rows][2],
                      F meanwhile) {
  const int64_t bytes = keys.row_bytes;
  Vec acc[Rows][2] = {};
  for (int64_t at = 0; at < bytes; at += kPieceBytes) {
    meanwhile();
    const std::array<Bits, 4> words = keys.words<4>(at);
    UNROLL for (int word = 0; word < 4; ++word) {
      UNROLL for (int nth = 0; nth < 32 / Width; ++nth) {
        const int64_t d = at + 4 * word + (Width == 8 ? nth : nth / 2 + nth % 2 * bytes);
        const Vec codes = code_at<Width>(words[word], nth);
        UNROLL for (int r = 0; r < Rows; ++r) {
          acc[r][nth % 2] = multiply_add(splat(a[r * a_pitch + d]), codes, acc[r][nth % 2]);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int i = 0; i < 2; ++i) c[r][i] = acc[r][i] * (1.f / (1 << (32 - Width)));
  }
}

}  // namespace paged
