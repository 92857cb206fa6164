#pragma once

#include <string_view>

namespace rankdiff {

std::string_view get_version();

}  // namespace rankdiff
