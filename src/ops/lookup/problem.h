// What the plan layer and the planners need to know about the lookups and their pyramid.
#pragma once

#include <array>
#include <span>

#include "chanwise/lookup.h"
#include "ops/lookup/definition.h"
#include "ops/lookup/vector/kernels.h"
#include "ops/operator.h"

namespace chanwise {

void validate(const Pyramid& problem);
void validate(const Lookup& problem);
void validate(const VolumeLookup& problem);

// These take a valid problem.
Work work_of(const Pyramid& problem);
Work work_of(const Lookup& problem);
Work work_of(const VolumeLookup& problem);
std::span<const Algorithm<Pyramid>> algorithms_for(const Pyramid& problem);
std::span<const Algorithm<Lookup>> algorithms_for(const Lookup& problem);
std::span<const Algorithm<VolumeLookup>> algorithms_for(const VolumeLookup& problem);

namespace lookup {

inline bool pools(const Pyramid& problem) { return !problem.backward; }
inline bool unpools(const Pyramid& problem) { return problem.backward; }
inline bool is_forward(const Lookup& problem) {
  return !problem.first_gradient && !problem.pyramid_gradient && !problem.coords_gradient;
}
inline bool samples(const VolumeLookup& problem) { return !problem.volume_gradient && !problem.coords_gradient; }

inline constexpr auto pyramid_roles = std::to_array<Role<Pyramid>>({
    {"input", field<&Pyramid::input>, {.batch = true, .channel = true}, unpools},
    {"output", field<&Pyramid::output>, {.batch = true, .channel = true}, pools},
});
inline constexpr Slot image_slot = slot_of(pyramid_roles, "input");
inline constexpr Slot levels_slot = slot_of(pyramid_roles, "output");

inline constexpr auto roles = std::to_array<Role<Lookup>>({
    {"first", field<&Lookup::first>, {.batch = true}},
    {"pyramid", field<&Lookup::pyramid>, {.batch = true}},
    {"coords", field<&Lookup::coords>, {.batch = true}},
    {"output", field<&Lookup::output>, {.batch = true}, is_forward},
    {"grad_first", field<&Lookup::first_gradient>, {.batch = true}, always},
    {"grad_pyramid", field<&Lookup::pyramid_gradient>, {.batch = true}, always},
    {"grad_coords", field<&Lookup::coords_gradient>, {.batch = true}, always},
});
inline constexpr Slot first_slot = slot_of(roles, "first");
inline constexpr Slot pyramid_slot = slot_of(roles, "pyramid");
inline constexpr Slot coords_slot = slot_of(roles, "coords");
inline constexpr Slot output_slot = slot_of(roles, "output");
inline constexpr Slot first_gradient_slot = slot_of(roles, "grad_first");
inline constexpr Slot pyramid_gradient_slot = slot_of(roles, "grad_pyramid");
inline constexpr Slot coords_gradient_slot = slot_of(roles, "grad_coords");

namespace volume {

inline constexpr auto roles = std::to_array<Role<VolumeLookup>>({
    {"volume", field<&VolumeLookup::volume>, {.batch = true}},
    {"coords", field<&VolumeLookup::coords>, {.batch = true}},
    {"output", field<&VolumeLookup::output>, {.batch = true}, samples},
    {"grad_volume", field<&VolumeLookup::volume_gradient>, {.batch = true}, always},
    {"grad_coords", field<&VolumeLookup::coords_gradient>, {.batch = true}, always},
});
inline constexpr Slot volume_slot = slot_of(roles, "volume");
inline constexpr Slot coords_slot = slot_of(roles, "coords");
inline constexpr Slot output_slot = slot_of(roles, "output");
inline constexpr Slot volume_gradient_slot = slot_of(roles, "grad_volume");
inline constexpr Slot coords_gradient_slot = slot_of(roles, "grad_coords");

}  // namespace volume

// These throw if a size or an option is out of range.
Extents extents_of(const Dims& image, std::string_view name);
Levels levels_of(const Dims& height_and_width, std::int64_t count, bool stereo);
Reach reach_of(std::int64_t radius, bool stereo);

PyramidGeometry geometry_of(const Pyramid& problem);
Geometry geometry_of(const Lookup& problem);
VolumeGeometry geometry_of(const VolumeLookup& problem);

/// Whether neighbouring channels lie closer together than neighbouring pixels.
inline bool has_channels_innermost(const View& view) { return layout_like(view) == Layout::channels_last; }

/// The float64 reference. For `magnitudes` it adds the terms that a derivative subtracts.
Schedule reference_for(const Pyramid& problem);
Schedule reference_for(const Lookup& problem, bool magnitudes = false);
Schedule reference_for(const VolumeLookup& problem, bool magnitudes = false);

// In general.cpp.
Verdict plan_general(const Pyramid& problem, const Request& request);
Verdict plan_general(const VolumeLookup& problem, const Request& request);

// In tiled/.
Verdict plan_tiled(const Lookup& problem, const Request& request);
Verdict plan_tiled_split(const Lookup& problem, const Request& request);
Verdict plan_direct(const Lookup& problem, const Request& request);

// In vector/.
Verdict plan_vector(const Target& target, const Pyramid& problem);
Verdict plan_vector(const Target& target, const Lookup& problem);
Verdict plan_vector(const Target& target, const VolumeLookup& problem);

}  // namespace lookup
}  // namespace chanwise
