// The instructions of csrc/amx.h in plain C++, after Intel's description of them. Whatever faults there aborts here.
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#define UPWELL_AMX_MODEL

struct ModelTile { int rows, bytes; uint8_t data[16][64]; };
inline thread_local ModelTile model_tiles[8];

inline ModelTile& configured(int tile) {
  if (model_tiles[tile].rows == 0) std::abort();
  return model_tiles[tile];
}

inline void release_tiles() { std::memset(model_tiles, 0, sizeof model_tiles); }

inline void configure_tiles(const void* shapes) {
  const uint8_t* byte = (const uint8_t*)shapes;
  for (int i = 0; i < 64; i++)
    if (bool is_shape = (i >= 16 && i < 32) || (i >= 48 && i < 56); !is_shape && byte[i] != (i == 0)) std::abort();
  release_tiles();
  for (int i = 0; i < 8; i++) {
    ModelTile& tile = model_tiles[i];
    tile.rows = byte[48 + i], tile.bytes = byte[16 + 2 * i] | byte[17 + 2 * i] << 8;
    if (tile.rows > 16 || tile.bytes > 64 || !tile.rows != !tile.bytes) std::abort();
  }
}

template <int kTile> void zero_tile() { std::memset(configured(kTile).data, 0, 16 * 64); }

template <int kTile> void load_tile(const void* from, int64_t stride) {
  ModelTile& tile = configured(kTile);
  for (int row = 0; row < tile.rows; row++) std::memcpy(tile.data[row], (const char*)from + row * stride, tile.bytes);
}

template <int kTile> void store_tile(void* to, int64_t stride) {
  ModelTile& tile = configured(kTile);
  for (int row = 0; row < tile.rows; row++) std::memcpy((char*)to + row * stride, tile.data[row], tile.bytes);
}

// Calls add(sum, a, b, depth) for each sum, with its row of A and the top of its column of B.
template <class Sum, int kC, int kA, int kB, class Add> void for_each_sum(Add add) {
  static_assert(kC != kA && kC != kB && kA != kB);
  ModelTile &c = configured(kC), &a = configured(kA), &b = configured(kB);
  if (c.rows != a.rows || c.bytes != b.bytes || a.bytes != 4 * b.rows || c.bytes % 4) std::abort();
  for (int row = 0; row < c.rows; row++)
    for (int at = 0; at < c.bytes; at += 4) add(*(Sum*)(c.data[row] + at), a.data[row], b.data[0] + at, b.rows);
}

template <int kC, int kA, int kB> __attribute__((noinline)) void dot_byte_tiles() {
  for_each_sum<uint32_t, kC, kA, kB>([](uint32_t& sum, const uint8_t* a, const uint8_t* b, int depth) {
    for (int k = 0; k < depth; k++)
      for (int i = 0; i < 4; i++) sum += int8_t(a[4 * k + i]) * b[64 * k + i];
  });
}

inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }

inline float widened(const uint8_t* bfloat) {
  uint32_t bits = uint32_t(*(const uint16_t*)bfloat) << 16;
  return flushed(*(float*)&bits);
}

template <int kC, int kA, int kB> __attribute__((noinline)) void dot_bfloat_tiles() {
  for_each_sum<float, kC, kA, kB>([](float& sum, const uint8_t* a, const uint8_t* b, int depth) {
    float even = 0, odd = 0;
    for (int k = 0; k < depth; k++) {
      even = flushed(even + widened(a + 4 * k) * widened(b + 64 * k));
      odd = flushed(odd + widened(a + 4 * k + 2) * widened(b + 64 * k + 2));
    }
    sum = flushed(flushed(sum) + flushed(even + odd));
  });
}
