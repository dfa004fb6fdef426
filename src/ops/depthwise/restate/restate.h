// Passes that a planner refuses or takes poorly, restated as copies and passes that it takes well.
#pragma once

#include "ops/depthwise/forms.h"

namespace chanwise::depthwise {

/// The planner's own verdict on a pass that is not transposed, with the best restatement ahead if that is faster.
Verdict with_restatement(Verdict own, Planner plan, Forms forms, const Depthwise& problem, const Request& request);

}  // namespace chanwise::depthwise
