// The output or the gradients from the definition, for any valid problem.
// Tiles:  thread = one result.
// Limits: none.
#include "ops/correlation/definition.cuh"

namespace chanwise::correlation {

extern "C" __global__ void general_correlation(const __grid_constant__ Sides sides, const Element* first,
                                               const Element* second, Element* volume, Element* first_gradient,
                                               Element* second_gradient) {
  const Geometry& geometry = sides.geometry;
  const Reach& down = geometry.axes[0];
  const Reach& across = geometry.axes[1];
  const i64 threads = i64{block_count()} * thread_count();
  for (i64 next = i64{block_index()} * thread_count() + thread_index();; next += threads) {
    i64 rest = next;
    Pixel at{};
    at.column = take_from(rest, BACKWARD ? across.window.input : across.window.output);
    at.row = take_from(rest, BACKWARD ? down.window.input : down.window.output);
    const i64 layer = take_from(rest, BACKWARD ? geometry.channels : down.patch * across.patch);
    const i64 image = take_from(rest, geometry.images);
    if (rest >= sides.count) return;
    const Formula formula = formula_of(sides, static_cast<int>(rest), first, second, volume);
    if constexpr (BACKWARD) {
      Element* const gradient = formula.side.is_second ? second_gradient : first_gradient;
      store_global(gradient + Formula::offset_of(formula.side.gradient, image, layer, at),
                   narrow<Element>(formula.gradient(image, layer, at)));
    } else {
      const Pixel entry{layer / across.patch, layer % across.patch};
      store_global(volume + formula.offset_of(image, entry, at), narrow<Element>(formula.output(image, entry, at)));
    }
  }
}

}  // namespace chanwise::correlation
