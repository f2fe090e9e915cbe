// Preloaded in front of MIOpen, these two functions keep it from needing a kernel compiler.

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

namespace miopen {

struct TargetProperties;

// MIOpen's kernel cache. It claims to hold every kernel, as one byte, so that none is compiled.
std::vector<char> LoadBinary(const TargetProperties&, std::size_t, const std::filesystem::path&,
                             const std::string&) {
    return {0};
}

}  // namespace miopen

// MIOpen offers its assembly solvers only if it has found an assembler.
bool ValidateGcnAssembler() { return true; }
