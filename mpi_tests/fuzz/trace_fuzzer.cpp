// The input is a trace.npz, whose checksums need not be right. It is merged as both stages of a pipeline, and matched
// with itself as a run of one rank.
#include "../support/whole_step.hpp"
#include "../support/zip_checksums.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/import/native/trace.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace rankdiff;
  static const Rules rules = get_default_rules();
  std::string archive(reinterpret_cast<const char*>(data), size);
  test::repair_zip_checksums(archive);
  try {
    const Trace trace = parse_trace(archive, rules);
    const RankGraph first_stage = build_trace_graph(trace, 0, rules);
    test::WholeStepMatch({first_stage, build_trace_graph(trace, 1, rules)}, {first_stage}, rules);
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
