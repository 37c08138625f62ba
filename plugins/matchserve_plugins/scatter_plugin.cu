// The IPluginV3 classes of plugin.py and the launcher of scatter.py, in C++. The kernels are those of scatter.cu.

#include <NvInferRuntime.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <string>

using namespace nvinfer1;

namespace matchserve {

struct Variant {
    DataType value, index;
    const char* reduction;
    const void *find_winners, *apply_updates, *finish_means;
};

// library.py writes this file. It defines VARIANTS, and a namespace for each.
#include "variants.h"

using none_float32_int32::Geometry;
using none_float32_int32::Total;

constexpr int THREADS = 256;
constexpr int64_t MAX_UPDATES = int64_t{1} << 31;
constexpr int32_t DONE = 0, FAILED = 1;
constexpr const char *VERSION = "1", *NAMESPACE = "";

// The kernel reports a bad index here. Nothing reads it, since waiting for the GPU would stall the caller's stream.
__device__ long long ignored_fault;

const char* name_of(bool by_element) { return by_element ? "MatchserveScatterElements" : "MatchserveScatterND"; }

int64_t product(const Dims& shape, int first, int stop) {
    int64_t result = 1;
    for (int axis = first; axis < stop; ++axis) result *= shape.d[axis];
    return result;
}

int64_t volume(const Dims& shape) { return product(shape, 0, shape.nbDims); }

size_t bytes_of(DataType type) {
    return type == DataType::kBOOL ? 1 : type == DataType::kHALF ? 2 : type == DataType::kINT64 ? 8 : 4;
}

// The table of winners is at most half full.
int slot_bits(int64_t count) {
    int bits = 1;
    while ((int64_t{1} << bits) < 2 * count) ++bits;
    return bits;
}

bool launch(const void* kernel, int64_t threads, void** arguments, cudaStream_t stream) {
    dim3 blocks(static_cast<unsigned>((threads + THREADS - 1) / THREADS));
    return cudaLaunchKernel(kernel, blocks, dim3(THREADS), arguments, 0, stream) == cudaSuccess;
}

// Its inputs are the data, the indices and the updates. An update whose index is out of range is dropped.
class Plugin : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
public:
    Plugin(bool by_element, const char* reduction, int64_t axis)
        : by_element_(by_element), reduction_(reduction), axis_(axis) {
        fields_[0] = {"reduction", reduction_.c_str(), PluginFieldType::kCHAR, static_cast<int32_t>(reduction_.size())};
        fields_[1] = {"axis", &axis_, PluginFieldType::kINT64, 1};
    }

    IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
        if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
        if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
        return static_cast<IPluginV3OneCore*>(this);
    }

    IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(by_element_, reduction_.c_str(), axis_); }
    IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
    const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &collection_; }
    const char* getPluginName() const noexcept override { return name_of(by_element_); }
    const char* getPluginVersion() const noexcept override { return VERSION; }
    const char* getPluginNamespace() const noexcept override { return NAMESPACE; }
    int32_t getNbOutputs() const noexcept override { return 1; }

    int32_t getOutputDataTypes(DataType* outputs, int32_t, const DataType* inputs, int32_t) const noexcept override {
        outputs[0] = inputs[0];
        return DONE;
    }

    int32_t getOutputShapes(const DimsExprs* inputs, int32_t count, const DimsExprs*, int32_t, DimsExprs* outputs,
                            int32_t, IExprBuilder&) noexcept override {
        if (count != 3) return FAILED;
        outputs[0] = inputs[0];
        return DONE;
    }

    bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t,
                                   int32_t) noexcept override {
        const PluginTensorDesc& tensor = tensors[position].desc;
        if (tensor.format != TensorFormat::kLINEAR) return false;
        if (position == 0) return variant(tensor.type, DataType::kINT32);
        return position == 1 ? variant(tensors[0].desc.type, tensor.type) != nullptr
                             : tensor.type == tensors[0].desc.type;
    }

    int32_t configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                            int32_t) noexcept override {
        return DONE;
    }

    size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t, const DynamicPluginTensorDesc*,
                            int32_t) const noexcept override {
        return workspace_bytes(inputs[1].max, inputs[2].max);
    }

    int32_t onShapeChange(const PluginTensorDesc*, int32_t, const PluginTensorDesc*, int32_t) noexcept override {
        return DONE;
    }

    // It only queues work, so it can be captured in a CUDA graph.
    int32_t enqueue(const PluginTensorDesc* described, const PluginTensorDesc*, const void* const* inputs,
                    void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
        const Dims &data = described[0].dims, &indices = described[1].dims, &updates = described[2].dims;
        const Variant* kernels = variant(described[0].type, described[1].type);
        if (!kernels || !fit(data, indices, updates)) return FAILED;
        void* output = outputs[0];
        size_t size = volume(data) * bytes_of(described[0].type);
        if (size && output != inputs[0] && cudaMemcpyAsync(output, inputs[0], size, cudaMemcpyDeviceToDevice, stream))
            return FAILED;

        Geometry g = geometry(data, indices);
        int64_t elements = g.count * g.slice;
        if (!elements) return DONE;
        void *totals = static_cast<char*>(workspace) + (sizeof(unsigned) << g.slot_bits), *fault;
        if (cudaGetSymbolAddress(&fault, ignored_fault)) return FAILED;
        // Each kernel takes as many of these as it declares.
        const void *index_values = inputs[1], *update_values = inputs[2];
        void* arguments[] = {&g, &index_values, &workspace, &totals, &output, &update_values, &fault};
        if (size_t used = workspace_bytes(indices, updates)) {
            if (cudaMemsetAsync(workspace, 0, used, stream)) return FAILED;
            if (!launch(kernels->find_winners, g.count, arguments, stream)) return FAILED;
        }
        if (!launch(kernels->apply_updates, elements, arguments, stream)) return FAILED;
        return reduction_ != "mean" || launch(kernels->finish_means, elements, arguments, stream) ? DONE : FAILED;
    }

