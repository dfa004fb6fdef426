// AMD's run-time compiler.
#pragma once

#include <string>

#include "runtime/rtc.h"

namespace chanwise::hip {

/// For an architecture such as gfx90a. If there is no hipRTC, a CannotCompile says what to install.
const Rtc& hiprtc_for(const std::string& architecture);

}  // namespace chanwise::hip
