// Scores convolutions with a graph written by `heurcache export onnx`. A latch releases 32 threads
// at the same moment, and they share one session, which is loaded once.
//
//   g++ -std=c++20 -O2 -pthread rank.cpp -lonnxruntime -o rank
//   ./rank gfx942.onnx < problems.txt
//
// Each input line holds one problem's fields, in the order of the graph's metadata `fields`. Each
// output line holds its scores and then any times, in the order of the metadata `candidates`.

#include <onnxruntime_cxx_api.h>

#include <cstdint>
#include <exception>
#include <future>
#include <iostream>
#include <latch>
#include <stdexcept>
#include <string>
#include <vector>

constexpr int kThreads = 32;

using Row = std::vector<float>;

class Scorer {
 public:
  explicit Scorer(const char* path) : session_(env_, path, Options()) {}

  int64_t Width() const {
    return session_.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape()[1];
  }

  // Any number of threads may call this: a session's Run is safe to share.
  Row Score(Row fields) {
    const int64_t shape[] = {1, static_cast<int64_t>(fields.size())};
    auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    auto input = Ort::Value::CreateTensor<float>(memory, fields.data(), fields.size(), shape, 2);
    const char* inputs[] = {"problem"};
    const char* outputs[] = {"scores", "times_ms"};  // Some models have no times_ms.
    Row values;
    for (auto& output : session_.Run(Ort::RunOptions{nullptr}, inputs, &input, 1, outputs,
                                     session_.GetOutputCount())) {
      const float* data = output.GetTensorData<float>();
      values.insert(values.end(), data, data + output.GetTensorTypeAndShapeInfo().GetElementCount());
    }
    return values;
  }

 private:
  static Ort::SessionOptions Options() {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);  // The network is too small to gain from threads.
    return options;
  }

  Ort::Env env_{ORT_LOGGING_LEVEL_ERROR, "rank"};
  Ort::Session session_;
};

// The first caller loads the graph. C++ makes other callers wait until a static is constructed.
Scorer& SharedScorer(const char* path) {
  static Scorer scorer(path);
  return scorer;
}

std::vector<Row> ReadProblems() {
  std::vector<Row> problems;
  for (std::string line; std::getline(std::cin, line);) {
    Row row;
    for (size_t used = 0; line.find_first_not_of(" \t\r") != std::string::npos; line.erase(0, used)) {
      row.push_back(std::stof(line, &used));
    }
    if (!row.empty()) problems.push_back(row);
  }
  return problems;
}

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: rank GRAPH.onnx < problems.txt");
  const auto problems = ReadProblems();
  std::vector<Row> answers(problems.size());
  std::latch start(kThreads);
  std::vector<std::future<void>> threads;
  for (int first = 0; first < kThreads; ++first) {
    threads.push_back(std::async(std::launch::async, [&, first] {
      start.arrive_and_wait();
      Scorer& scorer = SharedScorer(argv[1]);  // All threads ask before it is loaded.
      for (size_t i = first; i < problems.size(); i += kThreads) answers[i] = scorer.Score(problems[i]);
    }));
  }
  for (auto& thread : threads) thread.get();
  std::cout.precision(9);
  for (const Row& answer : answers) {
    for (float value : answer) std::cout << value << ' ';
    std::cout << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
