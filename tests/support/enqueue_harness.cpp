// Calls a plugin library as TensorRT would: it creates a plugin, stores its fields, restores it, and enqueues it.

#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

using namespace nvinfer1;

// A tensor in host memory. test_library.py has the same structure.
struct Tensor {
    void* values;
    int64_t bytes, type, rank, lengths[8];
};

constexpr int POISON = 0xA5, MARGIN = 256;

// Poisoned device memory, with a margin that shows a write past its end.
struct Buffer {
    char* address = nullptr;
    size_t size;

    explicit Buffer(size_t size, const void* values = nullptr) : size(size) {
        cudaMalloc(reinterpret_cast<void**>(&address), size + MARGIN);
        cudaMemset(address, POISON, size + MARGIN);
        if (values) cudaMemcpy(address, values, size, cudaMemcpyHostToDevice);
    }

    bool is_intact() const {
        std::vector<unsigned char> margin(MARGIN);
        cudaMemcpy(margin.data(), address + size, MARGIN, cudaMemcpyDeviceToHost);
        return std::count(margin.begin(), margin.end(), POISON) == MARGIN;
    }

    ~Buffer() { cudaFree(address); }
};

template <typename Interface>
Interface* as(const std::unique_ptr<IPluginV3>& plugin, PluginCapabilityType type) {
    return static_cast<Interface*>(plugin->getCapabilityInterface(type));
}

// The tensors are the data, the indices, the updates and the output. It returns what went wrong, or null.
extern "C" const char* run(const char* library, const char* name, const char* reduction, int64_t axis, Tensor* tensors) {
    void* opened = dlopen(library, RTLD_NOW);
    if (!opened) return dlerror();
    int32_t count;
    auto creators = reinterpret_cast<IPluginCreatorInterface* const* (*)(int32_t&)>(dlsym(opened, "getCreators"))(count);
    IPluginCreatorV3One* creator = nullptr;
    for (int at = 0; at < count; ++at)
        if (auto one = static_cast<IPluginCreatorV3One*>(creators[at]); !strcmp(one->getPluginName(), name)) creator = one;
    if (!creator) return "no creator";

    PluginField fields[] = {{"reduction", reduction, PluginFieldType::kCHAR, static_cast<int32_t>(strlen(reduction))},
                            {"axis", &axis, PluginFieldType::kINT64, 1}};
    PluginFieldCollection given{2, fields};
    std::unique_ptr<IPluginV3> built(creator->createPlugin("node", &given, TensorRTPhase::kBUILD));
    if (!built) return "no plugin";
    DynamicPluginTensorDesc ranges[4]{};
    PluginTensorDesc described[4]{};
    for (int at = 0; at < 4; ++at) {
        described[at].type = static_cast<DataType>(tensors[at].type);
        described[at].format = TensorFormat::kLINEAR;
        described[at].dims.nbDims = tensors[at].rank;
        std::copy_n(tensors[at].lengths, tensors[at].rank, described[at].dims.d);
        ranges[at].desc = described[at];
        ranges[at].max = described[at].dims;
    }
    auto* building = as<IPluginV3OneBuild>(built, PluginCapabilityType::kBUILD);
    for (int at = 0; at < 4; ++at)
        if (!building->supportsFormatCombination(at, ranges, 3, 1)) return "types refused";
    size_t scratch = building->getWorkspaceSize(ranges, 3, ranges + 3, 1);

    auto* stored = as<IPluginV3OneRuntime>(built, PluginCapabilityType::kRUNTIME)->getFieldsToSerialize();
    std::unique_ptr<IPluginV3> loaded(creator->createPlugin("node", stored, TensorRTPhase::kRUNTIME));
    std::unique_ptr<IPluginV3> attached(
        as<IPluginV3OneRuntime>(loaded, PluginCapabilityType::kRUNTIME)->attachToContext(nullptr));
    built.reset(), loaded.reset();

    cudaStream_t stream;
    if (cudaStreamCreate(&stream)) return "no GPU";
    Buffer data(tensors[0].bytes, tensors[0].values), indices(tensors[1].bytes, tensors[1].values);
    Buffer updates(tensors[2].bytes, tensors[2].values), output(tensors[3].bytes), workspace(scratch);
    const void* inputs[] = {data.address, indices.address, updates.address};
    void* outputs[] = {output.address};
    int refused = as<IPluginV3OneRuntime>(attached, PluginCapabilityType::kRUNTIME)
                      ->enqueue(described, described + 3, inputs, outputs, workspace.address, stream);
    cudaError_t error = cudaStreamSynchronize(stream);
    cudaStreamDestroy(stream);
    if (refused) return "enqueue refused";
    if (error) return cudaGetErrorName(error);
    cudaMemcpy(tensors[3].values, output.address, output.size, cudaMemcpyDeviceToHost);
    return output.is_intact() && workspace.is_intact() ? nullptr : "wrote past the end";
}
