#include "rankdiff/core/signals.hpp"

#include <unistd.h>

#include <csignal>
#include <string_view>

#include "rankdiff/core/output_file.hpp"

namespace rankdiff {
namespace {

volatile std::sig_atomic_t should_print_message = 0;

void handle_termination_signal(int signal) {
  remove_partial_outputs();
  const std::string_view message = signal == SIGINT ? "rankdiff: interrupted; no result was written\n"
                                                    : "rankdiff: terminated by a signal; no result was written\n";
  if (should_print_message != 0) [[maybe_unused]]
    const ssize_t ignored = write(STDERR_FILENO, message.data(), message.size());
  _exit(2);
}

}  // namespace

void install_signal_handlers(bool prints_message) {
  should_print_message = prints_message ? 1 : 0;
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGXCPU, SIGUSR1, SIGUSR2}) {
    // Keep SIGHUP ignored under `nohup`.
    if (std::signal(signal, handle_termination_signal) == SIG_IGN && signal == SIGHUP) std::signal(signal, SIG_IGN);
  }
  // A closed pipe, as with `head`, must not terminate the process before it writes the result.
  std::signal(SIGPIPE, SIG_IGN);
  // Exceeding the file size limit then causes a write error, whose message names the file.
  std::signal(SIGXFSZ, SIG_IGN);
}

}  // namespace rankdiff
