// Every operator, for code that visits a Problem.
#pragma once

#include "ops/correlation/problem.h"
#include "ops/depthwise/causal/problem.h"
#include "ops/depthwise/problem.h"
#include "ops/mixing/problem.h"
#include "ops/remap/problem.h"
