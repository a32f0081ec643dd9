// Many copies in one call, cut into pieces so that the threads share even a single large one.
#include <vector>

#include "../shared/copies.h"
#include "common.h"

using volley::Copy;

namespace {

constexpr int64_t kPieceBytes = 1 << 20;

// `copies` is sorted by destination.
bool any_clash(const std::vector<Copy>& copies) {
  for (size_t i = 1; i < copies.size(); ++i)
    if (copies[i - 1].destination + copies[i - 1].size > copies[i].destination) return true;
  for (const Copy& reader : copies) {
    auto writer = std::partition_point(copies.begin(), copies.end(), [&](const Copy& copy) {
      return copy.destination + copy.size <= reader.source;
    });
    for (; writer != copies.end() && writer->destination < reader.source + reader.size; ++writer)
      if (&*writer != &reader) return true;
  }
  return false;
}

}  // namespace

const char* volley_batch_memcpy(const int64_t* sources, const int64_t* destinations,
                                const int64_t* sizes, int64_t count) {
  std::vector<Copy> copies, pieces;
  for (int64_t i = 0; i < count; ++i) {
    if (sizes[i] < 0) return "a size is negative";
    if (sizes[i] > 0) copies.push_back({sources[i], destinations[i], sizes[i]});
  }
  std::sort(copies.begin(), copies.end(),
            [](const Copy& a, const Copy& b) { return a.destination < b.destination; });
  if (any_clash(copies)) return "a copy writes what another reads or writes";

  int64_t total = 0;
  for (const Copy& copy : copies) {
    for (int64_t i = 0; i < copy.num_tiles(kPieceBytes); ++i)
      pieces.push_back(copy.tile(i, kPieceBytes));
    total += copy.size;
  }
#pragma omp parallel for schedule(guided) if (total > kPieceBytes)
  for (size_t i = 0; i < pieces.size(); ++i)
    std::memmove(reinterpret_cast<void*>(pieces[i].destination),
                 reinterpret_cast<const void*>(pieces[i].source), pieces[i].size);
  return nullptr;
}
