#include "api/backend_choice.hpp"

#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>

#include "core/error.hpp"

namespace gdn {
namespace {

gdn_backend backend_from_environment() {
  const char* value = std::getenv("GDN_BACKEND");
  if (value == nullptr || *value == '\0') return GDN_BACKEND_AUTO;
  for (gdn_backend each = GDN_BACKEND_AUTO; gdn_backend_name(each) != nullptr; ++each) {
    if (std::string_view(value) == gdn_backend_name(each)) return each;
  }
  std::string names;
  for (gdn_backend each = GDN_BACKEND_AUTO; gdn_backend_name(each) != nullptr; ++each) {
    if (!names.empty()) names += gdn_backend_name(each + 1) != nullptr ? ", " : " or ";
    names += gdn_backend_name(each);
  }
  reject("GDN_BACKEND", "got \"", value, "\", expected ", names);
}

const Candidate* find(std::span<const Candidate> candidates, gdn_backend backend) {
  for (const Candidate& candidate : candidates) {
    if (candidate.backend == backend) return &candidate;
  }
  return nullptr;
}

Choice force(const Candidate& candidate, const char* forced_by) {
  if (candidate.declines != nullptr) {
    fail(GDN_UNSUPPORTED, forced_by, ": got ", gdn_backend_name(candidate.backend),
         ", which declines this call: ", candidate.declines);
  }
  return {&candidate, forced_by};
}

}  // namespace

Choice choose_backend(std::span<const Candidate> candidates, gdn_backend requested) {
  if (candidates.empty()) fail(GDN_UNSUPPORTED, "no back end has this operation on this device");
  const Candidate& slowest = candidates.back();
  if (requested != GDN_BACKEND_AUTO) {
    if (const Candidate* forced = find(candidates, requested)) {
      return force(*forced, "context.backend");
    }
    fail(GDN_UNSUPPORTED, "context.backend: got ", gdn_backend_name(requested),
         ", which lacks this operation on the tensors' device; expected auto or ",
         gdn_backend_name(slowest.backend));
  }
  if (const Candidate* forced = find(candidates, backend_from_environment())) {
    return force(*forced, "GDN_BACKEND");
  }
  for (const Candidate& candidate : candidates) {
    if (candidate.declines == nullptr) return {&candidate, nullptr};
  }
  fail(GDN_UNSUPPORTED, "no back end can run this call: ", slowest.declines);
}

void explain(const Choice& choice, std::span<const Candidate> candidates, const char* description,
             std::span<char> text) {
  size_t length = 0;
  const auto append = [&](std::initializer_list<std::string_view> parts) {
    for (const auto part : parts) length += part.copy(&text[length], text.size() - 1 - length);
  };
  append({description});
  if (choice.forced_by != nullptr) {
    append({"; forced by ", choice.forced_by});
  } else {
    for (const Candidate& faster : std::span(candidates.data(), choice.chosen)) {
      append({"; ", gdn_backend_name(faster.backend), " declines: ", faster.declines});
    }
  }
  text[length] = '\0';
}

}  // namespace gdn
