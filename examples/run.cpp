// Runs a model that qdqsel wrote: on the NPU if the machine has one, and otherwise on the emulator.
//
//     run PROVIDER_FOLDER MODEL INPUT.raw...
//
// PROVIDER_FOLDER holds the libraries of onnxruntime-qnn. Each input is a file of raw values, in the model's order.
// It prints the first output, which must be float.

#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <fstream>
#include <iostream>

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
  // Otherwise a backend that does not start leaves the model on the CPU. Drop this if the report has CPU nodes.
  options.AddConfigEntry("session.disable_cpu_ep_fallback", "1");
  return Ort::Session(env, model.c_str(), options);
}

Ort::Value ReadInput(const Ort::TypeInfo& type, const fs::path& file) {
  const auto info = type.GetTensorTypeAndShapeInfo();
  const auto shape = info.GetShape();
  auto tensor = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(), info.GetElementType());
  const auto size = tensor.GetTensorSizeInBytes();
  if (fs::file_size(file) != size) throw std::runtime_error(file.string() + " must have " + std::to_string(size) + " bytes");
  std::ifstream(file, std::ios::binary).read(static_cast<char*>(tensor.GetTensorMutableRawData()), size);
  return tensor;
}

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("usage: run PROVIDER_FOLDER MODEL INPUT.raw...");
  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  auto session = OpenOnHtp(env, fs::absolute(argv[1]), argv[2]);

  const auto names = session.GetInputNames();
  if (names.size() + 3 != static_cast<size_t>(argc)) throw std::runtime_error("give one file for each input");
  Ort::IoBinding binding(session);
  for (size_t n = 0; n < names.size(); ++n) binding.BindInput(names[n].c_str(), ReadInput(session.GetInputTypeInfo(n), argv[3 + n]));
  binding.BindOutput(session.GetOutputNames()[0].c_str(), Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault));
  session.Run(Ort::RunOptions(), binding);

  const auto outputs = binding.GetOutputValues();
  const auto* values = outputs[0].GetTensorData<float>();
  for (size_t n = 0; n < outputs[0].GetTensorTypeAndShapeInfo().GetElementCount(); ++n) std::cout << values[n] << '\n';
} catch (const std::exception& error) {
  std::cerr << "Error: " << error.what() << '\n';
  return 2;
}
