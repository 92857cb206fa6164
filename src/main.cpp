#include "rankdiff/cli/command.hpp"

int main(int argc, char** argv) { return rankdiff::run_program({argv + 1, argv + argc}); }
