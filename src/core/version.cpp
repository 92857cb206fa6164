#include "rankdiff/core/version.hpp"

namespace rankdiff {

std::string_view get_version() { return RANKDIFF_VERSION; }

}  // namespace rankdiff
