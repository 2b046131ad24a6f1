// Runs a result of qdqsel: on the NPU if the machine has one, and otherwise on the emulator.
//
//     run PROVIDER_FOLDER MODEL CALL...
//     run libraries embedder/model.onnx short_ids.raw,short_mask.raw long_ids.raw,long_mask.raw
//
// PROVIDER_FOLDER holds the libraries of onnxruntime-qnn. MODEL is a file, or the model.onnx of a folder. Each CALL
// lists a file of raw values for each input, in the model's order. An input may have one dynamic axis, whose length
// follows from its file's size. For each call, it prints the first output on one line. That must be float.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

namespace fs = std::filesystem;

constexpr auto kProvider = "QNNExecutionProvider";

Ort::Session OpenOnHtp(Ort::Env& env, const fs::path& libraries, const fs::path& model) {
  // These are the `QNN options` of qdqsel's report.
  std::unordered_map<std::string, std::string> qnn{{"soc_model", "43"}, {"offload_graph_io_quantization", "0"}};
#ifdef _WIN32
  env.RegisterExecutionProviderLibrary(kProvider, libraries / "onnxruntime_providers_qnn.dll");
  qnn["backend_type"] = "htp";
#else
  env.RegisterExecutionProviderLibrary(kProvider, libraries / "libonnxruntime_providers_qnn.so");
  qnn["backend_path"] = libraries / "libQnnHtp.so";  // the DSP finds its libraries only beside an absolute path
#endif

  std::vector<Ort::ConstEpDevice> devices, npus;
  for (const auto& device : env.GetEpDevices()) {
    if (std::string_view(device.EpName()) != kProvider) continue;
    (device.Device().Type() == OrtHardwareDeviceType_NPU ? npus : devices).push_back(device);
  }

  Ort::SessionOptions options;
  options.AppendExecutionProvider_V2(env, npus.empty() ? devices : npus, qnn);
  return Ort::Session(env, model.c_str(), options);
}

Ort::Value ReadInput(const Ort::TypeInfo& type, const fs::path& file) {
  const auto info = type.GetTensorTypeAndShapeInfo();
  const auto with_length = [&](int64_t length) {
    auto shape = info.GetShape();
    std::replace(shape.begin(), shape.end(), int64_t{-1}, length);
    return Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(), info.GetElementType());
  };
  const auto size = fs::file_size(file);
  auto tensor = with_length(size / with_length(1).GetTensorSizeInBytes());
  if (tensor.GetTensorSizeInBytes() != size) throw std::runtime_error(file.string() + " does not fit the input's shape");
  std::ifstream(file, std::ios::binary).read(static_cast<char*>(tensor.GetTensorMutableRawData()), size);
  return tensor;
}

void Call(Ort::Session& session, const std::string& files) {
  Ort::IoBinding binding(session);
  std::istringstream list(files);
  const auto names = session.GetInputNames();
  for (size_t n = 0; n < names.size(); ++n) {
    std::string file;
    if (!std::getline(list, file, ',')) throw std::runtime_error("give one file for each input");
    binding.BindInput(names[n].c_str(), ReadInput(session.GetInputTypeInfo(n), file));
  }
  binding.BindOutput(session.GetOutputNames()[0].c_str(), Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault));
  session.Run(Ort::RunOptions(), binding);

  const auto outputs = binding.GetOutputValues();
  const auto* values = outputs[0].GetTensorData<float>();
  for (size_t n = 0; n < outputs[0].GetTensorTypeAndShapeInfo().GetElementCount(); ++n) std::cout << values[n] << ' ';
  std::cout << '\n';
}

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("usage: run PROVIDER_FOLDER MODEL INPUT.raw[,INPUT.raw...]...");
  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  auto session = OpenOnHtp(env, fs::absolute(argv[1]), argv[2]);
  for (int n = 3; n < argc; ++n) Call(session, argv[n]);
} catch (const std::exception& error) {
  std::cerr << "Error: " << error.what() << '\n';
  return 2;
}
