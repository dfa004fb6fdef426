// What a batch norm works out for each channel, between its passes over the images. Both back ends run this.
//
// Each term that cancels a large mean is computed from the factor as it is stored, so that rounding that does no harm.
#pragma once

namespace chanwise::norm {

// The rows of the moments, and those of a correction.
inline constexpr int mean_row = 0, inverse_row = 1, scale_row = 2, shift_row = 3;
inline constexpr int slope_row = 0, offset_row = 1;

template <class Sum>
struct ChannelMoments {
  Sum rows[4];

  /// `inverse` is that of the standard deviation.
  static constexpr ChannelMoments of(double mean, double inverse, double weight, double bias) {
    const auto scale = static_cast<Sum>(weight * inverse);
    return {{static_cast<Sum>(mean), static_cast<Sum>(inverse), scale, static_cast<Sum>(bias - mean * scale)}};
  }
};

template <class Sum>
struct ChannelCorrection {
  Sum rows[2];

  /// From the sums of the gradient and of its products with the input's distance from the mean. `per_value`
  /// is one over the number of their terms.
  static constexpr ChannelCorrection of(const ChannelMoments<Sum>& moments, double sum, double centered,
                                        double per_value) {
    const double inverse = moments.rows[inverse_row], mean = moments.rows[mean_row];
    const double share = -moments.rows[scale_row] * per_value;
    const auto slope = static_cast<Sum>(share * inverse * inverse * centered);
    return {{slope, static_cast<Sum>(share * sum - slope * mean)}};
  }
};

/// What the run has given holds for every norm that moves its statistics at all. 0 stands for nothing.
constexpr double momentum_of(double own, double given) { return own != 0 && given != 0 ? given : own; }

/// A running statistic after a batch.
constexpr double moved_towards(double running, double batch, double momentum) {
  return (1 - momentum) * running + momentum * batch;
}

}  // namespace chanwise::norm
