// How `batch_memcpy` cuts its copies up.
#pragma once

#include "common.h"

struct Copies {
  VOLLEY_GLOBAL const int64_t* sources;
  VOLLEY_GLOBAL const int64_t* destinations;
  VOLLEY_GLOBAL const int64_t* sizes;
  int64_t count;
  int64_t num_blocks;  // how many to share the bytes among
};

namespace volley {

struct Copy {
  int64_t source, destination, size;

  VOLLEY_DEVICE bool overlaps() const {
    return source < destination + size && destination < source + size;
  }

  // Tiles may move at once. A copy that overlaps itself is one, since its bytes must move in order.
  VOLLEY_DEVICE int64_t num_tiles(int64_t bytes) const {
    return size <= 0 ? 0 : overlaps() ? 1 : ceil_div(size, bytes);
  }
  VOLLEY_DEVICE Copy tile(int64_t index, int64_t bytes) const {
    return overlaps() ? *this : part(index * bytes, bytes);
  }

  // Steps move one after another, in an order where none reads what an earlier one wrote.
  VOLLEY_DEVICE Copy step(int64_t index, int64_t bytes) const {
    return part((destination > source ? ceil_div(size, bytes) - 1 - index : index) * bytes, bytes);
  }

  VOLLEY_DEVICE Copy part(int64_t at, int64_t bytes) const {
    return {source + at, destination + at, least(bytes, size - at)};
  }
};

}  // namespace volley
