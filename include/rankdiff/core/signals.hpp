#pragma once

namespace rankdiff {

// Installs handlers for the termination signals of schedulers and users, which remove partial outputs and exit with
// status 2. Every process of a job receives the signal, so set `prints_message` in only one of them.
void install_signal_handlers(bool prints_message);

}  // namespace rankdiff
