// How TensorRT finds the plugins. A library that did it both ways would register them twice, which TensorRT refuses.

#include <NvInferRuntime.h>

using nvinfer1::IPluginCreatorInterface;

namespace matchserve {
IPluginCreatorInterface* const* creators(int32_t& count);
}

#ifdef EMBEDDABLE

// TensorRT calls these two when it loads the library itself, from a file or from a plan.
#pragma GCC visibility push(default)
extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count) { return matchserve::creators(count); }
extern "C" void setLoggerFinder(nvinfer1::ILoggerFinder*) {}
#pragma GCC visibility pop

#else

// This runs when any program opens the library.
__attribute__((constructor)) static void register_creators() {
    int32_t count;
    IPluginCreatorInterface* const* creators = matchserve::creators(count);
    for (int32_t at = 0; at < count; ++at) getPluginRegistry()->registerCreator(*creators[at], "");
}

#endif
