// Helpers that load stored elements as vectors of doubles. Highway includes this file once per instruction set.
#if defined(RANKDIFF_LANES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKDIFF_LANES_INL
#undef RANKDIFF_LANES_INL
#else
#define RANKDIFF_LANES_INL
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

HWY_BEFORE_NAMESPACE();
namespace rankdiff::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using DoubleTag = hn::ScalableTag<double>;
using Vector = hn::Vec<DoubleTag>;
constexpr DoubleTag double_tag;
constexpr hn::Rebind<float, DoubleTag> float_tag;
constexpr hn::Rebind<uint32_t, DoubleTag> uint32_tag;
constexpr hn::Rebind<uint16_t, DoubleTag> uint16_tag;

HWY_INLINE int64_t get_lane_count() { return static_cast<int64_t>(hn::Lanes(double_tag)); }

// Loads and stores a full vector.
struct FullLanes {
  template <class Tag>
  HWY_INLINE hn::Vec<Tag> load(Tag tag, const void* elements, int64_t index) const {
    return hn::LoadU(tag, static_cast<const hn::TFromD<Tag>*>(elements) + index);
  }
  HWY_INLINE void store(Vector vector, double* values) const { hn::StoreU(vector, double_tag, values); }
  HWY_INLINE auto get_mask() const { return hn::FirstN(double_tag, hn::Lanes(double_tag)); }
};

// Loads and stores the last `count` elements of an array. Loads are padded with zeros.
struct PartialLanes {
  int64_t count;

  template <class Tag>
  HWY_INLINE hn::Vec<Tag> load(Tag tag, const void* elements, int64_t index) const {
    using Element = hn::TFromD<Tag>;
    Element padded[hn::MaxLanes(double_tag)] = {};
    std::memcpy(padded, static_cast<const char*>(elements) + index * sizeof(Element), count * sizeof(Element));
    return hn::LoadU(tag, padded);
  }
  HWY_INLINE void store(Vector vector, double* values) const {
    double padded[hn::MaxLanes(double_tag)];
    hn::StoreU(vector, double_tag, padded);
    std::copy_n(padded, count, values);
  }
  HWY_INLINE auto get_mask() const { return hn::FirstN(double_tag, count); }
};

// Calls step(lanes, index) for each vector of an array of `count` elements. Declare `step` with RANKDIFF_STEP.
template <class Step>
HWY_INLINE void for_each_vector(int64_t count, Step step) {
  int64_t index = 0;
  for (; index + get_lane_count() <= count; index += get_lane_count()) step(FullLanes(), index);
  if (index < count) step(PartialLanes{count - index}, index);
}

#undef RANKDIFF_STEP
#define RANKDIFF_STEP HWY_ATTR __attribute__((always_inline))

HWY_INLINE double sum_lanes(Vector vector) { return hn::GetLane(hn::SumOfLanes(double_tag, vector)); }
HWY_INLINE double get_min_lane(Vector vector) { return hn::GetLane(hn::MinOfLanes(double_tag, vector)); }
HWY_INLINE double get_max_lane(Vector vector) { return hn::GetLane(hn::MaxOfLanes(double_tag, vector)); }

}  // namespace rankdiff::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