private:
    const Variant* variant(DataType value, DataType index) const {
        for (const Variant& one : VARIANTS)
            if (one.value == value && one.index == index && reduction_ == one.reduction) return &one;
        return nullptr;
    }

    int64_t count_of(const Dims& indices) const { return product(indices, 0, indices.nbDims - !by_element_); }

    size_t workspace_bytes(const Dims& indices, const Dims& updates) const {
        if (reduction_ != "none" && reduction_ != "mean") return 0;
        size_t table = sizeof(unsigned) << slot_bits(count_of(indices));
        return table + (reduction_ == "mean" ? sizeof(Total) * volume(updates) : 0);
    }

    // The kernels trust the shapes, so these are ONNX's rules for them.
    bool fit(const Dims& data, const Dims& indices, const Dims& updates) const {
        int rank = data.nbDims, last = indices.nbDims - 1;
        if (rank < 1 || last < 0 || count_of(indices) > MAX_UPDATES) return false;
        if (by_element_) {
            if (indices.nbDims != rank || updates.nbDims != rank || axis_ < -rank || axis_ >= rank) return false;
            for (int axis = 0; axis < rank; ++axis)
                if (axis != (axis_ + rank) % rank && indices.d[axis] > data.d[axis]) return false;
            return std::equal(indices.d, indices.d + rank, updates.d);
        }
        int64_t depth = indices.d[last];
        return depth <= rank && updates.nbDims == last + rank - depth &&
               std::equal(indices.d, indices.d + last, updates.d) &&
               std::equal(data.d + depth, data.d + rank, updates.d + last);
    }

    Geometry geometry(const Dims& data, const Dims& indices) const {
        Geometry g{};
        g.count = count_of(indices);
        g.depth = by_element_ ? data.nbDims : indices.d[indices.nbDims - 1];
        g.slice = product(data, g.depth, data.nbDims);
        g.axis = by_element_ ? (axis_ + data.nbDims) % data.nbDims : -1;
        g.slot_bits = slot_bits(g.count);
        g.direct = product(data, 0, g.depth) <= int64_t{1} << g.slot_bits;
        std::copy_n(data.d, data.nbDims, g.lengths);
        std::copy_n(indices.d, indices.nbDims, g.index_lengths);
        return g;
    }

    const bool by_element_;
    const std::string reduction_;
    const int64_t axis_;
    PluginField fields_[2];
    const PluginFieldCollection collection_{2, fields_};
};

class Creator : public IPluginCreatorV3One {
public:
    explicit Creator(bool by_element) : by_element_(by_element) {}

    const char* getPluginName() const noexcept override { return name_of(by_element_); }
    const char* getPluginVersion() const noexcept override { return VERSION; }
    const char* getPluginNamespace() const noexcept override { return NAMESPACE; }
    const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }

    // The fields are the node's attributes when a plan is built, and the serialised ones when it is loaded.
    IPluginV3* createPlugin(const char*, const PluginFieldCollection* given, TensorRTPhase) noexcept override {
        std::string reduction = "none";
        int64_t axis = 0;
        for (int at = 0; given && at < given->nbFields; ++at) {
            const PluginField& field = given->fields[at];
            if (!field.data || field.length < 1) continue;
            if (!std::strcmp(field.name, "reduction")) {
                const char* text = static_cast<const char*>(field.data);
                reduction.assign(text, strnlen(text, field.length));
            } else if (!std::strcmp(field.name, "axis")) {
                axis = field.type == PluginFieldType::kINT32 ? *static_cast<const int32_t*>(field.data)
                                                             : *static_cast<const int64_t*>(field.data);
            }
        }
        for (const Variant& one : VARIANTS)
            if (reduction == one.reduction) return new (std::nothrow) Plugin(by_element_, one.reduction, axis);
        return nullptr;
    }

private:
    const bool by_element_;
    const PluginField fields_[2]{{"reduction", nullptr, PluginFieldType::kCHAR, 0},
                                 {"axis", nullptr, PluginFieldType::kINT64, 1}};
    const PluginFieldCollection collection_{2, fields_};
};

IPluginCreatorInterface* const* creators(int32_t& count) {
    static Creator by_tuple(false), by_element(true);
    static IPluginCreatorInterface* const both[] = {&by_tuple, &by_element};
    count = 2;
    return both;
}

}  // namespace matchserve
