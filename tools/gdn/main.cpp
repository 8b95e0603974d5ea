#include <algorithm>
#include <cstdio>
#include <exception>
#include <string_view>

#include "gdn/commands.hpp"

namespace {

constexpr const char* kUsage = R"(usage: gdn COMMAND

  info    list the devices, and the back end that each would use
  check   compare every back end with the float64 oracle
  bench   check and time the forward pass on the best device
  report  all three, to paste into a bug report
)";

struct Command {
  std::string_view name;
  bool (*run)();
};

constexpr Command kCommands[] = {
    {"info", gdn::tool::info}, {"check", gdn::tool::check}, {"bench", gdn::tool::bench}};

// An error goes to standard output too, so that a redirected report has it.
bool attempt(bool (*run)()) {
  try {
    return run();
  } catch (const std::exception& error) {
    std::printf("FAILED: %s\n", error.what());
    return false;
  }
}

}  // namespace

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);  // a crash must not take the report with it
  const std::string_view command = argc == 2 ? argv[1] : "";
  const auto is_wanted = [&](const Command& each) {
    return command == each.name || command == "report";
  };
  if (std::ranges::any_of(kCommands, is_wanted)) {
    bool well = attempt(gdn::tool::print_machine);
    for (const Command& each : kCommands) {
      if (is_wanted(each)) well &= attempt(each.run);
    }
    return well ? 0 : 1;
  }
  const bool asked_for_help = command == "--help" || command == "-h";
  std::fputs(kUsage, asked_for_help ? stdout : stderr);
  return asked_for_help ? 0 : 2;
}
