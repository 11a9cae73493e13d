// Working memory that a thread keeps from one call to the next.
#pragma once

#include <memory>
#include <new>

#include "simd.h"

namespace paged {

class Scratch {
 public:
  // Room for `count` floats, aligned to a cache line. It holds anything, and ends the last loan.
  float* floats(int64_t count) {
#ifdef __SANITIZE_ADDRESS__
    capacity_ = -1;  // Spare room would hide an overrun.
#endif
    if (count > capacity_) {
      capacity_ = -1;
      data_.reset();
      data_.reset(static_cast<float*>(::operator new(count * sizeof(float), kAlignment)));
      capacity_ = count;
    }
    return data_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(float* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<float, Free> data_;
  int64_t capacity_ = -1;
};

}  // namespace paged
