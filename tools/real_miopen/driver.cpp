// Runs convolutions through MIOpen's C API, with the calls that PyTorch makes, in its order.
//
// Each line of standard input is one request, and gets one line of standard output:
//
//   MODE DIRECTION DTYPE DETERMINISTIC GROUPS SPATIAL_DIM
//   the sizes and then the strides of the input, of the weights and of the output
//   the padding, the stride and the dilation
//
// MODE is `find` or `immediate` to run the convolution in that mode, or `list` to ask only which
// solvers immediate mode would offer. The answer is `ok`, followed in the last two modes by
// `solver:workspace_bytes` for each solver offered; or `failed`, a function and its status.
// MODE `time` does the work of `list`, and answers `ok nanoseconds:N` with the time that it took.

#define MIOPEN_BETA_API 1  // For miopenSetTensorDescriptorV2, which takes 64-bit strides.
#include <miopen/miopen.h>

#include <chrono>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

// The C API gives solvers' numbers only. This class of the library gives their names.
namespace miopen::solver {
struct Id {
    Id(uint64_t number);
    std::string ToString() const;
    uint64_t number;
    bool is_valid;
};
}  // namespace miopen::solver

#define CALL(function, ...)                                                            \
    if (miopenStatus_t status = function(__VA_ARGS__); status != miopenStatusSuccess) \
    throw std::runtime_error(#function " " + std::to_string(status))

namespace {

// PyTorch raises an error in immediate mode if MIOpen counts more solutions than this.
constexpr size_t PYTORCH_MAX_SOLUTIONS = 10;

// The stand-in never reads GPU memory, so one address serves for every tensor.
void* const MEMORY = reinterpret_cast<void*>(uintptr_t{1} << 32);
const float ALPHA = 1, BETA = 0;

const std::map<std::string, miopenDataType_t> DTYPES = {
    {"fp32", miopenFloat}, {"fp16", miopenHalf}, {"bf16", miopenBFloat16}};

template <typename Number>
std::vector<Number> read_numbers(std::istream& words, int count) {
    std::vector<Number> numbers(count);
    for (Number& number : numbers) words >> number;
    return numbers;
}

// One request's descriptors, in the letters of MIOpen's API: x input, w weights, y output.
struct Problem {
    std::string direction;
    miopenTensorDescriptor_t x, w, y;
    miopenConvolutionDescriptor_t conv;

    explicit Problem(std::istream& words) {
        std::string dtype;
        int deterministic, groups, spatial_dim;
        words >> direction >> dtype >> deterministic >> groups >> spatial_dim;
        for (miopenTensorDescriptor_t* tensor : {&x, &w, &y}) {
            auto sizes = read_numbers<size_t>(words, spatial_dim + 2);
            auto strides = read_numbers<size_t>(words, spatial_dim + 2);
            CALL(miopenCreateTensorDescriptor, tensor);
            CALL(miopenSetTensorDescriptorV2, *tensor, DTYPES.at(dtype), spatial_dim + 2,
                 sizes.data(), strides.data());
        }
        auto padding = read_numbers<int>(words, spatial_dim);
        auto stride = read_numbers<int>(words, spatial_dim);
        auto dilation = read_numbers<int>(words, spatial_dim);
        CALL(miopenCreateConvolutionDescriptor, &conv);
        CALL(miopenInitConvolutionNdDescriptor, conv, spatial_dim, padding.data(), stride.data(),
             dilation.data(), miopenConvolution);
        CALL(miopenSetConvolutionGroupCount, conv, groups);
        CALL(miopenSetConvolutionAttribute, conv, MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC,
             deterministic);
    }

    ~Problem() {
        for (miopenTensorDescriptor_t tensor : {x, w, y}) miopenDestroyTensorDescriptor(tensor);
        miopenDestroyConvolutionDescriptor(conv);
    }
};

void* workspace_of(size_t bytes) { return bytes ? MEMORY : nullptr; }

void run_in_find_mode(miopenHandle_t handle, const Problem& problem) {
    auto& [direction, x, w, y, conv] = problem;
    size_t bytes;
    int count;
    miopenConvAlgoPerf_t best;
    if (direction == "forward") {
        CALL(miopenConvolutionForwardGetWorkSpaceSize, handle, w, x, conv, y, &bytes);
        CALL(miopenFindConvolutionForwardAlgorithm, handle, x, MEMORY, w, MEMORY, conv, y, MEMORY,
             1, &count, &best, workspace_of(bytes), bytes, false);
        CALL(miopenConvolutionForward, handle, &ALPHA, x, MEMORY, w, MEMORY, conv, best.fwd_algo,
             &BETA, y, MEMORY, workspace_of(best.memory), best.memory);
    } else if (direction == "backward_data") {
        CALL(miopenConvolutionBackwardDataGetWorkSpaceSize, handle, y, w, conv, x, &bytes);
        CALL(miopenFindConvolutionBackwardDataAlgorithm, handle, y, MEMORY, w, MEMORY, conv, x,
             MEMORY, 1, &count, &best, workspace_of(bytes), bytes, false);
        CALL(miopenConvolutionBackwardData, handle, &ALPHA, y, MEMORY, w, MEMORY, conv,
             best.bwd_data_algo, &BETA, x, MEMORY, workspace_of(best.memory), best.memory);
    } else {
        CALL(miopenConvolutionBackwardWeightsGetWorkSpaceSize, handle, y, x, conv, w, &bytes);
        CALL(miopenFindConvolutionBackwardWeightsAlgorithm, handle, y, MEMORY, x, MEMORY, conv, w,
             MEMORY, 1, &count, &best, workspace_of(bytes), bytes, false);
        CALL(miopenConvolutionBackwardWeights, handle, &ALPHA, y, MEMORY, x, MEMORY, conv,
             best.bwd_weights_algo, &BETA, w, MEMORY, workspace_of(best.memory), best.memory);
    }
}

std::vector<miopenConvSolution_t> list_solutions(miopenHandle_t handle, const Problem& problem,
                                                 size_t max_count) {
    auto& [direction, x, w, y, conv] = problem;
    size_t count;
    if (direction == "forward") {
        CALL(miopenConvolutionForwardGetSolutionCount, handle, w, x, conv, y, &count);
    } else if (direction == "backward_data") {
        CALL(miopenConvolutionBackwardDataGetSolutionCount, handle, y, w, conv, x, &count);
    } else {
        CALL(miopenConvolutionBackwardWeightsGetSolutionCount, handle, y, x, conv, w, &count);
    }
    if (count > max_count) throw std::runtime_error("too many solutions for PyTorch");
    std::vector<miopenConvSolution_t> solutions(count);
    if (direction == "forward") {
        CALL(miopenConvolutionForwardGetSolution, handle, w, x, conv, y, solutions.size(), &count,
             solutions.data());
    } else if (direction == "backward_data") {
        CALL(miopenConvolutionBackwardDataGetSolution, handle, y, w, conv, x, solutions.size(),
             &count, solutions.data());
    } else {
        CALL(miopenConvolutionBackwardWeightsGetSolution, handle, y, x, conv, w, solutions.size(),
             &count, solutions.data());
    }
    solutions.resize(count);
    return solutions;
}

void run_in_immediate_mode(miopenHandle_t handle, const Problem& problem,
                           const miopenConvSolution_t& solution) {
    auto& [direction, x, w, y, conv] = problem;
    size_t bytes = solution.workspace_size;
    if (direction == "forward") {
        CALL(miopenConvolutionForwardImmediate, handle, w, MEMORY, x, MEMORY, conv, y, MEMORY,
             workspace_of(bytes), bytes, solution.solution_id);
    } else if (direction == "backward_data") {
        CALL(miopenConvolutionBackwardDataImmediate, handle, y, MEMORY, w, MEMORY, conv, x, MEMORY,
             workspace_of(bytes), bytes, solution.solution_id);
    } else {
        CALL(miopenConvolutionBackwardWeightsImmediate, handle, y, MEMORY, x, MEMORY, conv, w,
             MEMORY, workspace_of(bytes), bytes, solution.solution_id);
    }
}

std::string answer(miopenHandle_t handle, const std::string& request) {
    std::istringstream words(request);
    std::string mode;
    words >> mode;
    Problem problem(words);
    if (mode == "find") {
        run_in_find_mode(handle, problem);
        return "ok";
    }
    if (mode == "time") {
        auto started = std::chrono::steady_clock::now();
        list_solutions(handle, problem, SIZE_MAX);
        std::chrono::nanoseconds took = std::chrono::steady_clock::now() - started;
        return "ok nanoseconds:" + std::to_string(took.count());
    }
    bool runs = mode == "immediate";
    auto solutions = list_solutions(handle, problem, runs ? PYTORCH_MAX_SOLUTIONS : SIZE_MAX);
    if (runs) {
        if (solutions.empty()) throw std::runtime_error("no solution");
        run_in_immediate_mode(handle, problem, solutions.front());
    }
    std::string text = "ok";
    for (const miopenConvSolution_t& solution : solutions) {
        text += " " + miopen::solver::Id(solution.solution_id).ToString() + ":" +
                std::to_string(solution.workspace_size);
    }
    return text;
}

}  // namespace

int main() {
    miopenHandle_t handle;
    CALL(miopenCreateWithStream, &handle, nullptr);
    for (std::string request; std::getline(std::cin, request);) {
        try {
            std::cout << answer(handle, request) << std::endl;
        } catch (const std::runtime_error& error) {
            std::cout << "failed " << error.what() << std::endl;
        }
    }
    miopenDestroy(handle);
}
