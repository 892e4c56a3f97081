// The contract between GroupNorm's formulas and the groups engine of each back end.
//
//   run_groups(device, pass, shape, inputs, output)             runs a pass over every group of every sample
//   sum_shares(device, shares, rows, channels, first, second)   adds up the rows of a pass's Shares
//   scalars_of(device)                                          a type that loads one float of any dtype
//
// An engine cuts a sample's positions into slices, which it tells pass.cut_into(), and a channel's part of a slice into
// strips; unless the pass's kWeighs is true, a strip may run on into the group's next channels. For each group it calls
//
//   pass.open(place)                          for each channel: its Coefficients, as far as they are known
//   pass.measure(strip, coefficients)         for each strip: three Lanes, from the strip's verbs below
//   pass.widen(count, measured)               for each channel of a strip: Sums, which the engine adds up
//   pass.weigh(place, slice, sums)            for each channel of a slice: its part of the group's Sums
//   pass.close(place, total, coefficients, records)   for each channel; `records` is true once for each group
//   pass.apply(coefficients, inputs...)       for each element: the output
//
//   strip.centre()   the mean of the strip's first elements, at least a 16th of them; this and widen's count
//                    are for a pass whose kCentres is true
//   strip.sum(f)     two sums from zero; f(sums, inputs...) returns them with those inputs added
//
// The cuts depend on a sample's shape and strides alone, so its bits are the same in any batch and at any address.
#pragma once

#include "math/program.h"

namespace rl {

struct GroupShape {
  int64_t samples;
  int64_t channels;
  int64_t positions;
  int64_t groups;
  int64_t group_channels;
  bool channels_last;
};

// Lines are dense: each is a channel or, with channels last, a position. Strides count elements.
template <class T>
struct Lines {
  T* data;
  int64_t sample_stride;
  int64_t line_stride;
  Extent extent;

  RL_ANYWHERE T* at(int64_t sample, int64_t line, int64_t column) const {
    return data + sample * sample_stride + line * line_stride + column;
  }
};

struct GroupPlace {
  int64_t sample;
  int64_t group;
  int64_t channel;
};

struct alignas(16) Sums {
  double first;
  double second;

  RL_ANYWHERE void operator+=(Sums other) {
    first += other.first;
    second += other.second;
  }
};

// Two floats for each channel of each slice of each sample, towards the parameters' gradients.
struct Shares {
  Several<float, 2>* data = nullptr;
  int64_t slices = 0;
};

// A vector of any float dtype, or nothing, whose every address is null.
struct Parameter {
  std::byte* data;
  int64_t stride;  // in bytes
  rl_dtype dtype;

  explicit Parameter(const Tensor& vector)
      : data(vector.bytes()), stride(vector.stride(0) * size_of(vector.dtype)), dtype(vector.dtype) {}
  RL_ANYWHERE std::byte* at(int64_t channel) const { return data + channel * stride; }
};

}  // namespace rl
