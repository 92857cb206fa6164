#pragma once

#include "rankdiff/analysis/classify/step.hpp"

// The parts of classify_step. Each check_ function returns the origins that it finds.
namespace rankdiff {

// step_gradients.cpp

// Each work item accepts any gradient scale that the layouts explain, but all those of one step must be equal.
std::vector<Origin> check_gradient_scale(const StepData& data);

// step_weights.cpp

// Finds weights whose replicas differ.
std::vector<Origin> check_replica_weights(const StepData& data);
// Finds weight drift that round-off cannot explain.
std::vector<Origin> check_weight_drift(const StepData& data, const StepContext& context, const StepHistory& history);

// Finds the weights that are further apart than the previous step left them.
std::vector<Origin> check_weight_continuity(const StepData& data, const StepContext& context,
                                            const StepHistory& history);

// step_spikes.cpp

// Finds the first value that jumps against its history. Appends this step's values to `histories`.
std::optional<Origin> check_spikes(const StepData& data, const StepContext& context, ValueHistories& histories);

// step_ranks.cpp

// Adds to `stopped_ranks` the ranks of `side` that recorded fewer passes than they should have.
void find_incomplete_ranks(const StepRun& run, Side side, std::set<RankOfSide>& stopped_ranks);
// Checks the communications that span work items. Adds the ranks that never reached one to `stopped_ranks`.
std::vector<Origin> check_collectives(const StepData& data, const StepContext& context, Side side,
                                      std::set<RankOfSide>& stopped_ranks);
// Finds the ranks of which some calls could not be compared.
std::vector<Limitation> find_step_gaps(const StepData& data, const StepContext& context);

// step_origins.cpp

// Merges the checks' `findings` with the work items' origins, orders them causally, and separates the inherited ones.
// Sets the origins and the amendments of `result`.
void resolve_origins(const StepData& data, const StepContext& context, const StepHistory& history,
                     std::vector<Origin> findings, StepResult& result);

}  // namespace rankdiff
