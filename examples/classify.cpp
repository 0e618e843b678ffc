// Classifies frames with a dgdeploy frame file, on ONNX Runtime and nlohmann/json, without Python.
//
//   classify model.frame.onnx frame.ppm...
//
// A frame is a binary PPM file, in place of a camera's buffer. Each output line has the label, the
// confidence and the path. For a model with review thresholds, a fourth column is "review" or
// "accept". docs/apps.md has the command that compiles this file.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

constexpr int kCardFormat = 3;
constexpr int kMaxFrameSide = 16384;

Ort::Value read_ppm(const std::string& path, bool as_bgr) {
  std::ifstream file(path, std::ios::binary);
  std::string magic;
  int64_t width = 0, height = 0, max_value = 0;
  (file >> magic >> width >> height >> max_value).get();
  if (magic != "P6" || max_value != 255 || std::min(width, height) < 1 ||
      std::max(width, height) > kMaxFrameSide)
    throw std::runtime_error(path + " is not an 8-bit binary PPM file without comments.");
  const int64_t shape[] = {1, height, width, 3}, size = height * width * 3;
  auto frame = Ort::Value::CreateTensor<uint8_t>(Ort::AllocatorWithDefaultOptions{}, shape, 4);
  char* pixels = frame.GetTensorMutableData<char>();
  if (!file.read(pixels, size)) throw std::runtime_error(path + " is truncated.");
  if (as_bgr)
    for (int64_t i = 0; i < size; i += 3) std::swap(pixels[i], pixels[i + 2]);
  return frame;
}

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("Usage: classify MODEL.frame.onnx FRAME.ppm...");
  setenv("ORT_DISABLE_TELEMETRY", "1", 0);  // or ONNX Runtime sends telemetry
  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  env.DisableTelemetryEvents();
  Ort::Session session(env, argv[1], Ort::SessionOptions{});

  const auto text = session.GetModelMetadata().LookupCustomMetadataMapAllocated(
      "dgdeploy", Ort::AllocatorWithDefaultOptions{});
  auto card = nlohmann::json::parse(text ? text.get() : "{}");
  if (card["format"] != kCardFormat || card["frame"].is_null())
    throw std::runtime_error(std::string(argv[1]) + " is not a frame file of card format " +
                             std::to_string(kCardFormat) +
                             ". Run `dgdeploy export --frame-size any`.");
  const auto review_margins = card["calibration"]["review_margins"];  // null without calibration

  const char *input_name = "frame", *output_names[] = {"probabilities", "logits"};
  for (int i = 2; i < argc; ++i) {
    const auto frame = read_ppm(argv[i], card["frame"]["channels"] == "bgr");
    const auto outputs = session.Run(Ort::RunOptions{}, &input_name, &frame, 1, output_names, 2);
    const float* probabilities = outputs[0].GetTensorData<float>();
    const float* logits = outputs[1].GetTensorData<float>();
    const size_t class_count = outputs[0].GetTensorTypeAndShapeInfo().GetElementCount();
    const size_t best = std::max_element(logits, logits + class_count) - logits;

    bool needs_review = false;
    for (size_t k = 0; k < std::min(class_count, review_margins.size()); ++k)
      needs_review |= k != best && logits[best] - logits[k] < review_margins[k];
    std::cout << card["classes"].at(best).get<std::string>() << '\t' << probabilities[best] << '\t'
              << argv[i];
    if (!review_margins.empty()) std::cout << '\t' << (needs_review ? "review" : "accept");
    std::cout << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << "Error: " << error.what() << '\n';
  return 2;
}
