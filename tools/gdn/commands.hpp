// The commands of gdn. Each prints to standard output and returns whether all was well.
#pragma once

#include <string>
#include <vector>

namespace gdn::tool {

bool info();
bool check();
bool bench();

// What a bug report needs of the build, the driver and the devices. It comes before any command.
bool print_machine();

// The CPU, then each GPU that the library can run on.
std::vector<int> usable_devices();

// "cpu", or such as "cuda:0".
std::string device_name(int device);

}  // namespace gdn::tool
